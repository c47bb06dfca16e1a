"""For each size of tile, the waves and the pipeline that suit it on an AMD chip."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from rocroller.command import SCALE_BLOCK, Command, Tensor
from rocroller.solution.fit import MAX_LANE_RESULTS, candidates
from rocroller.target import MatrixInstruction, Target

EXTENTS = (16, 32, 48, 64, 96, 128, 160, 192, 224, 256)
WAVE_GRIDS = ((2, 2), (1, 4), (4, 1), (1, 2), (2, 1), (1, 1), (4, 2), (2, 4))
LINE_BYTES = 128  # a cache line: the least that a row of a K tile should be
MAX_LINE_BYTES = 512
STAGE_BYTES = 32 * 1024  # a small tile is made deeper until one stage is about this big
SPARE_REGISTERS = 28  # addresses and temporaries
VGPRS = 256


class Design(NamedTuple):
    """Solution fields, and what the choice between designs needs to know of them."""

    fields: Mapping[str, Any]
    instruction: MatrixInstruction
    waves: int
    tile_bytes: tuple[int, int]  # of A and of B with their scales, in one K tile
    lds_traffic: int  # bytes written and read for one K tile
    in_flight: int  # K tiles on their way from memory
    resident: int  # workgroups that one CU holds; 0 if it does not fit at all


class _Stream(NamedTuple):
    field: str
    tensor: Tensor
    side: int
    bits: float  # for each element along k


@lru_cache(256)
def designs(command: Command, target: Target, fixed: tuple[tuple[str, Any], ...]) -> list[Design]:
    """One design for each tile that agrees with the `fixed` fields and fits the chip. If none fits,
    the nearest, so that generating it says what is short."""
    designer = _Designer(command, target, dict(fixed))
    tiles = [designer.fixed["tile"][:2]] if "tile" in designer.fixed else designer.tiles()
    found = [design for tile in tiles if (design := designer.best(*tile))]
    return [design for design in found if design.resident] or found[:1] or [designer.fallback()]


class _Designer:
    def __init__(self, command: Command, target: Target, fixed: dict[str, Any]) -> None:
        assert command.product
        self.target, self.fixed, self.product = target, fixed, command.product
        offered = candidates(self.product, target)
        self.instructions = [i for i in offered if i.shape == fixed.get("instruction")] or offered
        self.streams = [
            _Stream(f"load_{prefix}{letter}", tensor, side, tensor.dtype.bits / block)
            for side, (letter, operand) in enumerate(
                zip("ab", (self.product.a, self.product.b), strict=True)
            )
            for prefix, tensor, block in (
                ("", operand.tensor, 1),
                ("scale_", operand.scale, SCALE_BLOCK),
            )
            if isinstance(tensor, Tensor)
        ]
        self.narrowest = min(self.product.a.tensor.dtype.bits, self.product.b.tensor.dtype.bits)

    def tiles(self) -> Iterator[tuple[int, int]]:
        """Both sides are fine-grained only when they are large: small tiles waste little."""
        for m, n in itertools.product(EXTENTS, EXTENTS):
            if m.bit_count() == 1 or n.bit_count() == 1 or min(m, n) > 128:
                yield m, n

    def fallback(self) -> Design:
        fields = {"tile": (64, 64, 64), "waves": (2, 2), **self.fixed}
        return Design(fields, self.instructions[0], 4, (1, 1), 0, 1, 0)

    def best(self, m: int, n: int) -> Design | None:
        """The first that fits, from the most ambitious down."""
        design = None
        for instruction in self.instructions:
            for waves, k_waves in self._wave_grids(m, n, instruction):
                for depth in self._depths(m, n, instruction.k * k_waves):
                    for design in self._pipelines((m, n, depth), waves, k_waves, instruction):
                        if design.resident:
                            return design
            if design and "tile" not in self.fixed:
                break
        return design

    def _wave_grids(
        self, m: int, n: int, instruction: MatrixInstruction
    ) -> Iterator[tuple[Any, int]]:
        """Four waves, with the least to read for each. Those that have no rows share K."""
        fixed, edge = self.fixed, instruction.edge
        threads = math.prod(fixed.get("workgroup_size") or (0,))
        grids = [fixed["waves"]] if "waves" in fixed else WAVE_GRIDS
        if threads and "waves" not in fixed:
            count = max(threads // self.target.wave_size // fixed.get("k_waves", 1), 1)
            grids = [(rows, count // rows) for rows in range(1, count + 1) if count % rows == 0]
        blocks = [edge, edge]
        for stream in self.streams:
            if stream.tensor.blocking:
                blocks[stream.side] = max(blocks[stream.side], stream.tensor.blocking.rows)
        usable = [
            (a, b)
            for a, b in grids
            if _deals(m, a, edge, blocks[0]) and _deals(n, b, edge, blocks[1])
        ]
        usable.sort(key=lambda w: (w[0] * w[1] > 4, -w[0] * w[1], m // w[0] + n // w[1]))
        for waves in usable:
            idle = 1 if threads or "waves" in fixed else max(4 // (waves[0] * waves[1]), 1)
            for k_waves in dict.fromkeys([fixed.get("k_waves", idle), fixed.get("k_waves", 1)]):
                yield waves, k_waves

    def _depths(self, m: int, n: int, step: int) -> Iterator[int]:
        if "tile" in self.fixed:
            yield from [depth for depth in self.fixed["tile"][2:] if depth % step == 0]
            return
        for stream in self.streams:
            if stream.tensor.blocking:
                step = math.lcm(
                    step, int(stream.tensor.blocking.k * stream.tensor.dtype.bits / stream.bits)
                )
        line = LINE_BYTES
        while (
            line < MAX_LINE_BYTES
            and (m + n) * line * 2 <= STAGE_BYTES * self.target.lds_bytes // 2**16
        ):
            line *= 2
        depth = max(1 << (line * 8 // self.narrowest).bit_length() - 1, step)
        while depth % step == 0:
            yield depth
            depth //= 2

    def _pipelines(
        self,
        tile: tuple[int, int, int],
        waves: tuple[int, int],
        k_waves: int,
        instruction: MatrixInstruction,
    ) -> Iterator[Design]:
        paths = {stream.field: self._path(stream, tile, waves) for stream in self.streams}
        fields = {
            "tile": tile,
            "waves": waves,
            "k_waves": k_waves,
            "instruction": instruction.shape,
            "interleave": True,
            "swizzle": True,
            "wide_stores": True,
            **paths,
        } | self.fixed
        used = {fields[stream.field] for stream in self.streams}
        # (stages, prefetch, lds_prefetch): direct loads wait in LDS, the others in registers.
        if "direct" in used:
            in_registers = int(used != {"direct"})
            ladder = [(4, 2 * in_registers, 1), (3, 3 * in_registers, 1), (2, in_registers, 1)]
        else:
            ladder = [(2, 4, 1), (2, 2, 1), (2, 1, 1), (1, 1, 1)]
        for stages, prefetch, ahead in [*ladder, (1, 1, 0), (1, 0, 0)]:
            pipeline = {"stages": stages, "prefetch": prefetch, "lds_prefetch": ahead}
            yield self._measured(pipeline | fields, instruction)

    def _path(self, stream: _Stream, tile: tuple[int, int, int], waves: tuple[int, int]) -> str:
        tensor, shared = stream.tensor, waves[1 - stream.side] > 1
        if tensor.blocking and (not shared or "scale" in stream.field):
            return "registers"
        line_bits = (
            tile[2] * stream.bits if tensor.unit == "k" else tile[stream.side] * tensor.dtype.bits
        )
        wide = 16 in self.target.direct_load_bytes and tensor.align >= 4 and line_bits % 32 == 0
        return "direct" if wide and (tensor.unit == "k" or tensor.dtype.bits != 6) else "lds"

    def _measured(self, fields: dict[str, Any], instruction: MatrixInstruction) -> Design:
        """An estimate from above of the registers and LDS that the generator will take."""
        target, tile, grid = self.target, fields["tile"], fields["waves"]
        k_waves, stages, prefetch = fields["k_waves"], fields["stages"], fields["prefetch"]
        waves = grid[0] * grid[1] * k_waves
        threads, lanes = waves * target.wave_size, target.wave_size
        result_bytes = tile[0] * tile[1] * self.product.dtype.bits // 8
        accumulators = result_bytes * k_waves // (4 * threads)
        copies = lanes // instruction.edge if instruction.k_groups else 1
        depth = tile[2] // k_waves
        step = min(
            max(instruction.k, 128 * lanes // (instruction.edge * copies * self.narrowest)), depth
        )
        steps = depth // step
        registers, lds, traffic, sizes, in_flight = SPARE_REGISTERS, 0, 0, [0, 0], 16
        for stream in self.streams:
            path, size = fields[stream.field], int(tile[stream.side] * tile[2] * stream.bits // 8)
            sizes[stream.side] += size
            own = size * copies // (grid[stream.side] * k_waves)
            words = (
                own // (4 * lanes) if stream.bits > 1 else own * 4 // (4 * lanes) // min(steps, 2)
            )
            if path == "registers":
                tiles = max(prefetch, 2) if prefetch else 1
                registers += words * tiles + min(tile[stream.side] // grid[stream.side] // 16, 24)
                in_flight = min(in_flight, max(tiles - 1, 1))
                continue
            pieces = -(-size // (16 * threads))
            padded = stream.tensor.dtype.bits == 6 and stream.tensor.unit != "k"
            lds += stages * -(-size * (4 if padded else 3) // (3 * 4 * threads)) * 4 * threads
            lds += stages * (size % (16 * threads) and 16 * threads) * (size > 16 * threads)
            traffic += size + own * waves
            ring = 2 if steps % 2 == 0 or stages % 2 == 0 else steps
            held = words * (ring / steps if steps > 1 else 1.5 if fields["lds_prefetch"] else 1)
            registers += int(held if stream.bits > 1 else 2 * words) + min(pieces, 24) + 2
            if stream.tensor.unit != "k":
                registers += words // steps // 2 + 8
            registers += 4 * pieces * max(prefetch, 1) * (path == "lds")
            in_flight = min(in_flight, max(prefetch if path == "lds" else stages - 1, 1))
        lds = max(lds, result_bytes * (k_waves - 1))
        budget = target.register_budget(threads)
        apart = target.accumulators == "separate" or (
            target.accumulators == "unified" and budget > VGPRS
        )
        total = (
            max(registers, accumulators)
            if target.accumulators == "separate"
            else registers + accumulators
        )
        fits = (registers if apart else total) <= VGPRS and accumulators <= MAX_LANE_RESULTS
        resident = min(budget // total, target.lds_bytes // max(lds, 1)) if fits else 0
        return Design(
            fields, instruction, waves, (sizes[0], sizes[1]), traffic, in_flight, resident
        )


def _deals(extent: int, waves: int, edge: int, block: int) -> bool:
    """Whether waves can share an extent in whole instructions, that suit any pre-shuffled blocks."""
    share = extent // waves
    return (
        extent % (waves * edge) == 0
        and extent % block == 0
        and (share % block == 0 or block % share == 0)
    )
