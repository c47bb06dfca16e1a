"""A ring of stages for each of a chain's three tiles, and the items that pass through them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from rocroller import expr
from rocroller.compute.indices import Indices, item_indices
from rocroller.contract import COUNTER_BYTES
from rocroller.expr import Int
from rocroller.hopper.chain.plan import HopperChainPlan, Staged
from rocroller.hopper.machine import PtxMachine
from rocroller.hopper.mbarriers import Stages, arrive, wait
from rocroller.hopper.tiling import WARPGROUP
from rocroller.hopper.workgroup import Warpgroups
from rocroller.program.chains import Trips, share_of
from rocroller.program.work import WorkSchedule

ITEM_COUNTER = COUNTER_BYTES - 4  # the workspace's last. Those before it count parts


class TileRing(Stages):
    def __init__(
        self, machine: PtxMachine, plan: HopperChainPlan, group: Warpgroups, staged: Staged
    ) -> None:
        super().__init__(machine.ptx, staged.stages, group.shared + plan.barriers_start(staged))
        self.staged, self._plan, self._group = staged, plan, group

    def initialize(self) -> None:
        self.initialize_barriers(1 if self._plan.by_tma else WARPGROUP, 4 * self._plan.consumers)

    def start(self, stage: Int) -> Int:
        return self._group.shared + stage * self.staged.layout.size + self.staged.start

    def next_stage(self) -> Int:
        """Without waiting for it."""
        return self._advance()[0]

    def next_empty(self) -> Int:
        stage, parity = self._advance()
        wait(self._ptx, self.empty(stage), parity ^ 1)
        return stage

    def release(self, stage: Int, when: Int = 1) -> None:
        arrive(self._ptx, self.empty(stage), self._ptx.all_of(expr.less(self._group.lane, 1), when))


class Rings(NamedTuple):
    held: TileRing
    keys: TileRing
    values: TileRing


class ChainItem(NamedTuple):
    """One part of one tile's loop. Of the tile's parts, the first `sharers` take part."""

    tile: Int
    part: Int
    sharers: Int
    trips: Trips
    indices: Indices


class Items:
    """A persistent workgroup starts with the item of its own number, and draws the next from a
    counter. Items differ in length, and this keeps all workgroups busy until the end."""

    def __init__(self, machine: PtxMachine, plan: HopperChainPlan) -> None:
        self._machine, self._plan = machine, plan
        solution, program, units = plan.solution, plan.chain.program, plan.target.compute_units
        self.parts: Int = 1
        if solution.split_k > 1:
            self.parts = machine.host("splits", expr.maximum(expr.symbol("splits"), 1))
        plain = replace(solution, persistent=False, split_k=1)
        self._work = WorkSchedule(plain, program.items, 1, units, machine.host, ends=program.ends)
        self.tiles = self._work.grid
        self.count = self.grid = machine.host("items", self.tiles * self.parts)
        self.launch_parameters = dict(self._work.launch_parameters)
        if solution.split_k > 1:
            self.launch_parameters["splits"] = solution.split_k
        if plan.draws_items:
            self.launch_parameters["workgroups"] = solution.workgroups or units
            most = expr.maximum(expr.symbol("workgroups"), 1)
            self.grid = machine.host("workgroups", expr.minimum(most, self.count))

    def item(self, number: Int) -> ChainItem:
        machine, chain = self._machine, self._plan.chain
        tile, part = map(machine.materialize, (number // self.parts, number % self.parts))
        indices = item_indices(machine, chain.program, self._work.coordinates(tile))
        is_fixed = self._plan.solution.fixed_order
        trips, sharers = share_of(chain.loop, indices.bind, part, self.parts, is_fixed)
        return ChainItem(tile, part, sharers, trips.computed(machine.materialize), indices)

    def draw(self) -> Int:
        """Each item draws once, so the counter is back at 0 when the last has."""
        ptx, counter = self._machine.ptx, self._machine.in_workspace(ITEM_COUNTER)
        return ptx.index("atom.relaxed.gpu.global.inc.u32", counter, self.count - 1) + self.grid

    def number_address(self, stage: Int) -> str:
        machine = self._machine
        return machine.ptx.at(machine.shared + stage * 4 + self._plan.numbers_start)

    @contextmanager
    def until_done(self) -> Iterator[None]:
        """A block that a persistent workgroup repeats, until its threads return."""
        if not self._plan.draws_items:
            yield
            return
        with self._machine.ptx.forever("item"):
            yield
