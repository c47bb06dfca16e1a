"""Lowers `store`: loads the elementwise inputs, evaluates the outputs, and stores them.

The code is emitted once. Edges are masks, and a tensor that must not be read gets an empty buffer.
Loads run some vectors ahead of their use, so that memory's latency is paid about once.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from rocroller import expr
from rocroller.amd.addressing import Addressing
from rocroller.amd.evaluate import Evaluator
from rocroller.amd.output_layout import Results, Vector
from rocroller.amd.packing import packed, unpacked
from rocroller.amd.wave import OUT_OF_RANGE, Wave, masked, words_for
from rocroller.command import Command, Node, Tensor
from rocroller.command.tensor import size
from rocroller.contract import Predicate
from rocroller.errors import Error
from rocroller.expr import Int, less

KEPT_MASKS = 8  # with more accesses along the fast axis, their masks are recomputed at each use
KEPT_CONSTANTS = 16  # with more in the expression, each vector makes its own
REGISTERS_PER_LOADED_WORD, MOST_LOADED_WORDS = 6, 64  # what the inputs in flight may take


class Epilogue:
    """`corner` is the position of the tile's first element."""

    def __init__(
        self, wave: Wave, command: Command, results: Results, corner: Mapping[str, Int]
    ) -> None:
        self._wave, self._command, self._results = wave, command, results
        first = dict(corner)
        for axis, origin in zip(results.axes, results.origin, strict=True):
            first[axis] = corner[axis] + origin
        self._first = first

        def view(tensor: Tensor, bytes_: Int, axes: tuple[str, ...]) -> _View:
            return _View(wave, command, tensor, results, first, bytes_, axes)

        loads = [node for node in command.nodes if node.op == "load"]
        self._inputs = {n: view(n.source, _readable_bytes(wave, n), n.source.axes) for n in loads}
        self._outputs = [view(tensor, OUT_OF_RANGE, results.axes) for tensor, _ in command.outputs]

    @property
    def predicates(self) -> list[Predicate]:
        return [view.reach() for view in (*self._inputs.values(), *self._outputs)]

    def lower(self) -> None:
        wave, vectors = self._wave, self._results.vectors
        budget = wave.target.register_budget(math.prod(wave.block))
        words_in_flight = min(budget // REGISTERS_PER_LOADED_WORD, MOST_LOADED_WORDS)
        evaluator = Evaluator(wave, self._command, len(vectors) * self._results.length)
        constants = sum(node.op == "constant" for node in self._command.nodes)
        lead = max(words_in_flight // max(sum(v.words for v in self._inputs.values()), 1), 1)
        for i in range(-lead, len(vectors)):
            if i >= 0:
                product = vectors[i].product()
                with wave.scope(constants > KEPT_CONSTANTS):
                    leaves = partial(self._leaf, vectors[i], product)
                    values = evaluator.outputs(self._results.length, leaves)
                for view, elements in zip(self._outputs, values, strict=True):
                    view.store(vectors[i], elements)
            if i + lead < len(vectors):
                for view in self._inputs.values():
                    view.load(vectors[i + lead])

    def _leaf(self, vector: Vector, product: list[Any], node: Node) -> list[Any]:
        wave, results = self._wave, self._results
        if node.op == "load":
            return self._inputs[node].load(vector)
        if node.op == "product":
            return product
        position, step = self._first[node.source], 0
        if node.source in results.axes:
            which = results.axes.index(node.source)
            position += results.lane[which] + (vector.fast, vector.slow)[which]
            step = 1 - which
        with wave.scope():
            return [wave.value(position + i * step) for i in range(results.length)]


class _View:
    """One tensor, as the lanes' vectors see it. Masks are applied along `masked_axes`."""

    def __init__(
        self,
        wave: Wave,
        command: Command,
        tensor: Tensor,
        results: Results,
        first: Mapping[str, Int],
        buffer_bytes: Int,
        masked_axes: tuple[str, ...],
    ) -> None:
        self._wave, self._tensor, self._results = wave, tensor, results
        self._addressing = Addressing(wave, command, tensor)
        self._strides = [self._addressing.stride(axis) for axis in results.axes]
        self._start = self._addressing.batch_start(first)
        self._own: Int = 0
        self._left: list[Int] = []  # elements from the lane's first to the edge
        for axis, stride, lane in zip(results.axes, self._strides, results.lane, strict=True):
            self._start = wave.offset(self._start, first[axis], stride)
            self._own = self._own + lane * stride
            extent = wave.host(axis, size(axis)) if axis in command.axes else 1
            self._left.append(extent - first[axis] - lane if axis in masked_axes else 2**31)
        self._size = tensor.dtype.bits // 8
        self._length = results.length if results.axes[0] in masked_axes else 1
        contiguous = tensor.unit == results.axes[0]
        self._per_access = min(self._length, tensor.align // self._size) if contiguous else 1
        places = len({vector.fast for vector in results.vectors})
        self._recomputes = places * self._length // self._per_access > KEPT_MASKS
        self._buffer_bytes = buffer_bytes
        self._buffer: tuple[int, Any] | None = None
        self._loaded: dict[tuple[int, int], list[Any]] = {}

    @property
    def words(self) -> int:
        """Registers that one vector's loads fill."""
        return self._length // self._per_access * words_for(self._per_access * self._size)

    def reach(self) -> Predicate:
        results = self._results
        fast, slow = (expr.bounds(lane)[1] for lane in results.lane)
        fast += max(vector.fast for vector in results.vectors) + results.length
        return self._addressing.within_reach(dict(zip(results.axes, (fast, slow + 1), strict=True)))

    def load(self, vector: Vector) -> list[Any]:
        """The vector's elements. They are loaded once, however many vectors share them."""
        has_fast, has_slow = (axis in self._tensor.axes for axis in self._results.axes)
        key = (vector.fast * has_fast, vector.slow * has_slow)
        if key not in self._loaded:
            elements = self._loaded[key] = []
            width = self._per_access * self._size
            for _, buffer, offset in self._accesses(*key):
                into = self._wave.registers(words_for(width))
                self._wave.load(into, buffer, offset, width)
                elements += unpacked(self._tensor.dtype, into, self._per_access)
        return self._loaded[key] * (self._results.length // self._length)

    def store(self, vector: Vector, elements: list[Any]) -> None:
        for i, buffer, offset in self._accesses(vector.fast, vector.slow):
            data = packed(self._wave, self._tensor.dtype, elements[i : i + self._per_access])
            self._wave.store(data, buffer, offset, self._per_access * self._size)

    def _accesses(self, fast: int, slow: int) -> Iterator[tuple[int, Any, Int]]:
        """For each access of a vector: its first element, its buffer and its offset."""
        wave = self._wave
        if self._buffer is None or self._buffer[0] != slow:
            with wave.scope():
                start = wave.offset(self._start, slow, self._strides[1])
            self._buffer = slow, wave.buffer(start, self._buffer_bytes)
        in_row = less(slow, self._left[1])
        if self._recomputes:
            for shared in (masked(self._own, in_row), self._left[0]):
                wave.value(shared)
        for i in range(0, self._length, self._per_access):
            offset = self._own + (fast + i) * self._strides[0]
            with wave.scope(self._recomputes):
                yield i, self._buffer[1], masked(offset, in_row, less(fast + i, self._left[0]))


def _readable_bytes(wave: Wave, load: Node) -> Int:
    """The size of an input's buffer: none at all when the scalar that gates it is ±0."""
    if not load.args:
        return OUT_OF_RANGE
    gate = load.args[0]
    if gate.op != "scalar":
        raise Error(f"only a scalar passed by value can decide whether {load.source.name} is read")
    bits, magnitude = gate.source.bits, 2 ** (31 if gate.dtype.kind == "float" else 32)
    if gate.dtype.bits == 64:
        is_read = bits % 2**32 | bits // 2**32 % magnitude
    else:
        is_read = bits % magnitude
    reach = expr.select(is_read, OUT_OF_RANGE, 0)
    return wave.host(f"{load.source.name}_reach", reach, OUT_OF_RANGE)
