"""Running traced functions through the Command's reference, to test the API with no generator."""

import numpy as np

from rocroller.api.arguments import parts_of
from rocroller.api.binding import Binding
from rocroller.api.problem import state
from rocroller.command import Scalar
from rocroller.command.reference import reference
from rocroller.runtime.scalars import scalar_bits


def elements(view):
    """The array that a kernel would see, given only the View's address and strides."""
    first = view.owner[(slice(1),) * view.owner.ndim + (None,)].reshape(-1)
    strides = [stride * first.itemsize for stride in view.strides]
    bits = first.view(f"u{first.itemsize}")  # as_strided cannot name every narrow type
    return np.lib.stride_tricks.as_strided(bits, view.shape, strides).view(first.dtype)


def evaluate(function, *examples, then=None):
    """The results for `then` (else the examples), and whether an array had to be copied."""
    command, signature, *_ = state(function, examples)
    arguments = list(map(parts_of, then or examples, signature.parameters))
    arranged = Binding(command, signature, arguments, [])
    values = {name: elements(view) for name, view in arranged.views.items()}
    for each in command.arguments:
        if isinstance(each, Scalar):
            scalar_bits(each, arranged.scalars[each.name])  # refuses what a launch would
    for name, result in reference(command, values | arranged.scalars, arranged.sizes).items():
        values[name][...] = result
    for out, stand_in in arranged.pending:
        out[...] = stand_in
    outputs = arranged.outputs
    return (tuple(outputs) if signature.returns_tuple else outputs[0]), arranged.copied
