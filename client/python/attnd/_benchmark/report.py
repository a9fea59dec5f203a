"""The benchmark's figures as Markdown, JSON and a plot."""

import dataclasses
import json
import statistics
from pathlib import Path

from .timing import ATTND, Row

LABEL_WIDTHS = [7, 21, 4, 8]
FIGURE_WIDTH = 10


def _print_cells(cells: list[str]) -> None:
    labels = [cell.ljust(width) for cell, width in zip(cells, LABEL_WIDTHS, strict=False)]
    figures = [cell.rjust(FIGURE_WIDTH) for cell in cells[len(labels) :]]
    print("|", " | ".join(labels + figures), "|", flush=True)


def print_heading(title: str) -> None:
    print(title, end="\n\n")
    _print_cells(["kind", "name", "type", "pass", "attnd us", "best peer", "its us", "ratio"])
    _print_cells(["---"] * 4 + ["---:"] * 4)


def print_row(row: Row) -> None:
    ours, peer = f"{row.us[ATTND]:.1f}" if ATTND in row.us else "failed", row.best_peer
    theirs = [peer, f"{row.us[peer]:.1f}"] if peer else ["none", ""]
    ratio = f"{row.ratio:.2f}" if row.ratio else ""
    _print_cells([row.kind, row.name, row.dtype, row.direction, ours, *theirs, ratio])


def print_summary(rows: list[Row]) -> None:
    groups: dict[str, list[tuple[float, str]]] = {}
    for row in rows:
        if row.ratio:
            group = "whole models" if row.kind == "model" else f"{row.kind}, {row.direction}"
            groups.setdefault(group, []).append((row.ratio, row.name))
    print()
    for group, ratios in groups.items():
        mean, (least, name) = statistics.geometric_mean(ratio for ratio, _ in ratios), min(ratios)
        print(f"- {group}: geometric mean {mean:.2f}, least {least:.2f} ({name})")
    for row in rows:
        if ATTND in row.errors:
            print(f"- attnd failed on {row.name} {row.dtype} {row.direction}: {row.errors[ATTND]}")


def write_json(path: Path, device: str, torch_version: str, rows: list[Row]) -> None:
    entries = [dataclasses.asdict(row) | {"ratio": row.ratio} for row in rows]
    path.write_text(json.dumps({"device": device, "torch": torch_version, "rows": entries}, indent=1) + "\n")


def plot(path: Path, title: str, rows: list[Row]) -> None:
    """Each row's ratio, as a bar from 1."""
    from matplotlib.figure import Figure  # only a plot needs it

    bars = [(f"{row.kind}: {row.name}, {row.dtype}", row.direction, row.ratio) for row in rows if row.ratio]
    labels = list(dict.fromkeys(label for label, _, _ in bars))
    figure = Figure(figsize=(9, 1.5 + 0.26 * len(labels)), layout="constrained")
    axes = figure.subplots()
    for direction, offset in (("forward", -0.2), ("training", 0.2)):
        if shown := [(labels.index(label) + offset, r) for label, own, r in bars if own == direction]:
            axes.barh([y for y, _ in shown], [r - 1 for _, r in shown], 0.4, left=1, label=direction)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("")
    axes.set(title=title, xlabel="the fastest peer's time over attnd's", ylim=(len(labels) - 0.5, -0.5))
    axes.set_yticks(range(len(labels)), labels)
    axes.legend()
    figure.savefig(path)
