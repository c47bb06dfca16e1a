"""Transposing reads of LDS: lanes address a block line by line, and receive it column by column."""

from __future__ import annotations

from typing import Any

from rocroller.target import Target

_ROW_LANES = 16
# Where transposes are paired, by an element's bits: the adjacent lanes that address adjacent lines.
_ADJACENT_LINES = {16: 8, 8: 4, 6: 4, 4: 8}


def transposed_run(target: Target, bits: int) -> int:
    """Elements that such a read takes from each lane, and gives to each."""
    if bits == 16 and "paired_transposes" in target.traits:
        return 8
    return 16 if bits == 6 else 64 // bits


def addressed(target: Target, bits: int, lane: Any, row: Any, group: Any) -> tuple[Any, Any, Any]:
    """From the row and the group along k that a lane receives, those that it addresses, and its
    line among that group's."""
    run = transposed_run(target, bits)
    if "paired_transposes" not in target.traits:
        per_line = _ROW_LANES // run
        first = row // _ROW_LANES * _ROW_LANES + lane % per_line * run
        return first, group, lane % _ROW_LANES // per_line
    # The lanes take turns between two blocks, each of which `run` adjacent lanes receive.
    adjacent = _ADJACENT_LINES[bits]
    block = lane // adjacent % 2
    line = lane % (2 * run) // (2 * adjacent) * adjacent + lane % adjacent
    return (0 * row, block, line) if run == _ROW_LANES else (block * run, group, line)
