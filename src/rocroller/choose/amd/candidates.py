"""Designs with their resources and schedules, and the Solution that each row stands for."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rocroller.choose.amd.columns import Column, Columns
from rocroller.choose.amd.designs import Designs
from rocroller.choose.amd.request import LINE_BYTES, OperandPath, Request
from rocroller.choose.amd.resources import Resources, vector_registers
from rocroller.choose.amd.schedules import Schedules, most_tiles_m, schedules_of, swizzle_group
from rocroller.solution.solution import STRAIGHT_TO_LDS, Solution

_MOST_VECTOR_REGISTERS = 48
_READ_ONCE = 1.1  # sharers: a few groups may need a second tile


@dataclass(frozen=True, eq=False, repr=False)
class Candidates(Columns):
    """Each row is one kernel for the request."""

    request: Request
    designs: Designs
    resources: Resources
    schedules: Schedules

    def with_even_groups(self) -> Candidates:
        """The same kernels, on groups that all have one size."""
        request, own = self.request.dealt_evenly(), self.schedules
        schedules = schedules_of(request, self.designs, self.resources, own.split_k)
        schedules = replace(schedules, overlaps=own.overlaps, deferred_stores=own.deferred_stores)
        return replace(self, request=request, schedules=schedules)

    def sharers(self, operand: OperandPath) -> Column:
        """The tiles that read each element of an operand."""
        tiles = self.schedules.tiles_n if operand.axis == "m" else self.schedules.tiles_m
        is_own = "b" in operand.tensor.axes or self.request.command.groups
        return tiles * (1 if is_own else self.request.sizes["b"])

    def streams(self, operand: OperandPath) -> Column:
        """Whether no cache need keep the operand: it is large, and each line is wanted once."""
        request, designs = self.request, self.designs
        if (stated := request.fixed.get(operand.streaming_field)) is not None or operand.is_scale:
            return np.full(len(designs.m), bool(stated) and not operand.is_scale)
        run = designs.extent(operand.axis) if operand.transposed else designs.k
        takes_whole_lines = (run * operand.bits >= 8 * LINE_BYTES) | bool(operand.tensor.blocking)
        is_large = request.bytes_of(operand) > request.target.l2_bytes
        return (self.sharers(operand) < _READ_ONCE) & takes_whole_lines & is_large

    def solution(self, row: int) -> Solution:
        designs = self.designs
        fields: dict[str, Any] = {
            "tile": tuple(int(designs.extent(axis)[row]) for axis in "mnk"),
            "waves": (int(designs.waves_m[row]), int(designs.waves_n[row])),
            "k_waves": int(designs.k_waves[row]),
            "instruction": designs.instruction.shape,
            **self._pipeline(row),
            **self._work_schedule(row),
            "prefetch_vectors": self._has_room_for_vectors(row),
            **self.request.fixed,
        }
        return Solution(**fields)

    def _pipeline(self, row: int) -> dict[str, Any]:
        """A field that no load path uses keeps its default, so that like kernels are equal."""
        designs, resources = self.designs, self.resources
        paths = {
            operand.field: operand.path if resources.in_lds[operand.field][row] else "registers"
            for operand in self.request.operands
        }
        used, scale_tiles = set(paths.values()), int(resources.scale_tiles[row])
        data = [operand for operand in self.request.operands if not operand.is_scale]
        uses_lds = used != {"registers"}
        return {
            **paths,
            **{x.streaming_field: bool(self.streams(x)[row]) for x in data},
            "stages": int(designs.stages[row]) if uses_lds else 1,
            "prefetch": int(designs.prefetch[row]) if used - {*STRAIGHT_TO_LDS} else 0,
            "lds_prefetch": int(designs.lds_prefetch[row]) if uses_lds else 0,
            "scale_tiles": scale_tiles if self.schedules.k_tiles[row] > scale_tiles else 1,
            "interleave": True,
            "swizzle": uses_lds,
            "wide_stores": True,
        }

    def _has_room_for_vectors(self, row: int) -> bool:
        """Whether there are any, and they cost no workgroup its place on a compute unit."""
        request, designs, resources = self.request, self.designs, self.resources
        if request.must_overlap or request.fixed.get("store_lds"):
            return False
        words = vector_registers(request, designs)[row]
        if self.schedules.overlaps[row]:  # they are then loaded after the loop
            return bool(0 < words <= _MOST_VECTOR_REGISTERS)
        budget = request.target.register_budget(int(designs.waves[row]) * request.target.wave_size)
        share = budget / self.schedules.concurrent[row] - resources.registers[row]
        return bool(0 < words <= min(resources.spare[row], share, _MOST_VECTOR_REGISTERS))

    def _work_schedule(self, row: int) -> dict[str, Any]:
        request, schedules, target = self.request, self.schedules, self.request.target
        tiles_m = most_tiles_m(request, self.designs, schedules, row)
        shares_operands = min(tiles_m, schedules.tiles_n[row]) > 1
        group = swizzle_group(request, self.designs, schedules, row)
        overlaps = bool(schedules.overlaps[row] or request.must_overlap)
        return {
            "group_size": group if shares_operands and group < tiles_m else 0,
            "xcds": target.xcds if shares_operands and target.xcds > 1 else 0,
            "split_k": int(schedules.split_k[row]),
            "persistent": overlaps and not request.must_loop,
            "overlap_tiles": overlaps,
            "deferred_stores": int(schedules.deferred_stores[row]),
        }
