"""What a traced function computes with.

A Value wraps a Command's node. Which of b, m and n each dimension becomes is known only when the
function returns, so until then three leaves are placeholders: `argument` and `matmul`, which say
where each dimension of a parameter lies in the Value, and `random`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Any, NamedTuple, NoReturn

import numpy as np

from rocroller import dtypes
from rocroller.api.promotion import promote
from rocroller.api.specs import is_number, swapped
from rocroller.command import Node, node
from rocroller.command.expand import call, round_stochastically
from rocroller.dtypes import DType, bool_, e8m0, f32, i32, u32
from rocroller.errors import Error

K = "k"
_MAX_POWER = 64
_BITWISE = ("and", "or", "xor", "not")


class Access(NamedTuple):
    """A parameter's place in a Value: for each of its dimensions, K or one counted from the end."""

    parameter: int
    places: tuple[Any, ...]
    own: tuple[int, ...] = ()  # for an operand of `@` that is no vector, the place of its m or n

    def moved(self, to: Mapping[int, Any]) -> Access:
        places, own = (tuple(to.get(place, place) for place in each) for each in self[1:])
        return Access(self.parameter, places, own)


@dataclass
class Tracer:
    """What the Values of one function share."""

    # The scaled and shuffled parameters, each with the dimension that must be K, if one must.
    k_dims: dict[int, int | None] = field(default_factory=dict)
    product: Node | None = None
    random_streams: int = 0


class _NotOffered(Error, AttributeError):
    pass


