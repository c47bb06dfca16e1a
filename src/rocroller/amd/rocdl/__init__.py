"""The MLIR back end: the same lowering as text in the ROCDL dialect, which LLVM compiles."""

from __future__ import annotations

from rocroller.amd.lower import lower
from rocroller.amd.rocdl.emit import RocdlWave
from rocroller.amd.rocdl.finish import finish
from rocroller.generated import Code
from rocroller.program.ir import Program
from rocroller.solution import Solution
from rocroller.target import Target


def generate(program: Program, solution: Solution, target: Target, name: str) -> Code:
    lowered = lower(program, solution, target, name, RocdlWave)
    finished = finish(lowered.wave, lowered.contract, lowered.lds_bytes)
    text, binary = finished.assembly, finished.code_object
    return Code(lowered.contract, text, binary, lowered.passes, finished.mlir)
