"""What a back end provides, so that all in this package is written once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeAlias

from rocroller.contract import Argument
from rocroller.dtypes import DType
from rocroller.expr import Int
from rocroller.layout import Layout
from rocroller.program.runs import Run
from rocroller.program.values import Window

# One element in a thread, in the back end's own form. An int is a constant's bit pattern.
Element: TypeAlias = Any
Elements: TypeAlias = Sequence[Element]
Bind: TypeAlias = Callable[[Int], Int]  # from a Program's index expression to the kernel's


class Gathered(NamedTuple):
    """A thread's position along a tensor's axis that is gathered. It is 0 unless it `exists`."""

    dimension: str
    position: Int
    exists: Int
    is_common: bool  # to the wave


class Alu(Protocol):
    """Arithmetic on several elements at once, so that a back end can pack or interleave them."""

    def value(self, source: Int | Argument) -> Element:
        """An index expression, or the bits of an argument."""

    def compute(
        self, op: str, dtype: DType, *operands: Elements, into: Elements | None = None
    ) -> list[Element]:
        """A primitive with a numeric result, or "copy"."""

    def choose(self, test: str, dtype: DType, *operands: Elements, result: DType) -> list[Element]:
        """For operands a, b, x, y: x where a compares to b as `test` says, else y."""

    def convert(self, source: DType, dtype: DType, values: Elements) -> list[Element]:
        """From one wide numeric type to another."""

    def widen(self, dtype: DType, fields: Elements) -> list[Element]: ...

    def narrow(self, dtype: DType, values: Elements, may_be_nan: bool = True) -> list[Element]: ...

    def word(self, values: Elements, number: int) -> list[Element]:
        """The low (0) or the high (1) half of 64 bits."""

    def exchange(self, values: Elements, distance: int) -> list[Element]:
        """Lane i gets the values of lane i ^ `distance`."""


class Writer(Protocol):
    def store(self, run: Run, elements: Elements) -> None: ...


class WindowAccess(Writer, Protocol):
    """A thread's way to its elements of one window. Those outside read 0, and are not stored."""

    def load(self, run: Run, rows: Sequence[Gathered] = ()) -> list[Element]:
        """`rows` has one for each of the window's gathers, which hold for the whole run."""

    def store(self, run: Run, elements: Elements, rows: Sequence[Gathered] = ()) -> None: ...


class Machine(Protocol):
    """One kernel under construction, as each of its threads runs it."""

    alu: Alu
    threads: int
    wave_size: int
    registers: int  # the most that a thread can have
    fp8_types: tuple[DType, ...]  # those that `narrow` takes
    workgroup: Int
    thread: Int
    wave: Int
    lane: Int

    # Integers

    def host(self, name: str, value: Int) -> Int:
        """A number that the host computes."""

    def declare(self, argument: Argument) -> Argument: ...

    def materialize(self, value: Int) -> Int:
        """`value` as it is now, computed here. It must not be negative."""

    def integer(self, element: Element, is_common: bool) -> Int:
        """The number in an i32. `is_common` says that all lanes of the wave have the same."""

    def variable(self, initial: Int) -> Int: ...

    def assign(self, variable: Int, value: Int) -> None: ...

    # Control. Tests and counts are common to a wave.

    def when(self, test: Int) -> AbstractContextManager[None]: ...

    def repeat(self, name: str, count: Int) -> AbstractContextManager[Int]:
        """A loop of at least one trip. Gives the trip's number."""

    def section(self, title: str) -> AbstractContextManager[None]: ...

    def scope(self, closed: bool = True) -> AbstractContextManager[None]:
        """If `closed`, constants and indices that are made inside keep no register after it."""

    def length(self) -> int:
        """The instructions so far."""

    def expect(self, more: int) -> None:
        """Refuses a kernel that is going to be too long, if there is such a thing."""

    # Data

    def variables(self, dtype: DType, count: int) -> list[Element]:
        """Elements that `compute` can write again and again."""

    def access(
        self, window: Window, layout: Layout, bind: Bind, exists: Int, wanted: Int
    ) -> WindowAccess:
        """Nothing is touched unless `exists`, which is common to the wave, and `wanted` hold."""

    def load_index(self, window: Window, bind: Bind, exists: Int) -> Int:
        """The integer at a point of a tensor, or 0."""

    def lds_write(self, dtype: DType, value: Element, address: Int) -> None: ...

    def lds_read(self, dtype: DType, address: Int) -> Element: ...

    def barrier(self) -> None:
        """Waits until every thread's accesses to LDS are done."""

    # The workspace, by offsets in bytes. A counter's is common to the wave.

    def workspace_write(self, dtype: DType, value: Element, offset: Int) -> None: ...

    def workspace_read(self, dtype: DType, offset: Int) -> Element: ...

    def arrive(self, counter: Int, count: Int) -> None:
        """Publishes the wave's stores, and bumps a counter that goes from `count` - 1 back to 0."""

    def await_arrivals(self, counter: Int, count: Int) -> None:
        """Waits until a counter has reached `count`. Later reads see what was published to it."""


def first_offset(machine: Machine, layout: Layout, axis: str) -> tuple[Int, Int]:
    """Where in a tile the wave's first element lies along an axis, and the thread's from that."""
    in_wave = layout.position(axis, thread=machine.thread, lane=machine.lane)
    return layout.position(axis, wave=machine.wave, workgroup=machine.workgroup), in_wave
