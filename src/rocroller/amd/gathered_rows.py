"""Where the rows of a gathered operand lie. A lane looks up its own once for each item."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from rocroller import expr
from rocroller.amd.operands import OperandTile
from rocroller.amd.wave import OUT_OF_RANGE, Wave
from rocroller.compute.evaluate import Evaluator
from rocroller.expr import Int, less, select
from rocroller.layout import LANE, REGISTER, Digit, Layout
from rocroller.program.runs import Run


@dataclass(frozen=True)
class _RowsFrom(Layout):
    """Rows that count from each lane's `first`, which no digits need be able to spell."""

    first: Int = 0

    def position(self, axis: str, **numbers: Any) -> Any:
        return super().position(axis, **numbers) + (self.first if LANE in numbers else 0)


class RowLookUps:
    """`rows` are those of the tile that a lane loads from. The look-ups start here, and nothing
    waits for them until the first `position`."""

    def __init__(
        self, wave: Wave, item: Evaluator, operand: OperandTile, rows: Iterable[Int]
    ) -> None:
        window, axis, bind = operand.window, operand.split.axis, item.indices.bind
        dimension = window.dimension(axis)
        self._wave, self._positions = wave, window.gathered[dimension]
        self._rows_left = bind(window.limit(axis)) - bind(window.spans[dimension].start)
        self._count = bind(window.extent(dimension))
        self._look_ups: dict[Int, tuple[Evaluator, Run]] = {}
        self._found: dict[Int, Int] = {}
        digits = {axis: (Digit(REGISTER, operand.extent),)}
        by_first: dict[Int, Evaluator] = {}
        for row in dict.fromkeys(rows):
            first, further = expr.split_constant(row)
            if first not in by_first:
                by_first[first] = Evaluator(item.machine, _RowsFrom(digits, first), item.indices)
            values, run = self._look_ups[row] = by_first[first], Run({axis: further})
            for node in values.recipe([self._positions]).loads:
                values.load(node, run)

    def position(self, row: Int) -> Int:
        """Unsigned, so that a negative one lies past the end too."""
        if row not in self._found:
            values, run = self._look_ups[row]
            word = self._wave.registers(1, "gathered rows")
            self._wave.set(word, values.evaluate([self._positions], [run])[0])
            self._found[row] = expr.symbol(word, 2**32 - 1)
        return self._found[row]

    def unless_missing(self, row: Int, offset: Int) -> Int:
        """`offset`, or one outside every buffer if the group or the tensor lacks that row."""
        variable, immediate = expr.split_constant(offset)
        count = select(less(row, self._rows_left), self._count, 0)
        return select(less(self.position(row), count), variable, OUT_OF_RANGE) + immediate
