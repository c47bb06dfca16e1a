"""Refuses a value that is too large for its field, whose high bits LLVM would silently drop."""

import re
import struct
from collections.abc import Callable

from rocroller.errors import Error
from rocroller.toolchain.line_table import statements
from rocroller.toolchain.object_file import ObjectFile

# The pattern, a name, how a value is written, and the largest value before gfx12 and from gfx12 on.
# Each pattern opens with a literal, which keeps the search fast.
_FIELDS = (
    (r"buffer_[^\n;/]*\boffset: *([^\n;]+)", "a buffer offset", "offset:", 0xFFF, 0x7FFFFF),
    (r"s_nop[ \t]+([^\n;]+)", "s_nop's count", "s_nop ", 15, 127),
)
_PLAIN_NUMBER = re.compile(r"(0x[0-9a-fA-F]+|[1-9]\d*|0)(\s+[a-z].*|\s*(/[/*].*)?)")
# A macro's argument ends where its expression does, so any modifiers fall to `rest`.
_SECTION, _RECORD = ".truncated_fields", "__record_field"
_RECORDER = f"""\
.macro {_RECORD} line, field, value, rest:vararg
.pushsection {_SECTION}
.quad \\line, \\field, \\value
.popsection
.endm"""


def check_numbers(text: str, chip: str) -> bool:
    """False if some values are expressions, and so unchecked."""
    all_plain = True
    for field, (pattern, *_) in enumerate(_FIELDS):
        limit = _limit(field, chip)
        for found in re.finditer(pattern, text):
            number = _PLAIN_NUMBER.fullmatch(found[1])
            if number and int(number[1], 0) <= limit:
                continue
            start = text.rfind("\n", 0, found.start()) + 1
            if re.search(r";|//|^\s*#", text[start : found.start()]):
                continue
            if number:
                raise _refusal(field, chip, text[start : found.end()].strip())
            all_plain = False
    return all_plain


def check_expressions(text: str, chip: str, assemble: Callable[[str], ObjectFile]) -> None:
    """The assembler evaluates each, in a copy of `text` that records them in a section."""
    lines, copy = text.split("\n"), [_RECORDER]
    for number, statement in enumerate(statements(text)):
        for field, (pattern, *_) in enumerate(_FIELDS):
            if (found := re.search(pattern, statement)) and ".macro" not in statement:
                copy.append(f"{_RECORD} {number}, {field}, {found[1]}")
        copy.append(lines[number])
    try:
        sections = assemble("\n".join(copy)).sections
    except Error:  # a user's macro that only looks like such an instruction
        return
    records = b"".join(each.content for each in sections if each.name == _SECTION)
    for number, field, value in struct.iter_unpack("<3q", records):
        if value > _limit(field, chip):
            written = f"{lines[number].strip()}, which is {_FIELDS[field][2]}{value}"
            raise _refusal(field, chip, written)


def _limit(field: int, chip: str) -> int:
    *_, older, newer = _FIELDS[field]
    return newer if chip.startswith("gfx12") else older


def _refusal(field: int, chip: str, line: str) -> Error:
    return Error(
        f"cannot assemble for {chip}: {_FIELDS[field][1]} is at most {_limit(field, chip)}, and "
        f"the assembler would silently truncate this one: {line}"
    )
