"""Several kernels that run one after the other, each on arguments and earlier results.

On a GPU, a run that copied nothing leaves each kernel's FastPath. Later runs only hand addresses
from one to the next.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from rocroller.api import results
from rocroller.api.dispatch import Dispatcher
from rocroller.api.fast_path import FastPath, describe
from rocroller.api.kernel import as_tuple
from rocroller.runtime import arrays


class KernelCall(NamedTuple):
    """One kernel, with the names of its arguments and results. It takes some in other `shapes`."""

    dispatcher: Dispatcher
    reads: Sequence[str]
    writes: Sequence[str] = ()
    shapes: Mapping[str, tuple[int, ...]] = {}


class _Repeat(NamedTuple):
    fast_path: FastPath
    slots_in: Callable[[list[Any]], tuple[Any, ...]]  # picks its own from all that are known


class KernelSequence:
    """For arguments of one layout, which have these `names`. The last step gives the result."""

    def __init__(self, names: Sequence[str], steps: Sequence[KernelCall]) -> None:
        self._names, self._steps = names, steps
        self._repeats: Sequence[_Repeat] = ()

    def run(self, args: Sequence[Any], outs: tuple[Any, ...], slots: list[Any], stream: Any) -> Any:
        """`slots` are what `describe` gives for the arguments, None, and then `outs`."""
        if self._repeats and (result := self._repeat(outs, slots)) is not None:
            return result
        values, paths = dict(zip(self._names, args, strict=True)), []
        for step in self._steps:
            given = [values[name] for name in step.reads]
            shaped = tuple(map(reshaped, given, map(step.shapes.get, step.reads)))
            own_outs = () if step.writes else outs
            result = step.dispatcher.run(shaped, own_outs, stream)
            values |= zip(step.writes, as_tuple(result), strict=False)
            is_in_place = all(map(_is_same_memory, given, shaped))
            paths.append(step.dispatcher.fast_path(shaped, own_outs) if is_in_place else None)
        self._repeats = self._recorded(paths, values, outs)
        return result

    def _repeat(self, outs: tuple[Any, ...], slots: list[Any]) -> Any:
        """None if a step must take the long path after all. Only the last writes to `outs`."""
        *earlier, last = self._repeats
        kept = []  # their memory must not be given to a later step's results
        for fast_path, slots_in in earlier:
            own = list(slots_in(slots))
            count, made = len(own), fast_path.run(own, ())
            if made is None:
                return None
            kept.append(made)
            slots += own[count:]  # which it has added for its results
        return last.fast_path.run(list(last.slots_in(slots)), outs)

    def _recorded(
        self, paths: Sequence[FastPath | None], values: Mapping[str, Any], outs: tuple[Any, ...]
    ) -> list[_Repeat]:
        """The addresses of each step's results follow the slots of the call."""
        places, counter, repeats = dict[str, list[int]](), itertools.count(), []

        def take(count: int) -> list[int]:
            return list(itertools.islice(counter, count))

        for name in self._names:
            places[name] = take(_slot_count([values[name]]))
        (nothing,), written = take(1), take(_slot_count(outs))
        for step, path in zip(self._steps, paths, strict=True):
            if path is None:
                return []
            read = [slot for name in step.reads for slot in places[name]]
            own = [*read, nothing] if step.writes else [*read, nothing, *written]
            repeats.append(_Repeat(path, itemgetter(*own)))
            for name in step.writes:
                made = take(len(results.flattened([values[name]])))
                places[name] = [*made, *[nothing] * (_slot_count([values[name]]) - len(made))]
        return repeats


def reshaped(array: Any, shape: tuple[int, ...] | None) -> Any:
    if shape is None or array.shape == shape:
        return array
    library = arrays.library(array)
    assert library
    return library.reshaped(array, shape)


def _is_same_memory(first: Any, second: Any) -> bool:
    return first is second or describe([first])[1] == describe([second])[1]


def _slot_count(values: Sequence[Any]) -> int:
    return len(describe(values)[1])
