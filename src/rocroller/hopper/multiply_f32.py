"""A consumer's main loop for f32, on the FMA units: the tensor cores would round it to 10 bits.

The sums lie in the threads as wgmma's do, so everything around this loop is shared.
"""

from __future__ import annotations

from collections.abc import Callable

from rocroller.expr import Int
from rocroller.hopper.fragment import Fragment
from rocroller.hopper.memory import moved, shape
from rocroller.hopper.plan import HopperPlan
from rocroller.hopper.ptx import Ptx, vector
from rocroller.hopper.ring import Ring
from rocroller.hopper.tiling import StagedOperand
from rocroller.hopper.workgroup import Workgroup

_DEPTH = 4  # of one 16-byte read


class F32Multiplier:
    def __init__(self, ptx: Ptx, plan: HopperPlan, group: Workgroup, ring: Ring) -> None:
        self._ptx, self._plan, self._ring = ptx, plan, ring
        fragment, corner = Fragment(ptx, plan, group), group.corner(group.index_in_tile)
        chunks = (moved(corner, plan.chunk_corner(chunk)) for chunk in range(plan.chunks))
        self._places = [
            p for chunk in chunks for pair in fragment.pairs(chunk) for p in pair.places()
        ]

    def run(self, steps: Int, before_last_wait: Callable[[], None]) -> list[str]:
        """The sums over the next `steps` stages, chunk after chunk."""
        ptx, plan = self._ptx, self._plan
        sums = [ptx.op("mov.b32", 0) for _ in self._places]
        with ptx.repeat("multiply", steps):
            stage = self._ring.next_full()
            with ptx.repeat("depth", plan.tile["k"] // _DEPTH) as turn:
                a, b = (self._read(plan.sides[axis], stage, turn * _DEPTH) for axis in "mn")
                for k in range(_DEPTH):
                    for total, place in zip(sums, self._places, strict=True):
                        ptx.emit("fma.rn.f32", total, a[place["m"]][k], b[place["n"]][k], total)
            self._ring.release_after_reads(stage)
        before_last_wait()
        return sums

    def _read(self, side: StagedOperand, stage: Int, k: Int) -> dict[Int, list[str]]:
        """The next elements along k, for each of this thread's rows of an operand."""
        ptx, layout, start = self._ptx, side.layout, self._ring.start(stage) + side.start
        count = _DEPTH if layout.inner == "k" else 1
        rows = dict.fromkeys(place[side.axis] for place in self._places)
        held = {row: [ptx.register() for _ in range(_DEPTH)] for row in rows}
        for row, words in held.items():
            for i in range(0, _DEPTH, count):
                address = ptx.at(start + layout.swizzled({side.axis: row, "k": k + i}))
                part = words[i : i + count]
                ptx.emit(f"ld.shared{shape(32 * count, part)}", vector(part), address)
        return held
