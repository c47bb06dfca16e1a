"""What cannot be built for Hopper, refused before any code is made."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import fields

from rocroller.command import Command
from rocroller.dtypes import FP8_TYPES, bf8, bf16, e8m0, f16, f32, fp8, i8, i32, u8
from rocroller.errors import Error, UnsupportedError
from rocroller.hopper.plan import HopperPlan
from rocroller.hopper.tiling import REGISTERS, ROWS
from rocroller.solution.solution import Solution
from rocroller.target import Target

MAX_CLUSTER = 8

# Types that can meet in a product, and its accumulator.
_FAMILIES = (({f16}, f32), ({bf16}, f32), ({fp8, bf8}, f32), ({i8, u8}, i32), ({f32}, f32))
_PRODUCT_FIELDS = {"tile", "waves", "instruction", "stages", "ping_pong", "store_lds", "cluster"}
_SCHEDULE_FIELDS = {
    "launch_next",
    "split_in_cluster",
    "group_axis",
    "group_size",
    "split_k",
    "stream_k",
    "persistent",
    "workgroups",
}


def check_types(command: Command, target: Target) -> None:
    """Refuse what the chip has no instructions for."""
    for argument in (*command.arguments, *command.nodes):
        dtype = argument.dtype
        if dtype.bits < 8 or dtype is e8m0:
            raise UnsupportedError(f"{target.name} has no {dtype}; use fp8, or arch='gfx950'")
        if dtype in FP8_TYPES and dtype not in target.fp8_types:
            raise UnsupportedError(f"{target.name} has OCP fp8 and bf8, not {dtype}; convert it")
    if product := command.product:
        a, b = product.a.tensor, product.b.tensor
        if a.blocking or b.blocking:
            raise UnsupportedError(f"{target.name} takes no pre-shuffled operand; pass a plain one")
        if not any(
            {a.dtype, b.dtype} <= types and product.dtype is wide for types, wide in _FAMILIES
        ):
            raise UnsupportedError(
                f"{target.name} cannot multiply {a.dtype} × {b.dtype} summed in "
                f"{product.dtype}; use one of f16, bf16, f32, fp8 with bf8, or int8"
            )


def check_fields(solution: Solution, used: Iterable[str], where: str) -> None:
    """Refuse a Solution that sets any field but those `used`."""
    for field in fields(solution):
        value = getattr(solution, field.name)
        if field.name not in (*used, "workgroup_size") and value != field.default:
            raise Error(f"{field.name}={value!r} has no meaning {where}; leave it out")


def block_of(solution: Solution, threads: int) -> tuple[int, int, int]:
    """The launch's workgroup in three dimensions."""
    given = solution.workgroup_size or (threads,)
    x, y, z = (*given, 1, 1)[:3]
    if x * y * z != threads or z > 64:
        raise Error(
            f"workgroup_size {given} does not fit waves={solution.waves}; give {threads} threads, "
            "at most 64 of them along z"
        )
    return x, y, z


def check_plan(plan: HopperPlan) -> None:
    check_fields(plan.solution, _PRODUCT_FIELDS | _SCHEDULE_FIELDS, f"on {plan.target.name}")
    check_shape(plan)
    _check_schedule(plan)
    solution = plan.solution
    if solution.store_lds and not plan.staged_outputs:
        raise Error(
            "store_lds needs an output of at most 32 bits, aligned to 16 bytes; leave it out"
        )
    if (needed := plan.loop_registers) > plan.accumulator_registers:
        raise Error(
            f"tile {solution.tile} needs {needed} registers a thread for its sums, and "
            f"{plan.accumulator_registers} are free; use a smaller tile, such as 128×128"
        )
    if plan.shared_bytes > plan.target.lds_bytes:
        raise Error(
            f"{solution.stages} stages of tile {solution.tile} need {plan.shared_bytes} bytes "
            f"of shared memory, over {plan.target.lds_bytes}; use fewer or a smaller tile"
        )


def check_shape(plan: HopperPlan) -> None:
    tile, waves, given = plan.solution.tile, plan.solution.waves, plan.solution.instruction
    if plan.consumers not in REGISTERS:
        raise Error(f"waves={waves} makes {plan.consumers} consumer warpgroups; use 1 to 4")
    shape = {plan.row_axis: ROWS, plan.column_axis: plan.columns, "k": plan.depth}
    if given and (given != tuple(shape[axis] for axis in "mnk") or not plan.is_width(plan.columns)):
        raise Error(
            f"no wgmma of shape {given} takes these operands; use 64×N×{plan.depth} or "
            f"N×64×{plan.depth}, with N a multiple of 16 up to 256"
        )
    uneven = any(plan.tile[axis] % (plan.waves.get(axis, 1) * shape[axis]) for axis in "mnk")
    if uneven or not plan.is_width(plan.columns):
        raise Error(
            f"tile {tile} over waves={waves} is not made of whole wgmma instructions; give "
            f"each warpgroup a multiple of 64×16×{plan.depth} or 16×64×{plan.depth}"
        )


def _check_schedule(plan: HopperPlan) -> None:
    solution = plan.solution
    if plan.cluster_size > MAX_CLUSTER:
        raise Error(
            f"a cluster of {plan.cluster_size} workgroups is too large; use {MAX_CLUSTER} at most"
        )
    if solution.split_in_cluster and solution.split_k == 1:
        raise Error("split_in_cluster needs a split; set split_k too")
    if solution.ping_pong and not solution.persistent:
        raise Error("ping_pong alternates between a workgroup's tiles; set persistent too")
    for side in plan.sides.values():
        if side.multicast > 1 and (plan.copies or side.layout.lines % (8 * side.multicast)):
            raise Error(
                f"cluster={solution.cluster} cannot share {side.tensor.name}; that needs "
                "operands that TMA can load, in parts of 8 lines, so use cluster=(1, 1)"
            )
