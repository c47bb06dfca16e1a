"""What the computations share that stand wherever a Command does, with fields of their own."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar, cast

from rocroller.command import serialize
from rocroller.command.node import Node
from rocroller.command.tensor import Tensor

if TYPE_CHECKING:
    from rocroller.command import AnyCommand


class OwnFamily:
    """It has none of a Command's axes, products or reductions."""

    axes: ClassVar[tuple[str, ...]] = ()
    product: ClassVar[None] = None
    groups: ClassVar[None] = None
    products: ClassVar[tuple[Any, ...]] = ()
    operands: ClassVar[tuple[Any, ...]] = ()
    reductions: ClassVar[tuple[Node, ...]] = ()
    encoded: ClassVar[tuple[Tensor, ...]] = ()

    def __str__(self) -> str:
        return serialize.listing(cast("AnyCommand", self))

    def to_yaml(self) -> str:
        """As text that `Command.from_yaml` reads."""
        return serialize.to_yaml(cast("AnyCommand", self))
