"""A pipeline over a Dask array, on a cluster of worker processes.

python examples/dask_cluster.py [SCHEDULER_ADDRESS]

It needs the package dask[array,distributed]. Each worker needs oprt, and runs its blocks on its own
GPU if it has one.
"""

import sys
from typing import Any

import dask.array as da
import numpy as np
from distributed import Client

import oprt
from oprt import ops

WEIGHTS = np.random.default_rng(0).standard_normal((16, 64), np.float32) / 8


@oprt.define_op("Bump")
def bump(x: oprt.Value, *, width: float = 1.0) -> Any:
    return ops.exp(-((x / width) ** 2))


@oprt.jit
def features(block: Any) -> Any:
    return bump(ops.linear(block, WEIGHTS), width=2.0)


def main() -> None:
    options = {} if sys.argv[1:] else {"n_workers": 2, "dashboard_address": None}
    with Client(*sys.argv[1:2], **options):
        x = (
            da.random.default_rng(1)
            .normal(size=(100_000, 64), chunks=(12_000, 64))
            .astype("float32")
        )
        y = x.map_blocks(features, chunks=(x.chunks[0], 16), meta=np.empty((0, 0), np.float32))
        gap = abs(y - da.exp(-((x.astype(float) @ WEIGHTS.T / 2) ** 2))).max()
        print(f"largest difference from NumPy over {y.npartitions} blocks: {gap.compute():.1e}")


if __name__ == "__main__":
    main()
