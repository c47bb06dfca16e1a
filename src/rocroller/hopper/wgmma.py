"""The tensor cores' instruction, and how it is told where a matrix lies in shared memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from rocroller.dtypes import DType
from rocroller.expr import Int
from rocroller.hopper.arithmetic import type_name
from rocroller.hopper.ptx import Ptx, vector
from rocroller.hopper.staging import Panels
from rocroller.hopper.tiling import DEPTH_BYTES, ROWS

UNIT = 16  # bytes, in which a descriptor counts
_SWIZZLE_CODES = {128: 1, 64: 2, 32: 3}


class Matrix(NamedTuple):
    """An operand: a descriptor, or the first one's four registers, which are never transposed."""

    operand: str
    dtype: DType
    is_transposed: bool | None = None  # None for registers


def in_units(shared: Int) -> Int:
    """The start of a workgroup's shared memory, as `in_shared` takes it."""
    return shared % 2**18 // UNIT


def in_shared(ptx: Ptx, dtype: DType, layout: Panels, k: str, start: Int, offset: int) -> Matrix:
    """The matrix that lies `offset` bytes after `start`, which is in units.

    Its descriptor has that address, the steps between panels and between groups of 8 lines, and
    the swizzle.
    """
    panel_step = 1 if layout.inner == k else layout.lines * layout.span // UNIT
    high = 8 * layout.span // UNIT | _SWIZZLE_CODES[layout.span] << 30
    halves = vector([ptx.operand(start + (panel_step << 16)), str(high)])
    first = ptx.once(halves, lambda: ptx.op("mov.b64", halves, kind="b64"))
    # ptxas makes one instruction of this, and three of a descriptor that is put together anew.
    return Matrix(ptx.op("add.s64", first, offset // UNIT, kind="b64"), dtype, layout.inner != k)


def multiply(ptx: Ptx, sums: Sequence[str], a: Matrix, b: Matrix, keeps: bool = True) -> None:
    """Starts to add a product to `sums`, or unless it `keeps` them, to put it there."""
    shape = f"m{ROWS}n{2 * len(sums)}k{DEPTH_BYTES * 8 // a.dtype.bits}"
    types = map(type_name, (a.dtype.wide, a.dtype, b.dtype))
    options = [int(keeps)]
    if a.dtype.kind == "float":
        options += [1, 1]  # the operands' signs
    if a.dtype.bits == 16:
        options += [int(x.is_transposed) for x in (a, b) if x.is_transposed is not None]
    instruction = ".".join(("wgmma.mma_async.sync.aligned", shape, *types))
    ptx.emit(instruction, vector(sums), a.operand, b.operand, *options)
