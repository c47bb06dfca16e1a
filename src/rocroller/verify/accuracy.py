"""How far an element of D = alpha·A·B + beta·C may lie from the exact value.

Let P be the exact sum and R the root of the sum of its squared terms. The partial sums of random
terms stay within about |P| + R, and each addition is off by at most one unit in their last place
(matrix units may truncate). So a wide accumulator is good to 2·K·u·(|P| + R), where u is half an
ulp at 1. A 16-bit one rounds to nearest once per instruction, and those errors partly cancel. The
stored element must be what some value within the bound rounds to.

Weights are rounded before the sum, by the reference as by the kernel, so they add no error. A block
scale adds two roundings for 32 terms or more, which that bound has room for.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from rocroller.command.product import ProductTypes
from rocroller.command.reference import cast
from rocroller.dtypes import DType, f32, f64

NARROW_INSTRUCTION_K = 16  # of the instructions that have 16-bit accumulators
FP8_ALIGNMENT = 2.0**-11  # FP8 units align products to the largest one, and drop low bits


@dataclass(frozen=True)
class Verdict:
    """The comparison of some elements. Verdicts of different elements add."""

    elements: int = 0
    wrong: int = 0
    error_squares: float = 0
    reference_squares: float = 0
    example: str = ""

    def __add__(self, other: Verdict) -> Verdict:
        return Verdict(
            self.elements + other.elements,
            self.wrong + other.wrong,
            self.error_squares + other.error_squares,
            self.reference_squares + other.reference_squares,
            self.example or other.example,
        )

    @property
    def correct(self) -> bool:
        return self.wrong == 0

    @property
    def rnorm(self) -> float:
        """The error's norm over the reference's; 0 for an exact result, even one of zeros."""
        if self.error_squares == 0:
            return 0.0
        return (
            math.sqrt(self.error_squares / self.reference_squares)
            if self.reference_squares
            else math.inf
        )


def judge(
    types: ProductTypes,
    dtype: DType,
    a: np.ndarray,
    b: np.ndarray,
    alpha: float,
    addend: np.ndarray | float,
    result: np.ndarray,
    corner: tuple[int, int] = (0, 0),
) -> Verdict:
    """Compares a block of D with alpha·a·bᵀ + addend. `a` and `b` are as multiplied."""
    with np.errstate(all="ignore"):
        exact = a @ b.T
        slack = abs(alpha) * _sum_error(
            types, a.shape[1], np.abs(exact), np.sqrt((a * a) @ (b * b).T)
        )
        scaled = alpha * exact
        wide = f64 if types.accumulator is dtype is f64 else f32
        slack += 4 * _unit(wide) * (np.abs(scaled) + np.abs(addend)) + np.finfo(wide.numpy).tiny
        exact = scaled + addend
        slack[~np.isfinite(exact)] = 0
        low, expected, high = (
            cast(x, dtype).astype(float) for x in (exact - slack, exact, exact + slack)
        )
        found = result.astype(float)
        wrong = ~np.where(np.isnan(expected), np.isnan(found), (low <= found) & (found <= high))
        counted = np.isfinite(expected) | wrong
        squares = [float(np.square(x[counted]).sum()) for x in (found - expected, expected)]
    example = ""
    if wrong.any():
        m, n = np.argwhere(wrong)[0]
        example = (
            f"D[{corner[0] + m}, {corner[1] + n}] is {found[m, n]:.9g}, "
            f"and should be from {low[m, n]:.9g} to {high[m, n]:.9g}"
        )
    return Verdict(wrong.size, int(wrong.sum()), squares[0], squares[1], example)


def _unit(dtype: DType) -> float:
    return 2.0 ** -(dtype.mantissa + 1)


def _sum_error(types: ProductTypes, k: int, total: np.ndarray, spread: np.ndarray) -> np.ndarray:
    if types.accumulator.kind != "float":
        return np.zeros_like(total)
    unit = _unit(types.accumulator)
    if types.accumulator.bits == 16:
        roundings = k / NARROW_INSTRUCTION_K + 2
        return min(roundings, 3 * math.sqrt(roundings)) * unit * (total + 3 * spread)
    is_narrow = any(each.kind == "float" and each.bits <= 8 for each in (types.a, types.b))
    return (2 * k * unit + (FP8_ALIGNMENT if is_narrow else 0)) * (total + spread)
