"""Replays the waves of one SIMD against the pipes that they use. All times are in cycles.

`replay` keeps to plain loops over numbers, so that the calibration can compile it with Numba.
"""

from typing import Any

VECTOR_PIPE, MATRIX_PIPE, LDS_PIPE, L1_PIPE, NO_PIPE, WAIT, BARRIER = range(7)
# The work that may queue at each pipe before it holds up the wave that brings more.
_QUEUE_CYCLES = (0.0, 0.0, 128.0, 512.0, 0.0)
_BARRIER_CYCLES = 16.0
_COUNTERS, _RING = 6, 64
_NEVER = 1e30


def replay(steps: Any, costs: Any, waves: Any, exposed: Any) -> tuple[float, float]:
    """The slowest wave's time, and all waves' issue time outside the matrix pipe's shadow.

    An event has (pipe, counter, count) in `steps`, and (issue, busy, cycles of L2's port, cycles of
    memory, latency, cycles of the vector registers' ports, weight) in `costs`. A wave is (first
    event, end, workgroup). The time for which an event holds up its wave while the matrix pipe is
    idle is added to `exposed`.
    """
    count = len(waves)
    places = [waves[wave][0] for wave in range(count)]
    ready, arrived, elapsed = [0.0] * count, [-1.0] * count, [0.0] * count
    issued, finishes = [0] * (count * _COUNTERS), [0.0] * (count * _COUNTERS * _RING)
    free = [0.0] * (NO_PIPE + 1)
    l2_free = memory_free = exposed_issue = 0.0
    while True:
        wave, now, horizon = 0, _NEVER, _NEVER
        for other in range(count):
            if ready[other] < now:
                wave, now, horizon = other, ready[other], now
            elif ready[other] < horizon:
                horizon = ready[other]
        if now == _NEVER:
            return max(elapsed), exposed_issue

        place, end, workgroup = places[wave], waves[wave][1], waves[wave][2]
        while place < end and now <= horizon:
            pipe, counter, allowed = steps[place]
            issue, busy, l2_cycles, memory_cycles, latency, reading, weight = costs[place]
            start, shadow = now, free[MATRIX_PIPE]
            if pipe == BARRIER:
                if arrived[wave] < 0:
                    arrived[wave], now = now, _NEVER
                    break
                now, arrived[wave] = arrived[wave], -1.0
            queue = wave * _COUNTERS + counter
            if counter >= 0 and issued[queue] > allowed:
                start = max(start, finishes[queue * _RING + (issued[queue] - allowed - 1) % _RING])
            if pipe <= L1_PIPE:
                start = max(start, free[pipe] - _QUEUE_CYCLES[pipe])
                if reading > 0:
                    start = max(start, free[VECTOR_PIPE])
                    free[VECTOR_PIPE] = start + reading
                free[pipe] = max(start, free[pipe]) + busy
            if counter >= 0 and pipe != WAIT:
                served = start if pipe == NO_PIPE else free[pipe]
                if l2_cycles + memory_cycles > 0:
                    l2_free = max(l2_free, served - busy) + l2_cycles
                    memory_free = max(memory_free, served - busy) + memory_cycles
                    served = max(served, l2_free, memory_free)
                previous = finishes[queue * _RING + (issued[queue] - 1) % _RING]
                finishes[queue * _RING + issued[queue] % _RING] = max(previous, served + latency)
                issued[queue] += 1
            if start > now:
                exposed[place] += weight * max(0.0, start - max(now, shadow))
            elapsed[wave] += weight * (start + issue - now)
            now = start + issue
            if now > free[MATRIX_PIPE]:
                exposed_issue += weight * min(issue, now - free[MATRIX_PIPE])
            place += 1
        places[wave], ready[wave] = place, now if place < end else _NEVER

        if ready[wave] == _NEVER:  # it has stopped, which may open its workgroup's barrier
            opening = 0.0
            for other in range(count):
                if waves[other][2] == workgroup:
                    opening = max(opening, arrived[other] if ready[other] == _NEVER else _NEVER)
            for other in range(count):
                if waves[other][2] == workgroup and arrived[other] >= 0 and opening < _NEVER:
                    ready[other] = opening + _BARRIER_CYCLES
