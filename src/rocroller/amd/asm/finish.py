"""The machine passes in their order: from a Wave's instructions to a code object."""

from __future__ import annotations

import math
from typing import NamedTuple

from rocroller import settings, toolchain, trace
from rocroller.amd.asm import check, text
from rocroller.amd.asm.accumulators import agpr_choices, move_to_agprs
from rocroller.amd.asm.allocate import Allocation, allocate
from rocroller.amd.asm.arguments import loaded_at_start
from rocroller.amd.asm.banks import select_banks
from rocroller.amd.asm.branches import within_reach, without_overtaking
from rocroller.amd.asm.constants import near_their_uses
from rocroller.amd.asm.hazards import insert_wait_states
from rocroller.amd.asm.holdings import holdings
from rocroller.amd.asm.isa import FILE_REGISTERS
from rocroller.amd.asm.masks import under_their_masks
from rocroller.amd.asm.mir import Inst, Kind
from rocroller.amd.asm.schedule import schedule
from rocroller.amd.asm.select import AmdWave
from rocroller.amd.asm.waits import insert_waits
from rocroller.contract import Contract
from rocroller.errors import OutOfRegistersError
from rocroller.generated import Holding
from rocroller.target import Target
from rocroller.target.record import BANK_REGISTERS


class AsmCode(NamedTuple):
    assembly: str
    code_object: bytes
    holdings: tuple[Holding, ...]


def finish(
    wave: AmdWave,
    contract: Contract,
    lds_bytes: int,
    *,
    scheduler: str = "Priority",
    about: str = "",
    subject: str = "the kernel",
    remedy: str = "use a smaller tile",
) -> AsmCode:
    """`about` heads the text. `subject` and `remedy` word the refusal if registers run out."""
    target, isa, threads = wave.target, wave.builder.isa, math.prod(wave.block)
    checking = settings.get("enforce_graph_constraints")
    in_vgprs = [*wave.builder.instructions(), Inst(Kind.SALU, "s_endpgm")]
    offsets = text.argument_offsets(contract)
    for argument, place in wave.indices.offsets.items():
        place.offset = offsets[argument]
    for in_agprs in agpr_choices(in_vgprs, target, threads):
        with trace.range("accumulators"):
            selected = move_to_agprs(in_vgprs, in_agprs, target)
        if checking:
            check.registers(selected, target, "selection")
        with trace.range("schedule"):
            scheduled = schedule(selected, scheduler, isa.least_shadow)
        if checking:
            check.same_meaning(selected, scheduled, "scheduling")
        with trace.range("allocate"):
            scheduled, allocation = _allocated(scheduled, target)
        if not (shortage := _shortage(allocation, target, threads)):
            break
    else:
        raise OutOfRegistersError(f"{subject} needs {shortage}; {remedy}")
    allocation.bind()
    if checking:
        check.registers(scheduled, target, "allocation")
    with trace.range("waits"):
        code = insert_waits(under_their_masks(scheduled), isa)
    with trace.range("hazards"):
        code = insert_wait_states(code, target)
        if allocation.used["v"] > BANK_REGISTERS:
            code = select_banks(code)
        code = within_reach(code)
        if isa.branch_needs_vscnt:
            code = without_overtaking(code)
    if checking:
        check.branches(code, "the last pass")
    with trace.range("text"):
        assembly = text.assembly(code, allocation, contract, target, lds_bytes, about)
    with trace.range("assemble"):
        code_object = toolchain.assemble_generated(assembly, target.arch)
    held = holdings(scheduled, code) if settings.get("kernel_analysis") else ()
    return AsmCode(assembly, code_object, held)


def _allocated(code: list[Inst], target: Target) -> tuple[list[Inst], Allocation]:
    """Each form of the code holds fewer SGPRs than the one before, and is a little slower."""
    for form in (loaded_at_start, list, near_their_uses):
        formed = form(code)
        allocation = allocate(formed, target.has_vgpr_banks)
        if allocation.used["s"] <= target.scalar_registers:
            break
    return formed, allocation


def _shortage(allocation: Allocation, target: Target, threads: int) -> str:
    """What the kernel needs more of than the chip has, if anything."""
    used, budget = allocation.used, target.register_budget(threads)
    needs = [
        (used["v"], target.vector_registers, "VGPRs"),
        (allocation.scales_end, BANK_REGISTERS, "VGPRs that can hold scales"),
        (used["a"], FILE_REGISTERS, "AGPRs"),
        (text.vector_registers(target, used), budget, f"registers a lane with {threads} threads"),
        (used["s"], target.scalar_registers, "SGPRs"),
    ]
    for count, most, what in needs:
        if count > most:
            return f"{count} {what}, and {target.name} has {most}"
    return ""
