"""The value of one output element, as a graph of operations.

Arithmetic is done in the wide types f32, f64, i32, u32 and bool. Narrower types occur only where
a value is loaded, converted or stored.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from rocroller.command.product import Operand, Product
from rocroller.command.tensor import Scalar, Tensor
from rocroller.dtypes import FP8_TYPES, DType, bf6, bool_, f32, f64, fp4, fp6, i32, i64, u32
from rocroller.errors import Error

MAX_DEPTH = 1000

_FLOATS, _INTS = (f32, f64), (i32, u32)
_NUMBERS = _FLOATS + _INTS
# What each back end implements: name -> (operands, their types). `minimum` and `maximum` pass a
# NaN on, as NumPy's do, and `fmax` ignores it. `div` and `sqrt` are good to an ulp or so over the
# whole range; `rcp`, `exp2` and `log2` are the hardware's, and may flush denormals. Shift counts
# are taken modulo 32.
PRIMITIVES: dict[str, tuple[int, tuple[DType, ...]]] = {
    **dict.fromkeys(("add", "sub", "mul", "minimum", "maximum"), (2, _NUMBERS)),
    **dict.fromkeys(("lt", "le", "eq", "ne"), (2, _NUMBERS)),
    **dict.fromkeys(("neg", "abs"), (1, _NUMBERS)),
    **dict.fromkeys(("and", "or", "xor"), (2, (*_INTS, bool_))),
    **dict.fromkeys(("shl", "shr"), (2, _INTS)),
    **dict.fromkeys(("rcp", "exp2", "log2", "sqrt"), (1, (f32,))),
    "not": (1, (*_INTS, bool_)),
    "div": (2, _FLOATS),
    "fmax": (2, _FLOATS),
    "fma": (3, _FLOATS),
    "floor": (1, _FLOATS),
}
COMPARISONS = ("lt", "le", "eq", "ne")
REDUCTIONS = ("add", "minimum", "maximum", "fmax")  # the primitives that `reduce` takes
BLOCKS = tuple(2**bits for bits in range(1, 11))  # the lengths that `reduce_blocks` takes
CODE_TYPES = (fp4, fp6, bf6, *FP8_TYPES)  # that `encode` gives


class Blockwise(NamedTuple):
    op: str
    block: int


@dataclass(frozen=True, eq=False)
class Node:
    """An operation. Nodes are interned by `node`: equal graphs are the same object.

    Besides the PRIMITIVES there are `select`, `convert`, `encode`, `bitcast` and `scatter`, the
    functions that `expand` rewrites, and these, whose `source` is given here: `load` and `gather`
    (a Tensor), `scalar` (a Scalar), `product` (a Product), `index` (an axis), `constant` (its bit
    pattern), `reduce` (one of the REDUCTIONS), `reduce_blocks` (a Blockwise) and `word` (0 or 1).
    A tile program has leaves of its own.
    """

    op: str
    dtype: DType
    args: tuple[Node, ...]
    source: Any
    depth: int

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return node, (self.op, self.dtype, self.args, self.source)


_interned: WeakValueDictionary[tuple[Any, ...], Node] = WeakValueDictionary()
_interning = threading.Lock()


def node(op: str, dtype: DType, args: tuple[Node, ...] = (), source: Any = None) -> Node:
    """The one Node with these fields. Nothing but its depth is checked."""
    key = op, dtype, args, source
    if (found := _interned.get(key)) is not None:
        return found
    depth = 1 + max([arg.depth for arg in args], default=0)
    if depth > MAX_DEPTH:
        raise Error(f"the expression is over {MAX_DEPTH} operations deep; split it in two kernels")
    with _interning:
        return _interned.setdefault(key, Node(op, dtype, args, source, depth))


def load(tensor: Tensor, unless_zero: Node | None = None) -> Node:
    """A tensor's element. If the scalar `unless_zero` is 0 it is 0, and the tensor is not read."""
    return node("load", tensor.dtype, (unless_zero,) if unless_zero else (), tensor)


