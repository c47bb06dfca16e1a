"""Weights that stay codes in the ring, on their way to wgmma's first operand, in registers.

In each 16 of k, a thread gives wgmma two adjacent values and the two that are 8 further, of two
rows. That takes a load for each byte of codes. So where the activations are few, the producer
reorders their k to suit a thread that takes a whole word (`Tiling.interleaves`).
"""

from __future__ import annotations

from collections.abc import Sequence

from rocroller.expr import Int
from rocroller.hopper import dequantise
from rocroller.hopper.dequantise import Pair
from rocroller.hopper.fragment import wgmma_layout
from rocroller.hopper.plan import HopperPlan
from rocroller.hopper.ptx import Ptx, vector
from rocroller.hopper.staging import StagedOperand
from rocroller.hopper.step_scales import StepScales
from rocroller.hopper.tiling import CODES_DEPTH, INTERLEAVED_DEPTH
from rocroller.hopper.workgroup import Workgroup
from rocroller.program.runs import moved
from rocroller.program.values import Place

_RUNS_IN_FLIGHT = 4
Block = tuple[StagedOperand, int, int]  # one wgmma's share of an operand: its first row and k


def interleave(ptx: Ptx, plan: HopperPlan, lane: Int, operand: StagedOperand, start: Int) -> None:
    """Reorders the activations at `start` in place, by one warp, 8 lines at a time.

    Each lane pairs up its run of 8. stmatrix deals the pairs out, so that the four lanes of a line
    fill 16 bytes with each.
    """
    axis, layout = operand.axis, operand.layout
    source, destination = (
        {axis: lane // 4, plan.k: lane % 4 * 8},
        {axis: lane % 8, plan.k: lane // 8 * 8},
    )
    places = [
        {axis: line, plan.k: k}
        for line in range(0, plan.tile[axis], 8)
        for k in range(0, plan.tile[plan.k], INTERLEAVED_DEPTH)
    ]
    for first in range(0, len(places), _RUNS_IN_FLIGHT):
        batch = [(x, [ptx.register() for _ in range(4)]) for x in places[first:][:_RUNS_IN_FLIGHT]]
        for place, words in batch:
            address = ptx.at(start + layout.swizzled_from(source, place))
            ptx.emit("ld.shared.v4.u32", vector(words), address)
        for place, words in batch:
            pairs = [
                ptx.op("prmt.b32", early, late, halves)
                for early, late in zip(words[:2], words[2:], strict=True)
                for halves in (0x5410, 0x7632)
            ]
            address = ptx.at(start + layout.swizzled_from(destination, place))
            ptx.emit("stmatrix.sync.aligned.m8n8.x4.shared.b16", address, vector(pairs))


class Weights:
    """Those of the stage at `start`."""

    def __init__(
        self, ptx: Ptx, plan: HopperPlan, group: Workgroup, start: Int, scales: StepScales
    ) -> None:
        self._ptx, self._plan, self._group = ptx, plan, group
        self._start, self._scales = start, scales
        self._first_row = group.corner(group.index_in_tile)[plan.row_axis]
        self._layout = wgmma_layout(plan.row_axis, plan.k, plan.depth)

    def operands(self, blocks: Sequence[Block]) -> list[str]:
        ptx, distinct = self._ptx, list(dict.fromkeys(blocks))
        pairs = [(block[0].factor, self._pair(*block, i)) for block in distinct for i in range(4)]

        def values(has_small_scales: bool) -> list[str]:
            return [dequantise.values_of(ptx, *each, has_small_scales) for each in pairs]

        if all(dequantise.gains_by_small_scales(factor) for factor, _ in pairs):
            is_large = dequantise.any_large_scale(ptx, (pair for _, pair in pairs))
            registers = ptx.either(is_large, lambda: values(False), lambda: values(True))
        else:
            registers = values(False)
        return [vector(registers[4 * distinct.index(block) :][:4]) for block in blocks]

    def _pair(self, operand: StagedOperand, row: int, k: int, register: int) -> Pair:
        """The operand's registers lie as 16 columns of wgmma's result do."""
        plan = self._plan
        corner = {plan.row_axis: row, plan.k: k}
        place = moved(corner, {a: self._layout.position(a, register=2 * register) for a in corner})
        if not plan.interleaves:
            bits, codes = operand.window.tensor.dtype.bits, self._adjacent(operand, place)
            return Pair(codes, 0, bits, *self._scales.at(operand.factor, place))
        words = self._words(operand, row, k - k % CODES_DEPTH)
        word = words[k % CODES_DEPTH // INTERLEAVED_DEPTH * 2 + register % 2]
        j = k % INTERLEAVED_DEPTH // 8 + register // 2
        scales = self._scales.at(operand.factor, {**place, plan.k: k - k % INTERLEAVED_DEPTH})
        return Pair(word, 4 * j, 4 * j + 16, *scales)

    def _adjacent(self, operand: StagedOperand, place: Place) -> str:
        plan, bits = self._plan, operand.window.tensor.dtype.bits
        own = self._group.first_place(self._layout)
        # The swizzle moves whole pieces of 16 bytes, so places in one share an address.
        inside = place[plan.k] % (128 // bits)
        row = self._first_row + own[plan.row_axis]
        piece = moved(place, {plan.row_axis: row, plan.k: 0 - inside})
        offset = operand.layout.swizzled(piece) + own[plan.k] * bits // 8 + inside * bits // 8
        address = self._ptx.at(self._start + offset + operand.start)
        return self._ptx.op(f"ld.shared.s{2 * bits}", address)

    def _words(self, operand: StagedOperand, row: int, k: int) -> list[str]:
        """One for each of a thread's two rows, in each half of CODES_DEPTH."""
        ptx, plan, lane = self._ptx, self._plan, self._group.lane
        line = {
            plan.row_axis: self._first_row + self._group.warp * 16 + lane % 16,
            plan.k: lane // 16 * INTERLEAVED_DEPTH,
        }
        offset = operand.layout.swizzled_from(line, {plan.row_axis: row, plan.k: k})
        address = self._start + offset + operand.start

        def read() -> list[str]:
            words = [ptx.register() for _ in range(4)]
            ptx.emit("ldmatrix.sync.aligned.m8n8.x4.shared.b16", vector(words), ptx.at(address))
            return words

        return ptx.once(("codes", address), read)
