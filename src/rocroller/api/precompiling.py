"""`rr.precompile`."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from rocroller import runtime
from rocroller.api import gemm, linear
from rocroller.api.defaults import representative_rows
from rocroller.api.dispatch import kernel_of
from rocroller.api.kernel import Kernel
from rocroller.api.problem import Problem
from rocroller.api.scaled import Scaled
from rocroller.api.specs import Spec, is_array, spec, view_of, whole_numbers
from rocroller.errors import Error

_MAX_SIZES = 2**20
_ALIGNED_ROWS = 16  # a column-major matrix of any type is aligned if it has a multiple of these


def precompile(
    a: Any,
    b: Any = None,
    c: Any = None,
    alpha: Any = 1.0,
    beta: Any = 0.0,
    *,
    m: int | Iterable[int],
    out_dtype: Any = None,
    arch: str | None = None,
) -> list[Kernel]:
    """Compile and load every kernel that calls with these numbers of rows will need.

    `precompile(a, b, m=range(1, 4097))` takes the arguments of `rr.matmul`, as arrays or specs. The
    rows of `a` vary, and those of `c`, `alpha` and `beta` if they have as many.
    `precompile(model, m=...)` does the same for each `rr.nn.Linear` in a `torch.nn.Module`.

    Returns the distinct kernels.
    """
    if isinstance(m, range) and len(m) > _MAX_SIZES:
        raise Error(f"m lists over {_MAX_SIZES} sizes; give a shorter range")
    # One size of each kind that can need another kernel.
    kinds = {
        (representative_rows(n), n == 1, n % _ALIGNED_ROWS == 0): n for n in whole_numbers(m, "m")
    }
    torch, kernels = sys.modules.get("torch"), {}
    if torch and isinstance(a, torch.nn.Module):
        if any(each is not None for each in (b, c, out_dtype, arch)) or (alpha, beta) != (1, 0):
            raise Error("a model's layers have their own weights, types and arch; give only m")
        problems = _of_model(a, kinds.values())
    else:
        args = gemm.arguments(a, b, c, alpha, beta)
        gpu = gemm.problem_for(args, (), out_dtype).gpu
        resized = (gemm.problem_for(_resized(args, n), (), out_dtype) for n in kinds.values())
        problems = ((problem._replace(gpu=gpu), arch, "matmul") for problem in resized)
    for problem, target, name in problems:
        kernel = kernel_of(problem, target, name)
        if gpu := problem.gpu or runtime.local_gpu(kernel.arch):
            kernel._launcher.function(gpu)
        kernels[kernel._launcher] = kernel
    return list(kernels.values())


def _of_model(model: Any, sizes: Iterable[int]) -> Iterator[tuple[Problem, str | None, str]]:
    nn = sys.modules.get("rocroller.nn")  # without it, no model can have its layers
    layers = {
        (layer.extra_repr(), layer.weight.dtype, layer.weight.stride(), layer.weight.device): layer
        for layer in model.modules()
        if nn and isinstance(layer, nn.Linear)
    }
    if not layers:
        raise Error("the model has no rr.nn.Linear; replace its layers with rr.nn.Linear.of(layer)")
    for layer in layers.values():
        for rows in sizes:
            args = (spec((rows, layer.in_features), layer.weight.dtype), layer.weight, layer.bias)
            problem = linear.problem_for(tuple(map(_without_data, args)), (), layer.activation)
            yield problem._replace(gpu=view_of(layer.weight).gpu), layer.arch, "linear"


def _resized(args: tuple[Any, ...], rows: int) -> tuple[Any, ...]:
    a, b, *others = args
    if len(a.shape) < 2:
        raise Error("a has no rows to vary; give a matrix")
    follows = [is_array(x) and x.shape[-2:-1] == a.shape[-2:-1] for x in others]
    others = [_with_rows(x, rows) if too else x for x, too in zip(others, follows, strict=True)]
    return tuple(map(_without_data, (_with_rows(a, rows), b, *others)))


def _without_data(value: Any) -> Any:
    if isinstance(value, Scaled):
        return replace(value, data=_without_data(value.data), scales=_without_data(value.scales))
    if not is_array(value):
        return value
    view = view_of(value)
    return Spec(view.shape, view.dtype, view.strides)


def _with_rows(array: Any, rows: int) -> Spec | Scaled:
    """A spec that is laid out like `array`."""
    if isinstance(array, Scaled):
        if array.transposed or array.shuffled:
            raise Error(
                "the rows of a transposed or shuffled operand cannot vary; pass a plain one"
            )
        data, scales = (
            _with_rows(x, rows) if is_array(x) else x for x in (array.data, array.scales)
        )
        *batch, _, k = array.stored_shape
        return replace(array, data=data, scales=scales, stored_shape=(*batch, rows, k))
    view = view_of(array)
    (*batch, _, columns), (row_step, column_step) = view.shape, view.strides[-2:]
    if row_step == 1 != column_step:
        return spec((*batch, columns, rows), view.dtype).swapaxes(-1, -2)
    padded = spec((*batch, rows, max(row_step, columns)), view.dtype)
    return replace(padded, shape=(*batch, rows, columns))
