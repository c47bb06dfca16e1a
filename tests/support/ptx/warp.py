"""A warp: its registers, and its way through the kernel.

Where lanes part ways, those at the earliest instruction run first, so they meet again after it.
"""

from functools import cache

import numpy as np

from support.ptx.formats import TYPES, UNSIGNED
from support.ptx.memory import RANK_SHIFT, SHARED_START
from support.ptx.parsing import Fault, instruction, require

LANES = np.arange(32)
ALL = np.ones(32, bool)
_MOST_JUMPS = 200_000  # so that an endless loop is an error


@cache
def constant(value, dtype):
    bits = value % 256**dtype.itemsize
    return np.full(32, bits, UNSIGNED[dtype.itemsize]).view(dtype)


def _lanes(mask):
    """None for no lane. ALL is known by its identity, which is quick."""
    return {0: None, 32: ALL}.get(np.count_nonzero(mask), mask)


class Warp:
    """A register is an array of 32 that is replaced, and never changed in place."""

    def __init__(self, workgroup, index):
        self.workgroup, self.index, self.launch = workgroup, index, workgroup.launch
        self._kernel, threads = self.launch.kernel, 32 * index + LANES
        width, height, depth = self._kernel.block
        special = {
            "%tid.x": threads % width,
            "%tid.y": threads // width % height,
            "%tid.z": threads // (width * height),
            "%ctaid.x": workgroup.number,
            "%cluster_ctarank": workgroup.rank,
            "$shared": (workgroup.rank << RANK_SHIFT) + SHARED_START,
        }
        self.registers = {name: np.full(32, each, np.uint32) for name, each in special.items()}
        self.live = self.active = _lanes(threads < width * height * depth)
        self._paths, self._jumps = {0: self.live}, 0  # the next instruction -> its lanes
        self.instruction = None
        self.has_awaited_earlier_kernels = False
        self.poll_has_changed = self.cluster_round = None
        self.products, self.stores = AsyncGroups(), AsyncGroups()
        self.copies, self.copy_groups = [], AsyncGroups()  # of cp.async
        self.in_flight, self.fenced = set(), None  # wgmma's registers, and all at its last fence

    def __str__(self):
        text = self.instruction.text
        text = text if len(text) < 160 else f"{text[:90]} ... {text[-60:]}"
        return f"workgroup {self.workgroup.number}, warp {self.index}, at `{text}`"

    def bits(self, name):
        """A register in its own width."""
        held = self.registers.get(name)
        if held is None:
            dtype = self._type_of(name)
            return ALL if dtype.kind == "b" else constant(-1, dtype)
        return held

    def read(self, operand, type_name):
        dtype = TYPES[type_name]
        if isinstance(operand, int):
            require(dtype.kind in "iub", "an integer stands for a float")
            return constant(operand, dtype)
        held = self.bits(operand)
        require(held.itemsize == dtype.itemsize, "an operand has the wrong width")
        return held.view(dtype)

    def read_low(self, operand, type_name):
        """For `st` and `cvt`, whose registers may be wider than their type."""
        size = TYPES[type_name].itemsize
        if isinstance(operand, int) or self.bits(operand).itemsize <= size:
            return self.read(operand, type_name)
        return self.bits(operand).astype(UNSIGNED[size]).view(TYPES[type_name])

    def uniform(self, operand, type_name="u32"):
        values = self.read(operand, type_name)[self.active]
        require((values == values[0]).all(), "lanes differ in an operand that they must share")
        return int(values[0])

    def addresses(self, address, type_name):
        """Those of the active lanes."""
        return self.read(address.base, type_name)[self.active].astype(np.int64) + address.offset

    def write(self, name, values):
        dtype = self._type_of(name)
        require(values.nbytes == 32 * dtype.itemsize, "the result has the wrong width")
        values = values.view(dtype)
        if self.active is not ALL:
            values = np.where(self.active, values, self.bits(name))
        self.registers[name] = values

    def write_extended(self, name, values):
        """For `ld` and `cvt`, which fill a wider register with an integer's sign, or with zeros."""
        size = self._type_of(name).itemsize
        if values.dtype.kind not in "iu":
            values = values.view(UNSIGNED[values.itemsize])
        self.write(name, values.astype(UNSIGNED[max(size, values.itemsize)]))

    def require_converged(self, members=-1):
        require(self.uniform(members) == 2**32 - 1, "only whole warps are simulated as members")
        require((self.active == self.live).all(), "only some of the warp's lanes are here")

    def run(self):
        """Yields each condition that it must wait for."""
        instructions, paths = self._kernel.instructions, self._paths
        while paths:
            position = min(paths)
            self._rest = self.active = paths.pop(position)  # `_rest` go on to the next instruction
            current = self.instruction = instructions[position]
            if current.guard:
                self.active = _lanes(self._rest & (self.bits(current.guard) != current.is_negated))
            if self.active is not None:
                if self.in_flight and not current.opcode.startswith("wgmma"):
                    is_clear = self.in_flight.isdisjoint(current.registers)
                    require(is_clear, "touches a register of a wgmma that is in flight")
                if waits := current.run(self, *current.modifiers, *current.operands):
                    yield from waits
            if self._rest is not None:
                self._send(self._rest, position + 1)

    def _type_of(self, name):
        if name not in self._kernel.register_types:
            raise Fault(f"unknown register {name}")
        return TYPES[self._kernel.register_types[name]]

    def _send(self, lanes, position):
        waiting = self._paths.get(position)
        self._paths[position] = lanes if waiting is None else _lanes(lanes | waiting)

    @instruction("bra(.uni)?")
    def _branch(self, is_uniform, label):
        position, self._rest = self._kernel.labels[label], _lanes(self._rest & ~self.active)
        require(not is_uniform or self._rest is None, "lanes part ways at a uniform branch")
        self._jumps += 1
        require(self._jumps < _MOST_JUMPS, "an endless loop")
        self._send(self.active, position)
        spin = self._kernel.instructions[position : position + 3]
        if spin[0].opcode.startswith("ld.acquire") and spin[-1] is self.instruction:
            yield self.poll_has_changed

    @instruction("ret")
    def _return(self):
        self._rest, self.live = (_lanes(each & ~self.active) for each in (self._rest, self.live))


class AsyncGroups:
    """Work that is done as late as may be: when a wait demands it."""

    def __init__(self):
        self.open, self.committed = [], []

    def __iter__(self):
        return (work for group in (*self.committed, self.open) for work in group)

    def commit(self):
        self.committed.append(self.open)
        self.open = []

    def retire(self, launch, pending):
        if len(self.committed) > pending:
            yield launch.after_all_else()
        while len(self.committed) > pending:
            for work in self.committed.pop(0):
                work()
