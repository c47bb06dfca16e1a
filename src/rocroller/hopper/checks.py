"""What cannot be built for Hopper, refused before any code is made."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import fields

from rocroller.dtypes import bf8, bf16, e8m0, f16, f32, fp8, i8, i32, u8
from rocroller.errors import Error, UnsupportedError
from rocroller.hopper.plan import HopperPlan
from rocroller.hopper.registers import REGISTERS
from rocroller.hopper.tiling import ROWS
from rocroller.program.dots import DotLoop, needed_types
from rocroller.program.ir import Program
from rocroller.solution.solution import Solution
from rocroller.target import Target, check_fp8_encoding

# Types that can meet in a product, and its accumulator.
_FAMILIES = (({f16}, f32), ({bf16}, f32), ({fp8, bf8}, f32), ({i8, u8}, i32), ({f32}, f32))
_PRODUCT_FIELDS = {"tile", "waves", "instruction", "stages", "ping_pong", "store_lds", "cluster"}
_PRODUCT_FIELDS |= {"pad_a", "pad_b", "fixed_order"}
_ORDER_FIELDS = {"launch_next", "group_axis", "group_size", "persistent", "workgroups"}
_SCHEDULE_FIELDS = _ORDER_FIELDS | {"split_in_cluster", "split_k", "stream_k"}
FIELDS_WITHOUT_DOTS = _ORDER_FIELDS | {"tile", "waves", "split_k", "split_in_cluster"}
FIELDS_WITHOUT_DOTS |= {"fixed_order"}


def check_types(program: Program, dots: DotLoop | None, target: Target) -> None:
    """Refuse what the chip has no instructions for."""
    for dtype, name in needed_types(program, dots).items():
        if dtype.bits < 8 or dtype is e8m0:
            raise Error(f"{dtype} can only feed a matrix product; make it with rr.quantize")
        check_fp8_encoding(target, name, dtype)
    if any(tensor.blocking for tensor in program.tensors):
        raise UnsupportedError(f"{target.name} takes no pre-shuffled operand; pass a plain one")
    if dots:
        if dots.types.scaled_depth and dots.opening:
            raise UnsupportedError(
                f"{target.name} cannot add block-scaled products of two depths; compile two kernels"
            )
        for factor in dots.all_factors:
            tensor = factor.window.tensor
            if tensor.dtype.bits < 8 and factor.window.contiguous != dots.depth_axis:
                raise UnsupportedError(
                    f"{target.name} dequantises {tensor.name} ({tensor.dtype}) only if it is "
                    "packed along K; transpose it"
                )
        if not all(x.is_mx for x in dots.all_factors) and all(
            x.dequantised for x in dots.all_factors
        ):
            raise UnsupportedError(
                f"{target.name} takes blocks of 16 or E4M3 scales only on weights; make both "
                "sides MX, or keep one in f16 or bf16"
            )
        a, b, accumulator, _, scaled_depth, _ = dots.types
        accumulator = a.wide if scaled_depth else accumulator
        if not any({a, b} <= types and accumulator is wide for types, wide in _FAMILIES):
            raise UnsupportedError(
                f"{target.name} cannot multiply {a} × {b} summed in {accumulator}; use one of "
                "f16, bf16, f32, fp8 with bf8, or int8"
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
    if plan.quantises:
        _check_quantising(plan)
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
    shape = {plan.row_axis: ROWS, plan.column_axis: plan.columns, plan.k: plan.depth}
    if given and (
        given != tuple(shape[axis] for axis in plan.tile) or not plan.is_width(plan.columns)
    ):
        raise Error(
            f"no wgmma of shape {given} takes these operands; use 64×N×{plan.depth} or "
            f"N×64×{plan.depth}, with N a multiple of 16 up to 256"
        )
    uneven = any(plan.tile[axis] % (plan.waves.get(axis, 1) * shape[axis]) for axis in plan.tile)
    if uneven or not plan.is_width(plan.columns):
        raise Error(
            f"tile {tile} over waves={waves} is not made of whole wgmma instructions; give "
            f"each warpgroup a multiple of 64×16×{plan.depth} or 16×64×{plan.depth}"
        )


def _check_quantising(plan: HopperPlan) -> None:
    solution, n, program = plan.solution, plan.axes[1], plan.dots.program
    if any(window.tensor.dtype.group > 2 for window in program.packed_stores):
        raise UnsupportedError(
            f"{plan.target.name} cannot store 6-bit codes after a product; return the product, and "
            "call rr.quantize on that"
        )
    block = max((each.block for each in program.block_reductions), default=1)
    if plan.column_axis != n or plan.warpgroup_tile[n] % block:
        raise Error(f"to quantise a product, give each warpgroup a multiple of 64×{block} results")
    if solution.ping_pong or solution.split_in_cluster or solution.store_lds:
        raise Error("a product that is quantised takes no ping_pong, split_in_cluster or store_lds")


def check_cluster(solution: Solution, size: int, target: Target) -> None:
    if size > (most := target.largest_cluster):
        raise Error(f"a cluster of {size} workgroups is too large; use {most} at most")
    if solution.split_in_cluster and solution.split_k == 1:
        raise Error("split_in_cluster needs a split; set split_k too")


def _check_schedule(plan: HopperPlan) -> None:
    solution = plan.solution
    check_cluster(solution, plan.cluster_size, plan.target)
    if solution.ping_pong and not solution.persistent:
        raise Error("ping_pong alternates between a workgroup's tiles; set persistent too")
    for operand in plan.operands.values():
        if operand.multicast > 1 and (
            plan.copies or not operand.by_tma or operand.layout.lines % (8 * operand.multicast)
        ):
            raise Error(
                f"cluster={solution.cluster} cannot share {operand.window.tensor.name}; that needs "
                "operands that TMA can load, in parts of 8 lines, so use cluster=(1, 1)"
            )
