"""How lane i gets the word of lane i ^ distance, on each family of chips.

The vector ALU's own moves take a few cycles. The LDS crossbar takes an LDS access's time, though it
touches no LDS, so it serves only where nothing else reaches.
"""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple


class Dpp(NamedTuple):
    """A DPP control, as assembly and as the number that LLVM's intrinsic takes."""

    text: str
    code: int


class Permute(Enum):
    ROWS = auto()  # v_permlanex16_b32
    SWAP = auto()  # v_permlane16_swap_b32 or v_permlane32_swap_b32
    SWIZZLE = auto()  # ds_swizzle_b32, which stays within 32 lanes
    BACKWARD = auto()  # ds_bpermute_b32


Exchange = tuple[Dpp, ...] | Permute  # DPP moves apply one after another

SAME_PLACE_IN_ROW = (0x76543210, 0xFEDCBA98)  # v_permlanex16_b32's selectors


def _in_quads(mask: int) -> Dpp:
    order = [lane ^ mask for lane in range(4)]
    code = sum(source << 2 * lane for lane, source in enumerate(order))
    return Dpp(f"quad_perm:[{','.join(map(str, order))}]", code)


def row_share(source: int) -> Dpp:
    """On RDNA, each 16 lanes get the word of that one among them."""
    return Dpp(f"row_share:{source}", 0x150 + source)


def swizzle_pattern(distance: int) -> int:
    """The offset field of ds_swizzle_b32: keep all five bits of the lane, then flip one."""
    return distance << 10 | 0x1F


_CDNA: dict[int, Exchange] = {
    1: (_in_quads(1),),
    2: (_in_quads(2),),
    4: (Dpp("row_half_mirror", 0x141), _in_quads(3)),  # i ^ 7 ^ 3
    8: (Dpp("row_ror:8", 0x128),),
    16: Permute.SWIZZLE,
    32: Permute.BACKWARD,
}
_RDNA: dict[int, Exchange] = {
    **{distance: (Dpp(f"row_xmask:{distance}", 0x160 + distance),) for distance in (1, 2, 4, 8)},
    16: Permute.ROWS,
}

EXCHANGES = {
    **dict.fromkeys(("cdna1", "cdna2", "cdna3"), _CDNA),
    "cdna4": _CDNA | {16: Permute.SWAP, 32: Permute.SWAP},
    **dict.fromkeys(("rdna1", "rdna2", "rdna3", "rdna4", "gfx125x"), _RDNA),
}
