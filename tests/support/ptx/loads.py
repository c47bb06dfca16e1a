"""Loads, stores and atomics by threads."""

import numpy as np

from support.ptx.formats import TYPES
from support.ptx.memory import RANK_SHIFT
from support.ptx.parsing import instruction, require
from support.ptx.warp import ALL

_SHAPE = "(?:.v([24]))?.([bsu](?:8|16|32|64))"


def _registers(count, operand):
    registers = operand if isinstance(operand, tuple) else (operand,)
    require(len(registers) == int(count or 1), "the vector has the wrong length")
    return registers


def lane_bytes(warp, count, name, sources):
    """A row for each active lane."""
    columns = [warp.read_low(source, name) for source in _registers(count, sources)]
    return np.stack(columns, 1)[warp.active].view(np.uint8)


def _deliver(warp, count, name, results, data):
    registers = _registers(count, results)
    columns = np.zeros((len(registers), 32), TYPES[name])
    columns[:, warp.active] = data.view(TYPES[name]).T
    for register, column in zip(registers, columns, strict=True):
        warp.write_extended(register, column)


def _size(count, name):
    size = int(count or 1) * TYPES[name].itemsize
    require(size <= 16, "a vector has 16 bytes at most")
    return size


def _in_global(warp, address, size):
    require(warp.has_awaited_earlier_kernels, "touches global memory before griddepcontrol.wait")
    return warp.launch.memory.locate(warp.addresses(address, "b64"), size)


def in_shared(warp, addresses, size, scope="cta"):
    """The shared memory that all the addresses are in, and the indices of their bytes."""
    shared, _ = warp.workgroup.resolve(int(addresses[0]), scope)
    return shared, shared.indices(addresses - (addresses[0] >> RANK_SHIFT << RANK_SHIFT), size)


@instruction("ld.param.(b32|b64)")
def _load_parameter(warp, name, result, address):
    value = np.frombuffer(warp.launch.parameters[address.base], TYPES[name], 1, address.offset)
    warp.write(result, value.repeat(32))


@instruction(f"ld.global(?:.cg)?{_SHAPE}")
def _load_global(warp, count, name, results, address):
    block, indices = _in_global(warp, address, _size(count, name))
    _deliver(warp, count, name, results, block[indices])


@instruction("prefetch.global.L2")
def _prefetch(warp, address):
    """It gives no value, so it need not wait for earlier kernels. Its byte must exist."""
    warp.launch.memory.locate(warp.addresses(address, "b64"), 1)


@instruction("ld.acquire.gpu.global.(u32)")
def _poll(warp, name, result, address):
    block, indices = _in_global(warp, address, 4)
    seen = block[indices]
    warp.poll_has_changed = lambda: (block[indices] != seen).any()
    _deliver(warp, 1, name, result, seen)


@instruction(f"st.global(?:.cg)?{_SHAPE}")
def _store_global(warp, count, name, address, sources):
    block, indices = _in_global(warp, address, _size(count, name))
    block[indices] = lane_bytes(warp, count, name, sources)


@instruction("atom.(?:acq_rel|relaxed).gpu.global.inc.u32")
def _increment(warp, result, address, limit):
    block, indices = _in_global(warp, address, 4)
    earlier = np.empty(indices.shape, np.uint8)
    for row, own, last in zip(earlier, indices, warp.read(limit, "u32")[warp.active], strict=True):
        row[:] = block[own]
        count = row.view(np.uint32)
        block[own] = np.where(count >= last, 0, count + 1).view(np.uint8)
    if result:
        _deliver(warp, 1, "u32", result, earlier)
    yield lambda: True  # whoever waits for this may go first


@instruction("red.release.gpu.global.inc.u32")
def _increment_blindly(warp, address, limit):
    return _increment(warp, None, address, limit)


@instruction(f"ld.shared(?:::(cta|cluster))?{_SHAPE}")
def _load_shared(warp, scope, count, name, results, address):
    addresses, size = warp.addresses(address, "b32"), _size(count, name)
    data, ranks = np.empty((len(addresses), size), np.uint8), addresses >> RANK_SHIFT
    for rank in set(ranks.tolist()):
        shared, indices = in_shared(warp, addresses[ranks == rank], size, scope)
        data[ranks == rank] = shared.bytes[indices]
    _deliver(warp, count, name, results, data)


@instruction(f"st.shared{_SHAPE}")
def _store_shared(warp, count, name, address, sources):
    shared, indices = in_shared(warp, warp.addresses(address, "b32"), _size(count, name))
    shared.write(indices, lane_bytes(warp, count, name, sources), warp.index)


@instruction("mapa.shared::cluster.u32")
def _map_address(warp, result, address, rank):
    offsets = warp.read(address, "u32") % 2**RANK_SHIFT
    warp.write(result, offsets + (np.minimum(warp.read(rank, "u32"), 255) << RANK_SHIFT))


def _matrix_lines(warp, count, address):
    """Lanes 8i to 8i + 7 name the lines of matrix i. Lane l holds its elements 2l and 2l + 1."""
    require(warp.active is ALL, "only some of the warp's lanes are here")
    return in_shared(warp, warp.addresses(address, "b32")[: 8 * int(count)], 16)


def _turned(matrices, transposes):
    matrices = matrices.view(np.uint16).reshape(-1, 8, 8)
    return (matrices.swapaxes(1, 2) if transposes else matrices).reshape(-1, 64)


@instruction("ldmatrix.sync.aligned.m8n8.x([124])(.trans)?.shared.b16")
def _load_matrices(warp, count, transposes, results, address):
    shared, indices = _matrix_lines(warp, count, address)
    for register, matrix in zip(results, _turned(shared.bytes[indices], transposes), strict=True):
        warp.write(register, np.ascontiguousarray(matrix))


@instruction("stmatrix.sync.aligned.m8n8.x([124])(.trans)?.shared.b16")
def _store_matrices(warp, count, transposes, address, sources):
    shared, indices = _matrix_lines(warp, count, address)
    matrices = _turned(np.stack([warp.read(source, "b32") for source in sources]), transposes)
    shared.write(indices, matrices.view(np.uint8).reshape(indices.shape), warp.index)
