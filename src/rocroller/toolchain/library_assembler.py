"""Makes LLVM's library assemble as LLVM 22's llvm-mc does.

The library predates that release, so a few instructions are mended or refused here. It also takes
the text only as a module's inline assembly, so what it adds for the module is taken off again.
"""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from rocroller.toolchain import llvm, worker
from rocroller.toolchain.long_instructions import UNUSED_SOURCE_OF_PREFIX, UNUSED_VGPR_OF_TENSOR
from rocroller.toolchain.object_file import ObjectFile, Section, read_object_file

_OURS = "__library_assembler."  # starts the names of the symbols that are added here
_TEXT_END, _SET_BITS, _ABI = (_OURS + name for name in ("text_end", "set_bits_", "abi_version"))
_EI_ABIVERSION = 8
_METADATA_NOTE = b"\x20\0\0\0AMDGPU\0"  # its type and its owner
_INCLUDE = re.compile(r'^[ \t]*\.include[ \t]+"([^"\n]+)"', re.MULTILINE)
_LARGEST_INCLUDE = 2**28
# The library sets these for the module, over any value that a compiler's text has given them.
_MODULE_MAXIMUMS = "amdgpu.max_num_"
# It also writes the module's version into the ELF header. This notes the text's own.
_KEEP_VERSION = f"""\
.macro .amdhsa_code_object_version number:vararg
.if (\\number) < 4 || (\\number) > 6
.error "a code object's version is 4, 5 or 6"
.endif
.purgem .amdhsa_code_object_version
.amdhsa_code_object_version \\number
{_ABI} = (\\number) - 2
.endm"""

_SCALED = [f"f32_{shape}" for shape in ("16x16x128_f8f6f4", "32x16x128_f4")]
_PREFIXED = [
    *(f"v_wmma_{scale}_{product}" for scale in ("scale", "scale16") for product in _SCALED),
    *("v_wmma_ld_scale_paired_b32", "v_wmma_ld_scale16_paired_b64"),
]
_TENSORS = ("tensor_load_to_lds", "tensor_store_from_lds")
# What the library assembles in place of each instruction, and the bits to set in its first 8 bytes.
_STAND_INS = {
    **{name: (name, UNUSED_SOURCE_OF_PREFIX << 32) for name in _PREFIXED},
    **{name: (name, UNUSED_VGPR_OF_TENSOR << 32) for name in _TENSORS},
    "s_wakeup_barrier": ("s_barrier_join", 0x0500),
}
# The library takes only the low byte, without the earlier banks in the high one.
_SET_VGPR_MSB = """\
.if (\\operands) >> 16
.error "s_set_vgpr_msb accepts values in range [0..65535]"
.endif
.long 0xBF860000 | (\\operands)"""
_NEWER_NAMES = {"HW_REG_WAVE_SCHED_MODE": 26}

# What the library gets wrong or lacks, and we do not mend: on which chips, and how it is written.
_GAPS = (
    ("gfx", r"lit(?<!\wlit)(?:64)?[ \t]*\("),
    ("gfx", r"\.(?:subsection|text)[ \t]+[1-9]"),  # the module's padding would come before it
    (("gfx11", "gfx12"), r"v_pk_fmac_f16\w*[ \t]+[^,\n]+,[ \t]*(?![ \t]|[vs][\d\[])"),
    ("gfx1250", r"v_add_(?:max|min)_[iu]32[^\n;/]*\bclamp"),
)


class Outcome(NamedTuple):
    """An object file. If `output` is empty, `messages` say why."""

    output: bytes
    messages: str


def in_worker(text: str, chip: str, switches: list[str]) -> Outcome | None:
    """None if there is no library that loads."""
    path, whole = llvm.library(), _wrapped(text, chip)
    answer = worker.ask(path, "assemble", chip, ",".join(switches), whole) if path else None
    if answer is None:
        return None
    added = _prelude(chip).count("\n")
    messages = answer.messages.decode(errors="replace")
    messages = re.sub(r"<inline asm>:(\d+)", lambda at: f"<stdin>:{int(at[1]) - added}", messages)
    return Outcome(answer.output, messages)


