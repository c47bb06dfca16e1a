"""The steps that a search can take from a Solution."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from rocroller.errors import Error
from rocroller.solution import Solution
from rocroller.target import Target

_STAGGERS = (1, 8, 32)


def neighbours(solution: Solution, target: Target, is_measured: bool = False) -> Iterator[Solution]:
    """Each differs in one choice. Many will not fit, which generating them tells."""
    # The timing model has no memory channels, so it cannot judge a stagger.
    unmodelled = [{"stagger": n} for n in _STAGGERS] if is_measured and target.is_amd else []
    for change in (*unmodelled, *_changes(solution, target)):
        try:
            yield replace(solution, **change)
        except Error:
            continue


def _changes(solution: Solution, target: Target) -> Iterator[dict[str, Any]]:
    m, n, k = solution.tile
    yield from ({"stages": solution.stages + step} for step in (1, -1))
    yield from ({"tile": (m, n, depth)} for depth in (2 * k, k // 2))
    yield from (
        {"group_size": size} for size in (2 * solution.group_size, solution.group_size // 2)
    )
    yield {"group_axis": "n" if solution.group_axis == "m" else "m"}
    plain = {"split_k": 1, "stream_k": "None", "persistent": False, "overlap_tiles": False}
    plain |= {"deferred_stores": 0}
    splits = solution.split_k
    yield from (plain | {"split_k": count} for count in (splits + 1, splits - 1, 2 * splits))
    if not target.is_amd:
        yield from ({"cluster": cluster} for cluster in ((1, 1), (2, 1), (1, 2)))
        return
    yield from ({"prefetch": solution.prefetch + step} for step in (1, -1))
    if "lds" in (solution.load_scale_a, solution.load_scale_b):
        yield from ({"scale_tiles": n} for n in (2 * solution.scale_tiles, 1))
    overlap = {"overlap_tiles": solution.k_waves == 1, "deferred_stores": solution.deferred_stores}
    yield from (plain | overlap | mode for mode in ({"persistent": True}, {"stream_k": "TwoTile"}))
    if solution.overlap_tiles:
        yield from ({"deferred_stores": solution.deferred_stores + step} for step in (4, -4))
    yield {"xcds": 0 if solution.xcds else target.xcds}
    yield {"waves": solution.waves[::-1]}
    yield from ({"k_waves": count} for count in (2 * solution.k_waves, solution.k_waves // 2))
    through_lds = "direct" if 16 in target.direct_load_bytes else "lds"
    through_lds = "tensor" if "tensor_loads" in target.traits else through_lds
    for field in ("load_a", "load_b"):
        path = through_lds if getattr(solution, field) == "registers" else "registers"
        yield {field: path, "prefetch": max(solution.prefetch, 2 if path == "registers" else 0)}
    yield from ({x: not getattr(solution, x)} for x in ("nontemporal_a", "nontemporal_b"))
    yield {"lds_prefetch": 2 if solution.lds_prefetch == 1 else 1}
    if solution.waves == (2, 2) and solution.k_waves == 1:
        yield {"waves": (2, 4)}
        yield {"waves": (2, 4), "ping_pong": True, "lds_prefetch": 0}
