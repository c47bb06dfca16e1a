"""An assembler's output, which is an ELF file that is not yet linked."""

import struct
from dataclasses import dataclass, field
from typing import NamedTuple

from rocroller.errors import Error

HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
SECTION, SYMBOL = struct.Struct("<IIQQQQIIQQ"), struct.Struct("<IBBHQQ")
RELOCATION = struct.Struct("<QIIq")
PROGBITS, SYMTAB, STRTAB, RELA, HASH, DYNAMIC, NOTE, NOBITS = range(1, 9)
DYNSYM, INIT_ARRAY, FINI_ARRAY, GNU_HASH = 11, 14, 15, 0x6FFFFFF6
WRITABLE, ALLOCATED, EXECUTABLE = 1, 2, 4
LOCAL, GLOBAL, WEAK = range(3)
DEFAULT, INTERNAL, HIDDEN, PROTECTED = range(4)
UNDEFINED, ABSOLUTE, _COMMON, _IN_LDS = 0, 0xFFF1, 0xFFF2, 0xFF00
_OF_SECTION = 3  # STT_SECTION
_CONTENTS = (PROGBITS, NOTE, NOBITS, INIT_ARRAY, FINI_ARRAY)


@dataclass(eq=False)
class Section:
    name: str
    kind: int
    flags: int
    alignment: int
    content: bytearray = field(default_factory=bytearray)
    zeros: int = 0  # after the content, and not stored in the file
    relocations: list["Relocation"] = field(default_factory=list)
    # The linker gives these.
    address: int = 0
    offset: int = 0

    @property
    def size(self) -> int:
        return len(self.content) + self.zeros


@dataclass(eq=False)
class Symbol:
    name: bytes
    binding: int
    kind: int
    visibility: int
    section: Section | None
    value: int
    size: int
    is_defined: bool = True

    @property
    def address(self) -> int:
        return self.value + (self.section.address if self.section else 0)


class Relocation(NamedTuple):
    offset: int
    kind: int
    symbol: Symbol
    addend: int


@dataclass
class ObjectFile:
    identity: bytearray  # e_ident
    machine: int
    flags: int
    sections: list[Section]
    symbols: list[Symbol]  # those with a name and a definition


def read_object_file(data: bytes) -> ObjectFile:
    try:
        return _read(data)
    except (struct.error, LookupError, ValueError):
        raise Error("the assembler's output is not an object file; is the disk full?") from None


def _read(data: bytes) -> ObjectFile:
    identity, _, machine, _, _, _, table, flags, *_, count, names_at = HEADER.unpack_from(data)
    headers = list(SECTION.iter_unpack(data[table : table + count * SECTION.size]))
    contents = [data[start : start + size] for _, _, _, _, start, size, *_ in headers]
    sections: dict[int, Section] = {}
    symbols: list[Symbol] = []
    for number, (name, kind, its_flags, _, _, size, _, _, alignment, _) in enumerate(headers):
        if kind in _CONTENTS or its_flags & ALLOCATED:
            title = _string(contents[names_at], name).decode(errors="replace")
            stored = bytearray(b"" if kind == NOBITS else contents[number])
            zeros = size - len(stored)
            sections[number] = Section(title, kind, its_flags, alignment or 1, stored, zeros)
    for (_, kind, *_, link, _, _, _), content in zip(headers, contents, strict=True):
        if kind == SYMTAB:
            entries = SYMBOL.iter_unpack(content)
            symbols = [_symbol(entry, contents[link], sections) for entry in entries]
    for (_, kind, *_, subject, _, _), content in zip(headers, contents, strict=True):
        if kind == RELA and subject in sections:
            sections[subject].relocations = [
                Relocation(offset, its_kind, symbols[symbol], addend)
                for offset, its_kind, symbol, addend in RELOCATION.iter_unpack(content)
            ]
    named = [each for each in symbols if each.name and each.is_defined and each.kind != _OF_SECTION]
    return ObjectFile(bytearray(identity), machine, flags, list(sections.values()), named)


def _symbol(entry: tuple[int, ...], strings: bytes, sections: dict[int, Section]) -> Symbol:
    """A common symbol adds a section of its own to `sections`."""
    start, info, other, number, value, size = entry
    name = _string(strings, start)
    if number == _COMMON:  # its value is its alignment
        number, zeros = -len(sections), Section(".bss", NOBITS, ALLOCATED | WRITABLE, value or 1)
        sections[number], zeros.zeros, value = zeros, size, 0
    is_defined = number not in (UNDEFINED, _IN_LDS) or not name
    section = sections.get(number)
    return Symbol(name, info >> 4, info & 15, other & 3, section, value, size, is_defined)


def _string(table: bytes, start: int) -> bytes:
    return table[start : table.index(0, start)]
