"""Functions such as tanh, written in the primitives that back ends implement.

A function belongs here when it needs an approximation of its own. `reference` has its exact form.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial

from rocroller.command import node
from rocroller.command.node import Node, bitcast, convert, select
from rocroller.dtypes import DType, f32, f64, i32, u32
from rocroller.errors import Error

_LOG2_E, _LN_2 = math.log2(math.e), math.log(2)
_LN_2_HEAD, _LN_2_REST = 0.6931471803691238, 1.9082149292705877e-10  # n times the head is exact
_LOG2_E_REST = 1.925963033500011e-08  # log2(e) less its float32
_GOLDEN = 0x9E3779B9
# The normal distribution's tail beyond a is exp(-a²/2) t P(t), with t = 1 / (1 + 0.3125 a).
# This P is a minimax fit, whose relative error is 2e-7 for a in 0..14.
_TAIL = (
    *(0.12466338, 0.124888262, 0.109761785, 0.105121992),
    *(-0.00401981746, 0.139836437, -0.135513524, 0.035261587),
)


def _op(op: str, *args: Node | float) -> Node:
    """A primitive. Python numbers take the type of the nodes beside them."""
    dtype = next(arg.dtype for arg in args if isinstance(arg, Node))
    return node.apply(op, *(a if isinstance(a, Node) else node.constant(a, dtype) for a in args))


_add, _sub, _mul, _fma = (partial(_op, name) for name in ("add", "sub", "mul", "fma"))


def _polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    total = node.constant(coefficients[-1], x.dtype)
    for coefficient in coefficients[-2::-1]:
        total = _fma(total, x, coefficient)
    return total


def _reciprocal(x: Node) -> Node:
    return _op("rcp", x) if x.dtype is f32 else _op("div", 1, x)


def _exp(x: Node) -> Node:
    if x.dtype is f64:
        return _exp_f64(x)
    # Rounding x log2(e) loses up to 7 bits of the result, so the lost part is put back.
    power = _mul(x, _LOG2_E)
    lost = _fma(x, _LOG2_E_REST, _fma(x, _LOG2_E, _op("neg", power)))
    in_range = _op("lt", _op("abs", x), 128)
    return _mul(_op("exp2", power), select(in_range, _fma(lost, _LN_2, 1), node.constant(1, f32)))


def _exp_f64(x: Node) -> Node:
    """2^n exp(x - n ln 2). Powers of two are made as f32, so 2^n is 2^(n % 16) (2^(n // 16))^16."""
    x = _op("minimum", _op("maximum", x, -750), 750)
    n = _op("floor", _fma(x, _LOG2_E, 0.5))
    rest = _fma(n, -_LN_2_REST, _fma(n, -_LN_2_HEAD, x))
    series = _polynomial(rest, [1 / math.factorial(k) for k in range(14)])
    whole = convert(n, i32)
    low, high = (
        convert(bitcast(_op("shl", _add(exponent, 127), 23), f32), f64)
        for exponent in (_op("and", whole, 15), _op("shr", whole, 4))
    )
    for _ in range(3):
        high = _mul(high, high)
    return _mul(_mul(_mul(series, low), high), high)


def _quick_exp(x: Node, factor: float) -> Node:
    """exp(factor x), for sums such as 1 + exp(x), which hide its error where that is large."""
    return _exp(_mul(x, factor)) if x.dtype is f64 else _op("exp2", _mul(x, factor * _LOG2_E))


def _sigmoid(x: Node, factor: float = 1) -> Node:
    return _reciprocal(_add(_quick_exp(x, -factor), 1))


def _tanh(x: Node) -> Node:
    # 2 sigmoid(2x) - 1 cancels near 0, where the Taylor series (from y' = 1 - y²) takes over.
    series = [1.0]
    for k in range(1, 5 if x.dtype is f32 else 11):
        series.append(-sum(a * b for a, b in zip(series, series[::-1], strict=True)) / (2 * k + 1))
    near_zero = _mul(x, _polynomial(_mul(x, x), series))
    return select(_op("lt", _op("abs", x), 0.3125), near_zero, _fma(_sigmoid(x, -2), -2, 1))


def _gelu(x: Node) -> Node:
    t = _reciprocal(_fma(_op("abs", x), 0.3125, 1))
    tail = _mul(_mul(_quick_exp(_mul(x, x), -0.5), t), _polynomial(t, _TAIL))
    return _mul(x, select(_op("lt", x, 0), tail, _sub(1, tail)))


def _gelu_tanh(x: Node) -> Node:
    cubic = _mul(x, _fma(_mul(x, x), 0.044715, 1))
    return _mul(x, _sigmoid(cubic, math.sqrt(8 / math.pi)))


def _double_sqrt(x: Node) -> Node:
    """Scales x by a power of 4 into f32's range, and refines that root by Newton's method."""
    scaled, factor = x, node.constant(1, f64)
    for bits in (512, 256, 128, 128, 64):
        for test, sign in ((_op("lt", 2.0**bits, scaled), -1), (_op("lt", scaled, 2.0**-bits), 1)):
            scaled = select(test, _mul(scaled, 2.0 ** (sign * bits)), scaled)
            factor = select(test, _mul(factor, 2.0 ** (-sign * bits // 2)), factor)
    rough = _op("sqrt", convert(scaled, f32))
    root, half_inverse = convert(rough, f64), convert(_mul(_op("rcp", rough), 0.5), f64)
    for _ in range(3):
        root = _fma(_fma(_op("neg", root), root, scaled), half_inverse, root)
    is_own_root = _op("or", _op("eq", x, 0), _op("eq", x, math.inf))
    return select(is_own_root, x, _mul(root, factor))


def _rint(x: Node) -> Node:
    """From 2^mantissa on, floats are whole. So a sum that passes there rounds to nearest even."""
    whole = node.constant(2.0**x.dtype.mantissa, x.dtype)
    shift = select(_op("lt", x, 0), _op("neg", whole), whole)
    return select(_op("lt", _op("abs", x), whole), _sub(_add(x, shift), shift), x)


def _floor_divide(a: Node, b: Node) -> Node:
    """Through f64, which holds every operand exactly. As in NumPy, x // 0 is 0."""
    x, y = convert(a, f64), convert(b, f64)
    nearest = _op("floor", _add(_op("div", x, y), 0.5))
    too_high = _op("lt", _mul(_fma(_op("neg", nearest), y, x), y), 0)
    quotient = convert(select(too_high, _sub(nearest, 1), nearest), a.dtype)
    if a.dtype is i32:  # -2^31 // -1 wraps, where the conversion would saturate
        quotient = select(_op("eq", b, -1), _op("neg", a), quotient)
    return select(_op("eq", b, 0), b, quotient)


def _remainder(a: Node, b: Node) -> Node:
    return select(_op("eq", b, 0), b, _sub(a, _mul(_floor_divide(a, b), b)))


def _mix(x: Node) -> Node:
    """MurmurHash3's finaliser: a bijection in which each input bit flips half of the others."""
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x = _mul(_op("xor", x, _op("shr", x, shift)), multiplier)
    return _op("xor", x, _op("shr", x, 16))


def _random_bits(seed: Node, stream: Node, b: Node, m: Node, n: Node) -> Node:
    # Rows and columns are hashed apart, so that a tile shares all but the last step.
    key = _mix(_add(_mix(_add(seed, _GOLDEN)), stream))
    row = _mix(_op("xor", _mix(_add(key, b)), m))
    return _mix(_add(row, _mix(_op("xor", _mul(key, _GOLDEN), n))))


def _stochastic_round(x: Node, noise: Node, dropped: Node, least_normal: Node) -> Node:
    # Adding noise below the last kept bit carries into it with the right probability. A narrow
    # type's subnormals are spaced as its first binade is, so they are rounded there.
    size = _op("abs", x)
    lift = select(_op("lt", size, least_normal), least_normal, node.constant(0, f32))
    noisy = _add(bitcast(_add(size, lift), u32), _op("and", noise, dropped))
    size = _sub(bitcast(_op("and", noisy, _op("not", dropped)), f32), lift)
    signed = _op("or", bitcast(size, u32), _op("and", bitcast(x, u32), 2**31))
    return select(_op("ne", x, x), x, bitcast(signed, f32))


_FLOATS, _INTS = (f32, f64), (i32, u32)
# Name -> (its rule, the types of its first operand, which the result has too).
FUNCTIONS: dict[str, tuple[Callable[..., Node], tuple[DType, ...]]] = {
    "exp": (_exp, _FLOATS),
    "tanh": (_tanh, _FLOATS),
    "sigmoid": (_sigmoid, _FLOATS),
    "silu": (lambda x: _mul(x, _sigmoid(x)), _FLOATS),
    "gelu": (_gelu, (f32,)),
    "gelu_tanh": (_gelu_tanh, _FLOATS),
    "double_sqrt": (_double_sqrt, (f64,)),
    "rint": (_rint, _FLOATS),
    "floor_divide": (_floor_divide, _INTS),
    "remainder": (_remainder, _INTS),
    "random_bits": (_random_bits, (u32,)),
    "stochastic_round": (_stochastic_round, (f32,)),
}


def call(op: str, *args: Node) -> Node:
    """One of the FUNCTIONS or of the PRIMITIVES."""
    if op not in FUNCTIONS:
        return node.apply(op, *args)
    rule, types = FUNCTIONS[op]
    if args[0].dtype not in types:
        wanted = " or ".join(type_.name for type_ in types)
        raise Error(f"{op} takes {wanted}, not {args[0].dtype}; convert with .astype")
    rule(*args)  # checks the other operands, and the depth
    return node.node(op, args[0].dtype, args)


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
