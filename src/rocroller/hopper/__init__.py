"""The back end for NVIDIA Hopper: PTX text, which the CUDA driver compiles."""

from __future__ import annotations

import math
from dataclasses import replace

from rocroller.compute.statements import lower_direct
from rocroller.contract import Contract, shape_predicates
from rocroller.generated import Code
from rocroller.hopper.chain.pipeline import write_chain
from rocroller.hopper.chain.plan import HopperChainPlan
from rocroller.hopper.checks import (
    FIELDS_WITHOUT_DOTS,
    block_of,
    check_cluster,
    check_fields,
    check_types,
)
from rocroller.hopper.cluster_team import ClusterTeam
from rocroller.hopper.machine import PtxMachine
from rocroller.hopper.padding import with_padding
from rocroller.hopper.pipeline import write_pipeline
from rocroller.hopper.plan import HopperPlan
from rocroller.hopper.ptx import Ptx
from rocroller.program.chains import chain_of
from rocroller.program.dots import dot_loop_on
from rocroller.program.ir import Program
from rocroller.solution import Solution
from rocroller.target import Target

__all__ = ["generate"]


def generate(program: Program, solution: Solution, target: Target, name: str) -> Code:
    """One kernel. Its code object is its PTX."""
    ptx, chain = Ptx(name), chain_of(program)
    dots = None if chain else dot_loop_on(target, program)
    check_types(program, dots, target)
    if chain:
        contract = write_chain(ptx, HopperChainPlan(chain, solution, target))
    elif dots:
        contract = write_pipeline(ptx, HopperPlan(with_padding(dots, solution), solution, target))
    else:
        contract = _write_direct(ptx, program, solution, target)
    contract = replace(contract, predicates=(*shape_predicates(program), *contract.predicates))
    text = ptx.text(repr(solution))
    return Code(contract, text, text.encode())


def _write_direct(ptx: Ptx, program: Program, solution: Solution, target: Target) -> Contract:
    check_fields(solution, FIELDS_WITHOUT_DOTS, f"without a product on {target.name}")
    block = block_of(solution, math.prod(solution.waves) * target.wave_size)
    machine = PtxMachine(ptx, block)
    team = None
    if solution.split_in_cluster:
        check_cluster(solution, solution.split_k, target)
        team = ClusterTeam(machine, solution.split_k)
    machine.await_earlier_kernels(solution)
    direct = lower_direct(machine, program, solution, target, team)
    return ptx.contract(
        direct.grid,
        block,
        direct.predicates,
        dynamic_lds=direct.lds_bytes,
        workspace_bytes=direct.workspace_bytes,
        launch_parameters=direct.work.launch_parameters,
    )
