"""What a back end hands over."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from rocroller.command import AnyCommand
from rocroller.contract import Contract
from rocroller.errors import Error
from rocroller.solution import Solution

MISSING_MLIR = "compiling the ROCDL dialect needs MLIR: pip install flydsl==0.5.0"


class Holding(NamedTuple):
    """Adjacent registers, and the first and last instruction for which they are allocated."""

    file: str
    first: int
    size: int
    start: int
    end: int


class Code(NamedTuple):
    """What a back end makes of a Program. `Generated` explains the fields."""

    contract: Contract
    assembly: str
    code_object: bytes
    passes: tuple[tuple[str, Any], ...] = ()
    mlir: str | None = None
    holdings: tuple[Holding, ...] = ()


@dataclass(frozen=True)
class Generated:
    """A kernel as text and as what its driver loads."""

    command: AnyCommand
    solution: Solution
    arch: str
    backend: str  # "asm", "rocdl" or "ptx"
    contract: Contract
    assembly: str
    code_object: bytes
    passes: tuple[tuple[str, Any], ...] = ()  # AMD's steps after each pass; not kept when saved
    mlir: str | None = None
    holdings: tuple[Holding, ...] = ()  # only with the setting kernel_analysis; not kept either

    def compiled(self) -> Generated:
        """Itself, if it has code. A ROCDL kernel has only its text when MLIR is not installed."""
        if not self.code_object:
            raise Error(MISSING_MLIR)
        return self
