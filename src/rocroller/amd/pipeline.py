"""Software pipelining: each step of the loop moves to an earlier K tile, and gets a time.

A trip multiplies tile 0 from time 0 to 1. For LDS it has two turning points. At `release` every
read of tile 0 is done, so its buffer can be filled again. At `acquire` the next tile's buffer is
full, and reading it can begin:

    | read the rest of 0 | release | fill 0's buffer | acquire | read the start of 1 |

With a spare buffer the filling needs no release of its own, and starts at time 0.

Every access to memory runs at least one tile ahead. So tile 0 is loaded before the loop, and can be
the ragged one.
"""

from __future__ import annotations

from dataclasses import replace
from enum import IntEnum, auto
from typing import NamedTuple

from rocroller.amd.plan import AmdPlan, Buffering
from rocroller.amd.steps import Action, Interval, Step, Steps
from rocroller.solution.solution import STRAIGHT_TO_LDS

LDS_LATENCY = 192  # cycles that are left between an LDS access and what waits for it
WIDEST_MARGIN = 0.1  # of a trip, where that is shorter
_WHOLE_TRIP, _END_OF_TRIP = Interval(0, 1), Interval(1, 1)


class _Turn(IntEnum):
    """The order of steps that start at one time: that in which their data flows."""

    LOAD_BEFORE_WAITING = auto()
    READ_THIS_TILE = auto()
    MULTIPLY = auto()
    LOAD_FOR_THIS_WRITE = auto()
    FILL_LDS = auto()
    LOAD_FOR_LATER_WRITE = auto()  # into the registers that the write has just emptied
    READ_NEXT_TILE = auto()
    LOAD_FRAGMENTS = auto()
    NEXT = auto()


class _Timing(NamedTuple):
    tiles_ahead: int
    time: Interval
    turn: _Turn


def pipeline(steps: Steps, plan: AmdPlan) -> Steps:
    timetable = _Timetable(plan)
    timings = {step: timetable.timing(step) for step in steps.loop}
    in_order = sorted(timings, key=lambda step: (timings[step].time.start, timings[step].turn))
    timed = (replace(s, tile=timings[s].tiles_ahead, time=timings[s].time) for s in in_order)
    return replace(steps, loop=tuple(timed))


class _Timetable:
    def __init__(self, plan: AmdPlan) -> None:
        self._plan, self._solution = plan, plan.solution
        self._margin = min(LDS_LATENCY / plan.geometry.tile_cycles, WIDEST_MARGIN)
        self._in_lds = [each for each in plan.bufferings.values() if each.operand.in_lds]
        reads = [time for each in self._in_lds for time in _reads_in_tile(each).values()]
        last_read = max((time.end for time in reads), default=0)
        self._release = min(last_read + self._margin, 1) if last_read else 0
        early_reads = [self._early_read(each, 0) for each in self._in_lds if each.parts_ahead]
        first_wanted = min((time.start for time in early_reads), default=1)
        # A single buffer is filled between the two points, so they must lie apart.
        time_to_fill = (1 - self._release) / 2 if self._solution.stages == 1 else 0
        self._acquire = max(first_wanted, self._release + time_to_fill)

    def timing(self, step: Step) -> _Timing:
        part = step.part or 0
        match step.action:
            case Action.NEXT:
                return _Timing(0, _END_OF_TRIP, _Turn.NEXT)
            case Action.MULTIPLY:
                time = _WHOLE_TRIP.share(part, part + 1, len(self._plan.geometry.phases))
                return _Timing(0, time, _Turn.MULTIPLY)
            case Action.LOAD_FRAGMENTS:
                return self._load_fragments(self._plan.bufferings[step.operand])
            case Action.LDS_READ:
                return self._lds_read(self._plan.bufferings[step.operand], part)
            case Action.GLOBAL_LOAD:
                return self._global_load(self._plan.bufferings[step.operand])
            case _:
                buffering = self._plan.bufferings[step.operand]
                tiles_ahead, time = self._fill(buffering)
                return _Timing(tiles_ahead, self._own_share(buffering, time), _Turn.FILL_LDS)

    def _load_fragments(self, buffering: Buffering) -> _Timing:
        """With one set of registers, they are free only when the trip's last product is done."""
        if buffering.fragment_sets > 1 and not self._in_lds:  # thin tiles, which wait for memory
            return _Timing(buffering.parts_ahead, Interval(0, 0), _Turn.LOAD_BEFORE_WAITING)
        time = _END_OF_TRIP if buffering.fragment_sets == 1 else self._spread(0, 0.5)
        return _Timing(buffering.parts_ahead, time, _Turn.LOAD_FRAGMENTS)

    def _lds_read(self, buffering: Buffering, part: int) -> _Timing:
        if part >= buffering.parts_ahead:
            return _Timing(0, _reads_in_tile(buffering)[part], _Turn.READ_THIS_TILE)
        start, end = self._early_read(buffering, part)
        time = Interval(max(start, self._acquire), max(end, self._acquire))
        return _Timing(1, time, _Turn.READ_NEXT_TILE)

    def _global_load(self, buffering: Buffering) -> _Timing:
        written_ahead, time = self._fill(buffering)
        if not self._solution.prefetch:
            at_once = Interval(time.start, time.start)
            return _Timing(written_ahead, at_once, _Turn.LOAD_FOR_THIS_WRITE)
        lead = 1 if buffering.batch > 1 else self._solution.prefetch
        time = self._own_share(buffering, time)
        return _Timing(written_ahead + lead, time, _Turn.LOAD_FOR_LATER_WRITE)

    def _early_read(self, buffering: Buffering, part: int) -> Interval:
        """As late as leaves a margin, and not before the registers are free."""
        count, duration = len(buffering.parts), _read_duration(buffering)
        latest = 1 - self._margin - (buffering.parts_ahead - part) * duration
        registers_free = (part + count - buffering.fragment_sets + 1) / count
        start = max(latest, registers_free)
        return Interval(start, min(start + duration, 1))

    def _fill(self, buffering: Buffering) -> tuple[int, Interval]:
        """How many tiles ahead an operand's LDS buffer is filled, and when."""
        is_direct, buffers = buffering.operand.path in STRAIGHT_TO_LDS, buffering.lds_buffers
        before_acquire = self._acquire - self._margin
        # A direct load takes a whole trip to arrive, so one of its buffers is never spare.
        if buffers > (2 if is_direct else 1):
            return buffers - 1, self._spread(0, before_acquire)
        if buffers == 1:
            return 1, self._spread(self._release, 0 if is_direct else before_acquire)
        return buffers, self._spread(self._release, 1 - self._margin)

    def _own_share(self, buffering: Buffering, time: Interval) -> Interval:
        """The operands fill one after another, as they share m0 and the memory queue."""
        pieces = [each.operand.pieces for each in self._in_lds]
        before = sum(pieces[: self._in_lds.index(buffering)])
        return time.share(before, before + buffering.operand.pieces, sum(pieces))

    def _spread(self, start: float, end: float) -> Interval:
        return Interval(start, max(start, end) if self._solution.interleave else start)


def _read_duration(buffering: Buffering) -> float:
    return 1 / (2 * max(len(buffering.parts), 2))


def _reads_in_tile(buffering: Buffering) -> dict[int, Interval]:
    """Each as soon as its registers are free, so that the buffer is released early."""
    times, end = {}, 0.0
    for part in range(buffering.parts_ahead, len(buffering.parts)):
        registers_free = (part - buffering.fragment_sets + 1) / len(buffering.parts)
        start = max(end, registers_free)
        end = start + (_read_duration(buffering) if part else 0)
        times[part] = Interval(start, end)
    return times
