"""A Wave, as the Machine that `compute` writes to."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import TypeAlias

from rocroller import expr
from rocroller.amd.addressing import Addressing
from rocroller.amd.geometry import ACCESS_BYTES
from rocroller.amd.packing import packed, unpacked
from rocroller.amd.steps import SCRATCH
from rocroller.amd.wave import OUT_OF_RANGE, Buffer, Wave, masked, words_for
from rocroller.compute.machine import Alu, Bind, Element, Elements, Gathered, first_offset
from rocroller.contract import Predicate
from rocroller.dtypes import DType
from rocroller.expr import Int, less
from rocroller.layout import Layout
from rocroller.program.runs import Run
from rocroller.program.values import Window

Deferred: TypeAlias = list[Callable[[], None]]  # each issues one store
KEPT_MASKS = 8  # with more accesses along the fast axis, their masks are recomputed at each use


class WaveMachine:
    """`predicates` collects what its accesses need of a launch, and `deferred`, while it is set,
    the stores to tensors."""

    def __init__(self, wave: Wave) -> None:
        self._wave, self.predicates = wave, list[Predicate]()
        self.deferred: Deferred | None = None
        self.alu: Alu = wave
        self.threads, self.wave_size = math.prod(wave.block), wave.target.wave_size
        self.registers = wave.target.register_budget(self.threads)
        self.fp8_types = wave.target.fp8_types
        self.workgroup, self.thread = wave.workgroup, wave.thread
        self.wave, self.lane = wave.index, wave.lane
        self.host, self.declare, self.expect = wave.host, wave.declare, wave.expect
        self.materialize, self.variable, self.assign = wave.materialize, wave.variable, wave.assign
        self.when, self.section, self.scope = wave.when, wave.section, wave.scope

    def length(self) -> int:
        return self._wave.length

    def integer(self, element: Element, is_common: bool) -> Int:
        if isinstance(element, int):
            return element - 2**32 if element >= 2**31 else element
        return self._wave.uniform(element) if is_common else self._wave.per_lane(element)

    @contextmanager
    def repeat(self, name: str, count: Int) -> Iterator[Int]:
        wave = self._wave
        if count == 1:
            yield 0
            return
        number, count = wave.variable(0), wave.materialize(count)
        with wave.loop():
            wave.note(f"loop over {name}")
            yield wave.materialize(number)
            wave.assign(number, number + 1)
            wave.leave_unless(less(number, count))
        wave.note("")

    def variables(self, dtype: DType, count: int) -> list[Element]:
        return unpacked(dtype, self._wave.registers(count * dtype.bits // 32, "loop state"))

    def access(
        self, window: Window, layout: Layout, bind: Bind, exists: Int, wanted: Int
    ) -> _BufferAccess:
        return _BufferAccess(self, self._wave, window, layout, bind, exists, wanted)

    def load_index(self, window: Window, bind: Bind, exists: Int) -> Int:
        start = Addressing(self._wave, window).start(bind)
        return self._wave.load_index(self._wave.buffer(start, expr.select(exists, 4, 0)), 0)

    def lds_write(self, dtype: DType, value: Element, address: Int) -> None:
        self._wave.lds_write(packed(self._wave, dtype, [value]), address, dtype.bits // 8, SCRATCH)

    def lds_read(self, dtype: DType, address: Int) -> Element:
        into = self._wave.registers(dtype.bits // 32)
        self._wave.lds_read(into, address, dtype.bits // 8, SCRATCH)
        return into

    def barrier(self) -> None:
        self._wave.barrier([SCRATCH])

    def workspace_write(self, dtype: DType, value: Element, offset: Int) -> None:
        data = packed(self._wave, dtype, [value])
        self._wave.store(data, self._whole_workspace(), offset, dtype.bits // 8, coherent=True)

    def workspace_read(self, dtype: DType, offset: Int) -> Element:
        into = self._wave.registers(dtype.bits // 32)
        self._wave.load(into, self._whole_workspace(), offset, dtype.bits // 8, "coherent")
        return into

    def arrive(self, counter: Int, count: Int) -> None:
        wave = self._wave
        wave.arrive(wave.offset(wave.workspace(), counter, 1), count)

    def await_arrivals(self, counter: Int, count: Int) -> None:
        wave = self._wave
        address = wave.offset(wave.workspace(), counter, 1)
        with wave.loop():
            wave.note("wait for the team")
            wave.leave_unless(less(wave.arrivals(address), count))
        wave.note("")

    def _whole_workspace(self) -> Buffer:
        return self._wave.buffer(self._wave.workspace(), OUT_OF_RANGE)


class _BufferAccess:
    """A lane's offset covers the window's first axis. Along others, the buffer itself moves."""

    def __init__(
        self,
        machine: WaveMachine,
        wave: Wave,
        window: Window,
        layout: Layout,
        bind: Bind,
        exists: Int,
        wanted: Int,
    ) -> None:
        self._wave, self._window, self._layout, self._wanted = wave, window, layout, wanted
        axes = [axis for axis in layout.digits if axis in window.span_axes]
        self._fast, self._slow = next(iter(axes), None), axes[1:]
        self._addressing = addressing = Addressing(wave, window)
        self._start, self._size = addressing.start(bind), expr.select(exists, OUT_OF_RANGE, 0)
        self._strides = {axis: addressing.stride(axis) for axis in axes}
        self._own: Int = 0
        self._left: dict[str, Int] = {}  # elements from the lane's first to the edge
        reach = {}
        for axis, stride in self._strides.items():
            of_wave, in_wave = first_offset(machine, layout, axis)
            first = bind(window.spans[window.dimension(axis)].start) + of_wave
            self._start = wave.offset(self._start, first, stride)
            self._own = self._own + in_wave * stride
            self._left[axis] = bind(window.limit(axis)) - first - in_wave
            if axis == self._fast:  # the same from the wave's first, and its furthest lane's first
                self._wave_left = bind(window.limit(axis)) - first
                self._last_lane = expr.bounds(in_wave)[1]
            last = layout.offsets(axis)[-1] if axis == self._fast else 0
            reach[axis] = expr.bounds(in_wave)[1] + last + 1
        machine.predicates.append(addressing.within_reach(reach))
        self._reach, self._machine = reach, machine
        self._line: tuple[list[Int], Buffer] | None = None

    def load(self, run: Run, rows: Sequence[Gathered] = ()) -> list[Element]:
        dtype, elements = self._window.tensor.dtype, []
        for access, buffer, offset in self._accesses(run, self._aligned(run), rows):
            width = dtype.bytes_for(access.length)
            into = self._wave.registers(words_for(width))
            self._wave.load(into, buffer, offset, width)
            elements += unpacked(dtype, into, access.length)
        return elements

    def store(self, run: Run, elements: Elements, rows: Sequence[Gathered] = ()) -> None:
        """ROCm allows unaligned accesses, so only a line's end has to be stored in small ones."""
        window, fast = self._window, self._fast
        aligned = self._aligned(run)
        widest = min(ACCESS_BYTES * 8 // window.tensor.dtype.bits, run.length)
        if fast is None or fast != window.contiguous or aligned == widest:
            self._store(run, elements, rows, aligned, self._machine.deferred)
            return
        self._store(run, elements, rows, widest, self._machine.deferred)
        left = self._wave_left - run.start[fast]
        ends_here = expr.select(less(0, left), less(left, self._last_lane + run.length), 0)
        with self._wave.when(ends_here):
            self._store(run, elements, rows, aligned)

    def _store(
        self,
        run: Run,
        elements: Elements,
        rows: Sequence[Gathered],
        length: int,
        deferred: Deferred | None = None,
    ) -> None:
        dtype = self._window.tensor.dtype
        for i, (access, buffer, offset) in enumerate(self._accesses(run, length, rows)):
            data = packed(self._wave, dtype, elements[i * access.length : (i + 1) * access.length])
            store = data, buffer, offset, dtype.bytes_for(access.length)
            if deferred is None:
                self._wave.store(*store)
            else:
                deferred.append(self._wave.deferred_store(*store))

    def _aligned(self, run: Run) -> int:
        """The elements of a run that lie all inside the tensor, or all outside."""
        return min(self._window.access_length(self._fast), run.length) if self._fast else run.length

    def _accesses(
        self, run: Run, length: int, rows: Sequence[Gathered] = ()
    ) -> Iterator[tuple[Run, Buffer, Int]]:
        """One that is `length` long is dropped unless it is wholly inside."""
        wave, fast, own = self._wave, self._fast, self._own
        line = run
        if self._machine.deferred is not None:  # one buffer then serves all, to hold few SGPRs
            line = run._replace(start={**run.start, **dict.fromkeys(self._slow, 0)})
            own = sum((run.start[axis] * self._strides[axis] for axis in self._slow), own)
            self._machine.predicates.append(self._all_within_reach)
        buffer = self._buffer(line, [row for row in rows if row.is_common])
        in_line = [self._wanted, *(less(run.start[a], self._left[a]) for a in self._slow)]
        for row in rows:
            in_line.append(row.exists)
            if not row.is_common:
                own = own + self._addressing.lane_offset(row.dimension, row.position)
                self._machine.predicates.append(self._addressing.gathers_within_reach(self._reach))
        if fast is None:
            yield run, buffer, masked(own, *in_line)
            return
        last = length - self._aligned(run)
        recomputes = len(self._layout.offsets(fast)) // length > KEPT_MASKS
        if recomputes:
            for shared in (masked(own, *in_line), self._left[fast]):
                wave.value(shared)
        for access in run.cut(length):
            offset = own + access.start[fast] * self._strides[fast]
            with wave.scope(recomputes):
                inside = less(access.start[fast] + last, self._left[fast])
                yield access, buffer, masked(offset, *in_line, inside)

    @cached_property
    def _all_within_reach(self) -> Predicate:
        slow = {axis: self._reach[axis] + self._layout.offsets(axis)[-1] for axis in self._slow}
        return self._addressing.within_reach(self._reach | slow)

    def _buffer(self, run: Run, rows: Sequence[Gathered]) -> Buffer:
        wave = self._wave
        line = [*(run.start[axis] for axis in self._slow), *(row.position for row in rows)]
        if self._line is None or self._line[0] != line:
            start = self._start
            with wave.scope():
                for axis in self._slow:
                    start = wave.offset(start, run.start[axis], self._strides[axis])
                for row in rows:
                    start = self._addressing.moved(start, row.dimension, row.position)
            self._line = line, wave.buffer(start, self._size)
        return self._line[1]
