"""AMD GPUs, through the C interface of HIP 6 or later."""

from __future__ import annotations

import ctypes
import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_size_t, c_uint, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

from rocroller import settings
from rocroller.contract import Contract
from rocroller.errors import Error
from rocroller.runtime import hip_search
from rocroller.runtime.device import Dim3, Gpu, Start

_INT_OUT, _HANDLE_OUT = POINTER(c_int), POINTER(c_void_p)
SIGNATURES: dict[str, list[Any]] = {  # each returns a hipError_t
    "hipGetLastError": [],
    "hipGetDeviceCount": [_INT_OUT],
    "hipGetDevice": [_INT_OUT],
    "hipSetDevice": [c_int],
    "hipGetDevicePropertiesR0600": [c_void_p, c_int],
    "hipDeviceGetAttribute": [_INT_OUT, c_int, c_int],
    "hipModuleLoadData": [_HANDLE_OUT, c_char_p],
    "hipModuleGetFunction": [_HANDLE_OUT, c_void_p, c_char_p],
    "hipModuleLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p],
    "hipMalloc": [_HANDLE_OUT, c_size_t],
    "hipFree": [c_void_p],
    "hipMemsetAsync": [c_void_p, c_int, c_size_t, c_void_p],
    "hipMemcpyWithStream": [c_void_p, c_void_p, c_size_t, c_int, c_void_p],
    "hipStreamCreateWithFlags": [_HANDLE_OUT, c_uint],
    "hipStreamSynchronize": [c_void_p],
    "hipStreamDestroy": [c_void_p],
    "hipThreadExchangeStreamCaptureMode": [_INT_OUT],
    "hipEventCreate": [_HANDLE_OUT],
    "hipEventRecord": [c_void_p, c_void_p],
    "hipEventSynchronize": [c_void_p],
    "hipEventElapsedTime": [POINTER(c_float), c_void_p, c_void_p],
    "hipEventDestroy": [c_void_p],
}
_HOST_TO_DEVICE, _DEVICE_TO_HOST = 1, 2
_STREAM_NON_BLOCKING = 1
_CAPTURE_RELAXED = 2
_BUFFER_POINTER, _BUFFER_SIZE, _END = 1, 2, 3  # HIP_LAUNCH_PARAM_*
_NUMBER_OF_XCCS = 10018  # hipDeviceAttribute_t
_CAPTURE_UNSUPPORTED = 900  # hipError_t
_ON_HIP_6_0 = (
    "; making scratch memory during a graph capture needs HIP 6.1 or later, so call the kernel "
    "once on that stream before the capture, or pass workspace="
)


class _Properties(ctypes.Structure):
    """The three fields that we read of hipDeviceProp_tR0600, whose layout is frozen."""

    _fields_ = (
        ("name", ctypes.c_char * 256),
        ("_before_count", ctypes.c_char * 132),
        ("multiProcessorCount", c_int),
        ("_before_arch", ctypes.c_char * 768),
        ("gcnArchName", ctypes.c_char * 256),
        ("_rest", ctypes.c_uint64 * 7),
    )


class _Function(NamedTuple):
    handle: int
    contract: Contract
    image: bytes  # HIP may read it later, so it must stay alive


@functools.cache
def library() -> ctypes.CDLL:
    """The HIP that is in the process, since a second copy would not know PyTorch's streams."""
    named, failures = next(iter(_in_process()), settings.get("hip_library")), []
    for path in [named] if named else hip_search.installed():
        try:
            hip = ctypes.CDLL(path)
            for name, argument_types in SIGNATURES.items():
                getattr(hip, name).argtypes = argument_types
            hip.hipGetErrorName.restype = c_char_p
            return hip
        except AttributeError:
            raise Error(f"{path} is not HIP 6 or later; install a newer ROCm") from None
        except OSError as error:
            if named or os.path.exists(path):
                failures.append(error)
    if failures:
        raise Error(f"cannot load HIP: {failures[0]}")
    raise Error(
        "libamdhip64 was not found; install ROCm or PyTorch's build for it, or set ROCM_PATH"
    )


def gpus() -> list[Gpu]:
    found: list[Gpu] = []
    for index in range(_result("hipGetDeviceCount", c_int)):
        properties = _Properties()
        _call("hipGetDevicePropertiesR0600", byref(properties), index)
        name, arch = properties.name.decode(errors="replace"), properties.gcnArchName.decode()
        units = compute_units(arch, properties.multiProcessorCount)
        found.append(HipGpu(index, name, arch, units, _xcds(index)))
    if not found:
        raise Error("HIP sees no device")
    return found


def _xcds(index: int) -> int:
    """0 before HIP 7, which lacks the attribute."""
    with suppress(Error):
        return _result("hipDeviceGetAttribute", c_int, _NUMBER_OF_XCCS, index)
    return 0


def compute_units(arch: str, multiprocessors: int) -> int:
    """On RDNA, what HIP counts is pairs of them."""
    return multiprocessors * (2 if arch.startswith(("gfx10", "gfx11", "gfx120")) else 1)


