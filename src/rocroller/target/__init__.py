"""One data record per chip."""

import os
from dataclasses import replace
from functools import lru_cache

from rocroller import settings
from rocroller.dtypes import FP8_TYPES, DType
from rocroller.errors import Error, UnsupportedError
from rocroller.target.chips import CHIPS
from rocroller.target.matrix import MatrixInstruction
from rocroller.target.record import Target

__all__ = [
    "CHIPS",
    "MatrixInstruction",
    "Target",
    "check_fp8_encoding",
    "chips",
    "lookup",
    "part_name",
]


def chips() -> dict[str, Target]:
    """The records in use: the built-in ones, under any ROCROLLER_ARCHITECTURE_FILE."""
    path = settings.get("architecture_file")
    if not path:
        return CHIPS
    return _overridden(path, os.stat(path).st_mtime_ns if os.path.exists(path) else 0)


@lru_cache(4)
def _overridden(path: str, modified: int) -> dict[str, Target]:
    from rocroller.target import overrides

    return overrides.read(path)


def lookup(arch: Target | str) -> Target:
    """The record for a name such as "gfx90a:xnack+". Features that are off or unknown drop out."""
    if isinstance(arch, Target):
        return arch
    name, *features = str(arch).strip().lower().split(":")
    known = chips()
    if name not in known:
        raise Error(f"unknown architecture {name!r:.60}; use one of {', '.join(known)}")
    chosen = tuple(f"{its}+" for its in known[name].optional_features if f"{its}+" in features)
    return replace(known[name], features=chosen) if chosen else known[name]


def part_name(arch: Target | str) -> str:
    """The chip's name, with its number of compute units if that is not the record's."""
    target = lookup(arch)
    if target.compute_units == lookup(target.name).compute_units:
        return target.name
    return f"{target.name} with {target.compute_units} compute units"


def check_fp8_encoding(target: Target, name: str, dtype: DType) -> None:
    """Refuses an 8-bit float that the chip would read as another number."""
    if dtype not in FP8_TYPES or dtype in target.fp8_types:
        return
    if not target.fp8_types:
        raise UnsupportedError(f"{target.name} has no 8-bit floats; use f16 or bf16")
    own = " and ".join(map(str, target.fp8_types))
    raise UnsupportedError(
        f"{name} is {dtype}, but {target.name} encodes FP8 as {own}; use that type, and convert "
        f"data with rr.convert_fp8(array, {target.name!r})"
    )
