"""What a compiled graph does, in order: launches of our kernels, and calls of PyTorch's."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import torch

from rocroller.command import AnyCommand, Node, Scalar, Tensor, node
from rocroller.command.tensor import ALIGNMENTS, axis_of
from rocroller.dtypes import DType
from rocroller.torch.compiler.sizes import Size, symbols_of, tidy, whole_factor
from rocroller.torch.compiler.values import Strided, TensorStorage

WIDE = ALIGNMENTS[0]  # bytes, to which every TensorStorage is aligned
_NAMED_OPERATORS = 3


class Bound(NamedTuple):
    """Where one of a Command's tensors lies. The offset counts bytes."""

    storage: TensorStorage
    offset: Size
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]


class Along(NamedTuple):
    """How a tensor lies along one of a Command's axes."""

    extent: Size
    stride: Size


@dataclass(eq=False)
class KernelStep:
    """A launch.

    Attributes:
        positions: Numbers that must fit an i32.
        operators: The names of PyTorch's that it computes.
    """

    command: AnyCommand
    sizes: Mapping[str, Size]
    tensors: Mapping[str, Bound]
    scalars: Mapping[str, Size]
    positions: Sequence[Size]
    operators: Sequence[str]

    @cached_property
    def name(self) -> str:
        """For profiles. The last operators say most."""
        return "_".join(["rr", *[x.strip("_") for x in self.operators][-_NAMED_OPERATORS:]])

    @cached_property
    def writes(self) -> set[TensorStorage]:
        return {self.tensors[tensor.name].storage for tensor, _ in self.command.outputs}

    @cached_property
    def reads(self) -> set[TensorStorage]:
        written = {tensor.name for tensor, _ in self.command.outputs}
        return {x.storage for name, x in self.tensors.items() if name not in written}

    @property
    def storages(self) -> list[TensorStorage]:
        return [each.storage for each in self.tensors.values()]

    @property
    def likeness(self) -> tuple[Any, ...]:
        """All but its storages."""
        lying = tuple(each[1:] for each in self.tensors.values())
        numbers = (*self.sizes.items(), *self.scalars.items(), *self.positions)
        return self.command, self.name, lying, numbers

    @cached_property
    def symbols(self) -> set[Any]:
        lying = (x for each in self.tensors.values() for x in (each.offset, *each.strides))
        return symbols_of([*self.sizes.values(), *self.scalars.values(), *self.positions, *lying])


@dataclass(eq=False)
class TorchStep:
    """A call of an operator. Its arguments have a Strided for each tensor.

    Attributes:
        results: For each leaf of what it returns, the TensorStorage that this is, if any.
        reason: Why no kernel of the plan does its work.
    """

    target: Callable[..., Any]
    args: Any
    kwargs: Any
    results: Sequence[TensorStorage | None]
    reason: str
    overwrites: set[TensorStorage] = field(default_factory=set)

    @cached_property
    def reads(self) -> set[TensorStorage]:
        return {each.storage for each in views_in((self.args, self.kwargs))}

    @cached_property
    def writes(self) -> set[TensorStorage]:
        return {each for each in self.results if each} | self.overwrites

    @property
    def storages(self) -> list[TensorStorage]:
        return [*self.reads, *self.writes]


PlannedStep: TypeAlias = KernelStep | TorchStep


@dataclass
class GraphPlan:
    """All that running a graph takes.

    Attributes:
        inputs: For each, its TensorStorage, its symbol or None.
        numbers: The symbols that stand for floats in tensors, each with its input's position.
        outputs: For each, a Strided, a size or a constant.
    """

    device: torch.device
    inputs: Sequence[Any]
    numbers: Mapping[Any, int]
    constants: Mapping[TensorStorage, torch.Tensor]
    steps: Sequence[PlannedStep]
    outputs: Sequence[Any]

    @property
    def uses_host(self) -> bool:
        used = (each for step in self.steps for each in step.storages)
        return self.device.type == "cpu" or any(each.is_on_host for each in used)


def views_in(arguments: Any) -> list[Strided]:
    leaves = torch.utils._pytree.tree_leaves(arguments, lambda each: isinstance(each, Strided))
    return [each for each in leaves if isinstance(each, Strided)]


class StepBuilder:
    """Collects the arguments of a Command whose axes have these `sizes`.

    Names come from the order of first use, so that a model's like layers have the same Command.
    """

    def __init__(self, sizes: Mapping[str, Size]) -> None:
        self.sizes = dict(sizes)
        self.positions: list[Size] = []
        self._bound: dict[str, Bound] = {}
        self._scalars: dict[str, Size] = {}
        self._inputs: dict[Any, Tensor] = {}

    def input(
        self,
        where: TensorStorage,
        dtype: DType,
        offset: Size,
        axes: Mapping[str, Along],
        **how: Any,
    ) -> Tensor:
        key = where, dtype, offset, *axes.items()
        if key not in self._inputs:
            self._inputs[key] = self.tensor(self.name("in"), where, dtype, offset, axes, **how)
        return self._inputs[key]

    def tensor(
        self,
        name: str,
        storage: TensorStorage,
        dtype: DType,
        offset: Size,
        axes: Mapping[str, Along],
        units: Iterable[str] = "nm",
        is_wide: bool = True,
    ) -> Tensor:
        """`offset` counts elements. The first of `units` that is contiguous becomes its unit."""
        own = [axis for axis in units if axis in axes]
        contiguous = [axis for axis in own if axes[axis].stride == 1]
        unit = next(iter(contiguous or [axis for axis in own if axes[axis].extent == 1]), None)
        counts = [offset, *(x.extent if axis == unit else x.stride for axis, x in axes.items())]
        size = dtype.bytes_for(1)
        is_aligned = unit and is_wide and all(whole_factor(n) * size % WIDE == 0 for n in counts)
        sizes = tuple(self.size_name(axis, along.extent) for axis, along in axes.items())
        shape = tuple(along.extent for along in axes.values())
        strides = tuple(1 if axis == unit else along.stride for axis, along in axes.items())
        self.bind(name, Bound(storage, tidy(offset * size), shape, strides))
        return Tensor(name, dtype, tuple(axes), unit, WIDE if is_aligned else size, sizes=sizes)

    def bind(self, name: str, bound: Bound) -> None:
        self._bound[name] = bound

    def name(self, prefix: str) -> str:
        return f"{prefix}{len(self._bound)}"

    def size_name(self, axis: str, extent: Size) -> str:
        own = {size: name for name, size in self.sizes.items() if axis_of(name) == axis}
        name = own.get(extent) or (f"{axis}{len(own) + 1}" if own else axis)
        self.sizes[name] = extent
        return name

    def number(self, value: Size, dtype: DType) -> Node:
        """A constant, or an argument if it has symbols."""
        if isinstance(value, int | float):
            return node.constant(value, dtype)
        return node.scalar(self.scalar(value, dtype))

    def scalar(self, value: Size, dtype: DType) -> Scalar:
        same = (name for name, x in self._scalars.items() if x == value and dtype.name in name)
        name = next(same, f"{dtype.name}_{len(self._scalars)}")
        self._scalars[name] = value
        return Scalar(name, dtype)

    def finish(self, command: AnyCommand, operators: Iterable[str]) -> KernelStep:
        tensors = {tensor.name: self._bound[tensor.name] for tensor in command.tensors}
        named = list(dict.fromkeys(operators))
        return KernelStep(command, self.sizes, tensors, self._scalars, self.positions, named)
