"""What an attention kernel computes. It stands wherever a Command does.

A score function is a graph of a Command's operations, over leaves of its own: SCORE, `position`
and `look_up`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any, ClassVar, get_type_hints

import numpy as np

from rocroller import expr
from rocroller.command.family import Family, check_tensor
from rocroller.command.node import Node, apply, constant, in_order, node
from rocroller.command.pages import Pages
from rocroller.command.tensor import USUAL_SIZE, Tensor, size
from rocroller.dtypes import FP8_TYPES, bf16, bool_, f16, f32, i32
from rocroller.errors import Error

SCORE = node("score", f32)  # the product of a query and a key, times the scale
LARGEST_CAP = 128  # of a soft cap that a kernel may compute the short way
MAX_DEPTH, DEPTH_STEP, MIN_SLOTS = 256, 8, 16  # of a head's size, and of a page's
_FUNCTION_TYPES = {"scale": f32, "mask": bool_, "score": f32, "sinks": f32, "out_scale": f32}


def position(axis: str) -> Node:
    """A score's sequence, head, head of keys, query or key: "b", "h", "kv", "i" or "j".

    With pages, a query counts from its sequence's first key, as the keys do.
    """
    return node("index", i32, (), axis)


def small_cap(cap: Node) -> Node:
    """An f32 whose size is at most LARGEST_CAP, in a form from which a kernel can tell that."""
    low, high = (constant(limit, f32) for limit in (-LARGEST_CAP, LARGEST_CAP))
    return apply("minimum", apply("maximum", cap, low), high)


def look_up(tensor: Tensor, *positions: Node) -> Node:
    """The element at one i32 position for each of a tensor's axes, or 0 if it has none there."""
    return node("gather", tensor.dtype, positions, tensor)


