"""What the generator knows of a chip."""

from __future__ import annotations

from dataclasses import dataclass, field

from rocroller.dtypes import DType
from rocroller.target.matrix import MatrixInstruction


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
    simds: int = 4  # of one compute unit
    simd_registers: int = 512  # per lane, shared by the waves of one SIMD
    accumulators: str = "none"  # AGPRs: "none", a "separate" file, or "unified" with the VGPRs
    scalar_registers: int = 102
    lds_banks: int = 32
    direct_load_bytes: tuple[int, ...] = ()  # widths of the loads that write LDS themselves
    transposing_read_bits: tuple[int, ...] = ()  # element sizes that an LDS read can transpose
    fp8_types: tuple[DType, ...] = ()  # its E4M3 and its E5M2
    traits: frozenset[str] = frozenset()  # single instructions that not all of the family have
    optional_features: tuple[str, ...] = ()
    features: tuple[str, ...] = ()  # the chosen ones, such as "xnack+"
    instructions: tuple[MatrixInstruction, ...] = field(default=(), repr=False, hash=False)

    @property
    def arch(self) -> str:
        """The name with its features, as LLVM takes it."""
        return ":".join((self.name, *self.features))

    @property
    def is_amd(self) -> bool:
        return self.name.startswith("gfx")
