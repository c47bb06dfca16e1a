"""Checking paged attention's tables where that needs no wait for a device: on the host."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from rocroller.command import Attention, Tensor
from rocroller.errors import Error
from rocroller.runtime import View


def check(command: Attention, views: Mapping[str, View], sizes: Mapping[str, int]) -> None:
    """Entries of the page table that no query reaches may hold anything."""
    if not (pages := command.pages):
        return

    def read(tensor: Tensor) -> np.ndarray:
        view = views[tensor.name]
        strides = [stride * view.owner.itemsize for stride in view.strides]
        return np.lib.stride_tricks.as_strided(view.owner, view.shape, strides).astype(np.int64)

    table, lengths = read(pages.table), read(pages.lengths)
    starts = read(pages.query_starts) if pages.query_starts else np.arange(len(lengths) + 1)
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
