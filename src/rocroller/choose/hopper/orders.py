"""What decides the order of a sum on Hopper.

`wgmma` goes through k from the start, whatever the tile. We rely on an element's bits being the
same at any place in an instruction of any width, with the operands either way round, and from
registers or shared memory. tests/gpu/test_invariant_bits.py checks that on the card.
"""

from __future__ import annotations

from rocroller.choose.hopper.shapes import plan_of
from rocroller.choose.order import UNSPLIT, Order
from rocroller.command import Attention, Command
from rocroller.hopper.multiply import PROMOTION_DEPTH
from rocroller.solution import Solution
from rocroller.target import Target

_PROMOTING_DEPTHS = tuple(PROMOTION_DEPTH * count for count in (1, 2, 4))
# In a trip, by the largest head and the bytes of the cache's elements. fp8 needs more stages.
_KEYS = {(128, 2): 128, (128, 1): 64, (256, 2): 64, (256, 1): 32}


def of_products(command: Command, target: Target) -> Order:
    """Sums that are promoted end with each stage too."""
    promotes = plan_of(command, Solution(waves=(1, 1)), target).promotes
    return Order(UNSPLIT, {2: _PROMOTING_DEPTHS} if promotes else {})


def of_attention(command: Attention, target: Target, is_decoding: bool) -> Order:
    """Decoding has the same as prefill."""
    depth = 128 if max(command.depths) <= 128 else 256
    return Order({}, {1: (_KEYS[depth, command.k.dtype.bits // 8],)})
