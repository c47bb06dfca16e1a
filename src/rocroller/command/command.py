"""What a kernel computes."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from rocroller import expr, files
from rocroller.command import serialize
from rocroller.command.node import Node, Operand, Product, in_order
from rocroller.command.tensor import SCALE_BLOCK, Scalar, Tensor, size
from rocroller.dtypes import e8m0
from rocroller.errors import Error
from rocroller.formats import malformed


@dataclass(frozen=True)
class Command:
    """Outputs, each with the value of its elements. At most one matrix product feeds them."""

    outputs: tuple[tuple[Tensor, Node], ...]

    def __post_init__(self) -> None:
        if not self.outputs:
            raise Error("a Command needs an output")
        if sum(node.op == "product" for node in self.nodes) > 1:
            raise Error("one kernel holds one matrix product; compile a kernel for each")
        names = [argument.name for argument in self.arguments]
        if twice := {name for name in names if names.count(name) > 1}:
            raise Error(f"two different arguments are named {min(twice)}; rename one")
        for tensor, value in self.outputs:
            if tensor.dtype is not value.dtype:
                raise Error(f"{tensor.name} is {tensor.dtype}, its value {value.dtype}; convert it")
            if tensor.axes != self.axes:
                raise Error(f"the output {tensor.name} must have the axes {', '.join(self.axes)}")
        for tensor in self.elementwise:
            if "k" in tensor.axes or tensor.dtype.bits < 8:
                raise Error(f"{tensor.name} ({tensor.dtype}) can only be an operand of a product")
        if self.product:
            _check_operand(self.product.a, "m")
            _check_operand(self.product.b, "n")

    def __str__(self) -> str:
        return serialize.listing(self)

    def to_yaml(self) -> str:
        """The Command as text that `from_yaml` reads."""
        return serialize.to_yaml(self)

    @staticmethod
    def from_yaml(text: str) -> Command:
        """The Command that `to_yaml` wrote."""
        data = files.parse_yaml(text, "the Command", serialize.MAX_YAML_BYTES)
        with malformed("the Command"):
            return Command(serialize.outputs_from(data))

    @cached_property
    def nodes(self) -> list[Node]:
        """Every node, after its arguments."""
        return in_order(value for _, value in self.outputs)

    @cached_property
    def product(self) -> Product | None:
        return next((node.source for node in self.nodes if node.op == "product"), None)

    @cached_property
    def elementwise(self) -> tuple[Tensor, ...]:
        """The tensors that are read or written element by element: all but the product's."""
        loaded = [node.source for node in self.nodes if node.op == "load"]
        return tuple(dict.fromkeys([*loaded, *(tensor for tensor, _ in self.outputs)]))

    @cached_property
    def arguments(self) -> tuple[Tensor | Scalar, ...]:
        sides = (self.product.a, self.product.b) if self.product else ()
        operands = [part for side in sides for part in (side.tensor, side.scale) if part]
        scalars = [node.source for node in self.nodes if node.op == "scalar"]
        return tuple(dict.fromkeys([*operands, *self.elementwise, *scalars]))

    @cached_property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(argument for argument in self.arguments if isinstance(argument, Tensor))

    @cached_property
    def axes(self) -> tuple[str, ...]:
        """The axes of the outputs: those of b, m and n that any tensor has."""
        return tuple(axis for axis in "bmn" if any(axis in t.axes for t in self.tensors))

    @property
    def sizes(self) -> tuple[str, ...]:
        """The axes whose sizes a launch gives."""
        return (*self.axes, "k") if self.product else self.axes

    @property
    def fast_axis(self) -> str:
        """The one of m and n along which the first output's elements are adjacent, or nearest."""
        return self.outputs[0][0].unit or ("m" if self.axes[-1:] == ("m",) else "n")

    @property
    def vector_length(self) -> int:
        """Elements along that axis that make 16 bytes of the narrowest tensor contiguous in it."""
        contiguous = [t.dtype.bits for t in self.elementwise if t.unit == self.fast_axis]
        return 128 // min(contiguous, default=32)

    def extent(self, tensor: Tensor, axis: str) -> expr.Int:
        """The elements that `tensor` has along one of its axes."""
        scales = (self.product.a.scale, self.product.b.scale) if self.product else ()
        blocked = axis == "k" and tensor in scales
        return expr.ceil_div(size(axis), SCALE_BLOCK) if blocked else size(axis)


def _check_operand(operand: Operand, row: str) -> None:
    if operand.scale and operand.scale.dtype is not e8m0:
        raise Error(f"the scale {operand.scale.name} must be e8m0, not {operand.scale.dtype}")
    for part in (operand.tensor, operand.scale):
        if isinstance(part, Tensor) and (part.axes[-2:] != (row, "k") or part.unit is None):
            raise Error(f"{part.name} needs the axes {row} and k, one of them contiguous")
