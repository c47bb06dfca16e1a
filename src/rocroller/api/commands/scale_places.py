"""Where a kernel applies an operand's scales: inside the sum over K, or once after it."""

from __future__ import annotations

from collections.abc import Sequence

from rocroller.api.arguments import Argument, Array, PowerOfTwo
from rocroller.api.blocks import Shares
from rocroller.api.language.terms import Cut
from rocroller.command import SCALE_BLOCK
from rocroller.command.product import MX_TYPES
from rocroller.dtypes import e8m0
from rocroller.errors import Error
from rocroller.expr import ceil_div

_USUAL_SIZES = (16, 32, 64, 128, 256)


def after_the_sum(parts: Argument, other: Argument) -> tuple[str, ...]:
    """The parts of an operand that multiply the finished product. Every chip can do that."""
    names = [name for name in ("scales", "global_scale") if name in parts]
    if isinstance(parts.get("scales"), PowerOfTwo) and _is_mx(other):
        names.remove("scales")
    return tuple(x for x in names if not isinstance(parts[x], Array) or is_factor(parts, x))


def kept_in_loop(parts: Argument) -> Argument:
    """Beside a second K, whose sum the main product starts from, no factor can follow that."""
    if not isinstance(parts.get("scales"), Array):
        return parts
    return parts | {"scales": parts["scales"]._replace(stays_in_loop=True)}


def gathered_along(parts: Argument, dim: int, name: str) -> Argument:
    """Of an operand whose rows the loop gathers. What follows the sum must be the same for all."""
    factor, scales = parts.get("global_scale"), parts.get("scales")
    if isinstance(factor, Array):
        if factor.view.shape[dim] != 1:
            raise Error(
                f"{name} has a global scale for each row, and those cannot be gathered; multiply "
                "them into its scales"
            )
        parts = parts | {"global_scale": factor._replace(shares=(None,) * len(factor.shares))}
    return kept_in_loop(parts) if isinstance(scales, Array) and scales.shares[dim] else parts


def shares_of(parts: Argument, name: str) -> Shares:
    """What a kernel is compiled for. A lone block means "all", unless it is of a usual size."""
    part: Array = parts[name]
    is_after, shares = is_factor(parts, name), list(part.shares)
    for dim, share in enumerate(part.shares):
        if share and part.view.shape[dim] == 1 and (share > 1 or dim == part.k_dim):
            is_usual = share in _USUAL_SIZES
            shares[dim] = share if is_usual and not is_after else None
    return tuple(shares)


def cuts_of(cuts: Sequence[Cut | None], shares: Shares) -> tuple[Cut | None, ...]:
    """The slices of the scales that go with these slices of the data."""
    if not shares:
        return tuple(cuts)
    pairs = zip(cuts, shares, strict=False)
    return tuple(_in_blocks(cut, share) if cut and share else None for cut, share in pairs)


def _in_blocks(cut: Cut, share: int) -> Cut:
    if share == 1:
        return cut
    return Cut(ceil_div(cut.length, share), cut.start // share, ceil_div(cut.extent, share))


def is_factor(parts: Argument, name: str) -> bool:
    """Whether an array is the same all along K, and is either one for each row or one for all."""
    part: Array = parts[name]
    if part.stays_in_loop or not part.shares:
        return False
    # Only the loop can subtract zeros, and on some chips only it can decode a scale of 8 bits.
    if part.view.dtype.bits == 8 or (name != "global_scale" and "zeros" in parts):
        return False
    pairs = enumerate(zip(part.view.shape, part.shares, strict=True))
    return all(count == 1 or (share == 1 and dim != part.k_dim) for dim, (count, share) in pairs)


def are_mx_scales(scales: Array) -> bool:
    blocks = [(dim, share) for dim, share in enumerate(scales.shares) if share not in (1, None)]
    return scales.view.dtype is e8m0 and blocks == [(scales.k_dim, SCALE_BLOCK)]


def _is_mx(parts: Argument) -> bool:
    """Whether it meets the matrix unit as an MX operand, with or without scales."""
    scales = parts.get("scales")
    is_usual = scales is None or isinstance(scales, PowerOfTwo)
    has_mx_scales = isinstance(scales, Array) and are_mx_scales(scales)
    return parts["data"].view.dtype in MX_TYPES and (is_usual or has_mx_scales)
