"""Functions such as tanh, written in the primitives that back ends implement.

A function belongs here when it needs an approximation of its own. `reference` has its exact form.
The longer recipes are in `exponentials` and `trigonometry`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable
from functools import partial

from rocroller.command import exponentials, node
from rocroller.command.exponentials import quick_exp
from rocroller.command.node import Node, bitcast, convert, select
from rocroller.command.shorthand import (
    add,
    fma,
    is_below,
    known,
    mul,
    op,
    polynomial,
    reciprocal,
    sub,
)
from rocroller.command.trigonometry import sine
from rocroller.dtypes import DType, f32, f64, i32, u32
from rocroller.errors import Error

_GOLDEN = 0x9E3779B9
# The normal distribution's tail beyond a is exp(-a²/2) t P(t), with t = 1 / (1 + 0.3125 a).
# This P is a minimax fit, whose relative error is 2e-7 for a in 0..14.
_TAIL = (
    *(0.12466338, 0.124888262, 0.109761785, 0.105121992),
    *(-0.00401981746, 0.139836437, -0.135513524, 0.035261587),
)


def _sigmoid(x: Node, factor: float = 1) -> Node:
    return reciprocal(add(quick_exp(x, -factor), 1))


def _tanh(x: Node) -> Node:
    # 2 sigmoid(2x) - 1 cancels near 0, where the Taylor series (from y' = 1 - y²) takes over.
    series = [1.0]
    for k in range(1, 5 if x.dtype is f32 else 11):
        series.append(-sum(a * b for a, b in zip(series, series[::-1], strict=True)) / (2 * k + 1))
    near_zero = mul(x, polynomial(mul(x, x), series))
    return select(op("lt", op("abs", x), 0.3125), near_zero, fma(_sigmoid(x, -2), -2, 1))


def _normal_tail(x: Node, scale: float = 1) -> Node:
    """The normal distribution's share beyond `scale` |x|."""
    t = reciprocal(fma(op("abs", x), 0.3125 * scale, 1))
    return mul(mul(quick_exp(mul(x, x), -0.5 * scale**2), t), polynomial(t, _TAIL))


def _gelu(x: Node) -> Node:
    tail = _normal_tail(x)
    return mul(x, select(op("lt", x, 0), tail, sub(1, tail)))


def _erf(x: Node) -> Node:
    # 1 less the tails cancels near 0, where the Taylor series takes over.
    series = [
        2 / math.sqrt(math.pi) * (-1) ** k / math.factorial(k) / (2 * k + 1) for k in range(6)
    ]
    size = fma(_normal_tail(x, math.sqrt(2)), -2, 1)
    signed = op("or", bitcast(size, u32), op("and", bitcast(x, u32), 2**31))
    return select(is_below(x, 0.5), mul(x, polynomial(mul(x, x), series)), bitcast(signed, f32))


def _gelu_tanh(x: Node) -> Node:
    cubic = mul(x, fma(mul(x, x), 0.044715, 1))
    return mul(x, _sigmoid(cubic, math.sqrt(8 / math.pi)))


