"""Arithmetic on a call's numbers and sizes, which the host does before each launch.

A formula is a graph of Nodes. Its leaves are `parameter` (the index of a number among the
arguments, and whether its example was a float), `size` (the index of an array, and of its
dimension) and `literal` (a number, as text).

Python evaluates it for a call, so `1 / n` in a traced function has all of Python's range and
precision. An exported header has it as C.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rocroller.command.node import Node, in_order, node
from rocroller.dtypes import f64
from rocroller.errors import Error

_MAX_BITS = 4096  # of a whole number, so that `2 ** n` cannot take all memory
_LEAST_F32, _LARGEST_F32 = 2.0**-126, 3.4028234663852886e38


class Guard(NamedTuple):
    """A call is refused unless `holds` is true. `need` completes "the kernel needs ..."."""

    holds: Node
    need: str


def _as_numpy_does(function: Callable[..., Any], a: Any, b: Any) -> Any:
    """Gives infinity, NaN or 0 where Python would raise or go complex."""
    try:
        result = function(a, b)
        if not isinstance(result, complex):
            return result
    except (ZeroDivisionError, OverflowError):
        if function in (operator.floordiv, operator.mod) and type(a + b) is int:
            return 0
    with np.errstate(all="ignore"):
        return float(function(np.float64(a), np.float64(b)))


def _power(a: Any, b: Any) -> Any:
    if type(a + b) is int and (abs(a).bit_length() - 1) * b > _MAX_BITS:
        raise OverflowError("the power is too large")
    return _as_numpy_does(operator.pow, a, b)


def _shift_left(a: int, count: int) -> int:
    if a and count > _MAX_BITS:
        raise OverflowError("the shift is too large")
    return a << count


def _fits_f32(x: float) -> bool:
    return not (0 < abs(x) < _LEAST_F32 or _LARGEST_F32 < abs(x) < math.inf)


class _Operation(NamedTuple):
    """`whole` is C for int64_t operands and `real` for doubles. Either may stand in for both."""

    python: Callable[..., Any]
    whole: str | None
    real: str | None = None


_WRAPPING = "(int64_t)((uint64_t){{0}} {} (uint64_t){{1}})"
_REST = "__builtin_fmod({0}, {1})"
OPERATIONS = {
    "add": _Operation(operator.add, _WRAPPING.format("+"), "{0} + {1}"),
    "sub": _Operation(operator.sub, _WRAPPING.format("-"), "{0} - {1}"),
    "mul": _Operation(operator.mul, _WRAPPING.format("*"), "{0} * {1}"),
    "neg": _Operation(operator.neg, "-{0}", "-{0}"),
    "abs": _Operation(abs, "{0} < 0 ? -{0} : {0}", "__builtin_fabs({0})"),
    "div": _Operation(
        lambda a, b: _as_numpy_does(operator.truediv, a, b), None, "(double){0} / {1}"
    ),
    "pow": _Operation(_power, None, "__builtin_pow({0}, {1})"),
    "floor_divide": _Operation(
        lambda a, b: _as_numpy_does(operator.floordiv, a, b),
        "{1} ? {0} / {1} - ({0} % {1} && ({0} < 0) != ({1} < 0)) : 0",
        f"__builtin_round(({{0}} - {_REST}) / {{1}}) - ({_REST} && ({{0}} < 0) != ({{1}} < 0))",
    ),
    "remainder": _Operation(
        lambda a, b: _as_numpy_does(operator.mod, a, b),
        "{1} ? {0} % {1} + ({0} % {1} && ({0} < 0) != ({1} < 0) ? {1} : 0) : 0",
        f"{_REST} + ({_REST} && ({{0}} < 0) != ({{1}} < 0) ? {{1}} : 0)",
    ),
    "and": _Operation(operator.and_, "(int64_t){0} & (int64_t){1}"),
    "or": _Operation(operator.or_, "(int64_t){0} | (int64_t){1}"),
    "xor": _Operation(operator.xor, "(int64_t){0} ^ (int64_t){1}"),
    "not": _Operation(operator.invert, "~(int64_t){0}"),
    "shl": _Operation(_shift_left, "{1} < 64 ? (int64_t)((uint64_t){0} << (int){1}) : 0"),
    "shr": _Operation(operator.rshift, "(int64_t){0} >> ({1} < 63 ? (int){1} : 63)"),
    "lt": _Operation(operator.lt, "{0} < {1}"),
    "le": _Operation(operator.le, "{0} <= {1}"),
    "eq": _Operation(operator.eq, "{0} == {1}"),
    "ne": _Operation(operator.ne, "{0} != {1}"),
    "broadcast": _Operation(lambda a, b: b if a == 1 else a, "{0} == 1 ? {1} : {0}"),
    "fits_f32": _Operation(_fits_f32, "!{0} || __builtin_isnormal((float){0}) || {0} - {0} != 0"),
}


def formula(op: str, *args: Node, source: Any = None) -> Node:
    return node(op, f64, args, source)  # a formula has no type until it is evaluated


def literal(value: Any) -> Node:
    """As text, since 1, 1.0 and True are one key to the table of interned Nodes."""
    return formula("literal", source=str(int(value)) if isinstance(value, int) else value.hex())


def within(value: Node, low: int, high: int) -> Node:
    return formula("and", formula("le", literal(low), value), formula("le", value, literal(high)))


def as_python(number: Any) -> int | float:
    number = number.item() if isinstance(number, np.generic) else number
    return number if isinstance(number, int) else float(number)


def compute(op: str, *operands: Any) -> Any:
    try:
        result = OPERATIONS[op].python(*operands)
        if isinstance(result, int) and result.bit_length() > _MAX_BITS:
            raise OverflowError("the result is too large")
    except (TypeError, ValueError, OverflowError) as reason:
        raise Error(f"cannot compute with these numbers: {reason}; pass others") from None
    return result


def evaluate(nodes: Sequence[Node], leaf: Callable[[Node], Any]) -> dict[Node, Any]:
    """The value of each of `nodes`, which are `in_order`. `leaf` gives parameters and sizes."""
    values: dict[Node, Any] = {}
    for each in nodes:
        if each.args:
            values[each] = compute(each.op, *[values[arg] for arg in each.args])
        else:
            values[each] = _literal_value(each.source) if each.op == "literal" else leaf(each)
    return values


def inputs(roots: Iterable[Node]) -> list[Node]:
    """The parameters and sizes that `roots` depend on."""
    return [each for each in in_order(roots) if each.op in ("parameter", "size")]


def to_rows(roots: Iterable[Node]) -> tuple[list[list[Any]], dict[Node, int]]:
    """Plain data with a row for each node, and the number of each node's row."""
    numbers = {each: row for row, each in enumerate(in_order(roots))}
    return [[n.op, n.source, *(numbers[arg] for arg in n.args)] for n in numbers], numbers


