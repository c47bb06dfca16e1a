"""Kernels that are compiled at first need and then kept, for `rr.jit`, `rr.matmul` and `rr.nn`.

Each new layout of the arguments, with its exact sizes, is traced. That takes about a millisecond,
and leaves no way for a kernel to meet arrays that its function would have treated otherwise. Only
a new Command or a new Solution is generated.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from rocroller import driver, settings
from rocroller.api.bands import Bands, typical_sizes
from rocroller.api.defaults import as_allowed, choose_arch, choose_kernel
from rocroller.api.fast_path import FastPath, describe
from rocroller.api.kernel import Kernel
from rocroller.api.problem import Problem
from rocroller.api.specs import Spec, is_number
from rocroller.command import AnyCommand
from rocroller.errors import Error, OutOfRegistersError
from rocroller.runtime.launcher import Launcher, for_any_launch
from rocroller.solution import Solution

_MAX_LAYOUTS = 4096
_by_layout: dict[Any, Kernel] = {}


@dataclass(frozen=True, eq=False)
class Dispatcher:
    """One computation's kernels.

    Attributes:
        state: Traces it, for a call's arguments and outputs.
        solution: A whole Solution, or the fields to keep.
    """

    state: Callable[[tuple[Any, ...], tuple[Any, ...]], Problem]
    name: str
    arch: str | None
    bands: Bands
    solution: Solution | Mapping[str, Any] = field(default_factory=dict)

    def run(self, args: tuple[Any, ...], outs: tuple[Any, ...], stream: Any = None) -> Any:
        layout, slots = describe((*args, None, *outs))
        kernel = _by_layout.get((self, layout)) or self._kept(layout, args, outs)
        try:
            return kernel._run(args, outs, stream, None, layout, slots)
        except Error:
            # Only a refusal may be tried again. A launch that failed may have written to `outs`.
            if kernel.supports(*args, out=outs):
                raise
        kernel = self.kernel(args, outs)
        return kernel._run(args, outs, stream, None, *describe((*args, None, *outs)))

    def fast_path(self, args: tuple[Any, ...], outs: tuple[Any, ...]) -> FastPath | None:
        """The one that `run` tries first, if a call has left one."""
        layout, _ = describe((*args, None, *outs))
        kernel = _by_layout.get((self, layout))
        return kernel._fast_paths.get(layout) if kernel else None

    def kernel(self, args: tuple[Any, ...], outs: tuple[Any, ...]) -> Kernel:
        """The one that `run` launches.

        A number's value can decide its type, as 2**31 does, so a layout may need several.
        """
        layout, slots = describe((*args, None, *outs))
        if any(isinstance(each, Spec) for each in slots):  # whose sizes are no part of a layout
            return self.kernel_of(self.state(args, outs))
        kernel = self._kept(layout, args, outs)
        numbers = tuple(repr(each) for each in args if is_number(each))
        if not numbers or kernel.supports(*args, out=outs):
            return kernel
        return self._kept((layout, numbers), args, outs)

    def kernel_of(self, problem: Problem) -> Kernel:
        """One Solution serves a band of M, and one loaded kernel every problem with it."""
        arch = choose_arch(problem.command, self.arch, problem.gpu)
        problem = as_allowed(problem, arch, self.solution)
        typical = typical_sizes(problem, arch, self.bands)
        launcher = launcher_for(problem, arch, self.name, typical, self.solution)
        return Kernel(launcher, problem.signature)

    def _kept(self, key: Any, args: tuple[Any, ...], outs: tuple[Any, ...]) -> Kernel:
        kernel = _by_layout.get((self, key))
        if kernel is None:
            kernel = self.kernel_of(self.state(args, outs))
            if len(_by_layout) >= _MAX_LAYOUTS:
                _by_layout.clear()
            _by_layout[self, key] = kernel
        return kernel


def launcher_for(
    problem: Problem,
    arch: str,
    name: str,
    typical: Mapping[str, int],
    given: Solution | Mapping[str, Any],
) -> Launcher:
    """The kernel that is chosen for the `typical` sizes. Its signature plays no part."""

    def build(solution: Solution) -> Launcher:
        launcher = _launcher(problem.command, solution, arch, name)
        if isinstance(launcher, str):
            raise OutOfRegistersError(launcher)
        return launcher

    return choose_kernel(problem, arch, build, given, typical)


@functools.cache
def _launcher(command: AnyCommand, solution: Solution, arch: str, name: str) -> Launcher | str:
    """Kept for good, so that each kernel is loaded on a device once.

    A lack of registers is kept too, as its message, since it takes a whole generation to find.
    """
    if (general := for_any_launch(solution)) != solution and not command.axes:
        shared = _launcher(command, general, arch, name)
        return shared if isinstance(shared, str) else shared.launched_as(solution)
    try:
        return Launcher(driver.build(command, solution, arch, name))
    except OutOfRegistersError as refusal:
        return str(refusal)


settings.listeners.append(_by_layout.clear)
