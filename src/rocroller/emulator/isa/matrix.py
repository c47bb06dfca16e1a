"""MFMA and WMMA instructions.

A layout names the digits of an operand's storage, outermost first: registers, then the wave `w`,
then lanes, then the elements within a register. `b` is the block. The digits of a row (`i`) or
column (`j`) are numbered from the least significant. For v_mfma_f32_32x32x8_f16, D is
`i2 i0 w i1 j0`: row 8*i2 + 4*i1 + i0 is in register 4*i2 + i0 of lane 32*i1 + j0. B is stored
as its transpose, so A and B share their layouts.
"""

import re
from collections.abc import Callable
from functools import cache, lru_cache
from math import prod
from typing import NamedTuple

import numpy as np

from rocroller.emulator.isa import scales
from rocroller.emulator.isa.chips import Chip
from rocroller.emulator.isa.decode import (
    DecodedOperand,
    Instruction,
    Modifiers,
    Operation,
    Unit,
    Unknown,
    bits_of,
)
from rocroller.emulator.isa.numerics import TYPES, decoder, width_of
from rocroller.emulator.isa.operands import constant_bits, then
from rocroller.emulator.isa.registers import Array, RegisterFile

_NAME = re.compile(
    r"v_(?:mfma|smfmac|wmma)_(?:scale_|scale16_)?(\w+?)_\d+x(\d+)x(\d+)_?(?:\d+b_)?"
    r"([a-z0-9]+?)(?:_([fb][pf]8))?(?:_1k)?"
)
_FORMATS = ("fp8", "bf8", "fp6", "bf6", "fp4")  # as cbsz and blgp number them
# gfx1250, by the inputs' bits: how many consecutive k a lane holds, before the other half's turn.
_GFX125X_RUNS = {32: 2, 16: 8, 8: 16, 6: 32, 4: 32}
# For each blgp, the group of 16 lanes whose B each group takes.
_LANE_GROUPS = {
    1: (0, 1, 0, 1),
    2: (2, 3, 2, 3),
    3: (1, 2, 3, 0),
    **{4 + group: (group,) * 4 for group in range(4)},
}


class Shape(NamedTuple):
    """`blocks` products of an `edge` x `depth` matrix and a `depth` x `edge` matrix.

    gfx1250's product of 32 rows counts as two blocks that share their B.
    """

    edge: int
    depth: int
    blocks: int
    a: str
    b: str
    result: str
    passes: int

    @property
    def cycles(self) -> int:
        return 4 * self.passes

    @property
    def operations_per_cycle(self) -> float:
        return 2 * self.blocks * self.edge**2 * self.depth / self.cycles


class OperandPlaces(NamedTuple):
    stored: tuple[int, ...]
    order: tuple[int, ...]
    logical: tuple[int, ...]

    @property
    def logical_digits(self) -> tuple[int, ...]:
        return tuple(self.stored[axis] for axis in self.order)

    def digits(self, storage: Array) -> Array:
        """A view of `storage` with its digits in the order wave, block, row, column."""
        return storage.reshape(self.stored).transpose(self.order)

    def matrices(self, storage: Array) -> Array:
        return self.digits(storage).reshape(self.logical)


def _layout(digits: str, **sizes: int) -> OperandPlaces:
    names, sizes = digits.split(), sizes | {"w": -1}
    ranked = sorted(names, key=lambda name: ("wbij".index(name[0]), -int(name[1:] or 0)))
    logical = [prod(sizes[name] for name in names if name[0] == axis) for axis in "wbij"]
    return OperandPlaces(
        tuple(sizes[name] for name in names), tuple(map(names.index, ranked)), tuple(logical)
    )


@cache
def input_layout(shape: Shape, element: str, chip: Chip) -> OperandPlaces:
    """Where A or B lies, once each lane's registers are read as one string of elements."""
    if chip.is_gfx125x:
        run = _GFX125X_RUNS[width_of(element)]
        runs = shape.depth // (2 * run)
        return _layout("w j1 i0 b j2 j0", j1=2, i0=16, b=shape.blocks, j2=runs, j0=run)
    blocks = 2 if chip.family == "rdna3" else shape.blocks  # each half of the wave has a copy
    groups = chip.lanes // (shape.edge * blocks)
    per_lane = shape.depth // groups
    # Some formats hold two runs of consecutive k in a lane, one from each half of the depth.
    is_split = per_lane * width_of(element) == {"cdna4": 256, "rdna4": 128}.get(chip.family)
    runs = 2 if is_split else 1
    return _layout(
        "w j1 b i0 j2 j0", j1=groups, b=blocks, i0=shape.edge, j2=runs, j0=per_lane // runs
    )


