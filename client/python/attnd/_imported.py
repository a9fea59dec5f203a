"""Passes GPU tensors to the daemon, which imports the allocations that they lie in."""

from __future__ import annotations

import contextlib
import ctypes
import threading
from collections.abc import Iterator
from ctypes import byref, c_size_t, c_uint64, c_void_p
from typing import Any

import torch

from . import _abi, _array, _direct
from ._client import Buffer, Client
from ._error import Error
from ._op import Tensors
from ._queues import Queue, QueuePool
from ._session import Connection
from ._system import system

_BUFFER_ID = 7  # the attribute of a pointer that no two allocations ever share, in HIP and CUDA alike
_IPC_HANDLE_BYTES = 64
_HIP_REMEDY = (
    "without AMD's DKMS driver, set HSA_ENABLE_IPC_MODE_LEGACY=0 for both this process and attnd "
    "(ROCm 6.3 or later); or else "
)
_REMEDY = "turn off PyTorch's expandable_segments and cudaMallocAsync, or use direct mode"


class _Runtime:
    """The few calls that HIP and CUDA's driver have in common, from the library that PyTorch loaded."""

    def __init__(self) -> None:
        hip = torch.version.hip is not None
        library = ctypes.CDLL(system.loaded_hip_library() if hip else "libcuda.so.1")
        prefix = "hip" if hip else "cu"
        self._attribute = library[prefix + "PointerGetAttribute"]
        self._range = library["hipMemGetAddressRange" if hip else "cuMemGetAddressRange_v2"]
        self._export = library[prefix + "IpcGetMemHandle"]
        self._pci_address = library[prefix + "DeviceGetPCIBusId"]
        self._clear_error = library["hipGetLastError"] if hip else None

    def _call(self, function: Any, *arguments: Any) -> int:
        """From ROCm 7, an error stays in HIP until it is read, and would fail PyTorch's next launch."""
        code: int = function(*arguments)
        if code and self._clear_error:
            self._clear_error()
        return code

    def pci_address(self, index: int) -> bytes:
        text = ctypes.create_string_buffer(32)
        if code := self._call(self._pci_address, text, len(text), index):
            raise Error(f"cannot find the PCI address of GPU {index} (error {code})", "device")
        return text.value

    def allocation_id(self, address: int) -> int | None:
        number = c_uint64()
        code = self._call(self._attribute, byref(number), _BUFFER_ID, c_void_p(address))
        return None if code else number.value

    def export(self, name: str, address: int) -> tuple[int, int, ctypes.Array[ctypes.c_char]]:
        """The start, size and IPC handle of the allocation around an address."""
        start, size, handle = c_void_p(), c_size_t(), ctypes.create_string_buffer(_IPC_HANDLE_BYTES)
        code = self._call(self._range, byref(start), byref(size), c_void_p(address))
        if code := code or self._call(self._export, handle, start):
            remedies = _HIP_REMEDY + _REMEDY if self._clear_error else _REMEDY
            message = f"{name}: its memory cannot be exported to the daemon (error {code}); {remedies}"
            raise Error(message, "unsupported")
        return start.value or 0, size.value, handle


def pci_address(index: int) -> bytes:
    return _Runtime().pci_address(index)


class Card:
    """A client's queues on one GPU, and the allocations on it that the daemon has imported."""

    def __init__(self, client: Client, index: int) -> None:
        if system.gpus_are_wddm() or _direct.is_zluda(index):
            raise Error(
                "the daemon cannot take GPU tensors on Windows, WSL2 or ZLUDA; use direct mode, as with "
                "attnd.connect(direct=True)",
                "unsupported",
            )
        self._client, self._index, self._runtime = client, index, _Runtime()
        self._pci_address = self._runtime.pci_address(index)
        self._imports: dict[int | None, Buffer] = {}
        self._lock = threading.Lock()
        self.queues = QueuePool(client, self._pci_address, Queue(client, self._pci_address))

    def forget_imports(self) -> None:
        with self._lock:
            self._imports = {}

    def _import(self, name: str, address: int) -> Buffer:
        # The daemon's mapping keeps memory allocated after PyTorch has freed it.
        live = {segment["address"] for segment in torch.cuda.memory_snapshot()}  # type: ignore[no-untyped-call]
        self._imports = {
            number: buffer
            for number, buffer in self._imports.items()
            if buffer.address in live and self._runtime.allocation_id(buffer.address) == number
        }
        start, size, ipc_handle = self._runtime.export(name, address)
        request = _abi.Import(
            fd=-1, ipc_handle=ctypes.addressof(ipc_handle), bytes=size, pci_address=self._pci_address
        )
        handle = _abi.make(self._client.library.attnd_buffer_import, self._client.handle, request)
        return Buffer(self._client, handle, start, size)

    def _buffer(self, name: str, address: int) -> Buffer:
        number = self._runtime.allocation_id(address)
        with self._lock:
            if number is None or number not in self._imports:
                buffer = self._import(name, address)
                self._imports[number] = buffer
            return self._imports[number]

    @contextlib.contextmanager
    def describe(self, tensors: Tensors) -> Iterator[dict[str, _abi.Tensor]]:
        """Describes the tensors. It waits for the caller's stream, which the daemon's is not ordered with."""
        described, held = {}, []
        with torch.cuda.device(self._index):
            if torch.cuda.is_current_stream_capturing():
                raise Error("a graph cannot capture a call to the daemon; use direct mode", "unsupported")
            torch.cuda.current_stream().synchronize()
            for name, tensor in tensors.items():
                view = _array.view(name, tensor)
                if 0 in view.shape:
                    described[name] = view.describe()
                    continue
                buffer = self._buffer(name, view.address)
                held.append(buffer)
                described[name] = view.describe(buffer=buffer.handle, offset=view.address - buffer.address)
        yield described


def card_of(connection: Connection, index: int) -> Card:
    return connection.cards.get(index) or connection.cards.setdefault(index, Card(connection.client, index))
