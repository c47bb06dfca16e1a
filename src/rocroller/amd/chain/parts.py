"""The states of workgroups that shared an item's trips: the last to arrive merges them in order.

A wave's states stay in its registers' layout, so it deals only with its like elsewhere.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from rocroller.amd.chain.plan import ChainPlan
from rocroller.amd.geometry import ACCESS_BYTES
from rocroller.amd.machine import WaveMachine
from rocroller.amd.packing import packed, unpacked
from rocroller.amd.slots import WaveSlots
from rocroller.amd.wave import Wave
from rocroller.compute.chain import ChainState
from rocroller.compute.machine import Element
from rocroller.dtypes import f32
from rocroller.expr import Int, ceil_div, less
from rocroller.program.values import axes_of
from rocroller.program.work import WorkSchedule

_PIECE_WORDS = ACCESS_BYTES // 4
_LOADED_WORDS = 96  # of parts that are read at once, to pay memory's latency once
_MOST_LOADED_PARTS = 8


class SharedItems:
    def __init__(self, wave: Wave, machine: WaveMachine, plan: ChainPlan, work: WorkSchedule):
        self._wave, self._machine, self._work = wave, machine, work
        geometry, states = plan.geometry, plan.geometry.chain.loop.state
        # The accumulator comes first, so that its pieces are whole tuples of registers.
        self._order = sorted(range(len(states)), key=lambda i: -len(axes_of(states[i])))
        self._counts = [geometry.layout.held(axes_of(states[i])) for i in self._order]
        self._words = sum(self._counts)
        size = self._words * 4 * wave.target.wave_size
        self.slots = WaveSlots(wave, geometry.waves, wave.index, size)

    @contextmanager
    def with_whole(self, state: ChainState, tile: Int, part: Int, sharers: Int) -> Iterator[None]:
        """What is inside runs only where `state` is that of all the item's trips."""
        wave = self._wave
        is_whole = wave.variable(1)
        with wave.section("share the tile"), wave.when(less(1, sharers)):
            first = wave.materialize(self._work.peers(tile)[0])
            own = [element for i in self._order for element in state.parts[i]]
            buffer = self.slots.buffer(first + part)
            for start, length, offset in self._pieces():
                data = packed(wave, f32, own[start : start + length])
                wave.store(data, buffer, offset, 4 * length, coherent=True)
            is_last = self.slots.arrive(tile, sharers)
            wave.assign(is_whole, is_last)
            with wave.when(is_last):
                self._merge_all(state, first, sharers)
        with wave.when(wave.materialize(is_whole)):
            yield

    def _merge_all(self, state: ChainState, first: Int, sharers: Int) -> None:
        at_once = min(max(_LOADED_WORDS // self._words, 1), _MOST_LOADED_PARTS)
        state.clear()
        with self._machine.repeat("parts", ceil_div(sharers, at_once)) as turn:
            numbers = [turn * at_once + i for i in range(at_once)]
            exist = [1, *(less(number, sharers) for number in numbers[1:])]
            parts = [self._loaded(first + n, x) for n, x in zip(numbers, exist, strict=True)]
            for other, exists in zip(parts, exist, strict=True):
                with self._wave.when(exists):
                    state.merge(other)

    def _loaded(self, slot: Int, exists: Int) -> list[list[Element]]:
        wave, elements = self._wave, []
        with wave.scope():
            buffer = self.slots.buffer(slot, exists)
            for _, length, offset in self._pieces():
                into = wave.registers(length)
                wave.load(into, buffer, offset, 4 * length, "coherent")
                elements += unpacked(f32, into)
        parts: list[list[Element]] = [[] for _ in self._order]
        for i, count in zip(self._order, self._counts, strict=True):
            parts[i], elements = elements[:count], elements[count:]
        return parts

    def _pieces(self) -> Iterator[tuple[int, int, Int]]:
        """Each access's first word, its length, and the lane's offset in a slot."""
        wave = self._wave
        for start in range(0, self._words, _PIECE_WORDS):
            length = min(_PIECE_WORDS, self._words - start)
            yield start, length, 4 * (start * wave.target.wave_size + wave.lane * length)
