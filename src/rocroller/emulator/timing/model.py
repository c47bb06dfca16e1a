"""Adds a launch's rounds up to its time, at the clock that its matrix load leaves."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from rocroller.emulator.integers import ceil_div
from rocroller.emulator.launch import Dispatch
from rocroller.emulator.timing.hardware import HARDWARE, LINE_BYTES, SIMDS, Parameters, calibration
from rocroller.emulator.timing.rounds import CAUSES, Replayer, Round, Rounds, interpreted
from rocroller.emulator.timing.workload import Workload, prepared, workload_of

_CODE_LINE_BYTES = 64
_SETTLED = 0.99  # a clock that falls by less needs no second replay
_WORKGROUP_START_NS = 300  # from one workgroup's end to the next one's start


class InstructionCost(NamedTuple):
    """What an instruction costs a busy CU, over the whole launch.

    `stall_cycles` is its part of the time in which the matrix pipe is idle because waves wait for
    LDS, for memory or for each other. `bank_conflict_cycles` is what one wave loses in LDS.
    """

    text: str
    stall_cycles: float
    bank_conflict_cycles: float


@dataclass(frozen=True, slots=True)
class Estimate:
    """A modelled time, never a measured one.

    Attributes:
        microseconds: From the launch to the end of the last workgroup.
        breakdown: Microseconds by cause, which add up to the whole: `matrix`, `issue`, `lds`,
            `memory`, `barriers`, `launch` and `idle`. Time in which the matrix pipe works is
            `matrix`, whatever else goes on. `idle` is the share of CUs that have no work.
        calibrated: Whether measurements of this chip and these matrix inputs were in the fit.
        clock_ghz: The clock under this kernel's load.
        workgroups_per_cu: How many fit at once. On RDNA, this is for a pair of CUs.
        waves_per_simd: The same, in waves.
        rounds: How often the chip is filled.
        l2_bytes: What goes between the CUs and L2, in whole lines.
        fabric_bytes: What misses L2.
        memory_bytes: What misses the Infinity Cache too.
        instructions: By address, those instructions that stall or have bank conflicts.
    """

    microseconds: float
    breakdown: dict[str, float]
    calibrated: bool = False
    clock_ghz: float = 0
    workgroups_per_cu: int = 0
    waves_per_simd: float = 0
    rounds: float = 0
    l2_bytes: int = 0
    fabric_bytes: int = 0
    memory_bytes: int = 0
    instructions: dict[int, InstructionCost] = field(default_factory=dict, repr=False)

    def __str__(self) -> str:
        parts = ", ".join(f"{cause} {time:.3g}" for cause, time in self.breakdown.items())
        label = "modelled" if self.calibrated else "modelled, uncalibrated"
        return f"{self.microseconds:.4g} us ({label}): {parts}"


class Timing(NamedTuple):
    breakdown: dict[str, float]
    ghz: float
    rounds: list[tuple[float, Round]]  # and how often each runs


def estimate(
    code_object: bytes,
    grid: Sequence[int] | int,
    block: Sequence[int] | int,
    args: Sequence[Any],
    kernel: str | None = None,
    dynamic_lds: int = 0,
    cus: int | None = None,
) -> Estimate:
    """Model how long a launch takes, with cold caches, and where the time goes.

    The arguments are those of `run`, but arrays are never written, and only tables of indices are
    read: dense arrays of 32- or 64-bit integers, of up to 4 MiB. Of the others only the sizes
    count. `cus` overrides the chip's number of compute units.
    """
    launch, sizes, tables = prepared(code_object, grid, block, args, kernel, dynamic_lds)
    parameters, inputs = calibration(launch.chip.name)
    if not launch.workgroup_count:
        return Estimate(0.0, dict.fromkeys((*CAUSES, "launch", "idle"), 0.0))
    with np.errstate(all="ignore"):
        work = workload_of(launch, sizes, tables, cus)
    timing = Schedule(work).timing(parameters)
    fabric, memory = work.bytes_moved()
    l2_lines = work.workgroups * work.mean_traffic * work.ordinary.totals["l2_lines"].sum()
    return Estimate(
        microseconds=sum(timing.breakdown.values()),
        breakdown=timing.breakdown,
        calibrated=bool(work.inputs) and set(work.inputs) <= set(inputs),
        clock_ghz=timing.ghz,
        workgroups_per_cu=work.occupancy,
        waves_per_simd=work.occupancy * work.waves / SIMDS,
        rounds=work.workgroups / (work.units * work.occupancy),
        l2_bytes=round(l2_lines * LINE_BYTES),
        fabric_bytes=round(fabric),
        memory_bytes=round(memory),
        instructions=_instructions(launch, work, timing),
    )


class Schedule:
    """The rounds of a launch. Earlier ones take the mean workgroup's time, the last the longest."""

    def __init__(self, work: Workload) -> None:
        hardware, slots = work.hardware, work.units * work.occupancy
        before, rest = divmod(work.workgroups - 1, slots)
        ending = min(1, work.last_share * work.occupancy) if work.last_arriver else 0
        counts: dict[tuple[int, bool], float] = defaultdict(float)
        counts[slots, False] += before * work.mean_work * (1 - ending)
        counts[slots, True] += before * work.mean_work * ending
        counts[rest + 1, bool(work.last_arriver)] += 1
        self._rounds = [(n, Rounds(work, *key)) for key, n in counts.items() if n]
        self._work, self._free_slots = work, slots - (rest + 1)
        self._later, self._code_lines = before / (before + 1), work.code_bytes / _CODE_LINE_BYTES
        self._restart_ns = before * _WORKGROUP_START_NS / work.occupancy
        room = work.units * ceil_div(work.workgroups, work.units)
        self._busy_share = work.workgroups / room * (1 if before else work.mean_work)
        # A part with fewer CUs is taken to have the whole chip's power budget.
        self._chip_share = work.units * hardware.cus_per_unit / HARDWARE[work.family].cus
        self._peak_ghz, self._is_fp4 = hardware.peak_ghz, set(work.inputs) == {"fp4"}
        # The least time that a cycle of every matrix pipe has been measured to take.
        records = hardware.best_teraflops
        paces = [rate / records[name] for name, rate in work.inputs.items() if name in records]
        self._least_cycle_us = max(paces, default=0) * work.units * SIMDS / 1e6

    def timing(self, p: Parameters, replayer: Replayer = interpreted) -> Timing:
        launch_us = p.launch_us + (self._code_lines * p.code_fetch_ns + self._restart_ns) / 1000
        power = self._busy_share * self._chip_share * (p.fp4_power if self._is_fp4 else 1)
        ghz = self._peak_ghz
        for _ in range(2):
            rounds = [(n, each.at(p, ghz, replayer, self._later)) for n, each in self._rounds]
            cycles = sum((n * each.cycles for n, each in rounds), np.zeros(len(CAUSES)))
            load = power * cycles[0] / (cycles.sum() + 1000 * launch_us * ghz)
            replayed_ghz, ghz = ghz, self._peak_ghz / (1 + load * (1 / p.loaded_clock - 1))
            if ghz > _SETTLED * replayed_ghz:
                break
        # Memory keeps its pace when the clock moves.
        times = cycles / [replayed_ghz if cause == "memory" else ghz for cause in CAUSES] / 1000
        # What would beat the chip's record is taken to lower the clock further.
        least_us = cycles[0] * self._busy_share * self._least_cycle_us
        stretch = max(1, (least_us - launch_us) / times.sum())
        times, ghz = times * stretch, ghz / stretch
        breakdown = dict(zip(CAUSES, (times * self._busy_share).tolist(), strict=True))
        idle = float(times.sum() * (1 - self._busy_share))
        launch_us += self._spare_us(p, replayer, rounds[-1][1].cycles.sum() / ghz / 1000)
        return Timing(breakdown | {"launch": launch_us, "idle": idle}, float(ghz), rounds)

    def _spare_us(self, p: Parameters, replayer: Replayer, last_round_us: float) -> float:
        """Spare workgroups pass through the places that the last round leaves free, and those
        that are left then take rounds of their own."""
        work, ghz = self._work, self._peak_ghz
        if not work.spare:
            return 0
        slots, spare = work.units * work.occupancy, work._replace(ordinary=work.spare)
        together = Rounds(spare, min(work.spare_workgroups, slots), ends=False)
        each_us = (together.at(p, ghz, replayer, 0).cycles.sum() / ghz + _WORKGROUP_START_NS) / 1000
        left = work.spare_workgroups - self._free_slots * max(last_round_us // each_us, 1)
        return float(np.ceil(max(left, 0) / slots) * each_us)


def _instructions(launch: Dispatch, work: Workload, timing: Timing) -> dict[int, InstructionCost]:
    totals = (work.last_arriver or work.ordinary).totals
    parts = [(each.addresses, n * each.stalls) for n, each in timing.rounds]
    addresses, index = np.unique(
        np.concatenate([totals["address"], *(at for at, _ in parts)]), return_inverse=True
    )
    first = len(totals["address"])
    stalls = np.bincount(index[first:], np.concatenate([s for _, s in parts]), len(addresses))
    runs = sum(n for n, _ in timing.rounds) / work.waves
    conflicts = np.bincount(index[:first], totals["conflicts"] * runs, len(addresses))
    return {
        address: InstructionCost(launch.program.site(address).text, stall, lost)
        for address, stall, lost in zip(
            addresses.tolist(), stalls.tolist(), conflicts.tolist(), strict=True
        )
        if stall or lost
    }
