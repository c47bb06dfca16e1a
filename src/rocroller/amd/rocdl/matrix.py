"""A matrix instruction as an op of the rocdl dialect."""

from __future__ import annotations

import re
from collections.abc import Sequence

from rocroller.amd.rocdl.arithmetic import type_name
from rocroller.amd.rocdl.function import Function, Words, vector
from rocroller.amd.rocdl.lanes import broadcast
from rocroller.amd.wave import Registers, Value
from rocroller.dtypes import DType, bf6, bf8, bf16, f32, fp4, fp6, fp8, i8, xf32
from rocroller.target import MatrixInstruction

_FORMATS = {fp8: "fp8_e4m3", bf8: "fp8_e5m2", fp6: "fp6_e2m3", bf6: "fp6_e3m2", fp4: "fp4_e2m1"}
# (type, words in a lane) -> how the op's name ends. The others end as their mnemonics do.
_MFMA_ENDINGS = {
    ("f32", 1): "f32",
    ("f64", 2): "f64",
    ("f16", 2): "f16",
    ("bf16", 1): "bf16",
    ("bf16", 2): "bf16.1k",
    ("i8", 1): "i8",
}


# A vector instruction's intrinsic, the type of its factors, and whether it has a flag to clamp.
_VECTOR_INTRINSICS = {
    "v_fmac_f32": ("fma", "f32", False),
    "v_fma_f64": ("fma", "f64", False),
    "v_dot2c_f32_f16": ("amdgcn.fdot2", vector(2, "f16"), True),
    "v_dot4c_i32_i8": ("amdgcn.sdot4", "i32", True),
}


def add_products(
    f: Function,
    instruction: MatrixInstruction,
    into: Registers,
    operands: tuple[Registers, Registers],
    addend: Value,
) -> None:
    """For an instruction that `is_vector`."""
    name, factor_type, can_clamp = _VECTOR_INTRINSICS[instruction.mnemonic]
    (a, b), sum_type = operands, type_name(instruction.accumulator)
    words, own = [f.fetch(a[i], "i32") for i in range(len(a))], f.fetch(b, factor_type)
    flags = [(f.at_entry("llvm.mlir.constant(false) : i1"), "i1")] if can_clamp else []
    for row in range(instruction.row_run):
        at = slice(row * len(a), (row + 1) * len(a))
        shared = f.fetch(Words(tuple(broadcast(f, word, row) for word in words)), factor_type)
        old = f.fetch(addend if isinstance(addend, int) else addend[at], sum_type, len(a))
        terms = (shared, factor_type), (own, factor_type), (old, sum_type)
        f.put(into[at], f.intrinsic(name, sum_type, *terms, *flags), sum_type)


def register_type(instruction: MatrixInstruction, dtype: DType, words: int) -> str:
    """The type in which LLVM's intrinsic takes `words` registers of `dtype`."""
    is_wmma = "wmma" in instruction.mnemonic
    if dtype.bits <= 8:
        return "i64" if words == 2 and not is_wmma else vector(words)
    if dtype is xf32:
        return vector(words, type_name(f32))
    as_integers = dtype is bf16 and (instruction.k == 16 if is_wmma else words < 4)
    return vector(words * 32 // dtype.bits, "i16" if as_integers else type_name(dtype))


def scale_type(instruction: MatrixInstruction) -> str:
    return "i64" if "_scale16_" in instruction.scaled else "i32"


def operation(
    instruction: MatrixInstruction,
    values: Sequence[str],
    types: Sequence[str],
    words: int,
    scales: Sequence[tuple[str, int]],
) -> str:
    """`values` and `types` are those of A, B and C. A has `words` registers."""
    a, b, result = instruction.a, instruction.b, instruction.accumulator
    sizes = "x".join(map(str, instruction.shape))
    shape, operands = f"{result}.{sizes}", ", ".join(values)
    kind = instruction.mnemonic.partition(sizes)[2].lstrip("_")  # such as "f16" or "fp8_bf8"
    if instruction.takes_whole_scales:
        name, type_ = instruction.scaled.split("_")[2], scale_type(instruction)
        options = [f"fmtA = {_FORMATS[a]}", f"fmtB = {_FORMATS[b]}", "modC = none"]
        for side in "AB":
            named = re.search(rf"{side.lower()}_scale_fmt:\w+_(\w+)", instruction.modifiers)
            format_ = named[1].lower() if named else "e8"
            options += [f"scale{side}Type = row0", f"fmtScale{side} = {format_}"]
        call = f"wmma.{name}.{shape}.f8f6f4 {operands}, {', '.join(word for word, _ in scales)}"
        signature = f"({', '.join(types)}, {type_}, {type_}) -> {types[2]}"
        return f"rocdl.{call}, {', '.join(options)} : {signature}"
    if instruction.scaled:
        picks = ", ".join(f"{byte}, {word}" for word, byte in scales)
        call = f"mfma.scale.{shape}.f8f6f4 {operands}, {_FORMATS[a]}, {_FORMATS[b]}, {picks}"
        return f"rocdl.{call} : ({', '.join(types)}, i32, i32) -> {types[2]}"
    if "wmma" in instruction.mnemonic:
        signs = " {signA = true, signB = true, clamp = false}" if a is i8 else ""
        has_modifier = a is not i8 and instruction.k != 16  # as gfx1250's float ones do
        call = f"wmma.{shape}.{kind} {operands}{', modC = none' * has_modifier}{signs}"
    else:
        ending = _MFMA_ENDINGS.get((a.name, words), "." + kind.replace("_", "."))
        call = f"mfma.{shape}{ending} {operands}, 0, 0, none"
    return f"rocdl.{call} : ({', '.join(types)}) -> {types[2]}"
