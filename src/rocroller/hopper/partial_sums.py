"""Sums over K that several workgroups share. They are added in a fixed order, so bits repeat."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rocroller import expr
from rocroller.contract import COUNTER_BYTES, WORKSPACE_ADDRESS
from rocroller.expr import Int
from rocroller.hopper import ring
from rocroller.hopper.arithmetic import type_name
from rocroller.hopper.epilogue import Epilogue
from rocroller.hopper.memory import Place, moved
from rocroller.hopper.plan import HopperPlan
from rocroller.hopper.ptx import Ptx, vector
from rocroller.hopper.tiling import WARPGROUP
from rocroller.hopper.work import ClusterItem, ClusterSchedule
from rocroller.hopper.workgroup import Workgroup

_QUAD_BYTES = WARPGROUP * 16  # four sums of each thread, side by side
_SEND = "st.async.shared::cluster.mbarrier::complete_tx::bytes"
_SUMS_IN_FLIGHT, _MOST_SLOTS_AT_ONCE = 64, 4


def finish_in_cluster(
    ptx: Ptx,
    plan: HopperPlan,
    group: Workgroup,
    epilogue: Epilogue,
    corner: Place,
    sums: Sequence[str],
) -> None:
    """The workgroups that split K take turns to own a chunk, and send each owner their sums."""
    splits, own_split, count = plan.cluster["k"], group.position["k"], plan.chunk_columns // 2
    part_bytes, mbarrier = count // 4 * _QUAD_BYTES, group.mbarrier_address(group.warpgroup)
    earlier = group.index_in_tile * plan.chunks

    def address(chunk: Int, split: Int) -> Int:
        part = (earlier + chunk) // splits * splits + split
        return group.shared + group.thread * 16 + part * part_bytes

    first = (own_split + earlier * (splits - 1)) % splits
    owned = (plan.chunks + splits - 1 - first) // splits
    with group.leader():
        group.expect_bytes(owned * (splits - 1) * part_bytes)
    group.sync_cluster()  # the sums take the rings' place
    for chunk in range(plan.chunks):
        part, owner = sums[chunk * count : (chunk + 1) * count], (earlier + chunk) % splits
        with ptx.when(expr.equal(owner, own_split)):
            _store(ptx, "st.shared", ptx.operand(address(chunk, own_split)), part)
        with ptx.when(owner ^ own_split):
            remote, barrier = (
                ptx.op("mapa.shared::cluster.u32", local, group.peer("k", owner))
                for local in (address(chunk, own_split), mbarrier)
            )
            _store(ptx, _SEND, remote, part, f"[{barrier}]")

    with ptx.loop("reduce", owned) as turn:
        owned_chunk = first + turn * splits
        chunk_corner = moved(corner, plan.chunk_corner(owned_chunk))
        epilogue.start_loads(chunk_corner)
        ring.wait(ptx, group.mbarrier(), 0)
        parts = (ptx.operand(address(owned_chunk, split)) for split in range(splits))
        totals = _load(ptx, "ld.shared", next(parts), count)
        for start in parts:
            _add(ptx, plan, totals, _load(ptx, "ld.shared", start, count))
        epilogue.finish_chunk(chunk_corner, totals)


def workspace_bytes(plan: HopperPlan, schedule: ClusterSchedule) -> Int:
    if not schedule.shares_tiles:
        return 0
    slot_bytes = plan.cluster_size * plan.tile["m"] * plan.tile["n"] * 4
    return schedule.slot_count * slot_bytes + COUNTER_BYTES


def combine_in_memory(
    ptx: Ptx,
    plan: HopperPlan,
    group: Workgroup,
    schedule: ClusterSchedule,
    item: ClusterItem,
    sums: Sequence[str],
) -> str:
    """The last warpgroup to store its part of a share adds them all into `sums`.

    Nobody waits. Returns a predicate that says whether `sums` are now complete.
    """
    shares, own = (
        plan.cluster_size * plan.tile_warpgroups,
        group.rank * plan.tile_warpgroups + group.index_in_tile,
    )

    def in_workspace(index: Int, scale: int, start: Int) -> str:
        workspace = ptx.argument(WORKSPACE_ADDRESS, "pointer", "workspace", "workspace")
        first = ptx.op("mad.wide.u32", start, 1, workspace, kind="b64")
        return ptx.op("mad.wide.u32", index * shares + own, scale, first, kind="b64")

    def slot(worker: Int) -> str:
        share_bytes = len(sums) // 4 * _QUAD_BYTES
        start = group.thread * 16 + COUNTER_BYTES
        return in_workspace(schedule.slot(worker, item.tile), share_bytes, start)

    complete = ptx.op("mov.pred", 1, kind="pred")
    with ptx.when(item.is_shared):
        _store(ptx, "st.global.cg", slot(schedule.cluster), sums)
        group.sync_warpgroup()
        first, count = schedule.peers(item.tile)
        is_last = ptx.op("mov.pred", 0, kind="pred")
        with group.leader():  # the counter wraps to zero, ready for the next launch
            counter = f"[{in_workspace(schedule.counter(item.tile), 4, 0)}]"
            earlier = ptx.op("atom.acq_rel.gpu.global.inc.u32", counter, count - 1)
            ptx.emit("setp.eq.u32", is_last, earlier, count - 1)
        ptx.emit("bar.red.or.pred", complete, group.warpgroup + 1, WARPGROUP, is_last)
        with ptx.when(complete):
            # Two terms give the same bits in either order, so then this one stays in registers.
            two = expr.equal(count, 2)
            for total in sums:
                ptx.emit("selp.b32", total, total, 0, ptx.predicate(two))
            start = expr.select(two, first * 2 + 1 - schedule.cluster, first)
            others = expr.select(two, 1, count)
            batch = min(max(_SUMS_IN_FLIGHT // len(sums), 1), _MOST_SLOTS_AT_ONCE)
            with ptx.repeat("peers", expr.ceil_div(others, batch)) as turn:
                indices = [turn * batch + i for i in range(batch)]
                reads = [
                    (slot(start + i), expr.less(i, others) if batch > 1 else 1) for i in indices
                ]
                for part in [_load(ptx, "ld.global.cg", at, len(sums), when) for at, when in reads]:
                    _add(ptx, plan, sums, part)
    return complete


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


def _add(ptx: Ptx, plan: HopperPlan, totals: Sequence[str], part: Sequence[str]) -> None:
    for total, term in zip(totals, part, strict=True):
        ptx.emit(f"add.{type_name(plan.dtype.wide)}", total, total, term)
