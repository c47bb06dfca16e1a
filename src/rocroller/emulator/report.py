"""What a run of the emulator gives back."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Site(NamedTuple):
    """An instruction, and its address in the code object."""

    address: int
    text: str

    def __str__(self) -> str:
        return f"`{self.text}` at {self.address:#x}"


class WaveId(NamedTuple):
    workgroup: tuple[int, int, int]
    number: int

    def __str__(self) -> str:
        return f"wave {self.number} of workgroup {self.workgroup}"


@dataclass(slots=True)
class Finding:
    """Something that could go wrong on hardware. Repeats at one place are counted, not listed.

    `kind` is `wait`, `hazard`, `erratum`, `lds-race`, `global-race`, `bounds`, `register` or
    `undefined`. `other` is the second instruction involved, if there is one.
    """

    kind: str
    message: str
    instruction: Site
    wave: WaveId
    other: Site | None = None
    count: int = 1

    def __str__(self) -> str:
        return f"{self.kind}: {self.instruction}, in {self.wave}: {self.message}"


@dataclass(slots=True)
class BankConflicts:
    """The LDS cycles that one instruction lost to bank conflicts, over all waves."""

    instruction: Site
    executions: int = 0
    extra_cycles: int = 0


@dataclass(slots=True)
class Report:
    """`workgroups` is how many ran, and `instructions` how many all their waves executed.

    `bank_conflicts` lists only the instructions that had any. The byte counts are of global
    memory, summed over lanes, with no cache taken into account.
    """

    findings: list[Finding] = field(default_factory=list)
    workgroups: int = 0
    instructions: int = 0
    bytes_loaded: int = 0
    bytes_stored: int = 0
    bank_conflicts: list[BankConflicts] = field(default_factory=list)
