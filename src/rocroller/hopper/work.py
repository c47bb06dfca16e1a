"""The work schedule, with a whole cluster as its worker."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import NamedTuple

from rocroller import expr
from rocroller.compute.indices import Indices
from rocroller.expr import Int
from rocroller.hopper.machine import PtxMachine
from rocroller.hopper.plan import HopperPlan
from rocroller.hopper.workgroup import Workgroup
from rocroller.program.ir import Place
from rocroller.program.work import Item, WorkSchedule


class WorkgroupItem(NamedTuple):
    """A workgroup's part of its cluster's item.

    Places in the pipeline are positions in whole tensors, so `indices` has each tile start at 0.
    """

    of_cluster: Item
    corner: Place
    first_step: Int  # it may lie past the end of K
    indices: Indices
    opening_steps: Int = 0  # before the others, in the workgroup that has the tile's first

    @property
    def steps(self) -> Int:
        return self.of_cluster.k_count


class ClusterSchedule(WorkSchedule):
    """A split of K inside the cluster is added here, and the shared schedule does not see it."""

    def __init__(self, machine: PtxMachine, plan: HopperPlan, group: Workgroup) -> None:
        self._machine, self._plan, self._group = machine, plan, group
        extents = {axis: plan.tile[axis] * plan.cluster[axis] for axis in plan.tile}
        items = {axis: extents.get(axis) for axis in plan.dots.program.items}
        k_tiles = expr.ceil_div(plan.dots.loop.span.limit, extents[plan.k])
        solution = replace(plan.solution, split_k=plan.solution.split_k // plan.cluster_splits)
        super().__init__(solution, items, k_tiles, plan.target.compute_units, machine.host)
        self.cluster = machine.workgroup // plan.cluster_size

    @contextmanager
    def items(self) -> Iterator[WorkgroupItem]:
        """A block that runs for each of this workgroup's items."""
        ptx, plan, position = self._machine.ptx, self._plan, self._group.position
        count = self.item_count(self.cluster)
        with ptx.loop("item", count) if self.loops else nullcontext(0) as index:
            item = self.item(self.cluster, index)
            corner = self.coordinates(item.tile)
            for axis in plan.axes:
                tiles = corner[axis] * plan.cluster[axis] + position[axis]
                corner[axis] = tiles * plan.tile[axis]
            for coordinate in corner.values():
                ptx.operand(coordinate)  # here, and not in each loop or branch that uses it
            first = item.k_first + position[plan.k] * item.k_count
            indices = Indices(self._machine, corner | dict.fromkeys(plan.tile, 0))
            yield WorkgroupItem(item, corner, first, indices, self._opening_steps(first))

    def _opening_steps(self, first_step: Int) -> Int:
        if not (opening := self._plan.dots.opening):
            return 0
        steps = self._machine.host("opening_steps", expr.maximum(opening.dots.loop.trip_count, 1))
        return expr.select(expr.less(first_step, 1), steps, 0)

    def _launch_parameter(self, name: str, default: int) -> Int:
        value = super()._launch_parameter(name, default)
        return expr.maximum(value // self._plan.cluster_size, 1) if name == "workgroups" else value
