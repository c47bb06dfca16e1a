"""The tensor cores. Each warp multiplies its 16 of the 64 rows, when a wait retires the product."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from support.ptx.formats import TYPES, rounded
from support.ptx.memory import swizzled
from support.ptx.parsing import instruction, require
from support.ptx.warp import ALL

_SPANS = {0: 16, 1: 128, 2: 64, 3: 32}  # a descriptor's swizzle mode -> the bytes in a line
_DESCRIPTOR_FIELDS = 0x3FFF | 0x3FFF << 16 | 0x3FFF << 32 | 3 << 62  # with no base offset
_FORM = r"wgmma.mma_async.sync.aligned.m64n(\d+)"


class _Product(NamedTuple):
    sums: tuple
    fragment: tuple  # A's registers, if it has any
    finish: Callable

    def __call__(self):
        self.finish()


@lru_cache(maxsize=4096)
def _units(descriptor, first, count, is_transposed):
    """Where the 16-byte units of some rows lie: by (row, k), or if transposed by (k, row)."""
    require(not descriptor & ~_DESCRIPTOR_FIELDS, "a descriptor has stray bits, or a base offset")
    start, leading, stride = ((descriptor >> bit & 0x3FFF) << 4 for bit in (0, 16, 32))
    span = _SPANS[descriptor >> 62]
    require(start & 8 * (span - 16) == 0, "a matrix starts inside its swizzle pattern")
    if is_transposed:
        k, row_bytes = np.arange(16)[:, None], 2 * np.arange(first, first + count, 8)
        row_step, k_step = (stride, leading) if span == 16 else (leading, stride)
        offsets = row_bytes % span + row_bytes // span * row_step + k % 8 * span + k // 8 * k_step
    else:
        rows, k_step = np.arange(first, first + count)[:, None], leading if span == 16 else 16
        offsets = rows % 8 * span + rows // 8 * stride + np.arange(2) * k_step
    return swizzled(start + offsets, span)


def _from_shared(warp, descriptor, name, first, count, is_transposed):
    """A function that gives the matrix by (row, k)."""
    shared = warp.workgroup.shared
    units = _units(warp.uniform(descriptor, "b64"), first, count, is_transposed)
    finish = shared.start_async_read(shared.indices(units, 16))

    def matrix():
        lines = finish().reshape(len(units), -1).view(TYPES[name])
        return lines.T if is_transposed else lines

    return matrix


def _from_registers(warp, fragment, name):
    """Lane l has neighbours along k in row l // 4. Odd registers are 8 rows down, and the last two
    are half of k further on."""
    require(len(fragment) == 4, "A is four registers")
    words = np.stack([warp.read(register, "b32") for register in fragment])
    by_half_and_row = words.view(TYPES[name]).reshape(2, 16, -1)
    return lambda: np.hstack(by_half_and_row)


def _by_register(matrix):
    """Lane l has columns 2 (l % 4) and the next of rows l // 4 and 8 below, for each 8 columns."""
    return matrix.reshape(2, 8, -1, 4, 2).transpose(2, 0, 4, 1, 3).reshape(-1, 32)


def _check_registers(warp, sums, fragment):
    require(warp.fenced is not None, "no wgmma.fence comes before the first wgmma")
    is_fenced = all(warp.registers.get(x) is warp.fenced.get(x) for x in sums + fragment)
    require(is_fenced, "a register of a wgmma was written after the last wgmma.fence")
    for other in warp.products:
        written = other.fragment + (() if other.sums == sums else other.sums)
        is_clear = set(sums).isdisjoint(written) and set(fragment).isdisjoint(other.sums)
        require(is_clear, "touches a register of a wgmma that is in flight")


@instruction(_FORM + r"k16.(f32).(f16|bf16).(\3)")
@instruction(_FORM + "k32.(f32).(e4m3|e5m2).(e4m3|e5m2)")
@instruction(_FORM + "k32.(s32).([su]8).([su]8)")
def _multiply(warp, width, name, a_name, b_name, sums, a, b, keeps, *options):
    require(warp.active is ALL, "only some of the warp's lanes are here")
    width, fragment, is_float = int(width), a if isinstance(a, tuple) else (), name == "f32"
    step = 8 if is_float or width <= 32 else 16
    require(width in range(step, 257, step) and len(sums) == width // 2, "no such shape")
    signs, transposes = options[: 2 * is_float], options[2 * is_float :]
    may_transpose = (2 - bool(fragment)) * (TYPES[a_name].itemsize == 2)
    is_form = len(options) == 2 * is_float + may_transpose
    require(is_form and {*signs} <= {1, -1} and {*transposes} <= {0, 1}, "no such options")
    _check_registers(warp, sums, fragment)
    a_is_transposed, b_is_transposed = (0, 0, *transposes)[-2:]
    if fragment:
        left = _from_registers(warp, fragment, a_name)
    else:
        left = _from_shared(warp, a, a_name, warp.index % 4 * 16, 16, a_is_transposed)
    right, keeps = (
        _from_shared(warp, b, b_name, 0, width, b_is_transposed),
        warp.uniform(keeps, "pred"),
    )

    def finish():
        total = _by_register(left().astype(float) @ right().astype(float).T) * np.prod(signs)
        if keeps:
            total += np.array([warp.bits(register) for register in sums]).view(TYPES[name])
        total = rounded(total, name) if is_float else total.astype(np.int64).astype(np.int32)
        results = dict(zip(sums, np.ascontiguousarray(total).view(np.uint32), strict=True))
        warp.registers |= results
        warp.fenced |= results

    warp.products.open.append(_Product(sums, fragment, finish))
    warp.in_flight.update(sums, fragment)


@instruction("wgmma.fence.sync.aligned")
def _fence(warp):
    warp.require_converged()
    warp.fenced = dict(warp.registers)


@instruction("wgmma.commit_group.sync.aligned")
def _commit(warp):
    warp.require_converged()
    warp.products.commit()


@instruction("wgmma.wait_group.sync.aligned")
def _await(warp, pending):
    warp.require_converged()
    yield from warp.products.retire(warp.launch, pending)
    warp.in_flight = set().union(*(each.sums + each.fragment for each in warp.products))
