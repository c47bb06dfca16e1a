"""Steps: a loop of dots as the moves of whole tiles that a workgroup makes, and their order."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from enum import StrEnum, auto
from typing import NamedTuple

LdsBuffer = tuple[str, int]  # an operand, and the K tile that is in the buffer
SCRATCH: LdsBuffer = ("scratch", 0)  # LDS as the steps after the loop use it


class Action(StrEnum):
    GLOBAL_LOAD = auto()  # an operand's K tile, from memory to registers
    LDS_WRITE = auto()  # from those to LDS
    LOAD_TO_LDS = auto()  # both at once, by loads that write LDS
    LDS_READ = auto()  # a part of an operand's fragments, from LDS
    LOAD_FRAGMENTS = auto()  # all of them, straight from memory
    CLEAR = auto()  # zeroes the accumulators
    MULTIPLY = auto()  # the matrix instructions of one phase
    FIRST_MULTIPLY = auto()  # the same, where each sum's first one adds to a zero C
    BARRIER = auto()  # hands the LDS buffers that it guards from one wave to another
    NEXT = auto()  # ends a K tile, and leaves the loop after the last
    MERGE_WAVES = auto()  # adds the sums of waves that shared K; only one of them goes on
    MERGE_WORKGROUPS = auto()  # the same for workgroups
    STORE = auto()  # evaluates and stores the outputs


FROM_MEMORY = (Action.GLOBAL_LOAD, Action.LOAD_TO_LDS, Action.LOAD_FRAGMENTS)
INTO_LDS = (Action.LDS_WRITE, Action.LOAD_TO_LDS)


class Interval(NamedTuple):
    """A stretch of one K tile's time, which runs from 0 to 1."""

    start: float
    end: float

    def share(self, first: int, last: int, total: int) -> Interval:
        """Parts `first` up to `last` of so many equal ones."""
        length = self.end - self.start
        return Interval(self.start + length * first / total, self.start + length * last / total)


@dataclass(frozen=True)
class Step:
    """`id` stays the same through all passes; copies get a suffix.

    `tile` counts K tiles from the one that the loop's trip multiplies first, or from 0 before the
    loop. `time` is when the step should happen.
    """

    id: str
    action: Action
    operand: str = ""
    part: int | None = None
    tile: int | None = None
    time: Interval | None = None
    guards: tuple[LdsBuffer, ...] = ()

    def __str__(self) -> str:
        words = [self.action.value, self.operand]
        if self.tile is not None:
            words.append(f"tile {self.tile}")
        if self.part is not None:
            words.append(f"part {self.part}")
        words += [f"{operand}[{tile}]" for operand, tile in self.guards]
        if self.time:
            words.append(f"at {self.time.start:.2f}-{self.time.end:.2f}")
        return " ".join(filter(None, words))

    def shifted(self, tiles: int, suffix: str) -> Step:
        """This step, for a K tile so many later."""
        guards = tuple((operand, tile + tiles) for operand, tile in self.guards)
        tile = None if self.tile is None else self.tile + tiles
        return replace(self, id=self.id + suffix, tile=tile, guards=guards)


@dataclass(frozen=True)
class Steps:
    """Those of one item. `lds` gives the byte offset of each operand's buffers, once placed.

    If there are `first_loads`, items overlap: the ending of the item before runs after those, while
    they are under way. A `first_trip` then starts the sums, and the loop goes on from K tile 1.
    """

    prologue: tuple[Step, ...]
    loop: tuple[Step, ...]
    ending: tuple[Step, ...]
    after_loop: tuple[Step, ...] = ()
    after_ending: tuple[Step, ...] = ()
    first_loads: tuple[Step, ...] | None = None
    first_trip: tuple[Step, ...] = ()
    lds: dict[str, tuple[int, ...]] = field(default_factory=dict)
    lds_bytes: int = 0

    def __str__(self) -> str:
        lines = [f"lds {name} at {', '.join(map(str, at))}" for name, at in self.lds.items()]
        for title, steps in self.sections().items():
            lines += [title, *(f"  {step}" for step in steps)]
        return "\n".join(lines)

    def sections(self) -> dict[str, tuple[Step, ...]]:
        """In the order that they run."""
        if self.first_loads is None:
            ending = (*self.after_loop, *self.ending, *self.after_ending)
            return {"prologue": self.prologue, "loop": self.loop, "ending": ending}
        before = {"first loads": self.first_loads, "ending of the item before": self.ending}
        own = {"prologue": self.prologue, "first trip": self.first_trip, "loop": self.loop}
        return before | own | ({"after the loop": self.after_loop} if self.after_loop else {})
