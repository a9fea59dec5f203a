"""Writes each fuzz target's first inputs, into a folder for each under the one that is named."""

import io
import json
import sys
from pathlib import Path

import msgpack
import numpy as np
from safetensors.numpy import save

# Each length has a value of its own, so that the mutator can change it everywhere at once.
B, SQ, SK, H, HK, D, DV = 3, 5, 7, 4, 2, 16, 24
SHARED = 2
HELLO = [["hello", {"version": 1, "name": "fuzz"}], ["buffer_share", {}]]
WAIT = ["@wait"]


def tensor(*shape, dtype="bf16", offset=8192, buffer=SHARED):
    return {"buffer": buffer, "offset": offset, "dtype": dtype, "shape": shape}


def floats(*shape):
    return tensor(*shape, dtype="fp32", offset=32768)


def table(*shape, at=0):
    return tensor(*shape, dtype="int32", offset=4 * at)


def passes(q=(B, SQ), k=(B, SK), lse=(B, H, SQ), **options):
    """A forward op and its backward."""
    op = {"q": tensor(*q, H, D), "k": tensor(*k, HK, D), "v": tensor(*k, HK, DV)}
    op |= {"out": tensor(*q, H, DV), "lse": floats(*lse)} | options
    gradients = {"d" + name: op[name] for name in ("out", "q", "k", "v", "bias", "sinks") if name in op}
    return [["forward", op], ["backward", op | gradients]]


def sessions():
    dense = passes()[0][1]
    new = {"k_new": tensor(B, SQ, HK, D), "v_new": tensor(B, SQ, HK, DV)}
    offsets = {"cu_seqlens_q": table(B + 1), "cu_seqlens_k": table(B + 1, at=4)}
    packing = ["@write", [0, 2, 2, 11, 0, 6, 9, 13]]

    yield passes(causal=True, scale=0.5, layout="bshd", align="top-left", deadline_us=900000, profile=False)
    yield passes(
        bias=tensor(B, H, SQ, SK), mask=tensor(B, 1, SQ, SK, dtype="bool"), alibi=floats(H), sinks=floats(H)
    )
    yield passes(softcap=9.0, window_left=6, window_right=9, q_start=10, k_start=8, dropout=0.25, seed=12)
    yield [packing, *passes((11,), (13,), (H, 11), **offsets, max_seqlen_q=10, max_seqlen_k=12)]
    yield [["dropout_mask", {"keep": tensor(B, H, SQ, SK, dtype="bool"), "dropout": 0.5}]]

    halves = {part + name: dense[name] for part in ("a_", "b_", "") for name in ("out", "lse")}
    yield [["merge", halves], ["check", {"verb": "forward", "op": dense}], ["cancel", {"request": 3}]]

    paged = {"k": tensor(9, 8, HK, D), "v": tensor(9, 8, HK, DV), "block_table": table(B, 2, at=3)}
    lengths = ["@write", [0, 6, 10, 1, 0, 8, 6, 1, 1]]
    yield [lengths, ["forward", dense | new | paged | {"k_lengths": table(B)}]]
    yield [["@write", [1, 2, 0]], ["forward", dense | new | {"k_lengths": table(B), "k_first": table(B)}]]

    on_device = tensor(B, SQ, H, D, buffer=3)
    yield [
        *[["buffer_new", {"bytes": 16384}], WAIT, ["queue_new", {"priority": "interactive"}]],
        *[["copy", {"src": dense["q"], "dst": on_device}], ["forward", dense | {"q": on_device, "queue": 4}]],
        *[["free", {"handle": 3}], ["sync", {"queue": 4}]],
        *[["inspect", {"report": report, "buffer": SHARED}] for report in ("status", "trace")],
    ]

    shape = {"dtype": "bf16", "layers": 2, "kv_heads": HK, "head_dim": D, "head_dim_v": DV}
    three = [["sequence_new", shape], WAIT, *[["sequence_fork", {"sequence": 3}]] * 2, WAIT]
    step = {"q": dense["q"], "out": dense["out"], "sequences": [3, 4, 5], "layer": 1} | new
    yield [
        *three,
        *[["append", new | {"sequences": [3, 4, 5]}], ["forward", step | {"chained": [True] * 3}]],
        *[["sequence_fork", {"sequence": 4}], ["sequence_truncate", {"sequence": 4, "length": 1}]],
        *[["forward", step], ["sequence_length", {"sequence": 4, "layer": 1}]],
    ]
    yield [
        *[*three, ["forward", step], ["sequence_publish", {"sequence": 3, "name": "prompt"}], WAIT],
        *[["@peer", 1], *HELLO, ["sequence_open", {"name": "prompt"}], ["@peer", 0], ["@close"]],
    ]
    yield [
        *[*three, ["prepare", {"verb": "forward", "op": step, "buffer": SHARED}], ["@write", [1]]],
        *[["wake", {"handle": 6}], WAIT, ["sync", {}], WAIT, ["@write", [2]], ["free", {"handle": 6}]],
    ]

    digest, tokens = {"digest": "#" + "d" * 32}, {"buffer": SHARED, "offset": 64, "count": 200}
    pages = {"sequence": 3, "first": 1, "count": 2, "buffer": SHARED}
    for window in (0, 70):
        match = ["sequence_match", shape | digest | tokens | {"name": "fuzz", "window": window}]
        reserve, seal = {"length": 260, "buffer": SHARED, "offset": 4096}, {"length": 210} | tokens
        yield [
            *[match, match, WAIT, *[["sequence_reserve", reserve | {"sequence": one}] for one in (3, 4)]],
            *[["sequence_write", pages], *[["sequence_seal", seal | {"sequence": one}] for one in (3, 4)]],
            *[["sequence_fork", {"sequence": 4}], WAIT, ["forward", step | {"window_left": 9}], match],
            *[["sequence_truncate", {"sequence": 3, "length": 190}], ["sequence_read", pages]],
            *[["slab_open", {"sequence": 3, "slab": 1}], ["cache_drop", digest], ["free", {"handle": 4}]],
        ]


