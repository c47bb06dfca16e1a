"""The wave-level operations, as AMDGPU instructions on virtual registers."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Literal, cast

from rocroller import expr
from rocroller.amd.asm import flow, isa
from rocroller.amd.asm.arithmetic import AsmAlu, Into, Vector
from rocroller.amd.asm.builder import InstBuilder, Operand, Scope
from rocroller.amd.asm.descriptors import (
    AsyncSource,
    BufferDescriptor,
    TileSource,
    WideBufferDescriptor,
)
from rocroller.amd.asm.indices import IndexSelector
from rocroller.amd.asm.lanes import Lanes
from rocroller.amd.asm.mir import (
    BARRIER_ORDER,
    EXEC,
    M0,
    SCC,
    Inst,
    Kind,
    Reg,
    Tag,
    Var,
    branch,
    new,
)
from rocroller.amd.caching import CACHE_CONTROLS, Caching
from rocroller.amd.wave import (
    IMMEDIATE_LIMIT,
    LDS_OFFSET_LIMIT,
    Buffer,
    Field,
    Registers,
    TileShape,
    Value,
    Wave,
)
from rocroller.contract import Argument
from rocroller.dtypes import DType, u32
from rocroller.errors import OutOfRegistersError
from rocroller.expr import Expr, Int
from rocroller.target import MatrixInstruction, Target

_ZERO_BYTE = 0x0C  # v_perm_b32's selector for it


class AmdWave(Wave):
    """All the `Registers` that it is given are its own, and so each is a `Reg`."""

    def __init__(self, target: Target, block: tuple[int, int, int]) -> None:
        super().__init__(target, block)
        self.builder = InstBuilder(target)
        self.indices = IndexSelector(self.builder, block, self.magic)
        self._arithmetic = AsmAlu(self.builder)
        self._lanes = Lanes(self.builder, self.indices, self.lane)
        self._isa, self._controls = self.builder.isa, CACHE_CONTROLS[target.family]
        self.converts_scaled_pairs = "scaled_conversions" in target.traits
        self._regions: dict[Hashable, Reg] = {}
        self._labels = itertools.count()
        self._exits: list[str] = []
        self._tops: list[str] = []
        self._writable: set[Var] = set()

    @property
    def length(self) -> int:
        return self.builder.length

    def section(self, title: str) -> AbstractContextManager[None]:
        self.note("")
        self.builder.emit(Inst(Kind.COMMENT, title))
        return self.builder.scope(Scope(start=self.builder.placeholder()))

    def scope(self, closed: bool = True) -> AbstractContextManager[None]:
        return self.builder.scope(Scope()) if closed else nullcontext()

    @contextmanager
    def loop(self, hot: bool = False) -> Iterator[None]:
        builder, top = self.builder, f".L{'k_loop' if hot else 'loop'}{next(self._labels)}"
        before = builder.placeholder() if hot else None
        if hot:
            builder.emit(Inst(Kind.COMMENT, "main loop", detail=True))
        self._exits.append(f"{top}_end")
        self._tops.append(top)
        with builder.scope(Scope(before=before)):
            self._label(top)
            yield
        last, top = builder.last(), self._tops.pop()
        if last and last.kind is Kind.BRANCH:
            last.op, last.operands, last.detail = "s_cbranch_scc1", (top,), top
        else:
            builder.emit(branch("s_branch", top))
        self._label(self._exits.pop())

    def repeat_from_here(self) -> None:
        self._tops[-1] += "_again"
        self._label(self._tops[-1])

    def leave_unless(self, test: Int) -> None:
        self._skip_unless(test, self._exits[-1])

    @contextmanager
    def when(self, test: Int) -> Iterator[None]:
        label = f".Lskip{next(self._labels)}"
        self._skip_unless(test, label)
        with self.scope():
            yield
        self._label(label)

    @contextmanager
    def usually(self, test: Int) -> Iterator[None]:
        """A counted wait must suit the path with the fewest accesses. So where loads and stores
        share a counter, the other path makes up the number with stores that are dropped."""
        builder, number = self.builder, next(self._labels)
        otherwise, end = f".Lelse{number}", f".Lskip{number}"
        self._skip_unless(test, otherwise)
        start = builder.length
        with self.scope():
            yield
        counted = self._isa.counters[0].kinds
        accesses = flow.on_every_path(builder.instructions()[start - builder.length :], counted)
        if accesses and Kind.STORE in counted:
            builder.emit(branch("s_branch", end))
            self._label(otherwise)
            nowhere, lanes = self.buffer(builder.copy("s", 0, 2), 0), self.value(self.thread)
            for _ in range(accesses):
                self.store(cast(Reg, lanes), nowhere, self.thread, 1)
            self._label(end)
        else:
            self._label(otherwise)

    @contextmanager
    def high_priority(self) -> Iterator[None]:
        self.builder.emit(Inst(Kind.PRIORITY, "s_setprio", (1,)))
        yield
        self.builder.emit(Inst(Kind.PRIORITY, "s_setprio", (0,)))

    def note(self, text: str) -> None:
        self.builder.tag, self.builder.pace = Tag(text, 0), 0

    def deadline(self, time: float, pace: float = 0) -> None:
        self.builder.tag, self.builder.pace = Tag(self.builder.tag.step, time), pace

    def barrier(self, regions: Sequence[Hashable]) -> None:
        defs = (BARRIER_ORDER, *map(self._region, regions))
        for op in self._isa.barrier:
            self.builder.emit(Inst(Kind.BARRIER, op, defs=defs))

    def materialize(self, value: Int) -> Int:
        register = self.value(value)
        if isinstance(register, int) or isinstance(value, int):
            return value
        # Whatever is held is an index or a count, however loose its computed bounds are.
        return expr.symbol(register, min(value.high, expr.INDEX_MAX), max(value.low, 0))

    def variable(self, initial: Int) -> Int:
        register = self.builder.copy("s", self.indices.get(initial))
        register.var.mutable = True
        return expr.symbol(register, expr.INDEX_MAX, -expr.INDEX_MAX)

    def assign(self, variable: Int, value: Int) -> None:
        self.indices.into(cast(Expr, variable).args[0], value)

    def value(self, source: Int | Argument) -> Operand:
        if isinstance(source, Argument):
            return self.indices.argument(source)
        found = self.indices.get(source)
        is_variable = isinstance(found, Reg) and found.var.mutable
        return self.builder.copy("s", found) if is_variable else found

    def uniform(self, word: Registers) -> Int:
        scalar = cast(Reg, word)
        if scalar.file != "s":
            scalar = self.indices.first_lane(scalar)
        return expr.symbol(scalar, expr.INDEX_MAX, -expr.INDEX_MAX)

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

    def tile_shape(self, shape: TileShape) -> Reg:
        words = new("s", len(shape.words), "tile shape")
        for i, word in enumerate(shape.words):
            self.indices.into(words[i], word)
        return words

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
        op, suffix = (
            f"global_load_async_to_lds_b{8 * width}",
            self._controls.load(caching).modifiers,
        )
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

    def set(self, into: Registers, words: Sequence[Value]) -> None:
        self.compute("copy", u32, words, into=[into[i] for i in range(len(words))])

    def gather(self, bytes_: Sequence[Field], into: Registers | None = None) -> Reg:
        words = [bytes_[i : i + 4] for i in range(0, len(bytes_), 4)]
        whole = [_whole_word(its) for its in words]
        if into is None and (adjacent := _adjacent(whole)):
            return adjacent
        result = cast(Reg, into) if into else new("v", len(words))
        for i, (word, its) in enumerate(zip(whole, words, strict=True)):
            if word:
                self.builder.move(result[i], word)
            else:
                self._permute(result[i], its)
        return result

    def multiply(
        self,
        instruction: MatrixInstruction,
        into: Registers,
        operands: tuple[Registers, Registers],
        addend: Registers | Literal[0],
        scales: tuple[Field, Field] | None,
    ) -> None:
        result, op, suffix = cast(Reg, into), instruction.mnemonic, instruction.modifiers
        if instruction.is_vector:
            self.builder.move(result, cast(Operand, addend))
            self._lanes.add_products(instruction, result, *cast("tuple[Reg, Reg]", operands))
            return
        a, b = (self._apart(cast(Reg, operand), result) for operand in operands)
        sources: tuple[Operand, ...] = (a, b, self._addend(cast(Operand, addend), result))
        if scales:
            (a_scale, a_byte), (b_scale, b_byte) = scales
            op = instruction.scaled
            if not instruction.takes_whole_scales:
                selects = f"op_sel:[{a_byte % 2},{b_byte % 2},0]"
                suffix = f"{selects} op_sel_hi:[{a_byte // 2},{b_byte // 2},0] {suffix}"
            sources += (cast(Reg, a_scale), cast(Reg, b_scale))
        uses = tuple([source for source in sources if isinstance(source, Reg)])
        self.builder.emit(
            Inst(Kind.MATRIX, op, (result, *sources), (result,), uses, suffix, instruction)
        )

    def exchange(self, values: Sequence[Value], distance: int) -> list[Value]:
        return [*self._lanes.exchange(cast(Vector, values), distance)]

    def compute(
        self,
        op: str,
        dtype: DType,
        *operands: Sequence[Value],
        into: Sequence[Registers] | None = None,
    ) -> list[Value]:
        vectors = cast("Sequence[Vector]", operands)
        return [*self._arithmetic.compute(op, dtype, *vectors, into=cast(Into, into))]

    def choose(
        self, test: str, dtype: DType, *operands: Sequence[Value], result: DType
    ) -> list[Value]:
        vectors = cast("Sequence[Vector]", operands)
        return [*self._arithmetic.choose(test, dtype, *vectors, result=result)]

    def convert(self, source: DType, dtype: DType, values: Sequence[Value]) -> list[Value]:
        return [*self._arithmetic.convert(source, dtype, cast(Vector, values))]

    def widen(self, dtype: DType, fields: Sequence[Field]) -> list[Value]:
        return [*self._arithmetic.widen(dtype, fields)]

    def bytes_as_floats(self, bytes_: Sequence[Field]) -> list[Value]:
        valu = self.builder.valu
        return [valu(f"v_cvt_f32_ubyte{at}", new("v"), cast(Reg, word)) for word, at in bytes_]

    def look_up(self, table: Registers, picks: Value) -> Reg:
        words = cast(Reg, table)
        return self.builder.valu("v_perm_b32", new("v"), words[1], words[0], cast(Operand, picks))

    def scaled_pairs(
        self, source: DType, dtype: DType, bytes_: Sequence[Field], power: Value
    ) -> Reg:
        codes, per_word = self.gather(bytes_), 16 // source.bits
        pairs, size = len(bytes_) * per_word // 4, dtype.bits // 16
        results = new("v", pairs * size)
        op = f"v_cvt_scalef32_pk_{dtype}_{source}"
        for i in range(pairs):
            word, pair = divmod(i, per_word)
            select = f"op_sel:[{pair % 2},{pair // 2},0]" if pair else ""
            into = results[i * size : (i + 1) * size]
            self.builder.valu(op, into, codes[word], cast(Operand, power), suffix=select)
        return results

    def narrow(self, dtype: DType, values: Sequence[Value], may_be_nan: bool = True) -> list[Field]:
        return self._arithmetic.narrow(dtype, cast(Vector, values), may_be_nan)

    def _addend(self, addend: Operand, result: Reg) -> Operand:
        if isinstance(addend, Reg):
            return addend if addend is result else self._apart(addend, result)
        if self._isa.constant_addend:
            return addend
        return self.builder.once(
            ("zeros", len(result)), lambda: self.builder.copy("v", 0, len(result))
        )

    def _apart(self, source: Reg, result: Reg) -> Reg:
        """A matrix instruction may write part of its result before it has read all its sources."""
        return self.builder.copy("v", source) if source.overlaps(result) else source

    def _label(self, name: str) -> None:
        self.builder.emit(Inst(Kind.LABEL, name, detail=self.builder.in_hot_loop))

    def _skip_unless(self, test: Int, label: str) -> None:
        if test != 1:
            self.indices.test(test)
            self.builder.emit(branch("s_cbranch_scc0", label, uses=(SCC,)))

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

    def _permute(self, into: Reg, bytes_: Sequence[Field]) -> Reg:
        """v_perm_b32 picks from two words, so more take a step for each half."""
        sources = list(dict.fromkeys(cast(Reg, word) for word, _ in bytes_))
        if len(sources) > 2:
            halves = [self._permute(new("v"), half) for half in (bytes_[:2], bytes_[2:])]
            return self._permute(into, [Field(halves[i // 2], i % 2) for i in range(len(bytes_))])
        picks = [4 * sources.index(cast(Reg, word)) + byte for word, byte in bytes_]
        selector = int.from_bytes(bytes(picks).ljust(4, bytes([_ZERO_BYTE])), "little")
        return self.builder.valu("v_perm_b32", into, sources[-1], sources[0], selector)


def _immediate(address: Int, limit: int) -> int:
    return max(expr.split_constant(address)[1], 0) % limit


def _words(buffer: Buffer) -> Reg:
    return cast(BufferDescriptor, buffer).words


def _whole_word(bytes_: Sequence[Field]) -> Reg | None:
    word = cast(Reg, bytes_[0].word)
    return word if all(its is word and byte == i for i, (its, byte) in enumerate(bytes_)) else None


def _adjacent(words: Sequence[Reg | None]) -> Reg | None:
    """The words as one operand, if they are adjacent VGPRs and start where a tuple may."""
    first = words[0]
    if first is None or first.file == "s" or (len(words) > 1 and first.start % 2):
        return None
    for i, word in enumerate(words):
        if word is None or word.var is not first.var or word.start != first.start + i:
            return None
    return first.var.slice(first.start, len(words))
