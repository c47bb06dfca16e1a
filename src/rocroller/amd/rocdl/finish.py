"""From a Wave's operations to a code object, through MLIR and LLVM."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

from rocroller import trace
from rocroller.amd.rocdl import compiler, hazards
from rocroller.amd.rocdl.emit import RocdlWave
from rocroller.contract import Contract
from rocroller.errors import OutOfRegistersError
from rocroller.toolchain.assembler import assemble_true16

# A vector instruction after a loop over the lanes, and before the mask of lanes is restored.
_LOST_SPILL = re.compile(
    r"(?:s_xor_b\d+ exec|wrexec).*\n\s*s_cbranch_execnz .*\n"
    r"(?:(?!.*\bexec).*\n)*?\s*(?:scratch_|buffer_|v_(?!readlane|writelane))"
)


class RocdlCode(NamedTuple):
    assembly: str
    code_object: bytes
    mlir: str


def finish(wave: RocdlWave, contract: Contract, lds_bytes: int) -> RocdlCode:
    """Without the `[mlir]` extra the kernel has its MLIR, but no code to run."""
    text, target = wave.module(contract, lds_bytes), wave.target
    if not compiler.is_installed():
        return RocdlCode("", b"", text)
    with trace.range("mlir"), compiler.parsed(text, f"the MLIR of {contract.name}") as module:
        assembly = compiler.assembly(compiler.compiled(module, target, "asm")["kernels"], target)
        if _LOST_SPILL.search(assembly):
            raise OutOfRegistersError(
                f"{contract.name} needs so many registers that LLVM spills one while no lane is "
                "active, and loses it; use a smaller tile"
            )
        budget = target.register_budget(math.prod(wave.block))
        mended = hazards.with_spare_vgpr(hazards.padded(assembly, target), budget)
        if mended != assembly:
            return RocdlCode(mended, assemble_true16(mended, target.arch), text)
        return RocdlCode(assembly, compiler.compiled(module, target, "co")["kernels"], text)
