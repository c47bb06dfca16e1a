"""Links one object file to a code object.

What is loaded to the device is laid out as `ld.lld -shared` does it, byte for byte, which the tests
hold. Unlike lld it neither merges equal constants nor rewrites `.eh_frame`.
"""

import struct
from itertools import groupby

from rocroller.errors import Error
from rocroller.toolchain import object_file as elf
from rocroller.toolchain import relocations, symbol_tables
from rocroller.toolchain.object_file import (
    ALLOCATED,
    EXECUTABLE,
    WRITABLE,
    ObjectFile,
    Relocation,
    Section,
    Symbol,
)

_SEGMENT, _TAG = struct.Struct("<IIQQQQQQ"), struct.Struct("<QQ")
_ET_DYN, _PAGE, _SLOT_BYTES, _LARGEST_FILE = 3, 0x1000, 8, 2**30
_PT_LOAD, _PT_DYNAMIC, _PT_NOTE, _PT_PHDR = 1, 2, 4, 6
_PT_GNU_STACK, _PT_GNU_RELRO = 0x6474E551, 0x6474E552
_R, _W, _X = 4, 2, 1
_DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_RELA, _DT_RELASZ, _DT_RELAENT = range(4, 10)
_DT_STRSZ, _DT_SYMENT, _DT_GNU_HASH, _DT_RELACOUNT = 10, 11, 0x6FFFFEF5, 0x6FFFFFF9
_ARRAY_TAGS = {".init_array": (25, 27), ".fini_array": (26, 28)}  # of its address and its size
# A section such as `.text.name` joins the first of these that its name starts with.
_JOINED = (".text", ".rodata", ".data.rel.ro", ".data", ".bss", *_ARRAY_TAGS)
# Only the loader writes these.
_RELRO = (".data.rel.ro", *_ARRAY_TAGS, ".dynamic", ".got", ".relro_padding")
# The linker's own sections: kind, flags and alignment.
_TABLES = {
    ".dynsym": (elf.DYNSYM, ALLOCATED, 8),
    ".gnu.hash": (elf.GNU_HASH, ALLOCATED, 8),
    ".hash": (elf.HASH, ALLOCATED, 4),
    ".dynstr": (elf.STRTAB, ALLOCATED, 1),
    ".rela.dyn": (elf.RELA, ALLOCATED, 8),
    ".dynamic": (elf.DYNAMIC, ALLOCATED | WRITABLE, 8),
    ".got": (elf.PROGBITS, ALLOCATED | WRITABLE, 8),
    ".relro_padding": (elf.NOBITS, ALLOCATED | WRITABLE, 1),
    ".symtab": (elf.SYMTAB, 0, 8),
    ".shstrtab": (elf.STRTAB, 0, 1),
    ".strtab": (elf.STRTAB, 0, 1),
}
# The table that each refers to, and the size of its entries.
_LINKS = {
    elf.DYNSYM: (".dynstr", elf.SYMBOL.size),
    elf.GNU_HASH: (".dynsym", 0),
    elf.HASH: (".dynsym", 4),
    elf.RELA: (".dynsym", elf.RELOCATION.size),
    elf.DYNAMIC: (".dynstr", _TAG.size),
    elf.SYMTAB: (".strtab", elf.SYMBOL.size),
}


def link(source: ObjectFile) -> bytes:
    """Its code object. `source` is used up."""
    return _Linker(source).code_object()


