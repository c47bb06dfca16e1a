"""Whether a Solution can compute a Program on an AMD chip, checked before any code is made."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from rocroller import logs
from rocroller.command.node import in_order
from rocroller.command.product import ProductTypes
from rocroller.dtypes import bf16, e8m0
from rocroller.errors import Error, UnsupportedError
from rocroller.expr import ceil_div
from rocroller.program.dots import DotLoop, Factor, lacks_mx, needed_types
from rocroller.program.ir import Program, roots_of
from rocroller.program.values import Window
from rocroller.solution.solution import LOAD_PATHS, STRAIGHT_TO_LDS, Solution, loops_over_tiles
from rocroller.target import CHIPS, MatrixInstruction, Target, check_fp8_encoding
from rocroller.target.record import BANK_REGISTERS

MAX_THREADS = 1024
MAX_TILE_INSTRUCTIONS = 4096  # matrix instructions of one wave for one K tile
LEAST_DEQUANTISED = 8  # adjacent codes of one lane, so that they are whole bytes
KEPT_OFFSETS = 24  # with more accesses than this, their offsets are recomputed to save registers
_LONGEST_TILE = 2**16 - 1  # along either axis of a tensor load
_HOPPER_FIELDS = ("cluster", "split_in_cluster", "launch_next", "pad_a", "pad_b")
_FIELDS_WITHOUT_DOTS = {"tile", "waves", "workgroup_size", "scheduler", "persistent", "workgroups"}
_FIELDS_WITHOUT_DOTS |= {"group_axis", "group_size", "xcds", "split_k", "fixed_order"}


def fit(program: Program, dots: DotLoop | None, solution: Solution, target: Target) -> Solution:
    """`solution`, with any load path that cannot serve its tensor changed to one that can."""
    _check_types(program, dots, target)
    if foreign := [name for name in solution.changed() if name in _HOPPER_FIELDS]:
        raise Error(f"{foreign[0]} is for Hopper, not {target.name}; leave it out")
    count = threads(dots, solution, target)
    if count > MAX_THREADS:
        raise Error(f"a workgroup of {count} threads is over the limit of 1024; use fewer waves")
    if dots is None:
        if unused := [name for name in solution.changed() if name not in _FIELDS_WITHOUT_DOTS]:
            raise Error(f"{unused[0]} is for a matrix product, and there is none; leave it out")
        return solution
    loops = loops_over_tiles(solution)
    if solution.overlap_tiles and (not loops or solution.store_lds or solution.k_waves > 1):
        raise Error(
            "overlapping tiles needs persistent tiles or stream-K, and an epilogue that leaves LDS "
            "alone; use no store through LDS and no waves along k"
        )
    if solution.prefetch_vectors and solution.store_lds:
        raise Error("prefetch_vectors conflicts with store_lds; keep one of them")
    if solution.deferred_stores and not solution.overlap_tiles:
        raise Error("deferred_stores are made during the next tile; set overlap_tiles too")
    if solution.overlap_tiles and dots.opening:
        raise Error("products of two depths cannot overlap their tiles; leave overlap_tiles out")
    if solution.k_waves > 1 and dots.opening and not dots.opening.only_scales:
        raise Error("this function of the second product needs its whole sum; use k_waves=1")
    eight_waves = count == 8 * target.wave_size
    if solution.ping_pong and (not eight_waves or solution.stages < 2 or solution.lds_prefetch):
        raise Error(
            "ping-pong needs 8 waves, 2 or more LDS buffers and no early LDS reads; use those"
        )
    if solution.workgroup_size and math.prod(solution.workgroup_size) != count:
        raise Error(
            f"workgroup_size {solution.workgroup_size} does not hold the Solution's waves, which "
            f"are {count} threads; change one to match the other"
        )
    instruction = matrix_instruction(dots.types, solution, target)
    _check_tile(dots, solution, instruction, target)
    for side in (0, 1):
        for factor in dots.factors(side):
            _check_factor(factor, side, solution, instruction, target)
            for role, window in factor.windows.items():
                solution = _with_usable_path(solution, path_field(role, side), window, dots, target)
    return solution


def most_lane_results(target: Target) -> int:
    """Registers of accumulators. Where there are several banks, half are left for the operands."""
    return max(target.vector_registers // 2, BANK_REGISTERS)


def load_paths(target: Target) -> list[str]:
    """Those of a Solution that the chip has."""
    has = {
        "direct": target.direct_load_bytes or "async_loads" in target.traits,
        "tensor": "tensor_loads" in target.traits,
    }
    return [path for path in LOAD_PATHS if has.get(path, True)]


def path_field(role: str, side: int) -> str:
    """The field of a Solution that says how a tensor is loaded. Zero points go as scales do."""
    return f"load_{'' if role == 'data' else 'scale_'}{'ab'[side]}"


def moves_elements_singly(window: Window) -> bool:
    """Whether it is contiguous along a group's rows, which start anywhere and may be gathered."""
    return window.ragged == window.contiguous


