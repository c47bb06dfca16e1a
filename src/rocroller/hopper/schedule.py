"""The work schedule, with a whole cluster as its worker."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import NamedTuple

from rocroller import expr
from rocroller.command.tensor import size
from rocroller.expr import Int
from rocroller.hopper.memory import Place
from rocroller.hopper.ptx import Ptx
from rocroller.hopper.workgroup import Workgroup
from rocroller.solution.hopper_plan import Plan
from rocroller.tile import work


class Item(NamedTuple):
    """A workgroup's tile and its K steps there, perhaps none."""

    corner: Place
    first_step: Int
    end_step: Int
    scheduled: work.Item


class Schedule:
    """Split-K stays inside a cluster, so the shared schedule does not see it."""

    def __init__(self, ptx: Ptx, plan: Plan, group: Workgroup) -> None:
        self._ptx, self._plan, self._group = ptx, plan, group
        extents = {axis: plan.tile[axis] * plan.cluster[axis] for axis in "mn"}
        extents |= {"k": plan.tile["k"]} | {"b": 1 for axis in plan.command.axes if axis == "b"}
        clusters = plan.target.compute_units // plan.cluster_size
        self.work = work.WorkSchedule(
            replace(plan.solution, split_k=1), extents, clusters, ptx.named
        )
        self.worker = ptx.index("mov.u32", "%ctaid.x") // plan.cluster_size

    @contextmanager
    def items(self) -> Iterator[Item]:
        """A block that runs for each of this workgroup's items."""
        plan, position = self._plan, self._group.position
        count = self.work.item_count(self.worker)
        with self._ptx.loop("item", 0, count) if self.work.loops else nullcontext(0) as index:
            item = self.work.item(self.worker, index)
            corner = self.work.coordinates(item.tile)
            for axis in "mn":
                corner[axis] = (corner[axis] * plan.cluster[axis] + position[axis]) * plan.tile[
                    axis
                ]
            for coordinate in corner.values():
                self._ptx.operand(coordinate)  # here, and not in each loop or branch that uses it
            steps = expr.ceil_div(size("k"), plan.tile["k"])
            count = (
                expr.ceil_div(steps, plan.cluster["k"]) if plan.cluster["k"] > 1 else item.k_count
            )
            first = item.k_first + position["k"] * count
            yield Item(corner, first, expr.minimum(first + count, steps), item)
