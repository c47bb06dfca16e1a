"""The child process that runs LLVM's disassembler, which can crash on bytes that are not code.

It is started as a script with the library's path, and imports nothing of rocroller's. A request
is a line `CHIP HEX`. The answer is a line of tab-separated `SIZE TEXT`, one per instruction.
"""

import ctypes
import sys
from collections.abc import Iterator


def _load(path: str) -> ctypes.CDLL:
    library, pointer, size = ctypes.CDLL(path), ctypes.c_void_p, ctypes.c_size_t
    for part in ("TargetInfo", "TargetMC", "Disassembler"):
        getattr(library, "LLVMInitializeAMDGPU" + part)()
    library.LLVMCreateDisasmCPU.restype = pointer
    library.LLVMCreateDisasmCPU.argtypes = [pointer] * 3 + [ctypes.c_int, pointer, pointer]
    library.LLVMDisasmInstruction.restype = size
    library.LLVMDisasmInstruction.argtypes = [pointer, pointer, size, size, pointer, size]
    return library


def _decode(library: ctypes.CDLL, context: int, code: bytes) -> Iterator[bytes]:
    source, text = ctypes.create_string_buffer(code), ctypes.create_string_buffer(512)
    start, place = ctypes.addressof(source), 0
    while place < len(code):
        size = library.LLVMDisasmInstruction(
            context, start + place, len(code) - place, place, text, len(text)
        )
        yield b"%d %s" % (size, b" ".join(text.value.split())) if size else b"4 "
        place += size or 4


def _serve(path: str) -> None:
    library, contexts = _load(path), {}
    for request in sys.stdin.buffer:
        chip, _, code = request.partition(b" ")
        if chip not in contexts:
            triple = b"amdgcn-amd-amdhsa"
            contexts[chip] = library.LLVMCreateDisasmCPU(triple, chip, None, 0, None, None)
        answer = _decode(library, contexts[chip], bytes.fromhex(code.decode()))
        sys.stdout.buffer.write(b"\t".join(answer) + b"\n")
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve(sys.argv[1])
