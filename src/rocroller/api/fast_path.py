"""The short path for a call on device arrays that are laid out as in an earlier call."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from rocroller.api import results
from rocroller.api.binding import Binding
from rocroller.api.scaled import PARTS, Scaled
from rocroller.api.signature import Signature
from rocroller.api.source import FunctionSource, listed
from rocroller.command import AnyCommand, Scalar
from rocroller.errors import Error
from rocroller.runtime import arrays
from rocroller.runtime.device import Start
from rocroller.runtime.formulas import as_python
from rocroller.runtime.launcher import PreparedLaunch
from rocroller.runtime.scalars import scalar_bits

_MAX_STARTS = 512


def describe(arguments: Sequence[Any]) -> tuple[tuple[Any, ...], list[Any]]:
    """All that decides how a call is arranged, and what is left: its addresses and numbers."""
    try:
        return _describer(*map(type, arguments))(arguments)
    except RuntimeError:
        for argument in filter(arrays.library, arguments):
            arrays.view(argument)  # says what kind of tensor this is
        raise


def write_description(
    source: FunctionSource, arguments: Sequence[str], types: Sequence[type]
) -> tuple[str, str]:
    """The items of `describe`'s two results, as expressions over variables of these types."""
    key: list[str] = []
    slots: list[str] = []
    for name, kind in zip(arguments, types, strict=True):
        if library := arrays.library_of_type(kind):
            slots.append(address := source.variable(f"{source.constant(library.address)}({name})"))
            key += f"{source.constant(library.layout)}({name})", f"{address} % 16"
        elif kind is Scaled:
            layout, parts = source.unpacked(f"{source.constant(_describe_scaled)}({name})", 2)
            key.append(layout)
            slots.append(f"*{parts}")
        else:
            key.append(source.constant(kind))
            slots.append(name)
    return listed(key), listed(slots)


@functools.lru_cache(maxsize=1024)
def _describer(*types: type) -> Callable[..., Any]:
    source = FunctionSource("arguments")
    key, slots = write_description(source, source.unpacked("arguments", len(types)), types)
    return source.returning(f"({key}), [{slots}]")


def _describe_scaled(operand: Scaled) -> tuple[tuple[Any, ...], list[Any]]:
    layouts, slots = describe(parts := operand._arrays)
    form = operand.dtype, operand.stored_shape, operand.transposed, operand.shuffled
    is_mx = not arrays.library(operand.scales) and operand._has_mx_number
    return (layouts, form, operand.block, is_mx, *map(type, parts)), slots


def _first_slots(arguments: Sequence[Any]) -> list[int]:
    """Of each argument, and of what follows the last."""
    return [0, *itertools.accumulate(len(describe([each])[1]) for each in arguments)]


def _array_slots(outs: Sequence[Any]) -> Sequence[int]:
    """Among those of `outs`, the slots of the arrays that a kernel writes."""
    return [
        first + part
        for first, out in zip(_first_slots(outs), outs, strict=False)
        for part in range(len(results.flattened([out])))
    ]


class FastPath:
    """A call that needed no copy, reduced to: allocate, gather addresses, launch.

    Its slots are those that `describe` gives for the arguments, the workspace, then the outputs.
    """

    def __init__(
        self,
        command: AnyCommand,
        signature: Signature,
        arguments: Sequence[Any],
        outs: Sequence[Any],
        binding: Binding,
        plan: PreparedLaunch,
    ) -> None:
        starts = _first_slots(arguments)
        self._workspace = starts[-1]
        slot = {use.name: starts[use.parameter] + PARTS.index(use.part) for use in signature.uses}
        written = [tensor.name for tensor, _ in command.outputs]
        of_results = _array_slots(outs) if outs else range(len(binding.outputs))
        for index, name in enumerate(written):
            slot[name] = self._workspace + 1 + of_results[signature.piece(index).result]
        offsets = binding.offsets
        self._tensors = [(slot[tensor.name], offsets[tensor.name]) for tensor in command.tensors]
        self._scalars = [(s, slot.get(s.name)) for s in command.arguments if isinstance(s, Scalar)]
        # Sizes are those of the earlier call, so only numbers can change what the host computes.
        self._host, self._host_inputs = signature.host, binding.host_inputs
        self._computed = binding.scalars
        self._numbers = {x: starts[x.source[0]] for x in self._host_inputs if x.op == "parameter"}
        views = binding.views
        # For outputs that the caller gives: the distances at which they would overlap an input,
        # and those of them that do no harm. The earlier call had such a one.
        self._overlaps = []
        for a, b in itertools.product(written, views):
            if slot[a] != slot[b]:
                shift = offsets[b] - offsets[a]
                near = range(shift + 1 - views[a].span, shift + views[b].span)
                safe = {views[a].address - views[b].address + shift}
                safe |= {shift} if binding.in_step(a, b) else set()
                self._overlaps.append((slot[a], slot[b], near, safe))
        library = arrays.library(binding.example)
        assert library and binding.gpu
        self._address, self._stream = library.address, library.stream_finder(binding.gpu.index)
        self._allocators, self._scaled, self._plan = binding.allocators, binding.scaled, plan
        self._returns_tuple = signature.returns_tuple
        # Programs repeat their addresses and numbers, so all that follows from those is kept.
        self._starts: dict[tuple[Any, ...], Start] = {}

    def run(self, slots: list[Any], outs: Sequence[Any]) -> Any:
        """The call's result, or None if it must take the long path after all."""
        plan, stream, outputs = self._plan, self._stream(), outs
        if plan.workspace_bytes and not slots[self._workspace]:
            slots[self._workspace] = plan.scratch(stream)
        if not outs:
            outputs = []
            for allocate in self._allocators:
                outputs.append(array := allocate())
                slots.append(self._address(array))
            if self._scaled:
                outputs = results.grouped(outputs, self._scaled)
        start = self._starts.get(key := tuple(slots))
        if start is None:
            if outs and self._overlap(key):
                return None
            try:
                start = self._prepared(key)
            except Error:  # a number is refused, which the long path explains or gets around
                return None
        plan.queue(start, stream)
        return tuple(outputs) if self._returns_tuple else outputs[0]

    def _overlap(self, slots: tuple[Any, ...]) -> bool:
        for first, second, near, safe in self._overlaps:
            distance = slots[first] - slots[second]
            if distance in near and distance not in safe:
                return True
        return False

    def _prepared(self, slots: tuple[Any, ...]) -> Start:
        varying = [slots[index] + offset for index, offset in self._tensors]
        computed = self._computed
        if self._numbers:
            numbers = {leaf: as_python(slots[index]) for leaf, index in self._numbers.items()}
            computed = self._host.computed(self._host_inputs | numbers)
        for scalar, index in self._scalars:
            value = computed[scalar.name] if index is None else slots[index]
            varying.append(scalar_bits(scalar, value))
        start = self._plan.prepared(varying, slots[self._workspace] or 0)
        if all(isinstance(each, int) or each != 0 for each in slots):  # -0.0 would pass for 0.0
            if len(self._starts) >= _MAX_STARTS:
                self._starts.clear()
            self._starts[slots] = start
        return start
