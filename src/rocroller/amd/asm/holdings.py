"""Which registers the allocator holds at each instruction of the finished code."""

from __future__ import annotations

import itertools

from rocroller.amd.asm.allocate import live_intervals
from rocroller.amd.asm.mir import Inst, Kind
from rocroller.generated import Holding


def holdings(allocated: list[Inst], finished: list[Inst]) -> tuple[Holding, ...]:
    """`allocated` is the code that the allocator saw, before waits and wait states were added."""
    emits = (inst.kind not in (Kind.LABEL, Kind.COMMENT) for inst in finished)
    number = dict(zip(finished, itertools.accumulate(emits, initial=0), strict=False))
    # A far branch has been replaced, and takes the number of the instruction before it.
    at = list(itertools.accumulate((number.get(inst, 0) for inst in allocated), max))
    intervals, _ = live_intervals(allocated)
    return tuple(
        Holding(var.file, var.place or 0, var.size, at[start] if start >= 0 else 0, at[end])
        for var, (start, end) in intervals.items()
    )
