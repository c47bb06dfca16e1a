"""The array libraries: NumPy, PyTorch, CuPy, and others' CPU arrays. Only NumPy is imported."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np

from rocroller import dtypes
from rocroller.dtypes import DType, fp4, u8
from rocroller.errors import Error
from rocroller.runtime import devices
from rocroller.runtime.view import View, dense_strides, host_view

_DLPACK_CPU = 1  # kDLCPU
_MOST_ELEMENTS = 2**56  # beyond any memory. For far more, NumPy raises no MemoryError


class Library:
    """What the runtime needs of an array library, as NumPy does it."""

    def __init__(self, module: Any) -> None:
        self.module = module

    def view(self, array: Any) -> View:
        if type(array) is not np.ndarray:
            if np.ma.is_masked(array):
                raise Error("a kernel would ignore the array's mask; pass array.filled(value)")
            if type(array).__array_ufunc__ is not np.ndarray.__array_ufunc__:
                kind = type(array).__name__
                raise Error(f"a {kind} has arithmetic of its own; pass np.asarray(array)")
        return host_view(np.asarray(array))

    def layout(self, array: Any) -> Any:
        """Equal for arrays whose Views differ only in address."""
        return array.dtype, array.shape, array.strides

    def address(self, array: Any) -> int:
        return array.ctypes.data

    def allocator(
        self, like: Any, shape: Sequence[int], order: Sequence[int], dtype: DType
    ) -> Callable[[], Any]:
        """Makes empty arrays beside `like`. `order` lists their dimensions, slowest first."""
        stored, inverse = [shape[dim] for dim in order], np.argsort(order).tolist()
        return lambda: self.module.empty(stored, dtype.numpy).transpose(inverse)

    def assign(self, target: Any, source: Any) -> None:
        target[...] = source

    def gather(self, target: Any, source: Any, positions: Any, dim: int) -> None:
        """Fills `target` with those positions of `source` along a dimension."""
        target[...] = np.take(self.to_numpy(source), positions, dim)

    def reshaped(self, array: Any, shape: Sequence[int]) -> Any:
        """In the same memory if its strides allow that, and else a copy."""
        return array.reshape(shape)

    def reinterpreted(self, array: Any, dtype: DType) -> Any:
        """The same memory, as another type of the same width."""
        return self.to_numpy(array).view(dtype.numpy)

    def to_numpy(self, array: Any) -> np.ndarray:
        return np.asarray(array)

    def from_numpy(self, array: np.ndarray, like: Any) -> Any:
        return array

    def stream_finder(self, index: int) -> Callable[[], int]:
        """Gives the handle of the library's current stream on a GPU."""
        return lambda: 0

    def using(self, stream: int, index: int) -> AbstractContextManager[Any]:
        """Makes `stream` the current one on a GPU."""
        return nullcontext()


class _DLPack(Library):
    """Arrays of any other library, such as JAX, if they are on the CPU. Results are NumPy's."""

    def view(self, array: Any) -> View:
        return host_view(self.to_numpy(array))

    def layout(self, array: Any) -> Any:
        return super().layout(self.to_numpy(array))

    def address(self, array: Any) -> int:
        return super().address(self.to_numpy(array))

    def assign(self, target: Any, source: Any) -> None:
        self.to_numpy(target)[...] = self.to_numpy(source)

    def reshaped(self, array: Any, shape: Sequence[int]) -> Any:
        return self.to_numpy(array).reshape(shape)

    def to_numpy(self, array: Any) -> np.ndarray:
        if array.__dlpack_device__()[0] != _DLPACK_CPU:
            raise Error(
                f"a {type(array).__name__} on a GPU has no stream that rocroller knows; pass "
                "torch.from_dlpack(x) or cupy.from_dlpack(x), which share its memory"
            )
        # NumPy's from_dlpack knows neither bf16 nor FP8.
        return np.asarray(array) if hasattr(array, "__array__") else np.from_dlpack(array)


