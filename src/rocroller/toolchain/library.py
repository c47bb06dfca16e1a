"""LLVM's library, through its C interface.

Bytes that are not code can crash it, and some directives end its process. So whatever rocroller did
not write itself goes to a child (`worker.py`), which runs this file as a script. That is why it
imports nothing of rocroller's.
"""

import ctypes
import marshal
import os
import sys
from collections.abc import Callable, Iterator
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from functools import cache

_OBJECT_FILE = 1  # LLVMObjectFile
_TRIPLE = b"amdgcn-amd-amdhsa"
_SEVERITIES = (b"error", b"warning", b"remark", b"note")
_MOST_MESSAGES, _MOST_BYTES = 100, 2**31
_LONGEST = 20  # bytes in an instruction
_THREE_SOURCES = (*range(0xD4, 0xD8), 0xCC)  # RDNA's top byte of VOP3 and of VOP3P
_Handler = ctypes.PYFUNCTYPE(None, c_void_p, c_void_p)
_SIGNATURES = {  # the result, then the arguments
    "GetTargetFromTriple": (c_int, c_char_p, c_void_p, c_void_p),
    "CreateTargetMachine": (c_void_p, c_void_p, c_char_p, c_char_p, c_char_p, c_int, c_int, c_int),
    "DisposeTargetMachine": (None, c_void_p),
    "ContextCreate": (c_void_p,),
    "ContextSetDiagnosticHandler": (None, c_void_p, _Handler, c_void_p),
    "ContextDispose": (None, c_void_p),
    "GetDiagInfoSeverity": (c_int, c_void_p),
    "GetDiagInfoDescription": (c_char_p, c_void_p),
    "ModuleCreateWithNameInContext": (c_void_p, c_char_p, c_void_p),
    "SetTarget": (None, c_void_p, c_char_p),
    "SetModuleInlineAsm2": (None, c_void_p, c_char_p, c_size_t),
    "TargetMachineEmitToMemoryBuffer": (c_int, c_void_p, c_void_p, c_int, c_void_p, c_void_p),
    "GetBufferStart": (c_void_p, c_void_p),
    "GetBufferSize": (c_size_t, c_void_p),
    "DisposeMemoryBuffer": (None, c_void_p),
    "CreateDisasmCPUFeatures": (c_void_p, *[c_char_p] * 3, c_void_p, c_int, c_void_p, c_void_p),
    "DisasmInstruction": (c_size_t, c_void_p, c_char_p, c_size_t, c_size_t, c_void_p, c_size_t),
}


@cache
def load(path: str) -> ctypes.PyDLL | None:
    """Its calls keep the GIL, so that no other thread can fork while LLVM holds a lock."""
    try:
        library = ctypes.PyDLL(path)
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(library, f"LLVM{name}")
            function.restype, function.argtypes = result, arguments
        for part in ("TargetInfo", "Target", "TargetMC", "AsmPrinter", "AsmParser", "Disassembler"):
            getattr(library, f"LLVMInitializeAMDGPU{part}")()
    except (OSError, AttributeError):
        return None
    return library


def emit(
    library: ctypes.PyDLL,
    on_message: Callable[[int, None], object],
    text: bytes,
    chip: bytes,
    features: bytes,
) -> bytes:
    """The C interface has no assembler, but it assembles the inline assembly of an empty module."""
    target, buffer, message = c_void_p(), c_void_p(), c_void_p()
    library.LLVMGetTargetFromTriple(_TRIPLE, byref(target), byref(message))
    handler = _Handler(on_message)
    machine = library.LLVMCreateTargetMachine(target, _TRIPLE, chip, features, 0, 0, 0)
    context = library.LLVMContextCreate()
    try:
        library.LLVMContextSetDiagnosticHandler(context, handler, None)
        module = library.LLVMModuleCreateWithNameInContext(b"", context)
        library.LLVMSetTarget(module, _TRIPLE)
        library.LLVMSetModuleInlineAsm2(module, text, len(text))
        write = library.LLVMTargetMachineEmitToMemoryBuffer
        write(machine, module, _OBJECT_FILE, byref(message), byref(buffer))
        return ctypes.string_at(
            library.LLVMGetBufferStart(buffer), library.LLVMGetBufferSize(buffer)
        )
    finally:
        library.LLVMDisposeMemoryBuffer(buffer)
        library.LLVMContextDispose(context)  # and its module
        library.LLVMDisposeTargetMachine(machine)


def _assemble(library: ctypes.PyDLL, *request: bytes) -> bytes:
    """Empty after an error. Messages go to stderr, in the form that llvm-mc gives them."""
    severities: list[bytes] = []

    def report(message: int, _: None) -> None:
        severity = _SEVERITIES[library.LLVMGetDiagInfoSeverity(message)]
        if severity != b"warning" and severities.count(b"error") < _MOST_MESSAGES:
            severities.append(severity)
            place, _, words = library.LLVMGetDiagInfoDescription(message).partition(b": ")
            os.write(2, b"%s: %s: %s\n" % (place, severity, words.rstrip()))

    output = emit(library, report, *request)
    return b"" if b"error" in severities else output


def _disassemble(library: ctypes.PyDLL, code: bytes, chip: bytes, features: bytes) -> bytes:
    """`SIZE TEXT` for each instruction, separated by tabs."""
    context = _disassembler(library, chip, features)
    text, place, items = ctypes.create_string_buffer(512), 0, []
    while place < len(code):
        for words in _spellings(code[place : place + _LONGEST], chip):
            if size := library.LLVMDisasmInstruction(context, words, len(words), place, text, 512):
                break
        items.append(b"%d %s" % (size, b" ".join(text.value.split())) if size else b"4 ")
        place += size or 4
    return b"\t".join(items)


@cache
def _disassembler(library: ctypes.PyDLL, chip: bytes, features: bytes) -> int:
    return int(library.LLVMCreateDisasmCPUFeatures(_TRIPLE, chip, features, None, 0, None, None))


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


def _serve(path: str) -> None:
    """Answer each request with bytes, or with None if the library does not load."""
    import resource
    import signal

    # The text can name the standard streams, as `.print` does, so the pipes move elsewhere.
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    for stream in (0, 1):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    if resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_AS, (_MOST_BYTES, _MOST_BYTES))
    services: dict[str, Callable[..., bytes]] = {"assemble": _assemble, "disassemble": _disassemble}
    library = load(path)
    while requests.peek():
        service, folder, seconds, arguments = marshal.load(requests)
        os.chdir(folder)
        signal.alarm(seconds)
        marshal.dump(library and services[service](library, *arguments), answers)
        signal.alarm(0)
        answers.flush()


if __name__ == "__main__":
    _serve(sys.argv[1])
