"""Launches on made-up tensors, for a model that looks only at addresses."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from rocroller import expr, runtime
from rocroller.command import AnyCommand, Tensor
from rocroller.errors import Error
from rocroller.generated import Generated
from rocroller.verify.inputs import MAX_BYTES


def dense(kernel: Generated, sizes: Mapping[str, int]) -> runtime.Launch:
    """Every scalar is 1, so every tensor is read."""
    command = kernel.command
    arguments: dict[str, Any] = {each.name: 1 for each in command.arguments}
    arguments |= {tensor.name: _zeros(command, tensor, sizes) for tensor in command.tensors}
    arguments |= command.usual_tables(sizes)
    device = runtime.emulator_for(kernel.arch)
    return runtime.bind(kernel, arguments, sizes, device=device)


def _zeros(command: AnyCommand, tensor: Tensor, sizes: Mapping[str, int]) -> np.ndarray:
    shape = expr.evaluator([command.extent(tensor, axis) for axis in tensor.axes])(sizes)
    extents, dtype = dict(zip(tensor.axes, shape, strict=True)), tensor.dtype
    if tensor.blocking:
        for axis, block in ((tensor.axes[-2], tensor.blocking.rows), ("k", tensor.blocking.k)):
            extents[axis] += -extents[axis] % block
    if tensor.unit and dtype.bits < 8:
        length = extents[tensor.unit]
        extents[tensor.unit] = dtype.bytes_for(length + -length % (8 // math.gcd(8, dtype.bits)))
    order = sorted(tensor.axes, key=lambda axis: axis == tensor.unit)
    element = dtype.numpy if dtype.bits >= 8 else np.dtype(np.uint8)
    try:
        if math.prod(extents.values()) * element.itemsize > MAX_BYTES:
            raise MemoryError
        zeros = np.zeros([extents[axis] for axis in order], element)
    except MemoryError:
        raise Error(f"{tensor.name} is too large to model; use smaller sizes") from None
    return zeros.transpose([order.index(axis) for axis in tensor.axes])
