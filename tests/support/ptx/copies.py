"""Asynchronous copies. A load poisons its destination at once, and lands as late as it can."""

import math

import numpy as np

from support.ptx.barriers import mbarrier_at
from support.ptx.loads import in_shared, lane_bytes
from support.ptx.memory import POISON, RANK_SHIFT, swizzled
from support.ptx.parsing import instruction, require
from support.ptx.warp import constant

_PARAMETER_WINDOW = 0x7E << 56  # of generic addresses
_COMPLETES = "mbarrier::complete_tx::bytes"


class TensorMap:
    """With the limits of cuTensorMapEncodeTiled. The swizzle is as wide as a line of the box."""

    def __init__(self, element_bytes, address, extents, strides, box):
        self._element_bytes, self._address, self._box = element_bytes, address, box
        self._extents, self._strides = extents, (element_bytes, *strides)
        self._span = box[0] * element_bytes
        rules = {
            "elements of 1, 2, 4 or 8 bytes": element_bytes in (1, 2, 4, 8),
            "an address that is a multiple of 16": address and address % 16 == 0,
            "extents in 1..2^32": all(1 <= extent <= 2**32 for extent in self._extents),
            "strides of 16n below 2^40": all(x % 16 == 0 and 0 <= x < 2**40 for x in strides),
            "a box of 1..256 each way": all(1 <= extent <= 256 for extent in self._box),
            "lines of 16, 32, 64 or 128 bytes": self._span in (16, 32, 64, 128),
        }
        for rule, holds in rules.items():
            require(holds, f"a tensor map needs {rule}")

    def in_shared(self, shared, start):
        """The indices of a box's bytes, in rows of 16."""
        require(start % 128 == 0, "a box in shared memory is misaligned")
        units = np.arange(start, start + math.prod(self._box[1:]) * self._span, 16)
        return shared.indices(swizzled(units, self._span), 16)

    def in_global(self, corner):
        """Which of a box's elements lie in the tensor, and their addresses."""
        require(len(corner) == len(self._box), "a box has another rank than its map")
        require(corner[0] * self._element_bytes % 16 == 0, "a box in global memory is misaligned")
        places = np.indices(self._box[::-1]).reshape(len(corner), -1)[::-1].T + corner
        is_inside = ((places >= 0) & (places < self._extents)).all(1)
        return is_inside, self._address + places[is_inside] @ self._strides

    def read(self, memory, corner):
        is_inside, addresses = self.in_global(corner)
        data = np.zeros((len(is_inside), self._element_bytes), np.uint8)
        if addresses.size:
            block, indices = memory.locate(addresses, self._element_bytes)
            data[is_inside] = block[indices]
        return data.reshape(-1, 16)

    def write(self, memory, corner, data):
        is_inside, addresses = self.in_global(corner)
        if addresses.size:
            block, indices = memory.locate(addresses, self._element_bytes)
            block[indices] = data.reshape(len(is_inside), -1)[is_inside]


@instruction("cvta.param.u64")
def _address_of_parameter(warp, result, name):
    address = _PARAMETER_WINDOW + 128 * list(warp.launch.parameters).index(name)
    warp.write(result, constant(address, np.dtype(np.uint64)))


def _tensor_map(warp, address):
    number, rest = divmod(warp.uniform(address.base, "b64") - _PARAMETER_WINDOW, 128)
    found = dict(enumerate(warp.launch.parameters.values())).get(number)
    require(isinstance(found, TensorMap) and not rest, "no tensor map is at that address")
    return found


@instruction("prefetch.tensormap")
def _prefetch_map(warp, address):
    _tensor_map(warp, address)


@instruction("cp.async.bulk.prefetch.tensor.[34]d.L2.global")
def _prefetch(warp, box):
    """It gives no value, so it need not wait for earlier kernels. Its bytes must exist."""
    tensor_map, corner = _named_box(warp, box)
    tensor_map.read(warp.launch.memory, corner)


@instruction("createpolicy.fractional.L2::evict_first.b64")
def _cache_policy(warp, result):
    warp.write(result, np.zeros(32, np.uint64))


def _box(warp, box):
    require(warp.has_awaited_earlier_kernels, "touches global memory before griddepcontrol.wait")
    return _named_box(warp, box)


def _named_box(warp, box):
    require(warp.active.sum() == 1, "only a copy by one lane is simulated")
    return _tensor_map(warp, box), [warp.uniform(each, "s32") for each in box.coordinates]


def _send(warp, shared, indices, data, barrier_address):
    workgroup = warp.workgroup
    is_beside = workgroup.resolve(barrier_address, "cluster")[0] is shared
    require(is_beside, "the mbarrier is in another workgroup than the data")
    shared.write(indices, POISON)

    def land():
        barrier = mbarrier_at(workgroup, barrier_address, "cluster")
        shared.write(indices, data)
        barrier.update(expected_bytes=-data.size)

    warp.launch.defer(warp, land)


