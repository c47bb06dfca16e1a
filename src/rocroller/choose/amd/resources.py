"""The registers, LDS and accesses that designs take, estimated from above with no code made."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from rocroller.amd.fit import KEPT_OFFSETS
from rocroller.amd.geometry import ACCESS_BYTES, deepest_phase
from rocroller.amd.multiply import SCALING_LAG
from rocroller.amd.wave import LDS_OFFSET_LIMIT
from rocroller.choose.amd.columns import Column, Columns
from rocroller.choose.amd.designs import Designs
from rocroller.choose.amd.request import OperandPath, Request
from rocroller.compute.budget import MOST_LOADED_WORDS, REGISTERS_PER_LOADED_WORD
from rocroller.solution.solution import STRAIGHT_TO_LDS

VGPRS = 256
_SPARE_REGISTERS = 14
_SPARE_IF_ALIGNED = 10  # of those, what only unaligned operands take
_GATHERING = 4  # registers
_SMALL_TILE = 2**14  # results
_NARROW_LOADS = 36  # registers, at most, for the pieces of unaligned loads
_DEQUANTISING, _PER_WEIGHT_TILE = 28, 5  # registers: for codes on their way, and for each scale
_DEFERRED_SHARE, _MOST_DEFERRED = 0.75, 32  # the rest leave during the first K tiles anyway
_LDS_ALIGNMENT = 256
_LOST_IN_A_BANK = 16  # registers
_LINE_PADDING = 16  # bytes, and twice that for a transposing read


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


class _Fragments(NamedTuple):
    """How a wave takes one K tile, whichever the operand."""

    threads: Column  # of the workgroup
    k_steps: Column  # matrix instructions along k
    copies: int  # lanes that hold the same elements
    lane_k: float  # a lane's elements of an operand, in one instruction
    reads: Column  # from LDS; each feeds as many steps as 16 bytes allow
    held_reads: Column  # those whose registers are live at once
    reads_early: Column  # whether any is made during the K tile before


class _OperandUse(NamedTuple):
    """One operand's part of the Resources. The registers are a lane's."""

    in_lds: Column
    batch: Column
    carried: Column  # registers that live through the loop
    fragments: Column  # registers for what is read from LDS
    narrow: Column  # registers for unaligned loads, which are dead before the fragments are read
    lds: Column
    lds_traffic: Column
    accesses: Column
    loads: Column
    in_flight: Column


def resources_of(request: Request, designs: Designs) -> Resources:
    target, layout = request.target, _fragments(request, designs)
    uses = {operand: _use(request, designs, layout, operand) for operand in request.operands}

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
        registers, room = np.maximum(vgprs, accumulators), np.minimum(VGPRS, budget)
    else:
        has_agprs = (target.accumulators == "unified") & (budget > VGPRS)
        registers = vgprs + accumulators
        # Sums that are scaled stay in VGPRs, and then it is the fragments that move.
        in_agprs = total("fragments") if request.types.scaled_depth else accumulators
        room = np.minimum(target.vector_registers, budget) - accumulators
        room = room + np.where(has_agprs, in_agprs, 0)
        if target.vector_registers > VGPRS:  # a tuple lies in one bank, which leaves holes
            room = room - _LOST_IN_A_BANK * ((np.minimum(registers, budget) - 1) // VGPRS)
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
        idle, idle_agprs = (np.minimum(x, VGPRS - moved) for x in (idle, idle_agprs))
        idle_agprs, resident = np.maximum(idle_agprs, 0), np.where(moved <= VGPRS, resident, 0)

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
    zeros, is_small = np.zeros(len(designs.m)), designs.area <= _SMALL_TILE
    layout = _fragments(request, designs)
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
    words = {axis: _repeats(designs, axis) for axis in "mn"}
    words[request.command.fast_axis] *= _lane_results(request, designs)
    inputs = {node.source for node in request.epilogue if node.op in ("load", "gather")}
    vectors = [x for x in inputs if not {"m", "n"} <= set(x.axes)]
    along = (words[axis] for x in vectors for axis in x.axes if axis in words)
    return sum(along, np.zeros(len(designs.m)))


def store_run(request: Request, designs: Designs) -> Column:
    """The results that a lane stores at once, as `amd/geometry.py` orders them."""
    axis, run = request.command.fast_axis, designs.instruction.row_run
    own = [operand for operand in request.operands if operand.axis == axis]
    are_shuffled = any(operand.is_scale and operand.tensor.blocking for operand in own)
    tiles = _repeats(designs, axis) / (2 if are_shuffled else 1)
    run = run if run > 1 else _lane_results(request, designs)
    most = 8 * ACCESS_BYTES // request.command.outputs[0][0].dtype.bits
    packs = np.where(_divides(4, tiles), 4, np.where(_divides(2, tiles), 2, 1))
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


def _repeats(designs: Designs, axis: str) -> Column:
    """A wave's matrix instructions along m or n."""
    return designs.extent(axis) / (designs.waves_along(axis) * designs.instruction.size)