def gather(table: Tensor, position: Node) -> Node:
    """A table's element at an i32 position along its axis t, or 0 if it has none there."""
    if position.dtype is not i32:
        raise Error(f"a position in {table.name} must be i32, not {position.dtype}; convert it")
    return node("gather", table.dtype, (position,), table)


def scatter(value: Node, position: Node) -> Node:
    """The root of an output, whose elements each go to an i32 position along its axis t.

    Nothing is stored where it has none, and the rest of the output is left alone. Of several
    elements that go to one place, any may stay.
    """
    if position.dtype is not i32:
        raise Error(f"a position to store at must be i32, not {position.dtype}; convert it")
    return node("scatter", value.dtype, (value, position))


def stored(root: Node) -> tuple[Node, ...]:
    """The value that an output's root stores, and then its position if it is a scatter."""
    return root.args if root.op == "scatter" else (root,)


def words(value: Node) -> tuple[Node, Node]:
    """The low and the high 32 bits of an i64, each as an i32. Nothing else takes one."""
    if value.dtype is not i64:
        raise Error(f"only an i64 has two words, not {value.dtype}")
    return node("word", i32, (value,), 0), node("word", i32, (value,), 1)


def scalar(argument: Scalar) -> Node:
    return node("scalar", argument.dtype, (), argument)


def product(a: Operand, b: Operand, dtype: DType | None = None, in_xf32: bool = False) -> Node:
    is_whole = all(side.tensor.dtype.kind != "float" and not side.scale for side in (a, b))
    usual = a.tensor.dtype.wide if is_whole or a.tensor.dtype.kind == "float" else f32
    source = Product(a, b, dtype or usual, in_xf32)
    return node("product", source.dtype, (), source)


def index(axis: str) -> Node:
    """The element's own position along b, m or n."""
    return node("index", u32, (), axis)


def constant(value: float, dtype: DType) -> Node:
    with np.errstate(over="ignore"):
        pattern = np.array(value).astype(dtype.numpy).tobytes()
    return node("constant", dtype, (), int.from_bytes(pattern, "little"))


def apply(op: str, *args: Node) -> Node:
    """One of the PRIMITIVES, on operands of one type."""
    count, types = PRIMITIVES[op]
    dtype = args[0].dtype
    if len(args) != count or dtype not in types or any(arg.dtype is not dtype for arg in args):
        given = ", ".join(arg.dtype.name for arg in args)
        wanted = " or ".join(type_.name for type_ in types)
        raise Error(f"{op} takes {count} of {wanted}, not ({given}); convert with .astype")
    return node(op, bool_ if op in COMPARISONS else dtype, args)


def reduce(op: str, value: Node) -> Node:
    """All of `value`'s elements along n, combined by "add", "minimum", "maximum" or "fmax"."""
    if op not in REDUCTIONS:
        raise Error(f"cannot reduce by {op!r:.40}; use one of {', '.join(REDUCTIONS)}")
    return node("reduce", apply(op, value, value).dtype, (value,), op)


def reduce_blocks(op: str, value: Node, block: int) -> Node:
    """For each element, those of its block along n, combined. The last block may be short."""
    if block not in BLOCKS:
        raise Error(f"a block cannot be {block!r:.20} long; use a power of two up to {BLOCKS[-1]}")
    return node("reduce_blocks", reduce(op, value).dtype, (value,), Blockwise(op, int(block)))


def encode(value: Node, dtype: DType) -> Node:
    """An f32 that is no NaN as a narrow float, to be stored. It rounds as `convert` does.

    Unlike that, it needs no instruction for the type, so every chip has it for all CODE_TYPES.
    """
    if value.dtype is not f32 or dtype not in CODE_TYPES:
        raise Error(f"cannot encode {value.dtype} as {dtype}; only f32 as a float of 4 to 8 bits")
    return node("encode", dtype, (value,))


