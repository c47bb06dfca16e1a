"""Arithmetic on int64, in which PyTorch keeps positions, by a kernel's 32-bit operations."""

from __future__ import annotations

from typing import Any, NamedTuple

from rocroller.command import Node, node
from rocroller.command.expand import call
from rocroller.command.node import COMPARISONS
from rocroller.command.shorthand import op
from rocroller.dtypes import f64, i32, i64, u32
from rocroller.torch.compiler.elements import fits_i32


class WordPair(NamedTuple):
    """Each is an i32."""

    low: Node
    high: Node


def extended(low: Node) -> WordPair:
    return WordPair(low, op("shr", low, 31))


def has_words(element: Node) -> bool:
    return any(each.dtype is i64 for each in (element, *element.args))


def in_words(old: Node, args: tuple[Any, ...]) -> Node | WordPair:
    """An operation that takes or gives an i64. `args` has WordPair for each that it takes."""
    are_short = all(fits_i32(arg) for arg in old.args if arg.dtype is i64)
    if old.op == "constant":
        return WordPair(
            *(node.node("constant", i32, (), x) for x in divmod(old.source, 2**32)[::-1])
        )
    if old.op == "convert":
        return extended(args[0]) if old.dtype is i64 else _converted(args[0], old, are_short)
    if old.op == "select":
        return _selected(*args)
    if are_short and (old.op in COMPARISONS or fits_i32(old)):
        result = call(old.op, *(arg.low for arg in args))
        return result if old.op in COMPARISONS else extended(result)
    return _LONG[old.op](*args)


def _converted(x: WordPair, old: Node, is_short: bool) -> Node:
    if is_short or old.dtype is i32:
        return node.convert(x.low, old.dtype)
    low, high = node.convert(_unsigned(x.low), f64), node.convert(x.high, f64)
    return node.convert(op("fma", high, 2**32, low), old.dtype)


def _unsigned(word: Node) -> Node:
    return node.bitcast(word, u32)


def _is_below(a: Node, b: Node) -> Node:
    return op("lt", _unsigned(a), _unsigned(b))


def _selected(test: Node, a: WordPair, b: WordPair) -> WordPair:
    return WordPair(node.select(test, a.low, b.low), node.select(test, a.high, b.high))


def _add(a: WordPair, b: WordPair) -> WordPair:
    low = op("add", a.low, b.low)
    carry = node.convert(_is_below(low, a.low), i32)
    return WordPair(low, op("add", op("add", a.high, b.high), carry))


def _subtract(a: WordPair, b: WordPair) -> WordPair:
    borrow = node.convert(_is_below(a.low, b.low), i32)
    return WordPair(op("sub", a.low, b.low), op("sub", op("sub", a.high, b.high), borrow))


def _less(a: WordPair, b: WordPair) -> Node:
    by_low = op("and", op("eq", a.high, b.high), _is_below(a.low, b.low))
    return op("or", op("lt", a.high, b.high), by_low)


def _equal(a: WordPair, b: WordPair) -> Node:
    return op("and", op("eq", a.low, b.low), op("eq", a.high, b.high))


def _wordwise(name: str) -> Any:
    return lambda *args: WordPair(*(op(name, *words) for words in zip(*args, strict=True)))


_LONG: dict[str, Any] = {
    "add": _add,
    "sub": _subtract,
    "lt": _less,
    "le": lambda a, b: op("not", _less(b, a)),
    "eq": _equal,
    "ne": lambda a, b: op("not", _equal(a, b)),
    "minimum": lambda a, b: _selected(_less(a, b), a, b),
    "maximum": lambda a, b: _selected(_less(a, b), b, a),
    **{name: _wordwise(name) for name in ("and", "or", "xor", "not")},
}
