"""Integer index arithmetic.

An `Expr` is interned, so equal expressions are one object, and knows its range and a number that
divides it. Both drive the rewrites below. Whatever folds to a constant is a plain `int`, so one
formula serves ints, NumPy arrays and expressions alike.

The host evaluates expressions over a launch's sizes and strides; a back end turns those over
thread ids and kernel arguments into 32-bit instructions.
"""

from __future__ import annotations

import math
import operator
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar, overload
from weakref import WeakValueDictionary

from rocroller.errors import Error

if TYPE_CHECKING:
    import numpy as np

INDEX_MAX = 2**31 - 1
HOST_MAX = 2**63 - 1


class Expr:
    """An operation on expressions and ints. A symbol's one argument is its name or its register."""

    __slots__ = ("__weakref__", "args", "divisor", "high", "low", "names", "op")
    __array_ufunc__ = None

    def __init__(self, op: str, args: tuple[Any, ...], low: int, high: int, divisor: int) -> None:
        self.op, self.args, self.low, self.high, self.divisor = op, args, low, high, divisor
        self.names: frozenset[Any] | None = None  # `symbols` fills it in

    def __repr__(self) -> str:
        return render(self, str, "python")

    def __bool__(self) -> bool:
        raise TypeError(f"{self} is not known yet: use expr.select")

    def __add__(self, other: Int) -> Int:
        return _add(self, other)

    def __sub__(self, other: Int) -> Int:
        return _add(self, -other) if isinstance(other, int) else _subtract(self, other)

    def __rsub__(self, other: int) -> Int:
        return _subtract(other, self)

    def __mul__(self, other: Int) -> Int:
        return _multiply(self, other)

    def __floordiv__(self, other: Int) -> Int:
        return _divide(self, other)

    def __rfloordiv__(self, other: int) -> Int:
        return _divide(other, self)

    def __mod__(self, other: Int) -> Int:
        return _remainder(self, other)

    def __rmod__(self, other: int) -> Int:
        return _node("mod", (other, self), 0, other)

    def __xor__(self, other: Int) -> Int:
        return _bitwise("xor", self, other)

    def __or__(self, other: Int) -> Int:
        return _bitwise("or", self, other)

    __radd__, __rmul__, __rxor__, __ror__ = __add__, __mul__, __xor__, __or__


Int: TypeAlias = Expr | int
Integers = TypeVar("Integers", int, "np.ndarray")  # known on the host: one, or an array


class _Operation(NamedTuple):
    fold: Callable[..., Any]
    python: str
    c: str


_OPERATIONS = {
    "add": _Operation(operator.add, "({0} + {1})", "({0} + {1})"),
    "sub": _Operation(operator.sub, "({0} - {1})", "({0} - {1})"),
    "mul": _Operation(operator.mul, "({0} * {1})", "({0} * {1})"),
    "div": _Operation(operator.floordiv, "({0} // {1})", "({0} / {1})"),
    "mod": _Operation(operator.mod, "({0} % {1})", "({0} % {1})"),
    "xor": _Operation(operator.xor, "({0} ^ {1})", "({0} ^ {1})"),
    "or": _Operation(operator.or_, "({0} | {1})", "({0} | {1})"),
    "shl": _Operation(operator.lshift, "({0} << {1})", "({0} << {1})"),
    "shr": _Operation(operator.rshift, "({0} >> {1})", "({0} >> {1})"),
    "mulhi": _Operation(lambda a, b: a * b >> 32, "({0} * {1} >> 32)", "({0} * {1} >> 32)"),
    "min": _Operation(min, "min({0}, {1})", "({0} < {1} ? {0} : {1})"),
    "max": _Operation(max, "max({0}, {1})", "({0} > {1} ? {0} : {1})"),
    "lt": _Operation(operator.lt, "({0} < {1})", "({0} < {1})"),
    "eq": _Operation(operator.eq, "({0} == {1})", "({0} == {1})"),
    "select": _Operation(
        lambda test, a, b: a if test else b, "({1} if {0} else {2})", "({0} ? {1} : {2})"
    ),
    "bits": _Operation(
        int.bit_length, "({0}).bit_length()", "({0} ? 64 - __builtin_clzll({0}) : 0)"
    ),
}
_interned: WeakValueDictionary[tuple[Any, ...], Expr] = WeakValueDictionary()
_interning = threading.Lock()