def current() -> int:
    return _result("hipGetDevice", c_int)


class HipGpu(Gpu):
    def load(self, code_object: bytes, contract: Contract) -> _Function:
        if len(copies := _in_process()) > 1:
            both = " and ".join(copies)
            raise Error(
                f"two HIPs are loaded, {both}; import PyTorch or CuPy before using rocroller"
            )
        with self._current(), _outside_capture():
            module = _result("hipModuleLoadData", c_void_p, code_object)
            handle = _result("hipModuleGetFunction", c_void_p, module, contract.name.encode())
        return _Function(handle, contract, code_object)

    def prepare(
        self, function: _Function, grid: Dim3, arguments: bytes, map_fields: Sequence[int]
    ) -> Start:
        contract = function.contract
        if any(count * size >= 2**32 for count, size in zip(grid, contract.block, strict=True)):
            raise Error(f"HIP cannot launch {grid} workgroups of {contract.block}; split the work")
        block, size = ctypes.create_string_buffer(arguments), c_size_t(len(arguments))
        addresses = (ctypes.addressof(block), ctypes.addressof(size))
        extra = (c_void_p * 5)(_BUFFER_POINTER, addresses[0], _BUFFER_SIZE, addresses[1], _END)
        head = (function.handle, *grid, *contract.block, contract.dynamic_lds)
        launch, get_device = library().hipModuleLaunchKernel, library().hipGetDevice

        def start(stream: int, _keep_alive: Any = (block, size)) -> None:
            get_device(device := c_int())
            if device.value != self.index:
                with self._current():
                    _call("hipModuleLaunchKernel", *head, stream, None, extra)
            elif code := launch(*head, stream, None, extra):
                raise _failure("hipModuleLaunchKernel", code)

        return start

    def allocate(self, size: int) -> int:
        with self._current(), _outside_capture():
            return _result("hipMalloc", c_void_p, size)

    def free(self, address: int) -> None:
        with suppress(Error), self._current(), _outside_capture():
            _call("hipFree", address)

    def zero(self, address: int, size: int) -> None:
        with self._current(), _outside_capture():
            stream = _result("hipStreamCreateWithFlags", c_void_p, _STREAM_NON_BLOCKING)
            try:
                _call("hipMemsetAsync", address, 0, size, stream)
                if code := library().hipStreamSynchronize(stream):
                    in_capture = code == _CAPTURE_UNSUPPORTED
                    raise _failure("hipStreamSynchronize", code, _ON_HIP_6_0 if in_capture else "")
            finally:
                _call("hipStreamDestroy", stream)

    def upload(self, address: int, host_address: int, size: int, stream: int) -> None:
        with self._current():
            _call("hipMemcpyWithStream", address, host_address, size, _HOST_TO_DEVICE, stream)

    def download(self, host_address: int, address: int, size: int, stream: int) -> None:
        with self._current():
            _call("hipMemcpyWithStream", host_address, address, size, _DEVICE_TO_HOST, stream)

    def synchronize(self, stream: int) -> None:
        with self._current():
            _call("hipStreamSynchronize", stream)

    def time(self, work: Callable[[], object], stream: int) -> float:
        with self._current(), _event() as before, _event() as after:
            _call("hipEventRecord", before, stream)
            work()
            _call("hipEventRecord", after, stream)
            _call("hipEventSynchronize", after)
            return _result("hipEventElapsedTime", c_float, before, after) / 1000

    @contextmanager
    def _current(self) -> Iterator[None]:
        before = current()
        _call("hipSetDevice", self.index)
        try:
            yield
        finally:
            _call("hipSetDevice", before)


@contextmanager
def _outside_capture() -> Iterator[None]:
    """Allow this thread the calls that would break a graph capture in progress."""
    mode = c_int(_CAPTURE_RELAXED)
    _call("hipThreadExchangeStreamCaptureMode", mode)
    try:
        yield
    finally:
        _call("hipThreadExchangeStreamCaptureMode", mode)


@contextmanager
def _event() -> Iterator[int]:
    event = _result("hipEventCreate", c_void_p)
    try:
        yield event
    finally:
        _call("hipEventDestroy", event)


def _call(name: str, *args: Any) -> None:
    if code := getattr(library(), name)(*args):
        raise _failure(name, code)


def _result(name: str, type_: Any, *args: Any) -> Any:
    """Call a function whose first parameter receives its result."""
    result = type_()
    _call(name, result, *args)
    return result.value


def _failure(name: str, code: int, way_out: str = "") -> Error:
    library().hipGetLastError()  # clears it, or PyTorch's next check would report it as its own
    return Error(f"{name} failed with {library().hipGetErrorName(code).decode()} ({code}){way_out}")


def _in_process() -> list[str]:
    with suppress(OSError):
        mapped = Path("/proc/self/maps").read_text(errors="replace")
        return sorted(set(re.findall(r" (/.*/libamdhip64[^/\s]*\.so[.\w-]*)$", mapped, re.M)))
    return []
