"""What a kernel computes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from rocroller import expr, files
from rocroller.command import serialize
from rocroller.command.family import Family, family_named
from rocroller.command.groups import Groups, check_ends
from rocroller.command.node import Node, in_order, index
from rocroller.command.product import Operand, Product
from rocroller.command.tensor import AXES, GATHERED_ROWS, TABLE, USUAL_SIZE, Scalar, Tensor, size
from rocroller.dtypes import i64
from rocroller.errors import Error
from rocroller.formats import malformed

_READS = ("load", "gather")
_AT_POSITIONS = ("gather", "scatter")
_USUAL_GROUPS = 8


@dataclass(frozen=True)
class Command:
    """Outputs, each with the value of its elements.

    Matrix products or reductions along n may feed them, but not both. Reductions over blocks of n
    may follow either. With `groups`, each range of a product's rows meets a matrix of its own.

    An output may lie where an input does, if no element of the input is read at another place than
    the one that overwrites it.
    """

    outputs: tuple[tuple[Tensor, Node], ...]
    groups: Groups | None = None
    deciding_sizes: ClassVar[tuple[str, ...]] = ("b", "m", "n", "k")

    def __post_init__(self) -> None:
        if not self.outputs:
            raise Error("a Command needs an output")
        if self.products and self.reductions:
            raise Error("one kernel cannot both multiply matrices and reduce; compile two")
        names = [argument.name for argument in self.arguments]
        if twice := {name for name in names if names.count(name) > 1}:
            raise Error(f"two different arguments are named {min(twice)}; rename one")
        for tensor in self.tensors:
            if list(tensor.axes) != [axis for axis in AXES if axis in tensor.axes]:
                raise Error(
                    f"{tensor.name} has axes {tensor.axes}; list some of b, m, n, k, t in order"
                )
        if (self.reductions or self.block_reductions) and "n" not in self.axes:
            raise Error("a reduction runs along n, and no tensor has that axis")
        for tensor, value in self.outputs:
            self._check_output(tensor, value)
        for tensor in self.elementwise:
            if "k" in tensor.axes or (tensor.dtype.bits < 8 and tensor not in self.encoded):
                raise Error(f"{tensor.name} ({tensor.dtype}) can only be an operand of a product")
        self._check_blocks()
        for product in self.products:
            product.check()
        self._check_tables()
        if self.groups:
            self.groups.check(self.products, self.elementwise)
        if self.products:
            self._check_depths()
        codes = {side.tensor for side in self.operands}
        if both := [x.name for side in self.operands for x in side.per_block if x in codes]:
            raise Error(f"{both[0]} cannot hold both an operand and scales; state two tensors")

    def __str__(self) -> str:
        return serialize.listing(self)

    def to_yaml(self) -> str:
        """The Command as text that `from_yaml` reads."""
        return serialize.to_yaml(self)

    @staticmethod
    def from_yaml(text: str) -> Command | Family:
        """The Command that `to_yaml` wrote."""
        data = files.parse_yaml(text, "the Command", serialize.MAX_YAML_BYTES)
        with malformed("the Command"):
            return from_data(data)

    @property
    def kind(self) -> str:
        """The module under `kernels/` that writes its Program."""
        return "gemm" if self.products else "rows" if self.reductions else "elementwise"

    @cached_property
    def nodes(self) -> list[Node]:
        """Every node, after its arguments."""
        rows = [self.groups.rows] if self.groups and self.groups.rows else []
        return in_order([*rows, *(value for _, value in self.outputs)])

    @cached_property
    def products(self) -> tuple[Product, ...]:
        return tuple(node.source for node in self.nodes if node.op == "product")

    @property
    def product(self) -> Product | None:
        """The first of the products over k. A plain GEMM has no other."""
        return next((product for product in self.products if product.depth == "k"), None)

    @cached_property
    def reductions(self) -> tuple[Node, ...]:
        return tuple(node for node in self.nodes if node.op == "reduce")

    @cached_property
    def block_reductions(self) -> tuple[Node, ...]:
        return tuple(node for node in self.nodes if node.op == "reduce_blocks")

    @property
    def longest_block(self) -> int:
        """Of those reductions. A tile's n must be a multiple of it."""
        return max((node.source.block for node in self.block_reductions), default=1)

    @cached_property
    def encoded(self) -> tuple[Tensor, ...]:
        """The outputs whose types need no support from the chip."""
        return tuple(tensor for tensor, value in self.outputs if value.op == "encode")

    @cached_property
    def operands(self) -> tuple[Operand, ...]:
        """Those of all products."""
        return tuple(dict.fromkeys(side for each in self.products for side in (each.a, each.b)))

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        """The tensors that are read element by element."""
        return tuple(dict.fromkeys(node.source for node in self.nodes if node.op in _READS))

    @cached_property
    def elementwise(self) -> tuple[Tensor, ...]:
        """The tensors that are read or written element by element: all but the products'."""
        return tuple(dict.fromkeys([*self.inputs, *(tensor for tensor, _ in self.outputs)]))

    @cached_property
    def arguments(self) -> tuple[Tensor | Scalar, ...]:
        operands = [part for side in self.operands for part in side.arguments]
        scalars = [node.source for node in self.nodes if node.op == "scalar"]
        ends = [self.groups.ends] if self.groups else []
        return tuple(dict.fromkeys([*operands, *ends, *self.elementwise, *scalars]))

    @cached_property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(argument for argument in self.arguments if isinstance(argument, Tensor))

    @cached_property
    def axes(self) -> tuple[str, ...]:
        """Those of b, m and n that any tensor has. An output has them all, unless n is reduced.

        Where b counts groups, it is not one of them.
        """
        found = {axis for tensor in self.tensors for axis in tensor.axes}
        if self.reductions and index("n") in self.nodes:  # a row may be gathered and nothing else
            found.add("n")
        return tuple(axis for axis in ("mn" if self.groups else "bmn") if axis in found)

    @property
    def sizes(self) -> tuple[str, ...]:
        """Those that a launch gives."""
        own = (name for tensor in self.tensors for name in tensor.sizes)
        return tuple(dict.fromkeys([*self.axes, *own]))

    @property
    def usual_sizes(self) -> dict[str, int]:
        """What it is tuned for and reported on, if nobody names any."""
        batch = _USUAL_GROUPS if self.groups else 1
        return {name: batch if name == "b" else USUAL_SIZE for name in self.sizes}

    @property
    def needs(self) -> dict[str, expr.Int]:
        """What the sizes of a launch must be, whichever back end runs it."""
        return {"at least one group": expr.less(0, size("b"))} if self.groups else {}

    def check_tables(self, read: Callable[[Tensor], np.ndarray], sizes: Mapping[str, int]) -> None:
        """Refuses indices in memory that are surely a mistake. No kernel relies on this."""
        if self.groups:
            check_ends(read(self.groups.ends), sizes["m"])

    def usual_tables(self, sizes: Mapping[str, int]) -> dict[str, np.ndarray]:
        """Indices with which a launch does its usual work, by their tensors' names."""
        return self.groups.usual_tables(sizes) if self.groups else {}

    def extent(self, tensor: Tensor, axis: str) -> expr.Int:
        """The elements that `tensor` has along one of its axes."""
        return expr.ceil_div(tensor.size(axis), self.block(tensor, axis))

    def block(self, tensor: Tensor, axis: str) -> int:
        """The positions along an axis that share one of the tensor's elements."""
        if axis == "n" and tensor.block > 1:
            return tensor.block
        blocks = (side.block for side in self.operands if tensor in side.per_block)
        return dict(zip(tensor.axes[-2:], next(blocks, ()), strict=False)).get(axis, 1)

    @property
    def fast_axis(self) -> str:
        """The one of m and n along which the elements of the outputs are adjacent, or nearest."""
        if self.block_reductions or any(tensor.dtype.bits < 8 for tensor in self.encoded):
            return "n"
        tensors = (*(out for out, _ in self.outputs), *self.elementwise)
        # A table of rows may have no more axes than their sums do.
        leading = max(tensors, key=lambda x: (bool(self.reductions) and "n" in x.axes, _rank(x)))
        own = _without_table(leading)
        return leading.unit if leading.unit in own else "m" if own[-1:] == ("m",) else "n"

    def _check_output(self, tensor: Tensor, value: Node) -> None:
        if tensor.dtype is not value.dtype:
            raise Error(f"{tensor.name} is {tensor.dtype}, its value {value.dtype}; convert it")
        if tensor.dtype is i64:
            raise Error(f"{tensor.name} is i64, which a kernel cannot store; convert it")
        is_per_row = self.reductions and not _varies_along_n(value)
        table = (TABLE,) if value.op == "scatter" else ()
        whole, per_row = (*self.axes, *table), (*self.axes[:-1], *table)
        if tensor.axes != whole and not (is_per_row and tensor.axes == per_row):
            raise Error(f"the output {tensor.name} must have the axes {', '.join(whole)}")
        if table and tensor.block > 1:
            raise Error(f"{tensor.name} has one element for each block, so it cannot be scattered")

    def _check_blocks(self) -> None:
        last = (
            *self.reductions,
            *self.block_reductions,
            *(x for x in self.nodes if x.op == "load"),
        )
        before = in_order([*(arg for x in last for arg in x.args), *self._positions])
        if any(x.op == "reduce_blocks" for x in before):
            raise Error("no reduction or position can come from a block's; compile two kernels")
        if any(arg.op == "encode" for node in self.nodes for arg in node.args):
            raise Error("an encoded value can only be stored; use convert")
        for tensor in self.encoded:
            if tensor in self.inputs or (tensor.dtype.bits < 8 and tensor.unit != "n"):
                raise Error(f"{tensor.name} must be only written, and if packed, then along n")
        per_block = {out for out, value in self.outputs if _has_blocks_of(value, out.block)}
        for tensor in self.tensors:
            if tensor.block != 1 and (tensor not in per_block or tensor in self.inputs):
                raise Error(f"{tensor.name} must hold a function of its blocks' reductions alone")

    def _check_depths(self) -> None:
        depths = {product.depth for product in self.products}
        sizes = {*self.sizes} - ({"b", GATHERED_ROWS} if self.groups else set())
        if "k" not in depths or len(depths) > 2 or sizes != {*self.axes, *depths}:
            raise Error("beside b, m, n and k, a kernel with a product has only a second k")
        for product in self.products:
            parts = [x for side in (product.a, product.b) for x in side.arguments]
            if any(isinstance(x, Tensor) and product.depth not in x.sizes for x in parts):
                raise Error(f"all that {product.a.tensor.name} meets must have {product.depth}")

    def _check_tables(self) -> None:
        for each in self.nodes:
            if each.op in _READS and (TABLE in each.source.axes) != (each.op == "gather"):
                raise Error(f"{each.source.name} must have the axis t just if it is gathered")
            if each.op in _AT_POSITIONS and self.products:
                raise Error(f"one kernel cannot both multiply matrices and {each.op}; compile two")
            if any(arg.op == "scatter" for arg in each.args):
                raise Error("a scatter can only be an output's whole value")
            if each.op == "gather" and any(x.op == "reduce" for x in in_order(each.args)):
                raise Error("a position cannot come from a reduction; compile two kernels")

    @property
    def _positions(self) -> list[Node]:
        return [each.args[-1] for each in self.nodes if each.op in _AT_POSITIONS]


