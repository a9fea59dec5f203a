"""What the report does with a GPU runtime, each in a process of its own.

usage: python -m attnd._report.probes PROBE DEVICE HIP_LIBRARY"""

from __future__ import annotations

import ctypes
import importlib.util
import os
import sys
import time
from collections.abc import Callable
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

from .. import _abi
from .._client import Buffer, Client
from .._error import Error
from .._system import system

_BYTES = 2 << 20  # a whole granule of every driver
_COPY = 5  # ATTND_COPY
_PINNED = _DESCRIPTOR = _DEVICE = 1
_READ_WRITE = 3


class Card:
    def __init__(self, device: str, hip_library: str) -> None:
        self.device, self.hip_library, self._direct = device, hip_library, 0
        self.ordinal = int(device.partition(":")[2] or 0) if device.startswith("hip") else 0

    def open(self) -> int:
        options = _abi.DirectOptions(
            device=self.device.encode(), hip_library=os.fsencode(self.hip_library) or None
        )
        self._direct = self._direct or _abi.make(_abi.direct().attnd_direct_open, options)
        return self._direct

    def hip(self, name: str, *arguments: Any) -> None:
        """The card must be open, which loads the library."""
        function = getattr(ctypes.CDLL(self.hip_library or system.loaded_hip_library()), name, None)
        if not function:
            raise Error(f"this HIP has no {name}", "unsupported")
        if code := function(*arguments):
            raise Error(f"{name} gives error {code}", "unsupported")


def _torch(_: Card) -> None:
    if not importlib.util.find_spec("torch"):
        print("no PyTorch")
        return
    import torch

    print(f"PyTorch {torch.__version__}, for HIP {torch.version.hip} and CUDA {torch.version.cuda}")
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        print(f"it sees GPU {index}: {torch.cuda.get_device_name(index)}")
    if library := system.loaded_hip_library():
        print(f"HIP library: {library}")


def _open(card: Card) -> None:
    start = time.monotonic()
    card.open()
    print(f"opened in {time.monotonic() - start:.2f} s")


def _hold(card: Card) -> None:
    _open(card)
    time.sleep(60)


