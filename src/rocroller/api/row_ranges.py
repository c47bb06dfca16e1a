"""Finding every kernel that calls need as their number of rows varies."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from rocroller import runtime
from rocroller.api import blocks
from rocroller.api.bands import typical_sizes
from rocroller.api.dispatch import Dispatcher
from rocroller.api.kernel import Kernel
from rocroller.api.problem import Problem
from rocroller.api.scaled import Scaled
from rocroller.api.specs import Spec, is_array, view_of, whole_numbers
from rocroller.command import Attention
from rocroller.errors import Error
from rocroller.runtime import tuning_table

_MAX_SIZES = 2**20
_ALIGNED_ROWS = 16  # an array of any type is as aligned as it gets with a multiple of these


def kernels_for_rows(
    dispatcher: Dispatcher, args: tuple[Any, ...], m: int | Iterable[int] | None
) -> list[Kernel]:
    """The distinct kernels, loaded. The result's rows vary, in every array that has them."""
    example = dispatcher.state(args, ())
    if m is None:
        return [_loaded(dispatcher.kernel_of(example), example)]
    if isinstance(example.command, Attention):
        raise Error("attention has no one number of rows; leave m out, and precompile each shape")
    sizes, varying = sizes_in(m), _dims_with_rows(example)
    kernels: dict[Any, Kernel] = {}

    def outcome(rows: int) -> Any:
        resized = [
            _with_rows(x, varying[i], rows) if i in varying else x for i, x in enumerate(args)
        ]
        problem = dispatcher.state(tuple(map(_without_data, resized)), ())._replace(gpu=example.gpu)
        kernel = dispatcher.kernel_of(problem)
        kernels.setdefault(kernel._launcher, kernel)
        typical = typical_sizes(problem, kernel.arch, dispatcher.bands)
        is_banded = problem.command.products or problem.command.reductions
        return kernel._launcher, typical if is_banded else None

    by_alignment = defaultdict(list)
    for rows in sizes:
        by_alignment[math.gcd(rows, _ALIGNED_ROWS)].append(rows)
    for alike in by_alignment.values():
        _visit_each_change(alike, outcome)
    for rows in _tuned_rows(example, args, varying).intersection(sizes):
        for near in {rows - 1, rows, rows + 1}.intersection(sizes):
            outcome(near)
    return [_loaded(kernel, example) for kernel in kernels.values()]


def sizes_in(m: int | Iterable[int]) -> list[int]:
    return sorted(set(whole_numbers(m, "m", _MAX_SIZES)))


def _visit_each_change(sizes: Sequence[int], outcome: Callable[[int], Any]) -> None:
    """Tracing every size would take long, so a stretch whose ends agree is passed over."""
    pending = [(0, outcome(sizes[0]), len(sizes) - 1, outcome(sizes[-1]))]
    while pending:
        low, at_low, high, at_high = pending.pop()
        if high - low > 1 and at_low != at_high:
            middle = (low + high) // 2
            at_middle = outcome(sizes[middle])
            pending += [(middle, at_middle, high, at_high), (low, at_low, middle, at_middle)]


def _tuned_rows(example: Problem, args: Sequence[Any], varying: Mapping[int, int]) -> set[int]:
    """The tuning table has exact sizes, which may lie inside a band."""
    if not example.command.products or not example.sizes["m"]:
        return set()
    parameter, dim = next(iter(varying.items()))
    batch = example.sizes["m"] // args[parameter].shape[dim]
    n, k = example.sizes["n"], example.sizes["k"]
    tuned = [(key.m, key.n) for key in tuning_table.in_use() if key.k == k]
    return {m // batch for pair in tuned for m, other in (pair, pair[::-1]) if other == n}


def _loaded(kernel: Kernel, example: Problem) -> Kernel:
    gpu = example.gpu or runtime.local_gpu(kernel.arch)
    if gpu:
        kernel._launcher.function(gpu)
    return kernel


def _dims_with_rows(problem: Problem) -> dict[int, int]:
    """For each argument that has the result's rows, its dimension with them."""
    signature = problem.signature
    rows = signature.groups["m"][-1:] if problem.command.products else _second_last(problem)
    found = {
        use.parameter: use.dims.index(dim)
        for use in signature.uses
        for dim in rows
        if use.part == "data" and use.dims and dim in use.dims
    }
    if not found:
        raise Error("no argument has rows to vary; give a matrix")
    return found


def _second_last(problem: Problem) -> tuple[int]:
    """Of the dimensions that the kernel covers, or the only one."""
    dims = [dim for axis in problem.command.axes for dim in problem.signature.groups[axis]]
    return (max([0, *(dim - 1 for dim in dims if isinstance(dim, int))]),)


def _without_data(value: Any) -> Any:
    if isinstance(value, Scaled):
        return value._mapped(_without_data)
    if not is_array(value):
        return value
    view = view_of(value)
    return Spec(view.shape, view.dtype, view.strides)


def _with_rows(array: Any, dim: int, rows: int) -> Spec | Scaled:
    """A spec that is laid out like `array`."""
    if isinstance(array, Scaled):
        if array.transposed or array.shuffled:
            raise Error(
                "the rows of a transposed or shuffled operand cannot vary; pass a plain one"
            )
        stored = (*array.stored_shape[:dim], rows, *array.stored_shape[dim + 1 :])
        parts: dict[str, Any] = {"data": _with_rows(array.data, dim, rows)}
        for name, view in array._views().items():
            if name not in ("data", "order"):
                count = blocks.counts(stored, array._shares(name, view.shape))[dim]
                parts[name] = _with_rows(array._parts[name], dim, count)
        return replace(array, stored_shape=stored, **parts)
    view = view_of(array)
    shape, strides = list(view.shape), list(view.strides)
    order = _fastest_first(view.shape, view.strides, dim)
    shape[dim] = rows
    if dim in order:
        faster, slower = order[: order.index(dim)], order[order.index(dim) :]
        step = max([strides[dim], 1, *(shape[each] * strides[each] for each in faster)])
        for each in slower:
            strides[each], step = step, step * max(shape[each], 1)
    return Spec(tuple(shape), view.dtype, tuple(strides))


def _fastest_first(shape: Sequence[int], strides: Sequence[int], dim: int) -> list[int]:
    """The dimensions that move through memory. A single row's stride says little of its place."""
    moving = [each for each in range(len(shape)) if shape[each] > 1 and strides[each]]
    moving.sort(key=lambda each: abs(strides[each]))
    if shape[dim] <= 1:
        is_fastest = strides[dim] == 1 and 1 not in (strides[each] for each in moving)
        moving.insert(0 if is_fastest else sum(each > dim for each in moving), dim)
    return moving
