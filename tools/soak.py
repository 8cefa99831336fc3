"""A million mixed calls, 10,000 shapes and 1,000 short-lived threads and streams, on a GPU.

python -m tools.soak

Give it the GPU to itself. It fails on a wrong result, or if memory grows in the last third.
"""

import argparse
import gc
import resource
import sys
import threading
from pathlib import Path

import numpy as np
from cuda import core
from cuda.bindings import driver

import oprt
from oprt import ops

ROUNDS, CALLS, SHAPES, THREADS = 10, 100_000, 1_000, 100  # The last three in each round.
HOST_SLACK, DEVICE_SLACK = 8, 4  # MiB.


@oprt.jit
def pipeline(x: oprt.Tensor, w: oprt.Tensor, scale: float) -> oprt.Tensor:
    return ops.softmax(ops.mish(ops.mish(x @ w) @ w)) * scale


def megabytes_in_use() -> tuple[float, float]:
    gc.collect()
    oprt.synchronize()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    _, free, total = driver.cuMemGetInfo()
    return pages * resource.getpagesize() / 2**20, (total - free) / 2**20


def one_round(number: int, share: float, x: oprt.Tensor, long: oprt.Tensor) -> None:
    for call in range(int(CALLS * share) // 4):
        (
            ops.elu(x),
            ops.psmish(x, beta=1 + call % 7),
            ops.linear(x, x),
            pipeline(x, x, 1.0 + call % 2),
        )
    first = 2 + number * SHAPES
    for size in range(first, first + int(SHAPES * share)):
        total = ops.elu(long[:size]).numpy().sum()
        assert total == size, (total, size)

    def on_a_stream_of_its_own() -> None:
        (device := core.Device()).set_current()
        with oprt.options(stream=device.create_stream()):
            totals.extend(pipeline(x, x, 2.0).sum().item() for _ in range(4))

    totals: list[float] = []
    for _ in range(int(THREADS * share)):
        (thread := threading.Thread(target=on_a_stream_of_its_own)).start()
        thread.join()
    np.testing.assert_allclose(totals, [2 * len(x)] * 4 * int(THREADS * share), 1e-5)


def main() -> None:
    parser = argparse.ArgumentParser(description="Check that memory levels off.")
    parser.add_argument(
        "--share", type=float, default=1, help="of the work; under 1, only results count"
    )
    share = parser.parse_args().share
    x = oprt.asarray(np.random.default_rng(0).standard_normal((32, 32)) / 4, "float32", "cuda")
    long, history = oprt.zeros(2 + ROUNDS * SHAPES) + 1, []
    for number in range(ROUNDS):
        one_round(number, share, x, long)
        history.append(megabytes_in_use())
        print(
            "round {}: {:.1f} MiB on the host, {:.1f} on the GPU".format(number + 1, *history[-1])
        )
    host, device = np.subtract(history[-1], history[-4])
    if share >= 1 and (host > HOST_SLACK or device > DEVICE_SLACK):
        sys.exit(f"Memory still grows: {host:.1f} MiB on the host, and {device:.1f} on the GPU.")


if __name__ == "__main__":
    main()
