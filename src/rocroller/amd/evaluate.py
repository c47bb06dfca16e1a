"""Lowers a Command's expression for one vector of elements."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rocroller.amd.wave import Value, Wave
from rocroller.command import Command, Node
from rocroller.command.node import COMPARISONS
from rocroller.contract import Argument
from rocroller.dtypes import DType, bool_, u8, u32

LIVE_REGISTERS = 64  # a vector is evaluated in slices if it would take more
CONSTANT_COST = 4  # the most instructions that it takes to make a constant ready for use
BUILT_IN_CONSTANTS = 16  # at most, in the recipes of the primitives


class _Test(NamedTuple):
    """A bool that is not yet evaluated, so that it holds no mask register until it is used."""

    op: str
    dtype: DType
    a: Sequence[Value]
    b: Sequence[Value]


def _scalar_argument(node: Node) -> Argument:
    type_ = node.dtype if node.dtype.bits >= 32 else u32
    return Argument(node.source.name, type_.name, node.source.bits)


class Evaluator:
    """`elements` is how many a lane evaluates in all."""

    def __init__(self, wave: Wave, command: Command, elements: int) -> None:
        self._wave, self._command = wave, command
        self._elements, self._done = elements, 0
        self._peak = _peak_words(command)

    def outputs(self, length: int, leaf: Callable[[Node], list[Any]]) -> list[list[Any]]:
        """Each output's elements. `leaf` gives those of loads, indices and the product."""
        leaves = {n: leaf(n) for n in self._command.nodes if n.op in ("load", "index", "product")}
        step = length
        while step > 1 and step * self._peak > LIVE_REGISTERS:
            step //= 2
        results: list[list[Any]] = [[] for _ in self._command.outputs]
        for first in range(0, length, step):
            values: dict[Node, Any] = {}
            start, self._done = self._wave.length, self._done + step
            repeats = (self._elements - self._done) // step
            if self._done == step:  # later slices may find the constants made
                constants = sum(node.op in ("constant", "scalar") for node in self._command.nodes)
                start += CONSTANT_COST * (constants + BUILT_IN_CONSTANTS)
            for node in self._command.nodes:
                self._wave.expect((self._wave.length - start) * repeats)
                if node in leaves:
                    values[node] = self._from_memory(node.dtype, leaves[node][first : first + step])
                else:
                    values[node] = self._node(node, step, *(values[arg] for arg in node.args))
            for result, (_, node) in zip(results, self._command.outputs, strict=True):
                result += self._for_memory(node.dtype, values[node])
        return results

    def _node(self, node: Node, length: int, *args: Any) -> Any:
        wave, op, dtype = self._wave, node.op, node.dtype
        if op in ("constant", "scalar"):
            value = node.source
            if op == "scalar":
                value = wave.value(wave.declare(_scalar_argument(node)))
            if dtype is bool_:
                return _is_set([value] * length)
            return [value] * length if dtype is dtype.wide else wave.narrow(u32, [value] * length)
        if op == "bitcast":
            return args[0]
        if op == "convert":
            return self._convert(node.args[0].dtype, dtype, args[0])
        if op in COMPARISONS:
            return _Test(op, node.args[0].dtype, *args)
        if dtype is bool_:
            numbers = [self._as_number(arg) for arg in args]
            if op == "select":
                return _is_set(wave.choose(*args[0], *numbers[1:], result=u32))
            ones = [[1] * length] * (op == "not")
            return _is_set(wave.compute("xor" if ones else op, u32, *numbers, *ones))
        if op == "select":
            return wave.choose(*args[0], *args[1:], result=dtype)
        return _once_each(lambda *its: wave.compute(op, dtype, *its), args)

    def _convert(self, source: DType, dtype: DType, values: list[Any]) -> list[Any]:
        wave = self._wave
        if source is not source.wide:
            return _once_each(lambda its: wave.widen(source, its), [values])
        if dtype is not dtype.wide:
            return wave.narrow(dtype, values)
        return _once_each(lambda its: wave.convert(source, dtype, its), [values])

    def _as_number(self, test: _Test) -> list[Value]:
        return self._wave.choose(*test, [1] * len(test.a), [0] * len(test.a), result=u32)

    def _from_memory(self, dtype: DType, elements: list[Any]) -> Any:
        return _is_set(self._wave.widen(u8, elements)) if dtype is bool_ else elements

    def _for_memory(self, dtype: DType, values: Any) -> list[Any]:
        return self._wave.narrow(u8, self._as_number(values)) if dtype is bool_ else values


def _is_set(values: Sequence[Value]) -> _Test:
    return _Test("ne", u32, values, [0] * len(values))


def _once_each(operation: Callable[..., list[Any]], operands: Sequence[list[Any]]) -> list[Any]:
    """Broadcast operands repeat along a vector. Equal elements are computed once."""
    rows = list(zip(*operands, strict=True))
    distinct = list(dict.fromkeys(rows))
    results = dict(zip(distinct, operation(*zip(*distinct, strict=True)), strict=True))
    return [results[row] for row in rows]


def _peak_words(command: Command) -> int:
    """The most registers that one element's values take at once."""
    last_use = {arg: node for node in command.nodes for arg in node.args}
    live: dict[Node, int] = {}
    peak = 1
    for node in command.nodes:
        if node.op not in ("constant", "scalar"):
            live[node] = 2 if node.dtype.bits == 64 or node.dtype is bool_ else 1
        peak = max(peak, sum(live.values()))
        for arg in node.args:
            if last_use[arg] is node:
                live.pop(arg, None)
    return peak
