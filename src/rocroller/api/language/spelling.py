"""Calls on Values in another library's spelling. Each of their options is followed, or refused."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rocroller.api.language import numbers
from rocroller.api.language.promotion import number_type
from rocroller.api.language.value import Size, Value
from rocroller.api.specs import is_array
from rocroller.errors import Error

SPLIT_HERE = "split the function at this line, and do that before or after a kernel's call"

# The libraries' names for one parameter. The first is the one that our tables use.
_SYNONYMS = {
    "x": ("input", "a", "arr", "ary", "tensor"),
    "dim": ("axis",),
    "keepdim": ("keepdims",),
    "low": ("min", "a_min", "min_val"),
    "high": ("max", "a_max", "max_val"),
    "sizes": ("split_size", "split_size_or_sections", "indices_or_sections"),
}
_OUR_NAME = {theirs: ours for ours, names in _SYNONYMS.items() for theirs in names}
# With these values, as with None, an option that we lack asks for nothing.
_DEFAULTS = {
    "inplace": False,
    "where": True,
    "decimals": 0,
    "requires_grad": False,
    "casting": "same_kind",
    "mode": "raise",
}


def dispatch(
    name: str,
    theirs: Callable[..., Any],
    ours: Callable[..., Any] | None,
    args: Sequence[Any],
    options: Mapping[str, Any],
) -> Any:
    """What a library's function gives for arguments among which is a Value."""
    if all(isinstance(x, Size) for x in _items([*args, *options.values()]) if isinstance(x, Value)):
        return theirs(
            *_with_plain_sizes(args), **{k: _with_plain_sizes(x) for k, x in options.items()}
        )
    return call(name, ours, *args, **options)


def call(name: str, function: Callable[..., Any] | None, /, *args: Any, **options: Any) -> Any:
    """`function`, whose parameters are the options that it follows. None if a kernel has none."""
    # NumPy hands its scalars to some ufuncs as arrays.
    args = tuple(x[()] if isinstance(x, np.ndarray) and not x.ndim else x for x in args)
    for outsider in filter(is_array, _items([*args, *options.values()])):
        number_type(outsider)  # refuses it
    if function is None:
        raise Error(f"a kernel has no {name}; {SPLIT_HERE}")
    signature, followed = _signature(function), {}
    if "options" in signature.parameters:  # it comes back here, once it knows whose call this is
        return function(*args, **options)
    for option, value in options.items():
        if (ours := _OUR_NAME.get(option, option)) in signature.parameters:
            followed[ours] = value
        elif not _is_default(option, value):
            raise Error(f"a kernel's {name} has no option {option}; leave it out, or {SPLIT_HERE}")
    try:
        signature.bind(*args, **followed)
    except TypeError as error:
        taken = ", ".join(each for each in signature.parameters if not each.startswith("_"))
        raise Error(f"{name}: {error}; in a kernel it takes ({taken})") from None
    return function(*args, **followed)


_signature = functools.cache(inspect.signature)


def _is_default(option: str, value: Any) -> bool:
    return value is None or (isinstance(value, int | str) and value == _DEFAULTS.get(option))


def _items(values: Sequence[Any]) -> list[Any]:
    return [
        x for each in values for x in (_items(each) if isinstance(each, list | tuple) else [each])
    ]


def _with_plain_sizes(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_with_plain_sizes, value))
    return numbers.fixed(value._held) if isinstance(value, Size) else value
