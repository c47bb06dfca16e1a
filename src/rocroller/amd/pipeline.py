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

from rocroller.amd.plan import AmdPlan, Buffering
from rocroller.amd.steps import Step, Steps

LDS_LATENCY = 192  # cycles that are left between an LDS access and what waits for it
WIDEST_MARGIN = 0.1  # of a trip, where that is shorter
Window = tuple[float, float]


def pipeline(program: Steps, plan: AmdPlan) -> Steps:
    times = _Timetable(plan)

    def rotate(loop: Step) -> list[Step]:
        timed = [times.place(op) for op in loop.body]
        return [replace(loop, body=tuple(sorted(timed, key=times.order)))]

    return program.rewrite("loop", rotate)


class _Timetable:
    def __init__(self, plan: AmdPlan) -> None:
        self._plan, self._solution = plan, plan.solution
        self._margin = min(LDS_LATENCY / plan.geometry.tile_cycles, WIDEST_MARGIN)
        shared = [route for route in plan.routes.values() if route.stream.in_lds]
        self._reads = {route.stream.name: _reads_in_tile(route) for route in shared}
        last_read = max((w[1] for its in self._reads.values() for w in its.values()), default=0)
        self._release = min(last_read + self._margin, 1) if last_read else 0
        wanted = min((self._early_read(r, 0)[0] for r in shared if r.ahead), default=1)
        to_fill = (1 - self._release) / 2 if self._solution.stages == 1 else 0
        self._acquire = max(wanted, self._release + to_fill)
        self._shared = shared

    def place(self, op: Step) -> Step:
        tile, window = self._when(op)
        return replace(op, tile=tile, window=window)

    def order(self, op: Step) -> tuple[float, int]:
        """By time; then as data flows, except that staging registers are emptied before reuse."""
        assert op.window
        ranks = {"multiply": 1, "stage": 3, "copy": 3, "load": 6, "next": 7}
        ranks |= {"read": 5 if op.tile else 0, "fetch": 4 if self._solution.prefetch else 2}
        return op.window[0], ranks[op.kind]

    def _when(self, op: Step) -> tuple[int, Window]:
        part = op.part or 0
        if op.kind == "next":
            return 0, (1, 1)
        if op.kind == "multiply":
            return 0, _share((0, 1), part, part + 1, len(self._plan.geometry.phases))
        route = self._plan.routes[op.stream]
        if op.kind == "load":
            return route.ahead, (1, 1) if route.ring == 1 else self._spread(0, 0.5)
        if op.kind != "read":
            tile, window = self._fill(route)
            if op.kind == "fetch" and not self._solution.prefetch:
                return tile, (window[0], window[0])
            lead = 1 if route.batch > 1 else self._solution.prefetch
            return tile + (lead if op.kind == "fetch" else 0), self._turn(route, window)
        if part >= route.ahead:
            return 0, self._reads[op.stream][part]
        start, end = self._early_read(route, part)
        return 1, (max(start, self._acquire), max(end, self._acquire))

    def _early_read(self, route: Buffering, part: int) -> Window:
        """As late as leaves a margin, and not before the registers are free."""
        count = len(route.parts)
        start = 1 - self._margin - (route.ahead - part) * _read_time(route)
        start = max(start, (part + count - route.ring + 1) / count)
        return start, min(start + _read_time(route), 1)

    def _fill(self, route: Buffering) -> tuple[int, Window]:
        direct, stages = route.stream.path == "direct", route.stages
        before_acquire = self._acquire - self._margin
        if stages > (2 if direct else 1):
            return stages - 1, self._spread(0, before_acquire)
        if stages == 1:
            return 1, self._spread(self._release, 0 if direct else before_acquire)
        return stages, self._spread(self._release, 1 - self._margin)

    def _turn(self, route: Buffering, window: Window) -> Window:
        """The streams fill one after another, as they share m0 and the memory queue."""
        pieces = [other.stream.pieces for other in self._shared]
        before = sum(pieces[: self._shared.index(route)])
        return _share(window, before, before + route.stream.pieces, sum(pieces))

    def _spread(self, start: float, end: float) -> Window:
        return start, max(start, end) if self._solution.interleave else start


def _read_time(route: Buffering) -> float:
    return 1 / (2 * max(len(route.parts), 2))


def _reads_in_tile(route: Buffering) -> dict[int, Window]:
    """Each as soon as its registers are free, so that the buffer is released early."""
    windows, end = {}, 0.0
    for part in range(route.ahead, len(route.parts)):
        start = max(end, (part - route.ring + 1) / len(route.parts))
        end = start + (_read_time(route) if part else 0)
        windows[part] = (start, end)
    return windows


def _share(window: Window, first: int, last: int, total: int) -> Window:
    start, length = window[0], window[1] - window[0]
    return start + length * first / total, start + length * last / total
