"""One data record per chip."""

from dataclasses import replace

from rocroller.errors import Error
from rocroller.target.chips import CHIPS
from rocroller.target.matrix import MatrixInstruction
from rocroller.target.record import Target

__all__ = ["CHIPS", "MatrixInstruction", "Target", "lookup"]


def lookup(arch: Target | str) -> Target:
    """The record for a name such as "gfx90a:xnack+". Features that are off or unknown drop out."""
    if isinstance(arch, Target):
        return arch
    name, *features = str(arch).strip().lower().split(":")
    if name not in CHIPS:
        raise Error(f"unknown architecture {name!r}; use one of {', '.join(CHIPS)}")
    chip = CHIPS[name]
    chosen = tuple(f"{feature}+" for feature in chip.optional_features if f"{feature}+" in features)
    return replace(chip, features=chosen)
