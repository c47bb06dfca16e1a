"""The accumulators of waves, and of workgroups, that shared K.

Partial sums stay in the accumulators' layout, so a wave deals only with its like elsewhere.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache

from rocroller import expr
from rocroller.amd.geometry import ACCESS_BYTES, Geometry
from rocroller.amd.main_loop import clear
from rocroller.amd.multiply import Accumulators
from rocroller.amd.packing import accumulate
from rocroller.amd.slots import WaveSlots
from rocroller.amd.steps import SCRATCH
from rocroller.amd.wave import Registers, Wave
from rocroller.compute.budget import MOST_LOADED_WORDS
from rocroller.expr import Int, less


class WaveSums:
    """The PartialSums of one wave, which can also meet those of its own workgroup in LDS."""

    def __init__(self, wave: Wave, geometry: Geometry, accumulators: Accumulators) -> None:
        self._wave, self._geometry, self._accumulators = wave, geometry, accumulators
        self._own = wave.index % geometry.storing_waves
        self.slots = WaveSlots(wave, geometry.storing_waves, self._own, geometry.wave_result_bytes)
        words = ACCESS_BYTES // 4
        pieces = [
            its[i : i + words] for its in accumulators.values() for i in range(0, len(its), words)
        ]
        size = ACCESS_BYTES * wave.target.wave_size
        self._pieces = [
            (piece, wave.lane * ACCESS_BYTES + i * size) for i, piece in enumerate(pieces)
        ]
        self.words = words * len(pieces)

    @contextmanager
    def with_all_waves(self) -> Iterator[None]:
        """What is inside runs on the first wave along k, with the workgroup's whole sum."""
        wave, geometry = self._wave, self._geometry
        size, k_wave = geometry.wave_result_bytes, geometry.k_wave(wave.index)
        with wave.when(less(0, k_wave)):
            for piece, at in self._pieces:
                start = expr.maximum(wave.index - geometry.storing_waves, 0) * size
                wave.lds_write(piece, start + at, ACCESS_BYTES, SCRATCH)
        wave.barrier([SCRATCH])

        def read(into: Registers, other: int, at: Int) -> None:
            start = (other * geometry.storing_waves + self._own) * size
            wave.lds_read(into, start + at, ACCESS_BYTES, SCRATCH)

        with wave.when(expr.equal(k_wave, 0)):
            self._add_all(geometry.k_waves - 1, read)
            yield

    def store(self, slot: Int) -> None:
        buffer = self.slots.buffer(slot)
        for piece, at in self._pieces:
            self._wave.store(piece, buffer, at, ACCESS_BYTES, coherent=True)

    def arrive(self, counter: Int, count: Int) -> Int:
        return self.slots.arrive(counter, count)

    def clear(self) -> None:
        clear(self._wave, self._accumulators)

    def add(self, slots: Sequence[tuple[Int, Int]]) -> None:
        buffer = cache(lambda number: self.slots.buffer(*slots[number]))

        def load(into: Registers, part: int, at: Int) -> None:
            self._wave.load(into, buffer(part), at, ACCESS_BYTES, "coherent")

        self._add_all(len(slots), load)

    def _add_all(self, parts: int, fetch: Callable[[Registers, int, Int], None]) -> None:
        """Adds so many partial sums to the accumulators, in order."""
        wave, batch = self._wave, MOST_LOADED_WORDS * 4 // ACCESS_BYTES
        terms = [(piece, part, at) for part in range(parts) for piece, at in self._pieces]
        for first in range(0, len(terms), batch):
            fetched = []
            with wave.scope():
                for piece, part, at in terms[first : first + batch]:
                    addend = wave.registers(len(piece))
                    fetch(addend, part, at)
                    fetched.append((piece, addend))
            for piece, addend in fetched:
                accumulate(wave, self._geometry.dots.dtype, piece, addend)
