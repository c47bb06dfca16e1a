"""A Triton launch's values as the emulator takes them. Tensors are reached in place."""

import gc
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from rocroller.emulator.isa.numerics import TYPES
from rocroller.emulator.isa.registers import Array
from rocroller.emulator.memory import host_bytes
from rocroller.errors import Error

_ONE_BIT = ("i1", "u1")
_WORDS = ("*i64", "*u64", "*ki64", "*ku64")  # may hold addresses; k marks const
_USER_ADDRESSES = range(1 << 20, 1 << 57)


def flattened(signature: dict[str, Any], values: list[Any]) -> list[tuple[str, Any]]:
    """The arguments that the binary takes, each with its parameter's name."""
    pairs = zip(signature.items(), values, strict=True)
    return [each for (name, kind), value in pairs for each in _parts(name, kind, value)]


def _parts(name: str, kind: Any, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(kind, tuple):
        for position, part in enumerate(zip(kind, value, strict=True)):
            yield from _parts(f"{name}[{position}]", *part)
    elif kind.startswith("tensordesc"):
        yield from ((name, part) for part in _descriptor(name, value))
    elif kind.startswith("*") and value is None:
        yield name, None
    elif kind in _WORDS:
        yield name, _table(memory := _memory(name, value)) or memory
    elif kind.startswith("*"):
        yield name, _memory(name, value)
    elif kind in _ONE_BIT:
        yield name, np.uint8(bool(value))
    elif kind != "constexpr":
        yield name, np.asarray(value).astype(TYPES[kind.replace("fp", "f")])[()]


def _descriptor(name: str, descriptor: Any) -> list[Any]:
    """A chip with no tensor unit gets a descriptor's fields. Later Tritons have more flags."""
    shape, strides = descriptor.shape, descriptor.strides
    flags = [descriptor.padding == "nan"] if hasattr(descriptor, "padding") else []
    flags += [descriptor.round_f32_to_tf32] if hasattr(descriptor, "round_f32_to_tf32") else []
    return [
        _memory(name, descriptor.base),
        *map(np.int64, (*shape, *strides)),
        *map(np.uint8, flags),
        *map(np.int32, shape),
        *map(np.int64, strides),
    ]


def _memory(name: str, tensor: Any) -> Array:
    """The bytes from a tensor's first to its last."""
    if not hasattr(tensor, "untyped_storage"):
        tensor = getattr(tensor, "base", None)  # as `triton.reinterpret` wraps it
    if not hasattr(tensor, "untyped_storage"):
        raise Error(f"{name} is a pointer, so give it a PyTorch tensor on the CPU")
    if tensor.device.type != "cpu":
        raise Error(f"{name} is on {tensor.device}, and the emulator takes CPU tensors; use .cpu()")
    return host_bytes(*_span(tensor))


def _span(tensor: Any) -> tuple[int, int]:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    size = (last + 1) * tensor.element_size() if tensor.numel() else 0
    return tensor.data_ptr(), tensor.data_ptr() + size


def _table(memory: Array) -> list[Any] | None:
    """The words of `memory`, with arrays for those that point into a live tensor, if any do.

    A grouped GEMM passes its matrices so. Nothing but the addresses says which tensors they are.
    """
    words = memory.view(np.uint64)
    could_point = (words >= _USER_ADDRESSES.start) & (words < _USER_ADDRESSES.stop)
    if not could_point.any():
        return None
    ends = np.zeros_like(words)
    for start, end in _live_tensors():
        inside = (words >= start) & (words < end)
        ends[inside] = np.maximum(ends[inside], end)
    if not ends.any():
        return None
    table: list[Any] = list(words)
    for position in np.flatnonzero(ends):
        table[position] = host_bytes(int(words[position]), int(ends[position]))
    return table


def _live_tensors() -> set[tuple[int, int]]:
    torch = sys.modules["torch"]
    tensors = (
        each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter)
    )
    return {_span(each) for each in tensors if each.is_cpu and each.layout is torch.strided}
