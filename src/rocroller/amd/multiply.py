"""Lowers the matrix instructions of a K tile, with the arithmetic that quantised operands need.

Scales reach a sum in one of three ways. An MX instruction takes them itself. A factor that is
dequantised takes them before it is multiplied. Otherwise each block's products are summed apart,
and that sum times the scales is added to the accumulator.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import NamedTuple

from rocroller.amd.dequantise import Dequantiser, Stored
from rocroller.amd.geometry import Geometry, WaveSplit
from rocroller.amd.operand_steps import OperandSteps
from rocroller.amd.operands import name_of
from rocroller.amd.packing import as_factor, unpacked
from rocroller.amd.steps import Interval
from rocroller.amd.wave import Field, Registers, Wave, bytes_of
from rocroller.contract import Argument
from rocroller.dtypes import E8M0_BIAS, e8m0, f32
from rocroller.program.dots import Factor
from rocroller.program.values import Window

UNPACK_LEAD = 3  # matrix instructions between the rearranging of a fragment and its first use
_FEW_PRODUCTS = 2  # of each fragment, which cannot hide its dequantising
SCALING_LAG = 3  # and between the last of a block's sum and its use, which must wait for it


class ResultTile(NamedTuple):
    """Names the registers that one matrix instruction adds to."""

    accumulator: int
    column: int
    row: int


Accumulators = dict[ResultTile, Registers]  # in the order of the accumulators' layout


class _Product(NamedTuple):
    """One matrix instruction."""

    k_step: int
    dot: int
    column: int
    row: int


class _Side(NamedTuple):
    """One factor of a dot, with the steps of each of its tensors by role."""

    factor: Factor
    steps: dict[str, OperandSteps]
    whole_scale: Field | None


class WaveMultiplier:
    def __init__(
        self,
        wave: Wave,
        geometry: Geometry,
        operands: Mapping[str, OperandSteps],
        accumulators: Accumulators,
    ) -> None:
        self._wave, self._geometry, self._accumulators = wave, geometry, accumulators
        splits, dots = (geometry.rows, geometry.columns), geometry.dots
        sides = {
            factor: self._side(split, factor, operands)
            for split in splits
            for factor in dots.factors(split.side)
        }
        self._sides = [[sides[dot.factors[split.side]] for split in splits] for dot in dots.dots]
        self._is_thin = all(
            other.repeats <= _FEW_PRODUCTS
            for split, other in (splits, splits[::-1])
            if any(factor.dequantised for factor in dots.factors(split.side))
        )
        self._dequantiser = Dequantiser(wave, self._is_thin)
        self._tile = self._phase = 0
        self._started: set[ResultTile] = set()
        self._dequantising = 0  # instructions that the last fragment took
        self._ready: dict[tuple[Factor, int, int], Registers] = {}
        self._ready_scales: dict[tuple[Factor, int, int], Registers] = {}
        self._values: dict[tuple[Factor, int], Registers] = {}  # dequantised, for a whole phase

    def multiply(self, tile: int, phase: int, time: Interval, is_first: bool) -> None:
        """In the K tile that `is_first`, an accumulator is not read until it has been written."""
        wave, geometry = self._wave, self._geometry
        self._tile, self._phase = tile, phase
        self._ready, self._ready_scales, self._values = {}, {}, {}
        if phase == 0 or not self._scales_stay:
            self._dequantiser = Dequantiser(wave, self._is_thin)
        order, lead = self._order()
        pace = (time.end - time.start) / len(order)
        sums: dict[ResultTile, Registers] = {}
        for i, product in enumerate(order):
            spread = lead * pace / self._dequantising if self._dequantising else 0
            wave.deadline(time.start + (i - lead) * pace, spread)
            sides = [*zip(self._sides[product.dot], (product.row, product.column), strict=True)]
            a, b = (self._fragment(side, its, product.k_step) for side, its in sides)
            scales = self._mx_scales(product)
            wave.deadline(time.start + i * pace)
            result = ResultTile(geometry.dots.dots[product.dot].accumulator, *product[2:])
            total = self._accumulators[result]
            is_unset = is_first and result not in self._started
            if not geometry.sum_steps:
                wave.multiply(geometry.instruction, total, (a, b), 0 if is_unset else total, scales)
                self._started.add(result)
                continue
            addend = sums.pop(result, None)
            into = addend or wave.registers(len(total))
            wave.multiply(geometry.instruction, into, (a, b), addend or 0, None)
            if (product.k_step + 1) % geometry.sum_steps:
                sums[result] = into
            else:
                wave.deadline(time.start + (i + SCALING_LAG) * pace)
                self._add_scaled(total, into, product, is_unset)
                self._started.add(result)

    @property
    def _scales_stay(self) -> bool:
        """Whether each keeps its register through a K tile, and so says which scale it is."""
        steps = (x for sides in self._sides for side in sides for x in side.steps.values())
        return all(each.is_read_at_once for each in steps if each.operand.is_scale)

    def _order(self) -> tuple[list[_Product], int]:
        """The phase's instructions, and by how many of them a fragment is prepared ahead.

        An accumulator's instructions are as far apart as they can be, so none waits. But a block's
        sum is finished soon, to free its registers. And a dequantised fragment is used up while the
        next one is made.
        """
        geometry, phase = self._geometry, self._geometry.phases[self._phase]
        ranges = range(len(self._sides)), phase.columns, range(geometry.rows.repeats)
        order = [*itertools.starmap(_Product, itertools.product(phase.k_steps, *ranges))]
        if steps := geometry.sum_steps:
            order.sort(key=lambda x: (x.k_step // steps, x.dot, x.column, x.row // 2))
        for side, axis in zip(self._sides[0], ("row", "column"), strict=True):
            if side.factor.dequantised:
                order.sort(key=lambda x: (getattr(x, axis), x.dot))
                return order, len(order) // len({(getattr(x, axis), x.dot) for x in order})
        return order, UNPACK_LEAD

    def _fragment(self, side: _Side, tile: int, k_step: int) -> Registers:
        key = side.factor, tile, k_step
        if key not in self._ready:
            if side.factor.dequantised:
                bytes_ = self._dequantised(side, tile, k_step)
            else:
                bytes_ = side.steps["data"].fragment(self._tile, self._phase, (tile, k_step))
            self._ready[key] = as_factor(self._wave, self._geometry.instruction, bytes_)
        return self._ready[key]

    def _dequantised(self, side: _Side, tile: int, k_step: int) -> list[Field]:
        """The fragment is made with those of the phase's other steps."""
        factor, steps = side.factor, self._geometry.phases[self._phase].k_steps
        assert factor.dequantised
        if (factor, tile) not in self._values:
            codes = side.steps["data"].fragment(self._tile, self._phase, (tile, steps.start))
            scale, zero = (self._stored(side, x, tile, k_step)[0] for x in ("scale", "zero"))
            types, length = (factor.window.tensor.dtype, factor.dequantised), self._wave.length
            self._values[factor, tile] = self._dequantiser.dequantised(codes, *types, scale, zero)
            self._dequantising = self._wave.length - length + UNPACK_LEAD
        words = self._values[factor, tile]
        count = 4 * len(words) // len(steps)
        return bytes_of(words, steps.index(k_step) * count, count)

    def _stored(self, side: _Side, role: str, tile: int, k_step: int) -> list[Stored | None]:
        """A lane's scale or zero point, or one for each of its results. None stands for neither."""
        if steps := side.steps.get(role):
            dtype = steps.operand.tensor.dtype
            bytes_ = steps.fragment(self._tile, self._phase, (tile, k_step))
            return [Stored(dtype, place) for place in bytes_[:: dtype.bits // 8]]
        return [Stored(e8m0, side.whole_scale) if side.whole_scale and role == "scale" else None]

    def _scales(self, product: _Product) -> list[list[Stored | None]]:
        sides = zip(self._sides[product.dot], (product.row, product.column), strict=True)
        return [self._stored(side, "scale", tile, product.k_step) for side, tile in sides]

    def _mx_scales(self, product: _Product) -> tuple[Field, Field] | None:
        if not self._geometry.dots.types.is_scaled:
            return None
        sides = zip(self._sides[product.dot], (product.row, product.column), strict=True)
        a, b = (self._mx_scale(side, tile, product.k_step) for side, tile in sides)
        return a, b

    def _mx_scale(self, side: _Side, tile: int, k_step: int) -> Field:
        if side.whole_scale:
            return side.whole_scale
        bytes_ = side.steps["scale"].fragment(self._tile, self._phase, (tile, k_step))
        if len(bytes_) == 1:
            return bytes_[0]
        key = side.factor, tile, k_step
        if key not in self._ready_scales:
            self._ready_scales[key] = self._wave.gather(bytes_)
        return Field(self._ready_scales[key], 0)

    def _add_scaled(
        self, total: Registers, sums: Registers, product: _Product, is_unset: bool
    ) -> None:
        wave = self._wave
        of_rows, (of_column,) = self._scales(product)
        factors = [self._dequantiser.product(of_row, of_column) for of_row in of_rows]
        totals, terms = unpacked(f32, total), unpacked(f32, sums)
        if (summed_in := self._geometry.instruction.accumulator) is not f32:
            terms = wave.convert(summed_in, f32, terms)
        factors *= len(totals) // len(factors)
        wave.compute(
            "fma", f32, terms, factors, [0] * len(totals) if is_unset else totals, into=totals
        )

    def _side(
        self, split: WaveSplit, factor: Factor, operands: Mapping[str, OperandSteps]
    ) -> _Side:
        names = {role: name_of(self._geometry, split, factor, role) for role in factor.windows}
        steps = {role: operands[name] for role, name in names.items()}
        return _Side(factor, steps, self._whole_scale(factor))

    def _whole_scale(self, factor: Factor) -> Field | None:
        """The one scale of a factor that has no tensor of them, if it needs one."""
        wave, scale = self._wave, factor.scale
        if isinstance(scale, Window) or not (scale or self._geometry.dots.types.is_scaled):
            return None
        argument = scale and Argument(scale.source.name, "u32", scale.source.bits)
        word = wave.registers(1)
        wave.set(word, [wave.value(wave.declare(argument)) if argument else E8M0_BIAS])
        count = self._geometry.lane_scales
        return Field(wave.gather([Field(word, 0)] * count) if count > 1 else word, 0)
