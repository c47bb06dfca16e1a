"""Designs with their resources and schedules, and the Solution that each row stands for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from rocroller.choose.amd.columns import Columns
from rocroller.choose.amd.designs import Designs
from rocroller.choose.amd.request import Request
from rocroller.choose.amd.resources import Resources
from rocroller.choose.amd.schedules import Schedules, swizzle_group
from rocroller.solution.solution import Solution


@dataclass(frozen=True)
class Candidates(Columns):
    """Each row is one kernel for the request."""

    request: Request
    designs: Designs
    resources: Resources
    schedules: Schedules

    def solution(self, row: int) -> Solution:
        designs = self.designs
        fields: dict[str, Any] = {
            "tile": tuple(int(designs.extent(axis)[row]) for axis in "mnk"),
            "waves": (int(designs.waves_m[row]), int(designs.waves_n[row])),
            "k_waves": int(designs.k_waves[row]),
            "instruction": designs.instruction.shape,
            **self._pipeline(row),
            **self._work_schedule(row),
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
        uses_lds = used != {"registers"}
        return {
            **paths,
            "stages": int(designs.stages[row]) if uses_lds else 1,
            "prefetch": int(designs.prefetch[row]) if used != {"direct"} else 0,
            "lds_prefetch": int(designs.lds_prefetch[row]) if uses_lds else 0,
            "scale_tiles": scale_tiles if self.schedules.k_tiles[row] > scale_tiles else 1,
            "interleave": True,
            "swizzle": uses_lds,
            "wide_stores": True,
        }

    def _work_schedule(self, row: int) -> dict[str, Any]:
        request, schedules, target = self.request, self.schedules, self.request.target
        shares_operands = min(schedules.tiles_m[row], schedules.tiles_n[row]) > 1
        group = swizzle_group(target, self.designs, schedules, row)
        overlaps = bool(schedules.overlaps[row])
        needs_loop = bool(request.fixed.get("overlap_tiles")) and not request.must_loop
        return {
            "group_size": group if shares_operands and group < schedules.tiles_m[row] else 0,
            "xcds": target.xcds if shares_operands and target.xcds > 1 else 0,
            "split_k": int(schedules.split_k[row]),
            "persistent": overlaps or needs_loop,
            "overlap_tiles": overlaps,
        }
