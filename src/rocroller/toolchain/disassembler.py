"""A code object's machine code as text, from LLVM's library where it exists, else llvm-objdump."""

import atexit
import os
import re
import sys
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from rocroller.errors import Error
from rocroller.toolchain import llvm
from rocroller.toolchain.code_object import CodeObject, read_code_object

_DAMAGED = "the code object's machine code is damaged: LLVM cannot disassemble it"


class Disassembled(NamedTuple):
    """One instruction. `text` is empty for a word that is none. Branches count raw dwords."""

    address: int
    size: int
    text: str


def disassemble(code_object: bytes | CodeObject) -> list[Disassembled]:
    """Every instruction of the code object's text section, in address order."""
    if not isinstance(code_object, CodeObject):
        code_object = read_code_object(code_object)
    if _library() is None:
        return disassemble_with_objdump(code_object)
    address, instructions = code_object.text_address, []
    for item in _worker(os.getpid()).decode(code_object.arch, code_object.sections[address]):
        size, _, text = item.partition(" ")
        instructions.append(Disassembled(address, int(size), text))
        address += int(size)
    return instructions


def disassemble_with_objdump(code_object: CodeObject) -> list[Disassembled]:
    import tempfile

    program = llvm.find_program("llvm-objdump")
    if program is None:
        raise Error(
            "no disassembler found; run `pip install rocm-llvm-python` (Linux x86-64), "
            "or put the llvm-objdump of LLVM 20 or later on PATH"
        )
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "k.co")
        path.write_bytes(code_object.data)
        target = [f"--mcpu={code_object.arch}", f"--mattr={_features(code_object.arch)}"]
        done = llvm.run([program, "-d", "-z", *target, str(path)])
    if done.returncode:
        raise Error(_DAMAGED)
    listing, instructions = done.stdout.decode(errors="replace"), []
    for text, address, words in re.findall(r"\t(.*?) *// (\w+):((?: [0-9A-F]{8})+)", listing):
        if re.match(r"s_c?branch", text):  # objdump may print a label in place of the distance
            text = f"{text.split()[0]} {int(words[-4:], 16)}"
        text = "" if text.startswith(".") else " ".join(text.split())
        instructions.append(Disassembled(int(address, 16), 4 * len(words.split()), text))
    return instructions


def _features(chip: str) -> str:
    """From gfx11 on, an operand can be the upper half of a register, which LLVM must be told."""
    return "+real-true16" if chip.startswith(("gfx11", "gfx12")) else ""


@cache
def _library() -> Path | None:
    folder = llvm.package_folder("rocm")
    path = folder / "llvm" / "librocmllvm.so" if folder else None
    return path if path and path.is_file() else None


class _Worker:
    """One child process, kept for later calls: starting it costs more than a kernel's decoding."""

    def __init__(self) -> None:
        import subprocess

        script = Path(__file__).with_name("disassembler_worker.py")
        self._lock = threading.Lock()
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", str(script), str(_library())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        atexit.register(self._stop, os.getpid())

    def decode(self, chip: str, code: bytes) -> list[str]:
        requests, answers = self._process.stdin, self._process.stdout
        assert requests and answers
        answer = b""
        try:
            with self._lock, suppress(OSError, ValueError):
                requests.write(f"{chip} {_features(chip)} {code.hex()}\n".encode())
                requests.flush()
                answer = answers.readline()
        finally:
            if not answer.endswith(b"\n"):  # it crashed, or we were interrupted mid-answer
                self._stop(os.getpid())
                _worker.cache_clear()
        if not answer.endswith(b"\n"):
            failed_to_start = self._process.returncode == 1
            raise Error(f"cannot load {_library()}" if failed_to_start else _DAMAGED)
        return answer[:-1].decode(errors="replace").split("\t")

    def _stop(self, owner: int) -> None:
        if owner == os.getpid():
            with suppress(OSError), self._process:
                self._process.kill()


@cache
def _worker(_process_id: int) -> _Worker:
    """The worker of this process. A forked child must not share its parent's pipes."""
    return _Worker()
