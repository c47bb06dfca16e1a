"""A chain's loop, for one item.

A trip is the first dot, the arithmetic that turns scores into weights, and the second dot. From one
trip's second dot to the next one's first, a wave has only matrix instructions and memory accesses.
In ping-pong, barriers keep half of the waves one such phase behind, so that of a SIMD's two waves
one multiplies while the other weighs:

    early waves   | first 0 | weigh 0 | second 0, first 1 | weigh 1           | second 1, ...
    late waves    |         | first 0 | weigh 0           | second 0, first 1 | weigh 1

An LDS buffer is then read for two phases, and so is filled a trip earlier than without ping-pong.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Literal

from rocroller import expr
from rocroller.amd.chain.geometry import ELEMENT_BYTES, RUN
from rocroller.amd.chain.loads import Source, Staged, StreamLoads
from rocroller.amd.chain.plan import ChainPlan
from rocroller.amd.chain.tiles import StreamTile
from rocroller.amd.packing import packed, unpacked
from rocroller.amd.wave import Registers, Wave
from rocroller.command import Node
from rocroller.compute.chain import ChainState
from rocroller.compute.evaluate import Evaluator
from rocroller.compute.machine import Element, Elements
from rocroller.compute.merge import places_of
from rocroller.compute.streaming import evaluated
from rocroller.dtypes import f32, u32
from rocroller.expr import Int, less
from rocroller.program.chains import Link, Trips
from rocroller.program.ir import axes_of
from rocroller.program.runs import Run, runs_of

Tiles = dict[tuple[int, int], Registers]  # by their number along an axis, and along the rows

_KEYS, _VALUES = range(2)
# Reads and writes are of different buffers, so only barriers order them.
_REGIONS = [(stream, use) for stream in (_KEYS, _VALUES) for use in ("read", "written")]
_HANDOVER_CYCLES = 96  # of products after a phase's barrier, which hide it and the next LDS reads


class ChainLoop:
    def __init__(self, wave: Wave, plan: ChainPlan, values: Evaluator, trips: Trips) -> None:
        self._wave, self._plan, self._values, self._trips = wave, plan, values, trips
        self._geometry = geometry = plan.geometry
        self._tiles, solution = (plan.keys, plan.values), plan.solution
        self._lag = int(solution.ping_pong)
        streaming = solution.nontemporal_a, solution.nontemporal_b
        self.loads = [
            StreamLoads(wave, tile, values.indices, trips, "nontemporal" if nt else "plain")
            for tile, nt in zip(self._tiles, streaming, strict=True)
        ]
        self._staged = [
            {} if tile.is_direct else loads.registers()
            for tile, loads in zip(self._tiles, self.loads, strict=True)
        ]
        self.accumulators = self._results(plan.values, "accumulators")
        own = self._elements(self.accumulators, geometry.chain.accumulator, plan.values)
        self.state = ChainState(values, geometry.chain, own, has_max3=True)
        count = min(solution.lds_prefetch, len(self._fragments(plan.keys)))
        self._early = [self._fragment_registers() for _ in range(count)]
        self._held: Tiles = {}

    def prologue(self) -> None:
        """Leaves LDS and the registers as a trip before the first would have."""
        wave, chain = self._wave, self._geometry.chain
        wave.note("the first tiles")
        held, depth = chain.plain.scores.args[1], chain.keys.across.axis
        runs = runs_of(self._values.layout, axes_of(held))
        is_aligned = chain.held.access_length(depth) >= RUN  # or else it loads a part at a time
        ahead = [(_KEYS, 0), (_VALUES, 0), (_KEYS, 1)][: 1 + 2 * self._lag]
        waiting = []
        for number, (stream, turn) in enumerate(ahead):
            loads = self.loads[stream]
            if self._tiles[stream].is_direct:
                self._refill(stream, turn, loads.aim(turn))
            else:
                waiting.append((stream, turn, staged := loads.registers()))
                loads.fetch(loads.aim(turn), staged)
            for run in runs if number == 0 and is_aligned else ():
                self._values.load(held, run)
        for stream in (_VALUES, _KEYS):
            if staged := self._staged[stream]:
                self.loads[stream].fetch(self.loads[stream].aim(self._lead(stream)), staged)
        self.state.keep_invariants()
        self.state.clear()
        for stream, turn, staged in waiting:
            self.loads[stream].write(staged, self._start(stream, turn), (stream, "written"))
        for run, (elements,) in evaluated(self._values, [held], runs):
            rows, register = self._geometry.register(run.start, depth)
            self._held[register // run.length, rows] = packed(wave, held.dtype, elements)
        wave.barrier(_REGIONS)
        self._read_early(0)

    def run(self) -> None:
        wave, chain, trips = self._wave, self._geometry.chain, self._trips
        turn = wave.variable(0)
        self._stagger(late=True)
        for link, stop in ((chain.edge, trips.edge), (chain.plain, trips.count)):
            with wave.when(less(turn, stop)), wave.loop(hot=True):
                now = wave.materialize(expr.maximum(turn, 0))
                self._trip(now, link)
                wave.assign(turn, now + 1)
                wave.leave_unless(less(turn, stop))
        self._stagger(late=False)

    def drain(self) -> None:
        """After this, LDS can take another item."""
        self._wave.barrier(_REGIONS)

    def _trip(self, turn: Int, link: Link) -> None:
        wave, plan, chain = self._wave, self._plan, self._geometry.chain
        phase = wave.high_priority if self._lag else nullcontext
        scores = self._results(plan.keys, "scores")
        with phase():
            self._dot(_KEYS, turn, self._held, scores, self._early)
        wave.note("weigh")
        wave.deadline(0.5)
        if plan.solution.stages == 1:
            wave.barrier(_REGIONS)
        aimed = {
            stream: self.loads[stream].aim(turn + self._lead(stream) + bool(self._staged[stream]))
            for stream in (_VALUES, _KEYS)
        }
        if not self._lag:
            for stream, sources in aimed.items():
                self._refill(stream, turn + self._lead(stream), sources)
        trip = self._values.inner({chain.loop.span.axis: wave.materialize(self._trips.start(turn))})
        operands: Tiles = {}

        def take(run: Run, weights: Elements) -> None:
            rows, register = self._geometry.register(run.start, chain.loop.span.axis)
            operands[register // RUN, rows] = self._operand(weights)

        own = self._elements(scores, link.scores, plan.keys)
        self.state.fade(self.state.weigh_by_runs(trip, link, own, take))
        wave.barrier(_REGIONS)
        with phase():
            for number, (stream, sources) in enumerate(aimed.items() if self._lag else ()):
                wave.note(f"load {self._tiles[stream].stream.tensor.name}")
                wave.deadline(0.52 + 0.2 * number, 0.008)
                self._refill(stream, turn + self._lead(stream), sources)
            self._dot(_VALUES, turn, operands, self.accumulators)
            self._read_early(turn + 1)

    def _lead(self, stream: int) -> int:
        """A trip fills LDS for the one so many turns later."""
        return self._lag + (stream == _KEYS)

    def _refill(self, stream: int, turn: Int, sources: Sequence[Sequence[Source]]) -> None:
        """Puts a turn's tile in LDS. If that goes through registers, `sources` are the next's."""
        loads, start, region = self.loads[stream], self._start(stream, turn), (stream, "written")
        staged: Staged = self._staged[stream]
        if not staged:
            loads.fetch_to_lds(sources, start, region)
            return
        loads.write(staged, start, region)
        loads.fetch(sources, staged)

    def _dot(
        self,
        stream: int,
        turn: Int,
        operands: Tiles,
        results: Tiles,
        read: Sequence[Registers] = (),
    ) -> None:
        """Reads stay `lds_prefetch` fragments ahead of the products. The first dot takes the first
        half of a trip's time, and the second the rest."""
        wave, geometry, tile = self._wave, self._geometry, self._tiles[stream]
        fragments, ready = self._fragments(tile), deque(read)
        reader = self._reader(stream, turn)
        unread = iter(fragments[len(read) :])
        products = geometry.row_tiles * geometry.run // geometry.lane_k
        pace = 0.5 / (len(fragments) * products)
        times: Iterator[float] = (stream / 2 + pace * n for n in itertools.count())
        wave.note(f"{tile.stream.tensor.name} product")
        wave.deadline(stream / 2)
        for number, (step, line) in enumerate(fragments):
            wave.deadline(stream / 2 + pace * number * products)
            while len(ready) <= self._plan.solution.lds_prefetch and (place := next(unread, None)):
                ready.append(reader(self._fragment_registers(), *place))
            fragment, words = ready.popleft(), geometry.lane_k * ELEMENT_BYTES // 4
            for first, rows in itertools.product(
                range(0, len(fragment), words), range(geometry.row_tiles)
            ):
                part, into = slice(first, first + words), results[line, rows]
                is_first = stream == _KEYS and step == first == 0
                addend: Registers | Literal[0] = 0 if is_first else into
                wave.deadline(next(times))
                factors = fragment[part], operands[step, rows][part]
                wave.multiply(geometry.instruction, into, factors, addend, None)
        if stream == _KEYS and self._lag:
            wave.deadline(0.5 - pace * _HANDOVER_CYCLES / geometry.instruction.cycles)
            wave.barrier(_REGIONS)

    def _read_early(self, turn: Int) -> None:
        """The first fragments of a turn's keys."""
        reader, count = self._reader(_KEYS, turn), len(self._fragments(self._plan.values))
        for number, (into, place) in enumerate(
            zip(self._early, self._fragments(self._plan.keys), strict=False)
        ):
            self._wave.deadline(1 - 0.5 * (len(self._early) - number) / count)
            reader(into, *place)

    def _reader(self, stream: int, turn: Int) -> Callable[[Registers, int, int], Registers]:
        wave, tile, start = self._wave, self._tiles[stream], self._start(stream, turn)
        bits = 8 * ELEMENT_BYTES if tile.is_read_transposed else 0

        def read(into: Registers, step: int, line: int) -> Registers:
            for i, access in enumerate(tile.fragment(step, line)):
                own, constant = tile.address(tile.reader, wave.index, wave.lane, access)
                part = into[i * access.width // 4 : (i + 1) * access.width // 4]
                wave.lds_read(part, own + start + constant, access.width, (stream, "read"), bits)
            return into

        return read

    def _start(self, stream: int, turn: Int) -> Int:
        """Of a turn's buffer in LDS."""
        stages = self._plan.solution.stages
        first = stages * self._plan.keys.size if stream == _VALUES else 0
        return self._wave.materialize(first + turn % stages * self._tiles[stream].size)

    def _stagger(self, late: bool) -> None:
        """One more barrier puts half of the waves a phase behind, or back in step."""
        if self._lag:
            half, wave = self._geometry.waves // 2, self._wave
            with wave.when(less(half - 1, wave.index) if late else less(wave.index, half)):
                wave.barrier([])

    def _fragments(self, tile: StreamTile) -> list[tuple[int, int]]:
        """The step along k and the tile of results, for each of a dot's fragments in turn."""
        lines = range(self._geometry.tiles(tile.tile_axis))
        return list(itertools.product(range(tile.steps), lines))

    def _fragment_registers(self) -> Registers:
        return self._wave.registers(self._geometry.run * ELEMENT_BYTES // 4, "fragment")

    def _results(self, tile: StreamTile, name: str) -> Tiles:
        geometry = self._geometry
        places = itertools.product(range(geometry.tiles(tile.tile_axis)), range(geometry.row_tiles))
        return {place: self._wave.registers(geometry.result_words, name) for place in places}

    def _elements(self, results: Tiles, value: Node, tile: StreamTile) -> list[Element]:
        """A dot's results, in the order of `places_of`."""
        geometry, elements = self._geometry, []
        for place in places_of(geometry.layout, value):
            rows, register = geometry.register(place, tile.tile_axis)
            line, word = divmod(register, geometry.result_words)
            elements.append(unpacked(f32, results[line, rows])[word])
        return elements

    def _operand(self, weights: Elements) -> Registers:
        """A run of weights, as the B of one step."""
        own = packed(self._wave, self._geometry.chain.dtype, weights)
        return own if len(weights) == self._geometry.run else self._whole(own)

    def _whole(self, half: Registers) -> Registers:
        """Where both groups of lanes must give all of an operand, each takes the other's half."""
        wave, size = self._wave, self._geometry.instruction.size
        own = unpacked(u32, half)
        other, group = wave.exchange(own, size), [wave.value(wave.lane // size)] * (2 * len(own))
        words = wave.choose(
            "eq", u32, group, [0] * len(group), [*own, *other], [*other, *own], result=u32
        )
        return packed(wave, u32, words)
