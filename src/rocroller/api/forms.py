"""A call of a jitted function, taken apart into what a kernel can take and what it is compiled for.

A *leaf* is an array or a number. An *object* is a constant that has no literal, such as a type or a
function. The *form* is all the rest: a Python literal, which says where each of those belongs.
`torch.compile` follows `Parts.take` line by line, so that keeps to plain Python.
"""

from __future__ import annotations

import enum
import sys
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rocroller.api.language.value import Value
from rocroller.api.scaled import Scaled
from rocroller.api.specs import is_array, is_number
from rocroller.errors import Error

ARRAY, NUMBER, OBJECT = "array", "number", "object"
FIXED = "fixed"  # a number inside a tuple or an object, which is always a constant
_LIBRARIES = ("rocroller", "numpy", "torch", "ml_dtypes", "builtins", "types")
# Of torch.nn.Module's own attributes, those that a forward pass reads.
_MODULE_MEMBERS = ("_parameters", "_buffers", "_modules")
_MODULE_HOOKS = (
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
)
_MODULE_UNREAD = frozenset(
    {
        "_backward_hooks",
        "_backward_pre_hooks",
        "_compiled_call_impl",
        "_forward_hooks_always_called",
        "_is_full_backward_hook",
        "_load_state_dict_post_hooks",
        "_load_state_dict_pre_hooks",
        "_non_persistent_buffers_set",
        "_state_dict_hooks",
        "_state_dict_pre_hooks",
    }
)


class Parts:
    """The leaves and objects of one call, in the order of its form."""

    __slots__ = ("form", "is_traced", "leaves", "objects")

    def __init__(self, args: Sequence[Any], named: dict[str, Any]) -> None:
        self.leaves: list[Any] = []
        self.objects: list[Any] = []
        self.is_traced = False  # whether the call is inside another traced function
        forms = [self.take(value, ()) for value in (*args, *named.values())]
        self.form = (tuple(forms), tuple(named))

    def take(self, value: Any, within: tuple[Any, ...]) -> Any:
        """The form of a value that lies `within` these containers."""
        kind, torch = type(value), sys.modules.get("torch")
        if kind is np.ndarray or (torch and isinstance(value, torch.Tensor)):
            return self._leaf(value, ARRAY)
        if value is None or kind is bool:
            return value
        if kind is float or kind is int:
            return self._leaf(value, FIXED if within else NUMBER)
        if kind is str:
            return ("text", value)
        if isinstance(value, Value):
            self.is_traced = True
            return self._leaf(value, ARRAY)
        if isinstance(value, Scaled) or (_may_be_array(kind) and is_array(value)):
            return self._leaf(value, ARRAY)
        if torch and isinstance(value, (torch.SymInt, torch.SymFloat)):
            return self._leaf(value, FIXED if within else NUMBER)
        if not any(value is outer for outer in within):
            opened = self._opened(value, within)
            if opened is not None:
                return opened
        if is_number(value) and not isinstance(value, (enum.Enum, np.bool_)):
            return self._leaf(value, FIXED if within else NUMBER)
        if not within and kind.__hash__ is None:
            raise Error(f"a {kind.__name__} can change, so it is no constant; pass a tuple")
        self.objects.append(value)
        return OBJECT

    def _leaf(self, value: Any, form: str) -> str:
        self.leaves.append(value)
        return form

    def _opened(self, value: Any, within: tuple[Any, ...]) -> Any:
        """(How to make it, its keys, its items' forms), if it holds other values."""
        kind = type(value)
        keys: Sequence[Any] = ()
        items: Sequence[Any]
        if kind is tuple or kind is list:
            maker, items = kind.__name__, value
        elif kind is slice:
            maker, items = "slice", (value.start, value.stop, value.step)
        elif isinstance(value, tuple) and hasattr(kind, "_fields"):
            maker, items = "named tuple", value
        elif kind in (dict, OrderedDict) and all(type(key) in (str, int) for key in value):
            maker, keys, items = "dict", list(value), list(value.values())
        elif is_module(value):
            maker, state = "module", value.__dict__
            keys = [name for name in state if name not in _MODULE_UNREAD]
            keys = [name for name in keys if name not in _MODULE_HOOKS or state[name]]
            items = [state[name] for name in keys]
        elif not within and _is_plain_instance(value):
            maker, keys, items = "instance", list(value.__dict__), list(value.__dict__.values())
        else:
            return None
        if maker in ("named tuple", "module", "instance"):
            self.objects.append(plain_class(value) if maker == "module" else kind)
        within = (*within, value)
        return maker, tuple(keys), tuple([self.take(item, within) for item in items])


