"""The Solution for a sort, on any chip. It is over in microseconds, so items are small and many."""

from __future__ import annotations

from collections.abc import Mapping

from rocroller.choose.direct import USUAL_THREADS
from rocroller.choose.order import FREE, Order
from rocroller.command import Sorting
from rocroller.command.sorting import CHUNK_STEP
from rocroller.solution import Solution
from rocroller.target import Target


def candidates(
    command: Sorting, target: Target, sizes: Mapping[str, int], order: Order = FREE
) -> list[Solution]:
    """It only counts, so its `order` is always free."""
    tile = (64, CHUNK_STEP // 2, 16) if command.counts and command.ends else (8, 2 * CHUNK_STEP, 1)
    waves = USUAL_THREADS // target.wave_size, 1
    return [Solution(tile=tile, waves=waves, launch_next=not target.is_amd)]
