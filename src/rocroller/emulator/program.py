"""A kernel's code as straight runs of operations, each decoded when it is first reached."""

import re
from collections.abc import Container
from dataclasses import dataclass, field
from functools import lru_cache, reduce
from operator import or_
from typing import Any

from rocroller.emulator.isa import operations, vgpr_banks
from rocroller.emulator.isa.chips import Chip, chip_named
from rocroller.emulator.isa.decode import MALFORMED, Operation, Steps, Unit, Unknown, branch_target
from rocroller.emulator.report import Site
from rocroller.errors import Error
from rocroller.toolchain import KernelSymbol, disassemble, read_code_object

_ACCUMULATORS = re.compile(r"\ba\[?(\d+)(?::(\d+))?\b")
_SKIPPABLE = (Unit.VECTOR, Unit.MATRIX, Unit.VECTOR_MEMORY, Unit.LDS)
_INDEXABLE = ("DST", "SRC0", "SRC1", "SRC2")


@dataclass(slots=True, eq=False)
class Block:
    """Operations by address, of which only the last can branch, wait at a barrier or end."""

    steps: Steps
    end: int  # the address after the last
    first_banks: int = 0  # of the VGPRs
    last_banks: int = field(init=False)
    touches: int = field(init=False)
    hazards: dict[Any, Any] = field(default_factory=dict)  # the hazard check's memo

    def __post_init__(self) -> None:
        self.touches = reduce(or_, (operation.touches for _, operation in self.steps))
        self.last_banks = self.first_banks
        for _, operation in self.steps:
            self.last_banks = vgpr_banks.after(operation.instruction, self.last_banks)

    @property
    def target(self) -> int:
        """Where the last operation branches to."""
        distance = int(self.steps[-1][1].instruction.operands[0].value)
        return branch_target(self.end, distance)


@lru_cache(maxsize=1024)
def skipping(block: Block, chip: Chip) -> Block:
    """`block` as it runs under VSKIP. What is not issued raises no counter."""
    nothing = operations.operation("s_nop 0", chip)
    steps = [(at, nothing if each.unit in _SKIPPABLE else each) for at, each in block.steps]
    return Block(steps, block.end)


@lru_cache(maxsize=1024)
def first_lds_reads(block: Block) -> Block:
    """`block`, up to the first write to LDS that follows a read of it."""
    has_read = False
    for position, (address, operation) in enumerate(block.steps):
        if operation.access and operation.unit is Unit.LDS:
            if has_read and operation.access.kind != "load":
                return Block(block.steps[:position], address, block.first_banks)
            has_read |= operation.access.kind == "load"
    return block


class DecodedKernel:
    def __init__(self, data: bytes) -> None:
        self.code_object = read_code_object(data)
        self.chip = chip_named(self.code_object.arch)
        self._listing = {each.address: each for each in disassemble(self.code_object)}
        self._blocks: dict[tuple[int, int], Block] = {}

    def site(self, address: int) -> Site:
        return Site(address, self._listing[address].text)

    def accumulators_named(self, kernel: KernelSymbol) -> int:
        """Bit n is set if the kernel's code names a`n` anywhere."""
        inside = range(kernel.address, kernel.address + len(kernel.code))
        text = " ".join(each.text for each in self._listing.values() if each.address in inside)
        spans = {(int(first), int(last or first)) for first, last in _ACCUMULATORS.findall(text)}
        return reduce(or_, ((2 << last) - (1 << first) for first, last in spans), 0)

    def block(self, start: int, first_banks: int = 0) -> Block:
        """The block at `start`, for waves that come to it with those banks of VGPRs."""
        if (key := (start, first_banks)) not in self._blocks:
            steps, address, name, banks = [], start, "", first_banks
            while name not in operations.FLOW:
                operation = self._operation(address, banks)
                steps.append((address, operation))
                address += self._listing[address].size
                name = operation.instruction.name
                banks = vgpr_banks.after(operation.instruction, banks)
            self._blocks[key] = Block(steps, address, first_banks)
        return self._blocks[key]

    def indexed(self, block: Block, operands: str, offset: int) -> Block:
        """`block` as it runs after s_set_gpr_idx_on, with `offset` added to those operands."""
        positions = [at for at, name in enumerate(_INDEXABLE) if name in operands]

        def moved(address: int, operation: Operation) -> Operation:
            is_vector = operation.unit is Unit.VECTOR
            return self.shifted(address, operation, positions, offset) if is_vector else operation

        return Block([(address, moved(address, each)) for address, each in block.steps], block.end)

    def shifted(
        self, address: int, operation: Operation, positions: Container[int], offset: int
    ) -> Operation:
        try:
            return operations.shifted(operation.instruction, positions, min(offset, 512), self.chip)
        except Unknown as unknown:
            raise self.refusal(address, unknown) from None

    def refusal(self, address: int, unknown: Unknown) -> Error:
        return Error(f"cannot run {self.site(address)}: the emulator does not implement {unknown}")

    def _operation(self, address: int, banks: int) -> Operation:
        line = self._listing.get(address)
        if line is None or line.text in ("", "s_code_end"):
            raise Error(
                f"the kernel runs into {address:#x}, where there is no {self.chip.name} "
                "instruction; the file is damaged, or a path lacks s_endpgm"
            )
        try:
            return operations.operation(line.text, self.chip, banks)
        except Unknown as unknown:
            raise self.refusal(address, unknown) from None
        except MALFORMED:
            raise self.refusal(address, Unknown("its operands")) from None


@lru_cache(maxsize=16)
def _program(data: bytes) -> DecodedKernel:
    return DecodedKernel(data)


def load(code_object: bytes) -> DecodedKernel:
    """The program of a code object. The latest few are kept, with their decoding."""
    return _program(code_object) if isinstance(code_object, bytes) else DecodedKernel(code_object)
