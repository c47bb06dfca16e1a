"""What a back end hands over."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from rocroller.command import Command
from rocroller.contract import Contract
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
