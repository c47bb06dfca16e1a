"""Sizes and strides, which are ints or, with dynamic shapes, SymPy's polynomials in them.

A test here holds only if it can be proved for every value of the symbols, so none adds a guard.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache, lru_cache
from typing import Any, TypeAlias

import sympy
import torch
from torch.utils._sympy.printers import PythonPrinter

Size: TypeAlias = Any
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

_TYPICAL = 1000  # stands for a symbol where only the order of sizes counts
_remembered = lru_cache(maxsize=4096)


def size_of(number: Any) -> Size:
    """What a symbolic number stands for. Anything else is left as it is."""
    if not isinstance(number, SYMBOLIC):
        return number
    return tidy(number.node.expr) if isinstance(number, torch.SymInt) else number.node.expr


def tidy(size: Size) -> Size:
    """In a form in which equal sizes compare equal."""
    return size if isinstance(size, int) else _expanded(size)


def volume(extents: Iterable[Size]) -> Size:
    return tidy(math.prod(extents))


def dense_strides(shape: Sequence[Size]) -> tuple[Size, ...]:
    return tuple(volume(shape[dim + 1 :]) for dim in range(len(shape)))


def span(shape: Sequence[Size], strides: Sequence[Size]) -> Size:
    """Elements from an array's first to its last."""
    if 0 in shape:
        return 0
    return tidy(1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True)))


def at_most(size: Size, limit: Size) -> bool:
    room = tidy(limit - size)
    return room >= 0 if isinstance(room, int) else _is_never_negative(room)


def is_small(size: Size, limit: int) -> bool:
    return isinstance(size, int) and size <= limit


def largest(sizes: Iterable[Size]) -> Size:
    found = list(dict.fromkeys(sizes))
    leaders = (each for each in found if all(at_most(other, each) for other in found))
    leader = next(leaders, None)
    return sympy.Max(*found) if leader is None else leader


def quotient(size: Size, divisor: Size) -> Size | None:
    """If it leaves no remainder."""
    if isinstance(size, int) and isinstance(divisor, int):
        return None if size % divisor else size // divisor
    return _symbolic_quotient(size, divisor)


def whole_factor(size: Size) -> int:
    """The largest number that is known to divide it, or 0 for 0."""
    if isinstance(size, int):
        return abs(size)
    factors = size.as_coefficients_dict().values()
    return math.gcd(*map(int, factors)) if all(each.is_Integer for each in factors) else 1


def typical(size: Size) -> int:
    if isinstance(size, int):
        return size
    return int(size.xreplace(dict.fromkeys(size.free_symbols, sympy.Integer(_TYPICAL))))


def symbols_of(sizes: Iterable[Size]) -> set[Any]:
    return {symbol for size in sizes for symbol in getattr(size, "free_symbols", ())}


def evaluator(symbols: Sequence[Any], values: Sequence[Any]) -> Callable[[Size], Any]:
    """What gives a size's number, where the symbols have these values."""
    names = {"math": math, "torch": torch} | dict(zip(map(str, symbols), values, strict=True))

    @cache
    def of_symbols(size: Size) -> Any:
        return eval(_compiled(size), names)

    def evaluate(size: Size) -> Any:
        return of_symbols(size) if isinstance(size, sympy.Basic) else size

    return evaluate


@_remembered
def _compiled(size: Size) -> Any:
    return compile(PythonPrinter().doprint(size), "<size>", "eval")


@_remembered
def _expanded(size: Size) -> Size:
    expanded = sympy.expand(size)
    return int(expanded) if expanded.is_Integer else expanded


@_remembered
def _is_never_negative(size: Size) -> bool:
    """A positive symbol is 1 plus one that may be 0, which shows the sign of `2 * s - 2`."""
    positive = (symbol for symbol in size.free_symbols if symbol.is_positive)
    shifted = {symbol: 1 + sympy.Dummy(integer=True, nonnegative=True) for symbol in positive}
    return bool(sympy.expand(size.xreplace(shifted)).is_nonnegative)


@_remembered
def _symbolic_quotient(size: Size, divisor: Size) -> Size | None:
    numerator, denominator = sympy.cancel(sympy.S(size) / divisor).as_numer_denom()
    return tidy(numerator) if denominator == 1 else None
