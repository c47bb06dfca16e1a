"""The arguments of a Command: tensors and scalars.

A Command works on the axes b (batch), m, n and k. A tensor has some of them, and is broadcast
along the rest. A table has t too, along which it is gathered or scattered. Sizes, strides and
addresses are known only at launch, as the symbols made here.
"""

from __future__ import annotations

import itertools
import re
from dataclasses import dataclass
from functools import cached_property
from operator import mul
from typing import Any

from rocroller import expr
from rocroller.dtypes import DType
from rocroller.errors import Error
from rocroller.layout import Digit, Layout

TABLE = "t"
AXES = ("b", "m", "n", "k", TABLE)
ALIGNMENTS = (16, 8, 4, 2, 1)
USUAL_SIZE = 4096
GATHERED_ROWS = "m0"  # the size along m of an operand whose rows are gathered
SCALE_BLOCK = 32  # elements along k that share one scale


def size(name: str) -> expr.Int:
    """The launch's extent along an axis, such as "n", or a further size on that axis: "n2"."""
    return expr.symbol(name)


def axis_of(size_name: str) -> str:
    return size_name.rstrip("0123456789")


def check_name(name: str, what: str) -> None:
    """Names become symbols in assembly and C, so they are held to what both allow."""
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,399}", name):
        raise Error(f"{what} cannot be named {name!r}; use ASCII letters, digits and underscores")


@dataclass(frozen=True)
class Blocking:
    """A pre-shuffled operand or scale: blocks of rows × k elements, each stored in one piece.

    Blocks follow each other along k. A row of blocks starts `rows` times the tensor's stride after
    the last one. The array is padded to whole blocks, with anything.

    `digits` orders a block's elements, fastest first. Each is (axis, weight, radix), and stands for
    `index // weight % radix` on the axis "row" or "k".
    """

    rows: int
    k: int
    digits: tuple[tuple[str, int, int], ...]

    @staticmethod
    def tiles(rows: int, k: int) -> Blocking:
        """Plain blocks, k fastest. With 16 rows of 16 bytes it is AITER's weight shuffle."""
        return Blocking(rows, k, (("k", 1, k), ("row", 1, rows)))

    def offset(self, row: Any, k: Any) -> Any:
        """Where an element lies in its row of blocks. Takes ints, arrays or expressions."""
        return k // self.k * (self.rows * self.k) + self._layout.number("offset", row=row, k=k)

    def k_at(self, offset: Any) -> Any:
        """The k of the element at an offset in a row of blocks."""
        return offset // (self.rows * self.k) * self.k + self._layout.position("k", offset=offset)

    @cached_property
    def _layout(self) -> Layout:
        """Of one block, whose elements are owned by their offsets."""
        digits: dict[str, tuple[Digit, ...]] = {"row": (), "k": ()}
        strides = itertools.accumulate((radix for _, _, radix in self.digits), mul, initial=1)
        for (axis, _, radix), stride in sorted(zip(self.digits, strides, strict=False)):
            digits[axis] += (Digit("offset", radix, stride),)
        return Layout(digits)


# AITER's `e8m0_shuffle`: one dword holds a lane's scales for two row tiles and two k steps.
SHUFFLED_SCALES = Blocking(32, 8, (("row", 16, 2), ("k", 4, 2), ("row", 1, 16), ("k", 1, 4)))


@dataclass(frozen=True)
class Tensor:
    """An array in device memory.

    `unit` is the axis whose stride is 1, if any. `align` promises that the address, the other
    strides and the extent along `unit` are all multiples of that many bytes, which allows wide
    accesses. A tensor without axes is a scalar in device memory.

    `sizes` names its extent along each axis, by default the axis's own. One with "n2" in place of
    "n" may end before the others do. Past its end it reads 0, and is not written.

    An output with a `block` has one element for so many positions along n.
    """

    name: str
    dtype: DType
    axes: tuple[str, ...]
    unit: str | None = None
    align: int = 16
    blocking: Blocking | None = None
    sizes: tuple[str, ...] = ()
    block: int = 1

    def __post_init__(self) -> None:
        check_name(self.name, "a tensor")
        own = {axis_of(name): name for name in self.sizes}
        object.__setattr__(self, "sizes", tuple(own.get(axis, axis) for axis in self.axes))
        if self.unit not in (*self.axes, None) or self.unit == "b":
            raise Error(f"the contiguous axis of {self.name} must be its m, n or k, or None")
        least = max(self.dtype.bits // 8, 1)
        if self.align not in ALIGNMENTS or self.align < least:
            raise Error(f"{self.name} cannot have alignment {self.align}; use {least} to 16 bytes")
        if self.blocking and self.unit != "k":
            raise Error(f"{self.name} can be pre-shuffled only with k as its contiguous axis")

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle of release 1 lacks `sizes`, which must then follow from the axes."""
        self.__dict__.update(state)
        self.__post_init__()

    @property
    def address(self) -> expr.Int:
        return expr.symbol(f"{self.name}.address")

    def size(self, axis: str) -> expr.Int:
        return size(self.sizes[self.axes.index(axis)])

    def stride(self, axis: str) -> expr.Int:
        """Elements between neighbours along `axis`."""
        if axis not in self.axes:
            return 0
        return 1 if axis == self.unit else expr.symbol(f"{self.name}.stride_{axis}")


@dataclass(frozen=True)
class Scalar:
    """A number passed by value: f32, f64, i32 or u32, or e8m0 as the scale of a whole operand."""

    name: str
    dtype: DType

    def __post_init__(self) -> None:
        check_name(self.name, "a scalar")

    @property
    def bits(self) -> expr.Int:
        """Its bit pattern at launch, as an unsigned number."""
        return expr.symbol(f"{self.name}.bits", 2**64 - 1)
