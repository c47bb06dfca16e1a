"""An exchange between lanes, as LLVM's intrinsics."""

from __future__ import annotations

from rocroller.amd.exchanges import (
    EXCHANGES,
    SAME_PLACE_IN_ROW,
    Permute,
    row_share,
    swizzle_pattern,
)
from rocroller.amd.rocdl.function import Function

_PAIR = "!llvm.struct<(i32, i32)>"
_ALL = 0xF  # rows or banks


def exchange(f: Function, family: str, word: str, lane: str, distance: int) -> str:
    def call(name: str, *operands: str | int | bool, result: str = "i32") -> str:
        return f.intrinsic(f"amdgcn.{name}", result, *(_typed(f, x) for x in operands))

    how = EXCHANGES[family][distance]
    if how is Permute.ROWS:
        return call("permlanex16", word, word, *SAME_PLACE_IN_ROW, False, True)
    if how is Permute.SWIZZLE:
        return call("ds.swizzle", word, swizzle_pattern(distance))
    if how is Permute.BACKWARD:
        other = f.let(f"llvm.xor {lane}, {f.constant(distance)} : i32")
        return call("ds.bpermute", f.let(f"llvm.mul {other}, {f.constant(4)} : i32"), word)
    if how is Permute.SWAP:  # leaves the lower lanes' words in one result, and the upper in another
        both = call(f"permlane{distance}.swap", word, word, False, False, result=_PAIR)
        lower, upper = (f.let(f"llvm.extractvalue {both}[{i}] : {_PAIR}") for i in (0, 1))
        bit = f.let(f"llvm.and {lane}, {f.constant(distance)} : i32")
        is_lower = f.let(f'llvm.icmp "eq" {bit}, {f.constant(0)} : i32')
        return f.let(f"llvm.select {is_lower}, {upper}, {lower} : i1, i32")
    for control in how:
        word = call("update.dpp", 0, word, control.code, _ALL, _ALL, True)
    return word


def broadcast(f: Function, word: str, source: int) -> str:
    operands = 0, word, row_share(source).code, _ALL, _ALL, True
    return f.intrinsic("amdgcn.update.dpp", "i32", *(_typed(f, x) for x in operands))


def _typed(f: Function, operand: str | int | bool) -> tuple[str, str]:
    if isinstance(operand, bool):
        return f.at_entry(f"llvm.mlir.constant({str(operand).lower()}) : i1"), "i1"
    return f.constant(operand) if isinstance(operand, int) else operand, "i32"
