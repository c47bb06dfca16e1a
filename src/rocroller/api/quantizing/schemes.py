"""The ways in which `rr.quantize` turns values into codes and scales."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

from rocroller.api import blocks
from rocroller.api.blocks import Block
from rocroller.command.node import BLOCKS
from rocroller.command.product import MX_BLOCK, MX_TYPES
from rocroller.dtypes import FP8_TYPES, DType, bf6, fp4, fp6, i4, i8, u4, u8
from rocroller.errors import Error

MX, NVFP4, SYMMETRIC, WITH_ZEROS = "mx", "nvfp4", "symmetric", "with zeros"
# For a block that is given: by the codes' type, and for some types only with that block.
_KINDS: dict[tuple[str, Block | None], str] = {
    **{(dtype.name, None): SYMMETRIC for dtype in (*FP8_TYPES, i8, i4)},
    **{(dtype.name, None): WITH_ZEROS for dtype in (u8, u4)},
    **{(dtype.name, MX_BLOCK): MX for dtype in (fp4, fp6, bf6)},
    (fp4.name, (1, 16)): NVFP4,
}
KERNELS_MAKE = (
    "MX types, and fp8 or int8 by rows or in blocks of (1, a power of two up to "
    f"{BLOCKS[-1]}), from f32, f16 or bf16"
)


class Scheme(NamedTuple):
    kind: str
    dtype: DType
    block: Block

    @property
    def has_kernel(self) -> bool:
        """The others are for weights, which are quantised once."""
        rows, depth = self.block
        is_for_activations = self.kind == MX or (self.kind == SYMMETRIC and self.dtype.bits == 8)
        return is_for_activations and rows == 1 and (depth is None or depth in BLOCKS)


def scheme_of(dtype: DType, block: Any, k: int) -> Scheme:
    """For a user's `block`, and rows of `k` elements."""
    if block is None:
        if dtype not in MX_TYPES:
            raise Error(
                f"{dtype} is no MX type; use one of {', '.join(map(str, MX_TYPES))}, or give a "
                "block, such as block=(1, 128)"
            )
        return Scheme(MX, dtype, MX_BLOCK)
    rows, depth = blocks.checked(block)
    kind = _KINDS.get((dtype.name, (rows, depth))) or _KINDS.get((dtype.name, None))
    if kind is None and dtype in MX_TYPES:
        others = ", or give block=(1, 16) for NVFP4" if dtype is fp4 else ""
        raise Error(f"{dtype} has no blocks of {block}; leave block out for MX{others}")
    if kind is None:
        raise Error(
            f"cannot quantize to {dtype}; use a float of up to 8 bits, or a 4- or 8-bit int"
        )
    if depth is not None and depth not in BLOCKS and depth >= k:
        depth = None
    # PyTorch may have made symbols of them, which this fixes.
    return Scheme(kind, dtype, (rows and operator.index(rows), depth and operator.index(depth)))
