"""Which instructions of a code object the emulator does not know, without running any."""

import re

from rocroller.emulator.isa import operations
from rocroller.emulator.isa.chips import Chip, chip_named
from rocroller.emulator.isa.decode import MALFORMED, Unknown
from rocroller.emulator.report import Site
from rocroller.toolchain import disassemble, read_code_object

NO_INSTRUCTION = "(undecoded)"
_PADDING = "s_code_end"
# Registers' numbers and offsets never decide, and without them a library has few different lines.
_NUMBERING = re.compile(r"(?<=\b[vsa])(?:\d+|\[\d+:\d+\])|(?<=offset:)\d+\b")
_verdicts: dict[tuple[str, Chip], bool] = {}


def unknown_instructions(code_object: bytes) -> list[Site]:
    """The `address` and `text` of each instruction that `run` would refuse if it got there.

    A word that the disassembler cannot read has the text `(undecoded)`.
    """
    parsed = read_code_object(code_object)
    chip = chip_named(parsed.arch)
    listing = disassemble(parsed)
    unknown = {text for text in {each.text for each in listing} if not _is_known(text, chip)}
    return [Site(at, text or NO_INSTRUCTION) for at, _, text in listing if text in unknown]


def _is_known(text: str, chip: Chip) -> bool:
    form = _NUMBERING.sub("", text), chip
    if form not in _verdicts:
        try:
            _verdicts[form] = text == _PADDING or bool(operations.operation(text, chip))
        except (Unknown, *MALFORMED):
            _verdicts[form] = False
    return _verdicts[form]
