"""A code object's machine code as text, from LLVM's library where it loads, else llvm-objdump."""

import re
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

from rocroller.errors import Error
from rocroller.toolchain import llvm, long_instructions, worker
from rocroller.toolchain.code_object import CodeObject, read_code_object
from rocroller.toolchain.long_instructions import Disassembled

# In the `rocm` package: rocm-llvm-python's, and that of its successor rocm-bindings-compiler, which
# loads only where ROCm is installed.
_LIBRARIES = (llvm.LIBRARY, "bindings/llvm/libLLVM.so")
_DAMAGED = "the code object's machine code is damaged: LLVM cannot disassemble it"
_FULL_NUMBER = re.compile(r" /\*v.*?\*/")  # objdump's guess at a VGPR's bank


def disassemble(code_object: bytes | CodeObject) -> list[Disassembled]:
    """Every instruction of the code object's text section, in address order."""
    if not isinstance(code_object, CodeObject):
        code_object = read_code_object(code_object)
    return _listing(code_object, _with_library)


def disassemble_with_objdump(code_object: CodeObject) -> list[Disassembled]:
    return _listing(code_object, _with_objdump)


def _listing(
    code_object: CodeObject, decoder: Callable[[CodeObject, bytes], list[Disassembled]]
) -> list[Disassembled]:
    """`decoder` takes the code to decode in place of the object's own, and counts from 0."""
    start, decode = code_object.text_address, partial(decoder, code_object)
    code = code_object.sections[start]
    is_gfx1250 = code_object.arch == "gfx1250"
    listing = long_instructions.decoded(code, decode) if is_gfx1250 else decode(code)
    return [Disassembled(start + address, size, text) for address, size, text in listing]


def _with_library(code_object: CodeObject, code: bytes) -> list[Disassembled]:
    library, chip = _library(), code_object.arch
    answer = worker.ask(library, "disassemble", chip, _features(chip), code) if library else None
    if answer is None:
        return _with_objdump(code_object, code)
    if not answer.output:
        raise Error(_DAMAGED)
    address, instructions = 0, []
    for item in answer.output.decode(errors="replace").split("\t"):
        size, _, text = item.partition(" ")
        instructions.append(Disassembled(address, int(size), text))
        address += int(size)
    return instructions


def _with_objdump(code_object: CodeObject, code: bytes) -> list[Disassembled]:
    import tempfile

    program = llvm.find_program("llvm-objdump")
    if program is None:
        raise Error(
            "no disassembler found; run `pip install 'rocm-llvm-python>=7.2,<8'` (Linux x86-64), "
            "or put the llvm-objdump of LLVM 20 or later on PATH"
        )
    start = code_object.text_address
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "k.co")
        path.write_bytes(code_object.data.replace(code_object.sections[start], code, 1))
        target = [f"--mcpu={code_object.arch}", f"--mattr={_features(code_object.arch)}"]
        done = llvm.run([program, "-d", "-z", *target, str(path)])
    if done.returncode:
        raise _failure(done.returncode)
    listing, instructions = done.stdout.decode(errors="replace"), []
    for text, address, words in re.findall(r"\t(.*?) *// (\w+):((?: [0-9A-F]{8})+)", listing):
        if re.match(r"s_c?branch", text):  # objdump may print a label in place of the distance
            text = f"{text.split()[0]} {int(words[-4:], 16)}"
        text = "" if text.startswith(".") else " ".join(_FULL_NUMBER.sub("", text).split())
        instructions.append(Disassembled(int(address, 16) - start, 4 * len(words.split()), text))
    return instructions


def _features(chip: str) -> str:
    """From gfx11 on, an operand can be the upper half of a register, which LLVM must be told."""
    return "+real-true16" if chip.startswith(("gfx11", "gfx12")) else ""


@cache
def _library() -> Path | None:
    return llvm.package_file("rocm", *_LIBRARIES)


def _failure(status: int) -> Error:
    import signal

    if status < 0 and -status in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL):
        return Error("the disassembler was killed; is the memory full?")
    return Error(_DAMAGED)
