"""The CUDA driver, through `cuda-bindings`."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache
from itertools import islice
from typing import Any, NamedTuple

from rocroller.contract import Contract
from rocroller.errors import Error
from rocroller.runtime.device import Dim3, Gpu, Start

try:
    from cuda.bindings import driver
except ImportError:
    raise Error("NVIDIA GPUs need cuda-bindings: pip install cuda-bindings") from None

_MAP_BYTES = 128
_LOG_BYTES = 4096


class _Function(NamedTuple):
    handle: Any
    contract: Contract
    offsets: list[int]  # of each parameter, when the tensor maps come before the argument block


def device_count() -> int:
    _call(driver.cuInit, 0)
    return int(_call(driver.cuDeviceGetCount))


def current_device() -> int:
    status, device = driver.cuCtxGetDevice()
    return 0 if status else int(device)


class CudaGpu(Gpu):
    """A device's primary context, which PyTorch and CuPy use too."""

    def __init__(self, index: int) -> None:
        self._device = _call(driver.cuDeviceGet, index)
        name = _call(driver.cuDeviceGetName, 256, self._device).partition(b"\0")[0].decode()
        major, minor = (
            self._attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR")
        )
        arch = f"sm_{major}{minor}" + ("a" if major >= 9 else "")
        super().__init__(index, name, arch, self._attribute("MULTIPROCESSOR_COUNT"))

    def load(self, code_object: bytes, contract: Contract) -> _Function:
        with self._current(), _outside_capture():
            handle = _call(
                driver.cuModuleGetFunction, _compile(code_object), contract.name.encode()
            )
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _call(driver.cuFuncSetAttribute, handle, limit, contract.dynamic_lds)
        offsets, end = [], 0
        for size in [_MAP_BYTES] * len(contract.tensor_maps) + [a.size for a in contract.arguments]:
            offsets.append(end + -end % size)
            end = offsets[-1] + size
        return _Function(handle, contract, offsets)

    def prepare(
        self, function: _Function, grid: Dim3, arguments: bytes, map_fields: Sequence[int]
    ) -> Start:
        handle, contract, offsets = function
        values = iter(map_fields)
        with self._current():
            maps = [
                _encode(
                    each.element_type,
                    each.swizzle,
                    *each.described((*islice(values, len(each.fields)),)),
                )
                for each in contract.tensor_maps
            ]
        block = ctypes.create_string_buffer(b"".join([*maps, arguments]))
        first = ctypes.addressof(block)
        pointers = (ctypes.c_void_p * len(offsets))(*[first + offset for offset in offsets])
        parameters, context = ctypes.addressof(pointers), int(self._context)
        shape = (grid, contract.block, contract.dynamic_lds)

        def start(stream: int, _keep_alive: Any = (block, pointers)) -> None:
            config = _configuration(shape, stream)
            if int(driver.cuCtxGetCurrent()[1]) != context:
                with self._current():
                    _call(driver.cuLaunchKernelEx, config, handle, parameters, 0)
            elif status := driver.cuLaunchKernelEx(config, handle, parameters, 0)[0]:
                raise _failure(driver.cuLaunchKernelEx, status)

        return start

    def allocate(self, size: int) -> int:
        with self._current(), _outside_capture():
            return int(_call(driver.cuMemAlloc, size))

    def free(self, address: int) -> None:
        with suppress(Error), self._current(), _outside_capture():
            _call(driver.cuMemFree, address)

    def zero(self, address: int, size: int) -> None:
        with self._current(), _outside_capture():
            stream = _call(driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
            try:
                _call(driver.cuMemsetD8Async, address, 0, size, stream)
                _call(driver.cuStreamSynchronize, stream)
            finally:
                _call(driver.cuStreamDestroy, stream)

    def upload(self, address: int, host_address: int, size: int, stream: int) -> None:
        with self._current():
            _call(driver.cuMemcpyHtoDAsync, address, host_address, size, stream)
            _call(driver.cuStreamSynchronize, stream)

    def download(self, host_address: int, address: int, size: int, stream: int) -> None:
        with self._current():
            _call(driver.cuMemcpyDtoHAsync, host_address, address, size, stream)
            _call(driver.cuStreamSynchronize, stream)

    def synchronize(self, stream: int) -> None:
        with self._current():
            _call(driver.cuStreamSynchronize, stream)

    def time(self, work: Callable[[], object], stream: int) -> float:
        with self._current(), _event() as before, _event() as after:
            _call(driver.cuEventRecord, before, stream)
            work()
            _call(driver.cuEventRecord, after, stream)
            _call(driver.cuEventSynchronize, after)
            return _milliseconds(before, after) / 1000

    @cached_property
    def _context(self) -> Any:
        """Made at first use, since a context takes memory on its GPU."""
        return _call(driver.cuDevicePrimaryCtxRetain, self._device)

    @contextmanager
    def _current(self) -> Iterator[None]:
        _call(driver.cuCtxPushCurrent, self._context)
        try:
            yield
        finally:
            driver.cuCtxPopCurrent()

    def _attribute(self, name: str) -> int:
        attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(_call(driver.cuDeviceGetAttribute, attribute, self._device))


def _compile(ptx: bytes) -> Any:
    log, option = bytearray(_LOG_BYTES), driver.CUjit_option
    options = [option.CU_JIT_ERROR_LOG_BUFFER, option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
    status, module = driver.cuModuleLoadDataEx(ptx + b"\0", 2, options, [log, _LOG_BYTES])
    if status:
        reason = log.partition(b"\0")[0].decode(errors="replace").strip().partition("\n")[0]
        raise Error(
            f"the CUDA driver refused the kernel ({reason or status.name}); "
            "it needs a driver for CUDA 12.3 or later"
        )
    return module


@lru_cache(maxsize=1024)
def _configuration(shape: tuple[Dim3, Dim3, int], stream: int) -> Any:
    """Our kernels wait for earlier ones themselves, so they may start before those have ended."""
    early = driver.CUlaunchAttribute()
    early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early.value.programmaticStreamSerializationAllowed = 1
    config = driver.CUlaunchConfig()
    grid, block, config.sharedMemBytes = shape
    config.gridDimX, config.gridDimY, config.gridDimZ = grid
    config.blockDimX, config.blockDimY, config.blockDimZ = block
    config.hStream, config.attrs, config.numAttrs = stream, [early], 1
    return config


@lru_cache(maxsize=4096)
def _encode(
    element_type: str,
    swizzle: str,
    address: int,
    extents: Sequence[int],
    strides: Sequence[int],
    box: Sequence[int],
) -> bytes:
    """A tensor map."""
    encoded = _call(
        driver.cuTensorMapEncodeTiled,
        getattr(driver.CUtensorMapDataType, element_type),
        len(extents),
        address,
        [driver.cuuint64_t(extent) for extent in extents],
        [driver.cuuint64_t(stride) for stride in strides],
        [driver.cuuint32_t(extent) for extent in box],
        [driver.cuuint32_t(1)] * len(extents),
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, swizzle),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(encoded.getPtr(), _MAP_BYTES)


@contextmanager
def _outside_capture() -> Iterator[None]:
    """Allow this thread the calls that would break a graph capture in progress."""
    relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    before = _call(driver.cuThreadExchangeStreamCaptureMode, relaxed)
    try:
        yield
    finally:
        _call(driver.cuThreadExchangeStreamCaptureMode, before)


@contextmanager
def _event() -> Iterator[Any]:
    event = _call(driver.cuEventCreate, 0)
    try:
        yield event
    finally:
        _call(driver.cuEventDestroy, event)


def _milliseconds(before: Any, after: Any) -> float:
    """Past cuda-bindings, which from 13 on asks for a form of this call that came in CUDA 12.8."""
    elapsed, events = ctypes.c_float(), (ctypes.c_void_p(int(event)) for event in (before, after))
    if status := ctypes.CDLL("libcuda.so.1").cuEventElapsedTime(ctypes.byref(elapsed), *events):
        raise _failure(driver.cuEventElapsedTime, driver.CUresult(status))
    return elapsed.value


def _call(function: Any, *args: Any) -> Any:
    try:
        status, *results = function(*args)
    except RuntimeError as error:  # how cuda-bindings says that the driver lacks a function
        raise Error(f"{error}; install a driver for CUDA 12.3 or later") from None
    if status:
        raise _failure(function, status)
    return results[0] if results else None


def _failure(function: Any, status: Any) -> Error:
    return Error(f"{function.__name__} failed with {status.name} ({int(status)})")
