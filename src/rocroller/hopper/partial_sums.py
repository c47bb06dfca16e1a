"""Sums over K that several workgroups share. They are added in a fixed order, so bits repeat."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

from rocroller import expr
from rocroller.compute.evaluate import Evaluator
from rocroller.contract import COUNTER_BYTES, WORKSPACE_ADDRESS
from rocroller.expr import Int
from rocroller.hopper import mbarriers
from rocroller.hopper.epilogue import Epilogue
from rocroller.hopper.machine import PtxMachine
from rocroller.hopper.padding import copies_of
from rocroller.hopper.plan import HopperPlan
from rocroller.hopper.ptx import Ptx, vector
from rocroller.hopper.tiling import WARPGROUP
from rocroller.hopper.workgroup import Workgroup
from rocroller.program.runs import moved
from rocroller.program.values import Place
from rocroller.program.work import WorkSchedule

_QUAD_BYTES = WARPGROUP * 16  # four sums of each thread, side by side


def finish_in_cluster(
    machine: PtxMachine,
    plan: HopperPlan,
    group: Workgroup,
    epilogue: Epilogue,
    values: Evaluator,
    corner: Place,
    sums: Sequence[str],
) -> None:
    """The workgroups that split K take turns to own a chunk, and send each owner their sums."""
    ptx, count = machine.ptx, plan.chunk_accumulators
    splits, own_split = plan.cluster_splits, group.position[plan.k]
    part_bytes, mbarrier = count // 4 * _QUAD_BYTES, group.mbarrier_address(group.warpgroup)
    earlier = group.index_in_tile * plan.chunks

    def address(chunk: Int, split: Int) -> Int:
        part = (earlier + chunk) // splits * splits + split
        return group.shared + group.thread * 16 + part * part_bytes

    first = (own_split + earlier * (splits - 1)) % splits
    owned = (plan.chunks + splits - 1 - first) // splits
    with group.leader():
        mbarriers.expect(ptx, group.mbarrier(), owned * (splits - 1) * part_bytes)
    group.sync_cluster()  # the sums take the rings' place
    for chunk in range(plan.chunks):
        part, owner = sums[chunk * count : (chunk + 1) * count], (earlier + chunk) % splits
        with ptx.when(expr.equal(owner, own_split)):
            _store(ptx, "st.shared", ptx.operand(address(chunk, own_split)), part)
        with ptx.when(owner ^ own_split):
            remote, barrier = (
                ptx.op("mapa.shared::cluster.u32", local, group.peer(plan.k, owner))
                for local in (address(chunk, own_split), mbarrier)
            )
            _store(ptx, mbarriers.SEND, remote, part, f"[{barrier}]")

    with ptx.loop("reduce", owned) as turn:
        owned_chunk = first + turn * splits
        chunk_corner = moved(corner, plan.chunk_corner(owned_chunk))
        inner = values.inner()
        epilogue.start_loads(inner, chunk_corner)
        mbarriers.wait(ptx, group.mbarrier(), 0)
        parts = (ptx.operand(address(owned_chunk, split)) for split in range(splits))
        totals = _load(ptx, "ld.shared", next(parts), count)
        for start in parts:
            _add(machine, plan, totals, _load(ptx, "ld.shared", start, count))
        epilogue.finish_chunk(inner, chunk_corner, totals)


def workspace_bytes(plan: HopperPlan, work: WorkSchedule) -> Int:
    if not work.shares_tiles:
        return _first_slot(plan) if copies_of(plan.dots) else 0
    slot_bytes = plan.cluster_size * plan.tile_warpgroups * WARPGROUP * plan.accumulators * 4
    return work.slot_count * slot_bytes + _first_slot(plan)


def _first_slot(plan: HopperPlan) -> Int:
    """After the counters, and any padded operands."""
    ends: list[Int] = [COUNTER_BYTES, *(copy.end for copy in copies_of(plan.dots))]
    return functools.reduce(expr.maximum, ends)


class WarpgroupSums:
    """The PartialSums of one consumer."""

    def __init__(
        self, machine: PtxMachine, plan: HopperPlan, group: Workgroup, sums: Sequence[str]
    ) -> None:
        self._machine, self._plan, self._group, self._sums = machine, plan, group, sums
        self._ptx, self.words = machine.ptx, len(sums)

    def store(self, slot: Int) -> None:
        _store(self._ptx, "st.global.cg", self._slot(slot), self._sums)

    def arrive(self, counter: Int, count: Int) -> Int:
        return self._group.is_last_to_arrive(
            lambda: self._entry(counter, 4, self._machine.workspace(0)), count
        )

    def clear(self) -> None:
        for total in self._sums:
            self._ptx.emit("mov.b32", total, 0)

    def add(self, slots: Sequence[tuple[Int, Int]]) -> None:
        reads = [(self._slot(slot), exists) for slot, exists in slots]
        parts = [_load(self._ptx, "ld.global.cg", at, self.words, exists) for at, exists in reads]
        for part in parts:
            _add(self._machine, self._plan, self._sums, part)

    def _slot(self, slot: Int) -> str:
        ptx, address = self._ptx, WORKSPACE_ADDRESS + _first_slot(self._plan)
        first = ptx.argument(address, "pointer", "sums", "workspace")
        start = ptx.op("mad.wide.u32", self._group.thread, 16, first, kind="b64")
        return self._entry(slot, self.words // 4 * _QUAD_BYTES, start)

    def _entry(self, index: Int, size: int, start: str) -> str:
        """Each index has an entry of `size` bytes for every consumer of a cluster's tile."""
        ptx, plan, group = self._ptx, self._plan, self._group
        own = (index * plan.cluster_size + group.rank) * plan.tile_warpgroups + group.index_in_tile
        return ptx.op("mad.wide.u32", own, size, start, kind="b64")


def _store(ptx: Ptx, instruction: str, address: str, sums: Sequence[str], *more: str) -> None:
    for quad, place in _quads(address, sums):
        ptx.emit(f"{instruction}.v4.b32", place, quad, *more)


def _load(ptx: Ptx, instruction: str, address: str, count: int, when: Int = 1) -> list[str]:
    """Zeros, unless `when` holds."""
    sums = [ptx.register() if when == 1 else ptx.op("mov.b32", 0) for _ in range(count)]
    for quad, place in _quads(address, sums):
        ptx.emit(f"{instruction}.v4.b32", quad, place, when=when)
    return sums


def _quads(address: str, sums: Sequence[str]) -> Iterator[tuple[str, str]]:
    for i in range(0, len(sums), 4):
        yield vector(sums[i : i + 4]), f"[{address}+{i // 4 * _QUAD_BYTES}]"


def _add(machine: PtxMachine, plan: HopperPlan, totals: Sequence[str], part: Sequence[str]) -> None:
    machine.alu.compute("add", plan.dots.dtype, totals, part, into=totals)
