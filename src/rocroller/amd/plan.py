"""All that is decided about a loop of dots before it has steps."""

from __future__ import annotations

import math
from dataclasses import dataclass

from rocroller.amd import fragments
from rocroller.amd.fragments import ReadGroup
from rocroller.amd.geometry import Geometry, geometry
from rocroller.amd.operands import OperandTile, operands
from rocroller.errors import Error
from rocroller.layout import SharedLayout
from rocroller.program.dots import DotLoop
from rocroller.solution import Solution
from rocroller.target import Target


@dataclass(frozen=True)
class Buffering:
    """An operand with its reads, and the rings of buffers that it passes through."""

    operand: OperandTile
    parts: list[ReadGroup]
    layout: SharedLayout | None  # of its LDS buffers
    lds_buffers: int
    staged_tiles: int  # K tiles of registers between memory and LDS
    parts_ahead: int  # that are read during an earlier K tile
    fragment_sets: int  # blocks of registers, each for one part, which are used in turn
    batch: int = 1  # K tiles that are loaded at once; if several, they are the staged tiles

    @property
    def period(self) -> int:
        """K tiles after which every ring is back where it was."""
        ring_tiles = (
            self.fragment_sets // math.gcd(self.fragment_sets, len(self.parts))
            if self.parts_ahead
            else 1
        )
        return math.lcm(self.lds_buffers or 1, self.staged_tiles or 1, ring_tiles)

    def slot(self, tile: int, part: int) -> int:
        return ((tile if self.parts_ahead else 0) * len(self.parts) + part) % self.fragment_sets


@dataclass(frozen=True)
class AmdPlan:
    solution: Solution
    geometry: Geometry
    bufferings: dict[str, Buffering]
    opening: AmdPlan | None = None  # for the loop that comes first, if one does

    @property
    def unroll(self) -> int:
        return math.lcm(*(buffering.period for buffering in self.bufferings.values()))

    @property
    def least_tile_length(self) -> int:
        """A K tile's matrix instructions, and the accesses that bring their fragments."""
        accesses = sum(
            len(part.accesses) for buffering in self.bufferings.values() for part in buffering.parts
        )
        return accesses + self.geometry.tile_instructions


def plan(dots: DotLoop, solution: Solution, target: Target) -> AmdPlan:
    shape = geometry(dots, solution, target)
    bufferings = {
        operand.name: _buffering(operand, solution) for operand in operands(shape, solution)
    }
    if all(buffering.batch != solution.scale_tiles for buffering in bufferings.values()):
        raise Error(
            "fetching several K tiles of scales needs plain ones that run along k and go through "
            "LDS, a K tile in multiples of 128, prefetch, and no ping-pong; use those"
        )
    return AmdPlan(solution, shape, bufferings)


def _buffering(operand: OperandTile, solution: Solution) -> Buffering:
    parts = fragments.parts(operand)
    count = len(parts)
    if not operand.in_lds:
        # The tile that is being multiplied holds its registers, so a load ahead needs a second set.
        tiles = max(solution.prefetch, 2) if solution.prefetch else 1
        return Buffering(operand, parts, None, 0, 0, max(tiles - 1, 1), tiles)
    ahead = min(math.ceil(solution.lds_prefetch * count / len(operand.geometry.phases)), count)
    ring = 1 if solution.ping_pong else min(count, 2)
    if ahead:
        # A ring that divides two K tiles costs an unrolling, which is free with even `stages`.
        tiles = 2 if solution.stages % 2 == 0 or ahead == count else 1
        ring = next(r for r in range(ahead + 1, 2 * count + 1) if tiles * count % r == 0)
    layout = fragments.shared_layout(operand, parts[0].accesses[0])
    if solution.scale_tiles > 1 and _can_batch(operand, solution):
        batch = solution.scale_tiles
        return Buffering(operand, parts, layout, solution.stages, batch, ahead, ring, batch)
    staging = max(solution.prefetch, 1) if operand.path == "lds" else 0
    return Buffering(operand, parts, layout, solution.stages, staging, ahead, ring)


def _can_batch(operand: OperandTile, solution: Solution) -> bool:
    plain = operand.is_scale and operand.k_in_line and not operand.tensor.blocking
    staged = operand.path == "lds" and solution.prefetch > 0 and not solution.ping_pong
    return plain and staged and operand.chunk % 4 == 0 and operand.lifetime == 1
