"""Which target and which Solution a kernel gets when the user names none."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any

from rocroller.api.problem import Problem
from rocroller.api.scaled import MX_TYPES
from rocroller.command import Command
from rocroller.runtime import Gpu, choosing, default_arch, target_for
from rocroller.runtime.launcher import Launcher
from rocroller.solution import Solution
from rocroller.target import check_fp8_encoding, lookup


def choose_arch(command: Command, arch: str | None, gpu: Gpu | None) -> str:
    """`arch`, else the arrays' GPU, else the local one, else an emulated chip that fits."""
    types = {tensor.name: tensor.dtype for tensor in command.tensors}
    if arch is None:
        emulated = "gfx950" if set(types.values()) & set(MX_TYPES) else "gfx942"
        arch = gpu.arch.partition(":")[0] if gpu else default_arch(emulated)
    target = lookup(arch)
    for name, dtype in types.items():
        check_fp8_encoding(target, name, dtype)
    return target.arch


def choose_kernel(
    problem: Problem,
    arch: str,
    build: Callable[[Solution], Launcher],
    fixed: Mapping[str, Any],
    typical: Mapping[str, int],
) -> Launcher:
    """The one place where the library picks a Solution. `fixed` fields are kept.

    The tuning table is asked for the problem's own sizes, and the chooser for the `typical` ones.
    """
    command, target = problem.command, target_for(arch, problem.gpu)
    tuned = () if fixed else choosing.tuned(command, target, problem.sizes)
    candidates = chain(tuned, choosing.chosen(command, target, typical, fixed))
    return choosing.first_usable(candidates, build, target, problem.sizes, problem.views)


def representative_rows(m: int, arch: str | None = None) -> int:
    """The M whose Solution serves `m`, so that a server with every batch size needs few kernels.

    With no `arch`, the steps are the finest that any target has.
    """
    power = 1 << (m - 1).bit_length()
    # On Hopper the best tile was measured to follow M closely, which is worth more kernels.
    per_octave = (1 if power <= 1024 else 4) if arch and lookup(arch).is_amd else 32
    return m + -m % max(power // (2 * per_octave), 16)
