"""Values that depend on a register or on LDS that was never written.

Never-written bits are ones. A twin of the registers has zeros in their place, and an instruction
that reads any of them runs on both. The bits in which the two results differ are undefined. So
masks, selects, byte permutes and the rows of a matrix product need no rules of their own.
"""

import numpy as np

from rocroller.emulator.isa.decode import Operation
from rocroller.emulator.isa.registers import ALL_VECTORS, EXEC_BITS, Array, RegisterFile, members


class Twin:
    """Only the registers in `undefined` are kept up to date in `registers`."""

    __slots__ = ("registers", "undefined")

    def __init__(self, registers: RegisterFile, undefined: int) -> None:
        self.registers, self.undefined = registers, undefined

    @staticmethod
    def beside(real: RegisterFile, undefined: int) -> "Twin":
        v, s = (np.zeros(file.shape, np.uint32) for file in (real.v, real.s))
        return Twin(RegisterFile(v, s, real.mode), undefined)

    def of_waves(self, chosen: Array) -> "Twin":
        return Twin(self.registers.of_waves(chosen), self.undefined)

    def inputs(self, operation: Operation, real: RegisterFile) -> int:
        """The registers on whose old values the results depend."""
        is_partial = real.active is not None or self.undefined & EXEC_BITS
        spared = operation.writes & ALL_VECTORS if is_partial else 0
        return operation.reads | operation.keeps | spared

    def catch_up(self, real: RegisterFile, needed: int) -> RegisterFile:
        """The twin, with the `needed` registers up to date."""
        twin = self.registers
        for bit in members(needed & ~self.undefined):
            twin.row(bit)[...] = real.row(bit)
        twin.mode = real.mode
        if self.undefined & EXEC_BITS:
            twin.exec_changed()
        else:
            twin.active = real.active
        return twin

    def compare(self, real: RegisterFile, written: int) -> None:
        self.undefined &= ~written
        for bit in members(written):
            if real.row(bit).tobytes() != self.registers.row(bit).tobytes():
                self.undefined |= 1 << bit

    def run(self, operation: Operation, real: RegisterFile) -> None:
        """Run an operation that touches an undefined register."""
        assert operation.run
        inputs = self.inputs(operation, real)
        if inputs & self.undefined:
            operation.run(self.catch_up(real, inputs))
            operation.run(real)
            self.compare(real, operation.writes)
        else:
            operation.run(real)
            self.undefined &= ~operation.writes
