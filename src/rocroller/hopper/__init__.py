"""The back end for NVIDIA Hopper: PTX text, which the CUDA driver compiles."""

from __future__ import annotations

from dataclasses import replace

from rocroller.command import Command
from rocroller.command.expand import expand
from rocroller.contract import shape_predicates
from rocroller.generated import Generated
from rocroller.hopper.checks import check_types
from rocroller.hopper.elementwise import write_elementwise
from rocroller.hopper.gemm import write_gemm
from rocroller.hopper.ptx import Ptx
from rocroller.solution import Solution
from rocroller.target import Target

__all__ = ["generate"]


def generate(command: Command, solution: Solution, target: Target, name: str) -> Generated:
    """One kernel. Its code object is its PTX."""
    check_types(command, target)
    ptx, write = Ptx(name), write_gemm if command.product else write_elementwise
    contract = write(ptx, expand(command), solution, target)
    contract = replace(contract, predicates=(*shape_predicates(command), *contract.predicates))
    text = ptx.text(repr(solution))
    return Generated(command, solution, target.arch, "ptx", contract, text, text.encode())