def _lane_results(request: Request, designs: Designs) -> int:
    return designs.instruction.size**2 // request.target.wave_size


def _arithmetic(request: Request, designs: Designs, layout: _Fragments) -> Column:
    if depth := request.types.scaled_depth:
        per_result = 1 + (designs.instruction.accumulator.kind != "float")
        per_result += sum(each.block[0] == 1 for each in request.operands if each.is_scale) > 1
        results = _repeats(designs, "m") * _repeats(designs, "n") * _lane_results(request, designs)
        sums = np.maximum(layout.reads, designs.k / (designs.k_waves * depth))
        return sums * (results * per_result + _repeats(designs, "m"))
    codes, widening = layout.k_steps * layout.lane_k, designs.instruction.widens
    data = (x for x in request.operands if not x.is_scale)
    return sum(codes * _repeats(designs, x.axis) * (x.dequantising + widening) for x in data)  # type: ignore[return-value]


def _temporaries(request: Request, designs: Designs) -> Column | int:
    """Registers for that arithmetic."""
    if request.types.scaled_depth:
        return (SCALING_LAG + 2) * _lane_results(request, designs) + 4
    weights = (each for each in request.operands if each.dequantising)
    words = sum(_DEQUANTISING + _PER_WEIGHT_TILE * _repeats(designs, x.axis) for x in weights)
    if not designs.instruction.widens:
        return words
    # Each dequantised fragment meets a whole read of the other side, which so stays widened.
    held = [x.axis for x in request.operands if not (x.dequantising or x.is_scale)]
    steps = ACCESS_BYTES * 8 // designs.instruction.a.bits if request.dequantises else 1
    return words + steps * sum(_repeats(designs, axis) for axis in held or "mn")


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


def _fragments(request: Request, designs: Designs) -> _Fragments:
    lanes, instruction = request.target.wave_size, designs.instruction
    k_steps = designs.k / (designs.k_waves * instruction.k)
    copies = lanes // instruction.size if instruction.k_groups else 1
    lane_k = instruction.k * instruction.size * copies / lanes
    reads = np.maximum(k_steps * min(lane_k * instruction.a.bits / 128, 1), 1)
    if depth := request.types.scaled_depth:
        along_m, along_n = _repeats(designs, "m"), _repeats(designs, "n")
        most = deepest_phase(instruction, request.target, along_m * along_n, along_m + along_n)
        most = np.inf if request.has_fixed_order else most
        steps = np.minimum(2 ** np.floor(np.log2(np.maximum(most, 1))), depth / instruction.k)
        reads = np.maximum(np.minimum(reads, k_steps / steps), 1)
    # Two sets of registers take turns, unless the unrolled loop has an odd number of reads.
    can_alternate = _divides(2, reads) | _divides(2, designs.stages)
    ring = np.where(can_alternate, 2, np.maximum(reads, 2))
    held_reads = np.maximum(ring, 2 * np.minimum(designs.lds_prefetch, reads))
    early = designs.lds_prefetch > 0
    return _Fragments(designs.waves * lanes, k_steps, copies, lane_k, reads, held_reads, early)


