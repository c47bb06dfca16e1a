"""The short path for a call on device arrays that are laid out as in an earlier call."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from rocroller.api import results
from rocroller.api.binding import Binding
from rocroller.api.scaled import PARTS, Scaled
from rocroller.api.signature import Signature
from rocroller.command import Command, Scalar
from rocroller.runtime import arrays
from rocroller.runtime.formulas import as_python
from rocroller.runtime.launcher import PreparedLaunch
from rocroller.runtime.scalars import scalar_bits

_library_of: Any = arrays.library_of_type


def describe(arguments: Sequence[Any]) -> tuple[tuple[Any, ...], list[Any]]:
    """All that decides how a call is arranged, and what is left: its addresses and numbers."""
    key: list[Any] = []
    slots: list[Any] = []
    for argument in arguments:
        if library := _library_of(type(argument)):
            try:
                slots.append(address := library.address(argument))
                key += library.layout(argument), address % 16
            except RuntimeError:
                library.view(argument)  # says what kind of tensor this is
                raise
        elif type(argument) is Scaled:
            layouts, addresses = describe(argument._arrays)
            form = argument.dtype, argument.stored_shape, argument.transposed, argument.shuffled
            is_mx = not _library_of(type(argument.scales)) and argument._has_mx_number
            key.append((layouts, form, argument.block, is_mx))
            slots += addresses
        else:
            key.append(type(argument))
            slots.append(argument)
    return tuple(key), slots


def _array_slots(outs: Sequence[Any]) -> Sequence[int]:
    """Among those of `outs`, the slots of the arrays that a kernel writes."""
    return [
        len(describe(outs[:index])[1]) + part
        for index, out in enumerate(outs)
        for part in range(len(results.flattened([out])))
    ]


class FastPath:
    """A call that needed no copy, reduced to: allocate, gather addresses, launch.

    Its slots are those that `describe` gives for the arguments, the workspace, then the outputs.
    """

    def __init__(
        self,
        command: Command,
        signature: Signature,
        arguments: Sequence[Any],
        outs: Sequence[Any],
        binding: Binding,
        plan: PreparedLaunch,
    ) -> None:
        starts = [len(describe(arguments[:index])[1]) for index in range(len(arguments) + 1)]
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
        self._allocators, self._scaled, self._launch = (
            binding.allocators,
            binding.scaled,
            plan.launch,
        )

    def __call__(self, slots: list[Any], outs: Sequence[Any]) -> Sequence[Any] | None:
        """The outputs, or None if this call must take the long path after all."""
        if outs:
            for first, second, near, safe in self._overlaps:
                distance = slots[first] - slots[second]
                if distance in near and distance not in safe:
                    return None
        else:
            outs = [allocate() for allocate in self._allocators]
            slots += map(self._address, outs)
            if self._scaled:
                outs = results.grouped(outs, self._scaled)
        varying = [slots[index] + offset for index, offset in self._tensors]
        computed = self._computed
        if self._numbers:
            numbers = {leaf: as_python(slots[index]) for leaf, index in self._numbers.items()}
            computed = self._host.computed(self._host_inputs | numbers)
        for scalar, index in self._scalars:
            value = computed[scalar.name] if index is None else slots[index]
            varying.append(scalar_bits(scalar, value))
        self._launch(varying, self._stream(), slots[self._workspace] or 0)
        return outs
