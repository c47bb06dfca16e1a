"""Checking arrays of indices where that needs no wait for a device: on the host."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from rocroller.command import AnyCommand, Attention
from rocroller.errors import Error
from rocroller.runtime import View


def check(command: AnyCommand, views: Mapping[str, View], sizes: Mapping[str, int]) -> None:
    if isinstance(command, Attention):
        _check_pages(command, views, sizes)
    elif command.groups:
        _check_offsets(_read(views[command.groups.ends.name]), sizes["m"])


def check_experts(view: View, count: int) -> None:
    experts = view.owner
    for at in np.argwhere((experts < -1) | (experts >= count))[:1]:
        raise Error(
            f"experts{at.tolist()} is {experts[tuple(at)]}, and there are {count} experts; give 0 "
            f"to {count - 1}, or -1 for none"
        )


def _check_offsets(ends: np.ndarray, rows: int) -> None:
    starts = np.concatenate([[0], ends[:-1]])
    for at in np.flatnonzero((ends < starts) | (ends > rows))[:1]:
        fault = f"past the {rows} rows" if ends[at] > rows else f"below {starts[at]}"
        raise Error(
            f"offsets[{at}] is {ends[at]}, which is {fault}; give the row at which each group "
            "ends, as the running sum of their sizes"
        )


def _check_pages(command: Attention, views: Mapping[str, View], sizes: Mapping[str, int]) -> None:
    """Entries of the page table that no query reaches may hold anything."""
    if not (pages := command.pages):
        return
    table, lengths = _read(views[pages.table.name]), _read(views[pages.lengths.name])
    given = pages.query_starts
    starts = _read(views[given.name]) if given else np.arange(len(lengths) + 1)
    counts = np.diff(starts)
    if starts[0] or (counts < 0).any() or starts[-1] > sizes["i"]:
        raise Error(
            f"query_starts must begin at 0, never fall, and end within {sizes['i']} queries"
        )
    for b in np.flatnonzero((lengths < 0) | (lengths > sizes["j"]))[:1]:
        raise Error(
            f"lengths[{b}] is {lengths[b]}, and a row of page_table holds 0 to {sizes['j']} keys"
        )
    first = lengths - counts + 1 - command.window if command.window else np.zeros_like(lengths)
    held = np.arange(table.shape[1]) * pages.slots
    is_reached = (held < lengths[:, None]) & (held + pages.slots > first[:, None])
    is_bad = is_reached & (counts > 0)[:, None] & ((table < 0) | (table >= sizes["page"]))
    for b, entry in np.argwhere(is_bad)[:1]:
        page = table[b, entry]
        raise Error(f"page_table[{b}, {entry}] is {page}, and the cache has {sizes['page']} pages")


def _read(view: View) -> np.ndarray:
    strides = [stride * view.owner.itemsize for stride in view.strides]
    return np.lib.stride_tricks.as_strided(view.owner, view.shape, strides).astype(np.int64)
