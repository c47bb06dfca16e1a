"""Loads and stores of tensors by threads, masked at the edges."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from rocroller import expr
from rocroller.command import Tensor
from rocroller.command.tensor import size
from rocroller.expr import Int
from rocroller.hopper.ptx import Operand, Ptx, vector

Place = Mapping[str, Int]  # an element's index along each axis


def moved(place: Place, steps: Place) -> Place:
    return {axis: index + steps.get(axis, 0) for axis, index in place.items()}


class Run(NamedTuple):
    """`length` neighbours along `axis`. The first one's index there is a multiple of that."""

    start: Place
    axis: str
    length: int

    def places(self) -> list[Place]:
        return [{**self.start, self.axis: self.start[self.axis] + i} for i in range(self.length)]

    def words(self, tensor: Tensor) -> int:
        """Registers that hold the run: 64-bit elements have one each, and the rest are packed."""
        return min(-(-self.length * tensor.dtype.bits // 32), self.length)

    def accesses(self, tensor: Tensor) -> Iterator[Run]:
        """The parts that one instruction each can move. None straddles the tensor's edge."""
        widest = tensor.align * 8 // tensor.dtype.bits if tensor.unit == self.axis else 1
        count = min(widest, self.length)
        return (Run(place, self.axis, count) for place in self.places()[::count])


def load(ptx: Ptx, tensor: Tensor, access: Run, when: Operand = 1) -> list[str]:
    """Registers with the bytes of one access, or zeros where it lies outside the tensor."""
    bits = access.length * tensor.dtype.bits
    kind = "b64" if tensor.dtype.bits == 64 else "b32"
    words = [ptx.op(f"mov.{kind}", 0, kind=kind) for _ in range(access.words(tensor))]
    address = _address(ptx, tensor, access.start)
    mask = ptx.all_of(when, *_inside(tensor, access.start))
    ptx.emit(f"ld.global{shape(bits, words)}", vector(words), address, when=mask)
    return words


def store(ptx: Ptx, tensor: Tensor, access: Run, words: Sequence[str]) -> None:
    instruction = f"st.global{shape(access.length * tensor.dtype.bits, words)}"
    address = _address(ptx, tensor, access.start)
    ptx.emit(instruction, address, vector(words), when=ptx.all_of(*_inside(tensor, access.start)))


def shape(bits: int, words: Sequence[str]) -> str:
    """The suffix of a load or store that moves `bits` in `words`."""
    return f".u{bits}" if len(words) == 1 else f".v{len(words)}.u{bits // len(words)}"


def _inside(tensor: Tensor, place: Place) -> Iterator[Int]:
    for axis in tensor.axes:
        if axis != "b":  # one subtraction serves every constant offset
            base, offset = expr.split_constant(place[axis])
            yield expr.less(offset, size(axis) - base)


def _address(ptx: Ptx, tensor: Tensor, place: Place) -> str:
    parts = {axis: expr.split_constant(place[axis]) for axis in tensor.axes}
    address = ptx.argument(tensor.address, "pointer", tensor.name, tensor.name)
    for axis, (base, _) in parts.items():
        address = _step(ptx, address, tensor, axis, base)
    for axis, (_, offset) in parts.items():
        if axis != tensor.unit:
            address = _step(ptx, address, tensor, axis, offset)
    return f"[{address}+{tensor.dtype.bytes_for(parts[tensor.unit][1]) if tensor.unit else 0}]"


def _step(ptx: Ptx, address: str, tensor: Tensor, axis: str, count: Int) -> str:
    """`address` moved by `count` elements along `axis`."""

    def move() -> str:
        stride = tensor.dtype.bytes_for(tensor.stride(axis))
        if isinstance(stride, int):
            return ptx.op("mad.wide.s32", count, stride, address, kind="b64")
        wide = count if isinstance(count, int) else ptx.op("cvt.s64.s32", count, kind="b64")
        step = ptx.argument(stride, "u64", f"{tensor.name}_stride_{axis}")
        return ptx.op("mad.lo.s64", step, wide, address, kind="b64")

    return address if count == 0 else ptx.once((address, axis, count), move)
