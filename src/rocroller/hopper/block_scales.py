"""A thread's scales and zero points. It loads them from global memory, so any strides will do."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from rocroller.compute import minifloats
from rocroller.compute.machine import Bind, Element
from rocroller.dtypes import DType, e8m0, f32, i32, u8
from rocroller.expr import Int
from rocroller.hopper import arithmetic
from rocroller.hopper.arithmetic import Packed, PtxAlu
from rocroller.hopper.memory import GlobalAccess
from rocroller.hopper.ptx import Ptx
from rocroller.program.dots import Factor
from rocroller.program.ir import Place, Window
from rocroller.program.runs import Run, moved


class Loaded(NamedTuple):
    """A scale or a zero point as memory has it."""

    dtype: DType
    element: Element


class BlockScales:
    """One tensor's elements for the places of each K step, which are loaded a step ahead.

    Places count from the thread's `first`. A stretch of `granules` along each axis, which starts
    on a multiple of that, lies inside one block.
    """

    def __init__(
        self,
        ptx: Ptx,
        window: Window,
        first: Place,
        bind: Bind,
        places: Iterable[Place],
        granules: dict[str, int],
        k: str,
        depth: int,
    ) -> None:
        self._ptx, self._dtype, self._granules, self._k = ptx, window.tensor.dtype, granules, k
        self._memory = GlobalAccess(ptx, window, first, bind, [])
        self._length = load_length(window, k, depth)
        starts = (self._locate(place)[0] for place in places)
        self._held = {start: self._load(start, 0) for start in dict.fromkeys(starts)}
        self._coming: dict[tuple[Int, ...], list[str]] = {}

    def start_loads(self, k: Int) -> None:
        """Of the step that starts so far on from the first."""
        self._coming = {start: self._load(start, k) for start in self._held}

    def advance(self) -> None:
        for start, words in self._coming.items():
            for held, word in zip(self._held[start], words, strict=True):
                self._ptx.emit("mov.b32", held, word)

    def at(self, place: Place) -> Loaded:
        start, number = self._locate(place)
        elements = arithmetic.unpack(self._held[start], self._dtype, self._length)
        return Loaded(self._dtype, elements[number])

    def _locate(self, place: Place) -> tuple[tuple[Int, ...], int]:
        """Where its load starts, and which of that load's elements it is."""
        spans = self._granules | {self._k: self._granules[self._k] * self._length}
        number = place[self._k] // self._granules[self._k] % self._length
        assert isinstance(number, int)
        return tuple(place[axis] // span * span for axis, span in spans.items()), number

    def _load(self, start: tuple[Int, ...], k: Int) -> list[str]:
        place = moved(dict(zip(self._granules, start, strict=True)), {self._k: k})
        return self._memory.load_words(Run(place, self._k, self._length))


def load_length(window: Window, k: str, depth: int) -> int:
    """The elements along k that one load takes, in steps of this depth."""
    block, tensor = window.block(window.dimension(k)), window.tensor
    if window.contiguous != k or depth % block:
        return 1
    return math.gcd(depth // block, tensor.align * 8 // tensor.dtype.bits)


def whole_scale(ptx: Ptx, factor: Factor) -> Loaded | None:
    """The one scale of a factor that has a scalar for all its elements."""
    if factor.scale is None or isinstance(factor.scale, Window):
        return None
    scalar = factor.scale.source
    return Loaded(e8m0, Packed(ptx.argument(scalar.bits, "u32", scalar.name), 0))


def as_f32(ptx: Ptx, loaded: Loaded) -> Element:
    alu, (dtype, element) = PtxAlu(ptx), loaded

    def converted() -> Element:
        if dtype is e8m0:
            return minifloats.powers_of_two(alu, alu.widen(u8, [element]))[0]
        wide = alu.widen(dtype, [element])
        return wide[0] if dtype.kind == "float" else alu.convert(i32, f32, wide)[0]

    return element if dtype is f32 else ptx.once(loaded, converted)
