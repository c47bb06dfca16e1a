"""Runs MLIR and LLVM, from the `[mlir]` extra."""

from __future__ import annotations

import importlib.util
import re

from rocroller.errors import InternalError
from rocroller.target import Target


def is_installed() -> bool:
    return importlib.util.find_spec("flydsl") is not None


def to_assembly(text: str, target: Target) -> str:
    """AMDGPU assembly for a module of ours."""
    from flydsl._mlir import ir
    from flydsl._mlir.dialects import gpu
    from flydsl._mlir.passmanager import PassManager

    wave64 = "true" if target.wave_size == 64 else "false"
    # The assembler is older than MLIR's LLVM: it lacks 16-bit register names and `instprefsize`.
    features = ",".join(["-real-true16", *(f"+{name[:-1]}" for name in target.features)])
    options = f"chip={target.name} O=3 wave64={wave64} abi=500 features={features}"
    attach = f"rocdl-attach-target{{{options}}}"
    try:
        with ir.Context():
            module = ir.Module.parse(text)
            PassManager.parse(f"builtin.module({attach},gpu-module-to-binary{{format=isa}})").run(
                module.operation
            )
            listing = gpu.ObjectAttr(
                module.body.operations[0].attributes["objects"][0]
            ).object.decode()
    except ir.MLIRError as error:
        raise InternalError(
            f"MLIR refused the generated module: {' '.join(str(error).split()):.600}"
        ) from None
    listing = re.sub(r".*\.amdhsa_inst_pref_size.*\n", "", listing)
    # MLIR's triple has "unknown" where the assembler's and the runtime's has nothing.
    return re.sub(
        r"amdgcn-amd-amdhsa-unknown-[\w:+-]+", f"amdgcn-amd-amdhsa--{target.arch}", listing
    )
