"""Reading a linked AMDGPU code object: its target, kernels, descriptors and metadata.

The few ELF tables needed are unpacked directly. This is on the path of loading a cached kernel,
and importing an ELF library would take far longer than the reading does.
"""

import struct
from typing import Any, NamedTuple

from rocroller.errors import Error
from rocroller.toolchain.chips import target_of

_EM_AMDGPU, _ET_DYN = 224, 3
_SYMTAB, _NOTE, _NOBITS, _DYNSYM = 2, 7, 8, 11
_ALLOCATED, _EXECUTABLE = 2, 4
_NT_AMDGPU_METADATA = 32


class Descriptor(NamedTuple):
    """The 64 bytes from which the hardware launches a kernel (LLVM's AMDGPUUsage)."""

    lds_bytes: int
    private_bytes: int
    kernarg_bytes: int
    entry_offset: int
    rsrc3: int
    rsrc1: int
    rsrc2: int
    properties: int
    kernarg_preload: int


class KernelSymbol(NamedTuple):
    """One kernel. `metadata` is its entry in `amdhsa.kernels`, with keys such as `.args`."""

    name: str
    metadata: dict[str, Any]
    descriptor: Descriptor
    address: int
    code: bytes


class CodeObject(NamedTuple):
    """A code object. `sections` holds what is loaded to the device, by address."""

    target: str
    kernels: dict[str, KernelSymbol]
    metadata: dict[str, Any]
    sections: dict[int, bytes]
    text_address: int
    data: bytes

    @property
    def arch(self) -> str:
        """The chip, without features."""
        return self.target.partition(":")[0]

    def kernel(self, name: str | None = None) -> KernelSymbol:
        """The kernel called `name`, or the only one."""
        if name is None and len(self.kernels) == 1:
            return next(iter(self.kernels.values()))
        if not isinstance(name, str) or name not in self.kernels:
            problem = "several kernels" if name is None else f"no kernel {name!r}"
            raise Error(f"the code object has {problem}; name one of {', '.join(self.kernels)}")
        return self.kernels[name]


class _Section(NamedTuple):
    kind: int
    flags: int
    address: int
    link: int
    content: bytes


def read_code_object(data: bytes) -> CodeObject:
    """Read a code object, or say in one line why `data` is not one."""
    if not isinstance(data, bytes | bytearray | memoryview):
        raise Error(f"a code object is bytes, not {type(data).__name__}; read or assemble it first")
    data = bytes(data)
    if data.startswith((b"__CLANG_OFFLOAD_BUNDLE__", b"CCOB")):
        raise Error("this is an offload bundle; unpack it with clang-offload-bundler --unbundle")
    if not data.startswith(b"\x7fELF"):
        raise Error("not a code object: it does not start as an ELF file does")
    try:
        return _read(data)
    except (struct.error, ValueError, LookupError, TypeError, AttributeError, OverflowError):
        raise Error("the code object is truncated or damaged; build or copy it again") from None


def _read(data: bytes) -> CodeObject:
    kind, machine, table, flags, count = struct.unpack_from("<16xHH20xQI8xH2x", data)
    if machine != _EM_AMDGPU:
        raise Error(f"not an AMD GPU code object: the ELF file is for machine {machine}")
    if kind != _ET_DYN:
        raise Error("the code object is not linked; link it with `ld.lld -shared`")
    target = target_of(flags)
    sections = [_section(data, table + 64 * index) for index in range(count)]
    loaded = [section for section in sections if section.flags & _ALLOCATED and section.content]
    metadata = _metadata(sections)
    by_symbol = {entry[".symbol"]: entry for entry in metadata.get("amdhsa.kernels") or ()}
    symbols = _symbols(sections)
    kernels = {}
    for symbol, (address, _) in symbols.items():
        if not symbol.endswith(".kd"):
            continue
        name = symbol.removesuffix(".kd")
        descriptor = Descriptor(*struct.unpack_from("<3I4xq20x3I2H4x", _from(loaded, address)))
        entry = address + descriptor.entry_offset
        size = symbols.get(name, (0, 0))[1] or None
        code = _from([each for each in loaded if each.flags & _EXECUTABLE], entry)[:size]
        kernels[name] = KernelSymbol(name, by_symbol.get(symbol, {}), descriptor, entry, code)
    if not kernels:
        raise Error("the code object holds no kernel; declare one with .amdhsa_kernel")
    text = next(section.address for section in loaded if section.flags & _EXECUTABLE)
    contents = {section.address: section.content for section in loaded}
    return CodeObject(target, kernels, metadata, contents, text, data)


def _section(data: bytes, header: int) -> _Section:
    kind, flags, address, start, size, link = struct.unpack_from("<4xI4QI20x", data, header)
    if kind == _NOBITS:
        size = 0
    if start + size > len(data):
        raise ValueError("a section runs past the end of the file")
    return _Section(kind, flags, address, link, data[start : start + size])


def _from(sections: list[_Section], address: int) -> bytes:
    """The bytes from `address` to the end of its section."""
    for section in sections:
        if 0 <= address - section.address < len(section.content):
            return section.content[address - section.address :]
    raise ValueError("an address lies in no section")


def _symbols(sections: list[_Section]) -> dict[str, tuple[int, int]]:
    """Each symbol's address and size."""
    symbols = {}
    for table in sections:
        if table.kind in (_SYMTAB, _DYNSYM):
            names = sections[table.link].content
            for start, address, size in struct.iter_unpack("<I4xQQ", table.content):
                symbols[names[start : names.index(0, start)].decode()] = (address, size)
    return symbols


def _metadata(sections: list[_Section]) -> dict[str, Any]:
    import msgpack

    for notes in (section.content for section in sections if section.kind == _NOTE):
        place = 0
        while place < len(notes):
            name_size, size, kind = struct.unpack_from("<3I", notes, place)
            start = place + 12 + (name_size + 3 & ~3)
            if kind == _NT_AMDGPU_METADATA:
                return dict(msgpack.unpackb(notes[start : start + size]))
            place = start + (size + 3 & ~3)
    return {}