class _Linker:
    def __init__(self, source: ObjectFile) -> None:
        self._source = source
        self._tables = {name: Section(name, *fields) for name, fields in _TABLES.items()}
        sections, got = _joined(source), self._tables[".got"]
        self._slots = _slots(sections, source.symbols)
        got.content += bytes(_SLOT_BYTES * len(self._slots))
        got.relocations += (
            Relocation(at, relocations.ABS64, s, 0) for s, at in self._slots.items()
        )
        self._for_loader = [
            (section, each)
            for section in (*sections, got)
            for each in section.relocations
            if relocations.is_for_loader(each, section)
        ]
        needed = {".got": self._slots, ".rela.dyn": self._for_loader}
        sections += [table for name, table in self._tables.items() if needed.get(name, True)]
        self._sections = sorted(sections, key=_rank)
        self._numbers = {section: number for number, section in enumerate(self._sections, 1)}
        self._locals = [each for each in source.symbols if not _is_exported(each)]
        self._exported = [each for each in source.symbols if _is_exported(each)]

    def code_object(self) -> bytes:
        # No table's size depends on an address, so a first draft settles the layout.
        self._write_tables()
        end = self._lay_out()
        if end > _LARGEST_FILE:
            raise Error("cannot link the kernel: its code object would take more than 1 GiB")
        self._write_tables()
        self._relocate()
        source, segments, table = self._source, self._segments(), _aligned(end, 8)
        counts = _SEGMENT.size, len(segments), elf.SECTION.size, len(self._sections) + 1
        image = bytearray(table)
        image[: elf.HEADER.size + _SEGMENT.size * len(segments)] = elf.HEADER.pack(
            *(source.identity, _ET_DYN, source.machine, 1, 0, elf.HEADER.size, table, source.flags),
            *(elf.HEADER.size, *counts, self._numbers[self._tables[".shstrtab"]]),
        ) + b"".join(segments)
        for section in self._sections:
            image[section.offset : section.offset + len(section.content)] = section.content
        return bytes(image) + self._section_headers()

    def _write_tables(self) -> None:
        count = len(self._exported)
        hashed = sorted(self._exported, key=lambda each: symbol_tables.gnu_bucket(each.name, count))
        names, everything = [each.name for each in hashed], [*self._locals, *self._exported]
        dynstr, dynstr_starts = symbol_tables.string_table(each.name for each in self._exported)
        strtab, strtab_starts = symbol_tables.string_table(each.name for each in everything)
        for name, content in {
            ".dynsym": self._symbol_table(hashed, dynstr_starts),
            ".gnu.hash": symbol_tables.gnu_hash_table(names),
            ".hash": symbol_tables.hash_table(names),
            ".dynstr": dynstr,
            ".rela.dyn": self._loader_relocations(hashed),
            ".symtab": self._symbol_table(everything, strtab_starts),
            ".shstrtab": self._section_names()[0],
            ".strtab": strtab,
        }.items():
            self._tables[name].content[:] = content
        self._tables[".dynamic"].content[:] = b"".join(_TAG.pack(*tag) for tag in self._tags())

    def _symbol_table(self, symbols: list[Symbol], starts: dict[bytes, int]) -> bytes:
        entries = [bytes(elf.SYMBOL.size)]
        for each in symbols:
            info = (each.binding if _is_exported(each) else elf.LOCAL) << 4 | each.kind
            number = self._numbers[each.section] if each.section else elf.ABSOLUTE
            place = number, each.address % 2**64, each.size
            entries.append(elf.SYMBOL.pack(starts[each.name], info, each.visibility, *place))
        return b"".join(entries)

    def _loader_relocations(self, hashed: list[Symbol]) -> bytes:
        """Those that only add the load address come first. The others name their symbol."""
        numbers = {symbol: number for number, symbol in enumerate(hashed, 1)}
        entries = [
            (section.address + offset, relocations.ABS64, numbers[symbol], addend)
            if _is_preemptible(symbol)
            else (section.address + offset, relocations.RELATIVE64, 0, symbol.address + addend)
            for section, (offset, _, symbol, addend) in self._for_loader
        ]
        entries.sort(key=lambda entry: (entry[2], entry[0]))
        return b"".join(elf.RELOCATION.pack(*entry) for entry in entries)

    def _tags(self) -> list[tuple[int, int]]:
        tables, tags = self._tables, []
        if self._for_loader:
            tags += [(_DT_RELA, tables[".rela.dyn"].address)]
            tags += [(_DT_RELASZ, tables[".rela.dyn"].size), (_DT_RELAENT, elf.RELOCATION.size)]
        if relative := sum(not _is_preemptible(each.symbol) for _, each in self._for_loader):
            tags += [(_DT_RELACOUNT, relative)]
        tags += [(_DT_SYMTAB, tables[".dynsym"].address), (_DT_SYMENT, elf.SYMBOL.size)]
        tags += [(_DT_STRTAB, tables[".dynstr"].address), (_DT_STRSZ, tables[".dynstr"].size)]
        tags += [(_DT_GNU_HASH, tables[".gnu.hash"].address), (_DT_HASH, tables[".hash"].address)]
        for each in self._sections:
            tags += zip(_ARRAY_TAGS.get(each.name, ()), (each.address, each.size), strict=False)
        return [*tags, (0, 0)]

    def _loads(self) -> list[list[Section]]:
        """The sections of each loaded segment."""
        loaded = [each for each in self._sections if each.flags & ALLOCATED]
        return [list(sections) for _, sections in groupby(loaded, _protection)]

    def _lay_out(self) -> int:
        """The file is packed. In memory each segment moves on to a new page. Returns the end."""
        address = end = elf.HEADER.size + _SEGMENT.size * len(self._segments())
        for number, sections in enumerate(self._loads()):
            if number:
                address = _aligned(address, _PAGE) + address % _PAGE
                address = _aligned(address, sections[0].alignment)
                end += (address - end) % _segment_alignment(sections)
            shift = address - end
            for section in sections:
                section.address = _aligned(address, section.alignment)
                address = section.address + section.size
                section.offset = end if section.kind == elf.NOBITS else section.address - shift
                end = section.offset + len(section.content)
        padding = self._tables[".relro_padding"]
        padding.zeros = -padding.address % _PAGE
        for section in self._sections:
            if not section.flags & ALLOCATED:
                section.offset = _aligned(end, section.alignment)
                end = section.offset + len(section.content)
        return end

    def _relocate(self) -> None:
        for section in self._sections:
            for each in section.relocations:
                if relocations.uses_slot(each):
                    slot = self._tables[".got"].address + self._slots[each.symbol]
                    relocations.apply(each, section, slot)
                elif not relocations.is_for_loader(each, section):
                    relocations.apply(each, section, each.symbol.address)

    def _segments(self) -> list[bytes]:
        loads = self._loads()
        loads[0].insert(0, Section("", elf.PROGBITS, ALLOCATED, 1))  # the file's own header
        relro = next(sections for sections in loads if self._tables[".dynamic"] in sections)
        notes = [each for each in loads[0] if each.kind == elf.NOTE]
        segments = [
            *(_segment(_PT_LOAD, _protection(s[0])[0], s, _segment_alignment(s)) for s in loads),
            _segment(_PT_DYNAMIC, _R | _W, [self._tables[".dynamic"]], 8),
            _segment(_PT_GNU_RELRO, _R, relro, 1),
            _SEGMENT.pack(_PT_GNU_STACK, _R | _W, 0, 0, 0, 0, 0, 0),
            *(
                _segment(_PT_NOTE, _R, list(sections), alignment)
                for alignment, sections in groupby(notes, lambda each: each.alignment)
            ),
        ]
        start, size = elf.HEADER.size, _SEGMENT.size * (len(segments) + 1)
        return [_SEGMENT.pack(_PT_PHDR, _R, start, start, start, size, size, 8), *segments]

    def _section_names(self) -> tuple[bytes, dict[bytes, int]]:
        return symbol_tables.string_table(each.name.encode() for each in self._sections)

    def _section_headers(self) -> bytes:
        starts, headers = self._section_names()[1], [bytes(elf.SECTION.size)]
        first_global = {elf.DYNSYM: 1, elf.SYMTAB: len(self._locals) + 1}
        for each in self._sections:
            table, entry_size = _LINKS.get(each.kind, ("", 0))
            link = self._numbers[self._tables[table]] if table else 0
            what = starts[each.name.encode()], each.kind, each.flags
            where = each.address, each.offset, each.size
            tail = link, first_global.get(each.kind, 0), each.alignment, entry_size
            headers.append(elf.SECTION.pack(*what, *where, *tail))
        return b"".join(headers)