@dataclass(frozen=True)
class Attention(Family):
    """For each query, the values weighted by the softmax of its scores.

    Without a `shift`, the last query is aligned with the last key. One that sees no key gives 0.

    Attributes:
        q: [b, h, i, d], or with pages [i, h, d]. It is f16 or bf16.
        k: [b, kv, j, d], or with pages [page, slot, kv, d]. It has the type of q, or an fp8 type.
        v: As k, with e for d.
        out: As q, with e for d.
        depths: The sizes of d and e, which are multiples of 8.
        scale: An f32 that is the same for all of a head's scores. Without a `score` function it
            must be positive and finite, since it is then applied after their maximum is taken.
        causal: Whether a query sees no later key.
        window: If not 0, a query sees only keys that are fewer positions than this from its own.
        mask: A bool, which says whether a query sees a key.
        score: An f32 that takes the place of SCORE.
        sinks: An f32 for each head: one more score, which has no value.
        out_scale: An f32 for each head, by which its results are multiplied.
        lse: As out, without e: the f32 logarithm of the sum of the scores' exponentials.
        shift: [b], an i32 of any value: query i is aligned with key `i + shift[b]`. It is for keys
            without pages, such as a static cache whose length only the device knows.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor
    depths: tuple[int, int]
    scale: Node
    causal: bool = False
    window: int = 0
    mask: Node | None = None
    score: Node | None = None
    sinks: Node | None = None
    out_scale: Node | None = None
    lse: Tensor | None = None
    pages: Pages | None = None
    shift: Tensor | None = None

    kind: ClassVar[str] = "attention"
    written: ClassVar[tuple[str, ...]] = ("out", "lse")
    deciding_sizes: ClassVar[tuple[str, ...]] = ("b", "h", "kv", "i", "j")

    def __post_init__(self) -> None:
        if self.shift and (self.pages or (self.shift.dtype, self.shift.axes) != (i32, ("b",))):
            raise Error(f"{self.shift.name} must be one i32 for each sequence, and have no pages")
        rows = ("i", "h") if self.pages else ("b", "h", "i")
        keys = ("page", "slot", "kv") if self.pages else ("b", "kv", "j")
        check_tensor(self.q, (*rows, "d"), (f16, bf16))
        check_tensor(self.k, (*keys, "d"), (self.q.dtype, *FP8_TYPES))
        check_tensor(self.v, (*keys, "e"), (self.q.dtype, *FP8_TYPES))
        check_tensor(self.out, (*rows, "e"), (f16, bf16, f32))
        check_tensor(self.lse, rows, [f32])
        allowed = range(DEPTH_STEP, MAX_DEPTH + 1, DEPTH_STEP)
        if len(self.depths) != 2 or any(depth not in allowed for depth in self.depths):
            raise Error(f"a head's sizes must be multiples of {DEPTH_STEP} up to {MAX_DEPTH}")
        if not 0 <= self.window < 2**30 or (self.pages and not 0 < self.pages.slots < 2**30):
            raise Error("a window and a page must have under 2^30 keys")
        for name, dtype in _FUNCTION_TYPES.items():
            if (function := getattr(self, name)) and function.dtype is not dtype:
                raise Error(f"the {name} of attention must be {dtype}")
            if function and name != "score" and SCORE in in_order([function]):
                raise Error(f"the {name} of attention cannot depend on a score")

    @property
    def stated(self) -> dict[str, Any]:
        """With the fields of its Pages in place of `pages`."""
        own = super().stated
        pages = own.pop("pages", None)
        return own | {name: x for name, x in (vars(pages) if pages else {}).items() if x}

    @classmethod
    def of_stated(cls, given: dict[str, Any]) -> Attention:
        paging = {x.name: given.pop(x.name) for x in fields(Pages) if x.name in given}
        return cls(**given, pages=Pages(**paging) if paging else None)

    @classmethod
    def stated_types(cls) -> dict[str, Any]:
        return super().stated_types() | get_type_hints(Pages)

    @property
    def usual_sizes(self) -> dict[str, int]:
        """What it is tuned for and reported on, if nobody names any."""
        sizes = {"b": 1, "h": 32, "kv": 8, "d": self.depths[0], "e": self.depths[1]}
        if self.pages:
            batch, slots = 32, self.pages.slots
            entries = -(-USUAL_SIZE // slots)
            sizes |= {"b": batch, "i": batch, "start": batch + 1, "j": entries * slots}
            sizes |= {"slot": slots, "page": batch * entries}
        return {name: sizes.get(name, USUAL_SIZE) for name in self.sizes}

    def block(self, tensor: Tensor, axis: str) -> int:
        """The positions along an axis that share one of the tensor's elements."""
        is_table = self.pages and (tensor, axis) == (self.pages.table, "j")
        return self.pages.slots if self.pages and is_table else 1

    def check_tables(self, read: Callable[[Tensor], np.ndarray], sizes: Mapping[str, int]) -> None:
        if self.pages:
            self.pages.check_tables(read, sizes, self.window)

    def usual_tables(self, sizes: Mapping[str, int]) -> dict[str, np.ndarray]:
        """A shift aligns the last query with the last key."""
        if self.shift:
            return {self.shift.name: np.full(sizes["b"], sizes["j"] - sizes["i"], np.int32)}
        return self.pages.usual_tables(sizes) if self.pages else {}

    @property
    def needs(self) -> dict[str, expr.Int]:
        """What the sizes of a launch must be, in words and as a test."""
        fixed = {"d": self.depths[0], "e": self.depths[1]}
        fixed |= {"slot": self.pages.slots} if self.pages else {}
        found = {f"{axis} = {n}": expr.equal(size(axis), n) for axis, n in fixed.items()}
        excess = size("h") % expr.maximum(size("kv"), 1) + expr.less(size("kv"), 1)
        found["as many heads for each head of keys"] = expr.equal(excess, 0)
        found |= {f"{axis} below 2^30": expr.less(size(axis), 2**30) for axis in "ij"}
        if self.shift:
            reach = size("i") + size("j") + 2 * self.window
            found["i + j + twice the window below 2^30"] = expr.less(reach, 2**30)
        if self.pages:
            axis, more = ("start", 1) if self.pages.query_starts else ("i", 0)
            need = "one query for each sequence, or one start more than there are sequences"
            found[need] = expr.equal(size(axis), size("b") + more)
        return found
