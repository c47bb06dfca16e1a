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
from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

from rocroller import expr
from rocroller.amd.caching import Caching
from rocroller.amd.chain.buffers import StreamBuffers
from rocroller.amd.chain.geometry import ELEMENT_BYTES, RUN
from rocroller.amd.chain.lifting import lifted, lower_again
from rocroller.amd.chain.loads import SlabSource, Staged, StreamLoads
from rocroller.amd.chain.plan import ChainPlan
from rocroller.amd.chain.tiles import StreamTile
from rocroller.amd.packing import as_factor, packed, unpacked
from rocroller.amd.ping_pong import one_turn_apart
from rocroller.amd.wave import Registers, Wave, bytes_of
from rocroller.command import Node
from rocroller.compute.chain import ChainState
from rocroller.compute.evaluate import Evaluator
from rocroller.compute.machine import Element, Elements
from rocroller.compute.merge import places_of
from rocroller.compute.streaming import evaluated
from rocroller.dtypes import f32, u32
from rocroller.expr import Int, less
from rocroller.program.chains import Link, Trips
from rocroller.program.runs import Run, runs_of
from rocroller.program.values import axes_of

Tiles = dict[tuple[int, int], Registers]  # by their number along an axis, and along the rows

_FIRST_TILE = "the first tile"  # a region of LDS
_SCALAR_PACE, _LOAD_PACE = 0.005, 0.01  # of a trip's time, from one instruction to the next
_HANDOVER_CYCLES = 96  # of products after a phase's barrier, which hide it and the next LDS reads


class _Stream(NamedTuple):
    """A trip fills LDS for the one `lead` turns later. `staged` then takes the next tile."""

    tile: StreamTile
    loads: StreamLoads
    buffers: StreamBuffers
    staged: Staged
    lead: int

    @property
    def name(self) -> str:
        return self.tile.stream.tensor.name


class _Refill(NamedTuple):
    """`start` is where loads that write LDS go."""

    sources: list[list[SlabSource]]
    start: Int


