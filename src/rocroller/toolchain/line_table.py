"""The line of its own assembly text that each instruction came from, as a DWARF line table.

LLVM's library has no `-g`, so the text is given a `.loc` directive before each statement.
"""

import io
import re
from itertools import pairwise

# A compiler's own line directives, and each of its DWARF sections up to whatever follows.
_DEBUG_INFORMATION = re.compile(
    r"^[ \t]*\.(loc|file)[ \t].*|^[ \t]*\.section[ \t]+\"?\.debug_.*"
    r"(\n(?![ \t]*\.(section|text|data|rodata|amdgpu_metadata)\b).*)*",
    re.MULTILINE,
)
_COMMENT_OR_STRING = re.compile(r'"(?:\\.|[^"\\\n])*"|(?:;|//|#).*|/\*[\s\S]*?\*/')
_FIRST_WORD = re.compile(r"\s*(?:[\w.$]+:\s*)*(\S*)")  # after any labels
_EXPANDING = {".rep", ".rept", ".irp", ".irpc"}
_OPENING = {*_EXPANDING, ".macro", ".amdhsa_kernel", ".amdgpu_metadata"}
_CLOSING = {".endr", ".endm", ".endmacro", ".end_amdhsa_kernel", ".end_amdgpu_metadata"}
_PADDING = (".align", ".balign", ".p2align", ".fill", ".space", ".zero")
# Readers find a line table through a compilation unit. This one has only DW_AT_stmt_list.
_COMPILATION_UNIT = """\
.file 1 "<stdin>"
.section .debug_abbrev,"",@progbits
.byte 1, 0x11, 0, 0x10, 0x17, 0, 0, 0
.section .debug_info,"",@progbits
.long 12
.short 4
.long 0
.byte 8, 1
.long 0
.text"""


def without_lines(text: str) -> str:
    """`text` with blank lines in place of a compiler's debug information."""
    return _DEBUG_INFORMATION.sub(_its_line_ends, text)


def with_own_lines(text: str) -> str:
    """What a macro, a repetition or an included file expands to has the line that expands it."""
    lines, depth = [_COMPILATION_UNIT], 0
    pairs = zip(text.split("\n"), statements(text), strict=True)
    for number, (line, statement) in enumerate(pairs, 1):
        word = _FIRST_WORD.findall(statement)[0].lower()
        if depth == 0 and word.startswith(_PADDING):
            lines += [".loc 1 0"] * 2  # the second puts the first into the table, here
        elif depth == 0 and word and (word[0] != "." or word in (*_EXPANDING, ".include")):
            lines.append(f".loc 1 {number}")
        depth += (word in _OPENING) - (word in _CLOSING)
        lines.append(line)
    return "\n".join(lines)


def statements(text: str) -> list[str]:
    """Each line, without its comments and strings."""
    return _COMMENT_OR_STRING.sub(_its_line_ends, text).split("\n")


def _its_line_ends(found: re.Match[str]) -> str:
    return "\n" * found[0].count("\n")


def source_lines(data: bytes) -> dict[int, int]:
    """The line of each word's address, in a code object assembled with `line_info`."""
    from elftools.elf.elffile import ELFFile

    debug = ELFFile(io.BytesIO(data)).get_dwarf_info()
    programs = filter(None, map(debug.line_program_for_CU, debug.iter_CUs()))
    rows = [entry.state for program in programs for entry in program.get_entries() if entry.state]
    return {
        address: row.line
        for row, following in pairwise(rows)
        if row.line and not row.end_sequence
        for address in range(row.address, following.address, 4)
    }
