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
    can_halve_k = lowered.passes and k % 32 == 0
    smaller = f"{m}x{n}x{k // 2}" if can_halve_k else f"{m}x{max(n // 2, 1)}x{k}"
    finished = finish(
        lowered.wave,
        lowered.contract,
        lowered.lds_bytes,
        scheduler=solution.scheduler,
        about=repr(solution),
        subject=f"the {m}x{n}x{k} tile",
        remedy=f"use less prefetch, or a smaller tile such as {smaller}",
    )
    text, binary = finished.assembly, finished.code_object
    return Code(lowered.contract, text, binary, lowered.passes, holdings=finished.holdings)
