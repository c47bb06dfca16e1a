"""What follows a chain's loop: its stores, and before them the merge of a tile's parts.

The parts pass through the workspace, and the last to arrive merges them in their order. It does so
a row to a warp, so that few rows take little time however many parts there are.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence

from rocroller import expr
from rocroller.command import Node
from rocroller.compute.chain import ChainState
from rocroller.compute.evaluate import Evaluator
from rocroller.compute.machine import Element, first_offset
from rocroller.compute.stores import store_all
from rocroller.compute.teams import Parts
from rocroller.contract import COUNTER_BYTES
from rocroller.expr import Int
from rocroller.hopper import arithmetic, memory
from rocroller.hopper.chain.plan import HopperChainPlan
from rocroller.hopper.chain.rings import ChainItem, Items
from rocroller.hopper.machine import WARP, PtxMachine
from rocroller.hopper.ptx import vector
from rocroller.hopper.tiling import ROWS
from rocroller.hopper.workgroup import Warpgroups
from rocroller.layout import LANE, REGISTER, WAVE, Digit, Layout, power_of_two_from
from rocroller.program.ir import Store
from rocroller.program.runs import Run, runs_of
from rocroller.program.values import Place, axes_of

_PARTS_AT_ONCE = 8
_QUAD = 4  # lanes that share a row
_WIDE = 8  # 16-bit elements in the widest store


def lane_columns(plan: HopperChainPlan) -> int:
    """Of the accumulator, for each lane of a warp that merges a row."""
    return power_of_two_from(expr.ceil_div(plan.values.across.extent, WARP))


def row_words(plan: HopperChainPlan) -> int:
    """In the workspace: a row of the accumulator, then the row's other states."""
    return WARP * lane_columns(plan) + expr.ceil_div(len(plan.chain.loop.state) - 1, 4) * 4


def slot_bytes(plan: HopperChainPlan) -> int:
    return plan.consumers * ROWS * row_words(plan) * 4


