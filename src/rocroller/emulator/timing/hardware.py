"""What the model knows of each chip: published figures, and the parameters that are fitted."""

import json
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

KIB, MIB = 1 << 10, 1 << 20
SIMDS = 4  # of a unit
LINE_BYTES = 128
FITTED = Path(__file__).with_name("fitted.json")


@dataclass(frozen=True, slots=True)
class Hardware:
    """A unit is what a workgroup runs on: a CU, or on RDNA a pair of them."""

    cus: int
    peak_ghz: float
    peak_terabytes_per_s: float
    l2_bytes: int  # of one XCD
    infinity_cache_bytes: int = 0
    xcds: int = 1
    cus_per_unit: int = 1
    l1_bytes: int = 32 * KIB
    lds_bytes: int = 64 * KIB
    registers: int = 512  # of a lane of a SIMD
    most_waves: int = 8  # of a SIMD
    issue_cycles: int = 4  # between two instructions of one wave
    vector_cycles: int = 4


def _rdna(cus: int, ghz: float, terabytes: float, l2: int, cache: int, registers: int) -> Hardware:
    return Hardware(
        *(cus, ghz, terabytes, l2 * MIB, cache * MIB),
        cus_per_unit=2,
        lds_bytes=128 * KIB,
        registers=registers,
        most_waves=16,
        issue_cycles=2,
        vector_cycles=1,
    )


_MI300X = Hardware(304, 2.1, 5.3, 4 * MIB, 256 * MIB, xcds=8)
# One product stands for each family. `cus=` adapts it to the others.
HARDWARE = {
    "cdna1": Hardware(120, 1.5, 1.23, 8 * MIB, l1_bytes=16 * KIB, registers=256, most_waves=10),
    "cdna2": Hardware(110, 1.7, 1.6, 8 * MIB, l1_bytes=16 * KIB),
    "cdna3": _MI300X,
    "cdna4": replace(_MI300X, cus=256, peak_ghz=2.4, peak_terabytes_per_s=8, lds_bytes=160 * KIB),
    "rdna1": _rdna(22, 1.645, 0.224, 2, 0, 1024),
    "rdna2": _rdna(80, 2.25, 0.512, 4, 128, 1024),
    "rdna3": _rdna(96, 2.5, 0.96, 6, 96, 1536),
    "rdna4": _rdna(64, 2.97, 0.64, 8, 64, 1536),
}


class Parameters(NamedTuple):
    """The fitted parameters. The defaults are where a fit starts, and what it is drawn back to."""

    launch_us: float = 2.0
    workgroup_start_ns: float = 300  # from one workgroup's end to the next one's start
    code_fetch_ns: float = 10  # for each 64 bytes of code, the first time it runs
    loaded_clock: float = 0.7  # share of the peak clock left when every matrix pipe is busy
    throttle_onset: float = 0.3  # the matrix load at which the clock starts to fall
    l2_latency_cycles: float = 300
    cache_latency_ns: float = 350  # of what misses L2 and hits the Infinity Cache
    memory_latency_ns: float = 600
    memory_efficiency: float = 0.75  # share of the peak bandwidth
    fabric_bandwidth: float = 1.5  # of all L2 misses, in peak memory bandwidths
    l2_bytes_per_cycle: float = 48  # to one CU
    kilobytes_in_flight: float = 24  # of one CU's L1 misses
    warm_megabytes: float = 2.5  # launches that touch less find it in the Infinity Cache
    store_line_cycles: float = 4
    atomic_line_cycles: float = 16


class Calibration(NamedTuple):
    parameters: Parameters = Parameters()
    inputs: tuple[str, ...] = ()  # the matrix instructions' input types that the data covers


@cache
def calibration(chip: str) -> Calibration:
    fitted = json.loads(FITTED.read_text())["chips"].get(chip)
    if fitted is None:
        return Calibration()
    return Calibration(Parameters(**fitted["parameters"]), tuple(fitted["inputs"]))
