"""The matrix instructions of each chip family."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from rocroller import dtypes
from rocroller.dtypes import DType, bf8, bf8_fnuz, bf16, f16, f32, f64, fp8, fp8_fnuz, i8, i32, xf32
from rocroller.layout import LANE, REGISTER, Digit, Layout

SCALE_FORMATS = {fp8: "E4M3", dtypes.e5m3: "E5M3"}  # beside E8M0, which goes without saying


@dataclass(frozen=True)
class MatrixInstruction:
    """D[m, n] += A[m, k] * B[n, k] on one wave, for a square tile of `size` rows.

    Lane `l` holds row `l % size` of A and of B, and column `l % size` of D. Lanes with the same
    `l // size` are a group. The groups take turns along k, and along the rows of D.

    One that `is_vector` stands for a vector instruction for each of a lane's rows of D. A group's
    first lanes hold those rows of A, and the r-th instruction takes A from its r-th lane.
    """

    mnemonic: str
    size: int
    k: int
    a: DType
    b: DType
    accumulator: DType
    cycles: int
    row_run: int = 4  # adjacent rows of D in one lane
    k_groups: int = 0  # groups with different k; 0 for all, 1 where all hold the same
    modifiers: str = ""
    scaled: str = ""  # the mnemonic of the form that takes block scales

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.size, self.size, self.k

    @property
    def is_vector(self) -> bool:
        return self.mnemonic.startswith(("v_fma", "v_dot"))

    @property
    def takes_whole_scales(self) -> bool:
        """Whether a lane gives all its row's scales along k, rather than its own elements' one."""
        return self.scaled.startswith("v_wmma")

    @property
    def widens(self) -> bool:
        """Whether its operands are first made f32, since no vector instruction takes them."""
        return self.is_vector and self.a is bf16

    def with_scales(self, depth: int, a: DType, b: DType) -> MatrixInstruction:
        """The form of one that `takes_whole_scales` for these, each for `depth` elements."""
        scaled = self.scaled.replace("_scale_", "_scale16_") if depth == 16 else self.scaled
        formats = (
            f"matrix_{side}_scale_fmt:MATRIX_SCALE_FMT_{SCALE_FORMATS[dtype]}"
            for side, dtype in zip("ab", (a, b), strict=True)
            if dtype in SCALE_FORMATS
        )
        return replace(self, scaled=scaled, modifiers=" ".join((self.modifiers, *formats)))

    def lane_results(self, wave_size: int) -> int:
        """The elements of D that each lane holds."""
        return self.size**2 // wave_size

    def row_of_a(self, lane: Any) -> Any:
        """The one that a lane holds."""
        if self.is_vector:
            return lane // self.size * self.row_run + lane % self.row_run
        return lane % self.size

    def result_layout(self, wave_size: int) -> Layout:
        """Which register of which lane holds each "row" and "column" of D."""
        groups, run = wave_size // self.size, self.row_run
        runs = self.size // (groups * run)
        rows = (Digit(REGISTER, run), Digit(LANE, groups, self.size), Digit(REGISTER, runs, run))
        return Layout({"row": rows, "column": (Digit(LANE, self.size),)})


def _rows(
    mnemonic: str,
    a: DType,
    b: DType,
    accumulator: DType,
    *shapes: tuple[int, int, int],
    **more: Any,
) -> tuple[MatrixInstruction, ...]:
    """One instruction for each (size, k, cycles). `{}` in the mnemonic stands for the shape."""
    return tuple(
        MatrixInstruction(mnemonic.format(f"{e}x{e}x{k}"), e, k, a, b, accumulator, cycles, **more)
        for e, k, cycles in shapes
    )


def _fp8_pairs(
    mnemonic: str, e4m3: DType, e5m2: DType, *shapes: tuple[int, int, int], **more: Any
) -> tuple[MatrixInstruction, ...]:
    names = {e4m3: "fp8", e5m2: "bf8"}
    return tuple(
        row
        for a in names
        for b in names
        for row in _rows(f"{mnemonic}_{names[a]}_{names[b]}", a, b, f32, *shapes, **more)
    )


FORMAT_CODES = {fp8: 0, bf8: 1, dtypes.fp6: 2, dtypes.bf6: 3, dtypes.fp4: 4}
_F8F6F4 = tuple(
    MatrixInstruction(
        f"v_mfma_f32_{size}x{size}x{k}_f8f6f4",
        size,
        k,
        a,
        b,
        f32,
        cycles=size * (2 if 8 in (a.bits, b.bits) else 1),
        modifiers=f"cbsz:{FORMAT_CODES[a]} blgp:{FORMAT_CODES[b]}",
        scaled=f"v_mfma_scale_f32_{size}x{size}x{k}_f8f6f4",
    )
    for size, k in ((16, 128), (32, 64))
    for a in FORMAT_CODES
    for b in FORMAT_CODES
)

CDNA1 = (
    *_rows("v_mfma_f32_{}f32", f32, f32, f32, (16, 4, 32), (32, 2, 64)),
    *_rows("v_mfma_f32_{}f16", f16, f16, f32, (16, 16, 32), (32, 8, 64)),
    *_rows("v_mfma_f32_{}bf16", bf16, bf16, f32, (16, 8, 32), (32, 4, 64)),
    *_rows("v_mfma_i32_{}i8", i8, i8, i32, (16, 16, 32), (32, 8, 64)),
)
CDNA2 = (
    *CDNA1,
    *_rows("v_mfma_f32_{}bf16_1k", bf16, bf16, f32, (16, 16, 32), (32, 8, 64)),
    *_rows("v_mfma_f64_{}f64", f64, f64, f64, (16, 4, 32), row_run=1),
)
_CDNA3_AND_4 = (
    *_rows("v_mfma_f32_{}_f32", f32, f32, f32, (16, 4, 32), (32, 2, 64)),
    *_rows("v_mfma_f32_{}_f16", f16, f16, f32, (16, 16, 16), (32, 8, 32)),
    *_rows("v_mfma_f32_{}_bf16", bf16, bf16, f32, (16, 16, 16), (32, 8, 32)),
    *_rows("v_mfma_i32_{}_i8", i8, i8, i32, (16, 32, 16), (32, 16, 32)),
)
CDNA3 = (
    *_CDNA3_AND_4,
    *_fp8_pairs("v_mfma_f32_{}", fp8_fnuz, bf8_fnuz, (16, 32, 16), (32, 16, 32)),
    *_rows("v_mfma_f64_{}_f64", f64, f64, f64, (16, 4, 32), row_run=1),
    *_rows("v_mfma_f32_{}_xf32", xf32, xf32, f32, (16, 8, 16), (32, 4, 32)),
)
CDNA4 = (
    *_CDNA3_AND_4,
    *_fp8_pairs("v_mfma_f32_{}", fp8, bf8, (16, 32, 16), (32, 16, 32)),
    *_rows("v_mfma_f64_{}_f64", f64, f64, f64, (16, 4, 64), row_run=1),
    *_rows("v_mfma_f32_{}_f16", f16, f16, f32, (16, 32, 16), (32, 16, 32)),
    *_rows("v_mfma_f32_{}_bf16", bf16, bf16, f32, (16, 32, 16), (32, 16, 32)),
    *_rows("v_mfma_i32_{}_i8", i8, i8, i32, (16, 64, 16), (32, 32, 32)),
    *_F8F6F4,
)

# gfx1012 and gfx1030 have no matrix unit, but have LLVM's dot5-insts and dot6-insts.
_ON_VECTOR_UNITS: dict[str, Any] = {"row_run": 8, "k_groups": 1}
VECTOR = (
    *_rows("v_fmac_f32", f32, f32, f32, (16, 1, 8), **_ON_VECTOR_UNITS),
    *_rows("v_fmac_f32", bf16, bf16, f32, (16, 1, 8), **_ON_VECTOR_UNITS),
    *_rows("v_dot2c_f32_f16", f16, f16, f32, (16, 2, 8), **_ON_VECTOR_UNITS),
    *_rows("v_dot4c_i32_i8", i8, i8, i32, (16, 4, 8), **_ON_VECTOR_UNITS),
    *_rows("v_fma_f64", f64, f64, f64, (16, 1, 128), **_ON_VECTOR_UNITS),
)

_SIGNED = "neg_lo:[1,1,0]"
RDNA3 = (
    *_rows("v_wmma_f32_{}_f16", f16, f16, f32, (16, 16, 32), row_run=1, k_groups=1),
    *_rows("v_wmma_f32_{}_bf16", bf16, bf16, f32, (16, 16, 32), row_run=1, k_groups=1),
    *_rows(
        "v_wmma_i32_{}_iu8", i8, i8, i32, (16, 16, 32), row_run=1, k_groups=1, modifiers=_SIGNED
    ),
)
RDNA4 = (
    *_rows("v_wmma_f32_{}_f16", f16, f16, f32, (16, 16, 16), row_run=8),
    *_rows("v_wmma_f32_{}_bf16", bf16, bf16, f32, (16, 16, 16), row_run=8),
    *_rows("v_wmma_f16_{}_f16", f16, f16, f16, (16, 16, 16), row_run=8),
    *_rows("v_wmma_bf16_{}_bf16", bf16, bf16, bf16, (16, 16, 16), row_run=8),
    *_rows("v_wmma_i32_{}_iu8", i8, i8, i32, (16, 16, 8), row_run=8, modifiers=_SIGNED),
    *_fp8_pairs("v_wmma_f32_{}", fp8, bf8, (16, 16, 8), row_run=8),
)

_FORMAT_NAMES = {dtype: f"MATRIX_FMT_{dtype.name.upper()}" for dtype in FORMAT_CODES}
GFX125X = (
    *_rows("v_wmma_f32_{}_f32", f32, f32, f32, (16, 4, 16), row_run=8),
    *_rows("v_wmma_f32_{}_f16", f16, f16, f32, (16, 32, 8), row_run=8),
    *_rows("v_wmma_f32_{}_bf16", bf16, bf16, f32, (16, 32, 8), row_run=8),
    *_rows("v_wmma_f16_{}_f16", f16, f16, f16, (16, 32, 8), row_run=8),
    *_rows("v_wmma_bf16_{}_bf16", bf16, bf16, bf16, (16, 32, 8), row_run=8),
    *_rows("v_wmma_i32_{}_iu8", i8, i8, i32, (16, 64, 16), row_run=8, modifiers=_SIGNED),
    *_fp8_pairs("v_wmma_f32_{}", fp8, bf8, (16, 64, 4), row_run=8),
    *(
        MatrixInstruction(
            "v_wmma_f32_16x16x128_f8f6f4",
            16,
            128,
            a,
            b,
            f32,
            cycles=4 if a.bits == b.bits == 4 else 8,
            row_run=8,
            modifiers=f"matrix_a_fmt:{_FORMAT_NAMES[a]} matrix_b_fmt:{_FORMAT_NAMES[b]}",
            scaled="v_wmma_scale_f32_16x16x128_f8f6f4",
        )
        for a in FORMAT_CODES
        for b in FORMAT_CODES
    ),
)
