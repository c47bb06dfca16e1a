"""The tensors of a graph. Each is a rule for its elements, until something needs it in memory.

An element is a Node. Beside a Command's operations it may have i64 arithmetic, and these:

| op          | source     | is                                                           |
|-------------|------------|--------------------------------------------------------------|
| `read`      | Address    | an element in memory. Its arguments are the Address's lookups |
| `position`  | Affine     | an integer that fits an i32                                  |
| `number`    | a size     | a float that the host computes                               |
| `reduction` | Reduced    | its argument, combined over some variables                   |
| `matmul`    | Multiplied | an element of a product                                      |
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import torch

from rocroller import dtypes
from rocroller.api.scaled import Scaled
from rocroller.command import Node
from rocroller.command.node import node
from rocroller.dtypes import DType
from rocroller.errors import InternalError
from rocroller.torch.compiler.indexing import Affine, Coordinates, LoopVariable, weighted
from rocroller.torch.compiler.sizes import Size, size_of, span, tidy, volume

if TYPE_CHECKING:
    from rocroller.torch.compiler.nests import Nest

Compute: TypeAlias = Callable[["Nest", Coordinates], Node]

_NAMES = "float32 float16 bfloat16 int64 int32 int16 int8 uint8 bool".split()
ELEMENT_TYPES = {getattr(torch, name): dtypes.dtype(name) for name in _NAMES}


class LeftToPyTorch(Exception):
    """No kernel computes this operator. The argument says why."""


class StoreFirst(Exception):
    """This kernel cannot compute `value` as it goes, and so must read it from memory."""

    def __init__(self, value: LazyTensor, reason: str) -> None:
        self.value, self.reason = value, reason


@dataclass(eq=False)
class TensorStorage:
    """The memory of one tensor, and of its views. Integers in it may have known `bounds`."""

    dtype: torch.dtype
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    bounds: tuple[int, int] | None = None
    is_on_host: bool = False
    viewed: frozenset[TensorStorage] = frozenset()  # of which PyTorch may have made it a view

    @property
    def with_viewed(self) -> frozenset[TensorStorage]:
        return self.viewed | {self}

    @property
    def bytes(self) -> Size:
        return tidy(span(self.shape, self.strides) * self.dtype.itemsize)

    @property
    def whole(self) -> Strided:
        return Strided(self, self.shape, self.strides)


class Strided(NamedTuple):
    """A view of a TensorStorage."""

    storage: TensorStorage
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size = 0

    def address(self, at: Sequence[Affine]) -> Address:
        return Address(self.storage, weighted(at, self.strides) + self.offset)


class Address(NamedTuple):
    storage: TensorStorage
    index: Affine  # type: ignore[assignment]

    @property
    def lookups(self) -> tuple[Node, ...]:
        return tuple(lookup.position for lookup, _ in self.index.lookups)

    def read(self) -> Node:
        return node("read", element_type(self.storage.dtype), self.lookups, self)


class Reduced(NamedTuple):
    op: str
    variables: tuple[LoopVariable, ...]


@dataclass(eq=False)
class Factors:
    """A product's operands: [batch, rows, K] and [batch, columns, K]. A Scaled has no batch.

    With `ends`, the batch of `b` counts groups of rows, and `a` has none.
    """

    a: Strided
    b: Strided | Scaled
    ends: Strided | None = None

    @property
    def views(self) -> list[Strided]:
        weights = self.b._parts.values() if isinstance(self.b, Scaled) else [self.b]
        return [each for each in (self.a, *weights, self.ends) if isinstance(each, Strided)]


class Multiplied(NamedTuple):
    """A row of `a` may be a Lookup, whose position is then the Node's argument."""

    factors: Factors
    batch: Affine
    row: Affine
    column: Affine


@dataclass(eq=False)
class LazyTensor:
    """A result of `origin`, with the shape, strides and type that PyTorch gives it.

    Attributes:
        compute: Gives an element, unless only PyTorch can.
        stored: Where it lies, perhaps with other strides than PyTorch's.
        source: The tensor whose elements it merely rearranges or copies.
        base: The tensor whose memory it has in PyTorch, if it is a view.
        cost: Of computing an element again, in reads of a whole tensor.
        depth: The operators that lie between it and memory.
        is_shared: Whether several kernels use it, so that the first should store it.
        is_result: Whether the graph returns it, or a view of it.
        epilogue: For a product, the tensors that its kernel could store in its place, in order.
        number: If it is one float on the host, which kernels take by value: its symbol.
    """

    origin: torch.fx.Node
    example: torch.Tensor
    compute: Compute | None = None
    stored: Strided | None = None
    source: LazyTensor | None = None
    base: LazyTensor | None = None
    cost: int = 0
    depth: int = 0
    is_shared: bool = False
    is_result: bool = False
    epilogue: list[LazyTensor] = field(default_factory=list)
    number: Size = None

    def __post_init__(self) -> None:
        self.shape: tuple[Size, ...] = tuple(map(size_of, self.example.shape))
        self.strides: tuple[Size, ...] = tuple(map(size_of, self.example.stride()))
        self.dtype = self.example.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def count(self) -> Size:
        return volume(self.shape)

    @property
    def is_as_in_pytorch(self) -> bool:
        """Whether it is stored, with the strides that PyTorch would give it."""
        own = self.stored.strides if self.stored else None
        return own is not None and all(
            n == 1 or a == b for n, a, b in zip(self.shape, own, self.strides, strict=True)
        )

    @property
    def in_memory(self) -> Strided | None:
        """Where it lies, if that is known without a look at its elements."""
        base = self.base
        if self.stored or not (base and base.stored and base.is_as_in_pytorch):
            return self.stored
        shift = size_of(self.example.storage_offset()) - size_of(base.example.storage_offset())
        offset = tidy(base.stored.offset + shift)
        return Strided(base.stored.storage, self.shape, self.strides, offset)

    @property
    def underlying(self) -> LazyTensor:
        """What it is a view or a copy of, as far back as nothing needs memory anyway."""
        is_needed = self.in_memory or self.is_result
        return self.source.underlying if self.source and not is_needed else self

    def storage(self) -> TensorStorage:
        """A new one, laid out as PyTorch would."""
        return TensorStorage(self.dtype, self.shape, self.strides, is_on_host=self.example.is_cpu)


def cause_of(refusal: Exception) -> str:
    """Without its way out, which is for a kernel's author. A fault of ours is raised."""
    if isinstance(refusal, InternalError):
        raise refusal
    return str(refusal).partition(";")[0]


def broadcast(value: LazyTensor, at: Sequence[Affine]) -> Coordinates:
    own = at[len(at) - value.rank :]
    return tuple(Affine() if n == 1 else x for n, x in zip(value.shape, own, strict=True))


def element_type(dtype: torch.dtype) -> DType:
    if dtype not in ELEMENT_TYPES:
        raise LeftToPyTorch(f"it has the type {dtype}")
    return ELEMENT_TYPES[dtype]


def tensors_in(arguments: Any) -> list[LazyTensor]:
    found: list[Any] = []
    torch.fx.node.map_aggregate(arguments, found.append)
    return [each for each in found if isinstance(each, LazyTensor)]
