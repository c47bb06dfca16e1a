"""Assembly text to a linked code object."""

import re
from pathlib import Path

from rocroller.errors import Error
from rocroller.toolchain import linker, llvm
from rocroller.toolchain.chips import CHIPS, parse_target

_FEATURE_OFF_OR_ON = re.compile(r"([\w-]+)([+-])")
# File, line, message, the faulty text, and the notes up to the next error.
_LOCATED_ERROR = re.compile(r"^(.+?):(\d+):\d+: error: (.*)\n(.*)((?:\n(?!.*: error: ).*)*)", re.M)

# Fields whose high bits LLVM drops without a word: the pattern, a name, and the largest value
# before gfx12 and from gfx12 on. Each pattern opens with a literal, which keeps the search fast.
_TRUNCATED = (
    (r"buffer_[^\n;/]*\boffset: *([^\n;/]+)", "a buffer offset", 0xFFF, 0x7FFFFF),
    (r"s_nop[ \t]+([^\n;/]+)", "s_nop's count", 15, 127),
)
_PLAIN_NUMBER = re.compile(r"(0x[0-9a-fA-F]+|[1-9]\d*|0)(\s+[a-z].*|\s*)")
# Newer LLVMs, such as Triton's, spell the triple as `amdgpu9.42-amd-amdhsa-unknown`.
_TRIPLE = re.compile(r'((?:\.amdgcn_target|amdhsa\.target:)\s+["\']?)[\w.]+-amd-amdhsa-\w*-')
# A compiler's own line directives, and each of its DWARF sections up to whatever follows.
_DEBUG_INFORMATION = re.compile(
    r"^[ \t]*\.(loc|file)[ \t].*|^[ \t]*\.section[ \t]+\"?\.debug_.*"
    r"(\n(?![ \t]*\.(section|text|data|rodata|amdgpu_metadata)\b).*)*",
    re.MULTILINE,
)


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


def _assemble(text: str, chip: str, features: list[str], line_info: bool) -> bytes:
    import tempfile

    text = _TRIPLE.sub(rf"\1{llvm.TRIPLE}--", text)
    if line_info:
        text = _DEBUG_INFORMATION.sub(lambda found: "\n" * found[0].count("\n"), text)
    tools = llvm.chosen_tools()
    command = _command(tools, chip, features)
    extra = ["-g"] if tools.is_llvm_mc else ["-debug-info-kind=limited", "-dwarf-version=4"]
    with tempfile.TemporaryDirectory() as folder:
        compiled, linked = Path(folder, "k.o"), Path(folder, "k.co")
        output = ["-filetype=obj"] if tools.is_llvm_mc else ["-filetype", "obj"]
        output += ["-o", str(compiled), *(extra if line_info else [])]
        _run_assembler(tools, [*command, *output], text, chip)
        if not _check_fields(text, chip):
            printed = [] if tools.is_llvm_mc else ["-filetype", "asm"]
            _check_fields(_run_assembler(tools, [*command, *printed, "-o", "-"], text, chip), chip)
        if tools.bundled and (kernel := linker.lone_kernel(compiled.read_bytes())):
            return linker.link(kernel)
        flags = ["-shared", "--no-undefined", "--threads=1"]
        done = llvm.run([*tools.linker, *flags, str(compiled), "-o", str(linked)])
        if done.returncode:
            raise Error(f"cannot link the kernel: {_first_error(done.stderr, text)}")
        return linked.read_bytes()


def assemble_generated(text: str, arch: str) -> bytes:
    """The same as `assemble`, but sooner, for text that the assembly back end has written."""
    from rocroller.toolchain import in_process

    chip, features = parse_target(arch)
    # The library predates LLVM 22's release, and encodes gfx1250's long instructions otherwise.
    suits_library = chip != "gfx1250" and llvm.chosen_tools().bundled and _check_fields(text, chip)
    if suits_library and (kernel := in_process.assembled(text, chip, _switches(features))):
        return linker.link(kernel)
    return assemble(text, arch)  # which also words any error


def _switches(features: list[str]) -> list[str]:
    return [_FEATURE_OFF_OR_ON.sub(r"\2\1", feature) for feature in features]


def _command(tools: llvm.Tools, chip: str, features: list[str]) -> list[str]:
    switches = _switches(features)
    if tools.is_llvm_mc:
        attributes = [f"-mattr={switch}" for switch in switches]
        return [*tools.assembler, f"-triple={llvm.TRIPLE}", f"-mcpu={chip}", *attributes, "-"]
    # -cc1as is clang's assembler itself; its driver would only add start-up time.
    attributes = [word for switch in switches for word in ("-target-feature", switch)]
    target = ["-triple", llvm.TRIPLE, "-target-cpu", chip]
    return [*tools.assembler, "-cc1as", *target, *attributes, "-"]


def _run_assembler(tools: llvm.Tools, command: list[str], text: str, chip: str) -> str:
    done = llvm.run(command, text.encode(errors="replace"))
    # An LLVM that does not know the chip only warns, and assembles for another.
    if not done.returncode and b"not a recognized processor" not in done.stderr:
        return done.stdout.decode(errors="replace")
    complaint = _first_error(done.stderr, text)
    if tools.bundled:
        raise Error(f"cannot assemble for {chip}: {complaint}")
    program, needed = tools.assembler[0], CHIPS[chip].first_llvm
    found = llvm.release(program)
    made_by = f"LLVM {found}" if found else "not an LLVM assembler"
    if found and found >= needed:
        raise Error(f"{program} ({made_by}) cannot assemble for {chip}: {complaint}")
    raise Error(
        f"{program} is {made_by}, but {chip} needs LLVM {needed} or later; unset "
        "ROCROLLER_ASSEMBLER and ROCROLLER_DEBUG_ASSEMBLER_PATH to use the bundled one"
    )


def _first_error(stderr: bytes, text: str) -> str:
    printed = stderr.decode(errors="replace")
    if found := _LOCATED_ERROR.search(printed):
        return _located(found, text)
    if found := re.search(r"error: (.*)", printed):
        return found[1]
    return printed.strip().partition("\n")[0] or "the tool was killed; is the disk or memory full?"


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


def _check_fields(text: str, chip: str) -> bool:
    """Refuse values that would be truncated. False if some are expressions, and so unchecked."""
    all_plain = True
    for pattern, name, older, newer in _TRUNCATED:
        limit = newer if chip.startswith("gfx12") else older
        for found in re.finditer(pattern, text):
            number = _PLAIN_NUMBER.fullmatch(found[1])
            if number and int(number[1], 0) <= limit:
                continue
            line = text[text.rfind("\n", 0, found.start()) + 1 : found.end()].strip()
            if re.search(r";|//|^#", line):
                continue
            if not number:
                all_plain = False
                continue
            raise Error(
                f"cannot assemble for {chip}: {name} is at most {limit}, and the assembler "
                f"would silently truncate this one: {line}"
            )
    return all_plain
