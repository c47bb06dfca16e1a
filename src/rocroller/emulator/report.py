"""What a run of the emulator gives back."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from rocroller.emulator import causes
from rocroller.emulator.baseline import Accepted
from rocroller.errors import Error
from rocroller.files import StrPath


class Site(NamedTuple):
    """An instruction, and its address in the code object."""

    address: int
    text: str

    def __str__(self) -> str:
        return f"`{self.text}` at {self.address:#x}"


class SourceLine(NamedTuple):
    """`text` is empty if the file is not on this machine."""

    file: str
    number: int
    text: str

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


class WaveId(NamedTuple):
    workgroup: tuple[int, int, int]
    number: int

    def __str__(self) -> str:
        return f"wave {self.number} of workgroup {self.workgroup}"


@dataclass(slots=True)
class Finding:
    """Something that could go wrong on hardware. Repeats at one place are counted, not listed.

    `kind` is `wait`, `hazard`, `erratum`, `lds-race`, `global-race`, `bounds`, `register` or
    `undefined`. `other` is the second instruction involved, if there is one. `line` and
    `other_line` are their source lines, where the code object has them.
    """

    kind: str
    message: str
    instruction: Site
    wave: WaveId
    other: Site | None = None
    count: int = 1
    kernel: str = ""
    line: SourceLine | None = None
    other_line: SourceLine | None = None

    def __str__(self) -> str:
        place = f"{self.line}: " if self.line else ""
        return f"{place}{self.kind}: {self.instruction}, in {self.wave}: {self.message}"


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
    memory, summed over lanes, with no cache taken into account. Printed, a report lists its
    findings by cause.
    """

    findings: list[Finding] = field(default_factory=list)
    workgroups: int = 0
    instructions: int = 0
    bytes_loaded: int = 0
    bytes_stored: int = 0
    bank_conflicts: list[BankConflicts] = field(default_factory=list)

    def __str__(self) -> str:
        return _described(self.findings)

    def check(
        self,
        *,
        ignore: str | Iterable[str] = (),
        baseline: StrPath | None = None,
        update_baseline: bool = False,
    ) -> None:
        """Raise an Error that lists the findings by cause, if there are any.

        Those of the kinds in `ignore` do not count, nor do those that the file `baseline` accepts.
        `update_baseline` adds the rest to that file, and raises nothing.
        """
        if new := Accepted(ignore, baseline, update_baseline).new(self.findings):
            raise Error(f"the emulator found faults:\n{_described(new)}")


def _described(findings: list[Finding]) -> str:
    return "\n".join([*causes.listed(findings), causes.total(findings)])
