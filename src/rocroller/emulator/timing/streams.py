"""From the trace of one workgroup to the events that one of its SIMDs sees.

Only the busiest SIMD is replayed. Its accesses are made larger by what the other three do between
the same two barriers, since all four share LDS and the path to memory.
"""

from typing import NamedTuple

import numpy as np

from rocroller.emulator.isa.chips import Chip
from rocroller.emulator.isa.registers import Array
from rocroller.emulator.timing.hardware import HARDWARE, LINE_BYTES, SIMDS
from rocroller.emulator.timing.plans import EVENT, Pipe, events_of
from rocroller.emulator.timing.tables import ARRAY_BITS
from rocroller.emulator.timing.tracer import DEAD, Tracer

_AMOUNTS = (
    "lines",  # that an access touches; an operation on the whole of L2 counts as one
    "l2_lines",  # of those, the ones that miss L1
    "new_bytes",  # that the workgroup has not touched before
    "conflicts",  # cycles lost in LDS
)
_ROW = np.dtype(
    [
        *EVENT.descr,
        *[(name, np.float64) for name in (*_AMOUNTS, "weight", "crowd")],
        *[(name, np.int64) for name in ("array", "wave", "epoch", "era", "progress")],
    ]
)
_REPLAYED_EVENTS = 500  # a short trip is replayed several times, so that its queues settle
_TRIP_COPIES = (12, 6, 4, 2, 1)


class Streams(NamedTuple):
    """`events` holds the waves of one SIMD, end to end. `totals` is of all waves, by address."""

    events: dict[str, Array]
    ends: list[int]
    totals: dict[str, Array]
    traffic: dict[tuple[int, bool], float]  # new bytes, by array and whether they are written


def streams_of(trace: Tracer, waves: range, chip: Chip, resident: int, crowd: float) -> Streams:
    """`crowd` is the share of all workgroups that do what follows the last arrival."""
    rows, spans = _rows(trace, waves, chip, resident, crowd)
    simd_of = (rows["wave"] - waves.start) % SIMDS
    work = np.bincount(simd_of, rows["weight"] * (rows["issue"] + rows["busy"]))
    simd = int(np.argmax(work > 0.98 * work.max()))
    totals, traffic = _totals(rows), _traffic(rows)
    _add_other_simds(rows, simd_of == simd)
    orders = [_order(trace, spans, wave) for wave in waves[simd::SIMDS]]
    pieces = [piece for order in orders for piece in order]
    chosen = np.concatenate([np.arange(span.start, span.stop) for span, _ in pieces])
    names = (*(EVENT.names or ()), *_AMOUNTS, "array", "crowd")
    events = {name: rows[name][chosen] for name in names}
    events["weight"] = np.repeat([w for _, w in pieces], [len(span) for span, _ in pieces])
    ends = np.cumsum([sum(len(span) for span, _ in order) for order in orders])
    return Streams(events, ends.tolist(), totals, traffic)


def _rows(
    trace: Tracer, waves: range, chip: Chip, resident: int, crowd: float
) -> tuple[Array, dict[tuple[int, int], range]]:
    """A row for each event of each wave, and the rows of each (visit, wave)."""
    spans, tables, reaches, count = {}, [], [], 0
    epochs, eras = np.zeros((2, len(trace.arrivals)), int)  # the barriers and skips passed
    skips = {each.end: each.counts > 0 for each in trace.repeats}
    for number, visit in enumerate(trace.visits):
        eras += skips.get(number, 0)
        own = (visit.waves >= waves.start) & (visit.waves < waves.stop)
        if not own.any():
            continue
        events, members = events_of(visit.block, chip)[0], visit.waves[own]
        table = np.zeros((len(members), len(events)), _ROW)
        table[list(EVENT.names or ())] = events
        table["wave"], table["epoch"] = members[:, None], epochs[members, None]
        table["era"], table["weight"] = eras[members, None], visit.weights[own, None]
        table["progress"] = visit.progress[own, None] + np.arange(len(events))
        table["crowd"] = crowd if number >= trace.last_arrival_visit else 1
        table["lines"][:, visit.far_scalars] = 1
        table["lines"][:, events["kind"] == Pipe.WHOLE_L2] = 1
        if visit.lds_cycles:
            in_lds, (least, lost) = [*visit.lds_cycles], np.array([*visit.lds_cycles.values()]).T
            table["busy"][:, in_lds], table["conflicts"][:, in_lds] = least + lost, lost
        firsts = count + len(events) * np.arange(len(members))
        reaches += [(firsts + event, size, places[own]) for event, size, places in visit.reaches]
        for wave, first in zip(members.tolist(), firsts.tolist(), strict=True):
            spans[number, wave] = range(first, first + len(events))
        if events["kind"][-1] == Pipe.BARRIER:
            epochs[members] += 1
        tables.append(table.ravel().view(np.uint8))
        count += table.size
    rows = np.concatenate(tables).view(_ROW)
    if reaches:
        at = np.concatenate([at for at, _, _ in reaches])
        sizes = np.repeat([size for _, size, _ in reaches], [len(at) for at, _, _ in reaches])
        addresses = _stacked([addresses for _, _, addresses in reaches])
        order = np.argsort(rows["progress"][at], kind="stable")
        l1_lines = HARDWARE[chip.family].l1_bytes // LINE_BYTES // resident
        _count_lines(rows, at[order], sizes[order], addresses[order], l1_lines)
    return rows, spans


