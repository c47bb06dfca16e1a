"""clang's builtins for gfx1250: each WMMA, the conversions, and the copies to and from LDS."""

import ml_dtypes
import numpy as np
import pytest
from support.foreign_clang import compile_c

from rocroller import emulator
from rocroller.errors import Error

slow = pytest.mark.slow
TYPES = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16, "i32": np.int32}
TYPES |= {"fp8": ml_dtypes.float8_e4m3fn, "bf8": ml_dtypes.float8_e5m2, "i8": np.int8}
TYPES |= {"fp6": ml_dtypes.float6_e2m3fn, "bf6": ml_dtypes.float6_e3m2fn}
TYPES |= {"fp4": ml_dtypes.float4_e2m1fn}
FORMATS = ["fp8", "bf8", "fp6", "bf6", "fp4"]
VECTORS = "#define V(type, count) __typeof__(type __attribute__((ext_vector_type(count))))\n"


def run(parameters, body, *args, block=32, grid=1, **options):
    source = f"{VECTORS}KERNEL k({parameters}) {{ {body} }}"
    report = emulator.run(compile_c(source, "gfx1250"), grid, block, args, **options)
    assert not report.findings, str(report.findings[0])


def bits_of(name):
    return int(name.lstrip("bfip"))


def packed(values, name):
    """Each row's values as a string of bits, padded to 64 bytes."""
    codes = np.ascontiguousarray(values.astype(np.float32).astype(TYPES[name]))
    bits = np.unpackbits(codes[..., None].view(np.uint8), axis=-1, bitorder="little")
    data = np.packbits(bits[..., : bits_of(name)].reshape(len(values), -1), -1, "little")
    return np.pad(data, ((0, 0), (0, 64 - data.shape[1])))


