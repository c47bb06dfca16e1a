"""Selects instructions for index expressions: scalar ones wherever the lanes agree."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import NamedTuple

from rocroller import expr
from rocroller.amd.asm.arguments import argument_load
from rocroller.amd.asm.builder import InstBuilder, Operand
from rocroller.amd.asm.mir import Kind, Reg, new
from rocroller.contract import Argument
from rocroller.expr import Expr, Int


class _Forms(NamedTuple):
    scalar: str
    vector: str
    reversed: bool = False  # the vector form takes its operands the other way round


_BINARY = {
    "add": _Forms("s_add_u32", "v_add_u32"),
    "sub": _Forms("s_sub_u32", "v_sub_u32"),
    "mul": _Forms("s_mul_i32", "v_mul_lo_u32"),
    "mul24": _Forms("s_mul_i32", "v_mul_u32_u24"),
    "mulhi": _Forms("s_mul_hi_u32", "v_mul_hi_u32"),
    "shl": _Forms("s_lshl_b32", "v_lshlrev_b32", True),
    "shr": _Forms("s_lshr_b32", "v_lshrrev_b32", True),
    "sar": _Forms("s_ashr_i32", "v_ashrrev_i32", True),
    **{op: _Forms(f"s_{op}_b32", f"v_{op}_b32") for op in ("and", "or", "xor")},
    **{op: _Forms(f"s_{op}_{{}}", f"v_{op}_{{}}") for op in ("min", "max")},
}
_THREAD_ID_BITS = 10
_CHANGING = sys.maxsize  # stands for the birth of what holds a variable


class ArgumentOffset:
    """Stands for an argument's place in the block, which is known once all are declared."""

    def __init__(self, argument: Argument) -> None:
        self.argument, self.offset = argument, 0

    def __str__(self) -> str:
        return hex(self.offset)


