"""The registers, LDS and accesses that designs take, estimated from above with no code made."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from rocroller.amd.geometry import ACCESS_BYTES
from rocroller.amd.multiply import SCALING_LAG
from rocroller.choose.amd.columns import Column, Columns, divides
from rocroller.choose.amd.designs import Designs
from rocroller.choose.amd.operand_use import SMALL_TILE, Fragments, fragments_of, use_of
from rocroller.choose.amd.request import Request
from rocroller.compute.budget import MOST_LOADED_WORDS, REGISTERS_PER_LOADED_WORD
from rocroller.target.record import BANK_REGISTERS

_SPARE_REGISTERS = 14
_SPARE_IF_ALIGNED = 10  # of those, what only unaligned operands take
_DEQUANTISING, _PER_WEIGHT_TILE = 28, 5  # registers: for codes on their way, and for each scale
_DEFERRED_SHARE, _MOST_DEFERRED = 0.75, 32  # the rest leave during the first K tiles anyway
_LOST_IN_A_BANK = 16  # registers


@dataclass(frozen=True, eq=False, repr=False)
class Resources(Columns):
    """What each design takes of a compute unit. The dicts' keys are the operands' fields."""

    accumulators: Column  # registers of a lane
    registers: Column  # of a lane, in all
    lds: Column  # bytes
    resident: Column  # workgroups that fit on a compute unit; 0 if the design does not fit
    can_overlap: Column  # whether the next tile's loads have registers during the epilogue
    deferred_stores: Column  # of a lane, that have registers during the next tile's loop
    spare: Column  # registers of a lane that the loop leaves free
    in_lds: dict[str, Column]  # whether the operand passes through LDS
    batch: dict[str, Column]  # its K tiles that are fetched at once
    in_flight: Column  # K tiles on their way from memory, of the operand with the fewest
    lds_traffic: Column  # bytes written and read, for one K tile
    accesses: Column  # a wave's instructions that bring its operands, for one K tile
    loads: Column  # of those, the ones that read memory
    arithmetic: Column  # and a wave's instructions that dequantise them, or scale its sums

    @property
    def scale_tiles(self) -> Column:
        return reduce(np.maximum, self.batch.values())


def resources_of(request: Request, designs: Designs) -> Resources:
    target, layout = request.target, fragments_of(request, designs)
    uses = {operand: use_of(request, designs, layout, operand) for operand in request.operands}

    def total(field: str) -> Column:
        return reduce(np.add, (getattr(use, field) for use in uses.values()))

    result_bytes = designs.area * (designs.instruction.accumulator.bits / 8)
    accumulators = result_bytes * designs.k_waves / (4 * layout.threads)
    lds = np.maximum(total("lds"), result_bytes * (designs.k_waves - 1))

    budget = target.register_budget(layout.threads)
    carried, narrow = total("carried"), total("narrow")
    epilogue = _epilogue_registers(request, designs, budget, accumulators)
    # Fragments that several lanes hold are too long for the holes that narrow loads leave.
    holes = narrow / 2 if layout.copies > 1 else 0
    loop = carried + np.maximum(total("fragments") + holes, narrow)
    loop = loop + _temporaries(request, designs)
    vgprs = _SPARE_REGISTERS + np.maximum(loop, epilogue)  # other than accumulators
    if target.accumulators == "separate":
        registers, room = np.maximum(vgprs, accumulators), np.minimum(BANK_REGISTERS, budget)
    else:
        has_agprs = (target.accumulators == "unified") & (budget > BANK_REGISTERS)
        registers = vgprs + accumulators
        # Sums that are scaled stay in VGPRs, and then it is the fragments that move.
        in_agprs = total("fragments") if request.types.scaled_depth else accumulators
        room = np.minimum(target.vector_registers, budget) - accumulators
        room = room + np.where(has_agprs, in_agprs, 0)
        if target.has_vgpr_banks:  # a tuple lies in one bank, which leaves holes
            room = room - _LOST_IN_A_BANK * ((np.minimum(registers, budget) - 1) // BANK_REGISTERS)
    resident = np.minimum(budget // registers, target.lds_bytes // np.maximum(lds, 1))
    overlapping = _SPARE_REGISTERS + carried + narrow + epilogue
    if request.types.scaled_depth and target.accumulators == "unified":
        # The epilogue has no fragments to move, so the room that they leave is of no use to it.
        overlapping = overlapping + np.where(has_agprs, in_agprs, 0)
    idle = room - np.maximum(vgprs, overlapping) + np.where(narrow > 0, 0, _SPARE_IF_ALIGNED)
    idle_agprs = budget - room - accumulators if target.accumulators == "unified" else 0 * idle
    if request.types.scaled_depth and target.accumulators == "unified":
        # If fragments move to AGPRs, so do those that skip LDS, and the deferred results too.
        moved = sum(np.where(use.in_lds, use.fragments, use.carried) for use in uses.values())
        idle, idle_agprs = (np.minimum(x, BANK_REGISTERS - moved) for x in (idle, idle_agprs))
        idle_agprs = np.maximum(idle_agprs, 0)
        resident = np.where(moved <= BANK_REGISTERS, resident, 0)

    return Resources(
        accumulators=accumulators,
        registers=registers,
        lds=lds,
        resident=np.where(vgprs <= room, resident, 0),
        can_overlap=(overlapping <= room) & (designs.k_waves == 1),
        deferred_stores=_deferrable(request, designs, accumulators, idle, idle_agprs),
        spare=room - (_SPARE_REGISTERS + loop),
        in_lds={operand.field: use.in_lds for operand, use in uses.items()},
        batch={operand.field: use.batch for operand, use in uses.items()},
        in_flight=reduce(np.minimum, (use.in_flight for use in uses.values())),
        lds_traffic=total("lds_traffic"),
        accesses=total("accesses"),
        loads=total("loads"),
        arithmetic=_arithmetic(request, designs, layout),
    )


def ideal_resources(request: Request, designs: Designs) -> Resources:
    """What a good design for each tile takes, with no limit from registers or LDS."""
    zeros, is_small = np.zeros(len(designs.m)), designs.area <= SMALL_TILE
    layout = fragments_of(request, designs)
    return Resources(
        accumulators=designs.area / (designs.waves * request.target.wave_size),
        registers=zeros,
        lds=zeros,
        resident=np.where(is_small, 2, 1),
        can_overlap=np.full_like(is_small, True),
        deferred_stores=np.floor(designs.area / (2 * layout.threads * store_run(request, designs))),
        spare=zeros,
        in_lds={},
        batch={
            operand.field: np.where(~is_small & operand.is_scale, 4, 1)
            for operand in request.operands
        },
        in_flight=zeros + 3,
        lds_traffic=zeros,
        accesses=8 + (designs.m + designs.n) / 8,
        loads=zeros,
        arithmetic=_arithmetic(request, _spread_along_weights(request, designs), layout),
    )


def vector_registers(request: Request, designs: Designs) -> Column:
    """A lane's, for all that the epilogue loads for each row or each column."""
    words = {axis: designs.repeats(axis) for axis in "mn"}
    words[request.command.fast_axis] *= designs.instruction.lane_results(request.target.wave_size)
    inputs = {node.source for node in request.epilogue if node.op in ("load", "gather")}
    vectors = [x for x in inputs if not {"m", "n"} <= set(x.axes)]
    along = (words[axis] for x in vectors for axis in x.axes if axis in words)
    return sum(along, np.zeros(len(designs.m)))


