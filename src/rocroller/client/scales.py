"""From the client's options to an operand's scales and zero points."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from rocroller.client.options import Options
from rocroller.command import SCALE_BLOCK, Operand, Scalar, Tensor
from rocroller.command.product import MX_BLOCK
from rocroller.dtypes import DType, dtype, e5m3, e8m0, fp8
from rocroller.errors import Error

_NAMED_TYPES = {"None": e8m0, "E8M0": e8m0, "E4M3": fp8, "E5M3": e5m3}
_NONE_SEPARATE = "no scale is Separate"
# The options that describe an array of scales, and their values that say nothing of one.
_SILENT = {
    "scaleType": ("None", "E8M0"),
    "scaleBlock": ((),),
    "transScale": (None,),
    "zeroType": ("None",),
}


def implied(given: Mapping[str, Any]) -> Options:
    """What follows from the options that were given, for those that were not."""
    found: Options = {}
    for x in "AB":
        mode = given.get(f"scale_{x}", "Separate" if _describing(given, x) else "None")
        if mode != "None":
            found |= {f"scale_{x}": mode, f"scaleType_{x}": "E8M0"}
        if mode == "Separate" and not given.get(f"scaleBlock_{x}"):
            found["scaleBlockSize"] = SCALE_BLOCK
    return found


def block(options: Options, x: str) -> tuple[int, int]:
    """The rows and k of A or B that share a scale."""
    depth = options["scaleBlockSize"]
    rows, depth = options[f"scaleBlock_{x}"] or (1, depth if depth > 0 else SCALE_BLOCK)
    return rows, depth


def are_mx(options: Options, x: str) -> bool:
    """Whether the scales of A or B, if it has any, are those of OCP's microscaling formats."""
    is_usual = _NAMED_TYPES.get(options[f"scaleType_{x}"]) is e8m0 and block(options, x) == MX_BLOCK
    return is_usual or options[f"scale_{x}"] != "Separate"


def label(options: Options, x: str) -> str:
    """The part of a kernel's name for an array of scales. It is the original's for MX."""
    rows, depth = block(options, x)
    type_, trans, zero = (
        options[f"{name}_{x}"] for name in ("scaleType", "transScale", "zeroType")
    )
    parts = [
        f"st{'E8M0' if type_ == 'None' else type_}",
        f"bs{depth}" if rows == 1 else f"bs{rows}x{depth}",
        f"ts{trans}" if trans not in (None, options[f"trans_{x}"]) else "",
        f"zt{zero}" if zero != "None" else "",
    ]
    return "_".join(filter(None, parts))


def unit_axis(x: str, trans: str) -> str:
    """The contiguous axis of A or B, or of their scales, in BLAS's order N or T."""
    return {"AN": "m", "AT": "k", "BN": "k", "BT": "n"}[x + trans]


def operand(options: Options, data: Tensor) -> Operand:
    x = data.name
    mode, type_name, zero_name = (
        options[f"{key}_{x}"] for key in ("scale", "scaleType", "zeroType")
    )
    scale_type = _NAMED_TYPES.get(type_name) or dtype(type_name)
    if mode == "None":
        return Operand(data)
    if mode == "SingleScale":
        if scale_type is not e8m0:
            raise Error(f"a SingleScale is E8M0, not {type_name}; put any other factor in --alpha")
        return Operand(data, Scalar(f"scale_{x}", e8m0))
    unit = unit_axis(x, options[f"transScale_{x}"] or options[f"trans_{x}"])

    def per_block(role: str, type_: DType) -> Tensor:
        # A row is a few bytes, so no alignment is assumed: any K then runs on one kernel.
        return Tensor(f"{role}_{x}", type_, data.axes, unit, align=type_.bits // 8)

    zero = None if zero_name == "None" else per_block("zero", dtype(zero_name))
    return Operand(data, per_block("scale", scale_type), block(options, x), zero)


def unused(options: Options) -> dict[str, str]:
    """The options of scales that change nothing here, each with the reason."""
    reasons: dict[str, str] = {}
    separate = [x for x in "AB" if options[f"scale_{x}"] == "Separate"]
    for x in "AB":
        mode = options[f"scale_{x}"]
        names = [] if x in separate else _describing(options, x)
        if mode == "None":
            names.append(f"scaleType_{x}")
        if mode != "SingleScale":
            names.append(f"scaleValue_{x}")
        reasons |= dict.fromkeys(names, f"--scale_{x} is {mode}")
    depth = options["scaleBlockSize"]
    if depth > 0 and all(block(options, x)[1] != depth for x in separate):
        reasons["scaleBlockSize"] = "each --scaleBlock is given" if separate else _NONE_SEPARATE
    if not separate:
        reasons |= dict.fromkeys(("scaleSkipPermlane", "pretileScale"), _NONE_SEPARATE)
    return reasons


def _describing(options: Mapping[str, Any], x: str) -> list[str]:
    silent = {f"{name}_{x}": values for name, values in _SILENT.items()}
    return [name for name in silent if name in options and options[name] not in silent[name]]
