"""Arithmetic on single elements. What is known of integers is folded, so masks stay readable."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from rocroller.command import Node, node
from rocroller.command.expand import call
from rocroller.command.node import COMPARISONS, in_order
from rocroller.dtypes import DType, bool_, f32, i32, i64
from rocroller.expr import INDEX_MAX
from rocroller.torch.compiler.indexing import Affine, Lookup, LoopVariable
from rocroller.torch.compiler.sizes import Size, at_most, size_of
from rocroller.torch.compiler.values import LeftToPyTorch

TRUE, FALSE = (node.constant(truth, bool_) for truth in (True, False))
_ON_TRUTHS = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and", "ne": "xor"}
_ON_WORDS = ("add", "sub", "minimum", "maximum", "and", "or", "xor", "not", *COMPARISONS)
_bounds: WeakKeyDictionary[Node, tuple[int, int]] = WeakKeyDictionary()


def number(value: Any, dtype: DType) -> Node:
    """A Python number or a symbolic one, as the wide type of `dtype`."""
    wide = dtype.wide
    if isinstance(value, complex | torch.SymBool):
        raise LeftToPyTorch(f"it takes a {type(value).__name__}")
    if isinstance(value, torch.SymFloat):
        return cast(node.node("number", f32, (), value.node.expr), wide)
    value = size_of(value)
    if not isinstance(value, int | float):
        return cast(position(Affine((), value), i64), wide)
    if wide.kind != "int":
        return node.constant(value, wide)
    limits = np.iinfo(dtype.numpy)
    if not limits.min <= value <= limits.max:
        raise LeftToPyTorch(f"{value} does not fit {dtype}")
    if abs(value) > INDEX_MAX:
        return node.constant(int(value), wide)
    return position(Affine((), int(value)), wide)


def position(index: Affine, dtype: DType) -> Node:
    return node.node("position", dtype, (), index)


def cast(x: Node, dtype: DType) -> Node:
    if x.dtype is dtype:
        return x
    if x.op == "convert" and x.args[0].dtype is dtype and x.dtype in (dtype.wide, i64):
        return x.args[0]
    if x in (TRUE, FALSE):
        return cast(number(int(x is TRUE), dtype), dtype)
    if x.op == "position" and dtype in (i32, i64):
        return position(x.source, dtype)
    if dtype is bool_:
        return apply("ne", cast(x, x.dtype.wide), 0)
    if dtype is i64:
        if x.dtype.kind == "float":
            raise LeftToPyTorch("it converts a float to int64")
        return node.node("convert", i64, (cast(x, i32),))
    if x.dtype is i64:
        x = node.node("convert", f32 if dtype.kind == "float" else i32, (x,))
    return node.convert(x, dtype)


def rounded(x: Node, dtype: DType) -> Node:
    """What a tensor of that type would hold, in its wide type."""
    return cast(cast(x, dtype), dtype.wide)


def apply(op: str, *operands: Any) -> Node:
    """A primitive or a function. Numbers take the type of the Nodes beside them."""
    dtype = next(x.dtype for x in operands if isinstance(x, Node))
    args = tuple(x if isinstance(x, Node) else number(x, dtype) for x in operands)
    if dtype is bool_:
        return _of_truths(_ON_TRUTHS.get(op, op), *args)
    if dtype.kind == "int" and (folded := _folded(op, *args)):
        return folded
    if dtype is not i64:
        return call(op, *args)
    result = node.node(op, bool_ if op in COMPARISONS else i64, args)
    if op not in _ON_WORDS and not all(map(fits_i32, (result, *args))):
        raise LeftToPyTorch(f"it needs a 64-bit {op}")
    return result


def select(test: Node, a: Any, b: Any) -> Node:
    dtype = next(x.dtype for x in (a, b) if isinstance(x, Node))
    a, b = (x if isinstance(x, Node) else number(x, dtype) for x in (a, b))
    if test in (TRUE, FALSE):
        return a if test is TRUE else b
    if test.op == "not":
        return select(test.args[0], b, a)
    if dtype is bool_:
        return apply("or", apply("and", test, a), apply("and", apply("not", test), b))
    return node.select(test, a, b)


def combined(op: str, terms: Iterable[Node]) -> Node:
    return functools.reduce(functools.partial(apply, op), terms)


def saturated(x: Node) -> Node:
    """An integer as the nearest i32."""
    if not fits_i32(x):
        x = apply("minimum", apply("maximum", x, -INDEX_MAX), INDEX_MAX)
    return cast(x, i32)


def subscript(x: Node, extent: Size, counts_back: bool) -> Affine:
    """An integer as a position along a dimension. A negative one may count from its end."""
    if x.op == "position" and x.source.lies_within(0, extent):
        return x.source
    x = saturated(x)
    if counts_back:
        x = select(apply("lt", x, 0), apply("add", x, extent), x)
    return Affine(((Lookup(x, extent), 1),))


def variables_of(roots: Iterable[Node]) -> set[LoopVariable]:
    return {variable for index in indices_of(roots) for variable in index.variables}


def indices_of(roots: Iterable[Node]) -> list[Affine]:
    found = []
    for each in in_order(roots):
        if each.op == "read":
            found.append(each.source.index)
        elif each.op == "position":
            found.append(each.source)
        elif each.op == "matmul":
            found += each.source[1:]
    return found


def fits_i32(x: Node) -> bool:
    low, high = bounds(x)
    return low >= -INDEX_MAX - 1 and high <= INDEX_MAX


def bounds(x: Node) -> tuple[int, int]:
    """The least and the greatest value of an integer."""
    if x not in _bounds:
        limits = np.iinfo(x.dtype.numpy)
        low, high = _unwrapped_bounds(x) or (limits.min, limits.max)
        fits = limits.min <= low and high <= limits.max
        _bounds[x] = (low, high) if fits else (limits.min, limits.max)
    return _bounds[x]


def _unwrapped_bounds(x: Node) -> tuple[int, int] | None:
    if x.op == "position":
        return _bounds_of_position(x.source)
    if x.op == "read":
        return x.source.storage.bounds
    if x.op == "constant":
        return (int(np.array(x.source, np.uint64).astype(x.dtype.numpy)),) * 2
    integers = [bounds(arg) for arg in x.args if arg.dtype.kind in ("int", "uint")]
    if not integers:
        return None
    lows, highs = zip(*integers, strict=True)
    if x.op in ("convert", "select"):
        return min(lows), max(highs)
    if x.op in _MONOTONIC and (x.op not in ("floor_divide", "shr") or lows[1] > 0):
        corners = [_MONOTONIC[x.op](a, b) for a in integers[0] for b in integers[1]]
        return min(corners), max(corners)
    is_mask = x.op == "and" and lows[1] >= 0
    return (0, highs[1]) if is_mask or (x.op == "remainder" and lows[1] > 0) else None


_MONOTONIC: dict[str, Callable[[int, int], int]] = {
    "add": int.__add__,
    "sub": int.__sub__,
    "mul": int.__mul__,
    "floor_divide": int.__floordiv__,
    "shr": lambda a, b: a >> min(b, 31),
    "minimum": min,
    "maximum": max,
}


def _bounds_of_position(index: Affine) -> tuple[int, int]:
    """That one with symbols fits an i32 is checked when they get their values."""
    low, high = extremes(index)
    if not isinstance(low, int):
        low = next((least for least in (1, 0) if at_most(least, low)), -INDEX_MAX)
    return low, high if isinstance(high, int) else INDEX_MAX


def extremes(index: Affine) -> tuple[Size, Size]:
    """Its values at the two ends, for which `_folded` keeps each coefficient's sign known."""
    rising = tuple(pair for pair in index.terms if at_most(0, pair[1]))
    falling = tuple(pair for pair in index.terms if pair not in rising)
    return Affine(falling, index.offset).last, Affine(rising, index.offset).last


