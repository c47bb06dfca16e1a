"""Stores in which several positions share their bytes: a block's scale, or packed codes.

Each is a plain store to the same memory, seen as a tensor of whole elements under a coarser layout.
So no back end knows of either.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

from rocroller import expr
from rocroller.command import Tensor
from rocroller.compute.machine import Element, Elements, Machine, Writer, first_offset
from rocroller.dtypes import FP8_TYPES, DType, u8, u16, u32
from rocroller.errors import Error
from rocroller.expr import Int
from rocroller.layout import REGISTER, Digit, Layout
from rocroller.program.runs import Run
from rocroller.program.values import Span, Window

Access: TypeAlias = Callable[[Window, Layout, Int], Writer]  # for the threads where the Int holds
_WORDS = {1: u8, 2: u16, 4: u32}  # by their bytes


@dataclass(frozen=True)
class _Memory(Tensor):
    """Another tensor's memory, with these extents and strides."""

    extents: tuple[Int, ...] = ()
    strides: tuple[Int, ...] = ()

    def size(self, axis: str) -> Int:
        return self.extents[self.axes.index(axis)]

    def stride(self, axis: str) -> Int:
        return self.strides[self.axes.index(axis)]


def takes_codes(machine: Machine, dtype: DType) -> bool:
    """Whether the chip cannot round to this type, so that its bits are computed as a u32's."""
    return dtype.bits < 8 or (dtype in FP8_TYPES and dtype not in machine.fp8_types)


class BlockWriter:
    """Of the threads that share a block, the one with its first position stores its element."""

    def __init__(self, machine: Machine, window: Window, layout: Layout, access: Access) -> None:
        tensor = window.tensor
        self._axis, self._block = window.spans["n"].axis, tensor.block
        memory = _seen_as(tensor, tensor.dtype, "n", window.extent("n"), tensor.stride)
        inner, _ = layout.divided(self._axis, self._block)
        _, in_block = first_offset(machine, Layout({self._axis: inner}), self._axis)
        coarser = _coarser(window, layout, memory, "n", self._block, 1)
        self._plain = access(*coarser, expr.less(in_block, 1))

    def store(self, run: Run, elements: Elements) -> None:
        place = {**run.start, self._axis: run.start[self._axis] // self._block}
        self._plain.store(Run(place), elements)


class CodeWriter:
    """Packs each run's codes into the widest words that it fills, and that are aligned."""

    def __init__(
        self, machine: Machine, window: Window, layout: Layout, access: Access, run: Run
    ) -> None:
        tensor, dtype = window.tensor, window.tensor.dtype
        self._alu, self._bits = machine.alu, dtype.bits
        dimension = tensor.unit or tensor.axes[-1]
        self._axis = window.spans[dimension].axis
        self._length = run.length if run.axis == window.contiguous else 1
        if self._length % dtype.group:
            raise Error(
                f"a thread needs {dtype.group} neighbours along n to store {dtype}; make the tile "
                "wider, or with a product, set store_lds"
            )
        size = math.gcd(dtype.bytes_for(self._length), tensor.align, max(_WORDS))
        self._word, self._words = _WORDS[size], dtype.bytes_for(self._length) // size
        groups = expr.ceil_div(tensor.size(dimension), dtype.group)  # a line ends with a whole one

        def stride(axis: str) -> Int:
            return 1 if axis == tensor.unit else tensor.stride(axis) * dtype.bits // (8 * size)

        extent = groups * dtype.bytes_for(dtype.group) // size
        memory = _seen_as(tensor, self._word, dimension, extent, stride)
        coarser = _coarser(window, layout, memory, dimension, self._length, self._words)
        self._plain = access(*coarser, 1)

    def store(self, run: Run, elements: Elements) -> None:
        for i, part in enumerate(run.cut(self._length)):
            words = self._packed(elements[i * self._length : (i + 1) * self._length])
            first = part.start[self._axis] // self._length * self._words
            length = self._words & -self._words
            for at in range(0, self._words, length):
                place = {**part.start, self._axis: first + at}
                self._plain.store(Run(place, self._axis, length), words[at : at + length])

    def _packed(self, codes: Elements) -> list[Element]:
        compute, words = self._alu.compute, []
        for start in range(0, len(codes) * self._bits, self._word.bits):
            shifts = ((code, i * self._bits - start) for i, code in enumerate(codes))
            parts = [
                compute("shl" if by > 0 else "shr", u32, [code], [abs(by)]) if by else [code]
                for code, by in shifts
                if -self._bits < by < self._word.bits
            ]
            words += functools.reduce(functools.partial(compute, "or", u32), parts)
        return words if self._word is u32 else self._alu.narrow(self._word, words)


def _seen_as(
    tensor: Tensor, dtype: DType, dimension: str, extent: Int, stride: Callable[[str], Int]
) -> Tensor:
    extents = tuple(extent if axis == dimension else tensor.size(axis) for axis in tensor.axes)
    strides = tuple(map(stride, tensor.axes))
    fields = tensor.name, dtype, tensor.axes, tensor.unit, tensor.align
    return _Memory(*fields, extents=extents, strides=strides)


def _coarser(
    window: Window, layout: Layout, memory: Tensor, dimension: str, positions: int, elements: int
) -> tuple[Window, Layout]:
    """Where `memory` has so many `elements` for so many `positions` along one of its axes."""
    assert window.reaches_end(dimension)
    fine = window.spans[dimension]
    axis, extent = fine.axis, fine.extent // positions * elements
    span = Span(axis, extent, fine.start // positions * elements, memory.size(dimension))
    subscripts = zip(memory.axes, window.subscripts, strict=True)
    digits = (Digit(REGISTER, elements), *layout.divided(axis, positions)[1])
    plain = Window(memory, tuple(span if own == dimension else x for own, x in subscripts))
    return plain, replace(layout, digits={**layout.digits, axis: digits})
