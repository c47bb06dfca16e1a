"""How a chain's tile is dealt to waves, lanes and registers.

Both dots take a stream as the matrix instruction's A, and the tile's rows as its columns. So a lane
keeps its rows from the scores to the accumulator. A stream's lines may feed the instruction's rows
in any order, and are so ordered that a lane's scores are the B of the second dot as they lie.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rocroller.amd.fit import lane_groups
from rocroller.expr import ceil_div
from rocroller.layout import LANE, REGISTER, WAVE, Digit, Layout
from rocroller.program.chains import Chain
from rocroller.program.values import Place
from rocroller.target import MatrixInstruction, Target

RUN = 8  # elements of 16 bits in the widest access
ELEMENT_BYTES = 2


@dataclass(frozen=True)
class ChainGeometry:
    """The `row_waves` share the rows. Each of the `column_waves` computes the same scores, and
    keeps its own part of the accumulator."""

    chain: Chain
    target: Target
    instruction: MatrixInstruction
    row_waves: int
    column_waves: int

    @property
    def waves(self) -> int:
        return self.row_waves * self.column_waves

    @property
    def groups(self) -> int:
        """Lanes that hold a result's same column."""
        return self.target.wave_size // self.instruction.size

    @property
    def k_groups(self) -> int:
        return lane_groups(self.instruction, self.target)

    @property
    def result_words(self) -> int:
        return self.instruction.lane_results(self.target.wave_size)

    @property
    def lane_k(self) -> int:
        """Elements of an operand that a lane gives to one instruction."""
        return self.instruction.k // self.k_groups

    @property
    def run(self) -> int:
        """Neighbours along k in a lane's fragment. They may feed several instructions."""
        return max(RUN * self.groups // self.k_groups, self.lane_k)

    @property
    def step(self) -> int:
        """Positions along k that the fragments of all lanes cover."""
        return self.run * self.k_groups

    @property
    def own_run(self) -> int:
        """Of those, the neighbours whose scores one lane holds."""
        return self.step // self.groups

    @property
    def reads_transposed(self) -> bool:
        return 8 * ELEMENT_BYTES in self.target.transposing_read_bits

    @property
    def least_trip(self) -> int:
        return max(self.instruction.size, self.step)

    @property
    def least_rows(self) -> int:
        return self.instruction.size * self.row_waves

    @property
    def rows(self) -> int:
        return math.prod(span.extent for span in self.chain.rows)

    @property
    def row_tiles(self) -> int:
        """Of one wave."""
        return self.rows // self.least_rows

    def tiles(self, axis: str) -> int:
        """A wave's results along the loop's axis, or along the accumulator's own."""
        return self.layout.held([axis]) // self.result_words

    @cached_property
    def layout(self) -> Layout:
        """Registers are numbered along each axis by itself, and along all rows as one.

        Raises ValueError if the rows' axes cut across a wave's digits.
        """
        chain, size = self.chain, self.instruction.size
        depth, along, across = chain.keys.across, chain.loop.span, chain.values.across
        steps = Digit(REGISTER, ceil_div(depth.extent, self.step), self.run)
        # A transposing read has no bank conflict only if it takes whole runs.
        run = min(RUN, self.result_words) if self.reads_transposed else RUN
        digits = {
            depth.axis: (Digit(REGISTER, self.run), Digit(LANE, self.k_groups, size), steps),
            across.axis: self._results(across.extent, run, self.column_waves),
            along.axis: self._results(along.extent, self.own_run, 1),
        }
        return Layout(digits | self.over_rows(Digit(LANE, size), Digit(REGISTER, self.row_tiles)))

    def over_rows(self, *in_wave: Digit) -> dict[str, tuple[Digit, ...]]:
        """The digits of the rows' axes, from those that number one wave's rows."""
        digits, left = {}, (*in_wave, Digit(WAVE, self.row_waves, self.column_waves))
        for span in self.chain.rows:
            digits[span.axis], left = Layout({"": left}).divided("", span.extent)
        return digits

    def register(self, place: Place, axis: str) -> tuple[int, int]:
        """The tile of rows that holds a lane's element, and its register along one more axis."""
        rows = {span.axis: place[span.axis] for span in self.chain.rows}
        number = self.layout.number
        return number(REGISTER, **rows), number(REGISTER, **{axis: place[axis]})

    def line(self, axis: str, wave: Any, row: Any) -> Any:
        """Where along `axis` the line lies that feeds a row of a wave's first instruction."""
        result = self.instruction.result_layout(self.target.wave_size)
        owners = {owner: result.number(owner, row=row) for owner in (REGISTER, LANE)}
        return self.layout.position(axis, wave=wave, **owners)

    def tile_start(self, axis: str, tile: int) -> int:
        """What a later instruction adds to that."""
        return int(self.layout.position(axis, register=tile * self.result_words))

    def _results(self, extent: int, run: int, waves: int) -> tuple[Digit, ...]:
        """Only the highest digit may be other than a power of two, so the others own their bits."""
        held = max(run, self.result_words)
        return (
            Digit(REGISTER, run),
            Digit(LANE, self.groups, self.instruction.size),
            Digit(REGISTER, held // run, run),
            Digit(WAVE, waves),
            Digit(REGISTER, ceil_div(extent, held * self.groups * waves), held),
        )
