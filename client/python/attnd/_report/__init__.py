"""python -m attnd report: tests and times a card, and writes one file for its owner to attach to an issue.

This process never touches the card. Each part starts the programs that do, so it outlives their crashes, and
ends them when its time is up."""

from __future__ import annotations

import argparse
import time
import traceback
from collections.abc import Sequence
from pathlib import Path

from .part import NotApplicableError, OutOfTimeError, Part, Target
from .parts import ALWAYS, PARTS, Description
from .privacy import scrub

_SECONDS = 280  # with Python's start and the last daemon's end, under five minutes


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m attnd report",
        description="Tests and times attnd on a card, beside PyTorch if that is installed, and writes a file "
        "to attach to an issue. The file names no user, host or home folder. Nothing is sent anywhere.",
    )
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; default: all")
    add("--device", default="auto", help="as for attnd, such as hip:1; default: the first card")
    add("--hip-library", metavar="PATH", help="default: PyTorch's, or else the installed one")
    add("--seconds", type=float, default=_SECONDS, help="the time for all the parts; default: %(default)s")
    add("-o", dest="file", type=Path, default=Path("attnd-report.md"), help="default: %(default)s")
    parsed = parser.parse_args(arguments)
    if unknown := set(parsed.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}; there are {', '.join(PARTS)}")
    try:
        parsed.file.write_text("", encoding="utf-8")
    except OSError as error:
        parser.error(f"cannot write {parsed.file}: {error.strerror}")
    return parsed


def _perform(description: Description, part: Part) -> str:
    """Returns the outcome."""
    try:
        description.perform(part)
    except NotApplicableError as reason:
        return f"skipped: {reason}"
    except OutOfTimeError:
        return "FAILED: out of time"
    except ChildProcessError:
        return "FAILED"
    except Exception:
        part.say(traceback.format_exc())
        return "FAILED"
    return "FAILED" if part.failures else "passed"


def _render(outcomes: dict[str, str], texts: dict[str, str]) -> str:
    lines = [
        f"# attnd's report, {time.strftime('%Y-%m-%d', time.gmtime())}",
        "",
        "| Part | Outcome |",
        "|---|---|",
    ]
    lines += [f"| {name} | {outcome} |" for name, outcome in outcomes.items()]
    for name, text in texts.items():
        if text:
            lines += ["", f"## {PARTS[name].title}", "", "```", scrub(text), "```"]
    return "\n".join(lines) + "\n"


def main(arguments: Sequence[str]) -> int:
    """The file is written before each part, so it says where a machine froze."""
    parsed = _parse(arguments)
    target, end = Target(parsed.device, parsed.hip_library), time.monotonic() + parsed.seconds
    names = [name for name in PARTS if name in (*ALWAYS, *(parsed.parts or PARTS))]
    outcomes = dict.fromkeys(names, "not reached")
    texts: dict[str, str] = {}

    for index, name in enumerate(names):
        print(f"{name}: ", end="", flush=True)
        outcomes[name] = "FAILED: the report ended here"
        parsed.file.write_text(_render(outcomes, texts), encoding="utf-8")
        # Time that a part leaves over goes to those after it.
        share = PARTS[name].weight / sum(PARTS[later].weight for later in names[index:])
        part = Part(target, share * (end - time.monotonic()))
        outcomes[name] = _perform(PARTS[name], part)
        texts[name] = part.text()
        print(outcomes[name])

    parsed.file.write_text(_render(outcomes, texts), encoding="utf-8")
    print(f"Wrote {parsed.file}. Please attach it to an issue, whether it passed or not.")
    return any(outcome.startswith("FAILED") for outcome in outcomes.values())
