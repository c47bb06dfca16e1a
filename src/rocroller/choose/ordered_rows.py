"""The Solution for reductions in a fixed order, which follows from the rows' width alone.

Each thread adds its eight neighbours of every step, and then lanes and waves add theirs in an order
to which idle threads bring only zeros. So up to one workgroup of the usual size, zeros at a row's
end change no bit either.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from rocroller.choose.direct import HEAD_BITS, MOST_THREADS, USUAL_THREADS, held_bits
from rocroller.choose.order import Order
from rocroller.command import Command
from rocroller.errors import Error
from rocroller.expr import ceil_div
from rocroller.layout import power_of_two_from
from rocroller.program.layouts import FIXED_LENGTH
from rocroller.solution import Solution
from rocroller.target import Target

_MOST_STEPS = 4  # that a thread keeps in registers
_MOST_MEMBERS = 8  # of a team, as in a cluster
_ROUNDS = 4  # of workgroups, that must be left if each thread takes several rows


class _RowShare(NamedTuple):
    """How a row is dealt out."""

    members: int
    threads: int  # of each of those workgroups
    row_threads: int  # of those
    steps: int

    @property
    def step(self) -> int:
        return self.members * self.row_threads * FIXED_LENGTH


def order_of(command: Command, target: Target, sizes: Mapping[str, int]) -> Order:
    if command.longest_block > (most := FIXED_LENGTH * target.wave_size):
        raise Error(
            f"for batch invariance, a kernel that sums rows quantises blocks of at most {most}; "
            "quantise its result in a kernel of its own"
        )
    share = _share(command, sizes)
    waves = share.threads // target.wave_size, 1
    fields = {"waves": waves, "workgroup_size": None, "split_k": share.members}
    return Order(fields, {1: (share.step * share.steps,), 2: (share.step,)})


def choose(
    command: Command, target: Target, sizes: Mapping[str, int], fixed: Mapping[str, Any]
) -> Solution:
    """`fixed` has the Order's fields. Only the rows of a tile are left to choose."""
    share = _share(command, sizes)
    rows = share.threads // share.row_threads
    most_steps = min(HEAD_BITS // held_bits(command, FIXED_LENGTH), _MOST_STEPS)
    filling = sizes["b"] * sizes["m"] // (rows * _ROUNDS * target.compute_units)
    # A thread with few loads for one row keeps more in flight by taking several.
    repeats = max(min(most_steps // share.steps, filling, sizes["m"] // rows), 1)
    rows <<= repeats.bit_length() - 1
    fields = {
        "tile": (rows, share.step * share.steps, share.step),
        "split_in_cluster": 1 < share.members <= target.largest_cluster,
        "group_axis": "n",
        "launch_next": target.overlaps_launches,
    }
    return Solution.from_dict({**fields, **fixed})


def _share(command: Command, sizes: Mapping[str, int]) -> _RowShare:
    runs = ceil_div(max(sizes.get("n", 1), command.longest_block), FIXED_LENGTH)
    threads = USUAL_THREADS if runs <= USUAL_THREADS * _MOST_STEPS else MOST_THREADS
    members = min(power_of_two_from(ceil_div(runs, threads * _MOST_STEPS)), _MOST_MEMBERS)
    row_threads = min(power_of_two_from(runs), threads)
    steps = min(ceil_div(runs, members * row_threads), _MOST_STEPS)
    return _RowShare(members, threads, row_threads, steps)