def store_run(request: Request, designs: Designs) -> Column:
    """The results that a lane stores at once, as `amd/geometry.py` orders them."""
    axis, run = request.command.fast_axis, designs.instruction.row_run
    own = [operand for operand in request.operands if operand.axis == axis]
    are_shuffled = any(operand.is_scale and operand.tensor.blocking for operand in own)
    tiles = designs.repeats(axis) / (2 if are_shuffled else 1)
    run = run if run > 1 else designs.instruction.lane_results(request.target.wave_size)
    most = 8 * ACCESS_BYTES // request.command.outputs[0][0].dtype.bits
    packs = np.where(divides(4, tiles), 4, np.where(divides(2, tiles), 2, 1))
    return np.minimum(run * packs.astype(np.float32), most)


def _deferrable(
    request: Request, designs: Designs, accumulators: Column, vgprs: Column, agprs: Column
) -> Column:
    """The stores whose data and offsets fit so many registers of either file."""
    outputs, run = request.command.outputs, store_run(request, designs)
    if len(outputs) > 1 or request.command.encoded or request.command.longest_block > 1:
        return np.zeros_like(run)
    words = np.ceil(run * (outputs[0][0].dtype.bits / 32))
    fitting = np.where(vgprs > 0, np.maximum(vgprs, agprs), 0) // (words + 1)
    return np.minimum(np.minimum(fitting, _DEFERRED_SHARE * accumulators // run), _MOST_DEFERRED)


def _spread_along_weights(request: Request, designs: Designs) -> Designs:
    """Waves that share a weight each dequantise it, so a good design has few that do."""
    axes = [operand.axis for operand in request.operands if operand.dequantising]
    if len(axes) != 1:
        return designs
    along = {f"waves_{axis}": designs.waves // (1 if axis in axes else 4) for axis in "mn"}
    return replace(designs, **along)  # type: ignore[arg-type]


def _arithmetic(request: Request, designs: Designs, layout: Fragments) -> Column:
    if depth := request.types.scaled_depth:
        per_result = 1 + (designs.instruction.accumulator.kind != "float")
        per_result += sum(each.block[0] == 1 for each in request.operands if each.is_scale) > 1
        results = (
            designs.repeats("m")
            * designs.repeats("n")
            * designs.instruction.lane_results(request.target.wave_size)
        )
        sums = np.maximum(layout.reads, designs.k / (designs.k_waves * depth))
        return sums * (results * per_result + designs.repeats("m"))
    codes, widening = layout.k_steps * layout.lane_k, designs.instruction.widens
    data = (x for x in request.operands if not x.is_scale)
    return sum(codes * designs.repeats(x.axis) * (x.dequantising + widening) for x in data)  # type: ignore[return-value]


def _temporaries(request: Request, designs: Designs) -> Column | int:
    """Registers for that arithmetic."""
    if request.types.scaled_depth:
        return (SCALING_LAG + 2) * designs.instruction.lane_results(request.target.wave_size) + 4
    weights = (each for each in request.operands if each.dequantising)
    words = sum(_DEQUANTISING + _PER_WEIGHT_TILE * designs.repeats(x.axis) for x in weights)
    if not designs.instruction.widens:
        return words
    # Each dequantised fragment meets a whole read of the other side, which so stays widened.
    held = [x.axis for x in request.operands if not (x.dequantising or x.is_scale)]
    steps = ACCESS_BYTES * 8 // designs.instruction.a.bits if request.dequantises else 1
    return words + steps * sum(designs.repeats(axis) for axis in held or "mn")


def _epilogue_registers(
    request: Request, designs: Designs, budget: Column, accumulators: Column
) -> Column:
    """Loads on their way, values being computed, and addresses. A small tile needs fewer."""
    loads = [node for node in request.epilogue if node.op == "load"]
    loaded = min(len(loads), 2) * np.minimum(budget // REGISTERS_PER_LOADED_WORD, MOST_LOADED_WORDS)
    if all(len({"m", "n"} & set(node.source.axes)) < 2 and not node.args for node in loads):
        loaded = np.minimum(loaded, vector_registers(request, designs))
    computed = min(8 * len(request.epilogue), 72)
    return np.minimum(loaded + computed + 16, 8 * accumulators + 32)
