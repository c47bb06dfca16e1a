"""How warps wait for each other: barriers, mbarriers and fences."""

import numpy as np

from support.ptx.parsing import instruction, require
from support.ptx.warp import ALL


class Round:
    """One use of a barrier: by so many threads, or by all of `members` that have not ended."""

    def __init__(self, members, threads=None):
        self.members, self.threads, self.arrived, self.vote = members, threads, set(), False

    def is_complete(self):
        if self.threads is None:
            return self.members <= self.arrived
        return 32 * len(self.arrived) == self.threads


def _arrive(warp, rounds, name, members, threads=None):
    warp.require_converged()
    if name not in rounds or rounds[name].is_complete():
        rounds[name] = Round(members, threads)
    current = rounds[name]
    require(current.threads == threads, "warps disagree on a barrier's number of threads")
    require(warp not in current.arrived, "arrives twice in one round of a barrier")
    current.arrived.add(warp)
    return current


def _arrive_in_workgroup(warp, number, threads=None):
    number, threads = warp.uniform(number), threads and warp.uniform(threads)
    require(number < 16, "there are 16 barriers")
    return _arrive(warp, warp.workgroup.rounds, number, warp.workgroup.warps, threads)


@instruction("bar.arrive")
def _pass_barrier(warp, number, threads):
    _arrive_in_workgroup(warp, number, threads)


@instruction("bar.sync")
def _await_barrier(warp, number, threads=None):
    yield _arrive_in_workgroup(warp, number, threads).is_complete


@instruction("bar.red.or.pred")
def _vote(warp, result, number, threads, vote):
    current = _arrive_in_workgroup(warp, number, threads)
    current.vote |= warp.read(vote, "pred")[warp.active].any()
    yield current.is_complete
    warp.write(result, ALL & current.vote)


@instruction("bar.warp.sync")
def _converge(warp, members):
    warp.require_converged(members)


@instruction("barrier.cluster.arrive(?:.release|.relaxed)?")
def _arrive_in_cluster(warp):
    cluster = warp.workgroup.cluster
    require(not warp.cluster_round, "arrives twice in one round of a barrier")
    warp.cluster_round = _arrive(warp, cluster.rounds, "cluster", cluster.warps)


@instruction("barrier.cluster.wait(?:.acquire)?")
def _await_cluster(warp):
    require(warp.cluster_round, "waits at a barrier without arriving")
    yield warp.cluster_round.is_complete
    warp.cluster_round, warp.workgroup.cluster.has_met = None, True


class Mbarrier:
    """A phase ends when no arrival and no byte is pending."""

    def __init__(self, arrivals):
        require(1 <= arrivals < 2**20, "an mbarrier's count is out of range")
        self._arrivals, self._pending, self._bytes, self.parity = arrivals, arrivals, 0, 0

    def update(self, arrivals=0, expected_bytes=0):
        self._pending, self._bytes = self._pending - arrivals, self._bytes + expected_bytes
        require(self._pending >= 0, "an mbarrier has more arrivals than its count")
        require(abs(self._bytes) < 2**20, "an mbarrier's count of bytes is out of range")
        if self._pending == self._bytes == 0:
            self._pending, self.parity = self._arrivals, self.parity ^ 1


def mbarrier_at(workgroup, address, scope="cta"):
    shared, offset = workgroup.resolve(int(address), scope)
    require(offset in shared.mbarriers, "uses an mbarrier that is not initialised")
    return shared.mbarriers[offset]


def _per_lane(warp, address, value):
    values = warp.read(value, "u32")[warp.active]
    return zip(warp.addresses(address, "b32").tolist(), values.tolist(), strict=True)


@instruction("mbarrier.init.shared::cta.b64")
def _initialize(warp, address, count):
    for place, arrivals in _per_lane(warp, address, count):
        shared, offset = warp.workgroup.resolve(place, "cta")
        shared.indices(np.array([offset]), 8)
        shared.mbarriers[offset] = Mbarrier(arrivals)


@instruction("mbarrier.arrive(.expect_tx)?.shared::(cta|cluster).b64")
def _signal(warp, expects, scope, state, address, size=None):
    require(state == "_" and bool(expects) == (size is not None), "this form is not simulated")
    for place, expected_bytes in _per_lane(warp, address, size or 0):
        mbarrier_at(warp.workgroup, place, scope).update(1, expected_bytes)
    yield lambda: True  # whoever waits for this may go first


@instruction("mbarrier.try_wait.parity.shared::cta.b64")
def _await_phase(warp, result, address, parity):
    """It may suspend the thread for a time, which here has no limit."""
    for place, awaited in set(_per_lane(warp, address, parity)):
        require(awaited < 2, "a parity is 0 or 1")
        barrier = mbarrier_at(warp.workgroup, place)
        yield lambda barrier=barrier, awaited=awaited: barrier.parity != awaited
    warp.write(result, ALL)


@instruction("fence.proxy.async(?:.shared::cta)?")
def _fence_proxy(warp):
    warp.workgroup.shared.fence(warp.index)


@instruction("griddepcontrol.wait")
def _await_earlier_kernels(warp):
    warp.has_awaited_earlier_kernels = True


@instruction("setmaxnreg.(?:inc|dec).sync.aligned.u32")
def _set_registers(warp, count):
    warp.require_converged()
    require(count in range(24, 257, 8), "a count of registers is a multiple of 8 in 24..256")


@instruction(
    "fence.proxy.async.global|fence.mbarrier_init.release.cluster|griddepcontrol.launch_dependents"
)
def _no_effect(warp):
    pass