def _use(
    request: Request, designs: Designs, layout: _Fragments, operand: OperandPath
) -> _OperandUse:
    extent = designs.extent(operand.axis)
    repeats = _repeats(designs, operand.axis)
    words = _words(request, designs, layout, operand, repeats)
    batch = _batch(request, designs, operand)
    in_lds = _in_lds(request, designs, operand, batch)
    tile_bytes = extent * designs.k * (operand.bits / 8)
    fills, buffer_bytes = _filling(request, layout, operand, tile_bytes)
    if operand.path == "tensor":
        padding = _LINE_PADDING * (2 * designs.k if operand.transposed else extent)
        fills, buffer_bytes = np.ones_like(fills), tile_bytes + padding

    # Through LDS, a lane keeps its share of each tile that is not loaded there directly.
    staged_tiles = np.maximum(designs.prefetch, batch) if operand.path == "lds" else 0
    staged = staged_tiles * buffer_bytes / (4 * layout.threads)
    ahead = designs.stages - 1 if operand.path in STRAIGHT_TO_LDS else designs.prefetch
    # With no LDS, it keeps the fragments of the tile in use and of those that are prefetched.
    loaded_tiles = np.where(designs.prefetch > 0, np.maximum(designs.prefetch, 2), 1)
    loads = 2 * layout.k_steps if operand.transposed else repeats
    if _is_block_scale(request, operand):
        loads = words if operand.transposed else np.minimum(words, 4 * repeats)
    elif operand.is_scale and operand.tensor.blocking:
        loads = np.minimum(loads, words)

    offsets = np.where(in_lds, fills, loads)
    # A gathered row's offset cannot be recomputed, and its position is held until that is made.
    offsets = (
        offsets + _GATHERING if request.is_gathered(operand) else np.minimum(offsets, KEPT_OFFSETS)
    )
    offsets = offsets + (0 if operand.is_scale and operand.tensor.blocking else 2)
    reading = np.where(in_lds, _reading(request, layout, operand, repeats, words), 0)
    is_narrow = operand.tensor.align < 4 and not operand.tensor.blocking
    buffers = designs.stages * np.ceil(buffer_bytes / _LDS_ALIGNMENT) * _LDS_ALIGNMENT
    return _OperandUse(
        in_lds=in_lds,
        batch=np.where(in_lds, batch, 1),
        carried=offsets + np.where(in_lds, staged, loaded_tiles * words),
        fragments=reading + _transposing(layout, operand, words),
        narrow=np.minimum(_NARROW_LOADS, 4 * words) if is_narrow else np.zeros_like(words),
        lds=np.where(in_lds, buffers, 0),
        lds_traffic=np.where(in_lds, tile_bytes + 4 * words * layout.threads, 0),
        accesses=_accesses(operand, words, np.where(in_lds, fills, 0)),
        loads=np.where(in_lds, fills / batch, np.maximum(loads, words / 4)),
        in_flight=np.where(in_lds, ahead, loaded_tiles - 1),
    )


def _is_block_scale(request: Request, operand: OperandPath) -> bool:
    """Whether it has scales or zero points that no matrix instruction takes."""
    return operand.is_scale and (request.dequantises or request.types.scaled_depth > 0)


def _words(
    request: Request, designs: Designs, layout: _Fragments, operand: OperandPath, repeats: Column
) -> Column:
    """Registers of a lane that the fragments of one K tile take."""
    steps = layout.k_steps
    if _is_block_scale(request, operand):
        rows, depth = operand.block
        along_rows = np.ceil(
            repeats * designs.instruction.size / max(rows, designs.instruction.size)
        )
        if request.dequantises:  # a lane has its own part of each span that the wave reads
            return along_rows * np.ceil(steps * layout.lane_k / min(depth, 32))
        if rows == 1 and operand.axis == request.command.fast_axis:
            along_rows = along_rows * _lane_results(request, designs)
        return along_rows * np.ceil(steps * designs.instruction.k / depth)
    if operand.is_scale and designs.instruction.takes_whole_scales:
        scales = repeats * steps * designs.instruction.k / operand.block[1]
        return scales if operand.transposed or operand.tensor.blocking else scales / 4
    if operand.is_scale and operand.tensor.blocking:
        words = np.ceil(repeats / 2) * np.ceil(steps / 2)
        return np.where(_divides(2, repeats), words, 2 * words)
    if operand.is_scale:
        return repeats * (steps if operand.transposed else np.ceil(steps / 4))
    words = repeats * steps * (layout.lane_k * operand.bits / 32)
    if operand.transposed and operand.bits in (8, 16):  # odd repeats are read an element to a word
        return np.where(_divides(4, repeats), words, words * (32 / operand.bits))
    return words