def _stacked(parts: list[Array]) -> Array:
    """A tensor instruction has a piece in place of each lane, and any number of them."""
    width = max(part.shape[1] for part in parts)
    if all(part.shape[1] == width for part in parts):
        return np.concatenate(parts)
    pads = (((0, 0), (0, width - part.shape[1])) for part in parts)
    return np.concatenate(
        [np.pad(*each, constant_values=DEAD) for each in zip(parts, pads, strict=True)]
    )


def _count_lines(rows: Array, at: Array, sizes: Array, addresses: Array, l1_lines: int) -> None:
    """Fills in what each access, in the order of time, touches and has to fetch."""
    addresses = np.sort(addresses, 1)
    lines = addresses // LINE_BYTES
    distinct_bytes = sizes * (np.diff(addresses, prepend=DEAD) != 0).sum(1)
    access, lane = np.nonzero(np.diff(lines, prepend=DEAD))
    is_load = rows["kind"][at] == Pipe.LOAD
    era = 2 * rows["era"][at] + is_load  # what was touched before a skip has left the caches
    age = _ages(lines[access, lane], era[access])
    is_new = np.isinf(age)
    # What is touched again soon takes no more room in L1, so ages count only the other touches.
    filled = np.cumsum(age > l1_lines)
    earlier = (np.arange(len(age)) - np.where(is_new, 0, age)).astype(int)
    misses = is_new | (filled - filled[earlier] > l1_lines) | ~is_load[access]
    rows["lines"][at] = np.bincount(access, minlength=len(at))
    rows["l2_lines"][at] = np.bincount(access, misses, len(at))
    rows["array"][at] = addresses[:, -1] >> ARRAY_BITS
    # A loop that walks along lines reaches new ones only on some trips, so there bytes are counted.
    by_bytes = distinct_bytes * np.isinf(_ages(addresses[:, -1], era))
    by_lines = LINE_BYTES * np.bincount(access, is_new, len(at))
    rows["new_bytes"][at] = np.where((rows["weight"][at] > 1) | ~is_load, by_bytes, by_lines)


def _ages(keys: Array, eras: Array) -> Array:
    """How far back each key last occurred in its era, or infinity."""
    order = np.lexsort((keys, eras))
    ages = np.full(len(keys), np.inf)
    is_again = (np.diff(keys[order]) == 0) & (np.diff(eras[order]) == 0)
    ages[order[1:][is_again]] = np.diff(order)[is_again]
    return ages


def _totals(rows: Array) -> dict[str, Array]:
    addresses, index = np.unique(rows["address"], return_inverse=True)
    sums = {name: np.bincount(index, rows["weight"] * rows[name]) for name in _AMOUNTS}
    return sums | {"address": addresses}


def _traffic(rows: Array) -> dict[tuple[int, bool], float]:
    rows = rows[rows["new_bytes"] > 0]
    keys, index = np.unique(2 * rows["array"] + (rows["kind"] != Pipe.LOAD), return_inverse=True)
    sums = np.bincount(index, rows["weight"] * rows["new_bytes"] * rows["crowd"])
    return {(key // 2, bool(key % 2)): sums[n] for n, key in enumerate(keys.tolist())}


def _add_other_simds(rows: Array, is_replayed: Array) -> None:
    for kinds, names in (
        ((Pipe.LDS,), ("busy",)),
        ((Pipe.WHOLE_L2,), ("lines",)),
        ((Pipe.LOAD,), ("busy", "lines", "l2_lines", "new_bytes")),
        ((Pipe.STORE, Pipe.ATOMIC), ("busy", "lines", "l2_lines", "new_bytes")),
    ):
        at = np.flatnonzero(np.isin(rows["kind"], kinds))
        epochs, own, weights = rows["epoch"][at], is_replayed[at], rows["weight"][at]
        for name in names:
            amounts = rows[name][at]
            everyone = np.bincount(epochs, amounts * weights)
            replayed = np.bincount(epochs, amounts * weights * own)
            # Where the replayed waves have none of it, their accesses share it evenly.
            amounts = np.where(replayed[epochs] > 0, amounts, 1)
            replayed = np.bincount(epochs, amounts * weights * own)
            rows[name][at] = amounts * (everyone / np.maximum(replayed, 1e-9))[epochs]


def _order(
    trace: Tracer, spans: dict[tuple[int, int], range], wave: int
) -> list[tuple[range, float]]:
    """The rows that a wave replays, with weights. Copies of a trip stand for the skipped ones."""
    repeats = {each.end: each for each in trace.repeats if each.counts[wave]}
    order: list[tuple[range, float]] = []
    places = []
    for number in range(len(trace.visits)):
        places.append(len(order))
        if (number, wave) in spans:
            order.append((spans[number, wave], 1.0))
        if repeat := repeats.get(number + 1):
            trip, count = order[places[repeat.start] :], int(repeat.counts[wave])
            room = _REPLAYED_EVENTS / sum(len(span) for span, _ in trip)
            copies = min(count, next(n for n in _TRIP_COPIES if n <= max(room, 1)))
            # Loads run several short trips ahead, so those get as many again to fill the queues.
            filling = min(count - copies, copies) if copies > 2 else 0
            share = (count - filling) / copies
            order += trip * filling + [(span, weight * share) for span, weight in trip] * copies
    return order
