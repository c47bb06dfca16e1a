"""Computations that stand wherever a Command does, but have fields of their own."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from functools import cached_property
from importlib import import_module
from typing import Any, ClassVar, Self, get_type_hints

import numpy as np

from rocroller import expr
from rocroller.command import serialize
from rocroller.command.node import Node, in_order
from rocroller.command.tensor import USUAL_SIZE, Scalar, Tensor
from rocroller.dtypes import DType
from rocroller.errors import Error

_BY_KIND: dict[str, type[Family]] = {}


class Family:
    """The base of a frozen dataclass whose fields are Tensors, Scalars, Nodes, ints and bools.

    From those fields come its arguments, its sizes, its listing and its stored form. The module
    `kernels/<kind>.py` writes its Program.
    """

    kind: ClassVar[str]
    written: ClassVar[tuple[str, ...]] = ("out",)  # the fields that are its outputs
    deciding_sizes: ClassVar[tuple[str, ...]] = ()  # without which no Solution is chosen

    # It has none of a Command's axes, products or reductions.
    axes: ClassVar[tuple[str, ...]] = ()
    product: ClassVar[None] = None
    groups: ClassVar[None] = None
    products: ClassVar[tuple[Any, ...]] = ()
    operands: ClassVar[tuple[Any, ...]] = ()
    reductions: ClassVar[tuple[Node, ...]] = ()
    encoded: ClassVar[tuple[Tensor, ...]] = ()

    def __init_subclass__(cls) -> None:
        _BY_KIND[cls.kind] = cls

    def __str__(self) -> str:
        return serialize.listing(self)

    def to_yaml(self) -> str:
        """As text that `Command.from_yaml` reads."""
        return serialize.to_yaml(self)

    @property
    def stated(self) -> dict[str, Any]:
        """The fields that are set, or that differ from a default."""
        defaults = {field.name: field.default for field in fields(self)}  # type: ignore[arg-type]
        own = {name: getattr(self, name) for name in defaults}
        return {name: x for name, x in own.items() if x not in (None, defaults[name])}

    @classmethod
    def of_stated(cls, given: dict[str, Any]) -> Self:
        """The inverse of `stated`."""
        return cls(**given)

    @classmethod
    def stated_types(cls) -> dict[str, Any]:
        return get_type_hints(cls)

    @property
    def outputs(self) -> tuple[tuple[Tensor, None], ...]:
        """As a Command's, with no graph of their values."""
        return tuple((x, None) for name in self.written if (x := getattr(self, name)))

    @cached_property
    def nodes(self) -> list[Node]:
        """Those of its functions, each after its arguments."""
        return in_order(self._fields_of(Node))

    @property
    def looked_up(self) -> tuple[Tensor, ...]:
        """The tensors that its functions read."""
        return tuple(dict.fromkeys(each.source for each in self.nodes if each.op == "gather"))

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        written = [tensor for tensor, _ in self.outputs]
        own = [tensor for tensor in self._fields_of(Tensor) if tensor not in written]
        return tuple(dict.fromkeys([*own, *self.looked_up]))

    @cached_property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys([*self.inputs, *(tensor for tensor, _ in self.outputs)]))

    @cached_property
    def arguments(self) -> tuple[Tensor | Scalar, ...]:
        in_functions = [each.source for each in self.nodes if each.op == "scalar"]
        return tuple(dict.fromkeys([*self.tensors, *self._fields_of(Scalar), *in_functions]))

    @property
    def sizes(self) -> tuple[str, ...]:
        """Those that a launch gives."""
        return tuple(dict.fromkeys(name for tensor in self.tensors for name in tensor.sizes))

    @property
    def usual_sizes(self) -> dict[str, int]:
        """What it is tuned for and reported on, if nobody names any."""
        return {name: 1 if name == "b" else USUAL_SIZE for name in self.sizes}

    @property
    def needs(self) -> dict[str, expr.Int]:
        """What the sizes of a launch must be, in words and as a test."""
        return {}

    def block(self, tensor: Tensor, axis: str) -> int:
        """The positions along an axis that share one of the tensor's elements."""
        return 1

    def extent(self, tensor: Tensor, axis: str) -> expr.Int:
        return expr.ceil_div(tensor.size(axis), self.block(tensor, axis))

    def check_tables(self, read: Callable[[Tensor], np.ndarray], sizes: Mapping[str, int]) -> None:
        """Refuses indices in memory that are surely a mistake. No kernel relies on this."""

    def usual_tables(self, sizes: Mapping[str, int]) -> dict[str, np.ndarray]:
        """Indices with which a launch does its usual work, by their tensors' names."""
        return {}

    def _fields_of(self, type_: type) -> list[Any]:
        return [value for value in self.stated.values() if isinstance(value, type_)]


def family_named(kind: str) -> type[Family]:
    """A family that lives in one file under `kernels/` is known once that is imported."""
    if kind not in _BY_KIND and re.fullmatch(r"[a-z_]{1,40}", kind):
        with suppress(ModuleNotFoundError):
            import_module(f"rocroller.kernels.{kind}")
    if kind not in _BY_KIND:
        raise Error(f"no kernel is of the kind {kind!r:.40}; upgrade rocroller")
    return _BY_KIND[kind]


def check_tensor(tensor: Tensor | None, axes: Sequence[str], types: Collection[DType]) -> None:
    if tensor and (tensor.sizes != tuple(axes) or tensor.dtype not in types):
        names = " or ".join(each.name for each in types)
        raise Error(f"{tensor.name} must be {names}, with the axes {', '.join(axes)}")
    if tensor and (tensor.blocking or tensor.block != 1):
        raise Error(f"{tensor.name} must be a plain array, with no blocks")