@cache
def result_layout(shape: Shape, chip: Chip) -> OperandPlaces:
    edge, blocks, groups = shape.edge, shape.blocks, chip.lanes // shape.edge
    if chip.generation == 12:
        packed = 32 // width_of(shape.result)
        return _layout("b i1 w i2 j0 i0", b=blocks, i1=8 // packed, i2=2, j0=16, i0=packed)
    if edge == 4:
        digits = "w i0 b j0" if shape.result == "f64" else "i0 w b j0"
        return _layout(digits, i0=4, b=blocks, j0=4)
    run = 1 if chip.family == "rdna3" or shape.result == "f64" else 4
    return _layout(
        "b i2 i0 w i1 j0", b=blocks, i2=edge // groups // run, i0=run, i1=groups, j0=edge
    )


def _gfx125x_passes(a: str, b: str, depth: int) -> int:
    if a in ("f32", "i8", "u8"):
        return 4
    return 1 if depth == 64 or a == b == "fp4" else 2


def shape_of(instruction: Instruction, modifiers: Modifiers, chip: Chip) -> Shape:
    found = _NAME.fullmatch(instruction.name)
    if not found:
        raise Unknown("it")
    result, edge, depth = found[1], int(found[2]), int(found[3])
    a, b = found[4], found[5] or found[4]
    if result == "bf16f32":  # only its C is f32
        result = "bf16"
    if a == "f4":
        a = b = "fp4"
    elif a == "f8f6f4" and chip.is_gfx125x:
        a, b = (modifiers.pop(f"matrix_{side}_fmt", "FP8")[-3:].lower() for side in "ab")
    elif a == "f8f6f4":
        a, b = (_FORMATS[modifiers.pop(field, 0)] for field in ("cbsz", "blgp"))
    elif a.startswith("iu"):
        signs = modifiers.pop("neg_lo", (0, 0))[:2]
        a, b = (("i" if is_signed else "u") + a[2:] for is_signed in signs)
    elements = instruction.operands[0].count * chip.lanes * 32 // max(32, width_of(result))
    blocks = max(1, elements // edge**2)
    passes = {4: 2, 16: 8, 32: 16}[edge]
    if a == "f64":
        passes = 4 if edge == 4 else 16 if chip.family == "cdna4" else 8
    elif chip.is_gfx125x:
        passes = _gfx125x_passes(a, b, depth) * blocks
    elif chip.generation > 9:
        passes = (8 if chip.family == "rdna3" else 4) // (2 if width_of(a) < 16 else 1)
        passes *= 2 if chip.family == "rdna3" and width_of(a) == 8 else 1
    elif chip.is_cdna3_or_later and blocks == 1 and a != "f32":
        is_slow = found[4] == "f8f6f4" and 8 in (width_of(a), width_of(b))
        passes //= 1 if is_slow else 2
    return Shape(edge, depth, blocks, a, b, result, passes)


@lru_cache(maxsize=4096)
def input_reader(
    operand: DecodedOperand,
    shape: Shape,
    element: str,
    chip: Chip,
    is_b: bool,
    groups: tuple[int, ...],
) -> Callable[[RegisterFile], Array]:
    """Reads A or B as [wave, block, row, column]. Fragments are used many times: decode once."""
    layout, decode = input_layout(shape, element, chip), decoder(element, chip)
    count = prod(layout.logical[1:]) * width_of(element) // (32 * chip.lanes)
    rows, key = slice(operand.first, operand.first + count), (operand.first, is_b)
    if operand.file != "v":
        raise Unknown("a constant as A or B of it")
    tag = repr((shape, groups)).encode()

    def read(r: RegisterFile) -> Array:
        words = r.v[rows]
        content = words.tobytes()
        known = r.decoded.get((key, tag))
        if known and known[0] == content:
            return known[1]
        data = words.transpose(1, 2, 0).copy().view(np.uint8)
        if groups:
            data = data.reshape(len(data), 4, -1)[:, groups].reshape(data.shape)
        values = layout.matrices(decode(data))
        values = np.ascontiguousarray(values.swapaxes(2, 3) if is_b else values)
        r.decoded[key, tag] = content, values
        return values

    return read


def _accumulator_view(
    operand: DecodedOperand, shape: Shape, chip: Chip, half: int
) -> Callable[..., Array]:
    """C or D with its digits in logical order. It is a view of the registers, except in f64."""
    dtype, layout = TYPES[shape.result], result_layout(shape, chip)
    rows = slice(operand.first, operand.first + operand.count)
    if not operand.file:
        bits = np.array(constant_bits(operand, shape.result)).astype(f"u{dtype.itemsize}")
        return lambda r: bits.view(dtype)
    if dtype.itemsize == 8:
        return lambda r: layout.digits(_paired(r.v[rows]).copy().view(dtype))
    if dtype.itemsize == 2 and chip.family == "rdna3":  # one element to a register
        return lambda r: layout.digits(r.v[rows].view(dtype)[..., half::2])
    return lambda r: layout.digits(r.v[rows].view(dtype))


def _paired(words: Array) -> Array:
    """A view with the two registers of each f64 along the last axis."""
    return np.moveaxis(words.reshape(-1, 2, *words.shape[1:]), 1, -1)


def _scale_readers(
    factors: list[DecodedOperand], shape: Shape, modifiers: Modifiers, chip: Chip
) -> list[scales.ScaleReader]:
    if chip.is_gfx125x:
        sides = zip(factors, "ab", (shape.blocks, 1), strict=True)
        return [scales.of_wmma(*side, modifiers) for side in sides]
    low, high = modifiers.pop("op_sel", (0, 0)), modifiers.pop("op_sel_hi", (0, 0))
    return [scales.of_mfma(factors[x], low[x] + 2 * high[x], shape.edge) for x in (0, 1)]


def _scaled(values: Array, factors: Array) -> Array:
    return (values.reshape(*values.shape[:3], factors.shape[3], -1) * factors).reshape(values.shape)


def _addend(
    instruction: Instruction, shape: Shape, modifiers: Modifiers, chip: Chip, half: int
) -> Callable[..., Array]:
    """C, which on gfx1250 can be negated, made absolute, or wider than D."""
    c = instruction.operands[3]
    if not chip.is_gfx125x:
        return _accumulator_view(c, shape, chip, half)
    if "bf16f32" in instruction.name:
        view = _accumulator_view(c, shape._replace(result="f32"), chip, half)
        if c.file:
            digits = result_layout(shape, chip).logical_digits
            view = then(view, lambda values: values.reshape(digits))
    else:
        view = _accumulator_view(c, shape, chip, half)
    for hint in ("matrix_a_reuse", "matrix_b_reuse"):
        modifiers.pop(hint, None)
    for modifier, change in (("neg_hi", np.abs), ("neg_lo", np.negative)):
        if modifiers.get(modifier) == (0, 0, 1):
            del modifiers[modifier]
            view = then(view, change)
    return view


def _product(
    instruction: Instruction, shape: Shape, modifiers: Modifiers, chip: Chip
) -> Callable[[RegisterFile], Array]:
    _, a, b, _, *factors = instruction.operands
    groups = _LANE_GROUPS.get(modifiers.pop("blgp", 0), ())
    read_a = input_reader(a, shape, shape.a, chip, False, ())
    shape_of_b = shape._replace(blocks=1) if chip.is_gfx125x else shape
    read_b = input_reader(b, shape_of_b, shape.b, chip, True, groups)
    if factors:
        for_a, for_b = _scale_readers(factors, shape, modifiers, chip)
        return lambda r: (
            _scaled(read_a(r), for_a(r))
            @ (_scaled(read_b(r).swapaxes(2, 3), for_b(r)).swapaxes(2, 3))
        )
    if chip.family == "rdna3":
        # Each half of the wave works from its own copy, so copies that differ spoil the result.
        odd_rows = (np.arange(16) % 2 == 1)[:, None]
        return lambda r: np.where(odd_rows, *(read_a(r) @ read_b(r)).swapaxes(0, 1)[::-1])
    shared, chosen = (1 << modifiers.pop("cbsz", 0)) - 1, modifiers.pop("abid", 0)
    if shared:  # one block of A serves several
        blocks = (np.arange(shape.blocks) & ~shared | chosen & shared) % shape.blocks
        return lambda r: read_a(r)[:, blocks] @ read_b(r)
    return lambda r: read_a(r) @ read_b(r)


def build(instruction: Instruction, modifiers: Modifiers, chip: Chip) -> Operation:
    shape = shape_of(instruction, modifiers, chip)
    product = _product(instruction, shape, modifiers, chip)
    return accumulating(instruction, shape, product, modifiers, chip)


def accumulating(
    instruction: Instruction,
    shape: Shape,
    product: Callable[[RegisterFile], Array],
    modifiers: Modifiers,
    chip: Chip,
) -> Operation:
    """D = `product` + C."""
    d, *sources = instruction.operands
    is_half = chip.family == "rdna3" and width_of(shape.result) == 16
    half = modifiers.pop("op_sel", (0, 0, 0))[2] if is_half else 0
    view_c = _addend(instruction, shape, modifiers, chip, half)
    view_d = _accumulator_view(d, shape, chip, half)
    layout = result_layout(shape, chip)
    digits = layout.logical_digits
    negate_a, negate_b, negate_c = modifiers.pop("neg", (0, 0, 0))
    saturates = shape.result == "i32" and modifiers.pop("clamp", False)

    def run(r: RegisterFile) -> None:
        np.add(product(r).reshape(digits), view_c(r), out=view_d(r), casting="unsafe")

    def run_integer(r: RegisterFile) -> None:
        total = product(r).astype(np.int64).reshape(digits) + view_c(r)
        view_d(r)[...] = np.clip(total, -(2**31), 2**31 - 1) if saturates else total

    def run_double(r: RegisterFile) -> None:
        total = (-1) ** (negate_a + negate_b) * product(r).reshape(digits)
        total = total + (-1) ** negate_c * view_c(r)
        words = _paired(r.v[d.first : d.first + d.count])
        stored = total.transpose(np.argsort(layout.order)).copy()
        words[...] = stored.reshape(*words.shape[:-1], 1).view(np.uint32)

    reads, keeps = bits_of(sources), d.bits if is_half else 0
    chosen = {"i32": run_integer, "f64": run_double}.get(shape.result, run)
    return Operation(instruction, Unit.MATRIX, reads, d.bits, keeps, chosen, matrix=shape)