def threads(dots: DotLoop | None, solution: Solution, target: Target) -> int:
    if solution.workgroup_size and not dots:
        return math.prod(solution.workgroup_size)
    return math.prod(solution.waves) * solution.k_waves * target.wave_size


def candidates(
    types: ProductTypes, target: Target, swapped: bool = False
) -> list[MatrixInstruction]:
    """The chip's instructions for a product, the fastest first; among equals, 16×16."""
    if lacks_mx(types, target):
        types = ProductTypes(bf16, bf16, types.accumulator, is_scaled=False)
    a, b, accumulator, scaled, scaled_depth, (depth, *scales) = types
    if scaled_depth:  # each block has a sum of its own
        accumulator = a.wide
    wanted = (b, a, accumulator) if swapped else (a, b, accumulator)

    def offered(chip: Target) -> list[MatrixInstruction]:
        usable = (
            i for i in chip.instructions if (i.scaled or not scaled) and scaled_depth % i.k == 0
        )
        return [i for i in usable if (i.a, i.b, i.accumulator) == wanted]

    if found := offered(target):
        scales = scales[:: -1 if swapped else 1]
        found = [i.with_scales(depth, *scales) if i.takes_whole_scales else i for i in found]
        return sorted(found, key=lambda i: (i.cycles / (i.size**2 * i.k), i.size))
    what = f"{'scaled ' if scaled else ''}{a} × {b} into {accumulator}"
    what += f" with a scale for each {scaled_depth} along K" if scaled_depth else ""
    others = [name for name, chip in CHIPS.items() if offered(chip)]
    if not others:
        raise Error(f"no matrix instruction multiplies {what}; convert the operands to one type")
    raise UnsupportedError(
        f"{target.name} has no matrix instruction for {what}; these do: {', '.join(others)}"
    )


def matrix_instruction(
    types: ProductTypes, solution: Solution, target: Target, swapped: bool = False
) -> MatrixInstruction:
    """The Solution's instruction. `swapped` takes the form whose first operand is B."""
    offered = candidates(types, target, swapped)
    if solution.instruction is None:
        return next((i for i in offered if not _misfit(solution, i)), offered[0])
    for instruction in offered:
        if instruction.shape == solution.instruction:
            return instruction
    raise Error(
        f"{target.name} has no {_shape(solution.instruction)} matrix instruction for "
        f"{types.a} × {types.b}; "
        f"use {' or '.join(_shape(i.shape) for i in offered)}"
    )


def _shape(sizes: tuple[int, ...]) -> str:
    return "x".join(map(str, sizes))


def _check_types(program: Program, dots: DotLoop | None, target: Target) -> None:
    for dtype, name in needed_types(program, dots).items():
        check_fp8_encoding(target, name, dtype)
    for node in in_order(roots_of(program.stores)):
        if node.op != "encode" and (node.dtype.bits < 8 or node.dtype is e8m0):
            raise Error(f"{node.dtype} can only feed a matrix product; make it with rr.quantize")


def _misfit(solution: Solution, instruction: MatrixInstruction) -> str:
    waves = (*solution.waves, solution.k_waves)
    for axis, extent, count, size in zip(
        "mnk", solution.tile, waves, instruction.shape, strict=True
    ):
        if extent % (count * size):
            return (
                f"the tile's {axis} ({extent}) must be a multiple of {count * size}: {count} "
                f"wave(s) of the {_shape(instruction.shape)} matrix instruction"
            )
    return ""


def _check_tile(
    dots: DotLoop, solution: Solution, instruction: MatrixInstruction, target: Target
) -> None:
    if reason := _misfit(solution, instruction):
        raise Error(reason)
    m, n, k = solution.tile
    results = m * n // math.prod(solution.waves)
    registers = (
        len(dots.results) * results * instruction.accumulator.bits // (32 * target.wave_size)
    )
    if registers > (most := most_lane_results(target)):
        raise Error(
            f"a {m}x{n} tile on {_shape(solution.waves)} waves needs {registers} accumulator "
            f"registers, over the limit of {most}; use more waves or a smaller tile"
        )
    count = (
        len(dots.dots) * results // instruction.size**2 * k // (instruction.k * solution.k_waves)
    )
    if count > MAX_TILE_INSTRUCTIONS:
        raise Error(
            f"a {_shape(solution.tile)} tile is {count} matrix instructions for each wave, "
            f"over the limit of {MAX_TILE_INSTRUCTIONS}; use a smaller k"
        )


