"""What `rr.matmul` and `rr.grouped_matmul` share: kernels for each type of result and target."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from rocroller import dtypes
from rocroller.api.bands import Bands
from rocroller.api.dispatch import Dispatcher
from rocroller.api.problem import Problem
from rocroller.api.specs import is_array, view_of
from rocroller.errors import Error


def dispatchers(
    name: str, problem_for: Callable[[Any, Any, Any], Problem], bands: Bands
) -> Callable[[Any, str | None], Dispatcher]:
    """By `out_dtype` and `arch`. `problem_for` takes the arguments, the outputs and that type."""

    @functools.lru_cache(maxsize=256)
    def kept(out_dtype: Any, arch: str | None) -> Dispatcher:
        def stated(args: tuple[Any, ...], outs: tuple[Any, ...]) -> Problem:
            is_outs = out_dtype is None and outs and is_array(outs[0])
            return problem_for(args, outs, view_of(outs[0]).dtype if is_outs else out_dtype)

        return Dispatcher(stated, name, arch, bands)

    def dispatcher(out_dtype: Any, arch: str | None) -> Dispatcher:
        try:
            return kept(out_dtype, arch)
        except TypeError:
            raise Error(
                "out_dtype must be an element type, and arch a name such as 'gfx942'"
            ) from None

    return dispatcher


def callee(name: str, out_dtype: Any, outs: tuple[Any, ...], arch: str | None) -> tuple[Any, ...]:
    """What stands for the product in a graph, where the results' type is not left to `outs`."""
    if out_dtype is None and outs:
        out_dtype = getattr(outs[0], "dtype", None)
    return name, None if out_dtype is None else dtypes.dtype(out_dtype).name, arch