def in_process(text: str, chip: str, switches: list[str]) -> bytes | None:
    """An object file, for our own text. None with no library, or if it has anything to say."""
    from rocroller.toolchain import library

    path = llvm.library()
    if (loaded := library.load(str(path)) if path else None) is None:
        return None
    complaints: dict[int, None] = {}  # its method runs no Python, so Ctrl-C cannot interrupt it
    request = _wrapped(text, chip), chip.encode(), ",".join(switches).encode()
    output = library.emit(loaded, complaints.__setitem__, *request)
    return None if complaints else output


def gap(text: str, chip: str) -> str | None:
    """A line that the library is known not to assemble as LLVM 22 does."""
    whole = _with_included(text)
    for chips, pattern in _GAPS:
        for found in re.finditer(pattern, whole) if chip.startswith(chips) else ():
            before = whole[whole.rfind("\n", 0, found.start()) + 1 : found.start()]
            if not re.search(r';|//|#|"|^\s*\.', before):
                return (before + whole[found.start() :].partition("\n")[0]).strip()[:200]
    return None


def finished(output: bytes) -> ObjectFile:
    """The object file that llvm-mc would have made of the text."""
    result = read_object_file(output)
    for symbol in result.symbols:
        name, section = symbol.name.decode(errors="replace"), symbol.section
        if section and name.startswith(_SET_BITS):
            bits = int(name.removeprefix(_SET_BITS).partition("_")[0])
            for at, byte in enumerate(bits.to_bytes(8, "little").rstrip(b"\0"), symbol.value):
                section.content[at] |= byte
        elif section and name == _TEXT_END:
            _drop_padding(section, symbol.value)
        elif name == _ABI:
            result.identity[_EI_ABIVERSION] = symbol.value
    ours = tuple(name.encode() for name in (_OURS, _MODULE_MAXIMUMS, *_NEWER_NAMES))
    result.symbols = [each for each in result.symbols if not each.name.startswith(ours)]
    notes = next(each for each in reversed(result.sections) if each.name == ".note").content
    del notes[notes.rindex(_METADATA_NOTE) - 8 :]  # the module's own, from its two sizes on
    return result


def _wrapped(text: str, chip: str) -> bytes:
    text = text.replace(_MODULE_MAXIMUMS, _OURS + _MODULE_MAXIMUMS)
    return f"{_prelude(chip)}{text}\n.text\n{_TEXT_END}:\n".encode(errors="replace")


def _prelude(chip: str) -> str:
    """Macros take the place of instructions, so they also reach what the text expands to."""
    lines = [".text", _KEEP_VERSION]
    if chip.startswith("gfx12"):
        lines += [f"{name} = {value}" for name, value in _NEWER_NAMES.items()]
    if chip == "gfx1250":
        # Case matters in a macro's name but not in an instruction's, which ends the recursion.
        bodies = {
            name: f"{_SET_BITS}{bits}_\\@:\n{stand_in.title()} \\operands"
            for name, (stand_in, bits) in _STAND_INS.items()
        }
        lines += [
            f".macro {spelling} operands:vararg\n{body}\n.endm"
            for name, body in {**bodies, "s_set_vgpr_msb": _SET_VGPR_MSB}.items()
            for spelling in (name, name.upper(), f"{name}_e64")
        ]
    return "\n".join(lines) + "\n"


def _with_included(text: str) -> str:
    """`text`, and then each file that it includes."""
    texts, seen = [text], set[Path]()
    for each in texts:
        for path in {Path(name) for name in _INCLUDE.findall(each)} - seen:
            seen.add(path)
            with suppress(OSError, ValueError):  # the assembler reports it
                if path.is_file() and path.stat().st_size < _LARGEST_INCLUDE:
                    texts.append(path.read_text(errors="replace"))
    return "\n".join(texts)


def _drop_padding(code: Section, end: int) -> None:
    """It repeats one word. Anything else is a later subsection, before which the padding stays."""
    tail = code.content[end:]
    if tail[4:] == tail[:-4]:
        del code.content[end:]
