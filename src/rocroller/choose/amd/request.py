"""What the chooser is asked, and the operands and instructions that follow from it."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from rocroller.amd.asm.select import AmdWave
from rocroller.amd.dequantise import Dequantiser, Stored
from rocroller.amd.fit import candidates, load_paths, path_field
from rocroller.amd.wave import Field, bytes_of
from rocroller.choose.amd.columns import Column
from rocroller.choose.groups import GroupSizes
from rocroller.command import Command, Product, Tensor
from rocroller.command.node import in_order
from rocroller.dtypes import DType, bf16
from rocroller.program.dots import lacks_mx
from rocroller.target import Target

LINE_BYTES = 128
# Of one loop. Each takes 8 bytes, and RDNA's instruction cache of 32 KiB must hold the rest too.
MOST_VECTOR_PRODUCTS = 3072
_DEVIATIONS = 3  # from a group's mean size, when rows are dealt at random
_LANE_CODES = 32  # of 4 bits, in one access


class OperandPath(NamedTuple):
    """An operand, or its scales or zero points, and how it is loaded."""

    field: str  # of a Solution
    tensor: Tensor
    axis: str  # m or n
    path: str  # if it passes through LDS
    block: tuple[int, int] = (1, 1)  # the rows and k that one element serves
    dequantising: float = 0  # instructions for each element

    @property
    def is_scale(self) -> bool:
        return self.block != (1, 1)

    @property
    def streaming_field(self) -> str:
        return "nontemporal_a" if self.axis == "m" else "nontemporal_b"

    @property
    def bits(self) -> float:
        """For each element of the operand."""
        return self.tensor.dtype.bits / math.prod(self.block)

    @property
    def transposed(self) -> bool:
        """Whether k is not contiguous, so that reading it must transpose it."""
        return self.tensor.unit != "k"


class Request:
    """One GEMM on one chip. `fixed` has the fields of the Solution that the caller has set.
    Each wave's share of a tile must divide in `parts` along m and n, one for each of some products.

    With groups, `sizes` are those of a batch: of the groups that have rows, at their mean size.
    Rows are taken to be dealt to them at random, or else `evenly`.
    """

    def __init__(
        self,
        command: Command,
        target: Target,
        sizes: Mapping[str, int],
        fixed: Mapping[str, Any],
        parts: tuple[int, int] = (1, 1),
        evenly: bool = False,
    ) -> None:
        assert command.product
        self.command, self.target, self.fixed, self.parts = command, target, fixed, parts
        self.sizes: dict[str, float] = {axis: max(size, 1) for axis, size in sizes.items()}
        self._given, self._at_random = sizes, None
        if command.groups:
            groups = GroupSizes(max(sizes["b"], 1), max(sizes["m"], 1))
            self._at_random = None if evenly else groups
            used = min(groups) if evenly else groups.used
            self.sizes |= {"b": used, "m": groups.rows / used}
        self.types = command.product.types
        offered = candidates(self.types, target)  # the fastest first
        is_gathered = bool(command.groups and command.groups.rows)
        self.operands = tuple(_operands(command.product, target, fixed, is_gathered))
        self.widest_bits = max(operand.bits for operand in self.operands)
        self.dequantises = any(operand.dequantising for operand in self.operands)
        self.instructions = [i for i in offered if i.shape == fixed.get("instruction")] or offered
        self.epilogue = in_order(value for _, value in command.outputs)

    def parts_along(self, axis: str) -> int:
        return self.parts["mn".index(axis)]

    def dealt_evenly(self) -> Request:
        return Request(self.command, self.target, self._given, self.fixed, self.parts, evenly=True)

    @property
    def look_ups(self) -> int:
        """Loads that a tile's first ones wait for, in turn: of its group, and then of its rows."""
        groups = self.command.groups
        return (2 if groups.rows else 1) if groups else 0

    def bytes_of(self, operand: OperandPath) -> float:
        return self.sizes["b"] * self.sizes[operand.axis] * self.sizes["k"] * operand.bits / 8

    def tiles(self, axis: str, extents: Column) -> Column:
        """Along an axis, for each of the batch; with groups, the mean."""
        if not (groups := self._at_random) or axis != "m":
            return np.ceil(self.sizes[axis] / extents)
        heights, rows = np.unique(extents, return_inverse=True)
        blocks = np.array([groups.blocks(int(height)) for height in heights])
        return (blocks / groups.used).astype(np.float32)[rows]

    def longest(self, axis: str) -> float:
        """The size along an axis; with groups, one that few of them pass."""
        size = self.sizes[axis]
        return size + _DEVIATIONS * math.sqrt(size) if self._at_random and axis == "m" else size

    def is_gathered(self, operand: OperandPath) -> bool:
        return bool(self.command.groups and self.command.groups.rows) and operand.axis == "m"

    def may_skip_lds(self, operand: OperandPath) -> bool:
        """Whether it is for the chooser to say if each wave loads the operand's fragments."""
        # Beside narrow weights a lane needs a long run, so each load would touch many cache lines.
        is_scattered = self.dequantises and not operand.dequantising
        is_bound = operand.field in self.fixed or operand.transposed or is_scattered
        return not (is_bound or operand.is_scale)

    @property
    def has_fixed_order(self) -> bool:
        return bool(self.fixed.get("fixed_order"))

    @property
    def must_overlap(self) -> bool:
        return bool(self.fixed.get("overlap_tiles") or self.fixed.get("deferred_stores"))

    @property
    def must_loop(self) -> bool:
        """Whether the caller has asked for workgroups that loop over tiles."""
        return bool(self.fixed.get("persistent")) or self.fixed.get("stream_k", "None") != "None"


def _operands(
    product: Product, target: Target, fixed: Mapping[str, Any], is_gathered: bool
) -> Iterator[OperandPath]:
    for side, (axis, operand) in enumerate(zip("mn", (product.a, product.b), strict=True)):
        data, field, cost = operand.tensor, path_field("data", side), 0.0
        padded = data.unit != "k" and data.dtype.bits == 6
        whole = data.blocking or data.align == 16
        path = "direct" if 16 in target.direct_load_bytes and whole and not padded else "lds"
        is_plain = whole and not (padded or data.blocking or (is_gathered and axis == "m"))
        if is_plain and "tensor" in load_paths(target):
            path = "tensor"
        if dtype := bf16 if lacks_mx(product.types, target) else product.dequantised(operand):
            scale, zero = (x.dtype if x else None for x in (operand.scale, operand.zero))
            cost = _dequantising(target, data.dtype, dtype, scale, zero)
        yield OperandPath(field, data, axis, fixed.get(field, path), dequantising=cost)
        field = path_field("scale", side)
        for tensor in operand.per_block:
            yield OperandPath(field, tensor, axis, fixed.get(field, "lds"), operand.block)


@functools.cache
def _dequantising(target: Target, source: DType, dtype: DType, *per_block: DType | None) -> float:
    """The instructions for each code, counted by making those for one lane's access."""
    wave = AmdWave(target, (target.wave_size, 1, 1))
    scale, zero = (Stored(its, Field(wave.registers(1), 0)) if its else None for its in per_block)
    codes = bytes_of(wave.registers(_LANE_CODES * source.bits // 32))
    Dequantiser(wave).dequantised(codes, source, dtype, scale, zero)
    return wave.length / _LANE_CODES
