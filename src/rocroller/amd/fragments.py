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

from rocroller.amd.geometry import ACCESS_BYTES, TRANSPOSE_LANES, transposed_run
from rocroller.amd.operands import OperandTile
from rocroller.command import SCALE_BLOCK
from rocroller.errors import Error
from rocroller.layout import BANK_BYTES, SharedLayout, largest_power_of_two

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
    stream: OperandTile, wave: Any, lane: Any, row: int = 0, k: int = 0
) -> tuple[Any, Any]:
    """The line and byte from which a lane's accesses count."""
    geometry, bits = stream.geometry, stream.tensor.dtype.bits
    size = geometry.instruction.size
    own_row, group, turn = lane % size, lane // size % geometry.k_groups, 0
    if stream.transposed:  # the lanes address a block row by row, and receive it column by column
        run = transposed_run(bits)
        across = TRANSPOSE_LANES // run
        own_row = own_row // TRANSPOSE_LANES * TRANSPOSE_LANES + lane % across * run
        turn = lane % TRANSPOSE_LANES // across
    own_k = group * SCALE_BLOCK if stream.is_scale else geometry.instruction_k(bits, group, 0)
    own_k = geometry.memory_k(0, own_k) + turn
    own_k += geometry.k_wave(wave) * (geometry.depth // geometry.k_waves)
    line, bit = stream.locate(
        geometry.wave_origin(stream.side, wave) + stream.side.position(0, own_row) + row,
        (own_k // SCALE_BLOCK if stream.is_scale else own_k) + k,
    )
    return line, bit // 8


def parts(stream: OperandTile) -> list[ReadGroup]:
    """A K tile's reads, in as many equal parts as the phases allow."""
    geometry = stream.geometry
    runs = {
        (tile, step): _runs(stream, tile, step)
        for tile in range(stream.side.repeats)
        for step in range(geometry.k_steps)
    }
    owners = _join(stream, [run for fragment in runs.values() for run in fragment])
    used = {
        fragment: [owners[line, byte + i] for line, byte, count in its for i in range(count)]
        for fragment, its in runs.items()
    }
    all_tiles = range(stream.side.repeats)
    is_columns = stream.side is geometry.columns
    by_phase = [
        list(itertools.product(phase.columns if is_columns else all_tiles, phase.k_steps))
        for phase in geometry.phases
    ]
    # Loads from memory are one part, so that those of one cache line can follow each other.
    for size in range(1 if stream.in_lds else len(by_phase), len(by_phase) + 1):
        groups = [sum(by_phase[i : i + size], []) for i in range(0, len(by_phase), size)]  # noqa: RUF017
        accesses = [dict.fromkeys(a for f in group for a, _ in used[f]) for group in groups]
        if len(by_phase) % size == 0 and sum(map(len, accesses)) == len(set().union(*accesses)):
            break
    return [
        _part(list(its), {f: used[f] for f in g}) for g, its in zip(groups, accesses, strict=True)
    ]


def shared_layout(stream: OperandTile, first: FragmentRead, swizzle: bool) -> SharedLayout:
    """The stream's LDS buffer, swizzled on request for reads like `first`."""
    width = stream.pitch if stream.is_padded else first.width
    layout = SharedLayout(stream.to_lds(stream.line_bytes), max(stream.pitch, width, BANK_BYTES))
    if not swizzle or layout.line_bytes % (2 * layout.granule):
        return layout
    target = stream.geometry.target
    line, byte = lane_origin(stream, 0, np.array(target.lds_lane_groups(width)))
    return layout.without_conflicts(line, stream.to_lds(byte), target.lds_banks)


_Run = tuple[int, int, int]  # line, byte, count


def _runs(stream: OperandTile, tile: int, step: int) -> list[_Run]:
    """Lane 0's bytes of one fragment, in the order that the instruction wants."""
    geometry, bits = stream.geometry, stream.tensor.dtype.bits
    if stream.is_scale:
        count, ks = 1, [geometry.memory_k(step, 0) // SCALE_BLOCK]
    else:
        count = 1
        if stream.transposed:
            count = transposed_run(bits)
        elif stream.k_in_line:
            blocking = stream.tensor.blocking
            count = largest_power_of_two(blocking.k if blocking else 0, min(geometry.lane_k, 16))
        elements = range(0, geometry.lane_k, count)
        ks = [geometry.memory_k(step, geometry.instruction_k(bits, 0, e)) for e in elements]
    places = [stream.locate(stream.side.position(tile, 0), k) for k in ks]
    if stream.tensor.blocking:
        _check_separable(stream, stream.side.position(tile, 0), ks, places)
    return [(line, bit // 8, count * bits // 8) for line, bit in places]


def every_lane(stream: OperandTile, row: int = 0, k: int = 0) -> tuple[np.ndarray, np.ndarray]:
    geometry = stream.geometry
    return lane_origin(
        stream, *np.divmod(np.arange(geometry.threads), geometry.target.wave_size), row, k
    )


def _check_separable(stream: OperandTile, row: int, ks: list[int], places: list[Any]) -> None:
    own_line, own_byte = every_lane(stream)
    for k, (line, bit) in zip(ks, places, strict=True):
        lines, bytes_ = every_lane(stream, row, k)
        if (lines != own_line + line).any() or (bytes_ != own_byte + bit // 8).any():
            raise Error(
                f"the blocks of the pre-shuffled {stream.tensor.name} do not line up with a wave's "
                f"{stream.side.wave_extent} rows; use a tile that gives each wave whole blocks"
            )


def _join(stream: OperandTile, runs: list[_Run]) -> dict[tuple[int, int], tuple[_Run, int]]:
    """For each byte of the runs, the access that brings it and its place in that access."""
    if not stream.transposed:
        common = int(np.gcd.reduce(every_lane(stream)[1], initial=stream.line_bytes))
        widest = largest_power_of_two(common, ACCESS_BYTES)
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


def _part(runs: list[_Run], fragments: dict[Fragment, list[tuple[_Run, int]]]) -> ReadGroup:
    words, placed = 0, {}
    for run in runs:
        count = -(-run[2] // 4)
        words += words % 2 * (count > 1)  # tuples start on an even register
        placed[run] = FragmentRead(*run, words)
        words += count
    places = {f: [placed[run].word * 4 + i for run, i in its] for f, its in fragments.items()}
    return ReadGroup(tuple(placed.values()), words, places)