def _joined(source: ObjectFile) -> list[Section]:
    """The sections of the result. Symbols and relocations move there with their own."""
    outputs: dict[str, Section] = {}
    moves: dict[Section | None, tuple[Section, int]] = {}
    symbols = {*source.symbols, *(r.symbol for each in source.sections for r in each.relocations)}
    in_use = {symbol.section for symbol in symbols}
    for section in (each for each in source.sections if each.size or each in in_use):
        name = next((n for n in _JOINED if f"{section.name}.".startswith(f"{n}.")), section.name)
        output = outputs.setdefault(name, Section(name, section.kind, 0, 1))
        output.flags |= section.flags & (ALLOCATED | WRITABLE | EXECUTABLE)
        output.alignment = max(output.alignment, section.alignment)
        start = _aligned(output.size, section.alignment)
        if section.kind == output.kind == elf.NOBITS:
            output.zeros = start + section.size
        elif elf.NOBITS in (section.kind, output.kind):
            raise Error(f"cannot link the kernel: only some of the sections of {name} are @nobits")
        else:
            output.content += bytes(start - output.size) + section.content
        moved = (r._replace(offset=start + r.offset) for r in relocations.checked(section))
        output.relocations += moved
        moves[section] = output, start
    for symbol in symbols:
        if symbol.section:
            symbol.section, start = moves[symbol.section]
            symbol.value += start
    return list(outputs.values())