def _may_be_array(kind: type) -> bool:
    """Spares constants the real test, whose cache `torch.compile` warns of."""
    return hasattr(kind, "__dlpack__") or hasattr(kind, "swapaxes")


def is_module(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def plain_class(module: Any) -> type:
    """Its class before `rr.jit`."""
    return getattr(type(module), "_jitted_class_of", type(module))


def _is_plain_instance(value: Any) -> bool:
    """Whether it is a user's object that is no more than its attributes."""
    kind = type(value)
    if isinstance(value, (type, enum.Enum)) or kind.__module__.partition(".")[0] in _LIBRARIES:
        return False
    if kind.__new__ is not object.__new__ or getattr(kind, "__slots__", None):
        return False
    return len(getattr(value, "__dict__", ())) > 0


def assembled(
    form: Any, leaves: Sequence[Any], objects: Sequence[Any]
) -> tuple[list[Any], dict[str, Any]]:
    """The call's arguments with these leaves. Containers are new, so the caller's are unchanged."""
    next_leaf, next_object = iter(leaves).__next__, iter(objects).__next__

    def make(form: Any) -> Any:
        if isinstance(form, str):
            return next_object() if form == OBJECT else next_leaf()
        if not isinstance(form, tuple):
            return form
        if form[0] == "text":
            return form[1]
        maker, keys, forms = form
        kind = next_object() if maker in ("named tuple", "module", "instance") else None
        return _container(maker, kind, keys, [make(each) for each in forms])

    forms, keywords = form
    values, count = [make(each) for each in forms], len(forms) - len(keywords)
    return values[:count], dict(zip(keywords, values[count:], strict=True))


def _container(maker: str, kind: Any, keys: Sequence[Any], items: list[Any]) -> Any:
    if maker in ("tuple", "list"):
        return tuple(items) if maker == "tuple" else items
    if maker in ("slice", "named tuple"):
        return kind._make(items) if kind else slice(*items)
    members = dict(zip(keys, items, strict=True))
    if maker == "dict":
        return members
    new = object.__new__(kind)
    if maker == "module":
        sys.modules["torch"].nn.Module.__init__(new)
    vars(new).update(members)
    return new


class Leaf(NamedTuple):
    name: str  # as the function would write it
    kind: str


def leaves_of(form: Any, names: Sequence[str]) -> list[Leaf]:
    """`names` are those of the arguments that were given by position."""

    def walk(form: Any, name: str) -> Iterator[Leaf]:
        if form in (ARRAY, NUMBER, FIXED):
            yield Leaf(name, form)
        elif isinstance(form, tuple) and form[0] != "text":
            _, keys, forms = form
            for key, each in zip(keys or range(len(forms)), forms, strict=True):
                yield from walk(each, name if key in _MODULE_MEMBERS else f"{name}.{key}")

    forms, keywords = form
    pairs = zip(forms, (*names, *keywords), strict=True)
    return [leaf for each, name in pairs for leaf in walk(each, name)]


def key_of(constant: Any) -> Any:
    """Equal for equal objects of one type. Whoever keeps it must keep the object too."""
    try:
        hash(constant)
    except TypeError:
        return id(constant)
    return type(constant), constant
