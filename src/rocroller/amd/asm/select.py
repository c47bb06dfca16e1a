"""The Wave of the assembly back end. To control and memory it adds the operations on data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, cast

from rocroller.amd.asm.arithmetic import AsmAlu, Into, Vector
from rocroller.amd.asm.builder import Operand
from rocroller.amd.asm.lanes import Lanes
from rocroller.amd.asm.memory import AsmMemory
from rocroller.amd.asm.mir import Inst, Kind, Reg, new
from rocroller.amd.wave import Field, Registers, Value
from rocroller.dtypes import DType, u32
from rocroller.target import MatrixInstruction, Target

_ZERO_BYTE = 0x0C  # v_perm_b32's selector for it


class AmdWave(AsmMemory):
    def __init__(self, target: Target, block: tuple[int, int, int]) -> None:
        super().__init__(target, block)
        self._arithmetic = AsmAlu(self.builder)
        self._lanes = Lanes(self.builder, self.indices, self.lane)
        self.converts_scaled_pairs = "scaled_conversions" in target.traits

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

    def _permute(self, into: Reg, bytes_: Sequence[Field]) -> Reg:
        """v_perm_b32 picks from two words, so more take a step for each half."""
        sources = list(dict.fromkeys(cast(Reg, word) for word, _ in bytes_))
        if len(sources) > 2:
            halves = [self._permute(new("v"), half) for half in (bytes_[:2], bytes_[2:])]
            return self._permute(into, [Field(halves[i // 2], i % 2) for i in range(len(bytes_))])
        picks = [4 * sources.index(cast(Reg, word)) + byte for word, byte in bytes_]
        selector = int.from_bytes(bytes(picks).ljust(4, bytes([_ZERO_BYTE])), "little")
        return self.builder.valu("v_perm_b32", into, sources[-1], sources[0], selector)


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
