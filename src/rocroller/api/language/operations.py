"""Elementwise operations on Terms and numbers, with NumPy's broadcasting and its results."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from rocroller.api.language import numbers
from rocroller.api.language.promotion import common_type, known_to_numpy, number_type, numpy_type
from rocroller.api.language.terms import Draw, Term, broadcast, tracer_of, users_line
from rocroller.command import Node, node
from rocroller.command.attention import LARGEST_CAP, small_cap
from rocroller.command.expand import FUNCTIONS, call
from rocroller.dtypes import DType, bool_, f16, f32, f64, i32, i64, u32
from rocroller.errors import Error
from rocroller.runtime import formulas

_BITWISE = ("and", "or", "xor", "not")
_ON_BOOLS = {"add": "or", "mul": "and", "maximum": "or", "minimum": "and"}
_SIGN_MATTERS = ("floor_divide", "remainder", "minimum", "maximum", "shr")


def _shift(op: str, x: Node, count: Node) -> Node:
    """The primitives take the count modulo 32. In NumPy, any other shifts all bits out."""
    if count.op == "constant" and count.source < 32:
        return node.apply(op, x, count)
    shifted = node.apply(op, x, count)
    in_range = node.apply("lt", node.bitcast(count, u32), node.constant(32, u32))
    keeps_sign = op == "shr" and x.dtype is i32
    emptied = node.apply(op, x, node.constant(31, i32)) if keeps_sign else node.constant(0, x.dtype)
    return node.select(in_range, shifted, emptied)


def _if_negative(x: Node, replacement: Node) -> Node:
    return node.select(node.apply("lt", x, node.constant(0, x.dtype)), replacement, x)


# The operations that are not one of the Command's.
_RECIPES: dict[str, Callable[..., Node]] = {
    "shl": partial(_shift, "shl"),
    "shr": partial(_shift, "shr"),
    "relu": lambda x: _if_negative(x, node.constant(0, x.dtype)),
    "leaky_relu": lambda x, slope: _if_negative(x, node.apply("mul", x, slope)),
    "sqrt": lambda x: call("double_sqrt" if x.dtype is f64 else "sqrt", x),
}


def apply(op: str, *operands: Any, at_least: DType = bool_) -> Term:
    """A primitive or a function. `at_least` is f32 for one whose result is always a float."""
    if op in formulas.OPERATIONS and all(map(numbers.on_host, operands)):
        return numbers.compute(op, *operands)
    if op in node.COMPARISONS:
        return _compare(op, *operands)
    dtype = common_type(operands, at_least)
    if dtype is bool_ and op == "abs":
        return operands[0]
    if dtype is bool_:
        op = _ON_BOOLS.get(op, op)
        dtype = bool_ if op in _BITWISE else i32
    if op in ("floor_divide", "remainder") and dtype.kind == "float":
        raise Error("// and % take integers; for floats, divide and convert with .astype")
    if op in ("floor_divide", "remainder") and tracer_of(operands).for_scores:
        x, divisor = operands  # by a constant it takes a few instructions, and else dozens
        operands = x, numbers.fixed(divisor) if getattr(divisor, "formula", None) else divisor
    types = {x.dtype for x in operands if not numbers.on_host(x)}
    if op in _SIGN_MATTERS and u32 in types and any(type_.kind == "int" for type_ in types):
        raise Error("u32 and a signed integer have no common type; convert one with .astype")
    result = made(_RECIPES.get(op) or partial(call, op), op, dtype, operands)
    if op == "mul" and dtype is f32 and result.tracer.for_scores:
        return _as_soft_cap(result, *operands) or _as_soft_cap(result, *operands[::-1]) or result
    if op == "not" and dtype.kind == "uint":  # a narrow type has no upper bits to set
        return replace(result, node=node.convert(result.node, dtype))
    return result


def _as_soft_cap(product: Term, cap: Any, tanh: Any) -> Term | None:
    """A number times a tanh is far cheaper if the number is small, so calls must keep it so."""
    if not getattr(cap, "formula", None) or not isinstance(tanh, Term) or tanh.node.op != "tanh":
        return None
    if not abs(cap.example) <= LARGEST_CAP:
        return None
    need = f"the soft cap at {users_line()} to be at most {LARGEST_CAP}, as it was for the examples"
    product.tracer.guards.setdefault(formulas.within(cap.formula, -LARGEST_CAP, LARGEST_CAP), need)
    return replace(product, node=node.apply("mul", small_cap(as_node(cap, f32)), tanh.node))


def where(condition: Any, a: Any, b: Any) -> Term:
    dtype = common_type([a, b])
    common_type([condition])  # refuses what is no number
    test = as_node(condition, bool_)
    if dtype is bool_:
        chosen = node.select(test, as_node(a, i32), as_node(b, i32))
        return _term(node.convert(chosen, bool_), bool_, np.dtype(bool), (condition, a, b))
    return made(partial(node.select, test), "where", dtype, (a, b), condition)


def divide(a: Any, b: Any) -> Term:
    is_constant = not isinstance(b, Term) and number_type(b) and 1e-30 < b < 1e30
    if is_constant and math.frexp(b)[0] == 0.5 and not numbers.on_host(a):
        inverse = np.float64(1 / b) if isinstance(b, np.float64) else 1 / float(b)
        return apply("mul", a, inverse)  # exact, and far cheaper
    return apply("div", a, b, at_least=f32)


def as_float(x: Term) -> Term:
    """Itself, or an integer as the float that arithmetic with one would make of it."""
    return x if x.dtype.kind == "float" else made(lambda value: value, "convert", f32, [x])


def to_whole(op: str, x: Term) -> Term:
    """`floor` or `round`. These jump, so they start from f64 where NumPy does, as a test would."""
    dtype = common_type([x])
    if dtype.kind != "float":
        return cast(x, dtype)
    result = made(partial(call, op), op, dtype, [x])
    return replace(result, node=node.convert(result.double, f32)) if result.double else result


def of_one_type(recipe: Callable[[Sequence[Node]], Node], *operands: Any) -> Term:
    """Products and sums, given as a function of the operands' nodes in their common type."""
    return made(lambda *nodes: recipe(nodes), "mul", common_type(operands, i32), operands)