class IndexSelector:
    def __init__(
        self,
        builder: InstBuilder,
        block: tuple[int, int, int],
        magic: Callable[[Int], tuple[Int, Int]],
    ) -> None:
        self._builder, self._magic = builder, magic
        self._births: dict[Expr, int] = {}
        self.offsets: dict[str, ArgumentOffset] = {}
        self._argument_block = new("s", 2, "arguments", fixed=0)
        self._ids = {"workgroup": self._workgroup_id(), "thread": self._thread_id(block)}
        if math.prod(block) > builder.target.wave_size:
            shift = builder.target.wave_size.bit_length() - 1
            self._ids["wave"] = self.first_lane(self._binary("shr", self._ids["thread"], shift))
            self._ids["wave"].var.name = "wave"

    def get(self, x: Int) -> Operand:
        """`x` as an operand. Unless it holds a variable, it is evaluated once in a scope."""
        if isinstance(x, int):
            return x
        if x.op == "symbol":
            source = x.args[0]
            if isinstance(source, Argument):
                return self.argument(source)
            return self._ids.get(source, source)
        born = self._birth(x)
        if born == _CHANGING:
            return self._evaluate(x)
        return self._builder.once(x, lambda: self._evaluate(x), born)

    def argument(self, argument: Argument) -> Reg:
        def load() -> Reg:
            into, block = new("s", argument.size // 4, argument.name), self._argument_block
            offset = self.offsets.setdefault(argument.name, ArgumentOffset(argument))
            self._builder.emit(argument_load(into, block, offset))
            return into

        return self._builder.once_in_section(argument.name, load)

    def into(self, register: Reg, x: Int) -> None:
        """Evaluates `x`, which the lanes agree on, straight into a scalar register."""
        if isinstance(x, Expr) and x.op != "symbol" and self._birth(x) == _CHANGING:
            self._builder.move(register, self._evaluate(x, register))
        else:
            self._builder.move(register, self.get(x))

    def test(self, x: Int) -> None:
        """Sets SCC to whether `x`, which the lanes agree on, holds."""
        self._compare(*self._comparison(x))

    def first_lane(self, source: Operand) -> Reg:
        return self._builder.valu("v_readfirstlane_b32", new("s"), source, kind=Kind.READ_LANE)

    def _birth(self, x: Int) -> int:
        """When the newest register in `x` was born. Arguments and ids are there from the start."""
        if isinstance(x, int):
            return 0
        if x.op == "symbol":
            source = x.args[0]
            if not isinstance(source, Reg):
                return 0
            return _CHANGING if source.var.mutable else source.var.born
        if x not in self._births:
            self._births[x] = max(map(self._birth, x.args))
        return self._births[x]

    def _evaluate(self, x: Expr, into: Reg | None = None) -> Reg:
        op = x.op
        if op in ("select", "lt", "eq"):
            return self._select(into, *(x.args if op == "select" else (x, 1, 0)))
        a, b = x.args
        if isinstance(b, int) and b > 0 and b.bit_count() == 1 and op in ("mul", "div", "mod"):
            shift = b.bit_length() - 1
            right = "sar" if a.low < 0 else "shr"
            op, b = {"mul": ("shl", shift), "div": (right, shift), "mod": ("and", b - 1)}[op]
        elif op in ("div", "mod"):
            return self._builder.in_sgpr(self.get(expr.without_division(x, self._magic)))
        elif op == "mul" and _fits_24_bits(a) and _fits_24_bits(b):
            op = "mul24"
        return self._binary(op, self.get(a), self.get(b), _integer_type(a, b), into)

    def _binary(
        self, op: str, a: Operand, b: Operand, type_: str = "u32", into: Reg | None = None
    ) -> Reg:
        forms = _BINARY[op]
        if _all_scalar(a, b):
            into = into or new("s")
            self._builder.salu(forms.scalar.format(type_), into, a, b)
            return into
        operands = (b, a) if forms.reversed else (a, b)
        return self._builder.valu(forms.vector.format(type_), new("v"), *operands)

    def _comparison(self, x: Int) -> tuple[str, Operand, Operand]:
        if isinstance(x, Expr) and x.op in ("lt", "eq"):
            return f"{x.op}_{_integer_type(*x.args)}", self.get(x.args[0]), self.get(x.args[1])
        return "ne_u32", self.get(x), 0

    def _compare(self, name: str, a: Operand, b: Operand) -> None:
        self._builder.salu(f"s_cmp_{name.replace('ne_', 'lg_')}", None, a, b)

    def _select(self, into: Reg | None, test: Expr, if_true: Int, if_false: Int) -> Reg:
        builder, (name, a, b) = self._builder, self._comparison(test)
        choices = self.get(if_true), self.get(if_false)
        if _all_scalar(a, b, *choices):
            into = into or new("s")
            self._compare(name, a, b)
            builder.salu("s_cselect_b32", into, *choices)
            return into
        mask = builder.valu(f"v_cmp_{name}", new("s", builder.target.wave_size // 32), a, b)
        return builder.valu("v_cndmask_b32", new("v"), *choices[::-1], mask)

    def _workgroup_id(self) -> Reg:
        if not self._builder.isa.workgroup_id:
            return new("s", 1, "workgroup", fixed=self._builder.isa.user_sgprs)
        into = new("s", 1, "workgroup")
        self._builder.salu("s_mov_b32", into, new("", name=self._builder.isa.workgroup_id))
        return into

    def _thread_id(self, block: tuple[int, int, int]) -> Reg:
        """Hardware numbers a workgroup's threads with x fastest, and waves take them in order."""
        builder, first = self._builder, new("v", 1, "thread", fixed=0)
        if block[1] * block[2] == 1:
            return first
        flat: Operand = 0
        for axis in (2, 1, 0):
            if block[axis] == 1:
                continue
            if builder.isa.packed_thread_ids:
                field = _THREAD_ID_BITS * axis, _THREAD_ID_BITS
                own = builder.valu("v_bfe_u32", new("v"), first, *field)
            else:
                own = new("v", fixed=axis) if axis else first
            flat = builder.valu("v_mad_u32_u24", new("v", 1, "thread"), flat, block[axis], own)
        assert isinstance(flat, Reg)
        return flat


def _all_scalar(*operands: Operand) -> bool:
    return all(isinstance(x, int) or x.file == "s" for x in operands)


def _fits_24_bits(x: Int) -> bool:
    return all(0 <= bound < 2**24 for bound in expr.bounds(x))


def _integer_type(a: Int, b: Int) -> str:
    return "i32" if min(expr.bounds(a)[0], expr.bounds(b)[0]) < 0 else "u32"
