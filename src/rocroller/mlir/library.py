"""Stands in for the parts of ROCm's device library that the hardware or LLVM has by itself."""

from __future__ import annotations

import re

# Exact in every float type, and good to an ulp or so in those up to f32.
_ANY_TYPE = ("fabs", "floor", "ceil", "trunc", "round", "roundeven", "sqrt")
_UP_TO_F32 = ("exp", "exp2", "log", "log2", "log10")
# LLVM has no code for these on a GPU, and goes on after saying so.
WITHOUT_CODE = {
    f"llvm.intr.{op}" for op in ("tan", "sinh", "cosh", "tanh", "asin", "acos", "atan", "atan2")
}
# Where code object v5 keeps the launch's sizes among the hidden arguments: offset and type.
_SIZES = {"__ockl_get_num_groups": (0, "i32"), "__ockl_get_local_size": (12, "i16")}


def definition(name: str) -> str | None:
    """An llvm.func for a function of the library, if it is one of those that need no library."""
    if name in _SIZES:
        offset, type_ = _SIZES[name]
        return f"""llvm.func internal @{name}(%axis: i32) -> i64 {{
          %0 = llvm.call_intrinsic "llvm.amdgcn.implicitarg.ptr"() : () -> !llvm.ptr<4>
          %1 = llvm.getelementptr %0[{offset}] : (!llvm.ptr<4>) -> !llvm.ptr<4>, i8
          %2 = llvm.getelementptr %1[%axis] : (!llvm.ptr<4>, i32) -> !llvm.ptr<4>, {type_}
          %3 = llvm.load %2 : !llvm.ptr<4> -> {type_}
          %4 = llvm.zext %3 : {type_} to i64
          llvm.return %4 : i64 }}"""
    found = re.fullmatch(r"__ocml_(\w+)_(f16|f32|f64)", name)
    op, type_ = found.groups() if found else ("", "")
    intrinsic = "sqrt" if op == "rsqrt" else op
    call = f"%0 = llvm.intr.{intrinsic}(%x) : ({type_}) -> {type_}"
    if op == "rsqrt":
        one = f"%1 = llvm.mlir.constant(1.0 : {type_}) : {type_}"
        body = f"{call}\n{one}\n%2 = llvm.fdiv %1, %0 : {type_}\nllvm.return %2"
    elif op in _ANY_TYPE or (op in _UP_TO_F32 and type_ != "f64"):
        body = f"{call}\nllvm.return %0"
    else:
        return None
    return f"llvm.func internal @{name}(%x: {type_}) -> {type_} {{ {body} : {type_} }}"


def user_name(name: str) -> str:
    """What the user wrote, for a function that lowering has made a call of."""
    found = re.fullmatch(r"__ocml_(\w+)_(f\d+)", name)
    return f"math.{found[1].replace('pow', 'powf')} on {found[2]}" if found else f"@{name}"
