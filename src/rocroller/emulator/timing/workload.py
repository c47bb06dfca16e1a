"""All that the model needs to know of a launch. It depends on no fitted parameter.

A survey runs the first wave of some dozens of workgroups. Those that run together on one XCD show
how much L2 saves, and the rest how even the work is. The heaviest is then traced whole.

A kernel that finds its work in a table is launched for the most that the table could hold. The
*spare* workgroups at the grid's end, which find none and leave, are counted apart from the others.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rocroller.emulator import program as programs
from rocroller.emulator.integers import ceil_div
from rocroller.emulator.isa.registers import Array
from rocroller.emulator.launch import Dispatch
from rocroller.emulator.program import Block
from rocroller.emulator.timing.hardware import LINE_BYTES, SIMDS, Hardware, hardware_of
from rocroller.emulator.timing.plans import Pipe, Policy, events_of
from rocroller.emulator.timing.streams import Streams, streams_of
from rocroller.emulator.timing.tables import ARRAY_BITS, Tables, is_table
from rocroller.emulator.timing.tracer import DEAD, Tracer, traced
from rocroller.errors import Error

_MOST_NEIGHBOURS, _SPREAD, _PROBES = 96, 16, 48
_FIRST_ARRAY = 64  # well clear of the argument block and the code
_GOLDEN = 0.6180339887  # its multiples fall evenly on a grid of any width
_MOST_CUS = 1 << 16


class Reuse(NamedTuple):
    """Of the bytes that are new to a workgroup, the shares that miss L2, and all caches."""

    fabric: float
    memory: float


class Workload(NamedTuple):
    chip: str
    family: str
    units: int
    workgroups: int
    waves: int  # of a workgroup
    occupancy: int  # workgroups of a unit
    ordinary: Streams
    last_arriver: Streams | None
    last_share: float  # of workgroups that arrive last
    mean_work: float  # of a workgroup, against the traced one's
    mean_traffic: float
    reuse: dict[tuple[int, bool], Reuse]
    code_bytes: int
    inputs: dict[str, float]  # of its matrix instructions, with a pipe's most operations a cycle
    spare_workgroups: int = 0  # which follow the `workgroups`
    spare: Streams | None = None

    @property
    def hardware(self) -> Hardware:
        return hardware_of(self.family, self.units)

    def bytes_loaded(self, streams: Streams) -> Array:
        """What one workgroup loads past L2, and past all caches."""
        loads = ((n, self.reuse[key]) for key, n in streams.traffic.items() if not key[1])
        return sum((n * np.array(reuse) for n, reuse in loads), np.zeros(2))

    def bytes_moved(self) -> Reuse:
        """What the whole launch moves past L2, and past all caches."""
        traffic = (self.last_arriver or self.ordinary).traffic
        sums = sum((n * np.array(self.reuse[key]) for key, n in traffic.items()), np.zeros(2))
        return Reuse(*(sums * self.workgroups * self.mean_traffic).tolist())


def prepared(
    code_object: bytes, grid: Any, block: Any, args: Sequence[Any], kernel: str | None, lds: int
) -> tuple[Dispatch, dict[int, int], Tables]:
    """A launch in which arrays are only addresses, the size of each, and those that are tables."""
    tables = Tables()
    sizes: dict[int, int] = {}
    numbers: dict[object, int] = {}
    if isinstance(args, list | tuple):
        args = list(args)
        for position, array in enumerate(args):
            if isinstance(array, np.ndarray):
                start = array.ctypes.data
                number = numbers.setdefault((start, array.shape), _FIRST_ARRAY + position)
                sizes[number] = array.nbytes
                # A device aligns its allocations, so only a view's own offset counts.
                offset = start - array.base.ctypes.data if isinstance(array.base, np.ndarray) else 0
                args[position] = np.uint64((number << ARRAY_BITS) + offset % LINE_BYTES)
                if is_table(array):
                    tables.add(int(args[position]), array)
    return Dispatch(programs.load(code_object), kernel, grid, block, args, lds), sizes, tables


def workload_of(
    launch: Dispatch, sizes: dict[int, int], tables: Tables, cus: int | None
) -> Workload:
    if cus is not None and not (isinstance(cus, int | np.integer) and 1 <= cus <= _MOST_CUS):
        raise Error(f"cus must be a whole number from 1 to {_MOST_CUS}, not {cus!r}")
    chip, hardware = launch.chip, hardware_of(launch.chip.family, cus)
    units = max(1, int(cus or hardware.cus) // hardware.cus_per_unit)
    count, waves = _without_spare(launch, tables), launch.waves_per_workgroup
    occupancy = _occupancy(launch, hardware)
    xcds = min(hardware.xcds, units)

    neighbours, spread = _sample(count, units * occupancy, xcds)
    numbers = np.array(neighbours + spread)
    survey = traced(launch, tables, numbers * waves, 0 * numbers, is_survey=True)
    surveys = [survey]
    if tables.readers and waves > 1:  # else the first wave's rows would outweigh a tile's edge
        surveys.append(traced(launch, tables, (numbers + 1) * waves - 1, 0 * numbers, True))
    work, by_array = _work(surveys, launch, len(numbers))
    loaded = sum(by_array.values(), np.zeros(len(numbers)))
    heaviest = int(np.argmax(work + loaded))

    arrivals = int(survey.arrivals[heaviest])
    whole = np.tile(numbers[heaviest] * waves + np.arange(waves), 2 if arrivals else 1)
    trace = traced(launch, tables, whole, np.where(np.arange(len(whole)) < waves, 0, arrivals))
    resident, last_share = min(occupancy, ceil_div(count, units)), 1 / trace.sharers.max()
    ordinary, last = streams_of(trace, range(waves), chip, resident, 1), None
    if arrivals:
        last = streams_of(trace, range(waves, 2 * waves), chip, resident, last_share)

    def mean(each: Array) -> float:
        return min(1, each[len(neighbours) :].mean() / each[heaviest]) if each[heaviest] else 1

    mean_work, mean_traffic, own = mean(work), mean(loaded), (last or ordinary).traffic
    # A table can make workgroups differ widely in one array, as in a group's rows, and in no other.
    means = {key: mean(by_array.get(key[0], loaded) if tables.readers else loaded) for key in own}
    traffic = {key: n * count * means[key] for key, n in own.items()}
    blocks = {visit.block for visit in trace.visits if visit.waves[0] % waves == 0}
    streamed = set(ordinary.events["array"][ordinary.events["policy"] == Policy.STREAMING].tolist())
    reuse = _reuse(traffic, _l2_misses(survey, len(neighbours)), sizes, streamed, hardware)
    from_memory = [n * reuse[key].memory for key, n in own.items()]
    if tables.readers and sum(from_memory):
        mean_traffic = float(np.average([*means.values()], weights=from_memory))
    spare_count, spare = max(launch.workgroup_count - count, 0), None
    if spare_count:
        leaving = traced(launch, tables, count * waves + np.arange(waves), np.zeros(waves, int))
        spare = streams_of(leaving, range(waves), chip, occupancy, 1)
    return Workload(
        chip=chip.name,
        family=chip.family,
        units=units,
        workgroups=launch.workgroup_count - spare_count,
        waves=waves,
        occupancy=occupancy,
        ordinary=ordinary,
        last_arriver=last,
        last_share=last_share,
        mean_work=mean_work,
        mean_traffic=mean_traffic,
        reuse=reuse,
        code_bytes=sum(block.end - block.steps[0][0] for block in blocks),
        inputs=_inputs(blocks),
        spare_workgroups=spare_count,
        spare=spare,
    )


def _without_spare(launch: Dispatch, tables: Tables) -> int:
    """The workgroups up to the last that stores, if those that do not all seem to follow it."""
    count = max(1, launch.workgroup_count)
    if not tables or _stores(launch, tables, np.array([count - 1])).all():
        return count
    busy, spare = 0, count - 1
    while True:
        numbers = np.unique(np.linspace(busy, spare, _PROBES).round().astype(int))
        stores = _stores(launch, tables, numbers)
        first_spare = int(stores.sum())
        if not first_spare or not stores[:first_spare].all():
            return count
        busy, spare = numbers[first_spare - 1 : first_spare + 1].tolist()
        if spare == busy + 1:
            return int(spare)


def _stores(launch: Dispatch, tables: Tables, numbers: Array) -> Array:
    """Whether the first wave of each of these workgroups writes to global memory."""
    survey = traced(launch, tables, numbers * launch.waves_per_workgroup, 0 * numbers, True)
    found = np.zeros(len(numbers), bool)
    for visit in survey.visits:
        kinds = events_of(visit.block, launch.chip)[0]["kind"]
        found[visit.waves] |= ((kinds == Pipe.STORE) | (kinds == Pipe.ATOMIC)).any()
    return found


def _inputs(blocks: set[Block]) -> dict[str, float]:
    found: dict[str, float] = {}
    for matrix in (op.matrix for block in blocks for _, op in block.steps if op.matrix):
        rate = matrix.operations_per_cycle
        found |= {name: max(rate, found.get(name, 0)) for name in (matrix.a, matrix.b)}
    return found


def _occupancy(launch: Dispatch, hardware: Hardware) -> int:
    waves = SIMDS * min(hardware.most_waves, hardware.registers // launch.vector_registers)
    by_lds = hardware.lds_bytes // max(launch.lds_bytes, 1)
    return max(1, min(waves // launch.waves_per_workgroup, by_lds))


def _sample(count: int, slots: int, xcds: int) -> tuple[list[int], list[int]]:
    """Workgroups that run together on an XCD in a middle round, and some from all over."""
    first = (max(1, count // slots) - 1) // 2 * slots
    neighbours = range(first, min(first + slots, count), xcds)[:_MOST_NEIGHBOURS]
    spread = [int(n * _GOLDEN % 1 * count) for n in range(_SPREAD)]
    return list(neighbours), spread if count > _SPREAD else list(range(count))


def _work(surveys: list[Tracer], launch: Dispatch, waves: int) -> tuple[Array, dict[int, Array]]:
    """Roughly, the cycles that each wave spends on instructions, and on loads from each array."""
    work, loaded = np.zeros(waves), defaultdict[int, Array](lambda: np.zeros(waves))
    for visit in (visit for survey in surveys for visit in survey.visits):
        events = events_of(visit.block, launch.chip)[0]
        matrix = events["busy"][events["kind"] == Pipe.MATRIX].sum()
        work[visit.waves] += visit.weights * max(matrix, events["issue"].sum())
        for _, size, addresses in visit.reaches:
            array = loaded[int(addresses.max()) >> ARRAY_BITS]
            array[visit.waves] += visit.weights * (addresses != DEAD).sum(1) * size / 4
    return work, loaded


def _l2_misses(survey: Tracer, neighbours: int) -> dict[int, float]:
    """For each array, the share of loads that no neighbour makes at the same point of its path."""
    loads: Counter[int] = Counter()
    misses: Counter[int] = Counter()
    for visit in survey.visits:
        own = visit.waves < neighbours
        for _, size, addresses in visit.reaches:
            places = addresses[own].max(1, initial=DEAD)
            if live := places[places != DEAD].tolist():
                amount = size * visit.weights[own].mean()
                loads[live[0] >> ARRAY_BITS] += amount * len(live)
                misses[live[0] >> ARRAY_BITS] += amount * len(set(live))
    return {array: misses[array] / loads[array] for array in loads}


def _reuse(
    traffic: dict[tuple[int, bool], float],
    l2_misses: dict[int, float],
    sizes: dict[int, int],
    streamed: set[int],
    hardware: Hardware,
) -> dict[tuple[int, bool], Reuse]:
    """Caches start cold. An array comes from memory once, and again as far as it does not fit.

    No cache keeps a `streamed` one, so only the workgroups that want a line together share it.
    """
    read = sum(min(n, sizes.get(array, n)) for (array, writes), n in traffic.items() if not writes)
    overflow = max(0, 1 - hardware.infinity_cache_bytes / max(read, 1)) / hardware.xcds
    reuse = {}
    for (array, writes), wanted in traffic.items():
        size = min(sizes.get(array, wanted), wanted)
        fabric = wanted if writes else wanted * l2_misses.get(array, 1)
        is_kept = writes or array not in streamed
        if size <= hardware.l2_bytes / 2 and is_kept and not writes:
            fabric = min(fabric, size * hardware.xcds)
        memory = min(size, fabric) + max(0, fabric - size) * (overflow if is_kept else 1)
        if hardware.infinity_cache_bytes and not writes and (array, True) in traffic:
            memory *= overflow  # the launch reads what it has just written
        reuse[array, writes] = Reuse(fabric / wanted, memory / wanted) if wanted else Reuse(1, 1)
    return reuse
