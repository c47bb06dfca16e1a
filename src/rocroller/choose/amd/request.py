"""What the chooser is asked, and the operands and instructions that follow from it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from rocroller.amd.fit import candidates
from rocroller.command import SCALE_BLOCK, Command, Product, Tensor
from rocroller.target import Target


class OperandPath(NamedTuple):
    """An operand or its scales, and how it is loaded."""

    field: str  # of a Solution
    tensor: Tensor
    axis: str  # m or n
    bits: float  # for each element along k
    path: str  # if it passes through LDS

    @property
    def is_scale(self) -> bool:
        return self.bits < 1

    @property
    def transposed(self) -> bool:
        """Whether k is not contiguous, so that reading it must transpose it."""
        return self.tensor.unit != "k"


class Request:
    """One GEMM on one chip. `fixed` has the fields of the Solution that the caller has set."""

    def __init__(
        self, command: Command, target: Target, sizes: Mapping[str, int], fixed: Mapping[str, Any]
    ) -> None:
        assert command.product
        self.command, self.target, self.fixed = command, target, fixed
        self.sizes = {axis: max(size, 1) for axis, size in sizes.items()}
        self.operands = tuple(_operands(command.product, target, fixed))
        self.widest_bits = max(operand.bits for operand in self.operands)
        offered = candidates(command.product.types, target)  # the fastest first
        self.instructions = [i for i in offered if i.shape == fixed.get("instruction")] or offered

    @property
    def must_loop(self) -> bool:
        """Whether the caller has asked for workgroups that loop over tiles."""
        return bool(self.fixed.get("persistent")) or self.fixed.get("stream_k", "None") != "None"


def _operands(product: Product, target: Target, fixed: Mapping[str, Any]) -> Iterator[OperandPath]:
    for letter, axis, operand in zip("ab", "mn", (product.a, product.b), strict=True):
        data, field = operand.tensor, f"load_{letter}"
        padded = data.unit != "k" and data.dtype.bits == 6
        whole = data.blocking or data.align == 16
        path = "direct" if 16 in target.direct_load_bytes and whole and not padded else "lds"
        yield OperandPath(field, data, axis, data.dtype.bits, fixed.get(field, path))
        if isinstance(scale := operand.scale, Tensor):
            field, bits = f"load_scale_{letter}", scale.dtype.bits / SCALE_BLOCK
            yield OperandPath(field, scale, axis, bits, fixed.get(field, "lds"))
