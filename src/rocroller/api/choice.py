"""Which target and which Solution a kernel gets when the user names none."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from rocroller import settings
from rocroller.api.narrow import MX_TYPES
from rocroller.command import Command
from rocroller.dtypes import FP8_TYPES
from rocroller.errors import Error
from rocroller.runtime import Gpu, default_arch, tuning_table
from rocroller.solution import Solution
from rocroller.target import lookup


def choose_arch(command: Command, arch: str | None, gpu: Gpu | None) -> str:
    """`arch`, else the arrays' GPU, else the local one, else an emulated chip that fits."""
    types = {tensor.name: tensor.dtype for tensor in command.tensors}
    if arch is None:
        emulated = "gfx950" if set(types.values()) & set(MX_TYPES) else "gfx942"
        arch = gpu.arch.partition(":")[0] if gpu else default_arch(emulated)
    target = lookup(arch)
    for name, dtype in types.items():
        if target.fp8_types and dtype in FP8_TYPES and dtype not in target.fp8_types:
            own = " and ".join(map(str, target.fp8_types))
            raise Error(
                f"{name} is {dtype}, but {target.name} encodes FP8 as {own}; use that type, and "
                f"convert data with rr.convert_fp8(array, {target.name!r})"
            )
    return target.arch


def choose_solution(
    command: Command, arch: str, sizes: Mapping[str, int], fixed: Mapping[str, Any]
) -> Solution:
    """The one place where the library picks a Solution. `fixed` fields are kept."""
    if not fixed and (tuned := tuning_table.tuned(command, arch, sizes)):
        return tuned
    if scheduler := settings.get("scheduler"):
        fixed = {"scheduler": scheduler, **fixed}
    return Solution.choose(command, arch, {"b": 1, "m": 1, "n": 1, "k": 1, **sizes}, **fixed)


def representative_rows(m: int, arch: str | None = None) -> int:
    """The M whose Solution serves `m`, so that a server with every batch size needs few kernels.

    With no `arch`, the steps are the finest that any target has.
    """
    power = 1 << (m - 1).bit_length()
    # On Hopper the best tile was measured to follow M closely, which is worth more kernels.
    per_octave = (1 if power <= 1024 else 4) if arch and lookup(arch).is_amd else 32
    return m + -m % max(power // (2 * per_octave), 16)
