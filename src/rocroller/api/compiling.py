"""`rr.compile`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from rocroller import driver, trace
from rocroller.api.defaults import (
    as_allowed,
    checked_solution,
    choose_arch,
    choose_kernel,
    kernel_name,
)
from rocroller.api.kernel import Kernel, as_tuple
from rocroller.api.problem import state
from rocroller.command import AnyCommand
from rocroller.errors import Error
from rocroller.runtime.devices import runs
from rocroller.runtime.launcher import Launcher
from rocroller.solution import Solution


def compile(
    function: Callable[..., Any] | AnyCommand,
    /,
    *examples: Any,
    arch: str | None = None,
    solution: Solution | Mapping[str, Any] | None = None,
    workgroup_size: int | Sequence[int] | None = None,
    backend: str | None = None,
    name: str | None = None,
    out: Any = None,
    align: int | None = None,
) -> Kernel:
    """Trace a function of arrays and numbers, or take a Command, and make one kernel of it.

    Args:
        function: It runs once, on a Value for each example.
        examples: Arrays, `rr.spec`s, `rr.scaled` operands, numbers or None. They fix types, ranks
            and layouts, and guide the Solution. Sizes and numbers are given at each call.
        arch: The target. By default that of the examples' GPU, of the local GPU, or the emulator.
        solution: A Solution, or a dict of the fields to keep while the rest are chosen.
        workgroup_size: One, two or three dimensions.
        backend: On AMD chips, "asm" (the default) or "rocdl".
        name: The kernel's symbol. By default, the function's name.
        out: Examples of the outputs, if they will not be new arrays.
        align: Assume at most this many bytes of alignment. With 1, any size or slice is accepted.
    """
    with trace.range("compile"):
        problem = state(function, examples, as_tuple(out), align)
        arch = choose_arch(problem.command, arch, problem.gpu)
        given = checked_solution(solution)
        problem = as_allowed(problem, arch, given)
        symbol = str(name or kernel_name(function))

        def build(solution: Solution) -> Launcher:
            return Launcher(driver.build(problem.command, solution, arch, symbol, backend))

        fixed = {} if workgroup_size is None else {"workgroup_size": workgroup_size}
        if isinstance(given, Solution):
            stated = replace(given, **fixed)  # type: ignore[arg-type]
            if given.workgroup_size not in (None, stated.workgroup_size):
                raise Error("workgroup_size differs from the Solution's; give only one of them")
            given = stated
        else:
            given = checked_solution(given | fixed)
        launcher = choose_kernel(problem, arch, build, given, problem.sizes)
        if problem.gpu and runs(problem.gpu, arch):  # now, so that no graph capture has to
            launcher.function(problem.gpu)
        return Kernel(launcher, problem.signature)
