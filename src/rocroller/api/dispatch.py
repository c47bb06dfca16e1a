"""Kernels that are compiled at first need and then kept, for `rr.matmul` and `rr.nn`."""

from __future__ import annotations

import functools
from typing import Any

from rocroller import runtime, settings
from rocroller.api.choice import choose_arch, choose_solution, representative_rows
from rocroller.api.kernel import Kernel
from rocroller.api.problem import Problem
from rocroller.command import Command
from rocroller.runtime.launcher import Launcher
from rocroller.runtime.tuning_table import tuned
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
    command, signature, sizes, gpu = problem
    arch = choose_arch(command, arch, gpu)
    typical = {**sizes, "m": representative_rows(sizes["m"], arch)}
    solution = tuned(command, arch, sizes) or _solution(command, arch, tuple(typical.items()))
    return Kernel(_launcher(command, solution, arch, name), signature)


@functools.lru_cache(maxsize=_MAX_LAYOUTS)
def _solution(command: Command, arch: str, sizes: tuple[tuple[str, int], ...]) -> Solution:
    return choose_solution(command, arch, dict(sizes), {})


@functools.cache
def _launcher(command: Command, solution: Solution, arch: str, name: str) -> Launcher:
    """Kept for good, so that each kernel is loaded on a device once."""
    return Launcher(runtime.build(command, solution, arch, name))


settings.listeners += [by_layout.clear, _solution.cache_clear]
