"""Which of an operand's elements share a scale.

A user's `Block` is for rows and K. Below the API, each array that goes with the data has `Shares`:
for each dimension, how many of the data's positions share one of its elements. None means all.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from rocroller.api.specs import is_number, whole_numbers
from rocroller.errors import Error

Block: TypeAlias = tuple[int | None, int | None]
Shares: TypeAlias = tuple[int | None, ...]

PER_TENSOR: Block = (None, None)
PER_ROW: Block = (1, None)
# What a Command is told of a block that covers all of K. A longer K repeats it, with a stride of 0.
WHOLE_DEPTH = 2**16


def checked(block: Any) -> Block:
    """A user's block, with None in place of -1."""
    if isinstance(block, tuple | list) and len(block) == 2:
        rows, depth = [
            None if x is None or (is_number(x) and x == -1) else _whole(x) for x in block
        ]
        if 0 not in (rows, depth):
            return rows, depth
    raise Error(f"block cannot be {block!r:.40}; give (rows, k), with None for all of either")


def _whole(size: Any) -> int:
    return size if type(size) is int and size > 0 else whole_numbers([size], "a block")[0]


def inferred(scales: Sequence[int], data: Sequence[int]) -> Block:
    """From the shapes, where they leave no doubt."""
    scales, rows = tuple(scales), tuple(data[:-1])
    if rows and scales in (rows, (*rows, 1)):
        return PER_ROW
    if all(extent == 1 for extent in scales) or scales == (*rows[:-1], 1, 1):
        return PER_TENSOR
    raise Error(
        f"scales of shape {scales} are neither per row nor per tensor for data of shape "
        f"{tuple(data)}; say what each covers, as in block=(1, 128)"
    )


def for_each_dim(block: Block, rank: int) -> Shares:
    return (*[1] * (rank - 2), *block)[-rank:]


def counts(shape: Sequence[int], shares: Shares) -> tuple[int, ...]:
    """The blocks along each dimension. The last may be cut short."""
    pairs = zip(shape, shares, strict=True)
    return tuple([1 if share is None else (n + share - 1) // share for n, share in pairs])


def serves(compiled: Shares, given: Shares, shape: Sequence[int]) -> bool:
    """Whether a kernel gives each element of such data its own scale. One for all is broadcast."""
    return all(
        min(ours or extent, extent) == min(theirs or extent, extent) or (ours, theirs) == (1, None)
        for ours, theirs, extent in zip(compiled, given, shape, strict=True)
    )


def shown(shares: Shares) -> str:
    return " x ".join(str(share or "all") for share in shares)
