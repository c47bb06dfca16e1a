"""The child process that runs LLVM's disassembler, which can crash on bytes that are not code.

It is started as a script with the library's path, and imports nothing of rocroller's. A request
is a line `CHIP FEATURES HEX`. The answer is a line with `SIZE TEXT` for each instruction,
separated by tabs.
"""

import ctypes
import os
import sys
from collections.abc import Iterator

_CANNOT_LOAD = 3
_LONGEST = 20  # bytes in an instruction
_THREE_SOURCES = (*range(0xD4, 0xD8), 0xCC)  # RDNA's top byte of VOP3 and of VOP3P


def _load(path: str) -> ctypes.CDLL:
    library, pointer, size = ctypes.CDLL(path), ctypes.c_void_p, ctypes.c_size_t
    for part in ("TargetInfo", "TargetMC", "Disassembler"):
        getattr(library, "LLVMInitializeAMDGPU" + part)()
    library.LLVMCreateDisasmCPUFeatures.restype = pointer
    library.LLVMCreateDisasmCPUFeatures.argtypes = [pointer] * 4 + [ctypes.c_int, pointer, pointer]
    library.LLVMDisasmInstruction.restype = size
    library.LLVMDisasmInstruction.argtypes = [pointer, pointer, size, size, pointer, size]
    return library


def _spellings(code: bytes, chip: bytes) -> Iterator[bytes]:
    """`code`, then `code` with unused sources cleared.

    For RDNA, newer assemblers fill the sources that a VOP3 or VOP3P instruction lacks with the
    constant 0. The hardware ignores those fields, but older disassemblers insist on zero bits.
    AMD's assembler for gfx1250 may put v0 there, and leaves the third bit of op_sel_hi clear.
    """
    yield code
    if chip == b"gfx1250" and code[3:4] == b"\xcc":
        code = code[:1] + bytes([code[1] | 0x40]) + code[2:]
        yield code
    if not chip.startswith(b"gfx9") and len(code) >= 8 and code[3] in _THREE_SOURCES:
        sources = int.from_bytes(code[4:8], "little")
        for shift in (18, 9):
            if (unused := sources >> shift & 0x1FF) not in (0x80, 0x100):
                return
            sources ^= unused << shift
            yield code[:4] + sources.to_bytes(4, "little") + code[8:]


def _decode(library: ctypes.CDLL, context: int, code: bytes, chip: bytes) -> Iterator[bytes]:
    text, place = ctypes.create_string_buffer(512), 0
    while place < len(code):
        for words in _spellings(code[place : place + _LONGEST], chip):
            if size := library.LLVMDisasmInstruction(context, words, len(words), place, text, 512):
                break
        yield b"%d %s" % (size, b" ".join(text.value.split())) if size else b"4 "
        place += size or 4


def _serve(path: str) -> None:
    try:
        library, contexts = _load(path), {}
    except (OSError, AttributeError):
        os._exit(_CANNOT_LOAD)  # at once, so that the status stands when the pipe closes
    for request in sys.stdin.buffer:
        chip, features, code = request.split(b" ")
        if chip not in contexts:
            create, triple = library.LLVMCreateDisasmCPUFeatures, b"amdgcn-amd-amdhsa"
            contexts[chip] = create(triple, chip, features, None, 0, None, None)
        answer = _decode(library, contexts[chip], bytes.fromhex(code.decode()), chip)
        sys.stdout.buffer.write(b"\t".join(answer) + b"\n")
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve(sys.argv[1])
