import argparse
import os
import sys
import traceback
from pathlib import Path

import torch

from . import (
    attention,
    matmul,
    models,
    overheads,
    pipelines,
    planning,
    plugins,
    pointwise,
    report,
    rows,
    sizes,
    training,
)

SUITES = {
    suite.__name__: suite
    for suite in (
        models.minilm,  # First, so that its first call is the process's.
        attention.attention,
        attention.attention_backward,
        pointwise.activations,
        pointwise.gradients,
        pointwise.layouts,
        matmul.epilogues,
        matmul.any_activation,
        matmul.formulas,
        matmul.training,
        matmul.other_shapes,
        matmul.fused_shapes,
        matmul.new_epilogue,
        training.autograd,
        training.recomputation,
        pipelines.chains,
        rows.norms,
        rows.sums,
        pipelines.replays,
        pipelines.batching,
        pipelines.scale,
        planning.planning,
        sizes.sizes,
        plugins.plugins,
        plugins.tuning,
        overheads.calls,
        overheads.host_arrays,
        overheads.compiling,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser("tools/bench", description="Time oprt beside its peers.")
    parser.add_argument("suites", nargs="*", help=f"any of: {', '.join(SUITES)} (default: all)")
    parser.add_argument("--quick", action="store_true", help="leave out torch.compile and JAX")
    parser.add_argument(
        "--into", type=Path, default=Path("bench-results"), help="folder for the JSON and the chart"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"unknown suite {min(unknown)!r}. Choose from {', '.join(SUITES)}")
    if not torch.cuda.is_available():
        sys.exit("The benchmarks need a GPU, and a CUDA build of torch.")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    arguments.into.mkdir(parents=True, exist_ok=True)

    torch.manual_seed(0)
    card = torch.cuda.get_device_name()
    machine = {"card": card, "torch": torch.__version__, "cuda": torch.version.cuda}
    results, failed = {}, []
    for name in arguments.suites or SUITES:
        results[name] = []
        try:
            for result in SUITES[name](compilers=not arguments.quick):
                results[name].append(result)
        except Exception:  # The other suites' figures are still worth having.
            traceback.print_exc()
            failed.append(name)
        report.print_table(f"{name}, {card}", results[name])
        report.write_json(arguments.into / "results.json", machine, results)
    everything = [result for each in results.values() for result in each]
    report.draw_chart(arguments.into / "results.png", card, everything)
    barred = [result for result in everything if result.bar is not None]
    print(f"{sum(not result.missed for result in barred)} of {len(barred)} bars hold.")
    if failed:
        sys.exit(f"These suites stopped with an error: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