def from_data(data: Mapping[str, Any]) -> Command | Family:
    """The inverse of `serialize.to_data`."""
    data = serialize.FORMAT.migrated(data, data["format"], "the Command")
    if kind := serialize.kind_of(data):
        family = family_named(kind)
        return family.of_stated(serialize.stated_from(data, kind, family.stated_types()))
    return Command(*serialize.outputs_from(data))


def _rank(tensor: Tensor) -> int:
    return len(_without_table(tensor))


def _without_table(tensor: Tensor) -> tuple[str, ...]:
    return tuple(axis for axis in tensor.axes if axis != TABLE)


def _varies_along_n(value: Node) -> bool:
    under = in_order([value], lambda node: node.op == "reduce")
    return any(_has_n(node) or node.op == "reduce_blocks" for node in under)


def _has_blocks_of(value: Node, block: int) -> bool:
    """Whether it changes along n just from one such block to the next."""
    under = in_order([value], lambda node: node.op in ("reduce", "reduce_blocks"))
    blocks = {node.source.block for node in under if node.op == "reduce_blocks"}
    return min(blocks, default=0) == block and not any(map(_has_n, under))


def _has_n(leaf: Node) -> bool:
    if leaf.op in _READS:
        return "n" in leaf.source.axes
    return leaf.op == "product" or (leaf.op, leaf.source) == ("index", "n")
