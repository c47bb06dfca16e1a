"""Loads and stores of tensors by threads, masked at the edges."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from rocroller import expr
from rocroller.compute.machine import Bind, Element, Elements, Gathered
from rocroller.dtypes import DType
from rocroller.expr import Int
from rocroller.hopper import arithmetic
from rocroller.hopper.arithmetic import Packed
from rocroller.hopper.ptx import Operand, Ptx, vector
from rocroller.program.runs import Run
from rocroller.program.values import Place, Window

ASYNC_COPY_BYTES = 4


def accesses(window: Window, run: Run) -> list[Run]:
    """The parts of a run that one instruction each can move. None straddles the tensor's edge."""
    return list(run.cut(window.access_length(run.axis) if run.axis else 1))


def word_count(dtype: DType, length: int) -> int:
    """Registers that hold so many elements: 64-bit ones have one each, and the rest are packed."""
    return min((length * dtype.bits + 31) // 32, length)


def shape(bits: int, words: Sequence[str]) -> str:
    """The suffix of a load or store that moves `bits` in `words`."""
    return f".u{bits}" if len(words) == 1 else f".v{len(words)}.u{bits // len(words)}"


def _clamped(x: Int, low: int, high: int) -> Int:
    return expr.maximum(expr.minimum(x, high), low)


class GlobalAccess:
    """A thread's accesses to a window. Places count from `first`, and nothing is touched unless all
    `conditions` hold."""

    def __init__(
        self, ptx: Ptx, window: Window, first: Place, bind: Bind, conditions: Sequence[Int]
    ) -> None:
        self._ptx, self._window, self._first, self._conditions = ptx, window, first, conditions
        self._points = {dimension: bind(point) for dimension, point in window.points.items()}
        self._limits = {axis: bind(window.limit(axis)) for axis in window.span_axes}
        self._tensor, self._dtype = window.tensor, window.tensor.dtype

    def load(self, run: Run, rows: Sequence[Gathered] = ()) -> list[Element]:
        return [
            element
            for part in accesses(self._window, run)
            for element in arithmetic.unpack(self.load_words(part, rows), self._dtype, part.length)
        ]

    def load_words(self, access: Run, rows: Sequence[Gathered] = ()) -> list[str]:
        """Registers with the bytes of one access, or zeros where it lies outside the tensor."""
        ptx, kind = self._ptx, arithmetic.kind_of(self._dtype)
        count = word_count(self._dtype, access.length)
        words = [ptx.op(f"mov.{kind}", 0, kind=kind) for _ in range(count)]
        instruction = f"ld.global{shape(access.length * self._dtype.bits, words)}"
        address = self._address(access, rows)
        ptx.emit(instruction, vector(words), address, when=self._mask(access, rows))
        return words

    def load_packed(self, start: Place, count: int, rows: Sequence[Gathered] = ()) -> list[Packed]:
        """Elements under a byte, from a multiple of 8 in a line. Bytes past its end read 0."""
        ptx, bits, axis = self._ptx, self._dtype.bits, str(self._window.contiguous)
        size = self._dtype.bytes_for(count)
        width = math.gcd(size, self._tensor.align, 4)
        first = self._first[axis] + start[axis]
        line, _ = self._pointer(Run({**start, axis: 0 - self._first[axis]}), rows)
        address = ptx.op("mad.wide.s32", first // 8, bits, line, kind="b64")
        inside = self._mask(Run(start), rows)
        pieces = []
        for at in range(0, size, width):
            pieces.append(piece := ptx.op("mov.b32", 0))
            exists = ptx.all_of(inside, expr.less(first + at * 8 // bits, self._limits[axis]))
            ptx.emit(f"ld.global.u{8 * width}", piece, f"[{address}+{at}]", when=exists)
        elements = []
        for number, shift in (divmod(i * bits, 8 * width) for i in range(count)):
            word = pieces[number]
            if shift + bits > 8 * width:  # it straddles two pieces, each under a word
                word = ptx.op("bfi.b32", pieces[number + 1], word, 8 * width, 8 * width)
            elements.append(Packed(word, shift))
        return elements

    def start_copy(
        self,
        access: Run,
        destination: str,
        when: Operand,
        cache: str = "ca",
        rows: Sequence[Gathered] = (),
    ) -> None:
        """To shared memory, past the registers. It takes at least ASYNC_COPY_BYTES."""
        ptx, size = self._ptx, access.length * self._dtype.bits // 8
        gives_zeros = ptx.op("not.pred", ptx.predicate(self._mask(access, rows)), kind="pred")
        operands = destination, self._address(access, rows), size, gives_zeros
        ptx.emit(f"cp.async.{cache}.shared.global", *operands, when=when)

    def prefetch(self, access: Run, when: Operand) -> None:
        """Brings it into L2."""
        wanted = self._ptx.all_of(when, self._mask(access))
        self._ptx.emit("prefetch.global.L2", self._address(access), when=wanted)

    def misalignment(self) -> Int:
        """The bytes by which the thread's first element lies past a multiple of 16."""
        return self._aligned_first()[1]

    def start_aligned_copy(
        self, place: Place, destination: str, when: Operand, is_near_end: bool
    ) -> None:
        """Of the 16 aligned bytes in which an element starts, with zeros for what does not exist.

        `place` must be a multiple of 16 bytes from the first. The bytes before a line are read too.
        Looking out for the line's end doubles the instructions, so it is only done if asked for.
        """
        ptx, along = self._ptx, str(self._window.contiguous)
        (across,), element = {*place} - {along}, self._dtype.bits // 8
        address, misalignment = self._aligned_first()
        address = self._moved(address, self._window.dimension(across), place[across])
        base, offset = expr.split_constant(self._first[across] + place[across])
        exists = expr.less(offset, self._limits[across] - base)
        if is_near_end:
            left = _clamped(self._limits[along] - self._first[along] - place[along], -16, 16)
            limit: Operand = expr.select(exists, _clamped(left * element + misalignment, 0, 16), 0)
        else:
            limit = ptx.op("not.pred", ptx.predicate(exists), kind="pred")
        source = f"[{address}+{place[along] * element}]"
        ptx.emit("cp.async.cg.shared.global", destination, source, 16, limit, when=when)

    def _aligned_first(self) -> tuple[str, Int]:
        ptx = self._ptx
        register, offset = self._pointer(Run(dict.fromkeys(self._limits, 0)))

        def split() -> tuple[str, Int]:
            first = ptx.op("add.s64", register, offset, kind="b64")
            low = ptx.index("and.b32", ptx.op("cvt.u32.u64", first), 15, high=15)
            return ptx.op("and.b64", first, -16, kind="b64"), low

        return ptx.once(("aligned", register, offset), split)

    def store(self, run: Run, elements: Elements, rows: Sequence[Gathered] = ()) -> None:
        for i, access in enumerate(accesses(self._window, run)):
            own = elements[i * access.length : (i + 1) * access.length]
            words = arithmetic.pack(self._ptx, own, self._dtype)
            instruction = f"st.global{shape(access.length * self._dtype.bits, words)}"
            address, exists = self._address(access, rows), self._mask(access, rows)
            self._ptx.emit(instruction, address, vector(words), when=exists)

    def _mask(self, access: Run, rows: Sequence[Gathered] = ()) -> Operand:
        gathered = (row.exists for row in rows)
        return self._ptx.all_of(*self._conditions, *gathered, *self._inside(access))

    def _inside(self, access: Run) -> Iterator[Int]:
        for axis, limit in self._limits.items():  # one subtraction serves every constant offset
            base, offset = expr.split_constant(self._first[axis] + access.start[axis])
            yield expr.less(offset, limit - base)

    def _address(self, access: Run, rows: Sequence[Gathered] = ()) -> str:
        return "[{}+{}]".format(*self._pointer(access, rows))

    def _pointer(self, access: Run, rows: Sequence[Gathered] = ()) -> tuple[str, int]:
        """A register, and the bytes from there."""
        tensor, spans = self._tensor, self._window.spans
        own = {d: self._first[span.axis] + access.start[span.axis] for d, span in spans.items()}
        own = {d: position // self._window.block(d) for d, position in own.items()}
        own |= {row.dimension: row.position for row in rows}
        parts = {d: expr.split_constant((self._points | own)[d]) for d in tensor.axes}
        owner = "workspace" if "workspace.address" in expr.symbols(tensor.address) else tensor.name
        address = self._ptx.argument(tensor.address, "pointer", tensor.name, owner)
        for dimension, (base, _) in parts.items():
            address = self._moved(address, dimension, base)
        for dimension, (_, offset) in parts.items():
            if dimension != tensor.unit:
                address = self._moved(address, dimension, offset)
        return address, tensor.dtype.bytes_for(parts[tensor.unit][1]) if tensor.unit else 0

    def _moved(self, address: str, dimension: str, count: Int) -> str:
        """`address`, moved by `count` elements along one of the tensor's axes."""
        ptx, tensor = self._ptx, self._tensor

        def move() -> str:
            stride = tensor.dtype.bytes_for(tensor.stride(dimension))
            if isinstance(stride, int):
                return ptx.op("mad.wide.s32", count, stride, address, kind="b64")
            wide = count if isinstance(count, int) else ptx.op("cvt.s64.s32", count, kind="b64")
            step = ptx.argument(stride, "u64", f"{tensor.name}_stride_{dimension}")
            return ptx.op("mad.lo.s64", step, wide, address, kind="b64")

        return address if count == 0 else ptx.once((address, dimension, count), move)