class ChainLoop:
    """A trip's time runs from 0 to 1. The first dot has its first half, and the second the rest."""

    def __init__(self, wave: Wave, plan: ChainPlan, values: Evaluator, trips: Trips) -> None:
        self._wave, self._plan, self._values, self._trips = wave, plan, values, trips
        self._geometry = geometry = plan.geometry
        solution, self._lag = plan.solution, int(plan.solution.ping_pong)
        self._first = self._stream(plan.keys, solution.nontemporal_a)
        self._second = self._stream(plan.values, solution.nontemporal_b)
        self._streams = self._second, self._first  # in the order in which their tiles are needed
        self.predicates = [each for stream in self._streams for each in stream.loads.predicates]
        self._accumulators = self._results(plan.values, "accumulators")
        own = self._elements(self._accumulators, geometry.chain.accumulator, plan.values)
        self.state = ChainState(values, geometry.chain, own, has_max3=True)
        count = min(solution.lds_prefetch, len(plan.keys.fragments))
        self._early = [self._fragment_registers() for _ in range(count)]
        self._held: Tiles = {}

    def prologue(self) -> None:
        """Leaves LDS and the registers as a trip before the first would have."""
        wave, chain = self._wave, self._geometry.chain
        wave.note("the first tiles")
        held, depth = chain.plain.scores.args[1], chain.keys.across.axis
        runs = runs_of(self._values.layout, axes_of(held))
        is_aligned = chain.held.access_length(depth) >= RUN  # or else it loads a part at a time
        for run in runs if is_aligned else ():
            self._values.load(held, run)
        if self._plan.solution.persistent:
            self._barrier()  # the last item is done with LDS
        waiting = []
        for stream, turn in [(self._first, 0), (self._second, 0), (self._first, 1)]:
            if turn < stream.lead:
                is_first = stream is self._first and turn == 0
                region = _FIRST_TILE if is_first else None
                staged = stream.staged and stream.loads.registers()
                self._fetch(stream, self._aim(stream, turn), staged, region)
                waiting += [(stream, turn, staged)] if staged else []
        for stream in self._streams:
            if stream.staged:
                self._fetch(stream, self._aim(stream, stream.lead), stream.staged)
        self.state.keep_invariants()
        self.state.clear()
        for stream, turn, staged in waiting:
            stream.buffers.write(stream.loads.lines(staged), turn)
        self._first.buffers.follow(read=0, written=self._first.lead - 1)
        self._second.buffers.follow(read=-1, written=self._second.lead - 1)
        for run, (elements,) in evaluated(self._values, [held], runs):
            rows, register = self._geometry.register(run.start, depth)
            self._held[register // run.length, rows] = packed(wave, held.dtype, elements)
        # Later tiles that load straight to LDS have until the first trip's barrier.
        staged_regions = (x.buffers.regions[1] for x in self._streams if x.staged)
        wave.barrier([_FIRST_TILE, *staged_regions])
        self._read_early()

    def run(self) -> None:
        wave, chain, trips = self._wave, self._geometry.chain, self._trips
        turn = wave.variable(0)
        trip = self._ping_pong_trip if self._lag else self._plain_trip
        with one_turn_apart(wave, self._geometry.waves) if self._lag else nullcontext():
            for link, stop in ((chain.edge, trips.edge), (chain.plain, trips.count)):
                with wave.when(less(turn, stop)), wave.loop(hot=True):
                    now = wave.materialize(expr.maximum(turn, 0))
                    trip(now, lifted(self._geometry, link))
                    wave.assign(turn, now + 1)
                    wave.leave_unless(less(turn, stop))
        lower_again(wave, self._geometry, self._accumulators.values())

    def _barrier(self) -> None:
        self._wave.barrier([x for stream in self._streams for x in stream.buffers.regions])

    def _stream(self, tile: StreamTile, is_nontemporal: bool) -> _Stream:
        wave, plan = self._wave, self._plan
        caching: Caching = "nontemporal" if is_nontemporal else "plain"
        loads = StreamLoads(wave, tile, self._values.indices, self._trips, caching)
        first, apart = plan.keys.size if tile.is_summed else 0, plan.keys.size + plan.values.size
        buffers = StreamBuffers(wave, tile, first, apart, plan.solution.stages)
        staged = {} if tile.is_direct else loads.registers()
        return _Stream(tile, loads, buffers, staged, self._lag + (0 if tile.is_summed else 1))

    def _plain_trip(self, turn: Int, link: Link) -> None:
        wave = self._wave
        scores = self._first_dot()
        wave.note("weigh")
        wave.deadline(0.5)
        if self._plan.solution.stages == 1:
            self._barrier()
        for stream in self._streams:
            stream.buffers.flip(turn)
            stream.buffers.write(stream.loads.lines(stream.staged))
            self._fetch(stream, self._aim(stream, turn + stream.lead + 1), stream.staged)
        weights = self._weigh(self._at(turn), link, scores)
        self._second_dot(weights, self._handover())

    def _ping_pong_trip(self, turn: Int, link: Link) -> None:
        """Scalar arithmetic goes among the products, and vector arithmetic never does."""
        wave, streams = self._wave, self._streams
        with wave.high_priority():
            wave.note("find the tiles")
            wave.deadline(0, _SCALAR_PACE)
            refills = [self._aim(x, turn + x.lead + bool(x.staged)) for x in streams]
            trip = self._at(turn)
            scores = self._first_dot()
            cycles = self._geometry.instruction.cycles * self._plan.keys.products
            wave.deadline(0.5 - 0.5 * _HANDOVER_CYCLES / cycles)
            self._barrier()
        wave.note("weigh")
        for stream in streams:
            stream.buffers.flip(turn)
        weights = self._weigh(trip, link, scores)
        lines = [[*x.loads.lines(x.staged)] if x.staged else [] for x in streams]
        read = self._handover()
        with wave.high_priority():
            wave.note("load the tiles")
            wave.deadline(0.5 + 2 * _LOAD_PACE, _LOAD_PACE)
            for stream, refill, its in zip(streams, refills, lines, strict=True):
                stream.buffers.write(its)
                self._fetch(stream, refill, stream.staged)
            self._second_dot(weights, read)

    def _at(self, turn: Int) -> Evaluator:
        start = self._wave.materialize(self._trips.start(turn))
        return self._values.inner({self._geometry.chain.loop.span.axis: start})

    def _first_dot(self) -> Tiles:
        scores = self._results(self._plan.keys, "scores")
        self._dot(self._first, self._held, scores, self._early)
        return scores

    def _handover(self) -> list[Registers]:
        """Waits for the second dot's tile, and starts to read it."""
        self._barrier()
        places = self._plan.values.fragments[: self._plan.solution.lds_prefetch]
        return [self._second.buffers.read(self._fragment_registers(), *at) for at in places]

    def _second_dot(self, weights: Tiles, read: Sequence[Registers]) -> None:
        self._dot(self._second, weights, self._accumulators, read)
        self._read_early()

    def _aim(self, stream: _Stream, turn: Int) -> _Refill:
        wave, tile = self._wave, stream.tile
        start: Int = 0
        if tile.is_direct:
            own = wave.index * (tile.stretch * tile.panel.line_bytes)
            start = wave.materialize(stream.buffers.start(turn) + own)
        return _Refill(stream.loads.aim(turn), start)

    def _fetch(
        self, stream: _Stream, refill: _Refill, into: Staged, region: Hashable = None
    ) -> None:
        if stream.tile.is_direct:
            stream.loads.fetch_to_lds(*refill, region or stream.buffers.regions[1])
        else:
            stream.loads.fetch(refill.sources, into)

    def _weigh(self, trip: Evaluator, link: Link, scores: Tiles) -> Tiles:
        """Fades the accumulator, and gives the second dot's B for each of its steps."""
        geometry, operands = self._geometry, Tiles()

        def take(run: Run, weights: Elements) -> None:
            rows, register = geometry.register(run.start, geometry.chain.loop.span.axis)
            own = packed(self._wave, geometry.chain.dtype, weights)
            is_whole = geometry.run == geometry.own_run
            operands[register // geometry.own_run, rows] = own if is_whole else self._whole(own)

        own = self._elements(scores, link.scores, self._plan.keys)
        self.state.fade(self.state.weigh(trip, link, own, take))
        return operands

    def _dot(
        self, stream: _Stream, operands: Tiles, results: Tiles, read: Sequence[Registers]
    ) -> None:
        """Reads stay `lds_prefetch` fragments ahead of the products."""
        wave, geometry, tile = self._wave, self._geometry, stream.tile
        ready, unread = deque(read), iter(tile.fragments[len(read) :])
        width = geometry.lane_k * ELEMENT_BYTES

        def factor(registers: Registers, start: int) -> Registers:
            if geometry.instruction.widens:
                return as_factor(wave, geometry.instruction, bytes_of(registers, start, width))
            return registers[start // 4 : (start + width) // 4]

        starts = range(0, geometry.run * ELEMENT_BYTES, width)
        pace = 0.5 / tile.products
        time = 0.5 if tile.is_summed else 0
        wave.note(f"multiply by {stream.name}")
        for step, line in tile.fragments:
            wave.deadline(time - pace / 2)
            while len(ready) <= self._plan.solution.lds_prefetch and (place := next(unread, None)):
                ready.append(stream.buffers.read(self._fragment_registers(), *place))
            fragment = ready.popleft()
            for start, rows in itertools.product(starts, range(geometry.row_tiles)):
                into = results[line, rows]
                factors = factor(fragment, start), factor(operands[step, rows], start)
                is_first = not tile.is_summed and step == start == 0
                wave.deadline(time)
                wave.multiply(geometry.instruction, into, factors, 0 if is_first else into, None)
                time += pace

    def _read_early(self) -> None:
        """The next trip's first fragments."""
        pace = 0.5 / len(self._plan.values.fragments)
        self._wave.deadline(1 - pace * (len(self._early) + 0.5), pace)
        for into, place in zip(self._early, self._plan.keys.fragments, strict=False):
            self._first.buffers.read(into, *place)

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

    def _whole(self, half: Registers) -> Registers:
        """Where both groups of lanes must give all of an operand, each takes the other's half."""
        wave, size = self._wave, self._geometry.instruction.size
        own = unpacked(u32, half)
        other, group = wave.exchange(own, size), [wave.value(wave.lane // size)] * (2 * len(own))
        words = wave.choose(
            "eq", u32, group, [0] * len(group), [*own, *other], [*other, *own], result=u32
        )
        return packed(wave, u32, words)