def _slots(sections: list[Section], symbols: list[Symbol]) -> dict[Symbol, int]:
    """Each symbol's offset in the global offset table. The global ones come first."""
    uses = (each for section in sections for each in section.relocations)
    wanted = {each.symbol: None for each in uses if relocations.uses_slot(each)}
    first = [each for each in symbols if each in wanted and each.binding != elf.LOCAL]
    in_order = dict.fromkeys([*first, *wanted])
    return {symbol: _SLOT_BYTES * number for number, symbol in enumerate(in_order)}


def _rank(section: Section) -> tuple[int, ...]:
    """Read-only sections, with notes and tables first; code; data; and what is not loaded."""
    if not section.flags & ALLOCATED:
        return (4,)
    if section.flags & WRITABLE:
        return (
            3,
            not section.flags & EXECUTABLE,
            section.name not in _RELRO,
            section.kind == elf.NOBITS,
        )
    if section.flags & EXECUTABLE:
        return (2,)
    return 1, section.kind != elf.NOTE, section.name not in _TABLES, section.kind == elf.NOBITS


def _protection(section: Section) -> tuple[int, bool]:
    """Its segment's flags, and whether that becomes read-only once loaded."""
    flags = _R | _W * bool(section.flags & WRITABLE) | _X * bool(section.flags & EXECUTABLE)
    return flags, section.name in _RELRO


def _segment_alignment(sections: list[Section]) -> int:
    return max(_PAGE, *(each.alignment for each in sections))


def _segment(kind: int, flags: int, sections: list[Section], alignment: int) -> bytes:
    first, last = sections[0], sections[-1]
    stored = last.offset + len(last.content) - first.offset
    size = last.address + last.size - first.address
    place = first.offset, first.address, first.address
    return _SEGMENT.pack(kind, flags, *place, stored, size, alignment)


def _is_exported(symbol: Symbol) -> bool:
    return symbol.binding != elf.LOCAL and symbol.visibility in (elf.DEFAULT, elf.PROTECTED)


def _is_preemptible(symbol: Symbol) -> bool:
    """Whether the loader may bind it to another definition."""
    return symbol.binding != elf.LOCAL and symbol.visibility == elf.DEFAULT


def _aligned(offset: int, alignment: int) -> int:
    return offset + -offset % alignment
