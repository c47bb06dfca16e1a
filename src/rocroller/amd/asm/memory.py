"""A Wave's accesses to global memory and to LDS, as AMDGPU instructions."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import cast

from rocroller import expr
from rocroller.amd.asm import isa
from rocroller.amd.asm.control import AsmControl
from rocroller.amd.asm.descriptors import (
    AsyncSource,
    BufferDescriptor,
    TileSource,
    WideBufferDescriptor,
)
from rocroller.amd.asm.mir import BARRIER_ORDER, EXEC, M0, Inst, Kind, Reg, Var, new
from rocroller.amd.caching import CACHE_CONTROLS, Caching
from rocroller.amd.wave import IMMEDIATE_LIMIT, LDS_OFFSET_LIMIT, Buffer, Registers, Value
from rocroller.errors import OutOfRegistersError
from rocroller.expr import Int
from rocroller.target import Target


class AsmMemory(AsmControl):
    def __init__(self, target: Target, block: tuple[int, int, int]) -> None:
        super().__init__(target, block)
        self._controls = CACHE_CONTROLS[target.family]
        self._regions: dict[Hashable, Reg] = {}
        self._writable: set[Var] = set()

    def barrier(self, regions: Sequence[Hashable]) -> None:
        defs = (BARRIER_ORDER, *map(self._region, regions))
        for op in self._isa.barrier:
            self.builder.emit(Inst(Kind.BARRIER, op, defs=defs))

    def offset(self, pointer: Value, index: Int, stride: Int, stride_high: Int = 0) -> Value:
        product = index * stride
        if product == 0 and index * stride_high == 0:
            return pointer
        high = expr.multiply_high(index, stride) if expr.bounds(product)[1] >= 2**32 else 0
        low, carry = (self.indices.get(x) for x in (product, high + index * stride_high))
        start, result = cast(Reg, pointer), new("s", 2)
        self.builder.salu("s_add_u32", result[0], start[0], low)
        self.builder.salu("s_addc_u32", result[1], start[1], carry)
        return result

    def buffer(self, pointer: Value, size: Int) -> Buffer:
        form = WideBufferDescriptor if self._isa.wide_descriptors else BufferDescriptor
        return form(self.builder, self.indices, cast(Reg, pointer), size)

    def async_source(self, pointer: Value, exists: Int) -> Buffer:
        return AsyncSource(self.builder, self.indices, cast(Reg, pointer), exists)

    def tile_source(self, pointer: Value, exists: Int) -> Buffer:
        return TileSource(self.builder, self.indices, cast(Reg, pointer), exists)

    def tile_shape(self, words: Sequence[Int]) -> Reg:
        shape = new("s", len(words), "tile shape")
        for i, word in enumerate(words):
            self.indices.into(shape[i], word)
        return shape

    def advance(self, buffer: Buffer, step: Int, size: Int) -> None:
        cast(BufferDescriptor, buffer).advance(step, size)

    def return_to(self, buffer: Buffer, home: Buffer, test: Int) -> None:
        cast(BufferDescriptor, buffer).return_to(cast(BufferDescriptor, home), test)

    def registers(self, words: int, name: str = "") -> Reg:
        if words > isa.FILE_REGISTERS:  # no need to finish the kernel to know that it cannot fit
            raise OutOfRegistersError(
                f"the {name} alone need {words} VGPRs, and {self.target.name} has "
                f"{isa.FILE_REGISTERS} in a row; use a smaller tile, or load through LDS"
            )
        registers = new("v", words, name)
        self._writable.add(registers.var)
        return registers

    def carry(self, registers: Registers) -> None:
        cast(Reg, registers).var.carried = True

    def load(
        self, into: Registers, buffer: Buffer, offset: Int, width: int, caching: Caching = "plain"
    ) -> None:
        lanes, suffix = self._address(offset, IMMEDIATE_LIMIT)
        suffix = f"{suffix} {self._controls.load(caching).modifiers}".strip()
        op, data, uses = isa.BUFFER_LOADS[width], cast(Reg, into), (lanes, _words(buffer))
        operands = (data, *uses, self._isa.no_offset)
        self.builder.emit(Inst(Kind.LOAD, op, operands, (data,), uses, f"offen {suffix}", data))

    def store(
        self, data: Registers, buffer: Buffer, offset: Int, width: int, coherent: bool = False
    ) -> None:
        lanes, suffix = self._address(offset, IMMEDIATE_LIMIT)
        suffix = f"{suffix} {self._controls.store(coherent).modifiers}".strip()
        sent = self.builder.in_vgpr(cast(Reg, data))
        op, uses = isa.BUFFER_STORES[width], (sent, lanes, _words(buffer))
        operands = (*uses, self._isa.no_offset)
        self.builder.emit(Inst(Kind.STORE, op, operands, (), uses, f"offen {suffix}", sent))

    def deferred_store(
        self, data: Registers, buffer: Buffer, offset: Int, width: int
    ) -> Callable[[], None]:
        sent = self.builder.in_vgpr(cast(Reg, data))
        if sent.var in self._writable:
            sent = self.builder.copy("v", sent)
        sent.var.name = "deferred results"
        lanes, _ = self._address(offset, IMMEDIATE_LIMIT)
        for registers in (sent, lanes, _words(buffer)):
            self.carry(registers)
        place = self.per_lane(lanes) + _immediate(offset, IMMEDIATE_LIMIT)
        return lambda: self.store(sent, buffer, place, width)

    def load_to_lds(
        self,
        address: Int,
        buffer: Buffer,
        offset: Int,
        width: int,
        region: Hashable,
        caching: Caching = "plain",
    ) -> None:
        base, constant = expr.split_constant(address)
        self.builder.salu("s_add_u32", M0, self.indices.get(base), constant)
        lanes, _ = self._address(offset, 1)  # an immediate would move the LDS address too
        op, operands = isa.BUFFER_LOADS[width], (lanes, _words(buffer), self._isa.no_offset)
        defs, uses = (self._region(region),), (lanes, _words(buffer), M0)
        suffix = " ".join(filter(None, ("offen", self._controls.load(caching).modifiers, "lds")))
        self.builder.emit(Inst(Kind.LOAD_TO_LDS, op, operands, defs, uses, suffix))

    def async_load(
        self,
        address: Int,
        source: Buffer,
        offset: Int,
        width: int,
        region: Hashable,
        caching: Caching,
    ) -> None:
        # An immediate would move both addresses.
        in_lds, lanes = (self.builder.in_vgpr(self.indices.get(x)) for x in (address, offset))
        operands, mask = (in_lds, lanes, _words(source)[:2]), _words(source)[2]
        op = f"global_load_async_to_lds_b{8 * width}"
        suffix = self._controls.load(caching).modifiers
        defs, uses = (self._region(region),), (*operands, mask)
        self.builder.emit(Inst(Kind.ASYNC_LOAD, op, operands, defs, uses, suffix))

    def tensor_load(
        self, address: Int, source: Buffer, shape: Registers, region: Hashable, caching: Caching
    ) -> None:
        groups, (base, constant) = (_words(source), cast(Reg, shape)), expr.split_constant(address)
        self.builder.salu("s_add_u32", groups[0][1], self.indices.get(base), constant)
        defs, suffix = (self._region(region),), self._controls.load(caching).modifiers
        self.builder.emit(
            Inst(Kind.TENSOR_LOAD, "tensor_load_to_lds", groups, defs, groups, suffix)
        )

    def lds_read(
        self, into: Registers, address: Int, width: int, region: Hashable, transpose_bits: int = 0
    ) -> None:
        lanes, suffix = self._address(address, LDS_OFFSET_LIMIT)
        op = isa.LDS_READS[width]
        if transpose_bits:
            op = self._isa.transposing_read.format(width=8 * width, element=transpose_bits)
        data, uses = cast(Reg, into), (lanes, self._region(region))
        self.builder.emit(Inst(Kind.LDS, op, (data, lanes), (data,), uses, suffix, data))

    def lds_write(self, data: Registers, address: Int, width: int, region: Hashable) -> None:
        lanes, suffix = self._address(address, LDS_OFFSET_LIMIT)
        sent = self.builder.in_vgpr(cast(Reg, data))
        op, uses, defs = isa.LDS_WRITES[width], (lanes, sent), (self._region(region),)
        self.builder.emit(Inst(Kind.LDS, op, uses, defs, uses, suffix, sent))

    def arrive(self, counter: Value, count: Int) -> Int:
        builder, before = self.builder, new("v")
        zero, limit = builder.in_vgpr(0), builder.in_vgpr(self.indices.get(count - 1))
        set_lanes, lanes = isa.SET_LANES[self.target.wave_size]
        builder.emit(Inst(Kind.SALU, set_lanes, (lanes, 1), (EXEC,)))
        op, uses = "global_atomic_inc", (zero, limit, cast(Reg, counter))
        builder.emit(Inst(Kind.ATOMIC, op, (before, *uses), (before,), uses, self._isa.returning))
        builder.emit(Inst(Kind.SALU, set_lanes, (lanes, -1), (EXEC,)))
        return expr.symbol(self.indices.first_lane(before), expr.INDEX_MAX)

    def arrivals(self, counter: Value) -> Int:
        builder, count = self.builder, new("v")
        op, uses = "global_load_dword", (builder.in_vgpr(0), cast(Reg, counter))
        suffix = self._controls.coherent_load.modifiers
        builder.emit(Inst(Kind.LOAD, op, (count, *uses), (count,), uses, suffix, count))
        return expr.symbol(self.indices.first_lane(count), expr.INDEX_MAX)

    def _region(self, key: Hashable) -> Reg:
        if key not in self._regions:
            self._regions[key] = new("", name=f"lds{key}")
            self._regions[key].var.is_lds = True
        return self._regions[key]

    def _address(self, address: Int, limit: int) -> tuple[Reg, str]:
        """A register, and the immediate that its field can hold: LLVM would truncate more."""
        base, constant = expr.split_constant(address)
        immediate = _immediate(address, limit)
        lanes = self.builder.in_vgpr(self.indices.get(base + (constant - immediate)))
        return lanes, f"offset:{immediate}" if immediate else ""


def _immediate(address: Int, limit: int) -> int:
    return max(expr.split_constant(address)[1], 0) % limit


def _words(buffer: Buffer) -> Reg:
    return cast(BufferDescriptor, buffer).words
