"""Where workgroups that share a tile leave their parts of it, in the launch's workspace."""

from __future__ import annotations

from rocroller import expr
from rocroller.amd.wave import Buffer, Wave
from rocroller.contract import COUNTER_BYTES, Predicate
from rocroller.expr import Int
from rocroller.program.work import WorkSchedule


class WaveSlots:
    """Each of a workgroup's `waves` that have results gets its own counter, and `size` bytes of
    each slot. This wave is number `own` among them."""

    def __init__(self, wave: Wave, waves: int, own: Int, size: int) -> None:
        self._wave, self._waves, self._own, self._size = wave, waves, own, size

    def workspace(self, work: WorkSchedule) -> tuple[Int, Predicate]:
        """Its size in bytes, and the limit that its counters set."""
        most = COUNTER_BYTES // (4 * self._waves)
        fits = expr.at_most(work.counter_count, most)
        size = COUNTER_BYTES + work.slot_count * (self._waves * self._size)
        return size, Predicate(fits, f"at most {most} tiles that are split along k")

    def buffer(self, slot: Int, exists: Int = 1) -> Buffer:
        wave, size = self._wave, self._size
        start = wave.offset(wave.workspace(), 1, COUNTER_BYTES)
        start = wave.offset(start, slot * self._waves + self._own, size)
        return wave.buffer(start, expr.select(exists, size, 0))

    def arrive(self, counter: Int, count: Int) -> Int:
        """Whether this wave is the last of `count`."""
        wave = self._wave
        address = wave.offset(wave.workspace(), counter * self._waves + self._own, 4)
        return expr.equal(wave.arrive(address, count) + 1, count)
