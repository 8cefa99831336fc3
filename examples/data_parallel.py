"""Training under DistributedDataParallel, in two processes. With one GPU they share it.

python examples/data_parallel.py
"""

import copy
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F  # noqa: N812

import oprt.torch

PROCESSES, STEPS = 2, 30


def train(model: torch.nn.Module, x: torch.Tensor) -> None:
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(STEPS):
        optimizer.zero_grad()
        F.mse_loss(model(x), x.sin()).backward()
        optimizer.step()


def worker(rank: int, model: torch.nn.Module, x: torch.Tensor, folder: Path) -> None:
    dist.init_process_group("gloo", (folder / "meeting").as_uri(), world_size=PROCESSES, rank=rank)
    gpus = torch.cuda.device_count()
    device = f"cuda:{rank % gpus}" if gpus else "cpu"
    model = copy.deepcopy(model).to(device)  # What arrives shares its memory with the parent.
    train(torch.nn.parallel.DistributedDataParallel(model), x[rank::PROCESSES].to(device))
    if rank == 0:
        torch.save(model.cpu().state_dict(), folder / "trained.pt")
    dist.destroy_process_group()


def main() -> None:
    torch.manual_seed(0)
    activation = oprt.torch.PSmish(learnable=True)
    model = torch.nn.Sequential(
        oprt.torch.FusedLinear(8, 32, activation=activation), torch.nn.Linear(32, 8)
    )
    x = torch.randn(64, 8)
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(worker, (model, x, Path(folder)), PROCESSES)
        together = torch.load(Path(folder, "trained.pt"))
    before = F.mse_loss(model(x), x.sin())
    train(model, x)
    gap = max((together[name] - alone).abs().max() for name, alone in model.state_dict().items())
    print(f"loss: {before:.3f} -> {F.mse_loss(model(x), x.sin()):.3f}")
    print(f"largest difference from training in one process: {gap:.1e}")


if __name__ == "__main__":
    main()