def _copy(client: Client, source: Buffer, destination: Buffer) -> None:
    src, dst = (
        _abi.Tensor(dtype=_abi.DTYPES["int32"], rank=1, shape=(_BYTES // 4,), strides=(1,), buffer=x.handle)
        for x in (source, destination)
    )
    client.run(_abi.Op(kind=_COPY, src=ctypes.pointer(src), dst=ctypes.pointer(dst)))


def _pass_both_ways(
    card: Card,
    client: Client,
    address: c_void_p,
    read: Callable[[Buffer], None],
    write: Callable[[Buffer], None],
) -> None:
    """`read` and `write` have the daemon copy the memory to or from a host buffer."""
    ours, theirs = os.urandom(_BYTES), os.urandom(_BYTES)
    host, seen = Buffer.shared(client, _BYTES), ctypes.create_string_buffer(_BYTES)

    ctypes.memmove(host.address, theirs, _BYTES)
    write(host)
    card.hip("hipMemcpyDtoHAsync", seen, address, c_size_t(_BYTES), None)
    card.hip("hipStreamSynchronize", None)
    if seen.raw != theirs:
        sys.exit("this process reads other bytes than the daemon wrote")

    card.hip("hipMemcpyHtoDAsync", address, ours, c_size_t(_BYTES), None)
    card.hip("hipStreamSynchronize", None)
    read(host)
    if ctypes.string_at(host.address, _BYTES) != ours:
        sys.exit("the daemon reads other bytes than this process wrote")


def _share_with_daemon(card: Card, client: Client, address: c_void_p, **shared: Any) -> None:
    device = _abi.Device()
    _abi.call(client.library.attnd_queue_device, client.handle, None, device)
    request = _abi.Import(bytes=_BYTES, pci_address=device.pci_address, **shared)
    view = Buffer(client, _abi.make(client.library.attnd_buffer_import, client.handle, request), 0, _BYTES)
    _pass_both_ways(
        card, client, address, lambda host: _copy(client, view, host), lambda host: _copy(client, host, view)
    )


def _descriptor(card: Card, client: Client) -> None:
    handle, address, fd, size, no_flags = c_void_p(), c_void_p(), c_int(), c_size_t(_BYTES), c_uint64(0)
    properties = (c_int * 8)(_PINNED, _DESCRIPTOR, _DEVICE, card.ordinal)  # hipMemAllocationProp
    access = (c_int * 3)(_DEVICE, card.ordinal, _READ_WRITE)  # hipMemAccessDesc
    card.hip("hipMemCreate", byref(handle), size, properties, no_flags)
    card.hip("hipMemAddressReserve", byref(address), size, c_size_t(0), None, no_flags)
    card.hip("hipMemMap", address, size, c_size_t(0), handle, no_flags)
    card.hip("hipMemSetAccess", address, size, access, c_size_t(1))
    card.hip("hipMemExportToShareableHandle", byref(fd), handle, _DESCRIPTOR, no_flags)
    _share_with_daemon(card, client, address, fd=fd.value)


def _handle(card: Card, client: Client) -> None:
    address, handle = c_void_p(), ctypes.create_string_buffer(64)
    card.hip("hipMalloc", byref(address), c_size_t(_BYTES))
    card.hip("hipIpcGetMemHandle", handle, address)
    _share_with_daemon(card, client, address, fd=-1, ipc_handle=ctypes.addressof(handle))


def _pages(card: Card, client: Client) -> None:
    """The other way round: the memory is a page of the daemon's KV cache, and this process maps it."""
    library, sequence, slab = client.library, c_void_p(), ctypes.POINTER(_abi.Slab)()
    shape = _abi.SequenceShape(
        dtype=_abi.DTYPES["float16"], layers=1, kv_heads=64, head_dim=128, head_dim_v=128
    )
    page = (c_uint64 * 2)()  # attnd_page: its slab, and its offset there
    _abi.call(
        library.attnd_sequence_match,
        client.handle,
        None,
        shape,
        _abi.Model(),
        None,
        0,
        sequence,
        ctypes.c_int64(),
    )
    _abi.call(library.attnd_sequence_reserve, sequence, _abi.PAGE_TOKENS, page)
    _abi.call(library.attnd_slab_open, sequence, page[0], slab)
    address = _abi.make(_abi.direct().attnd_direct_map, card.open(), slab) + page[1]

    def read(host: Buffer) -> None:
        _abi.call(library.attnd_sequence_seal, sequence, _abi.PAGE_TOKENS, None, 0)
        _abi.call(library.attnd_sequence_read, sequence, 0, 1, host.handle, 0)

    def write(host: Buffer) -> None:
        _abi.call(library.attnd_sequence_write, sequence, 0, 1, host.handle, 0)

    _pass_both_ways(card, client, c_void_p(address), read, write)


def _sharing(way: Callable[[Card, Client], None]) -> Callable[[Card], None]:
    def probe(card: Card) -> None:
        card.open()
        card.hip("hipSetDevice", card.ordinal)
        client, start = Client(os.environ["ATTND_SOCKET"], None, False), time.monotonic()
        try:
            way(card, client)
        except Error as error:
            print(f"refused after {time.monotonic() - start:.2f} s: {error}")
        else:
            print(f"works, in {time.monotonic() - start:.2f} s")

    return probe


_PROBES = {
    "torch": _torch,
    "open": _open,
    "hold": _hold,
    "descriptor": _sharing(_descriptor),
    "handle": _sharing(_handle),
    "pages": _sharing(_pages),
}

if __name__ == "__main__":
    try:
        _PROBES[sys.argv[1]](Card(*sys.argv[2:]))
    except Error as failure:
        sys.exit(str(failure))
