"""A tile's way to a stage by the producer's threads, with zeros for all that does not exist.

Eight threads share a line. An aligned line's bytes go as they are, past the registers. If they are
narrower than the dots' type they fill half of the line, and the same warp widens them later.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rocroller import expr
from rocroller.compute.indices import Indices
from rocroller.compute.machine import Elements
from rocroller.dtypes import DType
from rocroller.expr import Int
from rocroller.hopper import arithmetic
from rocroller.hopper.chain.plan import LINE, Staged
from rocroller.hopper.machine import PtxMachine
from rocroller.hopper.memory import GlobalAccess
from rocroller.hopper.ptx import vector
from rocroller.hopper.staging import LINE_BYTES, PIECE
from rocroller.hopper.tiling import WARPGROUP
from rocroller.program.runs import Run
from rocroller.program.values import Window

_LINE_THREADS = LINE_BYTES // PIECE
_LINES_AT_ONCE = WARPGROUP // _LINE_THREADS
_WIDENED_AT_ONCE = 8  # pieces, for which even a producer beside two consumers has registers


def page_of(machine: PtxMachine, staged: Staged, indices: Indices, line: Int) -> Int:
    """The page that holds a line of a trip's tile."""
    assert staged.paging
    table, (span,) = staged.paging.table, staged.lines
    position = indices.bind(span.start) + line
    (dimension,) = table.spans
    points = {axis: indices.bind(point) for axis, point in table.points.items()}
    entry = _with_points(table, points | {dimension: position // staged.paging.slots})
    return machine.load_index(entry, lambda x: x, expr.less(position, indices.bind(span.limit)))


class Copies:
    def __init__(self, machine: PtxMachine, staged: Staged) -> None:
        self._machine, self._ptx, self._staged = machine, machine.ptx, staged
        self._steps, thread = staged.layout.lines // _LINES_AT_ONCE, machine.thread % WARPGROUP
        self._line, self._piece = thread // _LINE_THREADS, thread % _LINE_THREADS
        self._stored = staged.window.tensor.dtype

    def pages(self, indices: Indices) -> list[Int]:
        """Those of the thread's lines, if it can have them all on their way at once."""
        steps = range(self._steps if self._staged.paging and self._staged.is_aligned else 0)
        lines = (self._line + step * _LINES_AT_ONCE for step in steps)
        return [page_of(self._machine, self._staged, indices, line) for line in lines]

    def start(self, indices: Indices, stage: Int, pages: Sequence[Int] = ()) -> None:
        """Starts the copies of an aligned tile, to the stage at this address."""
        for step in range(self._steps):
            source = self._source(indices, step, pages[step] if pages else None, self._stored)
            for run, address, is_used in self._pieces(stage, step, self._stored):
                source.start_copy(run, self._ptx.at(address), is_used, cache="cg")

    def move(self, indices: Indices, stage: Int) -> None:
        """Takes any other tile there through the registers."""
        with self._ptx.repeat("line", self._steps) as step:
            source = self._source(indices, step, None, self._staged.dtype)
            for run, address, is_used in self._pieces(stage, step, self._staged.dtype):
                self._store(self._words(source.load(run)), address, is_used)

    def widen(self, stage: Int) -> None:
        """What `start` has brought, once it has landed."""
        ptx, layout, axis = self._ptx, self._staged.layout, self._staged.across.axis
        at_once = max(_WIDENED_AT_ONCE // layout.panels, 1)
        ptx.emit("bar.warp.sync", -1)
        for first in range(0, self._steps, at_once):
            loaded = []
            for step in range(first, min(first + at_once, self._steps)):
                for run, address, is_used in self._pieces(stage, step, self._staged.dtype):
                    own = {LINE: self._line, axis: self._piece * run.length // 2}
                    moves = {LINE: step * _LINES_AT_ONCE, axis: run.start[axis] // 2}
                    words, source = (
                        [ptx.register(), ptx.register()],
                        layout.swizzled_from(own, moves),
                    )
                    ptx.emit("ld.shared.v2.b32", vector(words), ptx.at(stage + source))
                    loaded.append(
                        (arithmetic.unpack(words, self._stored, run.length), address, is_used)
                    )
            ptx.emit("bar.warp.sync", -1)  # a line is read whole before any of it is overwritten
            for elements, address, is_used in loaded:
                self._store(self._words(elements), address, is_used)

    def _pieces(self, stage: Int, step: Int, dtype: DType) -> Iterator[tuple[Run, Int, Int]]:
        """The thread's 16 bytes in each panel of a line that holds `dtype`: where they are in the
        source and in the stage, and whether the dots read them."""
        across, layout, length = self._staged.across, self._staged.layout, PIECE * 8 // dtype.bits
        own = {LINE: self._line, across.axis: self._piece * (layout.width // _LINE_THREADS)}
        first = stage + layout.swizzled(own) + step * (_LINES_AT_ONCE * layout.span)
        for panel, column in enumerate(range(0, across.extent, _LINE_THREADS * length)):
            address = first + panel * layout.lines * layout.span
            is_used = expr.less(self._piece * length, across.extent - column)
            yield Run({across.axis: column}, across.axis, length), address, is_used

    def _words(self, elements: Elements) -> list[str]:
        alu, staged = self._machine.alu, self._staged
        if staged.is_narrow:
            elements = alu.narrow(staged.dtype, alu.widen(staged.window.tensor.dtype, elements))
        return arithmetic.pack(self._ptx, elements, staged.dtype)

    def _store(self, words: Sequence[str], address: Int, when: Int) -> None:
        self._ptx.emit("st.shared.v4.b32", self._ptx.at(address), vector(words), when=when)

    def _source(self, indices: Indices, step: Int, page: Int | None, dtype: DType) -> GlobalAccess:
        staged, bind, line = self._staged, indices.bind, self._line + step * _LINES_AT_ONCE
        window, paging = staged.window, staged.paging
        points = {axis: bind(point) for axis, point in window.points.items()}
        tests, rest = [], line
        for span in staged.lines:
            offset = rest if span is staged.lines[-1] else rest % span.extent
            position, rest = bind(span.start) + offset, rest // span.extent
            points[window.dimension(span.axis)] = position
            tests.append(expr.less(position, bind(span.limit)))
        if paging:
            page = page_of(self._machine, staged, indices, line) if page is None else page
            points |= {paging.page_axis: page, paging.slot_axis: position % paging.slots}
            tests += [expr.less(-1, page), expr.less(page, window.tensor.size(paging.page_axis))]
        first = {staged.across.axis: self._piece * (PIECE * 8 // dtype.bits)}
        return GlobalAccess(self._ptx, _with_points(window, points), first, lambda x: x, tests)


def _with_points(window: Window, points: dict[str, Int]) -> Window:
    own = zip(window.tensor.axes, window.subscripts, strict=True)
    return Window(window.tensor, tuple(points.get(axis, x) for axis, x in own))
