"""Operands that TMA cannot load, copied to the workspace with aligned lines before any product.

The copy is cut in slices, which workgroups claim from a counter. A workgroup then waits only for
slices that others have claimed, and those others are running, so no launch can hang.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rocroller import expr
from rocroller.command import Tensor
from rocroller.contract import COUNTER_BYTES, WORKSPACE_ADDRESS, Predicate
from rocroller.errors import Error
from rocroller.expr import Int, ceil_div
from rocroller.hopper.machine import WARP, PtxMachine
from rocroller.hopper.memory import GlobalAccess
from rocroller.hopper.staging import LINE_BYTES, PIECE, has_tensor_map
from rocroller.program.dots import DotLoop, Factor
from rocroller.program.runs import Run
from rocroller.program.values import Span, Window
from rocroller.solution import Solution

COUNTERS = 2  # the workspace's last
_CLAIMED, _FINISHED = COUNTER_BYTES - 8, COUNTER_BYTES - 4
_INCREMENT = "atom.relaxed.gpu.global.inc.u32"
_PATCH_LINES, _PATCH_ELEMENTS = 8, 8  # that each lane of a warp has on their way at once


@dataclass(frozen=True)
class Padded(Tensor):
    """The copy of `source` that starts so many bytes into the workspace.

    Its lines start where the caches' do, so that no box straddles two of those.
    """

    source: Tensor | None = None
    start: Int = 0

    @property
    def address(self) -> Int:
        return ceil_div(WORKSPACE_ADDRESS + self.start, LINE_BYTES) * LINE_BYTES

    @property
    def outer_axes(self) -> list[str]:
        """The fastest first."""
        return [axis for axis in reversed(self.axes) if axis != self.unit]

    @property
    def end(self) -> Int:
        return self.start + self.dtype.bytes_for(self._elements(self.outer_axes)) + LINE_BYTES

    def stride(self, axis: str) -> Int:
        if axis not in self.outer_axes:
            return super().stride(axis)
        return self._elements(self.outer_axes[: self.outer_axes.index(axis)])

    def _elements(self, outer: Sequence[str]) -> Int:
        step = LINE_BYTES * 8 // self.dtype.bits
        line = ceil_div(self.size(str(self.unit)), step) * step
        return functools.reduce(operator.mul, map(self.size, outer), line)


def can_pad(factor: Factor, depth_axis: str) -> bool:
    """Whether all that keeps TMA from an operand is its alignment."""
    window, tensor = factor.window, factor.window.tensor
    if tensor.align == PIECE or factor.dequantised:
        return False
    lies_right = tensor.dtype.bits == 16 or window.contiguous == depth_axis
    return lies_right and has_tensor_map(replace(window, tensor=replace(tensor, align=PIECE)))


def with_padding(dots: DotLoop, solution: Solution) -> DotLoop:
    """The loop, reading copies of the operands that the Solution pads."""
    loops = [dots, dots.opening.dots] if dots.opening else [dots]
    start: Int = COUNTER_BYTES
    copies: dict[Tensor, Padded] = {}
    changes: dict[Factor, Factor] = {}
    for side, field in enumerate(("pad_a", "pad_b")):
        if not getattr(solution, field):
            continue
        own = [x for loop in loops for x in loop.factors(side) if can_pad(x, dots.depth_axis)]
        if not own:
            raise Error(f"{field} needs an operand that only lacks alignment; leave it out")
        for factor in own:
            old = factor.window.tensor
            if old not in copies:
                fields = old.name, old.dtype, old.axes, old.unit, PIECE, None, old.sizes
                copies[old] = Padded(*fields, source=old, start=start)
                start = copies[old].end
            changes[factor] = factor._replace(window=replace(factor.window, tensor=copies[old]))
    return dots.with_factors(lambda factor: changes.get(factor, factor)) if changes else dots


def copies_of(dots: DotLoop) -> list[Padded]:
    factors = [*dots.all_factors, *(dots.opening.dots.all_factors if dots.opening else ())]
    tensors = dict.fromkeys(factor.window.tensor for factor in factors)
    return [tensor for tensor in tensors if isinstance(tensor, Padded)]


def write_copies(
    machine: PtxMachine, copies: Sequence[Padded], grid: Int, compute_units: int
) -> list[Predicate]:
    """For all threads, before any uses shared memory. Both counters end at zero."""
    ptx, is_first = machine.ptx, expr.less(machine.thread, 1)
    slices = machine.host("slices", expr.maximum(expr.minimum(grid, compute_units), 1))
    last = machine.host("last_claim", slices + grid - 1)
    ptx.comment("pad the operands")
    claim, bound = ptx.op("mov.b32", 0), ptx.operand(last)
    claimed, finished = map(machine.in_workspace, (_CLAIMED, _FINISHED))
    ptx.emit(_INCREMENT, claim, claimed, bound, when=is_first)
    ptx.place(again := ptx.label("claim"))
    ptx.emit("st.shared.b32", ptx.at(machine.shared), claim, when=is_first)
    machine.barrier()
    own = ptx.index("ld.shared.b32", ptx.at(machine.shared))
    with ptx.when(expr.less(own, slices)):
        # Small operands go to different warps, so that their loads are on their way together.
        warp, warps = machine.wave * slices + own, slices * (machine.threads // WARP)
        for copy in copies:
            _copy_patches(machine, copy, machine.materialize(warp), warps)
            warp = (warp + (warps - _patches(copy)[-1] % warps)) % warps
        ptx.emit(_INCREMENT, claim, claimed, bound, when=is_first)
        ptx.emit("fence.proxy.async.global")
        machine.barrier()
        ptx.emit("red.release.gpu.global.inc.u32", finished, bound, when=is_first)
        ptx.emit("bra.uni", again)
    with ptx.when(expr.less(machine.wave, 1)):
        machine.await_arrivals(_FINISHED, slices)
        ptx.emit(_INCREMENT, claim, finished, bound, when=is_first)
    machine.barrier()
    ptx.emit("fence.proxy.async")
    return [Predicate(expr.less(_patches(x)[-1], 2**30), f"a smaller {x.name}") for x in copies]


def _patches(copy: Padded) -> list[Int]:
    """How many there are along a line, in a matrix, and in all."""
    extents = [WARP * _PATCH_ELEMENTS, _PATCH_LINES, 1]
    sizes = map(copy.size, [str(copy.unit), *copy.outer_axes])
    return list(itertools.accumulate(map(ceil_div, sizes, extents), operator.mul))


def _copy_patches(machine: PtxMachine, copy: Padded, first: Int, step: Int) -> None:
    """Warps take patches in turn. Lanes load single elements, and store whole words."""
    assert copy.source and copy.unit
    ptx, along, (across, *batch) = machine.ptx, copy.unit, copy.outer_axes
    in_line, in_matrix, *_ = counts = _patches(copy)
    per_word = 32 // copy.dtype.bits
    with ptx.loop("patch", expr.maximum(counts[-1] + step - 1 - first, 0) // step) as turn:
        patch = machine.materialize(first + turn * step)
        column = patch % in_line * (WARP * _PATCH_ELEMENTS) + machine.lane * per_word
        corner = {along: column, across: patch % in_matrix // in_line * _PATCH_LINES}
        corner = {axis: machine.materialize(x) for axis, x in corner.items()}
        at = {axis: Span(axis, 1, 0, copy.size(axis)) for axis in corner}
        subscripts = tuple(patch // in_matrix if x in batch else at[x] for x in copy.axes)
        source, target = (
            GlobalAccess(ptx, Window(tensor, subscripts), corner, lambda x: x, ())
            for tensor in (copy.source, copy)
        )
        runs = [
            Run({along: offset, across: line}, along, per_word)
            for line in range(_PATCH_LINES)
            for offset in range(0, WARP * _PATCH_ELEMENTS, WARP * per_word)
        ]
        for run, elements in [(run, source.load(run)) for run in runs]:
            target.store(run, elements)
