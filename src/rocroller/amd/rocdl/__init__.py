"""The MLIR back end: the same lowering as text in the ROCDL dialect, which LLVM compiles."""

from __future__ import annotations

from rocroller.amd.lower import lower
from rocroller.amd.rocdl.emit import RocdlWave
from rocroller.amd.rocdl.finish import finish
from rocroller.command import Command
from rocroller.generated import Generated
from rocroller.solution import Solution
from rocroller.target import Target


def generate(command: Command, solution: Solution, target: Target, name: str) -> Generated:
    lowered = lower(command, solution, target, name, RocdlWave)
    finished = finish(lowered.wave, lowered.contract, lowered.lds_bytes)
    return Generated(
        command,
        solution,
        target.arch,
        "rocdl",
        lowered.contract,
        finished.assembly,
        finished.code_object,
        lowered.passes,
        finished.mlir,
    )
