"""Kernels that are compiled at first need and then kept, for `rr.matmul` and `rr.nn`."""

from __future__ import annotations

import functools
from typing import Any

from rocroller import driver, settings
from rocroller.api.defaults import choose_arch, choose_kernel, representative_rows
from rocroller.api.kernel import Kernel
from rocroller.api.problem import Problem
from rocroller.command import Command
from rocroller.errors import OutOfRegistersError
from rocroller.runtime.launcher import Launcher
from rocroller.solution import Solution

_MAX_LAYOUTS = 4096


class _ByLayout(dict[Any, Kernel]):
    def keep(self, key: Any, kernel: Kernel) -> Kernel:
        if len(self) >= _MAX_LAYOUTS:
            self.clear()
        self[key] = kernel
        return kernel


by_layout = _ByLayout()


def kernel_of(problem: Problem, arch: str | None, name: str) -> Kernel:
    """One Solution serves a range of M, and one loaded kernel every problem with that Solution."""
    arch = choose_arch(problem.command, arch, problem.gpu)
    typical = {**problem.sizes, "m": representative_rows(problem.sizes["m"], arch)}

    def build(solution: Solution) -> Launcher:
        launcher = _launcher(problem.command, solution, arch, name)
        if isinstance(launcher, str):
            raise OutOfRegistersError(launcher)
        return launcher

    return Kernel(choose_kernel(problem, arch, build, {}, typical), problem.signature)


@functools.cache
def _launcher(command: Command, solution: Solution, arch: str, name: str) -> Launcher | str:
    """Kept for good, so that each kernel is loaded on a device once.

    A lack of registers is kept too, as its message, since it takes a whole generation to find.
    """
    try:
        return Launcher(driver.build(command, solution, arch, name))
    except OutOfRegistersError as refusal:
        return str(refusal)


settings.listeners.append(by_layout.clear)
