"""The assembly back end: select, schedule, allocate, wait, and hand the text to the assembler."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial

from rocroller import settings, toolchain, trace
from rocroller.amd.asm import text
from rocroller.amd.asm.allocate import Allocation, allocate
from rocroller.amd.asm.branches import within_reach
from rocroller.amd.asm.hazards import insert_wait_states
from rocroller.amd.asm.holdings import holdings
from rocroller.amd.asm.isa import FILE_REGISTERS
from rocroller.amd.asm.mir import Inst, Kind
from rocroller.amd.asm.schedule import schedule
from rocroller.amd.asm.select import AmdWave
from rocroller.amd.asm.waits import insert_waits
from rocroller.amd.fit import threads
from rocroller.amd.lower import Lowered, lower
from rocroller.command import Command
from rocroller.errors import OutOfRegistersError
from rocroller.generated import Generated
from rocroller.solution import Solution
from rocroller.target import Target


@dataclass(frozen=True)
class Allocated:
    lowered: Lowered[AmdWave]
    code: list[Inst]
    allocation: Allocation


def generate(command: Command, solution: Solution, target: Target, name: str) -> Generated:
    kernel = allocated(command, solution, target, name)
    lowered = kernel.lowered
    with trace.range("waits"):
        code = insert_waits(kernel.code, lowered.wave.builder.isa)
    with trace.range("hazards"):
        code = within_reach(insert_wait_states(code, target))
    with trace.range("text"):
        offsets = text.argument_offsets(lowered.contract)
        for argument, place in lowered.wave.indices.offsets.items():
            place.offset = offsets[argument]
        assembly = text.assembly(
            code, kernel.allocation, lowered.contract, target, lowered.lds_bytes, repr(solution)
        )
    with trace.range("assemble"):
        code_object = toolchain.assemble(assembly, target.arch)
    return Generated(
        command,
        solution,
        target.arch,
        "asm",
        lowered.contract,
        assembly,
        code_object,
        lowered.passes,
        holdings=holdings(kernel.code, code) if settings.get("kernel_analysis") else (),
    )


def allocated(command: Command, solution: Solution, target: Target, name: str) -> Allocated:
    """The scheduled code on physical registers."""
    for file in _accumulator_files(command, solution, target):
        lowered = lower(command, solution, target, name, partial(AmdWave, accumulator_file=file))
        with trace.range("schedule"):
            code = [*lowered.wave.builder.instructions(), Inst(Kind.SALU, "s_endpgm")]
            code = schedule(code, solution.scheduler)
        with trace.range("allocate"):
            allocation = allocate(code)
        shortage = _shortage(allocation.used, target, math.prod(lowered.contract.block))
        if not shortage:
            return Allocated(lowered, code, allocation)
    m, n, k = solution.tile
    can_halve_k = command.product and k % 32 == 0
    smaller = f"{m}x{n}x{k // 2}" if can_halve_k else f"{m}x{max(n // 2, 1)}x{k}"
    raise OutOfRegistersError(
        f"the {m}x{n}x{k} tile needs {shortage}; "
        f"use less prefetch, or a smaller tile such as {smaller}"
    )


def _accumulator_files(command: Command, solution: Solution, target: Target) -> str:
    """The files to try, in order. VGPRs come first, as the epilogue reads them without a move."""
    if not command.product or target.accumulators != "unified":
        return "a" if target.accumulators == "separate" else "v"
    count = threads(command, solution, target)
    if target.register_budget(count) <= FILE_REGISTERS:
        return "v"
    sums = math.prod(solution.tile[:2]) * solution.k_waves
    words = sums * command.product.dtype.bits // 32 // count
    return "va" if words <= FILE_REGISTERS // 4 else "a"


def _shortage(used: dict[str, int], target: Target, threads: int) -> str:
    """What the kernel needs more of than the chip has, if anything."""
    budget = target.register_budget(threads)
    needs = [
        (used["v"], FILE_REGISTERS, "VGPRs"),
        (used["a"], FILE_REGISTERS, "AGPRs"),
        (text.vector_registers(target, used), budget, f"registers a lane with {threads} threads"),
        (used["s"], target.scalar_registers, "SGPRs"),
    ]
    for count, most, what in needs:
        if count > most:
            return f"{count} {what}, and {target.name} has {most}"
    return ""