def _double_sqrt(x: Node) -> Node:
    """Scales x by a power of 4 into f32's range, and refines that root by Newton's method."""
    scaled, factor = x, node.constant(1, f64)
    for bits in (512, 256, 128, 128, 64):
        for test, sign in ((op("lt", 2.0**bits, scaled), -1), (op("lt", scaled, 2.0**-bits), 1)):
            scaled = select(test, mul(scaled, 2.0 ** (sign * bits)), scaled)
            factor = select(test, mul(factor, 2.0 ** (-sign * bits // 2)), factor)
    rough = op("sqrt", convert(scaled, f32))
    root, half_inverse = convert(rough, f64), convert(mul(op("rcp", rough), 0.5), f64)
    for _ in range(3):
        root = fma(fma(op("neg", root), root, scaled), half_inverse, root)
    is_own_root = op("or", op("eq", x, 0), op("eq", x, math.inf))
    return select(is_own_root, x, mul(root, factor))


def _rsqrt(x: Node) -> Node:
    return reciprocal(op("sqrt", x) if x.dtype is f32 else _double_sqrt(x))


def _rint(x: Node) -> Node:
    """From 2^mantissa on, floats are whole. So a sum that passes there rounds to nearest even."""
    whole = node.constant(2.0**x.dtype.mantissa, x.dtype)
    shift = select(op("lt", x, 0), op("neg", whole), whole)
    return select(op("lt", op("abs", x), whole), sub(add(x, shift), shift), x)


def _round(x: Node) -> Node:
    """`_rint` that keeps the sign of a zero, which only an integer can do without."""
    whole = _rint(x)
    return select(op("eq", whole, 0), mul(x, 0), whole)


def _rounded_div(x: Node, y: Node) -> Node:
    """x / y as IEEE rounds it, for y in 2^-80 to 2^126 and a finite quotient of at least 2^-20.

    One step of Newton's method ends there if it has the rounded reciprocal (Markstein's theorem),
    so numbers with one divisor share most of the work. A smaller quotient has the right sign.
    """
    divisor = known(y)
    inverse = node.constant(1 / divisor, f32) if divisor else _rounded_reciprocal(y)
    quotient = mul(x, inverse)
    excess = fma(quotient, y, op("neg", x))  # with these signs, -0 stays -0
    return fma(excess, op("neg", inverse), quotient)


def _rounded_reciprocal(y: Node) -> Node:
    inverse, negated = op("rcp", y), op("neg", y)
    for _ in range(2):
        inverse = fma(fma(negated, inverse, 1), inverse, inverse)
    # Newton's method stops an ulp short for one mantissa, that of all ones. Only it carries here.
    carry = op("shr", add(op("and", bitcast(y, u32), 2**f32.mantissa - 1), 1), f32.mantissa)
    return bitcast(op("or", bitcast(inverse, u32), carry), f32)


def _floor_divide(a: Node, b: Node) -> Node:
    """Through f64, which holds every operand exactly. As in NumPy, x // 0 is 0."""
    x, y = convert(a, f64), convert(b, f64)
    nearest = op("floor", add(op("div", x, y), 0.5))
    too_high = op("lt", mul(fma(op("neg", nearest), y, x), y), 0)
    quotient = convert(select(too_high, sub(nearest, 1), nearest), a.dtype)
    if a.dtype is i32:  # -2^31 // -1 wraps, where the conversion would saturate
        quotient = select(op("eq", b, -1), op("neg", a), quotient)
    return select(op("eq", b, 0), b, quotient)


def _remainder(a: Node, b: Node) -> Node:
    return select(op("eq", b, 0), b, sub(a, mul(_floor_divide(a, b), b)))


def _mix(x: Node) -> Node:
    """MurmurHash3's finaliser: a bijection in which each input bit flips half of the others."""
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x = mul(op("xor", x, op("shr", x, shift)), multiplier)
    return op("xor", x, op("shr", x, 16))


def _random_bits(seed: Node, stream: Node, b: Node, m: Node, n: Node) -> Node:
    # Rows and columns are hashed apart, so that a tile shares all but the last step.
    key = _mix(add(_mix(add(seed, _GOLDEN)), stream))
    row = _mix(op("xor", _mix(add(key, b)), m))
    return _mix(add(row, _mix(op("xor", mul(key, _GOLDEN), n))))


def _stochastic_round(x: Node, noise: Node, dropped: Node, least_normal: Node) -> Node:
    # Adding noise below the last kept bit carries into it with the right probability. A narrow
    # type's subnormals are spaced as its first binade is, so they are rounded there.
    size = op("abs", x)
    lift = select(op("lt", size, least_normal), least_normal, node.constant(0, f32))
    noisy = add(bitcast(add(size, lift), u32), op("and", noise, dropped))
    size = sub(bitcast(op("and", noisy, op("not", dropped)), f32), lift)
    signed = op("or", bitcast(size, u32), op("and", bitcast(x, u32), 2**31))
    return select(op("ne", x, x), x, bitcast(signed, f32))


_FLOATS, _INTS = (f32, f64), (i32, u32)
# Name -> (its rule, the types of its first operand, which the result has too).
FUNCTIONS: dict[str, tuple[Callable[..., Node], tuple[DType, ...]]] = {
    "exp": (exponentials.exp, _FLOATS),
    "expm1": (exponentials.expm1, _FLOATS),
    "log": (exponentials.log, _FLOATS),
    "log1p": (exponentials.log1p, _FLOATS),
    "binary_log": (exponentials.log2, _FLOATS),
    "power": (exponentials.power, _FLOATS),
    "sin": (sine, (f32,)),
    "cos": (partial(sine, quarter_turns=1), (f32,)),
    "erf": (_erf, (f32,)),
    "tanh": (_tanh, _FLOATS),
    "sigmoid": (_sigmoid, _FLOATS),
    "silu": (lambda x: mul(x, _sigmoid(x)), _FLOATS),
    "gelu": (_gelu, (f32,)),
    "gelu_tanh": (_gelu_tanh, _FLOATS),
    "double_sqrt": (_double_sqrt, (f64,)),
    "rsqrt": (_rsqrt, _FLOATS),
    "rint": (_rint, _FLOATS),
    "round": (_round, _FLOATS),
    "rounded_div": (_rounded_div, (f32,)),
    "floor_divide": (_floor_divide, _INTS),
    "remainder": (_remainder, _INTS),
    "random_bits": (_random_bits, (u32,)),
    "stochastic_round": (_stochastic_round, (f32,)),
}


def call(name: str, *args: Node) -> Node:
    """One of the FUNCTIONS or of the PRIMITIVES."""
    if name not in FUNCTIONS:
        return node.apply(name, *args)
    rule, types = FUNCTIONS[name]
    if args[0].dtype not in types:
        wanted = " or ".join(type_.name for type_ in types)
        raise Error(f"{name} takes {wanted}, not {args[0].dtype}; convert with .astype")
    rule(*args)  # checks the other operands, and the depth
    return node.node(name, args[0].dtype, args)


def random_bits(seed: Node, stream: int = 0, axes: Collection[str] = "bmn") -> Node:
    """32 bits that depend only on `seed`, `stream` and the element's position along `axes`."""
    position = [node.index(axis) if axis in axes else node.constant(0, u32) for axis in "bmn"]
    return call("random_bits", convert(seed, u32), node.constant(stream, u32), *position)


def round_stochastically(value: Node, dtype: DType, noise: Node) -> Node:
    """`value` as a narrow float: one of its two neighbours there, the nearer the likelier."""
    import ml_dtypes

    if dtype.kind != "float" or dtype.bits >= 32 or not dtype.mantissa:
        raise Error(f"stochastic rounding is to f16, bf16 or an FP8 type, not to {dtype}")
    dropped = node.constant(2 ** (f32.mantissa - dtype.mantissa) - 1, u32)
    least_normal = node.constant(float(ml_dtypes.finfo(dtype.numpy).smallest_normal), f32)
    rounded = call("stochastic_round", convert(value, f32), noise, dropped, least_normal)
    return convert(rounded, dtype)


def expand(roots: Iterable[Node], only: Collection[str] = FUNCTIONS.keys()) -> list[Node]:
    """The same values with each function, or `only` those, written in primitives."""

    def expanded(old: Node, args: tuple[Node, ...]) -> Node:
        if old.op in only:
            return FUNCTIONS[old.op][0](*args)
        return old if args == old.args else node.node(old.op, old.dtype, args, old.source)

    return node.rebuild(roots, expanded)
