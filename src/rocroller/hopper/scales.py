"""Scales and zero points: how they lie beside a stage, and what they are as numbers."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from rocroller.command.codes import f32_bits
from rocroller.compute import minifloats
from rocroller.compute.machine import Element
from rocroller.dtypes import DType, e8m0, f32, i32, u8
from rocroller.expr import Int
from rocroller.hopper.arithmetic import Packed, PtxAlu, in_register
from rocroller.hopper.ptx import Ptx
from rocroller.hopper.staging import PIECE
from rocroller.program.dots import Factor
from rocroller.program.values import Place, Window


class ScaleTable(NamedTuple):
    """One tensor's elements for a K step of a tile. Threads copy them, so any strides will do.

    Each entry stands for `granules` positions along each axis, which lie inside one block.
    Entries are adjacent along the `inner` axis, and one copy moves a `piece` of them.
    """

    window: Window
    granules: dict[str, int]
    counts: dict[str, int]
    inner: str
    outer: str
    piece: int
    start: int

    @staticmethod
    def of(
        window: Window, tile: dict[str, int], granules: dict[str, int], start: int
    ) -> ScaleTable:
        counts = {axis: tile[axis] // granule for axis, granule in granules.items()}
        (rows, k), along, piece = granules, window.contiguous, 1
        if (
            along
            and along != window.ragged
            and granules[along] == window.block(window.dimension(along))
        ):
            piece = math.gcd(counts[along], window.tensor.align * 8 // window.tensor.dtype.bits)
        inner, outer = (k, rows) if along == k and piece > 1 else (rows, k)
        return ScaleTable(window, granules, counts, inner, outer, piece, start)

    @property
    def size(self) -> int:
        size = math.prod(self.counts.values()) * self._entry_bytes
        return size + -size % PIECE

    @property
    def widest_read(self) -> int:
        """In entries."""
        return math.gcd(self.counts[self.inner], PIECE // self._entry_bytes)

    def offset(self, place: Place) -> Int:
        """The byte, from the table's start, of the entry for a place in the tile."""
        inner, outer = (place[axis] // self.granules[axis] for axis in (self.inner, self.outer))
        return (outer * self.counts[self.inner] + inner) * self._entry_bytes

    @property
    def _entry_bytes(self) -> int:
        return self.window.tensor.dtype.bits // 8


class Loaded(NamedTuple):
    """A scale or a zero point as memory has it."""

    dtype: DType
    element: Element


def whole_scale(ptx: Ptx, factor: Factor) -> Loaded | None:
    """The one scale of a factor that has a scalar for all its elements."""
    if factor.scale is None or isinstance(factor.scale, Window):
        return None
    scalar = factor.scale.source
    return Loaded(e8m0, Packed(ptx.argument(scalar.bits, "u32", scalar.name), 0))


def as_f32(ptx: Ptx, loaded: Loaded) -> Element:
    alu, (dtype, element) = PtxAlu(ptx), loaded

    def converted() -> Element:
        if dtype is e8m0:
            return minifloats.powers_of_two(alu, alu.widen(u8, [element]))[0]
        wide = alu.widen(dtype, [element])
        return wide[0] if dtype.kind == "float" else alu.convert(i32, f32, wide)[0]

    return element if dtype is f32 else ptx.once(loaded, converted)


def product(ptx: Ptx, scales: Iterable[Loaded | None]) -> str:
    """Of up to two, as an f32."""
    values = [as_f32(ptx, scale) for scale in scales if scale]
    if len(values) < 2:
        return in_register(ptx, values[0] if values else f32_bits(1), f32)
    return ptx.once(("product", *values), lambda: ptx.op("mul.rn.f32", *values))
