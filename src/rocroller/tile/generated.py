"""What a back end hands over."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from rocroller.command import Command
from rocroller.contract import Contract
from rocroller.errors import Error
from rocroller.solution import Solution


@dataclass(frozen=True)
class Generated:
    """A kernel as text and as what its driver loads."""

    command: Command
    solution: Solution
    arch: str
    backend: str  # "asm", "rocdl" or "ptx"
    contract: Contract
    assembly: str
    code_object: bytes
    passes: tuple[tuple[str, Any], ...] = ()  # the Tile IR after each pass; not kept when saved
    mlir: str | None = None

    def compiled(self) -> Generated:
        """Itself, if it has code. A ROCDL kernel has only its text when MLIR is not installed."""
        if not self.code_object:
            raise Error("compiling the ROCDL dialect needs MLIR: pip install 'rocroller[mlir]'")
        return self
