"""The accesses by which a lane gets its share of each matrix instruction.

A fragment is what one lane gives to one instruction. An element's place is a part that depends on
the lane plus a part that depends on the fragment. So listing lane 0's bytes and joining neighbours
gives the widest accesses for every lane, whatever the type, transpose or shuffle.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rocroller.amd.geometry import ACCESS_BYTES
from rocroller.amd.operands import OperandTile
from rocroller.amd.transposes import addressed, transposed_run
from rocroller.amd.wave import words_for
from rocroller.command import SCALE_BLOCK
from rocroller.errors import Error
from rocroller.layout import BANK_BYTES, Layout, SharedLayout, largest_power_of_two

Fragment = tuple[int, int]  # (tile, k step)


class FragmentRead(NamedTuple):
    """`width` bytes, this far from the lane's own line and byte, for the registers from `word`."""

    line: int
    byte: int
    width: int
    word: int


@dataclass(frozen=True)
class ReadGroup:
    """The reads for some adjacent phases. They fill one block of `words` registers."""

    accesses: tuple[FragmentRead, ...]
    words: int
    fragments: dict[Fragment, list[int]]  # where each of its bytes is in the block


def lane_origin(
    operand: OperandTile, wave: Any, lane: Any, row: int = 0, k: int = 0
) -> tuple[Any, Any]:
    """The line and byte from which a lane's accesses count."""
    geometry, bits = operand.geometry, operand.tensor.dtype.bits
    size = geometry.instruction.size
    own_row = geometry.instruction.row_of_a(lane) if operand.split is geometry.rows else lane % size
    group, turn = lane // size % geometry.k_groups, 0
    if operand.is_read_transposed:
        own_row, group, turn = addressed(geometry.target, bits, lane, own_row, group)
    own_k = geometry.instruction_k(bits, group, 0)
    if operand.scales_sums:
        own_k = 0 * group  # the same in every lane
        if operand.split is geometry.rows:
            own_row = _results(operand).position("row", lane=lane)
    elif operand.is_scale and geometry.dots.types.is_scaled:
        own_k = group * (0 if geometry.instruction.takes_whole_scales else SCALE_BLOCK)
    own_k = geometry.memory_k(0, own_k) + turn
    own_k += geometry.k_wave(wave) * (geometry.depth // geometry.k_waves)
    own_row = geometry.wave_origin(operand.split, wave) + operand.split.position(0, own_row)
    line, bit = operand.locate(own_row // operand.block[0] + row, own_k // operand.block[1] + k)
    return line, bit // 8


def parts(operand: OperandTile) -> list[ReadGroup]:
    """A K tile's reads, in as many equal parts as the phases allow."""
    geometry = operand.geometry
    runs = {
        (tile, step): _runs(operand, tile, step)
        for tile in range(operand.split.repeats)
        for step in range(geometry.k_steps)
    }
    owners = _join(operand, [run for fragment in runs.values() for run in fragment])
    used = {
        fragment: [owners[line, byte + i] for line, byte, count in its for i in range(count)]
        for fragment, its in runs.items()
    }
    all_tiles = range(operand.split.repeats)
    is_columns = operand.split is geometry.columns
    by_phase = [
        list(itertools.product(phase.columns if is_columns else all_tiles, phase.k_steps))
        for phase in geometry.phases
    ]

    def in_groups_of(size: int) -> list[dict[Fragment, list[tuple[_Run, int]]]]:
        groups = (by_phase[first : first + size] for first in range(0, len(by_phase), size))
        return [{each: used[each] for each in itertools.chain(*group)} for group in groups]

    # Loads from memory are one part, so that those of one cache line can follow each other.
    sizes = range(1 if operand.in_lds else len(by_phase), len(by_phase) + 1)
    splits = (in_groups_of(size) for size in sizes if len(by_phase) % size == 0)
    return [*map(_part, next(groups for groups in splits if _share_no_access(groups)))]


def shared_layout(operand: OperandTile, first: FragmentRead) -> SharedLayout:
    """The operand's LDS buffer, swizzled on request for reads like `first`."""
    if operand.path == "tensor":
        return SharedLayout(operand.line_bytes + operand.padding, ACCESS_BYTES)
    width = operand.pitch if operand.is_padded else first.width
    layout = SharedLayout(operand.to_lds(operand.line_bytes), max(operand.pitch, width, BANK_BYTES))
    if not operand.swizzled or layout.line_bytes % (2 * layout.granule):
        return layout
    target = operand.geometry.target
    line, byte = lane_origin(operand, 0, np.array(target.lds_lane_groups(width)))
    return layout.without_conflicts(line, operand.to_lds(byte), target.lds_banks)


_Run = tuple[int, int, int]  # line, byte, count


def _runs(operand: OperandTile, tile: int, step: int) -> list[_Run]:
    """Lane 0's bytes of one fragment, in the order that the instruction wants.

    Codes that are dequantised come for all the steps of a phase, and scales for each result.
    """
    geometry, bits, rows = operand.geometry, operand.tensor.dtype.bits, [0]
    if operand.is_scale:
        first = geometry.memory_k(step, 0) // operand.block[1]
        count, ks = 1, [*range(first, first + geometry.lane_scales)]
        if operand.scales_sums and operand.split is geometry.rows:
            rows = _results(operand).offsets("row")
    else:
        steps, lane_k = geometry.step_size if operand.factor.dequantised else 1, geometry.lane_k
        count, first = 1, step - step % steps
        if operand.is_read_transposed:
            count = transposed_run(geometry.target, bits)
        elif operand.k_in_line:
            blocking = operand.tensor.blocking
            count = largest_power_of_two(blocking.k if blocking else 0, min(steps * lane_k, 16))
        ks = [
            geometry.memory_k(first + e // lane_k, geometry.instruction_k(bits, 0, e % lane_k))
            for e in range(0, steps * lane_k, count)
        ]
    runs = []
    for row in (operand.split.position(tile, row) // operand.block[0] for row in rows):
        places = [operand.locate(row, k) for k in ks]
        if operand.tensor.blocking:
            _check_separable(operand, row, ks, places)
        runs += [(line, bit // 8, count * bits // 8) for line, bit in places]
    return runs


def _results(operand: OperandTile) -> Layout:
    geometry = operand.geometry
    return geometry.instruction.result_layout(geometry.target.wave_size)


def every_lane(operand: OperandTile, row: int = 0, k: int = 0) -> tuple[np.ndarray, np.ndarray]:
    geometry = operand.geometry
    wave, lane = np.divmod(np.arange(geometry.threads), geometry.target.wave_size)
    return lane_origin(operand, wave, lane, row, k)


def _check_separable(operand: OperandTile, row: int, ks: list[int], places: list[Any]) -> None:
    own_line, own_byte = every_lane(operand)
    for k, (line, bit) in zip(ks, places, strict=True):
        lines, bytes_ = every_lane(operand, row, k)
        if (lines != own_line + line).any() or (bytes_ != own_byte + bit // 8).any():
            raise Error(
                f"the blocks of the pre-shuffled {operand.tensor.name} do not line up with a "
                f"wave's {operand.split.wave_extent} rows; use a tile that gives each wave "
                "whole blocks"
            )


def _join(operand: OperandTile, runs: list[_Run]) -> dict[tuple[int, int], tuple[_Run, int]]:
    """For each byte of the runs, the access that brings it and its place in that access."""
    if not operand.is_read_transposed:
        common = int(np.gcd.reduce(every_lane(operand)[1], initial=operand.line_bytes))
        widest = largest_power_of_two(common, operand.widest_access)
        left = {(line, byte + i) for line, byte, count in runs for i in range(count)}
        runs = []
        for line, byte in sorted(left):
            if runs and runs[-1][0] == line and byte < runs[-1][1] + runs[-1][2]:
                continue
            width = largest_power_of_two(byte, widest)
            while any((line, byte + i) not in left for i in range(width)):
                width //= 2
            runs.append((line, byte, width))
    return {(run[0], run[1] + i): (run, i) for run in runs for i in range(run[2])}


def _accesses_of(fragments: dict[Fragment, list[tuple[_Run, int]]]) -> list[_Run]:
    return list(dict.fromkeys(run for bytes_ in fragments.values() for run, _ in bytes_))


def _share_no_access(groups: list[dict[Fragment, list[tuple[_Run, int]]]]) -> bool:
    accesses = [run for group in groups for run in _accesses_of(group)]
    return len(accesses) == len(set(accesses))


def _part(fragments: dict[Fragment, list[tuple[_Run, int]]]) -> ReadGroup:
    words, placed = 0, {}
    for run in _accesses_of(fragments):
        count = words_for(run[2])
        if count > 1:  # tuples start on an even register
            words += words % 2
        placed[run] = FragmentRead(*run, words)
        words += count
    places = {f: [placed[run].word * 4 + i for run, i in its] for f, its in fragments.items()}
    return ReadGroup(tuple(placed.values()), words, places)