def cast(x: Term, dtype: DType, to_nearest: bool = False) -> Term:
    """As `dtype`. A float is truncated to an integer, unless `to_nearest`."""
    if dtype.kind == "float":
        source = as_node(x, dtype.wide) if x.formula or dtype is f64 else usable(x)
    else:
        source = x.double or usable(x)
    if to_nearest and source.dtype.kind == "float" and dtype.kind != "float":
        source = call("rint", node.convert(source, source.dtype.wide))
    return _term(node.convert(source, dtype), dtype, known_to_numpy(dtype), [x])


def bitcast(x: Term, dtype: DType) -> Term:
    return _term(node.bitcast(cast(x, x.dtype).node, dtype), dtype, known_to_numpy(dtype), [x])


def random_bits(like: Any, seed: Any) -> Term:
    if (seed.dtype if isinstance(seed, Term) else number_type(seed)).kind == "float":
        raise Error("a seed is an integer; give an int as its example")
    low_bits = numbers.compute("and", seed, 2**32 - 1) if getattr(seed, "formula", None) else seed
    bits = as_node(low_bits if isinstance(seed, Term) else int(seed) % 2**32, u32)
    shaped = _term(bits, u32, np.dtype("u4"), (like, seed))
    shaped.tracer.random_streams += 1
    places = tuple(range(-len(shaped.extents), 0))
    draw = Draw(shaped.tracer.random_streams, shaped.extents, users_line(), places)
    args = (bits, like.node) if isinstance(like, Term) and like.extents else (bits,)
    return replace(shaped, node=node.node("random", u32, args, (draw,)))


def as_node(operand: Any, dtype: DType) -> Node:
    """A Term or a number in a wide type."""
    if not isinstance(operand, Term):
        return _constant(operand, dtype)
    if operand.formula:
        return numbers.passed(operand, dtype)
    precise = operand.double if dtype in (f64, bool_) else None
    return node.convert(precise or usable(operand), dtype)


def fits(number: Any, dtype: DType) -> bool:
    return np.iinfo(dtype.numpy).min <= int(number) <= np.iinfo(dtype.numpy).max


def made(
    recipe: Callable[..., Node], op: str, dtype: DType, operands: Sequence[Any], *others: Any
) -> Term:
    """`recipe` of the operands, as a Term of `dtype`. `others` only add to its shape."""
    own_type, everything = numpy_type(operands), (*operands, *others)
    if dtype.kind == "float" and own_type.kind != "f":
        own_type = np.dtype(np.float64)
    elif dtype.kind != "bool" and own_type.kind == "b":
        own_type = np.dtype(np.int8)
    if own_type != np.float64 or dtype is f64 or dtype.kind != "float":
        result = _term(recipe(*(_operand(x, dtype) for x in operands)), dtype, own_type, everything)
        if dtype.kind in ("int", "uint") and dtype.bits < 32:
            scalars = [(x, users_line()) for x in operands if numbers.on_host(x)]
            return replace(result, if_stored=tuple(scalars))
        return result

    single = recipe(*(_single(op, x) for x in operands))
    has_double = op not in FUNCTIONS or f64 in FUNCTIONS[op][1]
    double = recipe(*(as_node(x, f64) for x in operands)) if has_double else None
    if double and any(_is_lost_in_f32(op, x) for x in operands):
        single = node.convert(double, f32)
    return replace(_term(single, dtype, own_type, everything), double=double)


def _operand(x: Any, dtype: DType) -> Node:
    if dtype is bool_ and getattr(x, "formula", None):
        return numbers.passed(x, bool_, numbers.fits(x, bool_, users_line()))
    return as_node(x, dtype.wide)