class _CuPy(Library):
    """CuPy neither makes nor copies arrays of FP8, but lets a view have any type."""

    def view(self, array: Any) -> View:
        gpu = devices.gpu("hip" if self.module.cuda.runtime.is_hip else "cuda", array.device.id)
        strides = tuple(stride // array.itemsize for stride in array.strides)
        return View(array.data.ptr, array.shape, strides, dtypes.dtype(array.dtype), gpu, array)

    def layout(self, array: Any) -> Any:
        return array.dtype, array.shape, array.strides, array.device.id

    def address(self, array: Any) -> int:
        return array.data.ptr

    def allocator(
        self, like: Any, shape: Sequence[int], order: Sequence[int], dtype: DType
    ) -> Callable[[], Any]:
        stored, inverse = [shape[dim] for dim in order], np.argsort(order).tolist()
        index, elements = like.device.id, dtype.numpy
        integers = np.dtype(f"u{elements.itemsize}")

        def allocate() -> Any:
            with self.module.cuda.Device(index):
                return self.module.empty(stored, integers).view(elements).transpose(inverse)

        return allocate

    def assign(self, target: Any, source: Any) -> None:
        with target.device:
            self._as_integers(target)[...] = self._as_integers(source)

    def gather(self, target: Any, source: Any, positions: Any, dim: int) -> None:
        with target.device:
            source, target = self._as_integers(source), self._as_integers(target)
            self.module.take(source, positions, dim, out=target)

    def reshaped(self, array: Any, shape: Sequence[int]) -> Any:
        with array.device:
            return self._as_integers(array).reshape(shape).view(array.dtype)

    def reinterpreted(self, array: Any, dtype: DType) -> Any:
        return array.view(dtype.numpy)

    def to_numpy(self, array: Any) -> np.ndarray:
        return self._as_integers(array).get().view(array.dtype)

    def from_numpy(self, array: np.ndarray, like: Any) -> Any:
        with like.device:
            return self.module.asarray(self._as_integers(array)).view(array.dtype)

    def stream_finder(self, index: int) -> Callable[[], int]:
        return lambda: self.module.cuda.get_current_stream(index).ptr

    @contextmanager
    def using(self, stream: int, index: int) -> Iterator[None]:
        # CuPy enters a stream only while its device is the current one.
        with self.module.cuda.Device(index), self.module.cuda.ExternalStream(stream, index):
            yield

    def _as_integers(self, array: Any) -> Any:
        return array.view(f"u{array.itemsize}")


class _Torch(Library):
    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.address = module.Tensor.data_ptr  # type: ignore[method-assign]

    def view(self, array: Any) -> View:
        if array.is_nested:
            raise Error("the tensor is nested; pad it with .to_padded_tensor(0)")
        refuse_subclass(self.module, array)
        if array.layout is not self.module.strided:
            raise Error("the tensor is sparse; make it dense with .to_dense()")
        if array.is_neg():
            raise Error("the tensor is lazily negated; pass tensor.resolve_neg()")
        if self.module._C._functorch.is_functorch_wrapped_tensor(array):
            raise Error("a tensor inside vmap or torch.func has no memory; do this outside it")
        if not array.is_cpu and not array.is_cuda:
            raise Error(f"a tensor on {array.device} cannot be used; move it to the CPU or a GPU")
        if array.is_cpu:
            view = host_view(self.to_numpy(array))
        else:  # PyTorch calls AMD's GPUs "cuda" too
            gpu = devices.gpu("hip" if self.module.version.hip else "cuda", array.get_device())
            shape, dtype = tuple(array.shape), self._dtype(array)
            view = View(array.data_ptr(), shape, array.stride(), dtype, gpu, array)
        if self._holds_pairs(array):
            return view.unpacked(
                fp4, -2 if view.strides[-2:-1] == (1,) != view.strides[-1:] else -1
            )
        return view

    def layout(self, array: Any) -> Any:
        return array.dtype, array.shape, array.stride(), array.get_device(), array.is_neg()

    def allocator(
        self, like: Any, shape: Sequence[int], order: Sequence[int], dtype: DType
    ) -> Callable[[], Any]:
        options = {"dtype": self._torch_type(dtype), "device": like.device}
        strides = dense_strides(shape, order)
        return functools.partial(self.module.empty_strided, tuple(shape), strides, **options)

    def assign(self, target: Any, source: Any) -> None:
        self._as_integers(target).copy_(self._as_integers(source))

    def gather(self, target: Any, source: Any, positions: Any, dim: int) -> None:
        source, positions = self._as_integers(source), self.module.as_tensor(positions)
        self.module.index_select(source, dim, positions, out=self._as_integers(target))

    def reinterpreted(self, array: Any, dtype: DType) -> Any:
        return array.detach().view(self._torch_type(dtype))

    def to_numpy(self, array: Any) -> np.ndarray:
        return self._as_integers(array).cpu().numpy().view(self._dtype(array).numpy)

    def from_numpy(self, array: np.ndarray, like: Any) -> Any:
        integers = self.module.from_numpy(array.view(f"i{array.itemsize}"))
        return integers.view(self._torch_type(dtypes.dtype(array.dtype))).to(like.device)

    def stream_finder(self, index: int) -> Callable[[], int]:
        # The public way builds a Stream object, which takes longer than the rest of a launch.
        if raw := getattr(self.module._C, "_cuda_getCurrentRawStream", None):
            return functools.partial(raw, index)
        return lambda: self.module.cuda.current_stream(index).cuda_stream

    def using(self, stream: int, index: int) -> AbstractContextManager[Any]:
        cuda = self.module.cuda
        return cuda.stream(
            cuda.ExternalStream(stream, index) if stream else cuda.default_stream(index)
        )

    def _holds_pairs(self, array: Any) -> bool:
        return str(array.dtype) == "torch.float4_e2m1fn_x2"

    def _dtype(self, array: Any) -> DType:
        return u8 if self._holds_pairs(array) else dtypes.dtype(array.dtype)

    def _torch_type(self, dtype: DType) -> Any:
        if not hasattr(self.module, dtype.numpy_name):
            raise Error(f"this PyTorch has no type for {dtype}; choose another, or use NumPy")
        return getattr(self.module, dtype.numpy_name)

    def _as_integers(self, array: Any) -> Any:
        return as_integers(self.module, array)


# Module -> its array class, and how to handle it.
_LIBRARIES = {
    "numpy": ("ndarray", Library),
    "torch": ("Tensor", _Torch),
    "cupy": ("ndarray", _CuPy),
}


def library(value: Any) -> Library | None:
    """The library that `value` is an array of, if it is one."""
    return library_of_type(type(value))  # type: ignore[arg-type]


def view(array: Any) -> View:
    if (found := library(array)) is None:
        raise Error(f"expected a NumPy, PyTorch or CuPy array, not {type(array).__name__}")
    return found.view(array)


def refuse_subclass(torch: Any, tensor: Any) -> None:
    """A subclass with its own dispatch, such as DTensor, keeps its elements elsewhere."""
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise Error(
            f"a {type(tensor).__name__} has no plain memory for a kernel to use; pass an ordinary "
            "tensor, such as its .to_local() or .dequantize()"
        )


def as_integers(torch: Any, tensor: Any) -> Any:
    """The same memory. PyTorch can do little with its narrow types, and converts what it copies."""
    return tensor.detach().view(getattr(torch, f"int{8 * tensor.element_size()}"))


def too_large(shape: Sequence[int]) -> Error:
    return Error(f"{tuple(shape)} elements do not fit in memory; split the work")


@contextmanager
def needing_memory(shape: Sequence[int]) -> Iterator[None]:
    """For work on the host that allocates in proportion to `shape`, which may be a broadcast's."""
    if not 0 <= math.prod(shape) <= _MOST_ELEMENTS:
        raise too_large(shape)
    try:
        yield
    except MemoryError:
        raise too_large(shape) from None


def stream_handle(stream: Any) -> int:
    """The driver's handle of a PyTorch or CuPy stream, or a handle given as an int."""
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if isinstance(handle, bool) or not isinstance(handle, int) or not 0 <= handle < 2**64:
        raise Error(f"stream cannot be {stream!r:.60}; give a PyTorch or CuPy stream, or a handle")
    return handle


@functools.cache
def library_of_type(type_: type) -> Library | None:
    for name, (array_class, handler) in _LIBRARIES.items():
        if (module := sys.modules.get(name)) and issubclass(type_, getattr(module, array_class)):
            return handler(module)
    # From NumPy 2.6 on, its scalars speak DLPack too.
    is_array = hasattr(type_, "__dlpack__") and not issubclass(type_, np.generic)
    return _DLPack(np) if is_array else None
