"""The MLIR back end: the same lowering as text in the ROCDL dialect, which LLVM compiles."""

from __future__ import annotations

from rocroller import trace
from rocroller.amd.lower import lower
from rocroller.amd.rocdl import compiler
from rocroller.amd.rocdl.emit import RocdlWave
from rocroller.command import Command
from rocroller.generated import Generated
from rocroller.solution import Solution
from rocroller.target import Target


def generate(command: Command, solution: Solution, target: Target, name: str) -> Generated:
    """Without the `[mlir]` extra the kernel has its text, but no code to run."""
    lowered = lower(command, solution, target, name, RocdlWave)
    text = lowered.wave.module(lowered.contract, lowered.lds_bytes)
    assembly, code_object = "", b""
    if compiler.is_installed():
        with trace.range("mlir"), compiler.parsed(text, f"the MLIR of {name}") as module:
            listing = compiler.compiled(module, target, "asm")["kernels"]
            assembly = compiler.assembly(listing, target)
            code_object = compiler.compiled(module, target, "co")["kernels"]
    return Generated(
        command,
        solution,
        target.arch,
        "rocdl",
        lowered.contract,
        assembly,
        code_object,
        lowered.passes,
        text,
    )
