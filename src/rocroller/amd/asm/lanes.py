"""Selects the instructions that move words between lanes."""

from __future__ import annotations

from collections.abc import Sequence

from rocroller.amd.asm.builder import InstBuilder, Operand, fresh
from rocroller.amd.asm.indices import IndexSelector
from rocroller.amd.asm.mir import Inst, Kind, Reg, new
from rocroller.amd.exchanges import (
    EXCHANGES,
    SAME_PLACE_IN_ROW,
    Dpp,
    Permute,
    row_share,
    swizzle_pattern,
)
from rocroller.expr import Int
from rocroller.target import MatrixInstruction

_ALL_LANES = "row_mask:0xf bank_mask:0xf bound_ctrl:1"


class Lanes:
    def __init__(self, builder: InstBuilder, indices: IndexSelector, lane: Int) -> None:
        self._builder, self._indices, self._lane = builder, indices, lane

    def exchange(self, values: Sequence[Operand], distance: int) -> list[Operand]:
        varying = [x for x in dict.fromkeys(values) if isinstance(x, Reg) and x.file != "s"]
        if not varying:
            return list(values)
        results = fresh(len(varying), len(varying[0]))
        moves = [
            (into[i], value[i])
            for into, value in zip(results, varying, strict=True)
            for i in range(len(value))
        ]
        how = EXCHANGES[self._builder.target.family][distance]
        if how is Permute.SWAP:
            self._by_swaps(moves, distance)
        elif isinstance(how, Permute):
            for into, word in moves:
                self._permute(how, into, word, distance)
        else:
            self._by_dpp(moves, how)
        exchanged: dict[Operand, Operand] = dict(zip(varying, results, strict=True))
        return [exchanged.get(value, value) for value in values]

    def add_products(self, instruction: MatrixInstruction, sums: Reg, a: Reg, b: Reg) -> None:
        """Adds to a lane's r-th sum its own `b` times the `a` of the r-th lane of its 16."""
        builder, op, words = self._builder, instruction.mnemonic, len(a)
        for row in range(instruction.row_run):
            total = sums[row * words : (row + 1) * words]
            source = f"{row_share(row).text} {_ALL_LANES}"
            if words == 1:
                operands = (total, a, b)
                builder.emit(Inst(Kind.DPP, f"{op}_dpp", operands, (total,), operands, source))
                continue
            shared = new("v", words)  # DPP has no 64-bit form
            for i in range(words):
                builder.valu("v_mov_b32_dpp", shared[i], a[i], kind=Kind.DPP, suffix=source)
            builder.valu(op, total, shared, b, total)

    def _by_dpp(self, moves: list[tuple[Reg, Reg]], controls: tuple[Dpp, ...]) -> None:
        for control in controls:
            suffix = f"{control.text} {_ALL_LANES}"
            for into, word in moves:
                self._builder.valu("v_mov_b32_dpp", into, word, kind=Kind.DPP, suffix=suffix)
            moves = [(into, into) for into, _ in moves]

    def _by_swaps(self, moves: list[tuple[Reg, Reg]], distance: int) -> None:
        """A swap trades one register's upper lanes for another's lower lanes. Done both ways
        round, it leaves each of two words exchanged, in the other's register."""
        if len(moves) % 2:
            moves = [*moves, (new("v"), moves[-1][1])]
        pairs = []
        for (first, x), (second, y) in zip(moves[::2], moves[1::2], strict=True):
            self._builder.move(first, y)
            self._builder.move(second, x)
            pairs.append((first, second))
        op = f"v_permlane{distance}_swap_b32"
        for both in (*pairs, *(pair[::-1] for pair in pairs)):
            self._builder.emit(Inst(Kind.PERMLANE, op, both, both, both))

    def _permute(self, how: Permute, into: Reg, word: Reg, distance: int) -> None:
        builder = self._builder
        if how is Permute.ROWS:
            builder.valu("v_permlanex16_b32", into, word, *SAME_PLACE_IN_ROW, kind=Kind.PERMLANE)
        elif how is Permute.SWIZZLE:
            pattern = f"offset:{swizzle_pattern(distance):#x}"
            builder.emit(Inst(Kind.LDS, "ds_swizzle_b32", (into, word), (into,), (word,), pattern))
        else:
            uses = (builder.in_vgpr(self._indices.get((self._lane ^ distance) * 4)), word)
            builder.emit(Inst(Kind.LDS, "ds_bpermute_b32", (into, *uses), (into,), uses))