def from_rows(rows: Iterable[Sequence[Any]]) -> list[Node]:
    nodes: list[Node] = []
    for op, source, *args in rows:
        if op == "literal":
            nodes.append(literal(_literal_value(source)))
        elif op in ("parameter", "size"):
            nodes.append(formula(op, source=tuple(map(int, source))))
        elif op in OPERATIONS and args:
            nodes.append(formula(op, *(nodes[arg] for arg in args)))
        else:
            raise ValueError(op)
    return nodes


def in_c(
    roots: Iterable[Node], leaves: Mapping[Node, tuple[str, str]]
) -> tuple[list[str], dict[Node, str]]:
    """C statements, and the variable that holds each node. `leaves` gives a C type and a value."""
    lines = []
    names: dict[Node, str] = {}
    types: dict[Node, str] = {}
    for row, each in enumerate(in_order(roots)):
        if each.args:
            _, whole, real = OPERATIONS[each.op]
            is_real = real and (not whole or any(types[arg] == "double" for arg in each.args))
            type_, template = ("double", real) if is_real else ("int64_t", whole)
            value = str(template).format(*(names[arg] for arg in each.args))
        else:
            type_, value = leaves.get(each) or _c_literal(_literal_value(each.source))
        names[each], types[each] = f"f{row}", type_
        lines.append(f"const {type_} f{row} = {value};")
    return lines, names


def _literal_value(text: str) -> int | float:
    return int(text) if text.lstrip("-").isdigit() else float.fromhex(text)


def _c_literal(value: int | float) -> tuple[str, str]:
    if isinstance(value, int):
        return "int64_t", f"(int64_t){value % 2**64}u"
    special = {"inf": "__builtin_inf()", "-inf": "-__builtin_inf()", "nan": '__builtin_nan("")'}
    return "double", special.get(repr(value), repr(value))