def _single(op: str, x: Any) -> Node:
    """An operand in f32, where NumPy has f64. A factor that became infinite would make 0 a NaN."""
    if op in ("mul", "div", "leaky_relu") and getattr(x, "formula", None):
        return numbers.passed(x, f32, numbers.fits_f32(x))
    return as_node(x, f32)


def _is_lost_in_f32(op: str, x: Any) -> bool:
    """Whether rounding this operand first would cost the result more than a rounding."""
    if not isinstance(x, Term):
        return not formulas.compute("fits_f32", formulas.as_python(x))
    return op in ("add", "sub") and not x.formula and x.numpy_type in (np.int32, np.uint32)


def _compare(op: str, a: Any, b: Any) -> Term:
    """Exact for integers of any types. Floats meet in NumPy's type, as `x == 0.1` needs."""
    own_type, operands = numpy_type((a, b)), (a, b)
    if any(getattr(x, "dtype", None) is i64 for x in operands) and own_type.kind != "f":
        return _term(_compare_words(op, *map(_words, operands)), bool_, np.dtype(bool), operands)
    if own_type.kind == "f":
        dtype = f64 if own_type == np.float64 else f32
    else:
        wide = _array_types(operands) or {i32}
        dtype = wide.pop()
        on_host = [x for x in operands if numbers.on_host(x)]
        if dtype is i32 and tracer_of(operands).for_scores:  # f64 is too slow for every score
            on_host = [x for x in on_host if not (isinstance(x, Term) and x.dtype is i32)]
        if wide or any(isinstance(x, Term) or not fits(x, dtype) for x in on_host):
            dtype = f64
    nodes = [as_node(x, dtype) for x in operands]
    if own_type == np.float16:
        nodes = [
            _as_half(x, each) if numbers.on_host(x) else each
            for x, each in zip(operands, nodes, strict=True)
        ]
    return _term(node.apply(op, *nodes), bool_, np.dtype(bool), operands)


def _words(x: Any) -> tuple[Node, Node]:
    """Any integer as the low 32 bits of an i64, unsigned, and the high 32."""
    if numbers.on_host(x):
        compute = numbers.compute if isinstance(x, Term) else formulas.compute
        x = x if isinstance(x, Term) else int(x)
        return as_node(compute("and", x, 2**32 - 1), u32), as_node(compute("shr", x, 32), i32)
    if x.dtype is i64:
        low, high = node.words(x.node)
    else:
        low = as_node(x, i32)
        high = node.constant(0, i32) if x.dtype is u32 else _shift("shr", low, _constant(31, i32))
    return node.bitcast(low, u32), high


def _compare_words(op: str, a: tuple[Node, Node], b: tuple[Node, Node]) -> Node:
    (a_low, a_high), (b_low, b_high) = a, b
    by_low_words = node.apply("and", node.apply("eq", a_high, b_high), node.apply(op, a_low, b_low))
    if op == "eq":
        return by_low_words
    return node.apply("or", node.apply("ne" if op == "ne" else "lt", a_high, b_high), by_low_words)


def _as_half(number: Any, single: Node) -> Node:
    if isinstance(number, Term):
        return node.convert(node.convert(single, f16), f32)
    with np.errstate(over="ignore"):
        return node.constant(float(np.float16(float(number))), f32)


def _array_types(operands: Sequence[Any]) -> set[DType]:
    """The wide types of the integers that the kernel itself reads or computes."""
    terms = [x for x in operands if isinstance(x, Term) and not x.formula]
    return {u32 if x.dtype is u32 else i32 for x in terms if x.dtype is u32 or _has_sign(x)}


def _has_sign(term: Term) -> bool:
    """A narrow unsigned value may go below 0 too, until it is stored."""
    return term.dtype.kind == "int" or term.node.dtype is i32


def _term(result: Node, dtype: DType, own_type: np.dtype, operands: Sequence[Any]) -> Term:
    tracer = tracer_of(operands)
    extents = broadcast(*(x.extents for x in operands if isinstance(x, Term)))
    return Term(result, dtype, extents, tracer, own_type)


def _constant(number: Any, dtype: DType) -> Node:
    number_type(number)
    if dtype.kind == "float":
        if isinstance(number, int) and number.bit_length() > 1023:
            raise Error("the constant is too large for any float; use math.inf")
        return node.constant(float(number), dtype)
    if dtype is not bool_ and not fits(number, dtype):
        raise Error(f"{number} does not fit {dtype}; convert the other operand with .astype")
    return node.constant(bool(number) if dtype is bool_ else int(number), dtype)


def usable(term: Term) -> Node:
    """The node of a Term whose elements can be read one by one."""
    if term.node.op in ("argument", "gather") and (
        term.dtype.bits < 8 or term.node.source[0].parameter in term.tracer.k_dims
    ):
        raise Error("a packed, scaled or shuffled array can only be an operand of @; dequantize it")
    return term.node