class Results:
    def __init__(
        self,
        machine: PtxMachine,
        plan: HopperChainPlan,
        group: Warpgroups,
        items: Items,
        item: ChainItem,
    ) -> None:
        self._machine, self._ptx, self._plan, self._group = machine, machine.ptx, plan, group
        self._items, self._item, self._chain = items, item, plan.chain

    def store(self, state: ChainState) -> None:
        machine, item = self._machine, self._item
        if self._items.parts == 1:
            self._store_whole(state.results())
            return
        with machine.when(expr.less(item.part, item.sharers)):
            with machine.when(expr.equal(item.sharers, 1)):
                self._store_whole(state.results())
            with machine.when(expr.less(1, item.sharers)):
                self._share(state)

    def _store_whole(self, values: Evaluator) -> None:
        across = self._plan.values.across
        for store in self._chain.stores:
            window = store.window
            is_wide = window.tensor.dtype.bits == 16 and window.access_length(across.axis) == _WIDE
            if is_wide and across.extent % (_QUAD * _WIDE) == 0:
                self._store_wide(values, store)
            else:
                store_all(values, self._chain.program, [store], runs_of(values.layout, window.axes))

    def _store_wide(self, values: Evaluator, store: Store) -> None:
        """A row's four lanes trade words, so that each has 16 adjacent bytes."""
        across, dtype = self._plan.values.across, store.value.dtype
        groups = Digit(REGISTER, across.extent // (_QUAD * _WIDE))
        digits = {across.axis: (Digit(REGISTER, _WIDE), Digit(LANE, _QUAD), groups)}
        traded = Evaluator(
            self._machine, Layout({**values.layout.digits, **digits}), values.indices
        )
        pairs = runs_of(values.layout, store.window.axes)
        for first in range(0, len(pairs), _QUAD):
            (elements,) = values.evaluate([store.value], pairs[first : first + _QUAD])
            words = self._transposed(arithmetic.pack(self._ptx, elements, dtype))
            run = Run(pairs[first].start, across.axis, _WIDE)
            traded.store(store.window, run, arithmetic.unpack(words, dtype, _WIDE))

    def _transposed(self, words: list[str]) -> list[str]:
        """Word w of a quad's lane l becomes word l of its lane w."""
        ptx = self._ptx
        for distance in (1, 2):
            is_upper = ptx.predicate(self._group.lane // distance % 2)
            for low in (number for number in range(_QUAD) if not number & distance):
                a, b = words[low], words[low + distance]
                (got,) = self._machine.alu.exchange([ptx.op("selp.b32", a, b, is_upper)], distance)
                words[low] = ptx.op("selp.b32", got, a, is_upper)
                words[low + distance] = ptx.op("selp.b32", b, got, is_upper)
        return words

    def _share(self, state: ChainState) -> None:
        machine, item, group, plan = self._machine, self._item, self._group, self._plan
        last = self._chain.rows[-1]
        left = expr.minimum(item.indices.bind(last.limit - last.start), last.extent)
        rows = machine.materialize(expr.maximum(left, 0) * (plan.consumers * ROWS // last.extent))
        for node, elements in zip(self._chain.loop.state, state.parts, strict=True):
            self._write(node, elements, rows)
        counter = (item.tile * plan.consumers + group.warpgroup) * 4
        with machine.when(
            group.is_last_to_arrive(lambda: machine.workspace(counter), item.sharers)
        ):
            first = group.warpgroup * ROWS + group.warp
            turns = expr.minimum(expr.maximum(rows + 3 - first, 0) // 4, ROWS // 4)
            with self._ptx.loop("row", turns) as turn:
                self._merge_row(machine.materialize(first + turn * 4))

    def _write(self, node: Node, elements: Sequence[Element], rows: Int) -> None:
        ptx, layout, across = self._ptx, self._plan.layout, self._plan.values.across.axis
        own = {axis: sum(first_offset(self._machine, layout, axis)) for axis in axes_of(node)}
        base = self._address(self._item.part, self._row(own), self._word(node, own.get(across, 0)))
        for number, run in enumerate(runs_of(layout, axes_of(node), 2 if across in own else 1)):
            words = elements[number * run.length : (number + 1) * run.length]
            offset = self._row(run.start) * row_words(self._plan) + run.start.get(across, 0)
            exists = expr.less(self._row(own) + self._row(run.start), rows)
            instruction = f"st.global.cg{memory.shape(32 * run.length, words)}"
            ptx.emit(instruction, f"[{base}+{4 * offset}]", vector(words), when=exists)

    def _merge_row(self, row: Int) -> None:
        plan, chain, item = self._plan, self._chain, self._item
        machine, columns = copy.copy(self._machine), lane_columns(plan)
        machine.wave = row
        digits = {plan.values.across.axis: (Digit(REGISTER, columns), Digit(LANE, WARP))}
        rows = plan.by_rows((Digit(WAVE, plan.consumers * ROWS),))
        layout = Layout({**digits, **rows, chain.loop.span.axis: ()})
        values = Evaluator(machine, layout, item.indices.inner({}))
        state = ChainState(values, chain, machine.variables(chain.accumulator.dtype, columns))
        state.clear()
        empty = [machine.alu.compute("copy", chain.accumulator.dtype, x) for x in state.parts]
        with machine.repeat("parts", expr.ceil_div(item.sharers, _PARTS_AT_ONCE)) as turn:
            parts = (turn * _PARTS_AT_ONCE + number for number in range(_PARTS_AT_ONCE))
            for other in [self._read(part, row, empty) for part in parts]:
                state.merge(other)
        results = state.results()
        for store in chain.stores:
            store_all(results, chain.program, [store], runs_of(layout, store.window.axes))

    def _read(self, part: Int, row: Int, empty: Parts) -> Parts:
        ptx, parts = self._ptx, []
        for node, nothing in zip(self._chain.loop.state, empty, strict=True):
            base = self._address(part, row, self._word(node, self._group.lane * len(nothing)))
            words = [ptx.op("mov.b32", each) for each in nothing]
            for first in range(0, len(words), 4):
                some = words[first : first + 4]
                instruction = f"ld.global.cg{memory.shape(32 * len(some), some)}"
                exists = expr.less(part, self._item.sharers)
                ptx.emit(instruction, vector(some), f"[{base}+{4 * first}]", when=exists)
            parts.append(words)
        return parts

    def _row(self, place: Place) -> Int:
        row: Int = 0
        for span in reversed(self._chain.rows):
            row = row * span.extent + place[span.axis]
        return row

    def _word(self, node: Node, column: Int) -> Int:
        """Where in a row of the workspace a state's element lies."""
        if node is self._chain.accumulator:
            return column
        others = [each for each in self._chain.loop.state if each is not self._chain.accumulator]
        return WARP * lane_columns(self._plan) + others.index(node)

    def _address(self, part: Int, row: Int, word: Int) -> str:
        first = self._machine.workspace((row * row_words(self._plan) + word) * 4 + COUNTER_BYTES)
        slot = self._item.tile * self._items.parts + part
        return self._ptx.op("mad.wide.u32", slot, slot_bytes(self._plan), first, kind="b64")
