"""k-means as plain NumPy code. `oprt.jit` runs it fused, on a GPU if there is one."""

import time

import numpy as np

import oprt


def step(points, centres):
    """Each centre moves to the mean of the points that are nearest to it, if there are any."""
    distances = ((points[:, None] - centres) ** 2).sum(axis=-1)
    members = distances.argmin(axis=1)[:, None] == np.arange(len(centres))
    counts = members.sum(axis=0)[:, None]
    means = members.T.astype(points.dtype) @ points / np.maximum(counts, 1)
    return np.where(counts > 0, means, centres).astype(points.dtype)


def fit(name, step, points, centres, steps=10):
    np.asarray(step(points, centres))  # oprt's first call compiles.
    start = time.perf_counter()
    for _ in range(steps):
        centres = step(points, centres)
    centres = np.asarray(centres)
    print(f"{name}: {(time.perf_counter() - start) / steps * 1e3:.2f} ms a step")
    return centres


rng = np.random.default_rng(0)
clusters = rng.normal(0, 10, (16, 8))
points = (clusters + rng.normal(size=(2000, *clusters.shape))).reshape(-1, 8).astype(np.float32)
first = points[: len(clusters)]

print(oprt.explain(step, points, first))
expected = fit("NumPy", step, points, first)
# With NumPy arrays it would work too, but each call would copy them to the GPU and back.
centres = fit("oprt", oprt.jit(step), oprt.asarray(points), oprt.asarray(first))
print(f"largest difference from NumPy: {abs(centres - expected).max():.2g}")
print(
    f"largest distance from a true centre: {np.linalg.norm(centres - clusters, axis=1).max():.2g}"
)
