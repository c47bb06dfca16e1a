"""An operand whose rows are gathered, which TMA cannot do.

Each of the producer's warps loads an item's row numbers once, and its lanes keep one of every 32.
A shuffle then tells a thread where the line that it copies lies.
"""

from __future__ import annotations

from rocroller import expr
from rocroller.command import Node
from rocroller.command.tensor import GATHERED_ROWS, size
from rocroller.compute.evaluate import Evaluator
from rocroller.compute.machine import Gathered
from rocroller.contract import Predicate
from rocroller.dtypes import i32, u32
from rocroller.expr import INDEX_MAX, Int
from rocroller.hopper.arithmetic import in_register
from rocroller.hopper.machine import WARP, PtxMachine
from rocroller.hopper.plan import HopperPlan
from rocroller.hopper.staging import PIECE, StagedOperand
from rocroller.hopper.tiling import WARPGROUP
from rocroller.hopper.work import WorkgroupItem
from rocroller.layout import LANE, REGISTER, Digit, Layout
from rocroller.program import build
from rocroller.program.runs import Run
from rocroller.program.values import Window


class GatheredRows:
    """Those of one item. Whole warps call each method."""

    def __init__(
        self, machine: PtxMachine, plan: HopperPlan, item: WorkgroupItem, window: Window
    ) -> None:
        self._ptx, self._plan, self._axis = machine.ptx, plan, plan.axes[0]
        count = expr.ceil_div(plan.tile[self._axis], WARP)
        layout = Layout({self._axis: (Digit(LANE, WARP), Digit(REGISTER, count))})
        values = Evaluator(machine, layout, item.indices.inner(item.corner))
        runs = [Run({self._axis: WARP * i}) for i in range(count)]
        (rows,) = values.evaluate([_existing_rows(window)], runs)
        self._registers = [in_register(machine.ptx, row, i32) for row in rows]

    def at(self, line: Int) -> Gathered:
        row = self._row(line)
        return Gathered(self._axis, expr.maximum(row, 0), expr.less(-1, row), False)

    def look_up(self, operand: StagedOperand, thread: Int) -> None:
        """Where a whole warpgroup copies, each thread has few lines, and can keep their rows."""
        pieces = operand.layout.span // PIECE
        for line in range(0, operand.layout.lines, WARPGROUP // pieces):
            self._row(thread // pieces + line)

    def start_copies(
        self, operand: StagedOperand, thread: Int, threads: int, k: Int, start: Int
    ) -> None:
        """Of an aligned tile, past the registers. Adjacent threads take adjacent pieces."""
        ptx, plan, layout, tensor = self._ptx, self._plan, operand.layout, operand.window.tensor
        pieces = layout.span // PIECE
        own = {
            plan.k: thread % pieces * (PIECE // layout.element_bytes),
            self._axis: thread // pieces,
        }
        first = ptx.argument(tensor.address, "pointer", tensor.name, tensor.name)
        first = ptx.op("mad.wide.s32", k + own[plan.k], layout.element_bytes, first, kind="b64")
        stride = ptx.named(f"{tensor.name}_row_bytes", _row_bytes(operand))
        left = operand.window.limit(plan.k) - k - own[plan.k]
        for line in range(0, layout.lines, threads // pieces):
            row = self._row(own[self._axis] + line)
            source = ptx.op("mad.wide.s32", row, stride, first, kind="b64")
            in_tile = expr.less(own[self._axis], layout.lines - line)
            for column in range(0, plan.tile[plan.k], layout.width):
                exists = ptx.all_of(expr.less(-1, row), expr.less(column, left))
                gives_zeros = ptx.op("not.pred", exists, kind="pred")
                # The permutation repeats every 8 lines, so few addresses serve all.
                place = {plan.k: own[plan.k], self._axis: own[self._axis] + line % 8}
                further = layout.offset({plan.k: column, self._axis: line - line % 8})
                target = ptx.at(start + layout.swizzled(place) + (operand.start + further))
                address = f"[{source}+{column * layout.element_bytes}]"
                ptx.emit(
                    "cp.async.cg.shared.global", target, address, PIECE, gives_zeros, when=in_tile
                )

    def _row(self, line: Int) -> Int:
        """Where a line of the tile lies, or -1."""
        return self._ptx.once((self, line), lambda: self._shuffled(line))

    def _shuffled(self, line: Int) -> Int:
        ptx, last = self._ptx, len(self._registers) - 1
        first, most = (min(bound // WARP, last) for bound in expr.bounds(line))
        row: Int = -1
        for i in range(first, most + 1):
            word = ptx.op("shfl.sync.idx.b32", self._registers[i], line % WARP, 31, -1)
            found = expr.symbol(word, INDEX_MAX, -1)
            row = expr.select(expr.less(line, i * WARP), row, found)
        return row


def predicates(plan: HopperPlan) -> list[Predicate]:
    return [
        Predicate(
            expr.less(_row_bytes(x), 2**31), f"rows of {x.window.tensor.name} under 2 GiB apart"
        )
        for x in plan.gathered_operands
    ]


def _existing_rows(window: Window) -> Node:
    ((dimension, positions),) = window.gathered.items()
    rows, span = build.Tile(positions), window.spans[dimension]
    exists = (rows.astype(u32) < size(GATHERED_ROWS)) & (build.iota(span) < span.limit)
    return build.where(exists, rows, -1).node


def _row_bytes(operand: StagedOperand) -> Int:
    tensor = operand.window.tensor
    stride = tensor.dtype.bytes_for(tensor.stride(operand.axis))
    return expr.select(expr.less(1, size(GATHERED_ROWS)), stride, 0)
