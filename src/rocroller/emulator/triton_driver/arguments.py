"""A Triton launch's values as the emulator takes them. Tensors are reached in place."""

import gc
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from rocroller.emulator.isa.numerics import TYPES
from rocroller.emulator.isa.registers import Array
from rocroller.emulator.memory import host_bytes
from rocroller.errors import Error

_ONE_BIT = ("i1", "u1")
_WORDS = ("*i64", "*u64", "*ki64", "*ku64")  # may hold addresses; k marks const
_LOWEST_ADDRESS = 1 << 20


class TritonArgument(NamedTuple):
    """One argument of the binary, with the name of its parameter."""

    name: str
    value: Any
    holds_words: bool = False


def flattened(signature: dict[str, Any], values: list[Any]) -> list[TritonArgument]:
    pairs = zip(signature.items(), values, strict=True)
    return [each for (name, kind), value in pairs for each in _parts(name, kind, value)]


def _parts(name: str, kind: Any, value: Any) -> Iterator[TritonArgument]:
    if isinstance(kind, tuple):
        for position, part in enumerate(zip(kind, value, strict=True)):
            yield from _parts(f"{name}[{position}]", *part)
    elif kind.startswith("tensordesc"):
        yield from (TritonArgument(name, part) for part in _descriptor(name, value))
    elif kind.startswith("*") and value is None:
        yield TritonArgument(name, None)
    elif kind.startswith("*"):
        memory = _memory(name, value)
        yield TritonArgument(name, memory, kind in _WORDS and len(memory) % 8 == 0)
    elif kind != "constexpr":
        yield TritonArgument(name, _scalar(kind, value))


def _scalar(kind: str, value: Any) -> np.generic:
    """The bits that Triton's launcher passes. It cuts a bf16 short, and does not round it."""
    if kind in _ONE_BIT:
        return np.uint8(bool(value))
    with np.errstate(over="ignore"):
        if kind == "bf16":
            return np.uint16(np.float32(value).view(np.uint32) >> 16)
        return np.asarray(value).astype(TYPES[kind.replace("fp", "f")]).flat[0]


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


def with_tables(arguments: list[TritonArgument]) -> list[Any] | None:
    """The values, with a table for each tensor whose words point into live tensors, if any do.

    A grouped GEMM passes its matrices so. Nothing but the addresses says which tensors they are.
    """
    words = {
        at: each.value.view(np.uint64) for at, each in enumerate(arguments) if each.holds_words
    }
    if all(each.max(initial=0) < _LOWEST_ADDRESS for each in words.values()):
        return None
    spans = _live_tensors()
    tables = {at: table for at, each in words.items() if (table := _table(each, spans))}
    return [tables.get(at, each.value) for at, each in enumerate(arguments)] if tables else None


def _table(words: Array, spans: set[tuple[int, int]]) -> list[Any]:
    ends = np.zeros_like(words)
    for start, end in spans:
        inside = (words >= start) & (words < end)
        ends[inside] = np.maximum(ends[inside], end)
    pairs = zip(words.tolist(), ends.tolist(), strict=True) if ends.any() else ()
    return [host_bytes(word, end) if end else word for word, end in pairs]


def _live_tensors() -> set[tuple[int, int]]:
    torch, spans = sys.modules["torch"], set()
    for each in gc.get_objects():
        if type(each) in (torch.Tensor, torch.nn.Parameter) and each.is_cpu:
            with suppress(RuntimeError):  # it is sparse, or has no memory of its own
                spans.add(_span(each))
    return spans
