"""Elements of any type in registers: a `Value` if the type is wide, else a `Field`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

from rocroller.amd.wave import Field, Registers, Wave, bytes_of
from rocroller.dtypes import DType
from rocroller.target import MatrixInstruction


def unpacked(dtype: DType, registers: Registers, count: int | None = None) -> list[Any]:
    """The elements that lie side by side in `registers`, or the first `count`."""
    size = dtype.bits // 8
    starts = range(0, 4 * len(registers) if count is None else count * size, size)
    if size < 4:
        return [Field(registers[at // 4], at % 4) for at in starts]
    return [registers[at // 4 : (at + size) // 4] for at in starts]


def packed(
    wave: Wave, dtype: DType, elements: Sequence[Any], into: Registers | None = None
) -> Registers:
    """The inverse of `unpacked`."""
    if dtype.bits < 32:
        size = dtype.bits // 8
        bytes_ = [Field(word, at + i) for word, at in elements for i in range(size)]
        return wave.gather(bytes_, into)
    if any(isinstance(element, int) for element in elements):
        elements = wave.compute("copy", dtype, elements)
    return wave.gather([byte for element in elements for byte in bytes_of(element)], into)


def as_factor(wave: Wave, instruction: MatrixInstruction, bytes_: Sequence[Field]) -> Registers:
    """A lane's bytes of A or B, as the instruction takes them."""
    if instruction.widens:
        return cast(Registers, wave.widen(instruction.a, bytes_[:1])[0])
    return wave.gather(bytes_)


def accumulate(wave: Wave, dtype: DType, total: Registers, addend: Registers) -> None:
    """`total += addend`, element by element."""
    terms = [unpacked(dtype, registers) for registers in (total, addend)]
    if dtype is dtype.wide:
        wave.compute("add", dtype, *terms, into=terms[0])
    else:
        sums = wave.compute("add", dtype.wide, *(wave.widen(dtype, term) for term in terms))
        packed(wave, dtype, wave.narrow(dtype, sums), total)
