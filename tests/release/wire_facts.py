"""The codec's tables, and what a daemon on the CPU really sends."""

import os
import subprocess

from link import Link

QUOTAS = {"connections", "fds", "handles", "requests", "host_bytes", "pinned_bytes", "device_bytes"}


def tables():
    return subprocess.check_output(os.environ["ATTND_WIRE_TABLES"], text=True).splitlines()


def structure(path, value):
    yield f"{path} is {type(value).__name__}"
    if isinstance(value, dict):
        for key, item in value.items():
            yield from structure(f"{path}.{key}", item)
    elif isinstance(value, list) and value:
        yield from structure(f"{path}[]", value[0])


def facts():
    yield from tables()

    link = Link()
    link.call("forward", **link.op() | {"q": link.tensor() | {"strides": [0, 0, 0, 1]}})
    yield from structure("hello", link.hello)
    yield from structure("failure", link.ask("free", handle=0)[0])
    for name in ("status", "trace"):
        yield from structure(name, link.report(name))
    yield f"hello answers version 1 with {link.hello['version']}"
    yield from (f"feature {name}" for name in link.hello["features"])
    for name, limit in link.hello["limits"].items():
        if name not in QUOTAS:
            yield f"limit {name} is at least {limit}"
