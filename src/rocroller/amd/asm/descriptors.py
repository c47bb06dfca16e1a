"""The SGPRs that tell a memory instruction what it may reach: one class for each form."""

from __future__ import annotations

from typing import ClassVar

from rocroller import expr
from rocroller.amd.asm.builder import InstBuilder
from rocroller.amd.asm.indices import IndexSelector
from rocroller.amd.asm.mir import Reg, new
from rocroller.amd.wave import ADDRESS_BITS, TILE_TYPE, Buffer
from rocroller.expr import Int

_UPPER_BITS = ADDRESS_BITS - 32
_ADDRESS_MASK = 2**_UPPER_BITS - 1  # of its upper word


class BufferDescriptor(Buffer):
    """The address, then the size in a word of its own, then the chip's flags."""

    ADDRESS: ClassVar[tuple[int, int]] = (0, 1)  # the words that hold it

    def __init__(self, builder: InstBuilder, indices: IndexSelector, start: Reg, size: Int) -> None:
        self._builder, self._indices, self.words = builder, indices, new("s", 4, "buffer")
        self._fill(start, size)

    def advance(self, step: Int, size: Int) -> None:
        low, high = (self.words[i] for i in self.ADDRESS)
        self._builder.salu("s_add_u32", low, low, self._indices.get(step))
        self._builder.salu("s_addc_u32", high, high, 0)
        self._resize(size)

    def return_to(self, home: BufferDescriptor, test: Int) -> None:
        self._indices.test(test)
        for i in self.ADDRESS:
            self._builder.salu("s_cselect_b32", self.words[i], home.words[i], self.words[i])

    def _fill(self, start: Reg, size: Int) -> None:
        self._builder.move(self.words[0], start[0])
        # The word's upper half is the stride. An address outside the tensor must not reach it.
        self._builder.salu("s_and_b32", self.words[1], start[1], 0xFFFF)
        self._resize(size)
        self._builder.move(self.words[3], self._builder.target.buffer_flags)

    def _resize(self, size: Int) -> None:
        self._indices.into(self.words[2], size)


class WideBufferDescriptor(BufferDescriptor):
    """The size follows an address of 57 bits, so its lowest seven share a word with that."""

    def return_to(self, home: BufferDescriptor, test: Int) -> None:
        builder, shared, low_size = self._builder, self.words[1], new("s")
        builder.salu("s_and_b32", low_size, shared, ~_ADDRESS_MASK)
        super().return_to(home, test)
        builder.salu("s_and_b32", shared, shared, _ADDRESS_MASK)
        builder.salu("s_or_b32", shared, shared, low_size)

    def _fill(self, start: Reg, size: Int) -> None:
        self._builder.move(self.words[0], start[0])
        self._resize(size, start[1])
        self._builder.move(self.words[3], self._builder.target.buffer_flags)

    def _resize(self, size: Int, address: Reg | None = None) -> None:
        builder, words, bytes_ = self._builder, self.words, self._indices.get(size)
        builder.salu("s_and_b32", words[1], address or words[1], _ADDRESS_MASK)
        builder.salu("s_lshl_b32", words[2], bytes_, _UPPER_BITS)
        builder.salu("s_or_b32", words[1], words[1], words[2])
        builder.salu("s_lshr_b32", words[2], bytes_, 32 - _UPPER_BITS)


class AsyncSource(BufferDescriptor):
    """An asynchronous load checks no range. It has an address, and here a mask for EXEC."""

    def _fill(self, start: Reg, size: Int) -> None:
        self._builder.move(self.words[:2], start)
        self._resize(size)

    def _resize(self, size: Int) -> None:
        self._indices.into(self.words[2], expr.select(size, -1, 0))


class TileSource(BufferDescriptor):
    """A tensor load's first group: 1 if it is to happen, its LDS address, and the tile's."""

    ADDRESS = (2, 3)

    def _fill(self, start: Reg, size: Int) -> None:
        builder, words = self._builder, self.words
        self._resize(size)
        builder.move(words[2], start[0])
        builder.salu("s_and_b32", words[3], start[1], _ADDRESS_MASK)
        builder.salu("s_or_b32", words[3], words[3], TILE_TYPE)

    def _resize(self, size: Int) -> None:
        self._indices.into(self.words[0], size)
