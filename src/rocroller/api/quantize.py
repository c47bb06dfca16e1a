"""`rr.quantize`."""

from __future__ import annotations

import functools
from typing import Any

from rocroller import dtypes
from rocroller.api import autograd, bands
from rocroller.api.dispatch import Dispatcher
from rocroller.api.kernel import as_tuple, call_with_a_stream_or_workspace
from rocroller.api.language.quantized import quantized
from rocroller.api.language.value import Value
from rocroller.api.problem import Problem, state
from rocroller.api.quantizing import quantize_numpy, schemes
from rocroller.api.quantizing.schemes import Scheme
from rocroller.api.quantizing.stored_arrays import (
    array_view,
    elements_of,
    like,
    stored_like,
    to_numpy,
)
from rocroller.api.scaled import Scaled
from rocroller.api.specs import axis_number
from rocroller.dtypes import bf16, f16, f32, fp4
from rocroller.errors import Error
from rocroller.runtime import arrays

_KERNELS_TAKE = (f32, f16, bf16)


def quantize(
    array: Any,
    dtype: Any = fp4,
    axis: int = -1,
    *,
    block: Any = None,
    arch: str | None = None,
    out: Scaled | None = None,
    stream: Any = None,
) -> Any:
    """`array` as an operand of `@`, in which the codes of each block share a scale.

    A kernel does this for an array on a GPU, or if `arch` is given, and NumPy otherwise, with the
    same bits. Formats for weights always go through the host. A traced function may return the
    result. A block that holds NaN or infinity becomes all NaN.

    Args:
        dtype: The codes' type.
        axis: The one that is K: either of the last two.
        block: The rows and k that share a scale, with None for all of either. The scales are f32,
            or for 4-bit integers those of an f16 or bf16 array have its type. Unsigned codes get
            zero points. Without it, the format is OCP's MX. For fp4, (1, 16) is NVFP4.
        out: An earlier result, for a kernel to overwrite.
    """
    dtype = dtypes.dtype(dtype)
    shape, source, is_on_gpu = _described(array)
    rank, axis = len(shape), axis_number(axis)
    if rank > 1 and axis in (-2, rank - 2):
        options = {"block": block, "arch": arch, "out": getattr(out, "mT", out), "stream": stream}
        result = quantize(array.swapaxes(-1, -2), dtype, **options)
        return result.mT if out is None else out
    if axis not in (-1, rank - 1):
        raise Error(f"axis cannot be {axis!r:.20}; blocks lie along one of the last two axes")
    if isinstance(array, Value):
        if out is not None or stream is not None:
            raise Error("out and stream belong to a whole kernel; give them to the outer call")
        return quantized(array, dtype, block)
    scheme = schemes.scheme_of(dtype, block, shape[-1])
    has_kernel = scheme.has_kernel and source in _KERNELS_TAKE
    if has_kernel and (is_on_gpu or arch is not None):
        own_block = None if scheme.kind == schemes.MX else scheme.block
        return _by_kernel(array, as_tuple(out), stream, (dtype.name, own_block, arch))
    if arch is None and out is None and stream is None:
        return _on_the_host(array, scheme)
    if has_kernel:
        raise Error("out and stream are for a kernel; move the array to a GPU, or give arch")
    raise Error(f"kernels quantize only to {schemes.KERNELS_MAKE}; leave arch, out and stream out")


def run(args: tuple[Any, ...], outs: tuple[Any, ...], *options: Any, stream: Any = None) -> Any:
    return dispatcher(*options).run(args, outs, stream)


def dispatcher(dtype: str, block: Any, arch: str | None) -> Dispatcher:
    if not (arch is None or isinstance(arch, str)):
        raise Error("arch must be a name such as 'gfx942'")
    return _dispatcher(dtype, block, arch)


@functools.cache
def _dispatcher(dtype: str, block: Any, arch: str | None) -> Dispatcher:
    def stated(args: tuple[Any, ...], outs: tuple[Any, ...]) -> Problem:
        return state(lambda x: quantized(x, dtypes.dtype(dtype), block), args, outs)

    return Dispatcher(stated, "quantize", arch, bands.coarse)


def _described(array: Any) -> tuple[tuple[Any, ...], Any, bool]:
    """Its shape and type, and whether it is on a GPU."""
    if isinstance(array, Value):
        shape, dtype, is_on_gpu = array._term.shape, array.dtype, False
    elif autograd.tensors_of([array]) and hasattr(array, "is_cuda"):  # which may have no memory
        (shape, dtype), is_on_gpu = elements_of(array), array.is_cuda
    else:
        view = array_view(array, "what is quantized")
        shape, dtype, is_on_gpu = view.shape, view.dtype, view.gpu is not None
    if not shape:
        raise Error("what is quantized must be an array with at least one axis")
    return shape, dtype, is_on_gpu


def _by_kernel(array: Any, outs: tuple[Any, ...], stream: Any, options: tuple[Any, ...]) -> Any:
    """Nobody expects a gradient of codes, so this gives no warning of one that is cut."""
    if not autograd.is_watched((array, *outs)):
        autograd.before_launch((), outs)
        return run((array,), outs, *options, stream=stream)
    args = (array.detach() if autograd.tensors_of([array]) else array,)
    if stream is not None:
        return call_with_a_stream_or_workspace(
            lambda *_: run(args, outs, *options, stream=stream), args, outs, stream
        )
    return autograd.call_operator(("quantize", *options), args, outs)[0]


@autograd.unrecorded
def _on_the_host(array: Any, scheme: Scheme) -> Scaled:
    with arrays.needing_memory(array_view(array, "what is quantized").shape):
        values = to_numpy(array)
        parts = quantize_numpy.quantized(values, scheme)
    data = stored_like(parts.pop("data"), array)
    others = {name: like(part, array) for name, part in parts.items()}
    return Scaled(data, dtype=scheme.dtype, stored_shape=values.shape, block=scheme.block, **others)
