import argparse
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

from . import (
    arrays,
    attention,
    attention_variants,
    conv_epilogues,
    conv_models,
    conv_modules,
    conv_training,
    convolutions,
    decoding,
    exports,
    losses,
    matmul,
    models,
    ordinary,
    overheads,
    pipelines,
    planning,
    plugins,
    pointwise,
    pooling,
    programs,
    report,
    rows,
    sizes,
    small_modules,
    stock_models,
    training,
    training_steps,
)
from .timing import MEAN, Result, mean_of

# A suite is a list of parts, each of which gives results. One may fail, and the others still run.
SUITES: dict[str, Sequence[Callable[..., Iterator[Result]]]] = {
    suite.__name__: [suite]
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
        arrays.traced_write,
        arrays.many_slices,
    )
}
SUITES |= {
    "fused_indexing": arrays.FUSED_INDEXING,
    "transposes": arrays.TRANSPOSES,
    "gather_gradients": arrays.GATHER_GRADIENTS,
    "cross_entropy": arrays.CROSS_ENTROPY,
    "attention_variants": attention_variants.VARIANTS,
    "linear_loss": losses.LINEAR_LOSS,
    "convolutions": convolutions.CONVOLUTIONS,
    "dropout": arrays.DROPOUT,
    "sorting": arrays.SORTING,
    "pooling": pooling.POOLING,
    "awkward": ordinary.AWKWARD,
    "ordinary": ordinary.SWEEP,
    "programs": programs.PROGRAMS,
    "stock_training": stock_models.TRAINING,
    "stock_inference": stock_models.INFERENCE,
    "first_calls": stock_models.FIRST_CALLS,
    "reduce_overhead": stock_models.REDUCE_OVERHEAD,
    "small_modules": small_modules.MODULES,
    "untuned_models": stock_models.UNTUNED,
    "conv_inference": conv_models.INFERENCE,
    "conv_first_calls": conv_models.FIRST_CALLS,
    "conv_untuned": conv_models.UNTUNED,
    "conv_modules": conv_modules.MODULES,
    "batch_norms": conv_training.NORMS,
    "conv_training": conv_training.TRAINING,
    "optimizers": training_steps.OPTIMIZERS,
    "training_steps": training_steps.STEPS,
    "exports": exports.EXPORTS,
    "decoding": decoding.DECODING,
    "conv_epilogues": conv_epilogues.CONV_PSMISH,
}
WHOLE_PROGRAMS = [
    *("stock_inference", "conv_inference", "decoding"),
    *("stock_training", "conv_training", "training_steps"),
]
BARS_ON_THE_MEAN = {
    "programs": 0.9,
    "stock_training": 0.95,
    "stock_inference": 0.9,
    "small_modules": 1.0,
    "conv_modules": 0.95,
    "conv_training": 0.92,
}


def run_suite(name: str, compilers: bool) -> tuple[list[Result], list[str]]:
    """Its results, and the parts that stopped with an error."""
    results, failed = [], []
    for part in SUITES[name]:
        try:
            for result in part(compilers=compilers):
                results.append(result)
                report.print_row(result)
        except Exception:
            failed.append(getattr(part, "work", name))
            print(f"{failed[-1]} FAILED\n{traceback.format_exc()}", flush=True)
    races = [result for result in results if result.unit == "µs" and result.bar]
    if name in BARS_ON_THE_MEAN and races and not failed:
        results.append(mean_of(name.replace("_", " ").capitalize(), races, BARS_ON_THE_MEAN[name]))
        report.print_row(results[-1])
    return results, failed


def main() -> None:
    parser = argparse.ArgumentParser("tools/bench", description="Time oprt beside its peers.")
    parser.add_argument("suites", nargs="*", help=f"any of: {', '.join(SUITES)} (default: all)")
    parser.add_argument("--quick", action="store_true", help="leave out torch.compile and JAX")
    parser.add_argument(
        "--into", type=Path, default=Path("bench-results"), help="folder for JSON and charts"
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
        print(f"\n{name}, {card}")
        results[name], stopped = run_suite(name, compilers=not arguments.quick)
        failed += stopped
        report.write_json(arguments.into / "results.json", machine, results)
    everything = [result for each in results.values() for result in each]
    report.draw_chart(arguments.into / "results.png", card, everything)
    programs = [result for name in WHOLE_PROGRAMS for result in results.get(name, ())]
    if programs and not arguments.quick:
        each = [result for result in programs if not result.work.endswith(MEAN)]
        report.draw_programs(arguments.into / "programs.svg", card, each)
    barred = [result for result in everything if result.bar is not None]
    print(f"{sum(not result.missed for result in barred)} of {len(barred)} bars hold.")
    if failed:
        sys.exit(f"These stopped with an error: {'; '.join(failed)}.")


if __name__ == "__main__":
    main()
