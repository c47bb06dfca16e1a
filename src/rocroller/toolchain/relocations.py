"""AMDGPU's relocations, from "Relocation Records" in LLVM's AMDGPUUsage."""

from typing import NamedTuple

from rocroller.errors import Error
from rocroller.toolchain.object_file import ALLOCATED, WEAK, WRITABLE, Relocation, Section

ABS64, RELATIVE64 = 3, 13
_NONE, _REL16 = 0, 14


class _Formula(NamedTuple):
    size: int  # of the field, in bytes
    shift: int = 0
    is_relative: bool = True  # to the field's own address
    uses_slot: bool = False  # in the global offset table, in place of the symbol's address


_FORMULAS = {
    1: _Formula(4, is_relative=False),  # ABS32_LO
    2: _Formula(4, 32, is_relative=False),  # ABS32_HI
    ABS64: _Formula(8, is_relative=False),
    4: _Formula(4),  # REL32
    5: _Formula(8),  # REL64
    6: _Formula(4, is_relative=False),  # ABS32
    7: _Formula(4, uses_slot=True),  # GOTPCREL
    8: _Formula(4, uses_slot=True),  # GOTPCREL32_LO
    9: _Formula(4, 32, uses_slot=True),  # GOTPCREL32_HI
    10: _Formula(4),  # REL32_LO
    11: _Formula(4, 32),  # REL32_HI
    _REL16: _Formula(2),
}


def checked(section: Section) -> list[Relocation]:
    """Its relocations. One that neither we nor the loader can apply is an error."""
    relocations = [each for each in section.relocations if each.kind != _NONE]
    for each in relocations:
        name, formula = _name(each), _FORMULAS.get(each.kind)
        is_direct = formula and formula.is_relative and not formula.uses_slot  # so cannot be null
        if not each.symbol.is_defined and (each.symbol.binding != WEAK or is_direct):
            raise _refusal(f"undefined symbol: {name}")
        if formula is None or each.offset + formula.size > len(section.content):
            raise _refusal(f"cannot apply a relocation of type {each.kind} to {name}")
        if is_for_loader(each, section) and not (each.kind == ABS64 and section.flags & WRITABLE):
            raise _refusal(
                f"the address of {name} is not known until it is loaded; use @rel32@lo and "
                "@rel32@hi, or a .quad in a writable section"
            )
    return relocations


def uses_slot(relocation: Relocation) -> bool:
    return _FORMULAS[relocation.kind].uses_slot


def is_for_loader(relocation: Relocation, section: Section) -> bool:
    """Whether its value depends on where the code object is loaded."""
    is_absolute = not _FORMULAS[relocation.kind].is_relative
    return bool(is_absolute and relocation.symbol.section and section.flags & ALLOCATED)


def apply(relocation: Relocation, section: Section, address: int) -> None:
    """`address` is that of its symbol, or of the symbol's slot."""
    offset, kind, _, addend = relocation
    size, shift, is_relative, _ = _FORMULAS[kind]
    value = address + addend - (section.address + offset if is_relative else 0)
    if kind == _REL16:  # a branch counts words from the next instruction
        value = (value - 4) // 4
        if not -(2**15) <= value < 2**15:
            raise _refusal(f"{_name(relocation)} is too far for a branch")
    field = (value >> shift) % 2 ** (8 * size)
    section.content[offset : offset + size] = field.to_bytes(size, "little")


def _name(relocation: Relocation) -> str:
    symbol = relocation.symbol
    place = f"a label in {symbol.section.name}" if symbol.section else "a constant"
    return symbol.name.decode(errors="replace") or place


def _refusal(reason: str) -> Error:
    return Error(f"cannot link the kernel: {reason}")
