"""Memory counters: which operations a wave can be sure have finished.

The emulator moves data at once. Beside that it keeps what the hardware would still have in
flight. A counter only says how many operations are left, so a wait for `n` proves that one has
finished only if `n` is 0, or if `n` later ones must finish after it.
"""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from rocroller.emulator.isa.chips import Chip
from rocroller.emulator.isa.decode import Operation, Unit

if TYPE_CHECKING:
    from rocroller.emulator.sanitizers.lds_races import LdsAccess

LOAD_TO_LDS = "load to LDS"


class Pending(NamedTuple):
    address: int
    time: int  # -1 for what only counts as an access, such as cache maintenance
    writes: int  # registers
    stream: str | None  # operations of one stream finish in order
    kind: str = ""  # of a global access: load, store, atomic, or LOAD_TO_LDS
    when_done: Callable[[Any], None] | None = None  # called with the cohort that waited
    in_lds: "LdsAccess | None" = None


def counted_as(operation: Operation) -> tuple[str, ...]:
    """The kinds of counter that a memory instruction raises."""
    if operation.unit is Unit.LDS:
        return ("lds",)
    if operation.unit is Unit.SCALAR_MEMORY:
        return ("scalar",)
    access = operation.access
    assert access
    if access.queue:
        return (access.queue,)
    kind = "load" if access.kind == "load" or access.result else "store"
    return (kind, "lds") if access.space == "flat" else (kind,)


def stream_of(kinds: tuple[str, ...], chip: Chip) -> str | None:
    """Scalar accesses finish in any order, and on gfx9 so do flat ones."""
    if kinds == ("scalar",) or (len(kinds) == 2 and chip.generation == 9):
        return None
    if kinds == ("async store",):  # it shares the counter of such loads, but not their order
        return kinds[0]
    return chip.counters[kinds[0]]


class Counters:
    __slots__ = ("chip", "in_flight", "queues")

    def __init__(self, chip: Chip) -> None:
        self.chip = chip
        self.queues: dict[str, list[Pending]] = {name: [] for name in chip.counter_limits}
        self.in_flight = 0  # the registers that loads have yet to write

    def copy(self) -> "Counters":
        twin = Counters(self.chip)
        twin.queues = {name: list(queue) for name, queue in self.queues.items()}
        twin.in_flight = self.in_flight
        return twin

    def __iter__(self) -> Iterator[Pending]:
        for queue in self.queues.values():
            yield from queue

    def issue(self, pending: Pending, kinds: tuple[str, ...], cohort: Any) -> None:
        self.in_flight |= pending.writes
        for kind in kinds:
            counter = self.chip.counters[kind]
            queue, limit = self.queues[counter], self.chip.counter_limits[counter]
            queue.append(pending)
            if len(queue) > limit:  # a full counter holds the wave up
                self.wait({counter: limit}, cohort)

    def wait(self, counts: dict[str, int], cohort: Any) -> None:
        for counter, count in counts.items():
            later: dict[str | None, int] = {}
            left: list[Pending] = []
            done: list[Pending] = []
            for pending in reversed(self.queues[counter]):
                after = later.get(pending.stream, 0)
                (done if after >= count else left).append(pending)
                if pending.stream:
                    later[pending.stream] = after + 1
            self.queues[counter] = left[::-1]
            for pending in reversed(done):
                if pending.when_done:
                    pending.when_done(cohort)
        in_flight = 0
        for queue in self.queues.values():
            for pending in queue:
                in_flight |= pending.writes
        self.in_flight = in_flight

    def conflicts(self, operation: Operation) -> Iterator[tuple[Pending, int, str]]:
        """Each unfinished load whose registers `operation` uses: it, those, and how."""
        is_load = operation.access or operation.unit is Unit.LDS
        stream = stream_of(counted_as(operation), self.chip) if is_load else None
        if operation.unit is not Unit.LDS and "no-vmem-write-vgpr-in-order" in self.chip.errata:
            stream = None
        for pending in self:
            is_in_order = stream and stream == pending.stream
            if used := pending.writes & operation.reads:
                yield pending, used, "reads"
            elif (used := pending.writes & operation.writes) and not is_in_order:
                yield pending, used, "overwrites"
