"""All the scales and zero points that a consumer thread applies in one K step."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rocroller.command.codes import f32_bits
from rocroller.dtypes import f32
from rocroller.expr import Int
from rocroller.hopper.arithmetic import in_register
from rocroller.hopper.block_scales import BlockScales, Loaded, as_f32, whole_scale
from rocroller.hopper.fragment import wgmma_layout
from rocroller.hopper.plan import HopperPlan
from rocroller.hopper.ptx import Ptx
from rocroller.hopper.tiling import ROWS
from rocroller.hopper.work import WorkgroupItem
from rocroller.hopper.workgroup import Workgroup
from rocroller.program.dots import Factor
from rocroller.program.ir import Place, Window
from rocroller.program.runs import moved


class StepScales:
    """Places count from the thread's first result, and along k from the step's start."""

    def __init__(self, ptx: Ptx, plan: HopperPlan, group: Workgroup, item: WorkgroupItem) -> None:
        self._ptx, self._plan = ptx, plan
        layout = wgmma_layout(
            plan.row_axis, plan.column_axis, plan.warpgroup_tile[plan.column_axis]
        )
        own = {a: layout.position(a, wave=group.warp, lane=group.lane) for a in plan.axes}
        first = moved(moved(item.corner, group.corner(group.index_in_tile)), own)
        first = {**first, plan.k: item.first_step * plan.tile[plan.k]}
        blocks = range(0, plan.warpgroup_tile[plan.row_axis], ROWS)
        offsets = {
            plan.row_axis: [
                block + row for block in blocks for row in layout.offsets(plan.row_axis)
            ],
            plan.column_axis: layout.offsets(plan.column_axis),
            plan.k: range(0, plan.tile[plan.k], plan.depth),
        }
        self._tensors: dict[Window, BlockScales] = {}
        for factor in plan.consumers_factors:
            granules = plan.granules(factor)
            positions = itertools.product(*(offsets[axis] for axis in granules))
            places = [dict(zip(granules, each, strict=True)) for each in positions]
            for window in (x for x in (factor.scale, factor.zero) if isinstance(x, Window)):
                where = first, item.indices.bind, places, granules
                self._tensors[window] = BlockScales(ptx, window, *where, plan.k, plan.tile[plan.k])

    @contextmanager
    def of_step(self, step: Int) -> Iterator[None]:
        """Those of the next step are on their way during this block."""
        for tensor in self._tensors.values():
            tensor.start_loads((step + 1) * self._plan.tile[self._plan.k])
        yield
        for tensor in self._tensors.values():
            tensor.advance()

    def at(self, factor: Factor, place: Place) -> tuple[Loaded | None, Loaded | None]:
        """A factor's scale and its zero point."""
        scale, zero = (
            self._tensors[x].at(place) if isinstance(x, Window) else None
            for x in (factor.scale, factor.zero)
        )
        return scale or whole_scale(self._ptx, factor), zero

    def product(self, factors: Sequence[Factor], place: Place) -> str:
        """Of the factors' scales, as an f32."""
        ptx = self._ptx
        scales = [as_f32(ptx, x) for x, _ in (self.at(each, place) for each in factors) if x]
        if len(scales) < 2:
            return in_register(ptx, scales[0] if scales else f32_bits(1), f32)
        return ptx.once(("product", *scales), lambda: ptx.op("mul.rn.f32", *scales))