def lane_groups(instruction: MatrixInstruction, target: Target) -> int:
    """Groups of lanes that hold different k of an operand."""
    return instruction.k_groups or target.wave_size // instruction.size


def takes_whole_blocks(extent: Any, waves: Any, block: int, is_rows: bool) -> Any:
    """Whether a tile, and each wave's part, is either whole blocks of scales or inside one.

    A wave's rows take turns in powers of two, so only such blocks of rows can share a wave.
    """
    part = extent / waves
    spans_blocks = (part % block == 0) & (not is_rows or block.bit_count() == 1)
    return ((extent % block == 0) | (block % extent == 0)) & (spans_blocks | (block % part == 0))


def _check_factor(
    factor: Factor, side: int, solution: Solution, instruction: MatrixInstruction, target: Target
) -> None:
    tensor, (rows, depth), k = factor.window.tensor, factor.block, solution.tile[2]
    if factor.dequantised:
        if tensor.dtype.bits < 8 and tensor.unit != tensor.axes[-1]:
            raise UnsupportedError(
                f"{target.name} dequantises {tensor.name} ({tensor.dtype}) only if it is packed "
                "along K; transpose it"
            )
        step = LEAST_DEQUANTISED * lane_groups(instruction, target) * solution.k_waves
        if k % step:
            raise Error(f"to dequantise {tensor.name}, the tile's k must be a multiple of {step}")
    fits_rows = takes_whole_blocks(solution.tile[side], solution.waves[side], rows, is_rows=True)
    fits_depth = takes_whole_blocks(k, solution.k_waves, depth, is_rows=False)
    if isinstance(factor.scale, Window) and not (fits_rows and fits_depth):
        raise Error(
            f"{tensor.name} has a scale for each {rows}x{depth} block, and a "
            f"{_shape(solution.tile)} tile or its waves cut across those; give each wave whole "
            "blocks, or an even part of one"
        )


def _with_usable_path(
    solution: Solution, field: str, window: Window, dots: DotLoop, target: Target
) -> Solution:
    tensor, blocking, k = window.tensor, window.tensor.blocking, dots.depth_axis
    sizes = {a: ceil_div(dots.tile[a], window.block(window.dimension(a))) for a in window.axes}
    depth, (extent,) = sizes.pop(k), sizes.values()
    if blocking and (extent % blocking.rows or depth % blocking.k):
        raise Error(
            f"{tensor.name} is pre-shuffled in blocks of {blocking.rows}x{blocking.k}, which must "
            f"divide its {extent}x{depth} part of the tile; use a larger tile"
        )
    path, reason = getattr(solution, field), ""
    is_transposed = window.contiguous != k
    line_bits = (
        extent if is_transposed else depth * (blocking.rows if blocking else 1)
    ) * tensor.dtype.bits
    if path not in load_paths(target):
        what = "tensor loads" if path == "tensor" else "loads that write LDS"
        raise UnsupportedError(f"{target.name} has no {what}; load through registers")
    is_straight = path in STRAIGHT_TO_LDS
    is_copied = path == "tensor" or (is_straight and "async_loads" in target.traits)
    is_narrow = tensor.align < 4 or (moves_elements_singly(window) and tensor.dtype.bits < 32)
    if is_straight and (is_narrow or line_bits % 32):
        reason = "loads that write LDS need rows of whole, aligned dwords"
    elif is_copied and moves_elements_singly(window):
        reason = "a group's rows start anywhere in a line"
    elif is_copied and window.gathered:
        reason = "only buffer loads gather rows"
    elif path == "tensor" and (blocking or max(line_bits // 8, extent, depth) > _LONGEST_TILE):
        reason = "tensor loads take plain tiles, with lines of under 64 KiB"
    elif is_straight and is_transposed and tensor.dtype.bits == 6:
        reason = "6-bit elements need padding in LDS to be transposed"
    elif path == "registers" and is_transposed and tensor.dtype.bits < 8:
        reason = "only LDS can transpose elements smaller than a byte"
    if not reason:
        return solution
    logs.notice(f"{tensor.name} goes through registers and LDS: {reason}")
    return replace(solution, **{field: "lds"})  # type: ignore[arg-type]
