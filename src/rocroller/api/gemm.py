"""`rr.matmul`."""

from __future__ import annotations

import functools
from numbers import Real
from typing import Any

from rocroller import dtypes
from rocroller.api import autograd, bands, products
from rocroller.api.kernel import as_tuple, call_with_a_stream_or_workspace
from rocroller.api.language import operations
from rocroller.api.language.functions import where
from rocroller.api.language.promotion import promote
from rocroller.api.language.value import Value, lifted
from rocroller.api.problem import Problem, state
from rocroller.api.specs import is_array, view_of
from rocroller.command.gemm import scaled_sum
from rocroller.errors import Error


def matmul(
    a: Any,
    b: Any,
    c: Any = None,
    alpha: Any = 1.0,
    beta: Any = 0.0,
    out: Any = None,
    out_dtype: Any = None,
    arch: str | None = None,
    stream: Any = None,
) -> Any:
    """alpha * (a @ b) + beta * c, by a kernel that is compiled at first need and then kept.

    `a` and `b` are as for `@` in NumPy, or made by `rr.scaled`. `c` broadcasts, and is not read
    when `beta` is 0. `alpha` and `beta` are numbers or arrays. The result has `out_dtype`, else the
    type of `out`, else the promoted type of the arrays.
    """
    args, outs = arguments(a, b, c, alpha, beta), as_tuple(out)
    if not autograd.is_watched((*args, *outs)):
        autograd.before_launch(args, outs)
        try:
            return run(args, outs, out_dtype, arch, stream)
        except Error as error:
            autograd.blame_autocast(error, args)
            raise
    if stream is not None:
        return call_with_a_stream_or_workspace(
            lambda *_: run(args, outs, out_dtype, arch, stream), args, outs, stream
        )
    callee = products.callee("matmul", out_dtype, outs, arch)
    return autograd.call_operator(callee, args, outs, detach=True)[0]


def arguments(a: Any, b: Any, c: Any, alpha: Any, beta: Any) -> tuple[Any, ...]:
    """The same, with None for a factor that has no effect."""
    return a, b, c, _factor(alpha, 1), _factor(beta, 0)


def run(
    args: tuple[Any, ...],
    outs: tuple[Any, ...],
    out_dtype: Any,
    arch: str | None,
    stream: Any = None,
) -> Any:
    return dispatcher(out_dtype, arch).run(with_exact_factors(args), outs, stream)


def with_exact_factors(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Whole factors of an integer product become ints, so that it stays exact."""
    a, _, _, alpha, beta = args
    if (alpha is None and beta is None) or not (_is_whole(alpha) and _is_whole(beta)):
        return args
    if not is_array(a) or (_known(getattr(a, "dtype", None)) or view_of(a).dtype).kind == "float":
        return args
    return (*args[:3], *(None if factor is None else int(factor) for factor in args[3:]))


def problem_for(args: tuple[Any, ...], outs: tuple[Any, ...], out_dtype: Any) -> Problem:
    if args[2] is None and args[4] is not None:
        raise Error("beta is not 0, but there is no c; pass c, or leave beta out")
    if args[0] is None or args[1] is None:
        raise Error("a and b must be arrays, not None")

    def gemm(a: Value, b: Value, c: Value | None, alpha: Value | None, beta: Value | None) -> Value:
        def combined(product: Value, c: Value | None) -> Value:
            terms = [1 if alpha is None else alpha, product]
            if c is not None and beta is not None:
                terms += [beta, where(beta == 0, 0, c) if is_array(args[4]) else c]
            return lifted(functools.partial(operations.of_one_type, scaled_sum), *terms)

        product = a @ b
        promoted = promote([x.dtype for x in (combined(product, c), c) if x is not None])
        result = promoted if out_dtype is None else dtypes.dtype(out_dtype)
        if result.kind == "float":  # integers could overflow before they are converted
            product, c = (_as_float(x, result) for x in (product, c))
        return combined(product, c).astype(result)

    return state(gemm, args, outs)


dispatcher = products.dispatchers("matmul", problem_for, bands.fine)


def _as_float(x: Any, result: dtypes.DType) -> Any:
    return x if x is None or x.dtype.kind == "float" else x.astype(result.wide)


@functools.cache
def _known(array_type: Any) -> dtypes.DType | None:
    """Far quicker than a View, for the usual libraries."""
    try:
        return dtypes.dtype(array_type)
    except Error:
        return None


def _factor(value: Any, neutral: int) -> Any:
    if type(value) is float or isinstance(value, Real):
        try:
            return None if value == neutral else float(value)
        except OverflowError:
            raise Error("alpha or beta is too large for any float; use math.inf") from None
    return value


def _is_whole(factor: Any) -> bool:
    return factor is None or (type(factor) is float and factor.is_integer() and abs(factor) < 2**31)
