"""Finding LLVM: the library that Linux x86-64 installs, zig elsewhere, or the user's own."""

import os
import re
import sys
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from rocroller import settings
from rocroller.errors import Error

if TYPE_CHECKING:
    from subprocess import CompletedProcess

TRIPLE = "amdgcn-amd-amdhsa"
LIBRARY = "llvm/librocmllvm.so"  # bound to its own symbols, so another LLVM can be loaded too
TIME_LIMIT_SECONDS = 120


def package_file(package: str, *names: str) -> Path | None:
    """The first of these files that a package has installed.

    Python's finder would not do: it stops at any script or folder that is also called `rocm`.
    """
    paths = (Path(entry, package, name) for entry in sys.path for name in names)
    return next((path.absolute() for path in paths if os.path.isfile(path)), None)


@cache
def library() -> Path | None:
    return package_file("rocm", LIBRARY)


@cache
def zig() -> str | None:
    program = package_file("ziglang", "zig.exe" if os.name == "nt" else "zig")
    return str(program) if program else None


def named_assembler() -> str | None:
    """The clang or llvm-mc that the settings ask for in place of the bundled LLVM."""
    named = str(settings.get("debug_assembler_path") or "")
    if not named and str(settings.get("assembler")).lower() != "subprocess":
        return None
    if assembler := named or find_program("amdclang", "clang", "llvm-mc"):
        return assembler
    raise Error(
        "ROCROLLER_ASSEMBLER=Subprocess found no amdclang, clang or llvm-mc in ROCm or on "
        "PATH; name one in ROCROLLER_DEBUG_ASSEMBLER_PATH, or unset it to use the bundled LLVM"
    )


def find_program(*names: str) -> str | None:
    """One of `names`: ROCm's, else the newest on PATH such as `clang-22`, else a plain one."""
    import shutil

    rocm = Path(os.environ.get("ROCM_PATH", "/opt/rocm"))
    in_rocm = [str(rocm / folder / name) for name in names for folder in ("llvm/bin", "bin")]
    versioned = [f"{name}-{release}" for release in range(30, 19, -1) for name in names]
    return next(filter(None, map(shutil.which, [*in_rocm, *versioned, *names])), None)


def release(program: str) -> int | None:
    """A program's major LLVM version, whichever vendor's name comes before it."""
    printed = run([program, "--version"]).stdout.decode(errors="replace")
    found = re.search(r"(?:clang|LLVM) version (\d+)", printed)
    return int(found[1]) if found else None


def run(command: list[str], feed: bytes = b"") -> "CompletedProcess[bytes]":
    import subprocess

    try:
        return subprocess.run(
            command,
            input=feed,
            capture_output=True,
            timeout=TIME_LIMIT_SECONDS,
            start_new_session=True,  # Ctrl-C is the caller's to handle; `run` then ends the child
        )
    except subprocess.TimeoutExpired:
        raise Error(f"{command[0]} did not finish in {TIME_LIMIT_SECONDS} s") from None
    except OSError as error:
        raise Error(f"cannot run {command[0]}: {(error.strerror or '').lower()}") from None
