"""What the model knows of each chip: published figures, and the parameters that are fitted."""

import json
from dataclasses import dataclass, field, replace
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
    l1_bytes_per_cycle: int = 64  # of a CU
    lds_bytes: int = 64 * KIB
    registers: int = 512  # of a lane of a SIMD
    most_waves: int = 8  # of a SIMD
    issue_cycles: int = 4  # between two instructions of one wave
    vector_cycles: int = 4
    transcendental_cycles: int = 16
    matrix_read_cycles: int = 0  # for which a matrix instruction keeps vector ones from starting
    # The best that any GEMM has been measured to reach. docs/timing-model.md gives the sources.
    best_terabytes_per_s: float | None = None
    best_teraflops: dict[str, float] = field(default_factory=dict)  # by the type of the inputs


def _rdna(cus: int, ghz: float, terabytes: float, l2: int, cache: int, registers: int) -> Hardware:
    return Hardware(
        *(cus, ghz, terabytes, l2 * MIB, cache * MIB),
        cus_per_unit=2,
        lds_bytes=128 * KIB,
        registers=registers,
        most_waves=16,
        issue_cycles=2,
        vector_cycles=1,
        transcendental_cycles=4,
    )


_MI300X = Hardware(
    cus=304,
    peak_ghz=2.1,
    peak_terabytes_per_s=5.3,
    l2_bytes=4 * MIB,
    infinity_cache_bytes=256 * MIB,
    xcds=8,
    matrix_read_cycles=4,
    best_terabytes_per_s=3.6,
    best_teraflops={"bf16": 708, "f16": 654, "fp8": 1273, "bf8": 1273, "i8": 1268},
)
_MI308X = replace(
    _MI300X,
    cus=80,
    peak_ghz=1.42,
    xcds=4,
    best_terabytes_per_s=3.53,
    best_teraflops={"bf16": 187, "f16": 187, "fp8": 482, "bf8": 482, "i8": 379},
)
_MI355X = replace(
    _MI300X,
    cus=256,
    peak_ghz=2.4,
    peak_terabytes_per_s=8,
    lds_bytes=160 * KIB,
    transcendental_cycles=8,
    matrix_read_cycles=8,
    best_terabytes_per_s=6.95,
    best_teraflops={"bf16": 1610, "f16": 1610, "fp8": 3378, "bf8": 3257, "i8": 2518}
    | dict.fromkeys(["fp4", "fp6", "bf6"], 5806),
)
# One product stands for each family. `cus=` adapts it to the others.
HARDWARE = {
    "cdna1": Hardware(120, 1.5, 1.23, 8 * MIB, l1_bytes=16 * KIB, registers=256, most_waves=10),
    "cdna2": Hardware(
        110, 1.7, 1.6, 8 * MIB, l1_bytes=16 * KIB, best_teraflops={"bf16": 147, "f16": 147}
    ),
    "cdna3": _MI300X,
    "cdna4": _MI355X,
    "rdna1": _rdna(22, 1.645, 0.224, 2, 0, 1024),
    "rdna2": _rdna(80, 2.25, 0.512, 4, 128, 1024),
    "rdna3": _rdna(96, 2.5, 0.96, 6, 96, 1536),
    "rdna4": replace(_rdna(64, 2.97, 0.64, 8, 64, 1536), best_teraflops={"bf16": 133, "f16": 129}),
    # The MI455X. Its unit has four SIMDs, like a pair of RDNA's CUs.
    "gfx125x": replace(
        _rdna(256, 2.4, 19.6, 24, 0, 1024),
        xcds=8,
        cus_per_unit=1,
        l1_bytes=64 * KIB,
        l1_bytes_per_cycle=256,
        lds_bytes=320 * KIB,
        issue_cycles=1,
        transcendental_cycles=2,
    ),
}
# Products that differ from their family's in more than the number of CUs.
_VARIANTS = {("cdna3", _MI308X.cus): _MI308X}


def hardware_of(family: str, cus: int | None) -> Hardware:
    return _VARIANTS.get((family, cus or 0), HARDWARE[family])


class Parameters(NamedTuple):
    """The fitted parameters. The defaults are where a fit starts, and what it is drawn back to."""

    launch_us: float = 2.0
    code_fetch_ns: float = 10  # for each 64 bytes of code, the first time it runs
    loaded_clock: float = 0.7  # share of the peak clock left when every matrix pipe is busy
    fp4_power: float = 1  # of a busy matrix pipe with 4-bit inputs, against wider ones
    cache_latency_ns: float = 350  # of what misses L2 and hits the Infinity Cache
    memory_latency_ns: float = 600
    shared_line_hits: float = 0.3  # share of later requests for a line that find it in L2
    memory_efficiency: float = 0.75  # share of the peak bandwidth that plain loads reach
    write_efficiency: float = 0.8  # the bandwidth of stores, against that
    fabric_bandwidth: float = 1.5  # of all L2 misses, in peak memory bandwidths
    l2_bytes_per_cycle: float = 48  # to one CU
    kilobytes_in_flight: float = 24  # of one CU's L1 misses
    store_line_cycles: float = 4
    atomic_line_cycles: float = 16
    drift_overlap: float = 0.5  # share of their gaps that a CU's workgroups fill once out of step


class Calibration(NamedTuple):
    parameters: Parameters = Parameters()
    inputs: tuple[str, ...] = ()  # the matrix instructions' input types that the data covers


@cache
def calibration(chip: str) -> Calibration:
    fitted = json.loads(FITTED.read_text())["chips"].get(chip)
    if fitted is None:
        return Calibration()
    return Calibration(Parameters(**fitted["parameters"]), tuple(fitted["inputs"]))