def _folded(op: str, a: Node, b: Node | None = None) -> Node | None:
    if b is None:
        if op == "abs":
            return apply("maximum", a, apply("neg", a))
        return apply("sub", 0, a) if op == "neg" else None
    if a.op == b.op == "position" and (index := _linear(op, a.source, b.source)):
        signed = all(at_most(0, x) or at_most(x, 0) for _, x in index.terms)
        if signed and all(abs(x) <= INDEX_MAX for x in _bounds_of_position(index)):
            return position(index, a.dtype)
    (a_low, a_high), (b_low, b_high) = bounds(a), bounds(b)
    if op in ("add", "sub") and b_low == b_high == 0:
        return a
    if op in ("floor_divide", "remainder") and b_low == b_high > 0 and b_low.bit_count() == 1:
        if op == "remainder":
            return apply("and", a, b_low - 1)
        return apply("shr", a, b_low.bit_length() - 1) if b_low > 1 else a
    if op in ("minimum", "maximum") and (a_high <= b_low or b_high <= a_low):
        return a if (a_high <= b_low) == (op == "minimum") else b
    is_apart = a_high < b_low or b_high < a_low
    holds = {"lt": a_high < b_low, "le": a_high <= b_low, "ne": is_apart}
    fails = {"lt": b_high <= a_low, "le": b_high < a_low, "eq": is_apart}
    return TRUE if holds.get(op) else FALSE if fails.get(op) else None


def _linear(op: str, a: Affine, b: Affine) -> Affine | None:
    if op in ("add", "sub"):
        return a + b * (1 if op == "add" else -1)
    if op == "mul" and not (a.terms and b.terms):
        return a * b.offset if a.terms else b * a.offset
    return None


def _of_truths(op: str, a: Node, b: Node | None = None) -> Node:
    if op == "not":
        return {TRUE: FALSE, FALSE: TRUE}.get(a) or (a.args[0] if a.op == op else call(op, a))
    if op not in ("and", "or", "xor") or b is None:
        return cast(apply(op, *(cast(x, i32) for x in (a, b) if x)), bool_)
    for known, other in ((a, b), (b, a)):
        if known in (TRUE, FALSE) and op != "xor":
            return other if (known is TRUE) == (op == "and") else known
    return call(op, a, b)
