"""The registers that each instruction of a kernel reads, writes and keeps alive, on any path."""

from collections.abc import Iterator
from typing import NamedTuple

from rocroller.emulator.isa import operations, registers, vgpr_banks
from rocroller.emulator.isa.chips import Chip, chip_named
from rocroller.emulator.isa.decode import MALFORMED, Unknown, bits_of, branch_target, decode
from rocroller.toolchain import CodeObject, Disassembled, KernelSymbol, disassemble

# Each file's first bit in a set of registers, and its size.
FILES = {
    "a": (registers.SCALAR_ROWS + registers.FIRST_ACCUMULATOR, 256),
    "v": (registers.SCALAR_ROWS, 256),
    "s": (0, registers.VCC),
}
_NEVER_FALL_THROUGH = ("s_branch", "s_endpgm", "s_setpc_b64", "s_set_pc_i64")


class LiveSet(NamedTuple):
    """One instruction, with sets of registers. Those that are `live` will be read later."""

    address: int
    text: str
    reads: int
    writes: int
    live: int


def in_file(members: int, file: str) -> int:
    """The part of a set that is in one file, with bit 0 for that file's first register."""
    first, size = FILES[file]
    return members >> first & (1 << size) - 1


def steps(code_object: CodeObject, kernel: KernelSymbol) -> list[LiveSet]:
    """The kernel's instructions in order. A write under a partial EXEC counts as a whole one."""
    chip, end = chip_named(code_object.arch), kernel.address + len(kernel.code)
    code = [each for each in disassemble(code_object) if kernel.address <= each.address < end]
    while code and code[-1].text in ("", "s_code_end", "s_nop 0"):  # padding
        code.pop()
    effects = list(_effects(code, chip))
    successors = [_successors(each) for each in code]
    before: dict[int, int] = {}
    after = [0] * len(code)
    changed = True
    while changed:
        changed = False
        for at in reversed(range(len(code))):
            for successor in successors[at]:
                after[at] |= before.get(successor, 0)
            reads, _, kills = effects[at]
            live = reads | after[at] & ~kills
            changed |= live != before.get(code[at].address)
            before[code[at].address] = live
    return [
        LiveSet(each.address, each.text, reads, writes, live)
        for each, (reads, writes, _), live in zip(code, effects, after, strict=True)
    ]


def _effects(code: list[Disassembled], chip: Chip) -> Iterator[tuple[int, int, int]]:
    """What each reads, writes, and writes whole. Banks of VGPRs are followed in address order."""
    banks = 0
    for each in code:
        try:
            operation = operations.operation(each.text, chip, banks)
        except (Unknown, *MALFORMED):
            yield _named_in(each.text), 0, 0
            continue
        banks = vgpr_banks.after(operation.instruction, banks)
        yield operation.reads, operation.writes, operation.writes & ~operation.keeps


def _named_in(text: str) -> int:
    """Of an instruction that the emulator does not know, every operand counts as read."""
    try:
        return bits_of(decode(text).operands)
    except ValueError:
        return 0


def _successors(instruction: Disassembled) -> list[int]:
    name, _, distance = instruction.text.partition(" ")
    following = instruction.address + instruction.size
    found = [] if name in _NEVER_FALL_THROUGH else [following]
    if name in ("s_branch", *operations.BRANCHES):
        found.append(branch_target(following, int(distance, 0)))
    return found
