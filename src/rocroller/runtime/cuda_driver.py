"""The CUDA driver, through `cuda-bindings`: contexts, loading PTX, and launches."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any

from rocroller.contract import Contract
from rocroller.errors import Error

try:
    from cuda.bindings import driver
except ImportError:
    raise Error("running on sm_90a needs cuda-bindings: pip install 'rocroller[cuda]'") from None

_MAP_BYTES, _MAP_FIELDS = 128, 6
_LOG_BYTES = 4096


def call(function: Any, *args: Any) -> Any:
    """A driver function's result, or an Error that names its failure."""
    status, *results = function(*args)
    if status:
        text = driver.cuGetErrorString(status)[1] or b"unknown error"
        raise Error(f"{function.__name__} failed with {status.name}: {text.decode()}")
    return results[0] if results else None


@cache
def device_count() -> int:
    """0 where there is no driver or no GPU."""
    try:
        call(driver.cuInit, 0)
        return int(call(driver.cuDeviceGetCount))
    except (Error, RuntimeError, OSError):  # cuda-bindings raises these if libcuda is missing
        return 0


class Context:
    """A device's primary context, which PyTorch and CuPy use too."""

    def __init__(self, ordinal: int) -> None:
        if ordinal >= device_count():
            raise Error(f"there is no CUDA device {ordinal}; check the driver with nvidia-smi")
        self.device = call(driver.cuDeviceGet, ordinal)
        self._handle = call(driver.cuDevicePrimaryCtxRetain, self.device)
        self._address = int(self._handle)

    def attribute(self, name: str) -> int:
        attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call(driver.cuDeviceGetAttribute, attribute, self.device))

    def is_current(self) -> bool:
        return int(driver.cuCtxGetCurrent()[1]) == self._address

    @contextmanager
    def entered(self) -> Iterator[None]:
        call(driver.cuCtxPushCurrent, self._handle)
        try:
            yield
        finally:
            driver.cuCtxPopCurrent()


class Function:
    """A loaded kernel. It is never unloaded, since a captured graph may outlive this object."""

    def __init__(self, context: Context, code_object: bytes, contract: Contract) -> None:
        self._context = context
        with context.entered():
            self.handle = call(
                driver.cuModuleGetFunction, _load(code_object), contract.name.encode()
            )
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call(driver.cuFuncSetAttribute, self.handle, limit, contract.dynamic_lds)
        self._maps = [(m.element_bytes, m.box) for m in contract.tensor_maps]
        self._encoded = lru_cache(maxsize=1024)(self._encode)

        # One buffer holds the parameters. The driver copies them out before a launch returns.
        offsets, end = [], 0
        for size in [_MAP_BYTES] * len(self._maps) + [a.size for a in contract.arguments]:
            offsets.append(end + -end % size)
            end = offsets[-1] + size
        self._buffer = ctypes.create_string_buffer(end + 8)
        start = ctypes.addressof(self._buffer)
        self._pointers = (ctypes.c_void_p * len(offsets))(*(start + offset for offset in offsets))
        self._parameters = ctypes.addressof(self._pointers)
        self._config = _configure(contract)
        self._grid: Sequence[int] = ()
        self._stream: int | None = None
        self._lock = threading.Lock()

    def launch(
        self, grid: Sequence[int], arguments: bytes, stream: int, map_fields: tuple[int, ...]
    ) -> None:
        if not self._context.is_current():
            with self._context.entered():
                return self.launch(grid, arguments, stream, map_fields)
        config = self._config
        with self._lock:
            if grid != self._grid or stream != self._stream:
                config.gridDimX, config.gridDimY, config.gridDimZ = self._grid = grid
                config.hStream = self._stream = stream
            self._buffer.raw = self._encoded(map_fields) + arguments
            call(driver.cuLaunchKernelEx, config, self.handle, self._parameters, 0)

    def _encode(self, fields: tuple[int, ...]) -> bytes:
        return b"".join(
            _tensor_map(*form, fields[i * _MAP_FIELDS : (i + 1) * _MAP_FIELDS])
            for i, form in enumerate(self._maps)
        )


def _load(ptx: bytes) -> Any:
    log, option = bytearray(_LOG_BYTES), driver.CUjit_option
    options = [option.CU_JIT_ERROR_LOG_BUFFER, option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
    status, module = driver.cuModuleLoadDataEx(ptx + b"\0", 2, options, [log, _LOG_BYTES])
    if status:
        reason = log.partition(b"\0")[0].decode(errors="replace").strip().partition("\n")[0]
        raise Error(
            f"the CUDA driver refused the kernel ({reason or status.name}); "
            "it needs an H100 or H200 and a driver for CUDA 12.3 or later"
        )
    return module


def _configure(contract: Contract) -> Any:
    """Our kernels wait for earlier ones themselves, so they may start before those have ended."""
    early = driver.CUlaunchAttribute()
    early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early.value.programmaticStreamSerializationAllowed = 1
    config = driver.CUlaunchConfig()
    config.blockDimX, config.blockDimY, config.blockDimZ = contract.block
    config.sharedMemBytes, config.attrs, config.numAttrs = contract.dynamic_lds, [early], 1
    return config


@lru_cache(maxsize=4096)
def _tensor_map(element_bytes: int, box: tuple[int, int], fields: tuple[int, ...]) -> bytes:
    address, *extents = fields[:4]
    span = box[0] * element_bytes
    swizzle = f"{span}B" if span > 16 else "NONE"
    encoded = call(
        driver.cuTensorMapEncodeTiled,
        getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * element_bytes}"),
        len(extents),
        address,
        [driver.cuuint64_t(extent) for extent in extents],
        [driver.cuuint64_t(stride) for stride in fields[4:]],
        [driver.cuuint32_t(extent) for extent in (*box, 1)],
        [driver.cuuint32_t(1)] * len(extents),
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(encoded.getPtr(), _MAP_BYTES)
