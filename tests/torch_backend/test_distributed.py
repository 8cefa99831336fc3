"""DDP and FSDP2 around a compiled model: two processes on the CPU, or one on a GPU."""

import copy

import torch
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard

from tests.torch_backend.support import compiled, report


class Block(nn.Linear):
    def forward(self, x):
        return nn.functional.gelu(super().forward(x)) + x


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(Block(512, 512) for _ in range(3)))

    def forward(self, x):
        return self.layers(x)


def train(rank, size, device, folder):
    backend = "gloo" if device == "cpu" else "nccl"
    store = distributed.FileStore(f"{folder}/store", size)
    distributed.init_process_group(backend, store=store, rank=rank, world_size=size)
    torch.manual_seed(0)
    whole = Model().to(device)
    # Small buckets, at which Dynamo splits the graph.
    replicated = nn.parallel.DistributedDataParallel(copy.deepcopy(whole), bucket_cap_mb=1)
    sharded, mesh = copy.deepcopy(whole), distributed.init_device_mesh(device, (size,))
    for part in [*sharded.layers, sharded]:
        fully_shard(part, mesh=mesh)
    models = [(whole, whole), (replicated, compiled(replicated)), (sharded, compiled(sharded))]

    batches = torch.randn(3, size, 8, 512, device=device)
    for model, function in models:
        torch.compiler.reset()
        for batch in batches:
            function(batch if model is whole else batch[rank]).square().mean().backward()
            torch.optim.SGD(model.parameters(), 0.5).step()
            model.zero_grad()
        if model is not whole:
            assert len(report(model, batch[rank]).programs) > 1
    expected = list(whole.parameters())
    torch.testing.assert_close(list(replicated.parameters()), expected)
    torch.testing.assert_close([x.full_tensor() for x in sharded.state_dict().values()], expected)
    distributed.destroy_process_group()


def test_gradients_are_those_of_the_whole_batch(device, tmp_path):
    size = 2 if device == "cpu" else 1
    torch.multiprocessing.spawn(train, (size, device, tmp_path), size)
