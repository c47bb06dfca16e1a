"""From the client's options to a Command and its trial's inputs."""

from __future__ import annotations

import math
from dataclasses import replace

from rocroller import command as commands
from rocroller.client import scales
from rocroller.client.options import Options
from rocroller.command import SHUFFLED_SCALES, Blocking, Command, Operand, Tensor
from rocroller.dtypes import DType, dtype
from rocroller.errors import Error
from rocroller.generated import Generated
from rocroller.runtime import View
from rocroller.target import Target
from rocroller.verify import TrialInputs
from rocroller.verify.inputs import LEAST_PITCH

DEFAULT_SCALE_BLOCK = (64, 4)


def has_packed_floats(options: Options) -> bool:
    return any(options[f"type_{x}"] in ("fp6", "bf6", "fp4") for x in "AB")


def element_type(options: Options, matrix: str, target: Target) -> DType:
    """8-bit floats have the chip's encoding, except beside FP6 or FP4, which only OCP defines."""
    name = options[f"type_{matrix}"]
    if matrix in "AB" and has_packed_floats(options):
        return dtype(name)
    encodings = dict(zip(("fp8", "bf8"), target.fp8_types, strict=False))
    return encodings.get(name) or dtype(name)


def sizes(options: Options) -> dict[str, int]:
    batch = 1 if options["batch"] is None else options["batch"]
    return {"b": batch, "m": options["M"], "n": options["N"], "k": options["K"]}


def command(options: Options, target: Target, tile: Options) -> Command:
    """Each tensor is as aligned as both this problem and any whole number of the `tile`s are."""
    extents = {axis: math.gcd(n, tile.get(f"mac_{axis}", 0)) for axis, n in sizes(options).items()}

    def tensor(name: str, axes: tuple[str, str], unit: str) -> Tensor:
        type_ = element_type(options, name, target)
        bits = math.gcd(extents[unit], options[f"ld{name.lower()}"] or 0) * type_.bits
        batch = () if options["batch"] is None else ("b",)
        return Tensor(name, type_, batch + axes, unit, max(math.gcd(bits, 128) // 8, 1))

    a, b = (
        _operand(options, tensor(x, (row, "k"), scales.unit_axis(x, options[f"trans_{x}"])))
        for x, row in ("Am", "Bn")
    )
    c, d = (tensor(name, ("m", "n"), "m") for name in "CD")
    return commands.gemm(
        a, b, c, d, dtype(options["type_acc"]), options["betaInFma"], options["xf32"]
    )


def views(options: Options, command: Command) -> dict[str, View]:
    """A, B, C and D as they would lie, with no memory behind them."""
    extents, found = sizes(options), {}
    for tensor in (each for each in command.tensors if each.name in ("A", "B", "C", "D")):
        dense = max(extents[tensor.unit or ""], LEAST_PITCH)
        leading = options[f"ld{tensor.name.lower()}"] or dense
        steps = {"b": 0, tensor.unit: 1}
        strides = tuple(steps.get(axis, leading) for axis in tensor.axes)
        shape = tuple(extents[axis] for axis in tensor.axes)
        found[tensor.name] = View(0, shape, strides, tensor.dtype)
    return found


def launch_parameters(options: Options, kernel: Generated) -> dict[str, int]:
    wanted = {"workgroups": options["numWGs"], "group_size": options["workgroupMappingValue"]}
    return {k: v for k, v in wanted.items() if k in kernel.contract.launch_parameters and v > 0}


def problem(options: Options, launch_parameters: dict[str, int]) -> TrialInputs:
    scalars = {name: options[name] for name in ("alpha", "beta")}
    for name in "AB":
        value = options[f"scaleValue_{name}"]
        if not 2.0**-127 <= abs(value) < 2.0**128:
            raise Error(f"--scaleValue_{name} cannot be {value}; E8M0 holds 2^-127 to 2^127")
        scalars[f"scale_{name}"] = 2.0 ** (math.frexp(value)[1] - 1)
    leading = {name: ld for name in "ABCD" if (ld := options[f"ld{name.lower()}"])}
    fills = {name: options[f"initMode_{name}"] for name in "ABC"}
    return TrialInputs(sizes(options), scalars, fills, leading, launch_parameters)


def _operand(options: Options, tensor: Tensor) -> Operand:
    name, data = tensor.name, tensor
    block = options[f"pretile{name}"]
    if block and all(block):
        rows, k = block if name == "A" else block[::-1]
        data = _blocked(tensor, Blocking.tiles(rows, k), f"--pretile{name}")
    operand = scales.operand(options, data)
    is_shuffled = options["scaleSkipPermlane"] != "None" or options["pretileScale"]
    if is_shuffled and isinstance(operand.scale, Tensor):
        return replace(operand, scale=_shuffled_scales(options, name, operand.scale))
    return operand


def _shuffled_scales(options: Options, name: str, scale: Tensor) -> Tensor:
    flags = "--scaleSkipPermlane or --pretileScale"
    if not scales.are_mx(options, name) or options[f"zeroType_{name}"] != "None":
        raise Error(f"{flags} is for one E8M0 for 32 elements, with no zero point; leave it out")
    if scale.unit != "k" and options[f"transScale_{name}"]:
        raise Error(f"{flags} has an order of its own; leave --transScale_{name} out")
    block = options["sts"][:2] if name == "A" else options["sts"][2:]
    if options["scaleSkipPermlane"] != "PreSwizzleScaleGFX950":
        blocking = Blocking.tiles(*(block if all(block) else DEFAULT_SCALE_BLOCK))
        return _blocked(scale, blocking, flags)
    if any(block) and block != (SHUFFLED_SCALES.rows, SHUFFLED_SCALES.k):
        raise Error("--scaleSkipPermlane=PreSwizzleScaleGFX950 needs --sts=32x8/32x8")
    return _blocked(scale, SHUFFLED_SCALES, "--scaleSkipPermlane")


def _blocked(tensor: Tensor, blocking: Blocking, flag: str) -> Tensor:
    if tensor.unit != "k":
        raise Error(f"{flag} needs K contiguous; use --trans_A=T --trans_B=N")
    if blocking.k * tensor.dtype.bits % 8 or blocking.rows * blocking.k * tensor.dtype.bits % 128:
        raise Error(f"{flag} needs blocks of a multiple of 16 bytes, with rows of whole bytes")
    return replace(tensor, blocking=blocking, align=16)