def _operator(op: str, reflected: bool = False) -> Callable[[Value, Any], Value]:
    return lambda self, other: apply(op, other, self) if reflected else apply(op, self, other)


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """An array or a scalar inside a function that `rr.compile` traces.

    Attributes:
        dtype: The type that it is stored as, if returned. Until then it stays wider.
        shape: Its shape for the examples. The kernel takes other sizes too.
    """

    _node: Node
    dtype: DType
    shape: tuple[int, ...]
    _tracer: Tracer

    __array_ufunc__ = None
    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __and__, __rand__ = _operator("and"), _operator("and", True)
    __or__, __ror__ = _operator("or"), _operator("or", True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", True)
    __lshift__, __rlshift__ = _operator("shl"), _operator("shl", True)
    __rshift__, __rrshift__ = _operator("shr"), _operator("shr", True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", True)
    __le__, __ge__ = _operator("le"), _operator("le", True)
    __eq__, __ne__ = _operator("eq"), _operator("ne")  # type: ignore[assignment]

    def __repr__(self) -> str:
        return f"Value({self.shape}, {self.dtype})"

    def __pos__(self) -> Value:
        return self

    def __neg__(self) -> Value:
        return apply("neg", self)

    def __abs__(self) -> Value:
        return apply("abs", self)

    def __invert__(self) -> Value:
        return apply("not", self)

    def __truediv__(self, other: Any) -> Value:
        if isinstance(other, Real) and math.frexp(other)[0] == 0.5 and 1e-30 < float(other) < 1e30:
            return self * (1 / float(other))  # exact, and far cheaper
        return apply("div", self, other, at_least=f32)

    def __rtruediv__(self, other: Any) -> Value:
        return apply("div", other, self, at_least=f32)

    def __pow__(self, power: Any) -> Value:
        if isinstance(power, Real) and power == 0.5:
            return apply("sqrt", self, at_least=f32)
        if not isinstance(power, Real) or power not in range(1, _MAX_POWER + 1):
            raise Error(f"a power is 0.5, or a whole constant from 1 to {_MAX_POWER}; use rr.exp")
        if power == 1:
            return self
        half = self ** (power // 2)
        return half * half * self if power % 2 else half * half

    def __matmul__(self, other: Any) -> Value:
        return _matmul(self, other)

    def __rmatmul__(self, other: Any) -> Value:
        return _matmul(other, self)

    def __getitem__(self, index: Any) -> Value:
        """Only adds axes, as in `scale[:, None]`."""
        items = list(index) if isinstance(index, tuple) else [index]
        whole = [isinstance(item, slice) and item == slice(None) for item in items]
        marks = [":" if is_whole else item for is_whole, item in zip(whole, items, strict=True)]
        if not all(
            is_whole or m is None or m is ... for is_whole, m in zip(whole, marks, strict=True)
        ):
            raise Error("a kernel cannot slice or gather; slice the array before the call")
        if sum(whole) > self.ndim or marks.count(...) > 1:
            raise Error(f"too many indices for the shape {self.shape}")
        at = marks.index(...) if ... in marks else len(marks)
        marks[at : at + 1] = [":"] * (self.ndim - sum(whole))
        old = iter(range(self.ndim))
        return self._rearranged([next(old) if mark else None for mark in marks])

    def __bool__(self) -> NoReturn:
        raise Error("a Value is not known while tracing; use rr.where, &, | and ~, not if or and")

    def __float__(self) -> NoReturn:
        raise Error("a Value is not known while tracing; use rr's functions, not math's or NumPy's")

    __int__ = __index__ = __iter__ = __float__

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        self.__float__()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise _NotOffered(f"a kernel has no .{name}; do that before or after the call")

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def T(self) -> Value:
        """With its axes reversed."""
        return self._rearranged(range(self.ndim)[::-1])

    @property
    def mT(self) -> Value:
        """With its last two axes swapped."""
        return self.swapaxes(-1, -2)

    def swapaxes(self, first: int, second: int) -> Value:
        """With two axes swapped."""
        if not all(axis in range(-self.ndim, self.ndim) for axis in (first, second)):
            raise Error(f"the shape {self.shape} has no axes {first} and {second} to swap")
        return self._rearranged(swapped(range(self.ndim), first, second))

    def astype(self, dtype: Any, rounding: str = "nearest", seed: Any = None) -> Value:
        """As another type. Floats round to nearest even, and saturate to FP8.

        With `rounding="stochastic"` and an integer `seed`, a float becomes either neighbour in
        the narrow type, with no bias.
        """
        dtype, rounding = dtypes.dtype(dtype), str(rounding).lower()
        if dtype.bits < 8 or dtype is e8m0:
            raise Error(f"a kernel cannot store {dtype}; use rr.quantize on its result")
        if rounding == "nearest" and seed is None:
            return replace(self, _node=node.convert(_usable(self), dtype), dtype=dtype)
        if rounding != "stochastic" or seed is None:
            raise Error("give rounding='stochastic' together with a seed, or neither")
        rounded = round_stochastically(_usable(self), dtype, random_bits(self, seed)._node)
        return replace(self, _node=rounded, dtype=dtype)

    def view(self, dtype: Any) -> Value:
        """The same 32 bits as f32, i32 or u32."""
        dtype, stored = dtypes.dtype(dtype), node.convert(_usable(self), self.dtype)
        return replace(self, _node=node.bitcast(stored, dtype), dtype=dtype)

    def _rearranged(self, sources: Any) -> Value:
        """With dimension i taken from `sources[i]`, or of extent 1 where that is None."""
        kept = [(new, old) for new, old in enumerate(sources) if old is not None]
        to = {old - self.ndim: new - len(sources) for new, old in kept}

        def move(each: Node, args: tuple[Node, ...]) -> Node:
            accesses = each.op in ("argument", "matmul")
            source = tuple(access.moved(to) for access in each.source) if accesses else each.source
            return node.node(each.op, each.dtype, args, source)

        shape = tuple(1 if old is None else self.shape[old] for old in sources)
        return replace(self, _node=rebuild([self._node], move)[0], shape=shape)


def rebuild(roots: list[Node], make: Callable[[Node, tuple[Node, ...]], Node]) -> list[Node]:
    """The graph again, with `make(node, its new arguments)` for each node."""
    new: dict[Node, Node] = {}
    for each in node.in_order(roots):
        new[each] = make(each, tuple(new[arg] for arg in each.args))
    return [new[root] for root in roots]


def apply(op: str, *operands: Any, at_least: DType = bool_) -> Value:
    """A primitive or function of Values and numbers, with NumPy's broadcasting."""
    dtype = common_type(operands, at_least if op in _BITWISE or at_least is f32 else i32)
    args = [as_node(operand, dtype.wide) for operand in operands]
    if op == "floor_divide" and dtype.kind == "float":
        raise Error("// takes integers; for floats, divide and convert with .astype")
    result = call(op, *args)
    return combined(result, bool_ if result.dtype is bool_ else dtype, *operands)


def common_type(operands: Any, at_least: DType = bool_) -> DType:
    """The promoted type. Numbers, and Values without axes, are scalars."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    strong = [value.dtype for value in values if value.shape] or [value.dtype for value in values]
    weak = [at_least, *(x.dtype if isinstance(x, Value) else number_type(x) for x in operands)]
    return promote(strong, weak)


def number_type(number: Any) -> DType:
    if isinstance(number, bool | np.bool_):
        return bool_
    if is_number(number):
        return i32 if isinstance(number, Integral) else f32
    kind = type(number).__name__
    raise Error(f"a kernel cannot use a {kind} from outside its function; make it an argument")


def as_node(operand: Any, dtype: DType) -> Node:
    if isinstance(operand, Value):
        return node.convert(_usable(operand), dtype)
    if dtype.kind == "float":
        if isinstance(operand, int) and operand.bit_length() > 1023:
            raise Error("the constant is too large for any float; use math.inf")
        return node.constant(float(operand), dtype)
    if dtype is not bool_ and not np.iinfo(dtype.numpy).min <= operand <= np.iinfo(dtype.numpy).max:
        raise Error(f"{operand} does not fit {dtype}; convert the other operand with .astype")
    return node.constant(int(operand) if dtype is not bool_ else bool(operand), dtype)


def combined(result: Node, dtype: DType, *operands: Any) -> Value:
    """`result` as a Value, with the shape that `operands` broadcast to."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    if not values:
        raise Error("this works on the arguments of a function that is passed to rr.compile")
    if any(value._tracer is not values[0]._tracer for value in values):
        raise Error("a Value of another traced function is used here; pass it as an argument")
    return Value(result, dtype, _broadcast(*(value.shape for value in values)), values[0]._tracer)


def random_bits(like: Any, seed: Any) -> Value:
    """32 random bits, as u32, for each element of `like`. Each call gives other bits.

    They depend only on the integer `seed` and the element's position, so a launch is repeatable.
    """
    is_value = isinstance(seed, Value)
    if (seed.dtype if is_value else number_type(seed)).kind == "float":
        raise Error("a seed is an integer; give an int as its example")
    bits = as_node(seed if is_value else int(seed) % 2**32, u32)
    shaped = combined(bits, u32, like, seed)
    shaped._tracer.random_streams += 1
    args = (bits, like._node) if isinstance(like, Value) else (bits,)
    source = (shaped._tracer.random_streams, math.prod(shaped.shape))
    return replace(shaped, _node=node.node("random", u32, args, source))


def _usable(value: Value) -> Node:
    """The node of a Value whose elements can be read one by one."""
    if value._node.op == "argument" and (
        value.dtype.bits < 8 or value._node.source[0].parameter in value._tracer.k_dims
    ):
        raise Error("a packed, scaled or shuffled array can only be an operand of @; dequantize it")
    return value._node


def _broadcast(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    result = []
    for place in range(-max(map(len, shapes)), 0):
        extents = {shape[place] for shape in shapes if len(shape) >= -place} - {1}
        if len(extents) > 1:
            raise Error(f"the shapes {' and '.join(map(str, shapes))} do not broadcast together")
        result.append(extents.pop() if extents else 1)
    return tuple(result)


def _matmul(a: Any, b: Any) -> Value:
    for operand in (a, b):
        if not isinstance(operand, Value):
            number_type(operand)
        if not isinstance(operand, Value) or not operand.shape:
            raise Error("@ takes arrays; multiply by a scalar with *")
        if operand._node.op != "argument":
            raise Error(
                "an operand of @ must be an argument or its transpose, since only what follows a "
                "product fuses with it; compute this one in a kernel of its own"
            )
    rows, columns = a.shape[-2:-1], b.shape[-1:] if b.ndim > 1 else ()
    if a.shape[-1] != b.shape[-1 - len(columns)]:
        raise Error(f"cannot multiply {a.shape} by {b.shape}: their K differs; is a .T missing?")
    shape = (*_broadcast(a.shape[:-2], b.shape[:-2]), *rows, *columns)
    # A vector operand leaves its axis out of the result, and the dimensions before it close up.
    gap = 2 - len(rows) - len(columns)
    a_places = {place: place + gap for place in range(-a.ndim, -1)} | {-1: K}
    b_places = {place: place + gap for place in range(-b.ndim, -2)} | {-1 - len(columns): K}
    accesses = (
        a._node.source[0]._replace(own=(-2,) * len(rows)).moved(a_places),
        b._node.source[0]._replace(own=(-1,) * len(columns)).moved(b_places),
    )
    for access in accesses:
        k_dim = a._tracer.k_dims.get(access.parameter)
        if K not in access.places or (k_dim is not None and access.places[k_dim] != K):
            raise Error("@ must sum along the axis that is scaled or shuffled; is a .T missing?")
    if (a.dtype.kind == "float") != (b.dtype.kind == "float"):
        raise Error(f"cannot multiply {a.dtype} by {b.dtype}; convert one before the call")
    dtype = promote([a.dtype, b.dtype])
    product = node.node("matmul", dtype.wide, (), accesses)
    if a._tracer.product not in (None, product):
        raise Error("one kernel holds one matrix product; compile a kernel for each")
    a._tracer.product = product
    return Value(product, dtype if dtype.kind == "float" else i32, shape, a._tracer)