def packets():
    for session in sessions():
        for verb, *arguments in session:
            if not verb.startswith("@"):
                yield msgpack.packb([0, 1, verb, arguments])
    yield msgpack.packb([2, "hello", [{"version": 1, "device": "cpu"}]])
    yield msgpack.packb([0, 1, "buffer_import", [{"bytes": 9, "pci_address": "0", "ipc_handle": bytes(64)}]])
    yield msgpack.packb([0, 1, "copy", [dict.fromkeys(("src", "dst"), tensor(B, D) | {"strides": [-D, 1]})]])


def replies():
    """The answers to the calls in fuzz_reply.c: all good, and with each failing in turn."""
    device = dict.fromkeys(("name", "model", "arch", "pci_address"), "cpu")
    device |= {"memory_bytes": 1, "shares_host_memory": True}
    hello = {"version": 1, "device": 0, "devices": [device], "features": ["backward"]}
    shape = {"dtype": "bf16", "layers": 1, "kv_heads": 1, "head_dim": 8, "head_dim_v": 8}
    ran = {"batch": 1, "queued_ns": 2, "device_ns": 3}
    results = [hello | {"limits": {"head_dim": 512}}, {"handle": 2, "device": 0}, {"handle": 3} | shape]
    results += [{"length": 0}, {"handle": 4, "bytes": 16}, ran, ran, {}]
    good = [[1, number, None, result] for number, result in enumerate(results, 1)]
    failure = {"code": 7, "name": "quota", "message": "no room"}

    scripts = [good, *([*good[:at], [1, at + 1, failure, None], *good[at + 1 :]] for at in range(len(good)))]
    scripts.append([*good[:2], [1, 0, failure, None], [1, 4, None, hello], [1, 5, None, results[1]]])
    for script in scripts:
        yield b"\xc1\xc1".join(map(msgpack.packb, script))


def arrays():
    cube = np.arange(24).reshape(2, 3, 4)
    yield from (cube.astype(dtype) for dtype in ("<f2", ">f4", "f8", "i4", "i8", "?"))
    yield from (np.asfortranarray(cube, "f4"), np.zeros((0, 2), "f2"), np.zeros((), "f4"))


def npy_files():
    for number, array in enumerate(arrays()):
        file = io.BytesIO()
        np.lib.format.write_array(file, array, (number % 3 + 1, 0))
        yield file.getvalue()


def safetensors_files():
    for array in arrays():
        yield save({"q": array.copy(), "Key": array.copy()}, metadata={"format": "pt"})


def entries():
    """The first byte has the target fill in the sizes and the checksums."""
    header = (
        b"attnd-kv" + (1).to_bytes(4, "little") + bytes(20) + bytes(range(128)) + b"tiny".ljust(136, b"\0")
    )
    yield from (bytes([flags]) + header + bytes(range(200)) for flags in range(4))
    yield b"\0" + b"-".join([b"1000", b"0f" * 32, b"a5" * 32])


INPUTS = {
    "packet": packets(),
    "session": (json.dumps(HELLO + session).encode() for session in sessions()),
    "reply": replies(),
    "entry": entries(),
    "npy": npy_files(),
    "safetensors": safetensors_files(),
}

for target, inputs in INPUTS.items():
    folder = Path(sys.argv[1], target)
    folder.mkdir(parents=True, exist_ok=True)
    for index, content in enumerate(inputs):
        (folder / f"seed-{index}").write_bytes(content)