def symbol(name: Any, high: int = HOST_MAX, low: int = 0, divisor: int = 1) -> Int:
    """An unknown in `low..high`."""
    return _node("symbol", (name,), low, high, divisor)


def bounds(x: Int) -> tuple[int, int]:
    return (x, x) if isinstance(x, int) else (x.low, x.high)


def divisor(x: Int) -> int:
    """A number that divides every value of `x`; 0 for the constant 0."""
    return abs(x) if isinstance(x, int) else x.divisor


def split_constant(x: Int) -> tuple[Int, int]:
    """`x` as a variable part and a constant, which can go in an instruction's offset field."""
    if isinstance(x, int):
        return 0, x
    return x.args if x.op == "add" and isinstance(x.args[1], int) else (x, 0)


def minimum(a: Int, b: Int) -> Int:
    (a_low, a_high), (b_low, b_high) = bounds(a), bounds(b)
    if a is b or a_high <= b_low or b_high <= a_low:
        return a if a_high <= b_low else b
    return _node("min", (a, b), min(a_low, b_low), min(a_high, b_high))


def maximum(a: Int, b: Int) -> Int:
    (a_low, a_high), (b_low, b_high) = bounds(a), bounds(b)
    if a_high <= b_low or b_high <= a_low:
        return b if a_high <= b_low else a
    return _node("max", (a, b), max(a_low, b_low), max(a_high, b_high))


def less(a: Int, b: Int) -> Int:
    (a_low, a_high), (b_low, b_high) = bounds(a), bounds(b)
    return 1 if a_high < b_low else 0 if a_low >= b_high else _node("lt", (a, b), 0, 1)


def at_most(a: Int, b: Int) -> Int:
    return less(a, b + 1)


def equal(a: Int, b: Int) -> Int:
    return int(a == b) if isinstance(a, int) and isinstance(b, int) else _node("eq", (a, b), 0, 1)


def select(test: Int, a: Int, b: Int) -> Int:
    if isinstance(test, int) or a == b:
        return b if test == 0 else a
    (a_low, a_high), (b_low, b_high) = bounds(a), bounds(b)
    return _node("select", (test, a, b), min(a_low, b_low), max(a_high, b_high))


@overload
def ceil_div(a: Integers, b: int) -> Integers: ...
@overload
def ceil_div(a: Int, b: Int) -> Int: ...
def ceil_div(a: Any, b: Any) -> Any:
    return (a + (b - 1)) // b


def shift_left(a: Int, count: Int) -> Int:
    return _opaque("shl", a, count)


def bit_length(a: Int) -> Int:
    """Only the host can evaluate it."""
    return _opaque("bits", a)


def multiply_high(a: Int, b: Int) -> Int:
    """Bits 32 to 63 of the unsigned product."""
    return _opaque("mulhi", a, b)


def magic(divisor: Int) -> tuple[Int, Int]:
    """The multiplier and shift with which `divide_by_magic` divides by a positive `divisor`."""
    shift = bit_length(divisor - 1)
    return (shift_left(1, shift) - divisor) * 2**32 // divisor + 1, shift


def divide_by_magic(x: Int, multiplier: Int, shift: Int) -> Int:
    """The quotient of `x` < 2^31 (Granlund and Montgomery, 1994)."""
    return _opaque("shr", multiply_high(x, multiplier) + x, shift, high=INDEX_MAX)


