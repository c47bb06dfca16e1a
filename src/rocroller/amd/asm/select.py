"""The wave-level operations, as AMDGPU instructions on virtual registers."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from rocroller import expr
from rocroller.amd.asm import isa
from rocroller.amd.asm.arithmetic import Arithmetic
from rocroller.amd.asm.builder import Builder, Operand, Scope
from rocroller.amd.asm.indices import Indices
from rocroller.amd.asm.mir import BARRIER_ORDER, EXEC, M0, SCC, Inst, Kind, Reg, Tag, branch, new
from rocroller.amd.wave import IMMEDIATE_LIMIT, Wave
from rocroller.contract import Argument
from rocroller.dtypes import DType
from rocroller.errors import OutOfRegistersError
from rocroller.expr import Int
from rocroller.target import MatrixInstruction, Target

_ZERO_BYTE = 0x0C  # v_perm_b32's selector for it


class AmdWave(Wave):
    def __init__(self, target: Target, block: tuple[int, int, int], accumulator_file: str) -> None:
        super().__init__(target, block)
        self.builder = Builder(target)
        self.indices = Indices(self.builder, block)
        self._arithmetic = Arithmetic(self.builder)
        self._isa, self._accumulator_file = self.builder.isa, accumulator_file
        self._regions: dict[Hashable, Reg] = {}
        self._labels = itertools.count()
        self._exits: list[str] = []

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
        builder, top = self.builder, f".L{'k_' * hot}loop{next(self._labels)}"
        before = builder.placeholder() if hot else None
        if hot:
            builder.emit(Inst(Kind.COMMENT, "main loop"))
        builder.emit(Inst(Kind.LABEL, top, detail=hot))
        self._exits.append(f"{top}_end")
        with builder.scope(Scope(before=before)):
            yield
        last = builder.last()
        if last and last.kind is Kind.BRANCH:
            last.op, last.operands, last.detail = "s_cbranch_scc1", (top,), top
        else:
            builder.emit(branch("s_branch", top))
        builder.emit(Inst(Kind.LABEL, self._exits.pop()))

    def leave_unless(self, test: Int) -> None:
        self._skip_unless(test, self._exits[-1])

    @contextmanager
    def when(self, test: Int) -> Iterator[None]:
        label = f".Lskip{next(self._labels)}"
        self._skip_unless(test, label)
        with self.scope():
            yield
        self.builder.emit(Inst(Kind.LABEL, label))

    @contextmanager
    def high_priority(self) -> Iterator[None]:
        self.builder.emit(Inst(Kind.PRIORITY, "s_setprio", (1,)))
        yield
        self.builder.emit(Inst(Kind.PRIORITY, "s_setprio", (0,)))

    def note(self, text: str) -> None:
        self.builder.tag = Tag(text, 0)

    def deadline(self, time: float) -> None:
        self.builder.tag = Tag(self.builder.tag.step, time)

    def barrier(self, regions: Sequence[Hashable]) -> None:
        defs = (BARRIER_ORDER, *map(self._region, regions))
        for op in self._isa.barrier:
            self.builder.emit(Inst(Kind.BARRIER, op, defs=defs))

    def materialize(self, value: Int) -> Int:
        register = self.indices.get(value)
        if isinstance(register, int) or isinstance(value, int):
            return value
        if register.var.mutable:
            register = self.builder.copy("s", register)
        # Whatever is held is an index or a count, however loose its computed bounds are.
        return expr.symbol(register, min(value.high, expr.INDEX_MAX), max(value.low, 0))

    def variable(self, initial: Int) -> Int:
        register = self.builder.copy("s", self.indices.get(initial))
        register.var.mutable = True
        return expr.symbol(register, expr.INDEX_MAX, -expr.INDEX_MAX)

    def assign(self, variable: Any, value: Int) -> None:
        self.indices.into(variable.args[0], value)

    def value(self, source: Int | Argument) -> Operand:
        if isinstance(source, Argument):
            return self.indices.argument(source)
        return self.indices.get(source)

    def offset(self, pointer: Any, index: Int, stride: Int, stride_high: Int = 0) -> Reg:
        product = index * stride
        if product == 0 and index * stride_high == 0:
            return pointer
        high = expr.multiply_high(index, stride) if expr.bounds(product)[1] >= 2**32 else 0
        low, carry = (self.indices.get(x) for x in (product, high + index * stride_high))
        result = new("s", 2)
        self.builder.salu("s_add_u32", result[0], pointer[0], low)
        self.builder.salu("s_addc_u32", result[1], pointer[1], carry)
        return result

    def buffer(self, pointer: Any, size: Int) -> Reg:
        descriptor = new("s", 4, "buffer")
        self.builder.move(descriptor[0], pointer[0])
        # The word's upper half is the stride. An address outside the tensor must not reach it.
        self.builder.salu("s_and_b32", descriptor[1], pointer[1], 0xFFFF)
        self.indices.into(descriptor[2], size)
        self.builder.move(descriptor[3], self.target.buffer_flags)
        return descriptor

    def advance(self, buffer: Reg, step: Int, size: Int) -> None:
        self.builder.salu("s_add_u32", buffer[0], buffer[0], self.indices.get(step))
        self.builder.salu("s_addc_u32", buffer[1], buffer[1], 0)
        self.indices.into(buffer[2], size)

    def registers(self, words: int, name: str = "", accumulate: bool = False) -> Reg:
        if words > isa.FILE_REGISTERS:  # no need to finish the kernel to know that it cannot fit
            raise OutOfRegistersError(
                f"the {name} alone need {words} VGPRs, and {self.target.name} has "
                f"{isa.FILE_REGISTERS}; use a smaller tile, or load through LDS"
            )
        return new(self._accumulator_file if accumulate else "v", words, name)

    def load(self, into: Any, buffer: Reg, offset: Int, width: int) -> None:
        lanes, suffix = self._address(offset, IMMEDIATE_LIMIT)
        op, uses = isa.BUFFER_LOADS[width], (lanes, buffer)
        operands = (into, *uses, self._isa.no_offset)
        self.builder.emit(Inst(Kind.LOAD, op, operands, (into,), uses, f"offen {suffix}"))

    def store(self, data: Any, buffer: Reg, offset: Int, width: int) -> None:
        lanes, suffix = self._address(offset, IMMEDIATE_LIMIT)
        data = self._storable(data)
        op, uses = isa.BUFFER_STORES[width], (data, lanes, buffer)
        operands = (*uses, self._isa.no_offset)
        self.builder.emit(Inst(Kind.STORE, op, operands, (), uses, f"offen {suffix}", data))

    def load_to_lds(
        self, address: Int, buffer: Reg, offset: Int, width: int, region: Hashable
    ) -> None:
        lanes, _ = self._address(offset, 1)  # an immediate would move the LDS address too
        base, constant = expr.split_constant(address)
        self.builder.salu("s_add_u32", M0, self.indices.get(base), constant)
        op, operands = isa.BUFFER_LOADS[width], (lanes, buffer, self._isa.no_offset)
        defs, uses = (self._region(region),), (lanes, buffer, M0)
        self.builder.emit(Inst(Kind.LOAD_TO_LDS, op, operands, defs, uses, "offen lds"))

    def lds_read(
        self, into: Any, address: Int, width: int, region: Hashable, transpose_bits: int = 0
    ) -> None:
        lanes, suffix = self._address(address, isa.LDS_OFFSET_LIMIT)
        op = isa.LDS_READS[width] + (f"_tr_b{transpose_bits}" if transpose_bits else "")
        uses = (lanes, self._region(region))
        self.builder.emit(Inst(Kind.LDS, op, (into, lanes), (into,), uses, suffix))

    def lds_write(self, data: Any, address: Int, width: int, region: Hashable) -> None:
        lanes, suffix = self._address(address, isa.LDS_OFFSET_LIMIT)
        operands = (lanes, self._storable(data))
        defs = (self._region(region),)
        self.builder.emit(Inst(Kind.LDS, isa.LDS_WRITES[width], operands, defs, operands, suffix))

    def arrive(self, counter: Any, count: Int) -> Int:
        builder, before = self.builder, new("v")
        zero, limit = builder.in_vgpr(0), builder.in_vgpr(self.indices.get(count - 1))
        for fence in self._isa.release:
            builder.emit(Inst(Kind.STORE, fence))
        set_lanes, lanes = isa.SET_LANES[self.target.wave_size]
        builder.emit(Inst(Kind.SALU, set_lanes, (lanes, 1), (EXEC,)))
        op, uses = "global_atomic_inc", (zero, limit, counter)
        builder.emit(Inst(Kind.ATOMIC, op, (before, *uses), (before,), uses, self._isa.returning))
        builder.emit(Inst(Kind.SALU, set_lanes, (lanes, -1), (EXEC,)))
        return expr.symbol(self.indices.first_lane(before), expr.INDEX_MAX)

    def acquire(self) -> None:
        for fence in self._isa.acquire:
            self.builder.emit(Inst(Kind.WAIT, fence))

    def readable(self, values: Sequence[Any]) -> list[Any]:
        if values[0].file != "a":
            return list(values)
        return self._arithmetic.copied(values, len(values[0]))

    def set(self, into: Any, words: Sequence[Any]) -> None:
        for i, word in enumerate(words):
            self.builder.move(into[i], word)

    def gather(self, bytes_: Sequence[Any], into: Any = None) -> Reg:
        words = [bytes_[i : i + 4] for i in range(0, len(bytes_), 4)]
        whole = [_whole_word(its) for its in words]
        if into is None and (adjacent := _adjacent(whole)):
            return adjacent
        into = into or new("v", len(words))
        for i, (word, its) in enumerate(zip(whole, words, strict=True)):
            if word:
                self.builder.move(into[i], word)
            elif into.file == "v":
                self._permute(into[i], its)
            else:
                self.builder.move(into[i], self._permute(new("v"), its))
        return into

    def multiply(
        self, instruction: MatrixInstruction, accumulator: Any, operands: Any, scales: Any
    ) -> None:
        op, suffix = instruction.mnemonic, instruction.modifiers
        uses = (*operands, accumulator)
        if scales:
            (a, a_byte), (b, b_byte) = scales
            selects = f"op_sel:[{a_byte % 2},{b_byte % 2},0]"
            selects += f" op_sel_hi:[{a_byte // 2},{b_byte // 2},0]"
            op, suffix, uses = instruction.scaled, f"{selects} {suffix}", (*uses, a, b)
        self.builder.emit(
            Inst(Kind.MATRIX, op, (accumulator, *uses), (accumulator,), uses, suffix, instruction)
        )

    def compute(self, op: str, dtype: DType, *operands: Any) -> list[Any]:
        return self._arithmetic.compute(op, dtype, *operands)

    def choose(self, test: str, dtype: DType, *operands: Any, result: DType) -> list[Any]:
        return self._arithmetic.choose(test, dtype, *operands, result=result)

    def convert(self, source: DType, dtype: DType, values: Any) -> list[Any]:
        return self._arithmetic.convert(source, dtype, values)

    def widen(self, dtype: DType, fields: Any) -> list[Any]:
        return self._arithmetic.widen(dtype, fields)

    def narrow(self, dtype: DType, values: Any) -> list[Any]:
        return self._arithmetic.narrow(dtype, values)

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
        immediate = constant % limit if constant > 0 else 0
        lanes = self.builder.in_vgpr(self.indices.get(base + (constant - immediate)))
        return lanes, f"offset:{immediate}" if immediate else ""

    def _storable(self, data: Reg) -> Reg:
        reachable = data.file == "a" and self.target.accumulators == "unified"
        return data if reachable else self.builder.in_vgpr(data)

    def _permute(self, into: Reg, bytes_: Sequence[Any]) -> Reg:
        """v_perm_b32 picks from two words, so more take a step for each half."""
        sources = list(dict.fromkeys(word for word, _ in bytes_))
        if len(sources) > 2:
            halves = [self._permute(new("v"), half) for half in (bytes_[:2], bytes_[2:])]
            return self._permute(into, [(halves[i // 2], i % 2) for i in range(len(bytes_))])
        picks = [4 * sources.index(word) + byte for word, byte in bytes_]
        selector = int.from_bytes(bytes(picks).ljust(4, bytes([_ZERO_BYTE])), "little")
        return self.builder.valu("v_perm_b32", into, sources[-1], sources[0], selector)


def _whole_word(bytes_: Sequence[Any]) -> Reg | None:
    word = bytes_[0][0]
    return word if all(its is word and byte == i for i, (its, byte) in enumerate(bytes_)) else None


def _adjacent(words: Sequence[Reg | None]) -> Reg | None:
    """The words as one operand, if they are adjacent VGPRs or AGPRs and start where a tuple may."""
    first = words[0]
    if first is None or first.file == "s" or (len(words) > 1 and first.start % 2):
        return None
    for i, word in enumerate(words):
        if word is None or word.var is not first.var or word.start != first.start + i:
            return None
    return first.var.slice(first.start, len(words))
