"""The work schedule, with a whole cluster as its worker."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import NamedTuple

from rocroller import expr
from rocroller.expr import Int
from rocroller.hopper.memory import Place
from rocroller.hopper.plan import HopperPlan
from rocroller.hopper.ptx import Ptx
from rocroller.hopper.workgroup import Workgroup
from rocroller.program import work


class ClusterItem(NamedTuple):
    """A workgroup's tile and its K steps there: at least one, which may lie past the end of K."""

    tile: Int
    corner: Place
    first_step: Int
    steps: Int
    is_shared: Int  # with workers that meet in the workspace


class ClusterSchedule(work.WorkSchedule):
    """A split of K inside the cluster is added here, and the shared schedule does not see it."""

    def __init__(self, ptx: Ptx, plan: HopperPlan, group: Workgroup) -> None:
        self._ptx, self._plan, self._group = ptx, plan, group
        extents = {axis: plan.tile[axis] * plan.cluster[axis] for axis in "mnk"}
        extents |= {"b": 1} if "b" in plan.command.axes else {}
        solution = replace(plan.solution, split_k=plan.solution.split_k // plan.cluster["k"])
        super().__init__(solution, extents, plan.target.compute_units, ptx.named)
        self.cluster = ptx.index("mov.u32", "%ctaid.x") // plan.cluster_size

    @contextmanager
    def items(self) -> Iterator[ClusterItem]:
        """A block that runs for each of this workgroup's items."""
        ptx, plan, position = self._ptx, self._plan, self._group.position
        count = self.item_count(self.cluster)
        with ptx.loop("item", count) if self.loops else nullcontext(0) as index:
            item = self.item(self.cluster, index)
            corner = self.coordinates(item.tile)
            for axis in "mn":
                tiles = corner[axis] * plan.cluster[axis] + position[axis]
                corner[axis] = tiles * plan.tile[axis]
            for coordinate in corner.values():
                ptx.operand(coordinate)  # here, and not in each loop or branch that uses it
            first = item.k_first + position["k"] * item.k_count
            shared = self.is_shared(item) if self.shares_tiles else 0
            yield ClusterItem(item.tile, corner, first, item.k_count, shared)

    def _launch_parameter(self, name: str, default: int) -> Int:
        value = super()._launch_parameter(name, default)
        return expr.maximum(value // self._plan.cluster_size, 1) if name == "workgroups" else value
