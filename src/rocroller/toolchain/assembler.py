"""Assembly text to a linked code object."""

import re
from functools import partial
from pathlib import Path

from rocroller.errors import Error
from rocroller.toolchain import library_assembler, line_table, linker, llvm, truncated_fields
from rocroller.toolchain.chips import CHIPS, parse_target
from rocroller.toolchain.object_file import ObjectFile, read_object_file

_FEATURE_OFF_OR_ON = re.compile(r"([\w-]+)([+-])")
# File, line, message, the faulty text, and the notes up to the next error.
_LOCATED_ERROR = re.compile(r"^(.+?):(\d+):\d+: error: (.*)\n(.*)((?:\n(?!.*: error: ).*)*)", re.M)
# Newer LLVMs, such as Triton's, spell the triple as `amdgpu9.42-amd-amdhsa-unknown`.
_TRIPLE = re.compile(r'((?:\.amdgcn_target|amdhsa\.target:)\s+["\']?)[\w.]+-amd-amdhsa-\w*-')


def assemble(text: str, arch: str, line_info: bool = False) -> bytes:
    """Assemble and link `text` for `arch`, such as `gfx942` or `gfx90a:sramecc+:xnack-`.

    `line_info` records each instruction's line in `text`, in place of any lines that a compiler
    put there.
    """
    return _assemble(text, *parse_target(arch), line_info)


def assemble_true16(text: str, arch: str) -> bytes:
    """The same for text whose 16-bit operands name half a register, as in `v0.h`."""
    chip, features = parse_target(arch)
    return _assemble(text, chip, [*features, "real-true16+"], line_info=False)


def assemble_generated(text: str, arch: str) -> bytes:
    """The same as `assemble`, but sooner, for text that the assembly back end has written."""
    chip, features = parse_target(arch)
    suits_library = not llvm.named_assembler() and truncated_fields.check_numbers(text, chip)
    if suits_library and (output := library_assembler.in_process(text, chip, _switches(features))):
        return linker.link(library_assembler.finished(output))
    return assemble(text, arch)  # which also words any error


def link(object_file: bytes) -> bytes:
    """The code object of an object file that another assembler has made."""
    return linker.link(read_object_file(object_file))


def description() -> str:
    """Which assembler is in use."""
    named = llvm.named_assembler()
    if not named and library_assembler.in_worker("", "gfx942", []):
        return "LLVM 22 (the library of rocm-llvm-python)"
    printed = llvm.run([*_program(named), "--version"]).stdout.decode(errors="replace")
    version = next((line.strip() for line in printed.splitlines() if "version" in line), "unknown")
    return f"{version} ({named or 'ziglang'})"


def _assemble(text: str, chip: str, features: list[str], line_info: bool) -> bytes:
    text, switches = _TRIPLE.sub(rf"\1{llvm.TRIPLE}--", text), _switches(features)
    if line_info:
        text = line_table.without_lines(text)
    object_file = partial(_object_file, chip=chip, switches=switches)
    try:
        assembled = object_file(line_table.with_own_lines(text) if line_info else text)
    except Error:
        if line_info:  # the same error, with the numbers of the user's lines
            object_file(text)
        raise
    if not truncated_fields.check_numbers(text, chip):
        truncated_fields.check_expressions(text, chip, object_file)
    return linker.link(assembled)


def _switches(features: list[str]) -> list[str]:
    return [_FEATURE_OFF_OR_ON.sub(r"\2\1", feature) for feature in features]


def _object_file(text: str, chip: str, switches: list[str]) -> ObjectFile:
    named = llvm.named_assembler()
    gap = library_assembler.gap(text, chip)
    if gap and not named and not llvm.zig():
        raise Error(
            f"cannot assemble for {chip}: the bundled LLVM does not assemble `{gap}` as LLVM 22 "
            "does; run `pip install ziglang`, or set ROCROLLER_ASSEMBLER=Subprocess to use your own"
        )
    outcome = None if named or gap else library_assembler.in_worker(text, chip, switches)
    if outcome is None:
        return read_object_file(_run_program(named, text, chip, switches))
    if not outcome.output:
        raise Error(f"cannot assemble for {chip}: {_first_error(outcome.messages, text)}")
    return library_assembler.finished(outcome.output)


def _program(named: str | None) -> list[str]:
    if named:
        return [named]
    if zig := llvm.zig():
        return [zig, "clang"]
    if llvm.library():
        raise Error(
            f"{llvm.library()} does not load; install the system's libz, libzstd and libstdc++, "
            "or run `pip install ziglang`"
        )
    raise Error("the assembler is missing; install rocroller again, or run `pip install ziglang`")


def _run_program(named: str | None, text: str, chip: str, switches: list[str]) -> bytes:
    """`named` is a clang or an llvm-mc. Without it, zig's clang runs."""
    import tempfile

    if named and "llvm-mc" in Path(named).name:
        flags = [f"-triple={llvm.TRIPLE}", f"-mcpu={chip}", "-filetype=obj"]
        flags += [f"-mattr={switch}" for switch in switches]
    else:  # -cc1as is clang's assembler itself; its driver would only add start-up time
        flags = ["-cc1as", "-triple", llvm.TRIPLE, "-target-cpu", chip, "-filetype", "obj"]
        flags += [word for switch in switches for word in ("-target-feature", switch)]
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "output")
        command = [*_program(named), *flags, "-", "-o", str(output)]
        done = llvm.run(command, text.encode(errors="replace"))
        # An LLVM that does not know the chip only warns, and assembles for another.
        is_known = b"not a recognized processor" not in done.stderr
        if not done.returncode and is_known and output.is_file():
            return output.read_bytes()
    complaint = _first_error(done.stderr.decode(errors="replace"), text)
    if not named:
        raise Error(f"cannot assemble for {chip}: {complaint}")
    found, needed = llvm.release(named), CHIPS[chip].first_llvm
    made_by = f"LLVM {found}" if found else "not an LLVM assembler"
    if found and found >= needed:
        raise Error(f"{named} ({made_by}) cannot assemble for {chip}: {complaint}")
    raise Error(
        f"{named} is {made_by}, but {chip} needs LLVM {needed} or later; unset "
        "ROCROLLER_ASSEMBLER and ROCROLLER_DEBUG_ASSEMBLER_PATH to use the bundled one"
    )


def _first_error(printed: str, text: str) -> str:
    if found := _LOCATED_ERROR.search(printed):
        return _located(found, text)
    if found := re.search(r"(?:error|LLVM ERROR): (.*)", printed):
        return found[1]
    if "bad_alloc" in printed:
        return "LLVM ran out of memory; is the count of a .fill or a .rept too large?"
    return printed.strip().partition("\n")[0] or "LLVM's process ended; is the disk or memory full?"


def _located(error: re.Match[str], text: str) -> str:
    """The user's own line, also where that only expands or includes the faulty one."""
    file, number, message, faulty, notes = error.groups()
    said = f"{message}: {faulty.strip()[:200]}".removesuffix(": ")
    if file == "<stdin>":
        return f"line {number}: {said}"
    # The expansions follow the error, the outermost last. The includes come before it.
    callers = re.findall(r"<stdin>:(\d+)", notes) or re.findall(r"<stdin>:(\d+)", error.string)[:1]
    if not callers:
        return f"{file}:{number}: {said}"
    caller = text.split("\n")[int(callers[-1]) - 1].strip()[:80]
    inside = f"the expansion of `{caller}`" if file == "<instantiation>" else f"{file}:{number}"
    return f"line {callers[-1]}, in {inside}: {said}"
