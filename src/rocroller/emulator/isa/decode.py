"""The disassembler's text as an Instruction, and the Operation that an Instruction becomes."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum
from functools import lru_cache, reduce
from operator import or_
from typing import TYPE_CHECKING, Any, NamedTuple

from rocroller.emulator.isa import registers
from rocroller.emulator.isa.registers import RegisterFile

if TYPE_CHECKING:
    from rocroller.emulator.isa.accesses import Access
    from rocroller.emulator.isa.matrix import Shape

# Flat addresses with these upper halves mean LDS, and a lane's private memory.
SHARED_APERTURE, PRIVATE_APERTURE = 1 << 56, 2 << 56

Modifiers = dict[str, Any]  # a builder pops those that it knows, and any that is left is refused


class Unknown(Exception):
    """An instruction, operand or modifier that the emulator does not implement."""


# What building an Operation raises on an encoding that no assembler makes.
MALFORMED = (ValueError, LookupError, TypeError, StopIteration)


def branch_target(following: int, distance: int) -> int:
    """A branch's operand counts dwords from the `following` instruction, in 16 signed bits."""
    return following + 4 * ((distance & 0xFFFF ^ 0x8000) - 0x8000)


class DecodedOperand(NamedTuple):
    """Rows of the vector file (`v`) or the scalar file (`s`), or with no file a constant."""

    file: str = ""
    first: int = 0
    count: int = 1  # type: ignore[assignment]  # it hides tuple.count
    value: int | float = 0
    is_literal: bool = False
    half: int | None = None  # v1.l and v1.h
    negated: bool = False
    absolute: bool = False
    sign_extended: bool = False

    @property
    def bits(self) -> int:
        """Its registers, as a set."""
        first = self.first + (registers.SCALAR_ROWS if self.file == "v" else 0)
        return ((1 << self.count) - 1) << first if self.file else 0


def bits_of(operands: Iterable[DecodedOperand]) -> int:
    """The registers of all these, as a set."""
    return reduce(or_, (operand.bits for operand in operands), 0)


class Instruction(NamedTuple):
    """`name` is the mnemonic without `encoding`, a suffix such as `_e32` or `_sdwa`."""

    text: str
    name: str
    encoding: str
    operands: tuple[DecodedOperand, ...]
    modifiers: Modifiers


class Unit(Enum):
    """The part of the chip that an instruction goes to."""

    SCALAR = "scalar"
    VECTOR = "vector"
    MATRIX = "matrix"
    SCALAR_MEMORY = "scalar memory"
    VECTOR_MEMORY = "vector memory"
    LDS = "lds"
    CONTROL = "control"


@dataclass(slots=True, eq=False)
class Operation:
    """An instruction made ready to run. It does not depend on its address, so it can be shared.

    `reads`, `writes` and `keeps` are sets of registers; `keeps` are those written only in part.
    `run` does all that it does to registers, except for the data of an `access` to memory.
    """

    instruction: Instruction
    unit: Unit
    reads: int = 0
    writes: int = 0
    keeps: int = 0
    run: Callable[[RegisterFile], None] | None = None
    access: "Access | None" = None
    matrix: "Shape | None" = None
    waits: dict[str, int] | None = None  # the most operations that each counter may have left
    touches: int = field(init=False)

    def __post_init__(self) -> None:
        self.touches = self.reads | self.writes


Steps = list[tuple[int, Operation]]  # each with its address

_SPECIAL = {name: DecodedOperand("s", row) for name, row in registers.NAMED_SCALARS.items()} | {
    "vcc": DecodedOperand("s", registers.VCC, 2),
    "exec": DecodedOperand("s", registers.EXEC, 2),
    "src_scc": DecodedOperand("s", registers.SCC),
    "flat_scratch": DecodedOperand(),  # the emulator finds private memory without it
    "flat_scratch_lo": DecodedOperand(),
    "flat_scratch_hi": DecodedOperand(),
    "null": DecodedOperand(),
    "off": DecodedOperand(),
    "src_shared_base": DecodedOperand(value=SHARED_APERTURE),
    "src_private_base": DecodedOperand(value=PRIVATE_APERTURE),
    "src_flat_scratch_base_lo": DecodedOperand(value=PRIVATE_APERTURE),
    "src_flat_scratch_base_hi": DecodedOperand(value=PRIVATE_APERTURE >> 32),
}
_FILES = {
    "v": ("v", 0),
    "a": ("v", registers.FIRST_ACCUMULATOR),
    "s": ("s", 0),
    "ttmp": ("s", registers.TTMP),
}
_REGISTER = re.compile(r"(v|a|s|ttmp)(?:(\d+)(?:\.([lh]))?|\[(\d+):(\d+)\])")
_NUMBER = re.compile(r"-?(?:0x[0-9a-f]+|\d+(\.\d+)?)")
_PARENTHESES = re.compile(r"\(.*?\)")
_MNEMONIC = re.compile(r"(.*?)(_e32|_e64_dpp|_e64|_sdwa|_dpp|)")
_OLDER_NAMES = {f"s_{verb}_pc_i64": f"s_{verb}pc_b64" for verb in ("get", "set", "swap")}
_MODIFIER = re.compile(r"(\w+)(?::(.*)|\((.*)\))?")


def decode(text: str) -> Instruction:
    packed = _PARENTHESES.sub(lambda found: found[0].replace(" ", ""), text)
    mnemonic, *words = packed.split()
    operands, modifiers = [], {}
    for word in words:
        parsed = _word(word.removesuffix(","))
        if isinstance(parsed, DecodedOperand):
            operands.append(parsed)
        else:
            modifiers[parsed[0]] = parsed[1]
    return Instruction(text, *_name_and_encoding(mnemonic), tuple(operands), modifiers)


@lru_cache(maxsize=4096)
def _name_and_encoding(mnemonic: str) -> tuple[str, str]:
    found = _MNEMONIC.fullmatch(mnemonic)
    assert found
    return _OLDER_NAMES.get(found[1], found[1]), found[2]


@lru_cache(maxsize=65536)
def _word(word: str) -> DecodedOperand | tuple[str, Any]:
    if (operand := _operand(word)) is not None:
        return operand
    if not (found := _MODIFIER.fullmatch(word)):
        return word, True
    value = found[2] or found[3]
    if value is None:
        return word, True
    if value.startswith("["):
        return found[1], tuple(map(int, value[1:-1].split(",")))
    return found[1], int(value, 0) if _NUMBER.fullmatch(value) else value


def _operand(word: str) -> DecodedOperand | None:
    if word in _SPECIAL:
        return _SPECIAL[word]
    if found := _REGISTER.fullmatch(word):
        file, base = _FILES[found[1]]
        first, last = int(found[2] or found[4]), int(found[2] or found[5])
        half = "lh".index(found[3]) if found[3] else None
        return DecodedOperand(file, base + first, last - first + 1, half=half)
    if found := _NUMBER.fullmatch(word):
        return DecodedOperand(
            value=float(word) if found[1] else int(word, 0), is_literal="x" in word
        )
    for opening, closing, change in (
        ("-", "", {"negated": True}),
        ("neg(", ")", {"negated": True}),
        ("|", "|", {"absolute": True}),
        ("sext(", ")", {"sign_extended": True}),
        ("lit(", ")", {}),
        ("lit64(", ")", {"is_literal": False}),
    ):
        if word.startswith(opening):
            inner = _operand(word.removeprefix(opening).removesuffix(closing))
            return inner and inner._replace(**change)  # type: ignore[arg-type]
    return None
