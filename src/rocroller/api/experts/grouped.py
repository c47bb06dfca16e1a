"""`rr.grouped_matmul`."""

from __future__ import annotations

import functools
from typing import Any

from rocroller.api import autograd, bands, products
from rocroller.api.kernel import as_tuple
from rocroller.api.language.grouped import grouped_product
from rocroller.api.language.value import Value, lifted
from rocroller.api.problem import Problem, state
from rocroller.errors import Error


def grouped_matmul(
    x: Any,
    w: Any,
    offsets: Any,
    bias: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    arch: str | None = None,
    stream: Any = None,
) -> Any:
    """Each group of x's rows times a matrix of its own, by one kernel that never asks the host.

    Inside a traced function it takes any epilogue, and gathers the rows of `x[ids]` itself.

    Args:
        x: [rows, K], an array or a Scaled.
        w: [groups, K, N]. For a Scaled stack of [groups, N, K], pass its `.mT`.
        offsets: [groups], int32 or int64: the row at which each group ends. Later rows are 0.
        bias: [groups, N].
        out_dtype: By default the type of `out`, or else that of `x @ w[0]`.
    """
    args = x, w, offsets, bias
    if isinstance(x, Value) or isinstance(w, Value) or isinstance(offsets, Value):
        if out is not None or arch is not None or stream is not None:
            raise Error(
                "out, arch and stream belong to a whole kernel; give them to the outer call"
            )
        return _traced(*args, out_dtype=out_dtype)
    outs = as_tuple(out)
    if not autograd.is_watched((*args, *outs)):
        return _run_now(args, outs, out_dtype, arch, stream)
    if stream is not None:
        return autograd.call_with_a_closure_or_a_stream(
            _run_now, args, outs, out_dtype, arch, stream
        )
    callee = products.callee("grouped_matmul", out_dtype, outs, arch)
    return autograd.call_operator(callee, args, outs)[0]


def run(args: tuple[Any, ...], outs: tuple[Any, ...], out_dtype: Any, arch: str | None) -> Any:
    return dispatcher(out_dtype, arch).run(args, outs)


def _run_now(args: tuple[Any, ...], outs: Any, out_dtype: Any, arch: Any, stream: Any) -> Any:
    launch = functools.partial(dispatcher(out_dtype, arch).run, args, outs, stream)
    return autograd.with_no_backward(launch, args, outs)


def _traced(x: Any, w: Any, offsets: Any, bias: Any, *, out_dtype: Any) -> Value:
    result = lifted(grouped_product, x, w, offsets, bias)
    return result if out_dtype is None else result.astype(out_dtype)


def _problem_for(args: tuple[Any, ...], outs: tuple[Any, ...], out_dtype: Any) -> Problem:
    return state(functools.partial(_traced, out_dtype=out_dtype), args, outs)


dispatcher = products.dispatchers("grouped_matmul", _problem_for, bands.coarse)
