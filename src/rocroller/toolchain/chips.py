"""What the toolchain knows of each chip: its family, its ELF number, and who can assemble it."""

import re
from typing import NamedTuple

from rocroller.errors import Error


class Processor(NamedTuple):
    family: str
    machine: int  # EF_AMDGPU_MACH
    first_llvm: int  # the first release that assembles all of its instructions
    features: tuple[str, ...] = ()


_CDNA = ("sramecc", "xnack")

CHIPS = {
    "gfx900": Processor("gcn5", 0x2C, 15, ("xnack",)),
    "gfx906": Processor("gcn5", 0x2F, 15, _CDNA),
    "gfx908": Processor("cdna1", 0x30, 15, _CDNA),
    "gfx90a": Processor("cdna2", 0x3F, 15, _CDNA),
    "gfx942": Processor("cdna3", 0x4C, 17, _CDNA),
    "gfx950": Processor("cdna4", 0x4F, 20, _CDNA),
    "gfx1010": Processor("rdna1", 0x33, 15, ("xnack",)),
    "gfx1011": Processor("rdna1", 0x34, 15, ("xnack",)),
    "gfx1012": Processor("rdna1", 0x35, 15, ("xnack",)),
    "gfx1030": Processor("rdna2", 0x36, 15),
    "gfx1031": Processor("rdna2", 0x37, 15),
    "gfx1032": Processor("rdna2", 0x38, 15),
    "gfx1100": Processor("rdna3", 0x41, 16),
    "gfx1101": Processor("rdna3", 0x46, 16),
    "gfx1102": Processor("rdna3", 0x47, 16),
    "gfx1103": Processor("rdna3", 0x44, 16),
    "gfx1150": Processor("rdna3", 0x43, 17),
    "gfx1151": Processor("rdna3", 0x4A, 17),
    "gfx1200": Processor("rdna4", 0x48, 19),
    "gfx1201": Processor("rdna4", 0x4E, 19),
    "gfx1250": Processor("gfx125x", 0x49, 22),
}

# A feature's two bits in e_flags: 2 is off, 3 is on, less leaves it open.
_FEATURE_SHIFTS = {"sramecc": 10, "xnack": 8}


def parse_target(target: str) -> tuple[str, list[str]]:
    """Split `gfx942:xnack-:sramecc+` into the chip and its features, in LLVM's order."""
    name, *features = str(target).strip().lower().split(":")
    if name not in CHIPS:
        raise Error(f"unknown AMD chip {name!r}; choose from {', '.join(CHIPS)}")
    allowed = CHIPS[name].features
    for feature in features:
        if not re.fullmatch(r"\w+[+-]", feature) or feature[:-1] not in allowed:
            choices = " and ".join(f"{each}+ or {each}-" for each in allowed) or "none"
            raise Error(f"{name} has no feature {feature!r}; it takes {choices}")
    if len({feature[:-1] for feature in features}) < len(features):
        raise Error(f"{target!r} gives one feature twice; keep one")
    return name, sorted(features)


def target_of(flags: int) -> str:
    """The target that an ELF header's `e_flags` names."""
    names = [name for name, chip in CHIPS.items() if chip.machine == flags & 0xFF]
    if not names:
        raise Error(
            f"the code object is for an unknown AMD chip (machine {flags & 0xFF:#x}); "
            f"build it for one of {', '.join(CHIPS)}"
        )
    for feature, shift in _FEATURE_SHIFTS.items():
        if flags >> shift & 2:
            names.append(feature + ("+" if flags >> shift & 1 else "-"))
    return ":".join(names)
