"""A jitted function with one form of its arguments, and which of its numbers must be constants."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from rocroller.api import bands, forms
from rocroller.api.arguments import parts_of
from rocroller.api.captured import Captured, is_library_name
from rocroller.api.defaults import kernel_name
from rocroller.api.dispatch import Dispatcher
from rocroller.api.language import tracing
from rocroller.api.language.value import Value
from rocroller.api.problem import Problem, state
from rocroller.api.shortcut import Shortcut
from rocroller.errors import Error
from rocroller.solution import Solution

_MAX_DISPATCHERS = 1024
_Result = TypeVar("_Result")


class _Split(NamedTuple):
    """The leaves that are constants, those that a kernel takes, and what is kept for them."""

    constants: tuple[int, ...]
    arguments: tuple[int, ...]
    captured: Captured  # what those were traced with
    dispatchers: dict[tuple[str, ...], Dispatcher]
    shortcuts: dict[tuple[type, ...], Shortcut]


class Variant:
    """Each number starts as an argument of the kernel, and stays one unless tracing needs it."""

    def __init__(
        self,
        function: Callable[..., Any],
        form: Any,
        objects: Sequence[Any],
        arch: str | None,
        solution: Solution | Mapping[str, Any],
    ) -> None:
        self._function, self._form, self._objects = function, form, tuple(objects)
        self._arch, self._solution = arch, solution
        self._leaves = forms.leaves_of(form, _positional_names(function, form))
        self._split = self._split_at(self._of_kind(forms.FIXED))

    def use(self, action: Callable[..., _Result], leaves: tuple[Any, ...], *others: Any) -> _Result:
        """`action(dispatcher, the kernel's arguments, *others)`."""
        if self._split.captured.is_stale():
            self._split = self._split_at(self._split.constants)
        constants, arguments, _, dispatchers, _ = split = self._split
        key, args = (), leaves
        if constants:
            # As text, since 1 equals 1.0, -0.0 equals 0.0, and NaN equals nothing.
            key = tuple([repr(leaves[index]) for index in constants])  # type: ignore[assignment]
            args = tuple([leaves[index] for index in arguments])
        dispatcher = dispatchers.get(key) or self._new_dispatcher(split, key, leaves)
        try:
            return action(dispatcher, args, *others)
        except _NeedsConstants as need:
            self._split = self._split_at(need.args[0])
        return self.use(action, leaves, *others)

    def shortcut(
        self, args: tuple[Any, ...], named: dict[str, Any], leaves: tuple[Any, ...], outs: Any
    ) -> Shortcut | None:
        """One that knows this call, if the call has left a FastPath."""
        constants, _, captured, _, shortcuts = split = self._split
        fast_path = self.use(Dispatcher.fast_path, leaves, outs)
        if fast_path is None or split is not self._split:
            return None
        types = (*map(type, leaves), *map(type, outs))
        if types not in shortcuts:
            known = self._form, self._objects, leaves, outs, constants, captured
            shortcuts[types] = Shortcut(*known)
        shortcuts[types].learn(args, named, outs, fast_path)
        return shortcuts[types]

    @property
    def arguments(self) -> tuple[int, ...]:
        """The leaves that its kernels take. The others are constants."""
        return self._split.arguments

    def _of_kind(self, kind: str) -> list[int]:
        return [index for index, leaf in enumerate(self._leaves) if leaf.kind == kind]

    def _split_at(self, constants: Sequence[int]) -> _Split:
        arguments = (index for index in range(len(self._leaves)) if index not in constants)
        captured = Captured(self._function, *self._objects)
        return _Split(tuple(sorted(constants)), tuple(arguments), captured, {}, {})

    def _new_dispatcher(
        self, split: _Split, key: tuple[str, ...], leaves: Sequence[Any]
    ) -> Dispatcher:
        constants = {index: leaves[index] for index in split.constants}

        def stated(args: tuple[Any, ...], outs: tuple[Any, ...]) -> Problem:
            return self._state(constants, dict(zip(split.arguments, args, strict=True)), outs)

        if len(split.dispatchers) >= _MAX_DISPATCHERS:
            split.dispatchers.clear()
        name = kernel_name(self._function)
        split.dispatchers[key] = made = Dispatcher(
            stated, name, self._arch, bands.coarse, self._solution
        )
        return made

    def _state(
        self, constants: dict[int, Any], arguments: dict[int, Any], outs: tuple[Any, ...]
    ) -> Problem:
        function, names = self._with(constants | arguments, list(constants))
        try:
            return state(function, tuple(arguments.values()), outs, names=names)
        except Exception:  # Python refuses a traced number in many ways
            numbers = [index for index in self._of_kind(forms.NUMBER) if index in arguments]
            if not numbers or self._traces(constants | arguments, list(constants)):
                raise
        raise _NeedsConstants(self._fewest(constants | arguments, list(constants), numbers))

    def _fewest(self, leaves: dict[int, Any], known: list[int], numbers: list[int]) -> list[int]:
        """The constants with which it traces. If it fails with all, that error is the true one."""
        constants = known + numbers
        self._trace(leaves, constants)
        for number in numbers:
            fewer = [index for index in constants if index != number]
            if len(fewer) > len(known) and self._traces(leaves, fewer):
                constants = fewer
        return constants

    def _traces(self, leaves: dict[int, Any], constants: Sequence[int]) -> bool:
        try:
            self._trace(leaves, constants)
        except Exception:
            return False
        return True

    def _trace(self, leaves: dict[int, Any], constants: Sequence[int]) -> None:
        function, names = self._with(leaves, constants)
        args = [leaves[index] for index in sorted(leaves) if index not in constants]
        tracing.trace(function, names, list(map(parts_of, args, names)))

    def _with(
        self, leaves: Mapping[int, Any], constants: Sequence[int]
    ) -> tuple[Callable[..., Any], tuple[str, ...]]:
        """A function of the leaves that are not constants, and their names."""
        others = [index for index in sorted(leaves) if index not in constants]

        def function(*values: Any) -> Any:
            given = dict(leaves)
            for index, value in zip(others, values, strict=True):
                is_number = self._leaves[index].kind == forms.NUMBER
                given[index] = TracedNumber(value, type(leaves[index])) if is_number else value
            in_order = [given[index] for index in sorted(given)]
            args, named = forms.assembled(self._form, in_order, self._objects)
            return self._function(*args, **named)

        return function, tuple(self._leaves[index].name for index in others)


class TracedNumber(Value):
    """To the user's `isinstance` it is still an int or a float, or a branch would go astray."""

    def __init__(self, value: Value, kind: type) -> None:
        vars(self).update(vars(value), _kind=kind)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        frame: Any = sys._getframe(1)
        while frame.f_globals.get("__name__") == "abc":
            frame = frame.f_back
        is_ours = is_library_name(frame.f_globals.get("__name__"))
        return type(self) if is_ours else vars(self)["_kind"]


class _NeedsConstants(Exception):
    """The function traces only if the leaves at these indices are constants."""


def _positional_names(function: Callable[..., Any], form: Any) -> list[str]:
    given, keywords = form
    count = len(given) - len(keywords)
    try:
        signature = inspect.signature(function)
        signature.bind(*range(count), **dict.fromkeys(keywords))
    except TypeError as error:
        raise Error(f"{kernel_name(function)} cannot take these arguments: {error}") from None
    except ValueError:  # a built-in
        signature = inspect.Signature()
    named = [p.name for p in signature.parameters.values() if p.kind < p.VAR_POSITIONAL]
    return [named[index] if index < len(named) else f"arg{index}" for index in range(count)]
