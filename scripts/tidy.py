"""Runs clang-tidy on C files with the flags that they are built with.

usage: tidy.py BUILD FILE...

Meson's compile_commands.json leaves the GPU kernels out, so the commands come from Ninja. A kernel is built
many times over; it is checked once for each target, as its last variant.
"""

import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

FLAGS = ("-I", "-D", "-U", "-std=", "-m", "--target=", "-nogpulib", "-ffreestanding", "--cuda-")
FLAGS_WITH_VALUE = ("-include", "-isystem")
TARGET_FLAGS = ("-mcpu=", "-march=", "-mamx-tile")
# These are built from gfx90a's source, and clang-tidy 19 does not know the second.
REPEATED_TARGETS = ("-mcpu=gfx942", "-mcpu=gfx950")


def flags_of(words: list[str]) -> list[str]:
    """The words of a compiler's command line that change what the source means."""
    return [
        word
        for previous, word in pairwise(words)
        if (word.startswith(FLAGS + FLAGS_WITH_VALUE) and word != "-mllvm") or previous in FLAGS_WITH_VALUE
    ]


def compilations(build: Path) -> dict[tuple[Path, str], list[str]]:
    """Flags, by source file and target."""
    listing = subprocess.run(["ninja", "-C", build, "-t", "compdb"], check=True, capture_output=True)
    found = {}
    for step in json.loads(listing.stdout):
        words = shlex.split(step["command"])
        if step["file"].endswith(".c") and ("-c" in words or "-S" in words):
            flags = flags_of(words)
            target = " ".join(flag for flag in flags if flag.startswith(TARGET_FLAGS))
            if target not in REPEATED_TARGETS:
                found[(build / step["file"]).resolve(), target] = flags
    return found


def tidy(build: Path, source: Path, target: str, flags: list[str]) -> bool:
    command = ["clang-tidy-19", "--quiet", str(source), "--", *flags]
    result = subprocess.run(command, cwd=build, check=False, capture_output=True, text=True)
    if result.returncode:
        print(f"{os.path.relpath(source)} {target}\n{result.stdout or result.stderr}", flush=True)
    return result.returncode == 0


def main() -> int:
    build = Path(sys.argv[1])
    wanted = {Path(name).resolve() for name in sys.argv[2:] if name.endswith(".c")}
    chosen = {key: flags for key, flags in compilations(build).items() if key[0] in wanted}
    for source in sorted(wanted - {source for source, _ in chosen}):
        print(f"{os.path.relpath(source)} is not part of {build}, so clang-tidy has not seen it")
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        runs = [pool.submit(tidy, build, source, target, flags) for (source, target), flags in chosen.items()]
    return 0 if all(run.result() for run in runs) else 1


if __name__ == "__main__":
    sys.exit(main())
