"""Waves that have taken the same path, and so step together as NumPy arrays."""

from dataclasses import dataclass, field, replace
from enum import Enum
from typing import TYPE_CHECKING, Any

import numpy as np

from rocroller.emulator.isa.registers import Array, RegisterFile
from rocroller.emulator.memory import Scratchpad

if TYPE_CHECKING:
    from rocroller.emulator.sanitizers.poison import Twin
    from rocroller.emulator.sanitizers.waits import Counters


class State(Enum):
    RUNNING = "running"
    AT_BARRIER = "at a barrier"
    AT_NAMED_BARRIER = "at a named barrier"
    ENDED = "ended"


@dataclass(slots=True, eq=False)
class Batch:
    """Workgroups that are resident together. Their LDS is one array, and so is private memory."""

    first_wave: int
    lds: Scratchpad
    private: Scratchpad
    lds_uses: dict[Any, Any] = field(default_factory=dict)  # by instruction and addresses
    race_free: set[Any] = field(default_factory=set)  # logs that have been checked
    arrival_times: Array | None = None

    def arrivals(self) -> Array:
        """For each dword of LDS, the time and the wave of the last load to LDS that filled it."""
        if self.arrival_times is None:
            self.arrival_times = np.zeros(len(self.lds.values.data) // 4, np.int64)
        return self.arrival_times


@dataclass(slots=True, eq=False)
class Cohort:
    """`waves` are numbered through the launch. What depends only on the path is held once."""

    batch: Batch
    waves: Array
    registers: RegisterFile
    twin: "Twin"
    counters: "Counters"
    pc: int
    state: State = State.RUNNING
    indexing: tuple[str, int] | None = None  # the operands and offset of s_set_gpr_idx_on
    banks: int = 0  # of s_set_vgpr_msb
    skips_vectors: bool = False  # after s_setvskip
    gives_way: bool = False  # to other cohorts of its workgroups, with which it has left a barrier
    hazards: Any = None
    lds_log: dict[Any, int] = field(default_factory=dict)  # since the last barrier, and when
    signalled: tuple[int, set[int]] = (0, set())  # when, and what was then unfinished
    signalled_by_name: tuple[int, set[int]] = (0, set())  # the same, for a named barrier
    request: tuple[str, int] = ("", 0)  # to a named barrier: the verb and its operand
    steps: int = 0
    last_progress: int = 0  # the step at which it last reached new global memory
    last_places: dict[int, int] = field(default_factory=dict)
    last_loads: dict[Any, Any] = field(default_factory=dict)  # from each region of global memory
    last_lds_write: int = 0  # the time
    seen_version: int = 0  # of global memory, when it last ran
    snapshot: Any = None
    is_looping: bool = False  # it came back to its snapshot
    is_stuck: bool = False  # and only a write to global memory can change that

    def reach(self, address: int, place: int) -> None:
        """Note the `place` in global memory that an instruction reached. A new one is progress."""
        if self.last_places.get(address) != place:
            self.last_places[address], self.last_progress = place, self.steps

    def first_wave(self, marks: Array) -> int:
        """The first wave with a mark, given marks as [wave, ...]."""
        return int(self.waves[np.nonzero(marks)[0][0]])

    def part(self, chosen: Array) -> "Cohort":
        """The waves for which `chosen` is true, as a cohort of their own."""
        return replace(
            self,
            waves=self.waves[chosen],
            registers=self.registers.of_waves(chosen),
            twin=self.twin.of_waves(chosen),
            counters=self.counters.copy(),
            lds_log=dict(self.lds_log),
            last_places=dict(self.last_places),
            last_loads=dict(self.last_loads),
        )
