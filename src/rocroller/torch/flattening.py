"""A call as an operator takes it: only text, tensors and numbers.

The text is a Python literal: the callee, and the form that puts the tensors and numbers back
together as arguments. Exported programs store that text, so it opens with a version.
"""

from __future__ import annotations

import ast
import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from rocroller import dtypes
from rocroller.api.scaled import SHUFFLED, Scaled
from rocroller.api.specs import is_number
from rocroller.command.product import MX_BLOCK
from rocroller.errors import Error
from rocroller.formats import Format, malformed
from rocroller.runtime.formulas import as_python


def _with_blocks(described: list[Any]) -> list[Any]:
    """Since version 2, a scaled operand has zeros, a global scale, an order and a block."""
    for argument in described[1]:
        if isinstance(argument, list):
            argument[3][2:2] = [None, None, None, *MX_BLOCK]
    return described


FORMAT = Format((_with_blocks,))
_ORIGIN = "a call in the exported program"
_KINDS = ("tensor", "whole", "real")
_LONGEST_TEXT = 2**20
SCHEMA = "Tensor[] tensors, SymInt[] wholes, float[] reals"


def flatten(argument: Any, flat: dict[str, list[Any]]) -> Any:
    """The argument's form. Its tensors and numbers go to `flat`."""
    if argument is None:
        return None
    if isinstance(argument, Scaled):
        parts = [
            flatten(x, flat) for x in (*argument._arrays, *argument.block, *argument.stored_shape)
        ]
        return [argument.dtype.name, argument.transposed, argument.shuffled, parts]
    if isinstance(argument, torch.Tensor):
        kind = "tensor"
    elif isinstance(argument, (int, torch.SymInt)):
        kind, argument = "whole", argument + 0
    elif isinstance(argument, (float, torch.SymFloat)):
        kind, argument = "real", float(argument)
    elif is_number(argument):
        return flatten(as_python(argument), flat)
    else:
        raise Error("while PyTorch traces a call, a kernel takes only its tensors, and numbers")
    flat[kind].append(argument)
    return kind


def arguments(form: Sequence[Any], *flat: Sequence[Any]) -> tuple[Any, ...]:
    sources: dict[str, Iterator[Any]] = dict(zip(_KINDS, map(iter, flat), strict=True))

    def read(part: Any) -> Any:
        if not isinstance(part, list):
            return next(sources[part]) if isinstance(part, str) else part
        dtype, transposed, shuffled, parts = part
        data, scales, zeros, factor, order, *sizes = map(read, parts)
        # `torch.jit.trace` makes tensors of sizes.
        rows, depth, *shape = [int(n) if isinstance(n, torch.Tensor) else n for n in sizes]
        if any(type(n) is int and n < 1 for n in (rows, depth)):
            raise Error(f"{_ORIGIN} is damaged: it has a block of no elements; write it again")
        stored = (dtypes.dtype(dtype), tuple(shape), transposed, shuffled)
        return Scaled(data, scales, *stored, (rows, depth), zeros, factor, order)

    needed = _leaves(form)
    if [needed.count(kind) for kind in _KINDS] != [len(each) for each in flat]:
        raise Error(f"{_ORIGIN} is damaged: it has other arguments than it says; write it again")
    return tuple(map(read, form))


def _leaves(form: Sequence[Any]) -> list[Any]:
    return [x for each in form for x in (each[-1] if isinstance(each, list) else [each])]


def opened(text: str, *flat: Sequence[Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The callee and the arguments that `operators.call` was given, from the operator's."""
    callee, form = described(text)
    return tuple(callee), arguments(form, *flat)


@functools.lru_cache(maxsize=4096)
def described(text: str) -> list[Any]:
    """The callee and the form."""
    if len(text) > _LONGEST_TEXT:
        raise Error(f"{_ORIGIN} has over {_LONGEST_TEXT:,} characters; write it again")
    with reading():
        version, *parts = ast.literal_eval(text)
        callee, form = FORMAT.migrated(parts, version, _ORIGIN)
        if not (isinstance(callee, tuple) and isinstance(form, list) and all(map(_is_form, form))):
            raise ValueError
    return [callee, form]


@contextlib.contextmanager
def reading() -> Iterator[None]:
    """Refuses a text of the wrong form. Python's parser says MemoryError of deep nesting."""
    with malformed(_ORIGIN):
        try:
            yield
        except (SyntaxError, MemoryError):
            raise ValueError from None


def _is_form(argument: Any) -> bool:
    """Whether `flatten` or a migration could have given it."""
    if not isinstance(argument, list):
        return argument in (None, *_KINDS)
    _, transposed, shuffled, (data, scales, zeros, factor, order, rows, depth, *shape) = argument
    sizes = ("whole", "tensor")
    return (
        isinstance(transposed, bool)
        and shuffled in SHUFFLED
        and data == "tensor"
        and {scales, factor} <= {None, *_KINDS}
        and {zeros, order} <= {None, "tensor"}
        and {rows, depth} <= {None, *sizes, *MX_BLOCK}
        and bool(shape)
        and {*shape} <= {*sizes}
    )


def owners(form: Sequence[Any]) -> list[int]:
    """For each tensor, the index of the argument that it is, or is a part of."""
    return [index for index, each in enumerate(form) for x in _leaves([each]) if x == "tensor"]