def identity(op: str, dtype: DType) -> Node:
    """What a reduction gives for no elements."""
    if op == "add":
        return constant(0, dtype)
    if dtype.kind == "float":
        return constant(np.inf if op == "minimum" else -np.inf, dtype)
    limits = np.iinfo(dtype.numpy)
    return constant(limits.max if op == "minimum" else limits.min, dtype)


def select(test: Node, a: Node, b: Node) -> Node:
    if test.dtype is not bool_ or a.dtype is not b.dtype or a.dtype is not a.dtype.wide:
        raise Error("select takes a bool and two values of one wide type; convert with .astype")
    return node("select", a.dtype, (test, a, b))


def bitcast(value: Node, dtype: DType) -> Node:
    if not {value.dtype, dtype} <= {f32, i32, u32}:
        raise Error(f"cannot view {value.dtype} as {dtype}; only f32, i32 and u32 share their bits")
    return value if value.dtype is dtype else node("bitcast", dtype, (value,))


def convert(value: Node, dtype: DType) -> Node:
    """`value` as `dtype`, in steps between wide types or between a type and its wide one.

    Floats round to nearest even, and saturate to 8 bits or fewer. A float becomes a 32-bit integer
    by truncation, saturating, with 0 for NaN. Integers wrap.
    """
    if dtype is i64:
        raise Error("a kernel reads i64 but cannot compute or store it; convert it with .astype")
    if value.dtype is i64:
        value = _without_i64(value, dtype)
    if value.dtype is f64 and dtype.kind == "float" and dtype.bits < 32:
        value = _rounded_to_odd(value)
    if value.dtype is not dtype:
        for step in (value.dtype.wide, dtype.wide, dtype):
            if step is value.dtype:
                continue
            if step is bool_:
                value = apply("ne", value, constant(0, value.dtype))
            elif value.dtype is bool_:
                value = select(value, constant(1, step), constant(0, step))
            else:
                same_bits = value.dtype in _INTS and step in _INTS
                value = node("bitcast" if same_bits else "convert", step, (value,))
    return value


def _without_i64(value: Node, dtype: DType) -> Node:
    """A value from which `dtype` is made just as from the i64."""
    low, high = words(value)
    if dtype.kind == "float":
        return apply(
            "fma", convert(high, f64), constant(2**32, f64), convert(bitcast(low, u32), f64)
        )
    return apply("or", low, high) if dtype is bool_ else low


def _rounded_to_odd(value: Node) -> Node:
    """An f64 as an f32 that rounds on to a narrower type just as the f64 itself would."""
    nearest = convert(value, f32)
    back, bits, one = convert(nearest, f64), bitcast(nearest, u32), constant(1, u32)
    too_far = apply("lt", apply("abs", value), apply("abs", back))
    toward_zero = select(too_far, apply("sub", bits, one), bits)
    return bitcast(select(apply("ne", value, back), apply("or", toward_zero, one), bits), f32)


def in_order(roots: Iterable[Node], is_leaf: Callable[[Node], bool] | None = None) -> list[Node]:
    """Every node under `roots`, once, after its arguments. What is under a leaf is left out."""
    done: dict[Node, None] = {}
    path: list[tuple[Node, Iterator[Node]]] = []  # each open node, with those that follow it
    to_visit = iter(roots)
    while True:
        for each in to_visit:
            if each in done:
                continue
            if each.args and not (is_leaf and is_leaf(each)):
                path.append((each, to_visit))
                to_visit = iter(each.args)
                break
            done[each] = None
        else:
            if not path:
                return list(done)
            each, to_visit = path.pop()
            done[each] = None


def rebuild(roots: Iterable[Node], make: Callable[[Node, tuple[Node, ...]], Node]) -> list[Node]:
    """The graph again, with `make(node, its new arguments)` for each node."""
    roots, new = list(roots), dict[Node, Node]()
    for each in in_order(roots):
        new[each] = make(each, tuple([new[arg] for arg in each.args]))
    return [new[root] for root in roots]
