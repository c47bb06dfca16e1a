"""C expressions, compiled by clang for each family of chips, against NumPy.

Each is compiled three ways, which reach the vector, the scalar and the packed instructions.
"""

from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from support.foreign_clang import FAMILIES, compile_c

from rocroller import emulator

COUNT = 256


def bits_of(a):
    return 8 * a.itemsize


def unsigned(a):
    return a.view(f"u{a.itemsize}")


def truncated_quotient(a, b):
    pairs = zip(a.tolist(), b.tolist(), strict=True)
    return np.array(
        [abs(x) // abs(y) * (-1 if (x < 0) != (y < 0) else 1) for x, y in pairs], a.dtype
    )


def exact_fma(a, b, c):
    rough = (a.astype(float) * b + c).tolist()
    return np.array([
        float(Fraction(x) * Fraction(y) + Fraction(z)) if np.isfinite(r) and abs(r) < 1e300 else r
        for x, y, z, r in zip(a.tolist(), b.tolist(), c.tolist(), rough, strict=True)
    ])  # fmt: skip


def saturated(exact, a):
    return np.clip(exact, np.iinfo(a.dtype).min, np.iinfo(a.dtype).max)


def each(function):
    return lambda a, b, c: np.array([function(x, bits_of(a)) for x in unsigned(a).tolist()], "u8")


E = "__builtin_elementwise_"
INTEGER = {
    "a + b + c": lambda a, b, c: a + b + c,
    "a - b": lambda a, b, c: a - b,
    "a * b + c": lambda a, b, c: a * b + c,
    "a * 77 - 100": lambda a, b, c: a * 77 - 100,
    "(a & b) | (~a & c)": lambda a, b, c: a & b | ~a & c,
    "(a ^ b) & ~c": lambda a, b, c: (a ^ b) & ~c,
    "~(a ^ b) + (a | c)": lambda a, b, c: ~(a ^ b) + (a | c),
    "(a << (b & 7)) + c": lambda a, b, c: (a << (b & 7)) + c,
    "a >> (b & 7)": lambda a, b, c: a >> (b & 7),
    "(a >> 3) & 15": lambda a, b, c: a >> 3 & 15,
    "(a << 2) + b": lambda a, b, c: (a << 2) + b,
    "a / (b | 2)": lambda a, b, c: truncated_quotient(a, b | 2),
    "a % (b | 2)": lambda a, b, c: a - truncated_quotient(a, b | 2) * (b | 2),
    "a / 7": lambda a, b, c: truncated_quotient(a, 0 * a + 7),
    f"{E}min({E}min(a, b), c)": lambda a, b, c: np.minimum(np.minimum(a, b), c),
    f"{E}min({E}max(a, b), c)": lambda a, b, c: np.minimum(np.maximum(a, b), c),
    f"{E}add_sat(a, b)": lambda a, b, c: saturated(a.astype(object) + b.astype(object), a),
    f"{E}sub_sat(a, b)": lambda a, b, c: saturated(a.astype(object) - b.astype(object), a),
    f"{E}popcount(a)": each(lambda x, width: x.bit_count()),
    f"{E}bitreverse(a)": each(lambda x, width: int(f"{x:0{width}b}"[::-1], 2)),
}
INTEGER_SCALAR = {
    "a < b ? c : a": lambda a, b, c: np.where(a < b, c, a),
    "a >= 5 && b != c ? 1 : 9": lambda a, b, c: np.where((a >= 5) & (b != c), 1, 9),
    "__builtin_clzg((U)a, 99)": each(lambda x, width: width - x.bit_length() if x else 99),
    "__builtin_ctzg((U)a, 99)": each(lambda x, width: (x & -x).bit_length() - 1 if x else 99),
    "(i8)a * (u8)(b >> 4)": lambda a, b, c: a.astype("i1").astype("i8") * (b >> 4).astype("u1"),
    "(T)((f32)a * 0.25f)": lambda a, b, c: a.astype("f4") * np.float32(0.25),
    "(T)((f64)a * 0.25)": lambda a, b, c: a.astype("f8") * 0.25,
    "((__int128)a * b) >> (8 * sizeof a)": lambda a, b, c: (
        a.astype(object) * b.astype(object) >> bits_of(a)
    ),
}
FLOAT = {
    "a + b": lambda a, b, c: a + b,
    "-a * b": lambda a, b, c: -a * b,
    f"{E}abs(a) - (T)2": lambda a, b, c: abs(a) - 2,
    "a * (T)10.5": lambda a, b, c: a * a.dtype.type(10.5),
    "a / b": lambda a, b, c: a / b,
    f"{E}fma(a, b, c)": exact_fma,
    f"{E}sqrt(a)": lambda a, b, c: np.sqrt(a),
    f"{E}maxnum({E}minnum(a, b), c)": lambda a, b, c: np.fmax(np.fmin(a, b), c),
    f"{E}maximum(a, b)": lambda a, b, c: np.maximum(a, b),
    f"{E}minnum({E}maxnum(a, (T)0), (T)1)": lambda a, b, c: np.fmin(np.fmax(a, 0), 1),
    f"{E}floor(a)": lambda a, b, c: np.floor(a),
    f"{E}ceil(a)": lambda a, b, c: np.ceil(a),
    f"{E}trunc(a)": lambda a, b, c: np.trunc(a),
    f"{E}roundeven(a)": lambda a, b, c: np.rint(a),
    f"{E}copysign(a, b)": lambda a, b, c: np.copysign(a, b),
}
FLOAT_SCALAR = {
    "a < b ? c : a": lambda a, b, c: np.where(a < b, c, a),
    "!(a >= b) ? c : a": lambda a, b, c: np.where(a >= b, a, c),
    "__builtin_isfinite(a) ? b : c": lambda a, b, c: np.where(np.isfinite(a), b, c),
    "(f16)(f32)a": lambda a, b, c: a.astype("f4").astype("f2"),
    "(f32)(bf16)(f32)a": lambda a, b, c: a.astype("f4").astype(ml_dtypes.bfloat16).astype("f4"),
    "__builtin_ldexpf(a, 3)": lambda a, b, c: a.astype("f4") * 8,
}
APPROXIMATE = {
    f"{E}exp(a)": lambda a, b, c: np.exp(a.astype(float)),
    f"{E}log(a)": lambda a, b, c: np.log(a.astype(float)),
}
TYPES = ("u8", "i8", "u16", "i16", "u32", "i32", "u64", "i64", "f16", "f32", "f64")
FORMS = {
    "lanes": ("ITEM", 1, 1, COUNT),
    "uniform": ("GROUP", 1, COUNT, 1),
    "packed": ("ITEM", 4, 1, COUNT // 4),
}


def expressions(t, form):
    if t[0] != "f":
        return INTEGER | ({} if form == "packed" else INTEGER_SCALAR)
    return FLOAT | ({} if form == "packed" else FLOAT_SCALAR) | ({} if t == "f64" else APPROXIMATE)


def source(t):
    text = f"typedef {t} T; typedef u{t[1:]} U; typedef T T4 __attribute__((ext_vector_type(4)));"
    for form, (index, width, _, _) in FORMS.items():
        value = "T4" if width == 4 else "T"
        text += (
            f"\nKERNEL {form}(const GLOBAL {value}* restrict in, GLOBAL {value}* restrict out) {{"
        )
        text += f"u32 i = {index}, n = {COUNT // width};"
        text += f"{value} a = in[i], b = in[n + i], c = in[2 * n + i];"
        for row, expression in enumerate(expressions(t, form)):
            text += f"\nout[{row} * n + i] = {expression.replace('(T)', f'({value})(T)')};"
        text += "}"
    return text


def inputs(t):
    random, dtype = np.random.default_rng(1), np.dtype(f"{t[0]}{int(t[1:]) // 8}")
    if t[0] == "f":
        limits = np.finfo(dtype)
        special = [
            0,
            -0.0,
            1,
            np.inf,
            -np.inf,
            np.nan,
            limits.max,
            limits.smallest_subnormal,
            limits.tiny,
        ]
        values = random.normal(size=(3, COUNT)) * np.exp2(random.integers(-4, 6, (3, COUNT)))
        values[:2, :81] = np.reshape(np.meshgrid(special, special), (2, -1))
        return values.astype(dtype)
    values = random.integers(0, 256, (3, COUNT * dtype.itemsize), np.uint8).view(dtype)
    return values >> random.integers(0, 8 * dtype.itemsize, (3, COUNT)).astype(dtype)


CASES = [
    pytest.param(arch, t, marks=() if (index + TYPES.index(t)) % 8 == 0 else pytest.mark.slow)
    for index, arch in enumerate(FAMILIES)
    for t in TYPES
] + [pytest.param("gfx1250", t, marks=pytest.mark.slow) for t in TYPES]


@pytest.mark.parametrize(("arch", "t"), CASES)
def test_expressions_match_numpy(arch, t):
    code_object, given, wrong = compile_c(source(t), arch), inputs(t), []
    for form, (_, _, grid, block) in FORMS.items():
        results = np.zeros((len(expressions(t, form)), COUNT), given.dtype)
        report = emulator.run(code_object, grid, block, [given, results], kernel=form)
        assert not report.findings, report.findings[0]
        for got, (expression, reference) in zip(results, expressions(t, form).items(), strict=True):
            with np.errstate(all="ignore"):
                expected = np.asarray(reference(*given)).astype(given.dtype)
                close = (got == expected) | ((got != got) & (expected != expected))
                if expression in APPROXIMATE:
                    limits = np.finfo(given.dtype)
                    close |= abs(got - expected) <= 4 * limits.eps * abs(expected) + limits.tiny
            if not close.all():
                i = close.argmin()
                wrong.append(f"{form}: {expression} of {given[:, i]}: {got[i]}, not {expected[i]}")
    assert not wrong, "\n".join(wrong)
