"""A cache of keys and values in pages."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from rocroller.command.family import check_tensor
from rocroller.command.tensor import Tensor
from rocroller.dtypes import i32
from rocroller.errors import Error


@dataclass(frozen=True)
class Pages:
    """Where each sequence's keys lie, and which queries are its own.

    Attributes:
        slots: The keys in one page.
        table: [b, j], with one i32 for each `slots` positions along j.
        lengths: [b], the keys of each sequence.
        query_starts: [start], where each sequence's queries start, and where the last one's end.
            The first is taken for 0. Without it, sequence b has query b.
    """

    slots: int
    table: Tensor
    lengths: Tensor
    query_starts: Tensor | None = None

    def __post_init__(self) -> None:
        check_tensor(self.table, "bj", [i32])
        check_tensor(self.lengths, "b", [i32])
        check_tensor(self.query_starts, ["start"], [i32])

    def check_tables(
        self, read: Callable[[Tensor], np.ndarray], sizes: Mapping[str, int], window: int
    ) -> None:
        """Entries of the page table that no query reaches may hold anything."""
        table, lengths = read(self.table), read(self.lengths)
        starts = read(self.query_starts) if self.query_starts else np.arange(len(lengths) + 1)
        counts = np.diff(starts)
        if starts[0] or (counts < 0).any() or starts[-1] > sizes["i"]:
            raise Error(
                f"query_starts must begin at 0, never fall, and end within {sizes['i']} queries"
            )
        for b in np.flatnonzero((lengths < 0) | (lengths > sizes["j"]))[:1]:
            raise Error(
                f"lengths[{b}] is {lengths[b]}, and a row of page_table holds 0 to {sizes['j']} "
                "keys"
            )
        first = lengths - counts + 1 - window if window else np.zeros_like(lengths)
        held = np.arange(table.shape[1]) * self.slots
        is_reached = (held < lengths[:, None]) & (held + self.slots > first[:, None])
        is_bad = is_reached & (counts > 0)[:, None] & ((table < 0) | (table >= sizes["page"]))
        for b, entry in np.argwhere(is_bad)[:1]:
            raise Error(
                f"page_table[{b}, {entry}] is {table[b, entry]}, and the cache has "
                f"{sizes['page']} pages"
            )

    def usual_tables(self, sizes: Mapping[str, int]) -> dict[str, np.ndarray]:
        """Each sequence fills its row of the table with shuffled pages, and has as many queries."""
        batch, entries = sizes["b"], sizes["j"] // self.slots
        numbers = np.random.default_rng(0).permutation(batch * entries) % max(sizes["page"], 1)
        tables: dict[str, np.ndarray] = {self.table.name: numbers.reshape(batch, entries)}
        tables[self.lengths.name] = np.full(batch, sizes["j"])
        if self.query_starts:
            tables[self.query_starts.name] = np.arange(batch + 1) * sizes["i"] // max(batch, 1)
        return {name: table.astype(np.int32) for name, table in tables.items()}
