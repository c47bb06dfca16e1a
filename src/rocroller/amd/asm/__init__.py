"""The assembly back end: select, schedule, allocate, wait, and hand the text to the assembler."""

from __future__ import annotations

from rocroller.amd.asm.finish import finish
from rocroller.amd.asm.select import AmdWave
from rocroller.amd.lower import lower
from rocroller.generated import Code
from rocroller.program.ir import Program
from rocroller.solution import Solution
from rocroller.target import Target


def generate(program: Program, solution: Solution, target: Target, name: str) -> Code:
    lowered = lower(program, solution, target, name, AmdWave)
    m, n, k = solution.tile
    example = f" such as {m}x{n}x{k // 2}" if lowered.k_steps % 2 == 0 else ""
    finished = finish(
        lowered.wave,
        lowered.contract,
        lowered.lds_bytes,
        scheduler=solution.scheduler,
        about=repr(solution),
        subject=f"the {m}x{n}x{k} tile",
        remedy=f"use less prefetch, or a smaller tile{example}",
    )
    text, binary = finished.assembly, finished.code_object
    return Code(lowered.contract, text, binary, lowered.passes, holdings=finished.holdings)
