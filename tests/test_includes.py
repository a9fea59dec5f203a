#!/usr/bin/env python3
"""Holds the includes to the layers that docs/architecture.md shows."""

import re
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

# What each layer may include, besides all that those may. A file is in the longest that its path starts with.
LAYERS = {
    "base/": [],
    "proto/op/": ["base/"],
    "reference/": ["proto/op/"],
    "os/": ["proto/op/"],
    "proto/wire/": ["os/"],
    "kernels/": ["os/"],
    "driver/": ["kernels/"],
    "self_test/": ["kernels/", "reference/"],
    "client/attnd.h": ["proto/op/"],
    "client/lib/": ["client/attnd.h", "proto/wire/"],
    "client/direct/": ["driver/", "self_test/"],
    "client/attnctl/": ["client/attnd.h", "driver/", "reference/"],
    "daemon/counters.h": ["proto/op/"],
    "daemon/cache_limits.h": ["daemon/counters.h"],
    "daemon/account.": ["daemon/counters.h", "os/"],
    "daemon/log.": ["os/"],
    "daemon/disk/": ["os/"],
    "daemon/device/": ["driver/"],
    "daemon/kv/": ["daemon/device/", "daemon/disk/", "daemon/account.", "daemon/cache_limits.h"],
    "daemon/engine/": ["daemon/kv/", "proto/wire/", "self_test/"],
    "daemon/server/": ["daemon/engine/", "daemon/log."],
    "daemon/": ["daemon/server/"],
}

# What every system has, and compilers' own headers.
PORTABLE = r"std\w+|assert|ctype|errno|float|inttypes|limits|math|string|time|pthread|semaphore"
PORTABLE += "|cpuid|immintrin|arm_neon"
LIBRARIES = {
    "uv": ("daemon/server/", "daemon/service."),
    "msgpack": ("proto/wire/",),
    "sqlite3": ("daemon/disk/index.c",),
    "xxhash": ("daemon/disk/entry.c",),
    "zlib": ("kernels/gpu/modules.c",),
    "ini": ("daemon/config.c",),
}
MAY_USE_THE_SYSTEM = (
    "os/linux/",
    "os/windows/",
    "os/system.h",
    "daemon/server/watch_",
    "daemon/disk/folder_linux.c",
    "client/attnctl/",
    "daemon/service.",
    "daemon/log.",
    "daemon/manager",
)

# The modules of these folders may include each other only if both are listed.
CYCLES = {
    "daemon/engine": {"worker", "queue", "op_task", "prepared"},
    "daemon/kv": set(),
    "daemon/disk": set(),
    "client/lib": set(),
}

SOURCES = [
    str(path.relative_to(ROOT))
    for folder in sorted({layer.split("/")[0] for layer in LAYERS})
    for path in sorted((ROOT / folder).rglob("*.[ch]"))
]


def includes(source, opening):
    return re.findall(rf'^\s*#\s*include {opening}(.*?)[">]', (ROOT / source).read_text(), re.MULTILINE)


def layer_of(path):
    path = "proto/op/attnd_op.h" if path == "attnd_op.h" else path  # as the public headers name it
    return max((layer for layer in LAYERS if path.startswith(layer)), key=len, default=None)


def reachable(graph, start):
    found, unvisited = set(), [start]
    while unvisited:
        new = set(graph.get(unvisited.pop(), ())) - found
        found |= new
        unvisited += new
    return found


class Includes(unittest.TestCase):
    maxDiff = None

    def test_every_file_is_in_a_layer(self):
        self.assertIn("daemon/main.c", SOURCES)
        self.assertEqual([source for source in SOURCES if not layer_of(source)], [])

    def test_none_goes_up(self):
        upward = [
            (source, name)
            for source in SOURCES
            for name in includes(source, '"')
            if layer_of(name) not in {layer_of(source), *reachable(LAYERS, layer_of(source))}
        ]
        self.assertEqual(upward, [])

    def test_system_headers_are_in_their_places(self):
        misplaced = [
            (source, name)
            for source in SOURCES
            for name in includes(source, "<")
            + [name for name in includes(source, '"') if name.startswith(("os/linux/", "os/windows/"))]
            if not re.fullmatch(rf"({PORTABLE})\.h", name)
            and not source.startswith(MAY_USE_THE_SYSTEM + LIBRARIES.get(name.removesuffix(".h"), ()))
        ]
        self.assertEqual(misplaced, [])

    def test_modules_form_no_other_cycles(self):
        for folder, allowed in CYCLES.items():
            graph = {}
            for source in (Path(source) for source in SOURCES if source.startswith(f"{folder}/")):
                used = {Path(name).stem for name in includes(source, '"') if name.startswith(f"{folder}/")}
                graph.setdefault(source.stem, set()).update(used - {source.stem})
            self.assertTrue(graph)
            self.assertEqual(
                {module for module in graph if module in reachable(graph, module)} - allowed, set()
            )


if __name__ == "__main__":
    unittest.main()
