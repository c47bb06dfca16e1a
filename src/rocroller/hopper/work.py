"""The work schedule, with a whole cluster as its worker."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from rocroller import expr
from rocroller.command.tensor import size
from rocroller.compute.groups import work_of
from rocroller.compute.indices import Indices
from rocroller.expr import Int
from rocroller.hopper.machine import PtxMachine
from rocroller.hopper.plan import HopperPlan
from rocroller.hopper.workgroup import Workgroup
from rocroller.program.runs import moved
from rocroller.program.values import GROUP_END, Place
from rocroller.program.work import Item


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


def end_of(axis: str, corner: Place) -> Int:
    """Where the results end along an axis, for the item that has this corner."""
    return corner.get(GROUP_END, size(axis)) if axis == "m" else size(axis)


class ClusterSchedule:
    """A split of K inside the cluster is added here, and the shared schedule does not see it."""

    def __init__(self, machine: PtxMachine, plan: HopperPlan, group: Workgroup) -> None:
        self._machine, self._plan, self._group = machine, plan, group
        extents = {axis: plan.tile[axis] * plan.cluster[axis] for axis in plan.tile}
        items = {axis: extents.get(axis) for axis in plan.dots.program.items}
        k_tiles = expr.ceil_div(plan.dots.loop.span.limit, extents[plan.k])
        solution = replace(plan.solution, split_k=plan.solution.split_k // plan.cluster_splits)
        workers = plan.target.compute_units, plan.cluster_size
        self.work = work_of(machine, plan.dots.program, solution, items, k_tiles, *workers)
        self.cluster = machine.workgroup // plan.cluster_size

    @contextmanager
    def items(self, only_first: bool = False) -> Iterator[WorkgroupItem]:
        """A block that runs for each of this workgroup's items."""
        ptx, plan, position = self._machine.ptx, self._plan, self._group.position
        self.work.begin()
        count = self.work.item_count(self.cluster)
        trips = self._machine.repeat("item", count if self.work.loops and not only_first else 1)
        with self._machine.when(expr.less(0, count)), trips as index:
            item, corner = self.work.placed(self.work.item(self.cluster, index))
            corner = moved(corner, {axis: position[axis] * plan.tile[axis] for axis in plan.axes})
            for coordinate in corner.values():
                ptx.operand(coordinate)  # here, and not in each loop or branch that uses it
            first = item.k_first + position[plan.k] * item.k_count
            indices = Indices(self._machine, {**corner, **dict.fromkeys(plan.tile, 0)})
            yield WorkgroupItem(item, corner, first, indices, self._opening_steps(first))

    def _opening_steps(self, first_step: Int) -> Int:
        if not (opening := self._plan.dots.opening):
            return 0
        steps = self._machine.host("opening_steps", expr.maximum(opening.dots.loop.trip_count, 1))
        return expr.select(expr.less(first_step, 1), steps, 0)