def _batch(request: Request, designs: Designs, operand: OperandPath) -> Column:
    """K tiles to fetch at once, if through LDS: a count that needs little more unrolling."""
    plain = operand.is_scale and not operand.transposed and not operand.tensor.blocking
    if not plain or operand.path != "lds" or request.fixed.get("ping_pong"):
        return np.ones_like(designs.k)
    line_bytes = designs.k * (operand.tensor.dtype.bits / (8 * operand.block[1]))
    usual = np.where(designs.k <= 256, np.where(designs.stages == 3, 3, 4), 1)
    wanted = request.fixed.get("scale_tiles", usual)
    return np.where(_divides(4, line_bytes) & (designs.prefetch > 0), wanted, 1)


def _in_lds(request: Request, designs: Designs, operand: OperandPath, batch: Column) -> Column:
    shared = designs.sharing(operand.axis) > 1
    if operand.field in request.fixed:
        return np.full_like(shared, operand.path != "registers")
    if not operand.is_scale:
        skips = ~shared | (designs.pair_skips_lds > 0) & designs.is_pairs(operand.axis)
        return ~(skips & request.may_skip_lds(operand))
    if request.fixed.get("scale_tiles", 1) > 1:
        return batch > 1
    # Few scales are not worth a buffer and its waits.
    many = (designs.area > _SMALL_TILE) & ((designs.stages <= 2) | (batch > 1))
    return shared & many & (not operand.tensor.blocking and operand.block[0] == 1)


def _filling(
    request: Request, layout: _Fragments, operand: OperandPath, tile_bytes: Column
) -> tuple[Column, Column]:
    """A lane's accesses that fill one LDS buffer, and the buffer's bytes."""
    width: Column | int
    pitch: Column | int
    if operand.transposed and operand.bits == 6:
        width, pitch = 12, 16
    elif operand.path == "direct" and request.target.direct_load_bytes == (4,):
        width = pitch = 4
    else:
        lane_bytes = tile_bytes / layout.threads
        width = pitch = np.where(lane_bytes >= 16, 16, np.where(lane_bytes >= 8, 8, 4))
    fills = np.ceil(tile_bytes / (width * layout.threads))
    return fills, fills * layout.threads * pitch


def _reading(
    request: Request, layout: _Fragments, operand: OperandPath, repeats: Column, words: Column
) -> Column:
    """Registers for what is read from LDS, and for its addresses."""
    target = request.target
    if operand.is_scale:
        held = 2 * words
    else:
        held = words * (layout.held_reads / layout.reads)
        if operand.dequantising:  # each read of it lasts for several of the other's
            held = np.minimum(held * 16 / operand.bits, 2 * words)
        if operand.axis != request.command.fast_axis:  # its only read is made in two halves
            held = np.where((layout.reads == 1) & _divides(2, repeats), held / 2, held)
        elif request.types.scaled_depth:  # and with no early read, this one has no second set
            held = np.where((layout.reads == 1) & ~layout.reads_early, words, held)
    if operand.bits == 6:  # one access brings parts of two instructions' operands
        held = held * np.minimum(layout.k_steps, 2)
    lds_transposes = operand.transposed and operand.bits in target.transposing_read_bits
    addresses = repeats + 4 if lds_transposes else layout.reads
    return held + (2 * addresses if target.lds_bytes > LDS_OFFSET_LIMIT else addresses)


def _transposing(layout: _Fragments, operand: OperandPath, words: Column) -> Column | int:
    """Registers in which a transposed operand's elements are put in order."""
    if not operand.transposed or operand.is_scale:
        return 0
    unpacking = words / layout.k_steps + 4
    # Wide elements are swapped a pair of words at a time.
    return np.minimum(unpacking, 12 * layout.copies) if operand.bits >= 16 else unpacking


def _accesses(operand: OperandPath, words: Column, fills: Column) -> Column:
    """Instructions that bring the fragments, two for each fill of LDS, and four to move along k."""
    if operand.transposed:
        fragments = 2 * words  # a read and a permute
    elif operand.is_scale:
        fragments = words
    else:
        fragments = words / 4
    return fragments + 2 * fills + 4


def _divides(divisor: int, values: Column) -> Column:
    """NumPy's remainder is many times slower."""
    quotients = values / divisor
    return quotients == np.floor(quotients)
