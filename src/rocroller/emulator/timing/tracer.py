"""Finds the path and the addresses of some waves, with no data but tables, in few trips of a loop.

The waves at the lowest program counter run next, so that those which parted meet again.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import lru_cache, reduce
from operator import or_
from typing import NamedTuple

import numpy as np

from rocroller.emulator.isa.addresses import Places
from rocroller.emulator.isa.decode import DecodedOperand, Operation, Unit, Unknown
from rocroller.emulator.isa.operands import writer
from rocroller.emulator.isa.operations import BRANCHES, choices
from rocroller.emulator.isa.registers import SCALAR_ROWS, Array, RegisterFile, members
from rocroller.emulator.launch import Dispatch
from rocroller.emulator.program import Block
from rocroller.emulator.sanitizers import banks
from rocroller.emulator.timing import loops
from rocroller.emulator.timing.plans import Plan, TracedOperation, is_arrival, plan_of
from rocroller.emulator.timing.tables import Tables
from rocroller.errors import Error

DEAD = -1  # the address of a lane that fetches nothing
_ENDED = np.iinfo(np.int64).max
_MOST_STEPS = 120_000
_MOST_STEPS_WITH_SEARCHES = 1_500_000  # a loop that looks up each of its tiles cannot be skipped
_LONGEST_SEARCH = 1024  # trips
_STEPS_PER_VISIT = 10  # what a block costs the tracer, beside its instructions


class Reach(NamedTuple):
    """One execution of an access to global memory."""

    event: int
    size: int  # for each lane
    addresses: Array  # [wave, lane]


@dataclass(slots=True, eq=False)
class Visit:
    """A run of a block by some waves. `weights` counts, for each, the runs that it stands for."""

    block: Block
    waves: Array
    progress: Array  # the instructions traced of each wave before this
    weights: Array
    reaches: list[Reach] = field(default_factory=list)
    lds_cycles: dict[int, tuple[float, float]] = field(default_factory=dict)  # least, and lost
    far_scalars: list[int] = field(default_factory=list)  # the events that miss the scalar cache


class Repeat(NamedTuple):
    """The visits from `start` up to `end` happen `counts` more times, for each wave."""

    start: int
    end: int
    counts: Array


class Tracer:
    """`last_arrivals` says for each wave at which of its arrivals it is the last, or 0 for none.

    A survey keeps only the loads from global memory.
    """

    def __init__(
        self, launch: Dispatch, tables: Tables, waves: Array, last_arrivals: Array, is_survey: bool
    ) -> None:
        self.table_readers = set(tables.readers)
        self.visits: list[Visit] = []
        self.repeats: list[Repeat] = []
        self.arrivals = np.zeros(len(waves), int)
        self.sharers = np.ones(len(waves))  # of the counter at which a wave last arrived
        self.last_arrival_visit = 0
        self._launch, self._is_survey, self._last_arrivals = launch, is_survey, last_arrivals
        self._tables = tables
        # By register: the last visit whose look-up it rests on.
        self._looked_up: dict[int, int] = {}
        self._last_search = -1  # the same, for any branch
        self._registers = launch.start(waves)[0]
        self._pcs = np.full(len(waves), launch.entry)
        self._banks = np.zeros(len(waves), int)
        self._data = np.zeros(len(waves), object)
        self._progress = np.zeros(len(waves), np.int64)
        self._instructions = np.zeros(len(waves), np.int64)  # skipped ones too
        self._margins: dict[tuple[int, bool], Array] = {}
        self._trips: dict[int, list[loops.Snapshot]] = defaultdict(list)
        self._traced: Counter[int] = Counter()
        self._writes: dict[int, int] = {}
        self._guesses: dict[int, Array] = defaultdict(lambda: np.zeros(len(waves), bool))
        self._scalar_lines: set[int] = set()
        self._lds_cycles: dict[tuple[object, ...], tuple[float, float]] = {}

    def run(self) -> "Tracer":
        steps = 0
        while (pc := int(self._pcs.min())) != _ENDED:
            waves = np.flatnonzero(self._pcs == pc)
            block = self._launch.program.block(pc, int(self._banks[waves[0]]))
            self._banks[waves] = block.last_banks
            data = reduce(or_, set(self._data[waves]))
            plan = plan_of(block, data, self._launch.chip, self._tables.readers)
            self._visit(plan, waves)
            steps += len(plan.steps) + _STEPS_PER_VISIT
            if steps > (_MOST_STEPS if self._last_search < 0 else _MOST_STEPS_WITH_SEARCHES):
                raise Error(
                    f"cannot estimate {self._launch.kernel.name}: the loop at "
                    f"{self._launch.program.site(pc)} is endless, or does not count in equal steps"
                )
        return self

    def _visit(self, plan: Plan, waves: Array) -> None:
        block, whole = plan.block, self._registers
        visit = Visit(block, waves, self._progress[waves], np.ones(len(waves)))
        self.visits.append(visit)
        r = whole if len(waves) == len(self._pcs) else _gathered(whole, waves, plan.touches)
        try:
            for step in plan.steps:
                if self._looked_up:
                    self._follow_look_ups(step.operation)
                if step.margin:
                    self._note_margin(step, step.margin(r), waves)
                if step.operation.run:
                    step.operation.run(r)
                else:
                    self._access(step, r, visit)
        except Unknown as unknown:
            raise self._launch.program.refusal(step.address, unknown) from None
        except IndexError:
            site = self._launch.program.site(step.address)
            raise Error(f"{site} uses a register that its kernel does not allocate") from None
        if self._looked_up:
            self._last_search = max(self._last_search, self._look_up_under(block.steps[-1][1]))
        targets = self._pcs[waves] = self._targets(plan, r, waves)
        if r is not whole:
            rows = _vector_rows(plan.writes)
            whole.s[:, waves], whole.v[rows[:, None], waves] = r.s, r.v[rows]
            whole.exec_changed()
        self._data[waves] = plan.data
        self._progress[waves] += len(block.steps)
        self._instructions[waves] += len(block.steps)
        self._writes[block.end] = self._writes.get(block.end, 0) | plan.writes
        for target in set(targets.tolist()):
            if target < block.end:
                self._end_trip(target, plan, waves[targets == target])
            else:
                self._trips.pop(target, None)
                self._traced.pop(target, None)

    def _look_up_under(self, operation: Operation) -> int:
        return max((self._looked_up.get(bit, -1) for bit in members(operation.reads)), default=-1)

    def _follow_look_ups(self, operation: Operation) -> None:
        self._looked_up |= dict.fromkeys(members(operation.writes), self._look_up_under(operation))

    def _note_margin(self, step: TracedOperation, margin: Array, waves: Array) -> None:
        key = step.address, step.decides
        known = self._margins.get(key)
        margins = np.zeros((len(self._pcs), 2), np.uint32) if known is None else known.copy()
        margins[waves] = margin[:, :: max(1, margin.shape[1] - 1)]  # the first lane and the last
        self._margins[key] = margins

    def _targets(self, plan: Plan, r: RegisterFile, waves: Array) -> Array:
        block, base = plan.block, self._launch.code_base
        address, operation = block.steps[-1]
        name, targets = operation.instruction.name, np.full(len(waves), block.end)
        if name in BRANCHES and plan.branches_on_data:
            # Never going back, nor the same way twice, ends any spin-wait.
            has_fallen = self._guesses[address]
            targets[has_fallen[waves] & (block.target >= block.end)] = block.target
            has_fallen[waves] ^= True
        elif name in BRANCHES:
            targets[choices(operation, r)] = block.target
        elif name in ("s_setpc_b64", "s_swappc_b64"):
            targets[:] = choices(operation, r).astype(np.int64) - base
        elif name in ("s_branch", "s_endpgm", "s_trap"):
            targets[:] = block.target if name == "s_branch" else _ENDED
        if name in ("s_getpc_b64", "s_swappc_b64"):
            link = np.full((1, 1), base + block.end)
            writer(operation.instruction.operands[0], "u64")(r, link, None)
        return targets

    def _end_trip(self, head: int, plan: Plan, waves: Array) -> None:
        r, trips = self._registers, self._trips[head]
        inside = (bits for end, bits in self._writes.items() if head < end <= plan.block.end)
        rows = _vector_rows(reduce(or_, inside) & ~plan.data).tolist()
        trips.append(
            loops.Snapshot(
                np.bincount(waves, minlength=len(self._pcs)) > 0,
                len(self.visits),
                self._instructions.copy(),
                r.s.copy(),
                {row: r.v[row].copy() for row in rows},
                dict(self._margins),
            )
        )
        self._traced[head] += 1
        # Trips of an inner loop on both sides of this point would pass for trips of this one.
        inner_loops = [at for at in self._traced if head < at < plan.block.end]
        for at in inner_loops:
            self._trips[at].clear()
        del trips[: -loops.TRIPS_SEEN]
        if len(trips) < loops.TRIPS_SEEN:
            return
        # A loop that searches a table may seem to count, but each entry can end it.
        if self._last_search > trips[0].visits and self._traced[head] < _LONGEST_SEARCH:
            return
        counts = loops.skippable(trips, self._traced[head], is_outer=bool(inner_loops))
        if counts.any():
            loops.skip(trips, counts, r)
            self._instructions += counts * (self._instructions - trips[-2].instructions)
            self.repeats.append(Repeat(trips[-2].visits, len(self.visits), counts))
            for visit in self.visits[trips[-2].visits :]:
                visit.weights *= 1 + counts[visit.waves]
            # The comparisons that moved are now out of date. Another branch back in the same trip
            # would skip by them again.
            for key, margin in trips[-2].margins.items():
                if not np.array_equal(margin, self._margins.get(key, margin)):
                    del self._margins[key]
            trips.clear()

    def _access(self, step: TracedOperation, r: RegisterFile, visit: Visit) -> None:
        operation, access = step.operation, step.operation.access
        assert access
        if is_arrival(operation):
            self._arrive(step, r, visit.waves)
        if operation.unit is Unit.SCALAR_MEMORY:
            self._access_scalars(step, r, visit)
        elif self._is_survey and (access.kind != "load" or operation.unit is Unit.LDS):
            return
        elif operation.unit is Unit.LDS:
            visit.lds_cycles[step.event] = self._cycles_in_lds(step, r)
        else:
            places = access.locate(r) if step.has_address else None
            if places is None or places.is_private or access.space == "private":
                places = _side_by_side(r, access.size, len(self.visits) << 32 | step.event << 20)
            addresses = places.addresses[..., 0]
            if places.live is not None:
                addresses = np.where(places.live[..., 0], addresses, DEAD)
            size = places.size if access.queue == "tensor" else access.size
            visit.reaches.append(Reach(step.event, size, addresses))
            if access.result and not access.is_coherent:
                # Even if no lane is in range, which gives zeros that the trace needs.
                if self._tables.hold(places.addresses):
                    self.table_readers.add(step.address)
                self._look_up(step, addresses, r)

    def _look_up(self, step: TracedOperation, addresses: Array, r: RegisterFile) -> None:
        """Gives a load its values, if it reads a table."""
        access = step.operation.access
        assert access and access.result
        if step.address not in self.table_readers:
            return
        result, words = access.result, np.moveaxis(self._tables.words(addresses, access.size), 2, 0)
        for number, word in enumerate(words):
            register = DecodedOperand(result.file, result.first + number)
            writer(register, "u32")(r, word, r.active)
        self._looked_up |= dict.fromkeys(members(result.bits), len(self.visits))

    def _arrive(self, step: TracedOperation, r: RegisterFile, waves: Array) -> None:
        """The counter wraps at the operand, so that is what the last arriver reads."""
        access = step.operation.access
        assert access and access.result
        operand, result = access.data[0], access.result
        limit = (r.v if operand.file == "v" else r.s)[operand.first]
        if r.active is not None and operand.file != "s":
            limit = np.where(r.active, limit, 0)
        limit = limit.max(1)
        self.arrivals[waves] += 1
        self.sharers[waves] = limit + 1.0
        is_last = self.arrivals[waves] == self._last_arrivals[waves]
        if is_last.any():
            self.last_arrival_visit = len(self.visits)
        (r.v if result.file == "v" else r.s)[result.first] = np.where(is_last, limit, 0)[:, None]

    def _access_scalars(self, step: TracedOperation, r: RegisterFile, visit: Visit) -> None:
        """Arguments, the code's constants and tables are read. Other arrays read as zeros."""
        access = step.operation.access
        assert access
        if access.is_coherent or not step.has_address:
            visit.far_scalars.append(step.event)
            return
        addresses = np.broadcast_to(access.locate(r).addresses[:, 0, 0], r.shape[:1])
        if (line := int(addresses[0]) // 64) not in self._scalar_lines:
            self._scalar_lines.add(line)
            visit.far_scalars.append(step.event)
        if access.result and self._tables.hold(addresses):
            self.table_readers.add(step.address)
            self._look_up(step, addresses[:, None], r)
        elif result := access.result:
            words = np.zeros((len(addresses), 4 * result.count), np.uint8)
            if region := self._launch.memory.near(int(addresses[0])):
                offsets = (addresses - region.start)[:, None] + np.arange(access.size)
                words[:, : access.size] = region.content.data.take(offsets, mode="clip")
            r.s[result.first : result.first + result.count, :, 0] = words.view(np.uint32).T

    def _cycles_in_lds(self, step: TracedOperation, r: RegisterFile) -> tuple[float, float]:
        """A wave's cycles with no bank conflict, and the mean that conflicts add."""
        access, chip = step.operation.access, self._launch.chip
        assert access
        # An immediate offset moves all lanes alike, so many instructions share one answer.
        inputs = (r.row(bit).tobytes() for bit in members(access.address_bits))
        key = step.operation.instruction.name, step.has_address, *inputs
        if key not in self._lds_cycles:
            places = access.locate(r)
            groups = len(banks.service(access, places.size, chip).groups) * chip.lanes / 64
            lost = banks.extra_cycles(access, places, chip) if step.has_address else 0
            self._lds_cycles[key] = groups * places.addresses.shape[2], lost / r.shape[0]
        return self._lds_cycles[key]


def traced(
    launch: Dispatch, tables: Tables, waves: Array, last_arrivals: Array, is_survey: bool = False
) -> Tracer:
    """Which loads read tables shows only on the way, so a trace that finds more starts again."""
    while True:
        known = tables.readers
        trace = Tracer(launch, tables, waves, last_arrivals, is_survey).run()
        tables.readers = frozenset(trace.table_readers)
        if tables.readers == known:
            return trace


@lru_cache(maxsize=4096)
def _vector_rows(bits: int) -> Array:
    return np.array(list(members(bits >> SCALAR_ROWS)), int)


def _gathered(whole: RegisterFile, waves: Array, touched: int) -> RegisterFile:
    """The registers of some waves. Only the vector registers in `touched` are filled in."""
    rows = _vector_rows(touched)
    rows = rows[rows < len(whole.v)]
    vectors = np.empty((len(whole.v), len(waves), whole.shape[1]), np.uint32)
    vectors[rows] = whole.v[rows[:, None], waves]
    part = RegisterFile(vectors, whole.s[:, waves], whole.mode)
    part.exec_changed()
    return part


def _side_by_side(r: RegisterFile, size: int, start: int) -> Places:
    """Stands in for addresses that are not known: new memory, with no gaps between lanes."""
    lanes = np.arange(r.v[0].size).reshape(*r.shape, 1)
    live = None if r.active is None else r.active[..., None]
    return Places((1 << 60) + start + size * lanes, live, size)
