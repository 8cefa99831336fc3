"""Results as a table, as JSON and as a chart."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from .timing import Result, quickest


def print_row(result: Result) -> None:
    """At once, so that a run which is cut short keeps its figures."""
    peers = ", ".join(f"{name} {time:.1f}" for name, time in result.times.items() if name != "oprt")
    ours, ratio = (
        f"{result.times['oprt']:9.1f} {result.unit}",
        f"{result.ratio:.3f} x {result.peer}",
    )
    bar = "" if result.bar is None else f"bar {result.bar:g}{' MISSED' * result.missed}"
    print(f"{result.work:76}{ours:16}{ratio:26}{bar:17}{peers}", flush=True)


def write_json(path: Path, machine: Mapping[str, str], results: Mapping[str, list[Result]]) -> None:
    suites = {name: list(map(dataclasses.asdict, each)) for name, each in results.items()}
    path.write_text(json.dumps({"machine": machine, "suites": suites}, indent=1), encoding="utf-8")


def draw_chart(path: Path, title: str, results: Sequence[Result]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 1.2 + 0.17 * len(results)), layout="constrained")
    axes, rows = figure.subplots(), range(len(results))
    colours = ["tab:red" if result.missed else "tab:blue" for result in results]
    axes.barh(rows, [result.ratio for result in results], color=colours)
    axes.plot([result.bar for result in results], rows, "k|", label="bar")
    axes.set_yticks(rows, [f"{result.work} / {result.peer}" for result in results], fontsize=7)
    axes.set(title=title, xlabel="oprt's time over the peer's", ylim=(len(results), -1))
    axes.legend()
    figure.savefig(path, dpi=110)


def draw_programs(path: Path, card: str, results: Sequence[Result]) -> None:
    """The README's chart. A program's peer is the quickest torch, compiled or not."""
    import matplotlib
    from matplotlib.figure import Figure

    races = [result for result in results if result.unit == "µs"]
    figure = Figure(figsize=(8, 1 + 0.26 * len(races)), layout="constrained")
    axes = figure.subplots()
    ratios = [race.times["oprt"] / race.times[quickest(race.times)] for race in races]
    bars = axes.barh([race.work for race in races], ratios, color="tab:blue")
    axes.bar_label(bars, fmt="%.2f", padding=-26, color="white")
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xlim=(0, max(1, *ratios) + 0.05), ylim=(len(races) - 0.4, -0.6), title=card)
    axes.set_xlabel("Wall time over torch.compile's, or eager's if that is less")
    axes.spines[["top", "right"]].set_visible(False)
    # Text stays text, and the same results give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "oprt"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
