"""Dealing tiles to threads where no matrix instruction dictates it."""

from __future__ import annotations

import math
from collections.abc import Sequence

from rocroller.errors import Error
from rocroller.layout import REGISTER, THREAD, WORKGROUP, Digit, Layout, largest_power_of_two
from rocroller.program.ir import Program
from rocroller.program.values import axes_of

ACCESS_BITS = 128  # the widest load or store of one thread
MAX_THREAD_ELEMENTS = 1024
FIXED_LENGTH = 8  # neighbours in a row that a thread has in a fixed order, whatever their type
MAX_TEAM = 64  # workgroups that share one row
_BLOCK_LANES = 32  # the most threads that share a block: a wave of any chip has so many


def access_length(program: Program) -> int:
    """Elements that a thread should take at once: one whole access of the widest type.

    Adjacent threads then touch adjacent bytes of every tensor, in every instruction.
    """
    axes = _apart_from_fast_axis(program)
    windows = [window for window in program.windows if {*window.axes} & {*axes}]
    windows = [window for window in windows if window.is_elementwise]
    lengths = [window.access_length(axis) for window in windows for axis in axes]
    widest = max((window.tensor.dtype.bits for window in windows), default=32)
    return max(min(max(lengths, default=1), ACCESS_BITS // widest), _least_length(program))


def _least_length(program: Program) -> int:
    """With so many neighbours in a thread, it stores whole bytes, and a block stays in a wave."""
    groups = (window.tensor.dtype.group for window in program.packed_stores)
    return max([1, *groups, *(each.block // _BLOCK_LANES for each in program.block_reductions)])


def thread_layout(
    program: Program, threads: int, team: int = 1, fixed_axis: str | None = None
) -> Layout:
    """Threads lie along the fast axis, and those that it has no room for along the next.

    The workgroups of a `team` take turns along the axes that items are not dealt along.
    A `fixed_axis` stands for the fast one, and no tensor's type or layout changes how it is dealt.
    """
    members = {axis: 1 if axis in program.items else team for axis in program.extents}
    if any(program.extents[axis] % count for axis, count in members.items()):
        raise Error(f"{team} workgroups cannot share this tile; make its n and k multiples of that")
    extents = {axis: program.extents[axis] // count for axis, count in members.items()}
    along = (
        _apart(program, [fixed_axis, *extents]) if fixed_axis else _apart_from_fast_axis(program)
    )
    down = _apart(program, [axis for axis in extents if axis not in along])
    common = math.gcd(*(extents[axis] for axis in along)) or 1
    length = largest_power_of_two(common, FIXED_LENGTH if fixed_axis else access_length(program))
    height = math.gcd(*(extents[axis] for axis in down)) or 1
    # Shorter accesses are better than idle threads.
    while (
        not fixed_axis and length > _least_length(program) and common * height // length < threads
    ):
        length //= 2
    width = math.gcd(common // length, threads)
    lines = math.gcd(height, threads // width)
    lowest: dict[str, tuple[Digit, ...]] = {}
    lowest |= dict.fromkeys(along, (Digit(REGISTER, length), Digit(THREAD, width)))
    lowest |= dict.fromkeys(down, (Digit(THREAD, lines, width),))
    in_order = dict.fromkeys([*along, *extents])
    for axis in (axis for axis in extents if members[axis] > 1):
        lowest[axis] = (*lowest.get(axis, ()), Digit(WORKGROUP, team))
    layout = Layout({a: _filled(lowest.get(a, ()), program.extents[a]) for a in in_order})
    _check_size(program, layout, threads)
    return layout


def dealt(
    axes: Sequence[str], extents: Sequence[int], length: int, owner: str, count: int
) -> Layout:
    """A block's runs of `length` along the first of two axes, dealt to `count` owners in turn."""
    width = math.gcd(extents[0] // length, count)
    lowest = (Digit(REGISTER, length), Digit(owner, width)), (Digit(owner, count // width, width),)
    return Layout(dict(zip(axes, map(_filled, lowest, extents), strict=True)))


def _filled(digits: tuple[Digit, ...], extent: int) -> tuple[Digit, ...]:
    """With a top digit of registers that brings them to `extent`."""
    return (*digits, Digit(REGISTER, extent // math.prod(digit.radix for digit in digits)))


def _apart_from_fast_axis(program: Program) -> list[str]:
    return _apart(program, sorted(program.extents, key=lambda axis: axis != program.fast_axis))


def _apart(program: Program, axes: Sequence[str]) -> list[str]:
    """The first axis, and those that no value has beside it. They can use the same threads."""
    # Each row has threads of its own, also where all rows reduce the same vector.
    rows = [axis for axis, extent in program.items.items() if extent][:1]
    reduced = {node.source.span.axis for node in program.nodes if node.op == "reduce"}
    shapes = _shapes(program) | {frozenset({*rows, axis}) for axis in reduced}
    found: list[str] = []
    for axis in axes:
        if not any(axis in shape and not shape.isdisjoint(found) for shape in shapes):
            found.append(axis)
    return found


def _shapes(program: Program) -> set[frozenset[str]]:
    shapes = {frozenset(axes_of(node)) for node in program.nodes}
    shapes |= {frozenset(window.axes) for window in program.windows}
    reductions = (node for node in program.nodes if node.op == "reduce")
    return shapes | {frozenset({*axes_of(node), node.source.span.axis}) for node in reductions}


def _check_size(program: Program, layout: Layout, threads: int) -> None:
    for shape in _shapes(program):
        if layout.held(shape) > MAX_THREAD_ELEMENTS:
            tile = "x".join(str(extent) for a, extent in program.extents.items() if a in shape)
            raise Error(
                f"a tile of {tile} elements does not suit {threads} threads; make it a multiple "
                f"of them, at most {MAX_THREAD_ELEMENTS} times"
            )
