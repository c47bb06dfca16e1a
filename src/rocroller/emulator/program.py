"""A kernel's code as straight runs of operations, each decoded when it is first reached."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from rocroller.emulator.isa import operations
from rocroller.emulator.isa.chips import chip_named
from rocroller.emulator.isa.decode import Operation, Unit, Unknown
from rocroller.emulator.report import Site
from rocroller.errors import Error
from rocroller.toolchain import disassemble, read_code_object


@dataclass(slots=True, eq=False)
class Block:
    """Operations by address, of which only the last can branch, wait at a barrier or end."""

    steps: list[tuple[int, Operation]]
    end: int  # the address after the last
    touches: int
    hazards: dict[Any, Any] = field(default_factory=dict)  # the hazard check's memo

    @property
    def target(self) -> int:
        """Where the last operation branches to."""
        distance = int(self.steps[-1][1].instruction.operands[0].value)
        return self.end + 4 * ((distance & 0xFFFF ^ 0x8000) - 0x8000)


class Program:
    def __init__(self, data: bytes) -> None:
        self.code_object = read_code_object(data)
        self.chip = chip_named(self.code_object.arch)
        self._listing = {each.address: each for each in disassemble(self.code_object)}
        self._blocks: dict[int, Block] = {}

    def site(self, address: int) -> Site:
        return Site(address, self._listing[address].text)

    def block(self, start: int) -> Block:
        if start not in self._blocks:
            steps, address, touches, name = [], start, 0, ""
            while name not in operations.FLOW:
                operation = self._operation(address)
                steps.append((address, operation))
                address += self._listing[address].size
                touches, name = touches | operation.touches, operation.instruction.name
            self._blocks[start] = Block(steps, address, touches)
        return self._blocks[start]

    def indexed(self, block: Block, operands: str, offset: int) -> Block:
        """`block` as it runs after s_set_gpr_idx_on: `offset` is added to those vector operands."""
        positions = [
            n for n, name in enumerate(("DST", "SRC0", "SRC1", "SRC2")) if name in operands
        ]
        steps, touches = [], 0
        for address, operation in block.steps:
            if operation.unit is Unit.VECTOR:
                moved = tuple(
                    each._replace(first=each.first + offset)
                    if position in positions and each.file == "v"
                    else each
                    for position, each in enumerate(operation.instruction.operands)
                )
                operation = operations.build(
                    operation.instruction._replace(operands=moved), self.chip
                )
            steps.append((address, operation))
            touches |= operation.touches
        return Block(steps, block.end, touches)

    def refusal(self, address: int, unknown: Unknown) -> Error:
        return Error(f"cannot run {self.site(address)}: the emulator does not implement {unknown}")

    def _operation(self, address: int) -> Operation:
        line = self._listing.get(address)
        if line is None or line.text in ("", "s_code_end"):
            raise Error(
                f"the kernel runs into {address:#x}, where there is no {self.chip.name} "
                "instruction; the file is damaged, or a path lacks s_endpgm"
            )
        try:
            return operations.operation(line.text, self.chip)
        except Unknown as unknown:
            raise self.refusal(address, unknown) from None
        except (
            ValueError,
            LookupError,
            TypeError,
            StopIteration,
        ):  # an encoding no assembler makes
            raise self.refusal(address, Unknown("its operands")) from None


@lru_cache(maxsize=16)
def _program(data: bytes) -> Program:
    return Program(data)


def load(code_object: bytes) -> Program:
    """The program of a code object. The latest few are kept, with their decoding."""
    return _program(code_object) if isinstance(code_object, bytes) else Program(code_object)
