"""Joins a formula from the tables to an instruction's operands and modifiers."""

from collections.abc import Callable
from functools import partial, reduce
from operator import or_
from typing import Any

import numpy as np

from rocroller.emulator.isa import registers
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
from rocroller.emulator.isa.formulas import Formula, Slot, Table
from rocroller.emulator.isa.lanes import DppControl
from rocroller.emulator.isa.numerics import TYPES, flush, fma, pack, wide
from rocroller.emulator.isa.operands import Part, Reader, constant_bits, reader, then, writer
from rocroller.emulator.isa.registers import EXEC_BITS, Array, RegisterFile
from rocroller.emulator.isa.scalar_table import scalar_table
from rocroller.emulator.isa.vector_table import vector_table

_SELECTIONS = {
    f"{name}_{n}": Part(width * n, width)
    for name, width in (("BYTE", 8), ("WORD", 16))
    for n in range(32 // width)
}
_UNUSED = {"UNUSED_PAD": "zero", "UNUSED_SEXT": "sign", "UNUSED_PRESERVE": "keep"}
_KEEPS_DENORMALS = {
    "f16": registers.KEEP_OTHER_DENORMALS,
    "f32": registers.KEEP_F32_DENORMALS,
    "f64": registers.KEEP_OTHER_DENORMALS,
}
_IMPLIED = {"scc": registers.SCC, "vcc": registers.VCC, "exec": registers.EXEC}
# What a half of a dual instruction may leave out.
_THIRD_SOURCES = {
    "v_cndmask_b32": DecodedOperand("s", registers.VCC),
    "v_bitop3_b32": DecodedOperand(),
}
_LANE_NUMBERS = np.arange(64, dtype=np.uint32)[None]

Compute = Callable[[RegisterFile], Any]


def build(instruction: Instruction, modifiers: Modifiers, chip: Chip) -> Operation:
    name = instruction.name
    if name.startswith("v_pk_"):
        return _packed(instruction, modifiers, chip)
    if name.startswith(("v_fma_mix", "v_mad_mix")):
        return _mixed(instruction, modifiers, chip)
    table = scalar_table(chip) if name.startswith("s_") else vector_table(chip)
    if name in ("v_cvt_f32_fp8", "v_cvt_pk_fp8_f32") and chip.is_gfx125x:
        name = name.replace("fp8", "e5m3") if modifiers.pop("clamp", False) else name
    if name.startswith("v_bitop3_"):
        t, table = name.removeprefix("v_bitop3_"), Table()
        table.define(name, f"{t} = {t} {t} {t}", partial(_truth_table, modifiers.pop("bitop3", 0)))
    if name not in table:
        raise Unknown("it")
    return _plain(instruction, table[name], modifiers, chip)


def build_dual(first: Instruction, second: Instruction, text: str, chip: Chip) -> Operation:
    """Two instructions issued as one: both read their sources before either writes."""
    x, y = (build(_as_single(each), dict(each.modifiers), chip) for each in (first, second))
    run_x, run_y, target = x.run, y.run, first.operands[0]
    row = slice(target.first, target.first + target.count)
    assert run_x and run_y

    def run(r: RegisterFile) -> None:
        old = r.v[row].copy()
        run_x(r)
        new, r.v[row] = r.v[row].copy(), old
        run_y(r)
        r.v[row] = new

    whole = first._replace(text=text)
    return Operation(whole, Unit.VECTOR, x.reads | y.reads, x.writes | y.writes, run=run)


def _as_single(half: Instruction) -> Instruction:
    name, operands = half.name.replace("dual_", "").replace("bitop2", "bitop3"), half.operands
    if len(operands) == 3 and name in _THIRD_SOURCES:
        operands += (_THIRD_SOURCES[name],)
    return half._replace(name=name, operands=operands)


def _truth_table(truths: int, a: Array, b: Array, c: Array) -> Array:
    terms = (
        (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        for row in range(8)
        if truths >> row & 1
    )
    return reduce(or_, terms, a & 0)


def _plain(
    instruction: Instruction, formula: Formula, modifiers: Modifiers, chip: Chip
) -> Operation:
    is_vector = instruction.name.startswith("v_")
    written = sum(not slot.place for slot in formula.results)
    if len(instruction.operands) != written + sum(not slot.place for slot in formula.sources):
        raise Unknown("its operands")
    op_sel = modifiers.pop("op_sel", (0, 0, 0, 0))
    dpp = DppControl(modifiers, chip) if "dpp" in instruction.encoding else None

    targets = [
        _implied(slot, instruction, chip) if slot.place else instruction.operands[position]
        for position, slot in enumerate(formula.results)
    ]
    parts = [
        _result_part(instruction, target, slot.type, op_sel, modifiers, chip)
        for target, slot in zip(targets, formula.results, strict=True)
    ]
    reads, readers, position = EXEC_BITS if is_vector else 0, [], 0
    for slot in formula.sources:
        if slot.place:
            operand = _implied(slot, instruction, chip)
            readers.append(_implied_reader(slot, operand, op_sel))
        else:
            operand = instruction.operands[written + position]
            part = _source_part(operand, slot.type, position, op_sel, modifiers)
            readers.append(reader(operand, slot.type, part))
            position += 1
        reads |= operand.bits
    if dpp:
        readers[0] = partial(lambda read, r: dpp.exchange(r, read(r)), readers[0])

    compute = _computation(formula, readers, modifiers, "class" in instruction.name)
    writers = [
        writer(t, s.type, p) for t, s, p in zip(targets, formula.results, parts, strict=True)
    ]
    if len(writers) == 1 and not dpp:
        write = writers[0]

        def run(r: RegisterFile) -> None:
            write(r, compute(r), r.active)

    else:

        def run(r: RegisterFile) -> None:
            lanes = dpp.lanes_written(r) if dpp else r.active
            results = compute(r) if len(writers) > 1 else (compute(r),)
            for write, values in zip(writers, results, strict=True):
                write(r, values, lanes)

    pairs = zip(targets, parts, strict=True)
    keeps = bits_of(target for target, part in pairs if dpp or (part and part.rest == "keep"))
    unit = Unit.VECTOR if is_vector else Unit.SCALAR
    return Operation(instruction, unit, reads, bits_of(targets), keeps, run)


def _implied(slot: Slot, instruction: Instruction, chip: Chip) -> DecodedOperand:
    if slot.place in ("dst", "second"):
        return instruction.operands[slot.place == "second"]
    if slot.place not in _IMPLIED:
        return DecodedOperand()
    bits = chip.lanes if slot.type == "mask" else 8 * TYPES[slot.type].itemsize
    return DecodedOperand("s", _IMPLIED[slot.place], bits // 32)


def _implied_reader(slot: Slot, operand: DecodedOperand, op_sel: tuple[int, ...]) -> Reader:
    if slot.place == "mode":
        return lambda r: r.mode
    if slot.place == "lane":
        return lambda r: _LANE_NUMBERS[:, : r.shape[1]]
    return reader(operand, slot.type, _source_part(operand, slot.type, -1, op_sel, {}))


def _width(type_name: str) -> int:
    return 64 if type_name == "mask" else 8 * TYPES[type_name].itemsize


def _source_part(
    operand: DecodedOperand,
    type_name: str,
    position: int,
    op_sel: tuple[int, ...],
    modifiers: Modifiers,
) -> Part | None:
    if (selection := modifiers.pop(f"src{position}_sel", None)) in _SELECTIONS:
        return _SELECTIONS[selection]
    if _width(type_name) == 8:
        return Part(8 * modifiers.pop("byte_sel", op_sel[0] + 2 * op_sel[1]), 8)
    is_high = operand.half or (position < len(op_sel) and op_sel[position])
    return Part(16, 16) if is_high and _width(type_name) == 16 else None


def _result_part(
    instruction: Instruction,
    target: DecodedOperand,
    type_name: str,
    op_sel: tuple[int, ...],
    modifiers: Modifiers,
    chip: Chip,
) -> Part | None:
    width = _width(type_name)
    if "dst_sel" in modifiers:
        selection, rest = modifiers.pop("dst_sel"), _UNUSED[modifiers.pop("dst_unused")]
        return _SELECTIONS[selection]._replace(rest=rest) if selection in _SELECTIONS else None
    if width >= 32 or target.file != "v":
        return None
    if width == 8:
        return Part(8 * modifiers.pop("byte_sel", op_sel[-2] + 2 * op_sel[-1]), 8)
    # gfx9 zeroes the upper half, except in the instructions that exist only as VOP3.
    zeroes = chip.generation == 9 and (instruction.encoding or "legacy" in instruction.name)
    return Part(16 * (target.half or op_sel[-1]), 16, "zero" if zeroes else "keep")


def _computation(
    formula: Formula, readers: list[Reader], modifiers: Modifiers, sees_denormals: bool = False
) -> Compute:
    """The formula on its sources, with output modifiers and the mode's treatment of denormals."""
    function, result_type = formula.compute, formula.results[0].type
    factor = modifiers.pop("mul", 1) / modifiers.pop("div", 1)
    if factor != 1:
        function = _after(function, lambda values: values * factor)
    if modifiers.pop("clamp", False):
        function = _clamped(function, formula)
    needed = [0 if sees_denormals else _KEEPS_DENORMALS.get(s.type, 0) for s in formula.sources]
    for_result = _KEEPS_DENORMALS.get(result_type, 0) if len(formula.results) == 1 else 0
    all_needed = reduce(or_, needed, for_result)

    def compute(r: RegisterFile) -> Any:
        sources = [read(r) for read in readers]
        flushed = all_needed & ~r.mode
        if not flushed:
            return function(*sources)
        result = function(
            *(flush(s) if n & flushed else s for s, n in zip(sources, needed, strict=True))
        )
        return flush(result.astype(TYPES[result_type])) if for_result & flushed else result

    return compute


def _after(function: Callable[..., Any], change: Callable[[Array], Array]) -> Callable[..., Any]:
    return lambda *sources: change(function(*sources))


def _clamped(function: Callable[..., Any], formula: Formula) -> Callable[..., Any]:
    """Floats are held to [0, 1], and integers saturate."""
    type_name, has_one_result = formula.results[0].type, len(formula.results) == 1
    if type_name in _KEEPS_DENORMALS and has_one_result:
        return _after(function, lambda values: np.fmin(np.fmax(values, 0), 1))
    if type_name[0] not in "iu" or _width(type_name) == 64:
        raise Unknown("its clamp")
    limits = np.iinfo(TYPES[type_name])
    are_numbers = [slot.type[0] in "iu" for slot in formula.sources]

    def saturated(*sources: Array) -> Any:
        exact = function(*(wide(s) if n else s for s, n in zip(sources, are_numbers, strict=True)))
        if has_one_result:
            return np.clip(exact, limits.min, limits.max)
        return np.clip(exact[0], limits.min, limits.max), *exact[1:]

    return saturated


def _packed(instruction: Instruction, modifiers: Modifiers, chip: Chip) -> Operation:
    """One formula on the low halves of the operands, and again on the high halves."""
    target, *sources = instruction.operands
    formula = vector_table(chip).get(instruction.name.replace("v_pk_", "v_"))
    if formula is None:
        raise Unknown("it")
    sources += [target] * (len(formula.sources) - len(sources))  # an accumulator
    picks = modifiers.pop("op_sel", (0, 0, 0)), modifiers.pop("op_sel_hi", (1, 1, 1))
    signs = modifiers.pop("neg_lo", (0, 0, 0)), modifiers.pop("neg_hi", (0, 0, 0))
    clamp, dtype = modifiers.pop("clamp", False), TYPES[formula.results[0].type]
    halves = []
    for half in (0, 1):
        chosen = list(zip(sources, picks[half], signs[half], strict=False))
        if instruction.name == "v_pk_mov_b32":
            chosen = [(sources[half], picks[0][half], 0)]
        if chip.is_gfx125x and dtype.itemsize == 4:  # only a VGPR has a second word here
            chosen = [(each, is_high and each.file == "v", sign) for each, is_high, sign in chosen]
        readers = [
            _half_reader(operand._replace(negated=bool(negated)), slot.type, is_high)
            for (operand, is_high, negated), slot in zip(chosen, formula.sources, strict=True)
        ]
        halves.append(_computation(formula, readers, {"clamp": clamp}))
    write = writer(target, f"u{16 * dtype.itemsize}")

    def run(r: RegisterFile) -> None:
        write(r, pack(*(half(r).astype(dtype, copy=False) for half in halves)), r.active)

    reads = bits_of(sources) | EXEC_BITS
    return Operation(instruction, Unit.VECTOR, reads, target.bits, run=run)


def _half_reader(operand: DecodedOperand, type_name: str, is_high: int) -> Reader:
    if _width(type_name) == 16:
        if not operand.file:  # a float constant is a half for float instructions only
            bits = constant_bits(operand, type_name if type_name.endswith("f16") else "u32")
            operand = operand._replace(value=bits)
        return reader(operand, type_name, Part(16 if is_high else 0, 16))
    if operand.file:
        first = operand.first + 1 if is_high else operand.first
        return reader(operand._replace(first=first, count=1), type_name)
    is_negative = isinstance(operand.value, int) and operand.value < 0
    return reader(
        operand._replace(value=-1 if is_negative else 0) if is_high else operand, type_name
    )


def _mixed(instruction: Instruction, modifiers: Modifiers, chip: Chip) -> Operation:
    """A multiply-add in f32, of which each source and the result may be a half."""
    target, *sources = instruction.operands
    picks, are_halves = modifiers.pop("op_sel", (0, 0, 0)), modifiers.pop("op_sel_hi", (0, 0, 0))
    name = instruction.name
    narrow = "bf16" if name.endswith("bf16") else "f16"
    readers = [
        then(reader(operand, narrow, Part(16 * pick, 16)), lambda half: half.astype(np.float32))
        if is_half
        else reader(operand, "f32")
        for operand, pick, is_half in zip(sources, picks, are_halves, strict=True)
    ]
    single = Slot("f32", "")
    compute = _computation(Formula((single,), (single,) * 3, fma), readers, modifiers)
    part = None if "mix_" in name else Part(16 if "mixhi" in name else 0, 16)
    write = writer(target, narrow if part else "f32", part)
    reads = bits_of(sources) | EXEC_BITS

    def run(r: RegisterFile) -> None:
        write(r, compute(r), r.active)

    return Operation(instruction, Unit.VECTOR, reads, target.bits, target.bits if part else 0, run)