def without_division(x: Expr, magic_of: Callable[[Int], tuple[Int, Int]]) -> Int:
    """A quotient or a remainder by simpler operations, since no GPU divides integers.

    The divisor is a constant or a value of the host's, whose `magic` the back end supplies.
    """
    a, b = x.args
    low, high = bounds(a)
    if x.op == "mod":
        return a - a // b * b
    if low < 0:
        quotient = maximum(maximum(a, -1 - a), 0) // b
        return select(less(a, 0), -1 - quotient, quotient)
    if isinstance(b, int) and high * b < 2**32:
        return multiply_high(a, 2**32 // b + 1)
    return divide_by_magic(a, *magic_of(b))


def symbols(x: Int) -> frozenset[Any]:
    """The names of the unknowns in `x`."""
    if isinstance(x, int):
        return frozenset()
    if x.names is None:
        x.names = (
            frozenset(x.args) if x.op == "symbol" else frozenset().union(*map(symbols, x.args))
        )
    return x.names


def substitute(x: Int, replacement: Callable[[Expr], Int | None]) -> Int:
    """`x` with each outermost part for which `replacement` gives a value replaced by that."""
    if isinstance(x, int):
        return x
    if (found := replacement(x)) is not None or x.op == "symbol":
        return x if found is None else found
    args = [substitute(arg, replacement) for arg in x.args]
    if x.op in ("shl", "shr", "mulhi", "bits"):
        return _opaque(x.op, *args, high=x.high)
    builders = {"min": minimum, "max": maximum, "lt": less, "eq": equal, "select": select}
    result: Int = builders.get(x.op, _OPERATIONS[x.op].fold)(*args)  # type: ignore[operator]
    return result


def _node(op: str, args: tuple[Any, ...], low: int, high: int, divisor: int = 1) -> Int:
    if low == high:
        return low
    key = (op, args, low, high, divisor)
    found = _interned.get(key)
    if found is None:
        with _interning:
            found = _interned.setdefault(key, Expr(*key))
    return found


def _opaque(op: str, *args: Int, high: int = HOST_MAX) -> Int:
    if all(isinstance(arg, int) for arg in args):
        return int(_OPERATIONS[op].fold(*args))
    return _node(op, args, 0, high)


def _add(a: Expr, b: Int) -> Int:
    # (x + c) + (y + d) = (x + y) + (c + d): constants float to the top
    (x, c), (y, d) = split_constant(a), split_constant(b)
    total = x if y == 0 else _sum(x, y)
    return _sum(total, c + d) if c + d else total


def _sum(a: Any, b: Int) -> Int:
    """`a` is an Expr."""
    if isinstance(b, int):
        return _node("add", (a, b), a.low + b, a.high + b, math.gcd(a.divisor, b))
    return _node("add", (a, b), a.low + b.low, a.high + b.high, math.gcd(a.divisor, b.divisor))


def _subtract(a: Int, b: Expr) -> Int:
    if a is b:
        return 0
    low, high = bounds(a)
    return _node("sub", (a, b), low - b.high, high - b.low, math.gcd(divisor(a), b.divisor))


def _multiply(a: Expr, b: Int) -> Int:
    if b == 1:
        return a
    if isinstance(b, int) and isinstance(a.args[-1], int):
        if a.op == "mul":  # (x * c) * b = x * (c * b)
            return a.args[0] * (a.args[1] * b)
        if a.op == "add":  # (x + c) * b = x * b + c * b
            return a.args[0] * b + a.args[1] * b
    low, high = bounds(b)
    corners = a.low * low, a.low * high, a.high * low, a.high * high
    return _node("mul", (a, b), min(corners), max(corners), a.divisor * divisor(b))


def _divide(a: Int, b: Int) -> Int:
    if b == 1:
        return a
    low, high = bounds(a)
    if isinstance(a, int) or not isinstance(b, int):
        return _node("div", (a, b), min(low, 0), max(high, 0))
    if a.op == "div" and isinstance(a.args[1], int):  # x // c // b = x // (c * b)
        return a.args[0] // (a.args[1] * b)
    if a.op == "mul" and isinstance(a.args[1], int) and (common := math.gcd(a.args[1], b)) > 1:
        return a.args[0] * (a.args[1] // common) // (b // common)
    if multiple_and_rest := _split_multiple(a, b):  # (q * b + r) // b = q + r // b
        return multiple_and_rest[0] // b + multiple_and_rest[1] // b
    x, c = split_constant(a)
    if excess := c % math.gcd(divisor(x), b):  # too little to carry x + c to a multiple of b
        return (a - excess) // b
    return _node("div", (a, b), low // b, high // b, a.divisor // b if a.divisor % b == 0 else 1)


def _remainder(a: Expr, b: Int) -> Int:
    if not isinstance(b, int):
        return _node("mod", (a, b), 0, b.high - 1)
    if a.divisor % b == 0:
        return 0
    if a.low >= 0 and a.high < b:
        return a
    if a.op == "mod" and isinstance(a.args[1], int) and a.args[1] % b == 0:  # x % (c * b) % b
        return a.args[0] % b
    if multiple_and_rest := _split_multiple(a, b):  # (q * b + r) % b = r % b
        return multiple_and_rest[1] % b
    common = math.gcd(a.divisor, b)
    return _node("mod", (a, b), 0, b - common, common)


def _split_multiple(a: Expr, b: int) -> tuple[Int, Int] | None:
    """`a` as a multiple of `b` plus the rest, if it is such a sum with no negative term."""
    if a.op == "add" and a.args[0].low >= 0 and bounds(a.args[1])[0] >= 0:
        for multiple, rest in (a.args, a.args[::-1]):
            if divisor(multiple) % b == 0:
                return multiple, rest
    return None


def _bitwise(op: str, a: Expr, b: Int) -> Int:
    if b == 0:
        return a
    return _node(op, (a, b), 0, (1 << max(a.high, bounds(b)[1]).bit_length()) - 1)


def render(x: Int, spell: Callable[[Any], str], language: str = "c") -> str:
    """`x` in "c" (on int64_t) or "python", with each symbol written by `spell`."""
    if isinstance(x, int):
        return f"INT64_C({x})" if language == "c" else str(x)
    if x.op == "symbol":
        return spell(x.args[0])
    template: str = getattr(_OPERATIONS[x.op], language)
    return template.format(*(render(arg, spell, language) for arg in x.args))


def flatten(roots: Iterable[Int]) -> tuple[list[list[Any]], list[int]]:
    """Plain data for `roots`: a row per distinct node, arguments first, and each root's row."""
    rows: list[list[Any]] = []
    places: dict[Int, int] = {}

    def place(x: Int) -> int:
        if x not in places:
            if isinstance(x, int):
                rows.append(["int", x])
            else:
                rows.append([x.op, *(x.args if x.op == "symbol" else map(place, x.args))])
            places[x] = len(rows) - 1
        return places[x]

    return rows, [place(root) for root in roots]


def unflatten(rows: Sequence[Sequence[Any]]) -> list[Int]:
    """The node for each row that `flatten` made."""
    nodes: list[Int] = []
    for op, *args in rows:
        if op == "int" or op == "symbol":
            nodes.append(int(args[0]) if op == "int" else symbol(str(args[0])))
        elif op in _OPERATIONS:
            nodes.append(_node(op, tuple(nodes[arg] for arg in args), -HOST_MAX, HOST_MAX))
        else:
            raise Error(f"unknown index operation {op!r}; a newer rocroller may have written it")
    return nodes


def evaluator(roots: Iterable[Int]) -> Callable[[Mapping[str, int]], tuple[int, ...]]:
    """A fast function from the symbols' values to those of `roots`."""
    rows, places = flatten(roots)
    # Only our templates, ints and repr'd names reach the source, never a file's own text.
    lines = ["def evaluate(values):"]
    for place, (op, *args) in enumerate(rows):
        if op == "int" or op == "symbol":
            value = str(int(args[0])) if op == "int" else f"values[{str(args[0])!r}]"
        else:
            value = _OPERATIONS[op].python.format(*(f"x{arg}" for arg in args))
        lines.append(f" x{place} = {value}")
    lines.append(f" return ({''.join(f'x{place}, ' for place in places)})")
    scope: dict[str, Any] = {}
    exec("\n".join(lines), scope)
    return scope["evaluate"]
