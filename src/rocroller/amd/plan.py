"""All that is decided about a product before there is a program."""

from __future__ import annotations

import math
from dataclasses import dataclass

from rocroller.amd import fragments
from rocroller.amd.fragments import ReadGroup
from rocroller.amd.geometry import Geometry, geometry
from rocroller.amd.operands import OperandTile, streams
from rocroller.command import Command
from rocroller.errors import Error
from rocroller.layout import SharedLayout
from rocroller.solution import Solution
from rocroller.target import Target


@dataclass(frozen=True)
class Buffering:
    """A stream with its reads, and the rings of buffers that it passes through."""

    stream: OperandTile
    parts: list[ReadGroup]
    layout: SharedLayout | None  # of its LDS buffers
    stages: int  # LDS buffers
    staging: int  # K tiles of registers between memory and LDS
    ahead: int  # parts that are read during an earlier K tile
    ring: int  # blocks of registers for parts
    batch: int = 1  # K tiles that are fetched at once; if several, they fill `staging`

    @property
    def period(self) -> int:
        """K tiles after which every ring is back where it was."""
        ring_tiles = self.ring // math.gcd(self.ring, len(self.parts)) if self.ahead else 1
        return math.lcm(self.stages or 1, self.staging or 1, ring_tiles)

    def slot(self, tile: int, part: int) -> int:
        return ((tile if self.ahead else 0) * len(self.parts) + part) % self.ring


@dataclass(frozen=True)
class AmdPlan:
    solution: Solution
    geometry: Geometry
    routes: dict[str, Buffering]

    @property
    def unroll(self) -> int:
        return math.lcm(*(route.period for route in self.routes.values()))

    @property
    def least_tile_length(self) -> int:
        """A K tile's matrix instructions, and the accesses that bring their fragments."""
        shape = self.geometry
        accesses = sum(len(part.accesses) for route in self.routes.values() for part in route.parts)
        return accesses + shape.rows.repeats * shape.columns.repeats * shape.k_steps


def plan(command: Command, solution: Solution, target: Target) -> AmdPlan:
    shape = geometry(command, solution, target)
    routes = {stream.name: _route(stream, solution) for stream in streams(shape, solution)}
    if all(route.batch != solution.scale_tiles for route in routes.values()):
        raise Error(
            "fetching several K tiles of scales needs plain ones that run along k and go through "
            "LDS, a K tile in multiples of 128, prefetch, and no ping-pong; use those"
        )
    return AmdPlan(solution, shape, routes)


def _route(stream: OperandTile, solution: Solution) -> Buffering:
    parts = fragments.parts(stream)
    count = len(parts)
    if not stream.in_lds:
        # The tile that is being multiplied holds its registers, so a load ahead needs a second set.
        tiles = max(solution.prefetch, 2) if solution.prefetch else 1
        return Buffering(stream, parts, None, 0, 0, max(tiles - 1, 1), tiles)
    ahead = min(-(-solution.lds_prefetch * count // len(stream.geometry.phases)), count)
    ring = 1 if solution.ping_pong else min(count, 2)
    if ahead:
        # A ring that divides two K tiles costs an unrolling, which is free with even `stages`.
        tiles = 2 if solution.stages % 2 == 0 or ahead == count else 1
        ring = next(r for r in range(ahead + 1, 2 * count + 1) if tiles * count % r == 0)
    layout = fragments.shared_layout(stream, parts[0].accesses[0], solution.swizzle)
    if solution.scale_tiles > 1 and _can_batch(stream, solution):
        batch = solution.scale_tiles
        return Buffering(stream, parts, layout, solution.stages, batch, ahead, ring, batch)
    staging = max(solution.prefetch, 1) if stream.path == "lds" else 0
    return Buffering(stream, parts, layout, solution.stages, staging, ahead, ring)


def _can_batch(stream: OperandTile, solution: Solution) -> bool:
    plain = stream.is_scale and stream.k_in_line and not stream.tensor.blocking
    staged = stream.path == "lds" and solution.prefetch > 0 and not solution.ping_pong
    return plain and staged and stream.chunk % 4 == 0