def fragments(matrix, name):
    """A, or B's transpose: the two halves of the wave take turns along k, in runs."""
    run = {32: 2, 16: 8, 8: 16}.get(bits_of(name), 32)
    digits = matrix.reshape(-1, 16, matrix.shape[1] // (2 * run), 2, run)
    return packed(digits.transpose(3, 1, 0, 2, 4).reshape(32, -1), name)


def accumulators(matrix):
    """Lane 16 h + j holds rows 8 h to 8 h + 7 of column j, for each 16 rows."""
    return matrix.reshape(-1, 2, 8, 16).transpose(1, 3, 0, 2).reshape(32, -1).copy()


def operand(name, count):
    """The C type of `count` values."""
    return (
        f"V({name}, {count})" if bits_of(name) >= 16 else f"V(i32, {count * bits_of(name) // 32})"
    )


def multiply(call, of_a, of_b, depth, of_c="f32", of_d=None, rows=16, factors=(1, 1), scales=None):
    random, of_d = np.random.default_rng(0), of_d or of_c
    a, b, c = (random.integers(-2, 3, shape) for shape in ((rows, depth), (16, depth), (rows, 16)))
    d = np.zeros((32, rows // 2), TYPES[of_d])
    is_padded = "f8f6f4" in call
    a_type, b_type = (
        "V(i32, 16)" if is_padded else operand(name, count * depth // 32)
        for name, count in ((of_a, rows), (of_b, 16))
    )
    run(
        f"GLOBAL u8* as, GLOBAL u8* bs, GLOBAL V({of_c}, {rows // 2})* cs, "
        f"GLOBAL V({of_d}, {rows // 2})* d, GLOBAL u64* s",
        f"{a_type} a = *(GLOBAL {a_type}*)(as + 64 * ITEM);"
        f"{b_type} b = *(GLOBAL {b_type}*)(bs + 64 * ITEM);"
        f"__auto_type c = cs[ITEM]; u64 x = s[ITEM], y = s[32 + ITEM];"
        f"d[ITEM] = __builtin_amdgcn_wmma_{call};",
        *(fragments(a, of_a), fragments(b, of_b), accumulators(c).astype(TYPES[of_c]), d),
        np.zeros(64, np.uint64) if scales is None else scales,
    )
    assert (d == accumulators((a * factors[0]) @ (b * factors[1]).T + c)).all()


SIGNED, PLAIN = "(0, a, 0, b, 0, c, 0, 0)", "(a, b, 0, c, 0, 0)"
DENSE = [
    (f"f32_16x16x4_f32{SIGNED}", "f32", "f32", 4),
    *((f"f32_16x16x32_{t}{SIGNED}", t, t, 32) for t in ("f16", "bf16")),
    *((f"{t}_16x16x32_{t}{SIGNED}", t, t, 32, t) for t in ("f16", "bf16")),
    (f"bf16f32_16x16x32_bf16{SIGNED}", "bf16", "bf16", 32, "f32", "bf16"),
    *(
        (f"{t}_16x16x{depth}_{a}_{b}{PLAIN}", a, b, depth, t)
        for t in ("f32", "f16")
        for depth in (64, 128)
        for a in ("fp8", "bf8")
        for b in ("fp8", "bf8")
    ),
    ("i32_16x16x64_iu8(1, a, 1, b, c, 0, 0)", "i8", "i8", 64, "i32"),
    *(
        (f"f32_16x16x128_f8f6f4({x}, a, {(x + 2) % 5}, b, 0, c)", a, FORMATS[(x + 2) % 5], 128)
        for x, a in enumerate(FORMATS)
    ),
    ("f32_32x16x128_f4(a, b, 0, c)", "fp4", "fp4", 128, "f32", "f32", 32),
]


@slow
@pytest.mark.parametrize("case", DENSE, ids=lambda case: case[0])
def test_dense_wmma(case):
    multiply(*case)


# The codes of some scales in E8M0, E5M3 and E4M3, as the instruction numbers those formats.
SCALE_CODES = [{0.5: 126, 1: 127, 2: 128}, {0.5: 112, 1: 120, 1.5: 124}, {0.5: 48, 1: 56, 1.5: 60}]


@pytest.mark.parametrize(
    ("of_a", "of_b", "rows", "block", "formats", "halves"),
    [
        ("fp4", "fp4", 32, 16, (2, 2), (0, 1)),
        pytest.param("fp4", "fp4", 32, 32, (0, 0), (0, 0), marks=slow),
        pytest.param("fp4", "fp4", 16, 16, (1, 1), (1, 0), marks=slow),
        pytest.param("fp8", "fp4", 16, 32, (0, 1), (0, 1), marks=slow),
        pytest.param("fp6", "bf8", 16, 16, (0, 0), (1, 1), marks=slow),
        pytest.param("fp4", "bf6", 16, 32, (2, 0), (0, 0), marks=slow),
    ],
)
def test_scaled_wmma(of_a, of_b, rows, block, formats, halves):
    random, scales, factors = np.random.default_rng(1), np.zeros((2, 32, 8), np.uint8), []
    for side, (count, half) in enumerate(zip((rows, 16), halves, strict=True)):
        codes = SCALE_CODES[formats[side]]
        values = random.choice(list(codes), (count, 128 // block))
        scales[side, 16 * half :][:count, : 128 // block] = np.vectorize(codes.get)(values)
        factors.append(values.repeat(block, 1))
    product = "32x16x128_f4(a, b"
    if rows == 16:
        product = f"16x16x128_f8f6f4({FORMATS.index(of_a)}, a, {FORMATS.index(of_b)}, b"
    call = f"scale{'16' * (block == 16)}_f32_{product}, 0, c, {halves[0]}, {formats[0]}, x, "
    call += f"{halves[1]}, {formats[1]}, y, 0, 0)"
    multiply(call, of_a, of_b, 128, rows=rows, factors=factors, scales=scales)


@slow
@pytest.mark.parametrize(
    ("wide", "narrow"),
    [("f32", "fp8"), ("f16", "bf8"), ("bf16", "fp4"), ("f32", "fp6"), ("bf16", "bf6")],
)
def test_scaled_conversions_there_and_back(wide, narrow):
    count = 16 if "6" in narrow else 8
    x = np.random.default_rng(0).uniform(-20, 20, (32, count)).astype(TYPES[wide])
    y, exponents = np.zeros_like(x), 120 + np.arange(32, dtype=np.uint32) % 16
    run(
        f"GLOBAL V({wide}, {count})* x, GLOBAL V({wide}, {count})* y, GLOBAL u32* scales",
        f"y[ITEM] = __builtin_amdgcn_cvt_scale_pk{count}_{wide}_{narrow}("
        f"__builtin_amdgcn_cvt_scalef32_pk{count}_{narrow}_{wide}(x[ITEM], 4), scales[ITEM], 0);",
        *(x, y, exponents * 0x101),
    )
    rounded = (x.astype(np.float32) / 4).astype(TYPES[narrow]).astype(np.float32)
    assert (y == (rounded * np.exp2(exponents - 127.0)[:, None]).astype(y.dtype)).all()


@slow
def test_e5m3_and_arithmetic_in_bf16():
    x = np.exp2(np.linspace(-19, 16, 32)).astype(np.float32)
    y, pairs = np.zeros_like(x), np.arange(64).astype(TYPES["bf16"])
    run(
        "GLOBAL f32* x, GLOBAL f32* y, GLOBAL V(bf16, 2)* p",
        "i32 codes = __builtin_amdgcn_cvt_pk_fp8_f32_e5m3(0, x[ITEM], 0, 0);"
        "y[ITEM] = __builtin_amdgcn_cvt_f32_fp8_e5m3(codes, 1);"
        "p[ITEM] = __builtin_elementwise_fma(p[ITEM], p[ITEM], p[ITEM]);",
        *(x, y, pairs),
    )
    step = np.exp2(np.maximum(np.floor(np.log2(x)), -14) - 3)
    assert (y == np.rint(x / step) * step).all()
    assert (pairs == (np.arange(64) * np.arange(1, 65)).astype(pairs.dtype)).all()


@slow
@pytest.mark.parametrize(("bits", "element"), [(8, "char"), (32, "i32"), (128, "V(i32, 4)")])
def test_async_copies_reverse_an_array(bits, element):
    x = np.random.default_rng(0).integers(0, 256, (64, bits // 8), np.uint8)
    y = np.zeros_like(x)
    run(
        f"GLOBAL {element}* x, GLOBAL {element}* y",
        f"SHARED {element} tile[64];"
        f"__builtin_amdgcn_global_load_async_to_lds_b{bits}(x + ITEM, tile + ITEM, 0, 0);"
        "__builtin_amdgcn_s_wait_asynccnt(0); BARRIER();"
        f"__builtin_amdgcn_global_store_async_from_lds_b{bits}(y + ITEM, tile + 63 - ITEM, 0, 0);",
        *(x, y),
        block=64,
    )
    assert (y == x[::-1]).all()


def test_a_tensor_load_fills_with_zeros_and_pads_and_a_store_does_neither():
    """A 2 x 3 x 8 tile of a 2 x 2 x 6 tensor, with one dword of padding after each row."""
    x, lds = np.arange(1, 29, dtype=np.int32).reshape(2, 2, 7), np.zeros(64, np.int32)
    y = np.full_like(x, -1)
    run(
        "GLOBAL i32* x, GLOBAL i32* y, GLOBAL i32* lds",
        """SHARED volatile i32 tile[64];
        tile[ITEM] = tile[32 + ITEM] = 99;
        V(i32, 4) from = {1, (i32)tile, (u64)x, (u64)x >> 32 | 2u << 30}, depth = {2}, none = {0};
        V(i32, 8) shape = {2 << 16 | 1 << 20 | 2 << 22, 6 << 16, 2 << 16, 8 << 16, 3 | 2 << 16,
                           7, 14 << 16, 0};
        __asm volatile("s_wait_dscnt 0" ::: "memory");
        __builtin_amdgcn_tensor_load_to_lds(from, shape, depth, none, 0);
        __builtin_amdgcn_s_wait_tensorcnt(0);
        lds[ITEM] = tile[ITEM], lds[32 + ITEM] = tile[32 + ITEM];
        V(i32, 4) to = {1, (i32)tile, (u64)y, (u64)y >> 32 | 2u << 30};
        __builtin_amdgcn_tensor_store_from_lds(to, shape, depth, none, 0);""",
        *(x, y, lds),
    )
    tile = np.pad(
        np.pad(x[..., :6], ((0, 0), (0, 1), (0, 2))), ((0, 0), (0, 0), (0, 1)), constant_values=99
    )
    assert (lds[:54] == tile.ravel()).all()
    assert (y[..., :6] == lds[:48].reshape(2, 3, 8)[:, :2, :6]).all()
    assert (y[..., 6] == -1).all()


@slow
@pytest.mark.parametrize("cluster", [None, (2, 3, 1), (4, 1, 2)])
def test_workgroups_know_their_place_in_any_cluster(cluster):
    seen = np.zeros((2, 3, 4), np.int32)
    run(
        "GLOBAL i32* seen",
        "if (!ITEM) seen[GROUP + 4 * __builtin_amdgcn_workgroup_id_y()"
        " + 12 * __builtin_amdgcn_workgroup_id_z()]"
        " += 1 + __builtin_amdgcn_cluster_workgroup_id_x();",
        seen,
        grid=(4, 3, 2),
        cluster=cluster,
    )
    assert (seen == 1 + np.arange(4) % (cluster or [1])[0]).all()


HAND_OVER = """
    SHARED __amdgpu_named_workgroup_barrier_t full, empty;
    SHARED i32 cells[32];
    void *is_full = (void*)&full, *is_empty = (void*)&empty;
    u32 wave = __builtin_amdgcn_readfirstlane(ITEM / 32), lane = ITEM %% 32;
    if (wave == 0) __builtin_amdgcn_s_barrier_init(is_full, %d);
    if (wave == 0) __builtin_amdgcn_s_barrier_init(is_empty, 2);
    if (wave == 0) __builtin_amdgcn_s_barrier_join(is_empty);
    if (wave == 1) __builtin_amdgcn_s_barrier_join(is_full);
    BARRIER();
    for (i32 trip = 0; trip < 3 && wave < 2; ++trip) {
        if (wave == 0) cells[lane] = trip * lane;
        __asm volatile("%s" ::: "memory");
        __builtin_amdgcn_s_barrier_signal_var(is_full, 0);
        if (wave == 1) __builtin_amdgcn_s_barrier_wait(1);
        if (wave == 1) sums[32 * GROUP + lane] += cells[lane];
        __asm volatile("s_wait_dscnt 0" ::: "memory");
        __builtin_amdgcn_s_barrier_signal_var(is_empty, 0);
        if (wave == 0) __builtin_amdgcn_s_barrier_wait(1);
    }
"""


@slow
def test_two_of_three_waves_hand_over_at_named_barriers():
    def hand_over(members, wait):
        body, sums = HAND_OVER % (members, wait), np.zeros((2, 32), np.int32)
        run("GLOBAL i32* sums", body, sums, block=96, grid=2)
        return sums

    wait = "s_wait_dscnt 0"
    assert (hand_over(2, wait) == 3 * np.arange(32)).all()
    with pytest.raises(AssertionError, match="lds-race"):
        hand_over(2, "")
    with pytest.raises(Error, match="deadlock"):
        hand_over(3, wait)
