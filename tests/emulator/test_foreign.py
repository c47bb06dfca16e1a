"""Binaries that we did not write: clang's, Triton's and AITER's."""

import itertools

import numpy as np
import pytest
from support import foreign_aiter, foreign_triton
from support.foreign_clang import FAMILIES, compile_c
from support.triton_versions import need_triton_for

from rocroller import emulator

C_KERNELS = """
KERNEL collatz(GLOBAL u32* steps) {
    u32 i = GROUP * 96 + ITEM, count = 0;
    for (u64 n = i + 1; n != 1; ++count) {
        if (n & 1) n = 3 * n + 1; else n /= 2;
        if (count == 60) break;
    }
    steps[i] = count;
}

KERNEL sum(const GLOBAL i32* in, GLOBAL i32* parts, GLOBAL u32* arrived,
           GLOBAL i32* total, u32 groups) {
    SHARED i32 cells[128];
    cells[ITEM] = in[GROUP * 128 + ITEM];
    for (u32 half = 64; half; half /= 2) {
        BARRIER();
        if (ITEM < half) cells[ITEM] += cells[ITEM + half];
    }
    if (ITEM == 0) {
        parts[GROUP] = cells[0];
        u32 turn = __scoped_atomic_fetch_add(arrived, 1, __ATOMIC_ACQ_REL, __MEMORY_SCOPE_DEVICE);
        if (turn == groups - 1) {
            for (u32 i = 0; i < groups; ++i) *total += parts[i];
            *arrived = 0;
        }
    }
}

typedef u32 u32x16 __attribute__((ext_vector_type(16)));
KERNEL pick(GLOBAL u32x16* rows, const GLOBAL u32* which) {
    u32x16 row = rows[ITEM];
    row[which[ITEM]] = row[which[0]] + 100;
    rows[ITEM] = row;
}

static const u16 primes[8] = {2, 3, 5, 7, 11, 13, 17, 19};
static __attribute__((noinline)) void count(u32* cell) {
    __atomic_fetch_add(cell, 1, __ATOMIC_RELAXED);
}

KERNEL histogram(const GLOBAL u8* in, GLOBAL u32* out) {
    volatile u32 own[40];
    for (u32 i = 0; i < 40; ++i) own[i] = primes[(i + ITEM) % 8];
    count((u32*)out + own[in[GROUP * 64 + ITEM] % 40]);
}
"""


@pytest.mark.parametrize(
    "arch",
    [*FAMILIES, *(pytest.param(arch, marks=pytest.mark.slow) for arch in ("gfx1151", "gfx1250"))],
)
def test_clang_kernels(arch):
    def run(kernel, grid, block, *args):
        report = emulator.run(compile_c(C_KERNELS, arch), grid, block, args, kernel=kernel)
        assert not report.findings, report.findings[0]

    def collatz(n, count=0):
        return (
            count if n == 1 or count == 60 else collatz(3 * n + 1 if n % 2 else n // 2, count + 1)
        )

    steps = np.zeros(192, np.uint32)
    run("collatz", 2, 96, steps)
    assert steps.tolist() == [collatz(n) for n in range(1, 193)]

    random = np.random.default_rng(0)
    values, (arrived, total) = random.integers(-99, 99, 640, np.int32), np.zeros((2, 1), np.int32)
    run("sum", 5, 128, values, np.zeros(5, np.int32), arrived, total, 5)
    assert (total[0], arrived[0]) == (values.sum(), 0)

    rows, which = random.integers(0, 99, (64, 16), np.uint32), random.integers(0, 16, 64, np.uint32)
    expected = rows.copy()
    expected[np.arange(64), which] = rows[:, which[0]] + 100
    run("pick", 1, 64, rows, which)
    assert (rows == expected).all()

    codes, counts = random.integers(0, 256, 192, np.uint8), np.zeros(20, np.uint32)
    run("histogram", 3, 64, codes, counts)
    primes = np.array([2, 3, 5, 7, 11, 13, 17, 19])
    assert (counts == np.bincount(primes[(codes % 40 + np.arange(192)) % 8], minlength=20)).all()


TRITON_TYPES = {
    "gfx90a": ("f16", "bf16"),
    "gfx942": ("f16", "bf16", "fp8"),
    "gfx950": ("f16", "bf16", "fp8", "mxfp4"),
    "gfx1100": ("f16", "bf16"),
    "gfx1201": ("f16", "bf16", "fp8"),
    "gfx1250": ("f16", "bf16", "fp8", "mxfp4"),
}
TRITON = [
    (arch, dtype, trans, edge)
    for arch, dtypes in TRITON_TYPES.items()
    for dtype, trans, edge in itertools.product(dtypes, ("TN", "NT"), (16, 32))
    if edge == 16 or arch.startswith("gfx9")
]


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "dtype", "trans", "edge"), TRITON)
def test_triton_gemm(arch, dtype, trans, edge):
    need_triton_for(arch)
    tile = {"mxfp4": "64x64x256", "fp8": "64x128x128"}.get(dtype, "128x64x64")
    compiled = foreign_triton.compile_gemm(arch, dtype, tile, trans, edge)
    report, got, expected = foreign_triton.run_gemm(
        *compiled, arch, dtype, tile, trans, (256, 256, 1024)
    )
    assert not report.findings, report.findings[0]
    assert (got == expected).all()


# docs/emulator.md explains the findings on these, and on the block-scaled FP8 kernels.
AITER_RACES = ("I8_BpreShuffle_112x256", *(f"Fp4_BpreShuffle_{m}x256" for m in (160, 192, 224)))
AITER = foreign_aiter.code_objects() or [
    pytest.param(None, marks=pytest.mark.skip(reason="set ROCROLLER_AITER_DIR to AITER's hsa/"))
]


@pytest.mark.slow
@pytest.mark.parametrize("path", AITER, ids=lambda path: path and f"{path.parts[-3]}-{path.stem}")
def test_aiter_gemm(path):
    report, got, expected = foreign_aiter.run_gemm(path)
    np.testing.assert_allclose(got.astype(float), expected, rtol=2**-7)  # some truncate to bf16
    kinds = {finding.kind for finding in report.findings}
    if "blockscale" in path.stem:
        assert {finding.instruction.text.split()[0] for finding in report.findings} == {
            "v_pk_fma_f32"
        }
        assert kinds == {"hazard"}
    else:
        assert kinds == ({"lds-race"} if path.stem.endswith(AITER_RACES) else set())