@instruction(
    f"cp.async.bulk.tensor.[34]d.shared::cluster.global.{_COMPLETES}"
    "(.multicast::cluster)?(.L2::cache_hint)?"
)
def _load_box(warp, multicasts, has_hint, destination, box, barrier, *more):
    require(len(more) == bool(multicasts) + bool(has_hint), "the operands do not fit the form")
    tensor_map, corner = _box(warp, box)
    data = tensor_map.read(warp.launch.memory, corner)
    targets = [[int(warp.addresses(each, "b32")[0]) for each in (destination, barrier)]]
    if multicasts:
        mask, offsets = warp.uniform(more[0], "b16"), [x % 2**RANK_SHIFT for x in targets[0]]
        ranks = (rank for rank in range(16) if mask >> rank & 1)
        targets = [[(rank << RANK_SHIFT) + offset for offset in offsets] for rank in ranks]
    for start, barrier_address in targets:
        shared, offset = warp.workgroup.resolve(start, "cluster")
        _send(warp, shared, tensor_map.in_shared(shared, offset), data, barrier_address)


@instruction(f"st.async.shared::cluster.{_COMPLETES}(?:.v([24]))?.(b32|b64)")
def _store_remotely(warp, count, name, address, sources, barrier):
    data = lane_bytes(warp, count, name, sources)
    shared, indices = in_shared(warp, warp.addresses(address, "b32"), data.shape[1], "cluster")
    _send(warp, shared, indices, data, warp.uniform(barrier.base) + barrier.offset)


@instruction("cp.async.c(a|g).shared.global")
def _copy_by_lanes(warp, level, destination, source, size, limit):
    """`limit` is the bytes that are read, or a predicate that says that none are."""
    require(size in {"a": (4, 8, 16), "g": (16,)}[level], "a lane cannot copy so many bytes")
    shared, indices = in_shared(warp, warp.addresses(destination, "b32"), size)
    is_predicate = str(limit).startswith("%p")
    counts = size * ~warp.read(limit, "pred") if is_predicate else warp.read(limit, "u32")
    counts, data = counts[warp.active], np.zeros(indices.shape, np.uint8)
    require((counts <= size).all(), "reads more bytes than it copies")
    require(warp.has_awaited_earlier_kernels, "touches global memory before griddepcontrol.wait")
    for row, address, count in zip(data, warp.addresses(source, "b64"), counts, strict=True):
        if count:
            require(address % size == 0, f"an access of {size} bytes is misaligned")
            row[:count] = warp.launch.memory.span(int(address), int(count))
    shared.write(indices, POISON)

    def land():
        shared.write(indices, data)
        warp.copies.remove(land)

    warp.copies.append(land)


@instruction("cp.async.mbarrier.arrive.shared::cta.b64")
def _signal_after_copies(warp, address):
    """The mbarrier waits for one more arrival, which comes when the earlier copies have landed."""
    barrier, earlier = (
        mbarrier_at(warp.workgroup, warp.addresses(address, "b32")[0]),
        [*warp.copies],
    )
    barrier.update(arrivals=-1)

    def arrive():
        _land(warp, earlier)
        barrier.update(arrivals=1)

    warp.launch.defer(warp, arrive)


@instruction("cp.async.wait_all")
def _await_copies(warp):
    yield warp.launch.after_all_else()
    _land(warp, [*warp.copies])


@instruction("cp.async.commit_group")
def _commit_copies(warp):
    earlier = [*warp.copies]
    warp.copy_groups.open.append(lambda: _land(warp, earlier))
    warp.copy_groups.commit()


@instruction("cp.async.wait_group")
def _await_copy_groups(warp, pending):
    return warp.copy_groups.retire(warp.launch, pending)


def _land(warp, copies):
    for land in copies:
        if land in warp.copies:
            land()


@instruction("cp.async.bulk.tensor.[34]d.global.shared::cta.bulk_group")
def _store_box(warp, box, source):
    tensor_map, corner = _box(warp, box)
    require(min(corner) >= 0, "a stored box starts at a negative coordinate")
    shared, offset = warp.workgroup.resolve(int(warp.addresses(source, "b32")[0]), "cta")
    finish = shared.start_async_read(tensor_map.in_shared(shared, offset))
    warp.stores.open.append(lambda: tensor_map.write(warp.launch.memory, corner, finish()))


@instruction("cp.async.bulk.commit_group")
def _commit_stores(warp):
    warp.stores.commit()


@instruction("cp.async.bulk.wait_group(?:.read)?")
def _await_stores(warp, pending):
    return warp.stores.retire(warp.launch, pending)
