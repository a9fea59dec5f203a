"""Times attnd's Python package beside the fastest of PyTorch's attention back ends, in one process.

Every side is timed alike: the sides take turns at sustained work, on the host's clock. On a GPU, attnd runs
in direct mode, and a single call is a captured graph over more inputs than the card's cache holds. On the CPU
it uses the daemon at $ATTND_SOCKET or a private one, and its time includes the round trip. Times are medians
in microseconds; a ratio above 1 means that attnd is faster. It needs PyTorch 2.5 or later, and for whole
models transformers.
"""

import argparse
import importlib.util
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

import attnd

from . import caches, calls, models, report, vllm
from .cases import CPU_CASES, GPU_CASES, Case
from .models import MODELS, Model
from .timing import ATTND, Row


def parse_arguments() -> argparse.Namespace:
    kinds = ", ".join([*dict.fromkeys(case.kind for case in GPU_CASES), Model.kind])
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"a row's name, or a kind ({kinds}); default: all")
    add("--device", metavar="DEVICE", help="cpu, or cuda[:N] for AMD too; default: a GPU if PyTorch sees one")
    add("--dtype", action="append", choices=calls.DTYPES, help="default: a row's own; on the CPU, all")
    add("--direction", action="append", choices=["forward", "training"], help="default: both on a GPU")
    add("--without", action="append", choices=calls.PEERS, default=[], help="leave this peer out")
    add("--json", type=Path, metavar="FILE", help="also write every side's figures here")
    add("--plot", type=Path, metavar="FILE", help="also draw the ratios here; needs matplotlib")
    return parser.parse_args()


def chosen_work(names: list[str], on_gpu: bool) -> list[Case | Model]:
    """Whole models are too slow for the CPU, which runs them only if they are named."""
    cases = GPU_CASES if on_gpu else CPU_CASES
    known: list[Case | Model] = [*cases, *MODELS]
    if unknown := set(names) - {name for work in known for name in (work.kind, work.name)}:
        sys.exit(f"benchmark: no row or kind {min(unknown)}; there are {', '.join(w.name for w in known)}")
    chosen = [work for work in known if {work.kind, work.name} & set(names)]
    if not importlib.util.find_spec("transformers"):
        if any(isinstance(work, Model) for work in chosen):
            sys.exit("benchmark: whole models need transformers; install it with pip")
        return chosen or list(cases)
    return chosen or (known if on_gpu else list(cases))


def rows_of(work: Case | Model, arguments: argparse.Namespace, on_gpu: bool) -> Iterator[Row]:
    if isinstance(work, Model):
        directions, dtypes = ["training" if work.task == "train" else "forward"], [work.dtype]
    else:
        trains = work.trains and (on_gpu or arguments.direction)
        directions = ["forward", "training"] if trains else ["forward"]
        dtypes = [work.dtype] if on_gpu else list(calls.DTYPES)
    for dtype in arguments.dtype or dtypes:
        for direction in directions:
            if direction in (arguments.direction or directions):
                yield Row(work.kind, work.name, dtype, direction)


def open_device(name: str | None) -> tuple[torch.device, str]:
    """The device that holds the tensors, and a description of the one that attnd computes on."""
    device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cpu":
        return device, f"attnd on {attnd.connect().device}, PyTorch on the CPU"
    if device.type != "cuda" or not torch.cuda.is_available():
        sys.exit(f"benchmark: PyTorch {torch.__version__} has no GPU named {name}")
    os.environ["ATTND_DIRECT"] = "1"  # even if a daemon is named
    torch.cuda.set_device(device.index or 0)
    # No graph can capture the default stream.
    torch.cuda.set_stream(torch.cuda.Stream())  # type: ignore[no-untyped-call]
    return device, torch.cuda.get_device_name()


def main() -> int:
    arguments = parse_arguments()
    try:
        device, description = open_device(arguments.device)
    except (RuntimeError, attnd.Error) as error:
        sys.exit(f"benchmark: {error}")
    on_gpu, title, rows = device.type == "cuda", f"{description}, PyTorch {torch.__version__}", []
    chosen = chosen_work(arguments.names, on_gpu)

    report.print_heading(title)
    for work in chosen:
        for row in rows_of(work, arguments, on_gpu):
            if isinstance(work, Model):
                models.measure(work, row, device, arguments.without)
            elif work.kind == "vllm":
                vllm.measure(work, row, device)
            elif work.cache:
                caches.measure(work, row, device)
            else:
                calls.measure(work, row, device, arguments.without)
            torch.cuda.empty_cache()
            report.print_row(row)
            rows.append(row)
    report.print_summary(rows)

    if arguments.json:
        report.write_json(arguments.json, description, torch.__version__, rows)
    if arguments.plot:
        report.plot(arguments.plot, title, rows)
    return any(ATTND in row.errors for row in rows)


if __name__ == "__main__":
    sys.exit(main())
