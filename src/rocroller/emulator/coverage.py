"""Which instructions of a code object the emulator does not know, without running any."""

from functools import lru_cache

from rocroller.emulator.isa import operations
from rocroller.emulator.isa.chips import Chip, chip_named
from rocroller.emulator.isa.decode import MALFORMED, Unknown
from rocroller.emulator.report import Site
from rocroller.toolchain import disassemble, read_code_object

NO_INSTRUCTION = "(undecoded)"


def unknown_instructions(code_object: bytes) -> list[Site]:
    """The `address` and `text` of each instruction that `run` would refuse if it got there.

    A word that the disassembler cannot read has the text `(undecoded)`.
    """
    parsed = read_code_object(code_object)
    chip = chip_named(parsed.arch)
    return [
        Site(each.address, each.text or NO_INSTRUCTION)
        for each in disassemble(parsed)
        if not _is_known(each.text, chip)
    ]


@lru_cache(maxsize=1 << 19)  # a library's kernels share most of their lines
def _is_known(text: str, chip: Chip) -> bool:
    if text == "s_code_end":  # padding
        return True
    try:
        operations.operation(text, chip)
    except (Unknown, *MALFORMED):
        return False
    return True
