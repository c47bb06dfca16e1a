"""Transposing loads, which deal the elements that a group of lanes addressed out to those lanes."""

from typing import NamedTuple

import numpy as np

from rocroller.emulator.isa import numerics
from rocroller.emulator.isa.registers import Array


class Transposition(NamedTuple):
    """A lane's number in its group has the digits (outer, middle, inner).

    The element `e` that it addressed goes to lane (middle, e), as element (outer, inner).
    """

    bits: int
    outer: int
    middle: int
    inner: int
    columns: int

    def of(self, data: Array) -> Array:
        """What the lanes get for the bytes, [wave, lane, byte], that they addressed."""
        fields = data.view(np.uint16) if self.bits == 16 else numerics.split_fields(data, self.bits)
        digits = fields.reshape(-1, self.outer, self.middle, self.inner, self.columns)
        dealt = np.ascontiguousarray(digits.transpose(0, 2, 4, 1, 3)).reshape(fields.shape)
        return dealt.view(np.uint8) if self.bits == 16 else numerics.join_fields(dealt, self.bits)


def _sixteen_columns(bits: int, rows: int) -> Transposition:
    """gfx950: each 16 lanes address a matrix row by row, and each lane gets a column."""
    return Transposition(bits, 1, 1, rows, 16)


# By the instruction's name, the bytes that a lane addresses and where they go.
TRANSPOSING = {
    "ds_read_b64_tr_b4": (8, _sixteen_columns(4, 16)),
    "ds_read_b96_tr_b6": (12, _sixteen_columns(6, 16)),
    "ds_read_b64_tr_b8": (8, _sixteen_columns(8, 8)),
    "ds_read_b64_tr_b16": (8, _sixteen_columns(16, 4)),
    "ds_load_tr8_b64": (8, Transposition(8, 2, 2, 4, 8)),
    "global_load_tr8_b64": (8, Transposition(8, 1, 1, 8, 8)),
    **{
        f"{space}_load_{name}": form
        for space in ("ds", "global")
        for name, form in {
            "tr4_b64": (8, Transposition(4, 2, 2, 8, 16)),
            "tr6_b96": (12, Transposition(6, 4, 2, 4, 16)),
            "tr16_b128": (16, Transposition(16, 1, 1, 8, 8)),
        }.items()
    },
}
