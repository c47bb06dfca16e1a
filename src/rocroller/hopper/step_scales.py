"""The scales and zero points that a consumer thread applies in one K step."""

from __future__ import annotations

from rocroller.expr import Int
from rocroller.hopper import memory
from rocroller.hopper.arithmetic import unpack
from rocroller.hopper.fragment import wgmma_layout
from rocroller.hopper.plan import HopperPlan
from rocroller.hopper.ptx import Ptx, vector
from rocroller.hopper.scales import Loaded, ScaleTable, whole_scale
from rocroller.hopper.tiling import INTERLEAVED_DEPTH
from rocroller.hopper.workgroup import Workgroup
from rocroller.program.dots import Factor
from rocroller.program.runs import moved
from rocroller.program.values import Place, Window


class StepScales:
    """Reads each entry of the tables at `start` when it is first asked for.

    Places count from the thread's first result, and along k from the step's start.
    """

    def __init__(self, ptx: Ptx, plan: HopperPlan, group: Workgroup, start: Int) -> None:
        self._ptx, self._plan, self._start = ptx, plan, start
        own = group.first_place(wgmma_layout(plan.row_axis, plan.column_axis, plan.columns))
        own_k = group.lane % 4 * (INTERLEAVED_DEPTH // 4) if plan.interleaves else 0
        self._first = {**moved(group.corner(group.index_in_tile), own), plan.k: own_k}

    def at(self, factor: Factor, place: Place) -> tuple[Loaded | None, Loaded | None]:
        """A factor's scale and its zero point."""
        scale, zero = (
            self._entry(self._plan.scale_tables[x], place) if isinstance(x, Window) else None
            for x in (factor.scale, factor.zero)
        )
        return scale or whole_scale(self._ptx, factor), zero

    def _entry(self, table: ScaleTable, place: Place) -> Loaded:
        ptx, dtype, length = self._ptx, table.window.tensor.dtype, self._plan.read_length(table)
        number, first = place[table.inner] // table.granules[table.inner] % length, dict(place)
        assert isinstance(number, int)
        first[table.inner] -= number * table.granules[table.inner]
        address = self._start + table.offset(self._first) + (table.start + table.offset(first))

        def read() -> list[str]:
            words = [ptx.register() for _ in range(memory.word_count(dtype, length))]
            shape = memory.shape(length * dtype.bits, words)
            ptx.emit(f"ld.shared{shape}", vector(words), ptx.at(address))
            return words

        return Loaded(dtype, unpack(ptx.once((table.window, address), read), dtype, length)[number])
