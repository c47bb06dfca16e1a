"""Which thread loads each element of a K tile, from the formulas that address the loads."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from rocroller.amd.fragments import every_lane
from rocroller.amd.operand_steps import fill_place
from rocroller.amd.plan import Buffering


class Loaders(NamedTuple):
    """Arrays [row, k]. `element` counts a thread's elements in the order that it loads them."""

    thread: np.ndarray
    element: np.ndarray


def loaders(buffering: Buffering) -> Loaders:
    """Where several threads load one element, the first of them is given."""
    operand = buffering.operand
    threads = np.arange(operand.geometry.threads)
    if operand.path == "tensor":  # a wave moves its lines as a whole
        first = threads // operand.geometry.target.wave_size * operand.wave_lines
        loads = [(first + i, 0 * threads, operand.line_bytes) for i in range(operand.wave_lines)]
    elif operand.in_lds:
        loads = [
            (*fill_place(buffering, threads, piece), operand.chunk)
            for piece in range(operand.pieces)
        ]
    else:
        line, byte = every_lane(operand)
        loads = [
            (line + a.line, byte + a.byte, a.width)
            for part in buffering.parts
            for a in part.accesses
        ]
    thread_of, order_of = np.full((2, operand.lines, operand.line_bytes), -1)
    done = 0
    for line, byte, width in loads:
        own = threads[line < operand.lines][::-1]
        place = (line[own, None], byte[own, None] + np.arange(width))
        thread_of[place], order_of[place] = own[:, None], done + np.arange(width)
        done += width
    line, bit = operand.locate(*np.indices((operand.extent, operand.depth)))
    element = (order_of[line, bit // 8] * 8 + bit % 8) // operand.tensor.dtype.bits
    return Loaders(thread_of[line, bit // 8], element)
