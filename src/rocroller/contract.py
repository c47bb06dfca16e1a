"""What the host must do to launch a generated kernel.

Everything is an expression over the launch's values, so that Python and C can both evaluate it:
the sizes, such as `m`; `X.address` and `X.stride_<axis>` (elements) for each tensor;
`X.bits` for each scalar; `workspace.address`; and the kernel's launch parameters.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from rocroller import expr
from rocroller.command import Tensor
from rocroller.command.tensor import GATHERED_ROWS, TABLE, axis_of, size
from rocroller.expr import Int

T = TypeVar("T")

WORKSPACE_ADDRESS = expr.symbol("workspace.address")
# A workspace opens with this many bytes of counters. They must be zero before its first use, and
# every kernel leaves them zero, so one workspace serves any kernels that run one after another.
COUNTER_BYTES = 256 * 1024


@dataclass(frozen=True)
class Argument:
    """One kernel argument, at its natural alignment after the last."""

    name: str
    type: str  # "pointer", or the type that its bits have: "u32", "u64", "f32", ...
    value: Int
    points_into: str | None = None  # for a pointer: a tensor's name, or "workspace"

    @property
    def size(self) -> int:
        return 8 if self.type in ("pointer", "u64", "f64") else 4


@dataclass(frozen=True)
class TensorMap:
    """A tensor as Hopper's copy engine (TMA) sees it. The driver encodes it in 128 bytes."""

    name: str
    element_bytes: int
    box: tuple[int, ...]  # a whole box: elements along the contiguous axis, lines, perhaps more
    # Address, extents (contiguous axis first), the others' strides in bytes, and lines in one copy.
    fields: tuple[Int, ...]

    @property
    def rank(self) -> int:
        return len(self.fields) // 2

    @property
    def element_type(self) -> str:
        """By the driver's name for it, as is the swizzle."""
        return f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * self.element_bytes}"

    @property
    def swizzle(self) -> str:
        """It is as wide as a line of the box."""
        span = self.box[0] * self.element_bytes
        return f"CU_TENSOR_MAP_SWIZZLE_{span}B" if span > 16 else "CU_TENSOR_MAP_SWIZZLE_NONE"

    def described(self, values: Sequence[T]) -> tuple[T, Sequence[T], Sequence[T], tuple[Any, ...]]:
        """The address, extents, strides and box that these values of the fields mean."""
        box = (self.box[0], values[-1], *self.box[2:], *[1] * (self.rank - len(self.box)))
        return values[0], values[1 : self.rank + 1], values[self.rank + 1 : -1], box


@dataclass(frozen=True)
class Predicate:
    """A launch is refused unless `holds` is true. `need` completes "the kernel needs ..."."""

    holds: Int
    need: str


@dataclass(frozen=True)
class Contract:
    """A kernel's arguments, grid and limits. Nothing is launched if the grid has a zero."""

    name: str
    arguments: tuple[Argument, ...]
    grid: tuple[Int, Int, Int]  # workgroups
    block: tuple[int, int, int]
    predicates: tuple[Predicate, ...]
    workspace_bytes: Int = 0
    dynamic_lds: int = 0
    launch_parameters: Mapping[str, int] = field(
        default_factory=dict
    )  # run-time choices, with defaults
    tensor_maps: tuple[TensorMap, ...] = ()  # passed by value, ahead of `arguments`


class Shapes(Protocol):
    """What a Command and a Program both know of their tensors."""

    @property
    def sizes(self) -> tuple[str, ...]: ...

    @property
    def tensors(self) -> tuple[Tensor, ...]: ...

    def extent(self, tensor: Tensor, axis: str) -> Int: ...


def shape_predicates(shapes: Shapes, starts: Mapping[Tensor, int] | None = None) -> list[Predicate]:
    """What every back end needs: sizes that fit 31 bits, and each tensor's promised alignment.

    `starts` gives the bytes that a tensor's lines must start on, where the hardware asks for less
    than the promise.
    """
    predicates = [
        Predicate(expr.at_most(size(axis), expr.INDEX_MAX - 2**16), f"{axis} below 2^31 - 2^16")
        for axis in shapes.sizes
    ]
    predicates += [
        Predicate(expr.at_most(size(name), size(axis)), f"{name} no larger than {axis}")
        for name in shapes.sizes
        if (axis := axis_of(name)) not in (name, "k", TABLE) and name != GATHERED_ROWS
    ]
    for tensor in shapes.tensors:
        predicates.append(_lines_start_on(shapes, tensor, (starts or {}).get(tensor, tensor.align)))
        if tensor.unit and tensor.align > 1 and not tensor.blocking:
            excess = shapes.extent(tensor, tensor.unit) * tensor.dtype.bits % (8 * tensor.align)
            need = f"the contiguous extent of {tensor.name} in multiples of {tensor.align} bytes"
            predicates.append(Predicate(expr.equal(excess, 0), need))
    return predicates


def _lines_start_on(shapes: Shapes, tensor: Tensor, align: int) -> Predicate:
    excess = tensor.address % align
    rows = tensor.blocking.rows if tensor.blocking else 1
    for axis in tensor.axes:
        if axis != tensor.unit:
            step = tensor.stride(axis) * (1 if axis == "b" else rows)
            unused = expr.less(shapes.extent(tensor, axis), 2)
            excess |= expr.select(unused, 0, step * tensor.dtype.bits % (8 * align))
    need = f"the address and strides of {tensor.name} in multiples of {align} bytes"
    return Predicate(expr.equal(excess, 0), need)
