"""Kernels that are written straight onto a Wave, and run in the emulator."""

import re

import numpy as np
import pytest

from rocroller import emulator, expr
from rocroller.amd import asm, rocdl
from rocroller.amd.rocdl import compiler
from rocroller.contract import Argument, Contract
from rocroller.dtypes import f32
from rocroller.target import CHIPS, lookup

AMD = [name for name, chip in CHIPS.items() if chip.is_amd]
ONE_OF_EACH_FAMILY = list({CHIPS[name].family: name for name in sorted(AMD, reverse=True)}.values())
needs_mlir = pytest.mark.skipif(not compiler.is_installed(), reason="needs the [mlir] extra")
BACKENDS = ["asm", pytest.param("rocdl", marks=[needs_mlir, pytest.mark.slow])]
_PARTS = {"asm": (asm.AmdWave, asm.finish), "rocdl": (rocdl.RocdlWave, rocdl.finish)}


class HandKernel:
    """One workgroup. Arrays and numbers become its arguments as they are asked for."""

    def __init__(self, arch, backend="asm", waves=1):
        self.target = lookup(arch)
        self.lanes, self.threads = self.target.wave_size, waves * self.target.wave_size
        new_wave, self._finish = _PARTS[backend]
        self.wave = new_wave(self.target, (self.threads, 1, 1))
        self._values = {}

    def pointer(self, array):
        name = f"array{len(self._values)}"
        self._values[name] = array
        return self.wave.value(self.wave.declare(Argument(name, "pointer", 0, name)))

    def buffer(self, array):
        return self.wave.buffer(self.pointer(array), array.nbytes)

    def number(self, value):
        """An index that is not known until the kernel runs."""
        name = f"number{len(self._values)}"
        self._values[name] = np.uint32(value)
        return self.wave.host(name, expr.symbol(name))

    def read(self, array):
        """Registers with row i of `array` in thread i."""
        buffer, size = self.buffer(array), array[0].nbytes
        into = self.wave.registers(size // 4)
        for at in range(0, size, 16):
            piece = into[at // 4 : at // 4 + 4]
            self.wave.load(piece, buffer, self.wave.thread * size + at, 4 * len(piece))
        return into

    def write(self, values, dtype=np.float32):
        """An array whose row i will hold thread i's `values`."""
        out = np.zeros((self.threads, len(values)), dtype)
        buffer, size = self.buffer(out), out.itemsize
        for i, value in enumerate(values):
            if isinstance(value, int):
                (value,) = self.wave.compute("copy", f32, [value])
            self.wave.store(value, buffer, (self.wave.thread * len(values) + i) * size, size)
        return out

    def finish(self, lds_bytes=0, **options):
        self._arguments = sorted(self.wave.arguments.values(), key=lambda its: -its.size)
        contract = Contract("k", tuple(self._arguments), (1, 1, 1), self.wave.block, ())
        return self._finish(self.wave, contract, lds_bytes, **options)

    def run(self, lds_bytes=0, **options):
        """Updates the arrays, and returns the assembly."""
        finished = self.finish(lds_bytes, **options)
        args = [self._values[argument.name] for argument in self._arguments]
        report = emulator.run(finished.code_object, grid=1, block=self.threads, args=args)
        assert not report.findings, "\n".join(map(str, report.findings))
        return finished.assembly


def elements(registers, words=1):
    return [registers[i : i + words] for i in range(0, len(registers), words)]


def bits(value):
    return int(np.float32(value).view(np.uint32))


def instructions(assembly):
    return re.findall(r"^\s+((?:[sv]|ds|buffer|global)_[^;\n]*?) *(?:;.*)?$", assembly, re.M)


def hot_loop(assembly):
    """The instructions of the assembly back end's hot loop."""
    return instructions(re.search(r"^(\.Lk_loop\d+):$(.*)^\1_end:", assembly, re.M | re.S)[2])


def count(lines, *prefixes):
    return sum(line.startswith(prefixes) for line in lines)


def idle_states(lines):
    return sum(int(line.split()[1]) + 1 for line in lines if line.startswith("s_nop"))


class Tiles:
    """The layouts of one matrix instruction: the chip's deepest for this type and size."""

    def __init__(self, kernel, dtype, size=16, instruction=None):
        rows = [r for r in kernel.target.instructions if r.a is r.b is dtype and r.size == size]
        wide = [r for r in rows if r.accumulator.bits >= 32]
        self.instruction = instruction or max(wide, key=lambda r: r.k)
        self._kernel, self._dtype, self.size = kernel, dtype, size
        self.groups = self.instruction.k_groups or kernel.lanes // size
        self.depth = self.instruction.k // self.groups  # elements of an operand in a lane
        self.slots = size * size // kernel.lanes  # and of a result
        self._words = self.instruction.accumulator.bits // 32

    def operand(self, matrix):
        """Registers with a [size, k] matrix."""
        lane = np.arange(self._kernel.lanes)
        runs = matrix.reshape(self.size, self.groups, self.depth)
        held = runs[lane % self.size, lane // self.size % self.groups]
        return self._kernel.read(np.ascontiguousarray(held, self._dtype.numpy))

    def accumulator(self):
        return self._kernel.wave.registers(self.slots * self._words, "accumulators")

    def result(self, registers):
        """A function that gives the [size, size] matrix, once the kernel has run."""
        kernel = self._kernel
        held = kernel.write(elements(registers, self._words), self.instruction.accumulator.numpy)

        def matrix():
            lane, slot = np.indices((kernel.lanes, self.slots))
            out = np.zeros((self.size, self.size), held.dtype)
            layout = self.instruction.result_layout(kernel.lanes)
            row = layout.position("row", lane=lane, register=slot)
            out[row, lane % self.size] = held
            return out

        return matrix
