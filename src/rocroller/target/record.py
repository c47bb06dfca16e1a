"""What the generator knows of a chip."""

from __future__ import annotations

from dataclasses import dataclass, field

from rocroller.dtypes import DType
from rocroller.expr import Integers, ceil_div
from rocroller.target.matrix import MatrixInstruction

WORKGROUP_SIMDS = 4  # a workgroup spreads over a CDNA CU, or over a pair of RDNA CUs
BANK_REGISTERS = 256  # as many VGPRs as an instruction can name
_MOST_GRANULES, _LEAST_GRANULE = 64, 8  # a register file is handed out in so many equal parts


@dataclass(frozen=True)
class Target:
    """One chip. Memory figures only guide the choice of a Solution."""

    name: str
    family: str  # picks the instruction spellings and wait-state rules
    wave_size: int
    lds_bytes: int  # the most that one workgroup may have
    compute_units: int
    clock_mhz: int
    memory_gb_per_s: int
    l2_bytes: int  # of one chiplet
    xcds: int = 1
    largest_cluster: int = 1  # of workgroups that can read each other's LDS
    simds: int = 4  # of one compute unit
    simd_registers: int = 512  # per lane, shared by the waves of one SIMD
    accumulators: str = "none"  # AGPRs: "none", a "separate" file, or "unified" with the VGPRs
    vector_registers: int = BANK_REGISTERS  # the most VGPRs that one wave can reach
    scalar_registers: int = 102
    buffer_flags: int = 0x00020000  # a descriptor's last word: raw, range-checked in bytes
    lds_banks: int = 32
    lds_quad_groups: tuple[tuple[int, ...], ...] = ()  # fours of lanes that a 16-byte read joins
    direct_load_bytes: tuple[int, ...] = ()  # widths of the loads that write LDS themselves
    transposing_read_bits: tuple[int, ...] = ()  # element sizes that an LDS read can transpose
    fp8_types: tuple[DType, ...] = ()  # its E4M3 and its E5M2
    traits: frozenset[str] = frozenset()  # instructions and quirks that not all chips have
    optional_features: tuple[str, ...] = ()
    features: tuple[str, ...] = ()  # the chosen ones, such as "xnack+"
    instructions: tuple[MatrixInstruction, ...] = field(default=(), repr=False, hash=False)

    @property
    def arch(self) -> str:
        """The name with its features, as LLVM takes it."""
        return ":".join((self.name, *self.features))

    @property
    def is_amd(self) -> bool:
        return self.family != "hopper"

    @property
    def maker(self) -> str:
        """The folder that has its back end, and the one in `choose/` that has its rules."""
        return "amd" if self.is_amd else "hopper"

    @property
    def overlaps_launches(self) -> bool:
        """Whether a kernel can start before the last has ended: a Solution's `launch_next`."""
        return not self.is_amd

    @property
    def driver(self) -> str:
        """The library that runs its kernels."""
        return "hip" if self.is_amd else "cuda"

    @property
    def has_matrix_unit(self) -> bool:
        return not self.is_amd or any(not row.is_vector for row in self.instructions)

    @property
    def has_vgpr_banks(self) -> bool:
        """Whether a wave has more VGPRs than an instruction can name."""
        return self.vector_registers > BANK_REGISTERS

    def multiplies(self, dtype: DType) -> bool:
        """Whether one of its `instructions` takes operands of this type."""
        return any(row.a is dtype for row in self.instructions)

    def register_budget(self, threads: Integers) -> Integers:
        """The most registers that a lane can have when one workgroup has the CU to itself."""
        waves_per_simd = ceil_div(threads, self.wave_size * WORKGROUP_SIMDS)
        granule = max(self.simd_registers // _MOST_GRANULES, _LEAST_GRANULE)
        return self.simd_registers // waves_per_simd // granule * granule

    def lds_lane_groups(self, width: int) -> list[list[int]]:
        """The sets of lanes that LDS serves in one cycle when each reads `width` bytes."""
        if width == 16 and self.lds_quad_groups:
            return [
                [half + 4 * quad + lane for quad in quads for lane in range(4)]
                for half in range(0, self.wave_size, 32)
                for quads in self.lds_quad_groups
            ]
        count = min(self.lds_banks * 4 // max(width, 4), 32)
        return [list(range(first, first + count)) for first in range(0, self.wave_size, count)]
