"""What bringing one operand to the matrix instructions takes: registers, LDS and accesses."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from rocroller.amd.fit import KEPT_OFFSETS
from rocroller.amd.geometry import deepest_phase
from rocroller.amd.passes import LDS_ALIGNMENT
from rocroller.amd.wave import LDS_OFFSET_LIMIT
from rocroller.choose.amd.columns import Column, divides
from rocroller.choose.amd.designs import Designs
from rocroller.choose.amd.request import OperandPath, Request
from rocroller.solution.solution import STRAIGHT_TO_LDS

_GATHERING = 4  # registers
SMALL_TILE = 2**14  # results
_NARROW_LOADS = 36  # registers, at most, for the pieces of unaligned loads
_LINE_PADDING = 16  # bytes, and twice that for a transposing read


class Fragments(NamedTuple):
    """How a wave takes one K tile, whichever the operand."""

    threads: Column  # of the workgroup
    k_steps: Column  # matrix instructions along k
    copies: int  # lanes that hold the same elements
    lane_k: float  # a lane's elements of an operand, in one instruction
    reads: Column  # from LDS; each feeds as many steps as 16 bytes allow
    held_reads: Column  # those whose registers are live at once
    reads_early: Column  # whether any is made during the K tile before


class OperandUse(NamedTuple):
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


def fragments_of(request: Request, designs: Designs) -> Fragments:
    lanes, instruction = request.target.wave_size, designs.instruction
    k_steps = designs.k / (designs.k_waves * instruction.k)
    copies = lanes // instruction.size if instruction.k_groups else 1
    lane_k = instruction.k * instruction.size * copies / lanes
    reads = np.maximum(k_steps * min(lane_k * instruction.a.bits / 128, 1), 1)
    if depth := request.types.scaled_depth:
        along_m, along_n = designs.repeats("m"), designs.repeats("n")
        most = deepest_phase(instruction, request.target, along_m * along_n, along_m + along_n)
        most = np.inf if request.has_fixed_order else most
        steps = np.minimum(2 ** np.floor(np.log2(np.maximum(most, 1))), depth / instruction.k)
        reads = np.maximum(np.minimum(reads, k_steps / steps), 1)
    # Two sets of registers take turns, unless the unrolled loop has an odd number of reads.
    can_alternate = divides(2, reads) | divides(2, designs.stages)
    ring = np.where(can_alternate, 2, np.maximum(reads, 2))
    held_reads = np.maximum(ring, 2 * np.minimum(designs.lds_prefetch, reads))
    early = designs.lds_prefetch > 0
    return Fragments(designs.waves * lanes, k_steps, copies, lane_k, reads, held_reads, early)


def use_of(
    request: Request, designs: Designs, layout: Fragments, operand: OperandPath
) -> OperandUse:
    extent = designs.extent(operand.axis)
    repeats = designs.repeats(operand.axis)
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
    buffers = designs.stages * np.ceil(buffer_bytes / LDS_ALIGNMENT) * LDS_ALIGNMENT
    return OperandUse(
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
    request: Request, designs: Designs, layout: Fragments, operand: OperandPath, repeats: Column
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
            along_rows = along_rows * designs.instruction.lane_results(request.target.wave_size)
        return along_rows * np.ceil(steps * designs.instruction.k / depth)
    if operand.is_scale and designs.instruction.takes_whole_scales:
        scales = repeats * steps * designs.instruction.k / operand.block[1]
        return scales if operand.transposed or operand.tensor.blocking else scales / 4
    if operand.is_scale and operand.tensor.blocking:
        words = np.ceil(repeats / 2) * np.ceil(steps / 2)
        return np.where(divides(2, repeats), words, 2 * words)
    if operand.is_scale:
        return repeats * (steps if operand.transposed else np.ceil(steps / 4))
    words = repeats * steps * (layout.lane_k * operand.bits / 32)
    if operand.transposed and operand.bits in (8, 16):  # odd repeats are read an element to a word
        return np.where(divides(4, repeats), words, words * (32 / operand.bits))
    return words


def _batch(request: Request, designs: Designs, operand: OperandPath) -> Column:
    """K tiles to fetch at once, if through LDS: a count that needs little more unrolling."""
    plain = operand.is_scale and not operand.transposed and not operand.tensor.blocking
    if not plain or operand.path != "lds" or request.fixed.get("ping_pong"):
        return np.ones_like(designs.k)
    line_bytes = designs.k * (operand.tensor.dtype.bits / (8 * operand.block[1]))
    usual = np.where(designs.k <= 256, np.where(designs.stages == 3, 3, 4), 1)
    wanted = request.fixed.get("scale_tiles", usual)
    return np.where(divides(4, line_bytes) & (designs.prefetch > 0), wanted, 1)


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
    many = (designs.area > SMALL_TILE) & ((designs.stages <= 2) | (batch > 1))
    return shared & many & (not operand.tensor.blocking and operand.block[0] == 1)


def _filling(
    request: Request, layout: Fragments, operand: OperandPath, tile_bytes: Column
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
    request: Request, layout: Fragments, operand: OperandPath, repeats: Column, words: Column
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
            held = np.where((layout.reads == 1) & divides(2, repeats), held / 2, held)
        elif request.types.scaled_depth:  # and with no early read, this one has no second set
            held = np.where((layout.reads == 1) & ~layout.reads_early, words, held)
    if operand.bits == 6:  # one access brings parts of two instructions' operands
        held = held * np.minimum(layout.k_steps, 2)
    lds_transposes = operand.transposed and operand.bits in target.transposing_read_bits
    addresses = repeats + 4 if lds_transposes else layout.reads
    return held + (2 * addresses if target.lds_bytes > LDS_OFFSET_LIMIT else addresses)


def _transposing(layout: Fragments, operand: OperandPath, words: Column) -> Column | int:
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
