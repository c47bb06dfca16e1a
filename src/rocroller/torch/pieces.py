"""Weights a few rows at a time, which bounds the temporaries of work on them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

_ELEMENTS_AT_ONCE = 2**24


def pieces(shape: Sequence[int], block_rows: int = 1) -> list[tuple[slice, ...]]:
    """Subscripts that cover a matrix or a stack, and cut no block of so many rows."""
    *stack, rows, depth = [max(extent, 1) for extent in shape]
    steps = [max(_ELEMENTS_AT_ONCE // (rows * depth), 1) for _ in stack]
    steps.append(max(_ELEMENTS_AT_ONCE // (depth * block_rows), 1) * block_rows)
    slices = [
        [slice(start, start + step) for start in range(0, extent, step)]
        for extent, step in zip(shape, steps, strict=False)
    ]
    return list(itertools.product(*slices))
