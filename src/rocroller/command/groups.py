"""Groups of a product's rows, each of which meets a matrix of its own: a model's experts, say."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from rocroller.command.node import Node, in_order
from rocroller.command.product import Product
from rocroller.command.tensor import GATHERED_ROWS, Tensor
from rocroller.dtypes import i32, i64
from rocroller.errors import Error

INDEX_TYPES = (i32, i64)


@dataclass(frozen=True)
class Groups:
    """In a Command that has them, b counts the groups, and no output has that axis. Each row takes
    its own group's part of any tensor that does.

    Attributes:
        ends: [b], the row at which each group ends and the next starts. The first starts at 0.
        rows: If given, an i32 function of m: the row of the first operands to multiply there. Their
            size along m is then GATHERED_ROWS, and a row that they lack is zeros.
        fills: Whether the rows after the last group are written. Their products, and what they
            load along b, are 0.
    """

    ends: Tensor
    rows: Node | None = None
    fills: bool = True

    def check(self, products: Iterable[Product], elementwise: Iterable[Tensor]) -> None:
        ends, products = self.ends, list(products)
        if ends.axes != ("b",) or ends.dtype not in INDEX_TYPES:
            raise Error(f"{ends.name} must have one int32 or int64 for each group")
        if {product.depth for product in products} != {"k"}:
            raise Error("a kernel with groups has products, all of one K; compile one for each")
        for product in products:
            self._check_product(product)
        for tensor in elementwise:
            if {"b", "m"} <= {*tensor.axes}:
                raise Error(f"{tensor.name} can follow the groups or the rows, but not both")
        leaves = [x for x in in_order([self.rows] if self.rows else []) if x.source is not None]
        if self.rows and (self.rows.dtype is not i32 or not all(map(_follows_rows, leaves))):
            raise Error("the rows to gather must be i32, and depend on nothing but m")

    def usual_tables(self, sizes: Mapping[str, int]) -> dict[str, np.ndarray]:
        """The groups are equal, and gathered rows are taken in turn."""
        ends = np.arange(1, sizes["b"] + 1) * sizes["m"] // sizes["b"]
        rows = np.arange(sizes["m"]) % max(sizes.get(GATHERED_ROWS, 1), 1)
        leaves = in_order([self.rows] if self.rows else [])
        read = [each.source for each in leaves if each.op == "load" and each.source.axes]
        tables = {self.ends: ends} | dict.fromkeys(read, rows)
        return {tensor.name: values.astype(tensor.dtype.numpy) for tensor, values in tables.items()}

    def _check_product(self, product: Product) -> None:
        a, wanted = product.a, (GATHERED_ROWS if self.rows else "m", "k")
        if "b" not in product.b.tensor.axes:
            raise Error("one kernel cannot have a grouped product and a plain one; compile two")
        if any(part.sizes != wanted for part in (a.tensor, *a.per_block)):
            raise Error(f"with groups, {a.tensor.name} and its scales must have the sizes {wanted}")
        is_blocked = a.per_block and a.block[0] > 1
        if is_blocked or a.tensor.unit != "k" or any(x.blocking for x in (a.tensor, *a.per_block)):
            raise Error(
                f"groups may start at any row, so those of {a.tensor.name} must be contiguous, "
                "not shuffled, and share no scales"
            )


def check_ends(ends: np.ndarray, rows: int) -> None:
    starts = np.concatenate([[0], ends[:-1]])
    for at in np.flatnonzero((ends < starts) | (ends > rows))[:1]:
        fault = f"past the {rows} rows" if ends[at] > rows else f"below {starts[at]}"
        raise Error(
            f"offsets[{at}] is {ends[at]}, which is {fault}; give the row at which each group "
            "ends, as the running sum of their sizes"
        )


def _follows_rows(leaf: Node) -> bool:
    if leaf.op == "load":
        return {*leaf.source.axes} <= {"m"}
    return leaf.op in ("constant", "scalar", "word") or (leaf.op, leaf.source) == ("index", "m")
