"""A Wave's accesses to global memory and to LDS, in the rocdl and llvm dialects."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

from rocroller import expr
from rocroller.amd.asm.isa import FAMILIES
from rocroller.amd.asm.mir import Kind
from rocroller.amd.caching import CACHE_CONTROLS, Caching
from rocroller.amd.rocdl.control import RocdlControl
from rocroller.amd.rocdl.function import GLOBAL, LDS, STACK, Cells, Words, vector
from rocroller.amd.wave import ADDRESS_BITS, NO_LDS_ADDRESS, TILE_TYPE, Buffer, Registers, Value
from rocroller.expr import Int
from rocroller.target import Target

_BUFFER = "!llvm.ptr<8>"
# Scratch is the device's own memory. Without these promises LLVM makes a compare-and-swap loop.
_COUNTING = 'syncscope("agent") monotonic {rocdl.no_fine_grained_memory, rocdl.no_remote_memory}'
_LOADS_STAY_BEHIND = 'llvm.fence syncscope("wavefront") acquire'  # binds LLVM, and makes no code
_AWAIT_LOADS = "rocdl.s.waitcnt 3952"  # vmcnt(0), on the chips whose loads can write LDS
_COPY_COUNTERS = {"async_loads": "asynccnt", "tensor_loads": "tensorcnt"}  # LLVM awaits neither


@dataclass(frozen=True)
class _Buffer(Buffer):
    address: str  # a stack slot that holds an i64
    size: Cells


class RocdlMemory(RocdlControl):
    def __init__(self, target: Target, block: tuple[int, int, int]) -> None:
        super().__init__(target, block)
        self._controls, self._isa = CACHE_CONTROLS[target.family], FAMILIES[target.family]

    def barrier(self, regions: Sequence[Hashable]) -> None:
        if self._top and self._top.barrier is None:
            self._wait_for_all(Kind.LDS)
            self._top.barrier = self._f.position()
        for trait, counter in _COPY_COUNTERS.items():
            if trait in self.target.traits:
                self._f.do(f"rocdl.s.wait.{counter} 0")
        self._f.do("rocdl.barrier")

    def order_lanes(self) -> None:
        self._f.do('llvm.fence syncscope("wavefront") acq_rel')
        self._f.do("rocdl.wave.barrier")

    def offset(self, pointer: Value, index: Int, stride: Int, stride_high: Int = 0) -> Value:
        f = self._f
        step = f.fetch(Words((self._index(stride), self._index(stride_high))), "i64")
        distance = f.let(f"llvm.mul {self._wide(index)}, {step} : i64")
        return f.let(f"llvm.add {pointer}, {distance} : i64")

    def buffer(self, pointer: Value, size: Int) -> Buffer:
        buffer = _Buffer(self._f.slot("i64"), self.registers(1))
        # LLVM computes some clamps in VGPRs, and would then wrap each access in a loop over lanes.
        self._point(buffer, pointer, self._f.let(f"rocdl.readfirstlane {self._index(size)} : i32"))
        return buffer

    def advance(self, buffer: Buffer, step: Int, size: Int) -> None:
        own = cast(_Buffer, buffer)
        self._point(own, self.offset(self._address(own), 1, step), self._index(size))

    def return_to(self, buffer: Buffer, home: Buffer, test: Int) -> None:
        f, own = self._f, cast(_Buffer, buffer)
        choices = f"{self._address(cast(_Buffer, home))}, {self._address(own)}"
        address = f.let(f"llvm.select {self._holds(test)}, {choices} : i1, i64")
        self._point(own, address, f.fetch(own.size, "i32"))

    def load(
        self, into: Registers, buffer: Buffer, offset: Int, width: int, caching: Caching = "plain"
    ) -> None:
        place = self._in_buffer(buffer, offset)
        control = self._controls.load(caching).bits
        value = self._f.let(f"rocdl.raw.ptr.buffer.load {place}, {control} : {_bytes(width)}")
        self._receive(into, value, width)

    def store(
        self, data: Registers, buffer: Buffer, offset: Int, width: int, coherent: bool = False
    ) -> None:
        operands = f"{self._sent(data, width)}, {self._in_buffer(buffer, offset)}"
        control = self._controls.store(coherent).bits
        self._f.do(f"rocdl.raw.ptr.buffer.store {operands}, {control} : {_bytes(width)}")

    def deferred_store(
        self, data: Registers, buffer: Buffer, offset: Int, width: int
    ) -> Callable[[], None]:
        held = self.registers(len(data))
        self.set(held, [data[i] for i in range(len(data))])
        return partial(self.store, held, buffer, self.variable(offset), width)

    def load_to_lds(
        self,
        address: Int,
        buffer: Buffer,
        offset: Int,
        width: int,
        region: Hashable,
        caching: Caching = "plain",
    ) -> None:
        f, zero = self._f, self._f.constant(0)
        if self._top and self._top.barrier is not None:
            f.insert(self._top.barrier, _AWAIT_LOADS)
        self._top = None
        places = f"{self._resource(buffer)}, {self._in_lds(address)}"
        sizes = f"{f.constant(width)}, {self._index(offset)}, {zero}, {zero}"
        f.do(
            f"rocdl.raw.ptr.buffer.load.lds {places}, {sizes}, {self._controls.load(caching).bits}"
        )

    def async_source(self, pointer: Value, exists: Int) -> Buffer:
        return self.buffer(pointer, exists)

    def async_load(
        self,
        address: Int,
        source: Buffer,
        offset: Int,
        width: int,
        region: Hashable,
        caching: Caching,
    ) -> None:
        f, own = self._f, cast(_Buffer, source)
        in_lds = self._in_lds(expr.select(expr.symbol(own.size), address, NO_LDS_ADDRESS))
        start = cast(str, self.offset(self._address(own), offset, 1))
        places = f"{f.cast('inttoptr', start, 'i64', GLOBAL)}, {in_lds}"
        op, control = f"global.load.async.to.lds.b{8 * width}", self._controls.load(caching).bits
        f.do(f"rocdl.{op} {places}, 0, {control} : {GLOBAL}, {LDS}")

    def tile_source(self, pointer: Value, exists: Int) -> Buffer:
        return self.buffer(pointer, exists)

    def tile_shape(self, words: Sequence[Int]) -> Registers:
        return Words(tuple(map(self._index, words)))

    def tensor_load(
        self, address: Int, source: Buffer, shape: Registers, region: Hashable, caching: Caching
    ) -> None:
        f, own, integer = self._f, cast(_Buffer, source), self._arithmetic.integer
        low, high = f.split(self._address(own), "i64", 2).names
        high = integer("and", False, high, f.constant(2 ** (ADDRESS_BITS - 32) - 1))
        high = integer("or", False, high, f.constant(TILE_TYPE))
        in_lds = f.cast("ptrtoint", self._in_lds(address), LDS, "i32")
        first = Words((f.fetch(own.size, "i32"), in_lds, low, high))
        groups = [f.fetch(first, vector(4)), f.fetch(shape, vector(8))]
        groups += [f.at_entry(f"llvm.mlir.zero : {vector(words)}") for words in (4, 4, 8)]
        control = self._controls.load(caching).bits
        f.do(f"rocdl.tensor.load.to.lds {', '.join(groups)}, {control} : {vector(4)}, {vector(8)}")

    def lds_read(
        self, into: Registers, address: Int, width: int, region: Hashable, transpose_bits: int = 0
    ) -> None:
        if self._top and self._top.barrier is None:  # LLVM does wait before a read
            self._top = None
        pointer, type_ = self._in_lds(address), _bytes(width)
        if transpose_bits:
            verb = "load" if "paired_transposes" in self.target.traits else "read"
            op = f"rocdl.ds.{verb}.tr{transpose_bits}.b{8 * width} {pointer}"
            type_ = vector(width // 2, "i16") if transpose_bits == 16 else type_
        else:
            op = f"llvm.load {pointer} {_aligned(width)}"
        value = self._f.let(f"{op} : {LDS} -> {type_}")
        self._receive(into, self._f.cast("bitcast", value, type_, _bytes(width)), width)

    def lds_write(self, data: Registers, address: Int, width: int, region: Hashable) -> None:
        operands = f"{self._sent(data, width)}, {self._in_lds(address)}"
        self._f.do(f"llvm.store {operands} {_aligned(width)} : {_bytes(width)}, {LDS}")

    def arrive(self, counter: Value, count: Int) -> Int:
        f, before = self._f, self.variable(0)
        self._wait_for_all(Kind.STORE)  # a fence that waited for them would write L2 back too
        with self.when(expr.equal(self.lane, 0)):
            pointer = f.cast("inttoptr", cast(str, counter), "i64", GLOBAL)
            operands = f"{pointer}, {self._index(count - 1)}"
            old = f.let(f"llvm.atomicrmw uinc_wrap {operands} {_COUNTING} : {GLOBAL}, i32")
            self.assign(before, expr.symbol(Words((old,))))
        f.do(_LOADS_STAY_BEHIND)
        first_lane = f.let(f"rocdl.readfirstlane {self._index(before)} : i32")
        return expr.symbol(Words((first_lane,)), expr.INDEX_MAX)

    def arrivals(self, counter: Value) -> Int:
        f = self._f
        pointer = f.cast("inttoptr", cast(str, counter), "i64", GLOBAL)
        how = 'atomic syncscope("agent") monotonic {alignment = 4 : i64}'
        count = f.let(f"llvm.load {pointer} {how} : {GLOBAL} -> i32")
        f.do(_LOADS_STAY_BEHIND)
        return expr.symbol(Words((f.let(f"rocdl.readfirstlane {count} : i32"),)), expr.INDEX_MAX)

    def _wait_for_all(self, kind: Kind) -> None:
        """As inline assembly, which LLVM does not drop."""
        wait = self._isa.wait_for_all(kind)
        self._f.do(f'llvm.inline_asm has_side_effects "{wait}", "~{{memory}}" : () -> ()')

    def _address(self, buffer: _Buffer) -> str:
        return self._f.let(f"llvm.load {buffer.address} : {STACK} -> i64")

    def _point(self, buffer: _Buffer, address: Value, size: str) -> None:
        self._f.do(f"llvm.store {address}, {buffer.address} : i64, {STACK}")
        self._f.put(buffer.size, size, "i32")

    def _resource(self, buffer: Buffer) -> str:
        f, own = self._f, cast(_Buffer, buffer)
        pointer = f.cast("inttoptr", self._address(own), "i64", GLOBAL)
        size = f.cast("zext", f.fetch(own.size, "i32"), "i32", "i64")
        fields = f"{pointer}, {f.constant(0, 16)}, {size}, {f.constant(self.target.buffer_flags)}"
        return f.let(f"rocdl.make.buffer.rsrc {fields} : {GLOBAL} to {_BUFFER}")

    def _in_buffer(self, buffer: Buffer, offset: Int) -> str:
        return f"{self._resource(buffer)}, {self._index(offset)}, {self._f.constant(0)}"

    def _in_lds(self, address: Int) -> str:
        offset = self._index(address)
        return self._f.let(f"llvm.getelementptr %lds[{offset}] : ({LDS}, i32) -> {LDS}, i8")

    def _receive(self, into: Registers, value: str, width: int) -> None:
        type_ = vector(len(into))
        self._f.put(into, self._f.cast("zext", value, _bytes(width), type_), type_)

    def _sent(self, data: Registers, width: int) -> str:
        type_ = vector(len(data))
        return self._f.cast("trunc", self._f.fetch(data, type_), type_, _bytes(width))


def _bytes(width: int) -> str:
    return vector(width // 4) if width >= 4 else f"i{8 * width}"


def _aligned(width: int) -> str:
    return f"{{alignment = {1 << (width - 1).bit_length()}}}"
