"""What decides the order of a sum on AMD's chips."""

from __future__ import annotations

import math

from rocroller.amd.fit import LEAST_DEQUANTISED, candidates, lane_groups, takes_whole_blocks
from rocroller.choose.amd.request import LINE_BYTES, MOST_VECTOR_PRODUCTS, Request
from rocroller.choose.order import UNSPLIT, Order
from rocroller.command import Attention, Command, Product
from rocroller.command.product import ProductTypes
from rocroller.dtypes import f32
from rocroller.errors import Error
from rocroller.layout import largest_power_of_two
from rocroller.target import MatrixInstruction, Target

_USUAL_HEAD = 128  # larger ones leave few registers
_KEY_BYTES = 8 * _USUAL_HEAD  # of LDS: a key and its value, in each of two buffers
_USUAL_KEYS, _MOST_KEYS = 64, 128


def of_products(command: Command, target: Target) -> Order:
    """The last K tile comes first, and a lane's wide reads shuffle k within one. So the tile's k
    counts, as do the formats of all the operands that share it."""
    if len({_formats(product) for product in command.products if product.depth == "k"}) > 1:
        raise Error(
            "for batch invariance, products in one kernel need operands of the same formats and "
            "layouts; compile a kernel for each"
        )
    request = Request(command, target, dict.fromkeys("bmnk", 1), {})
    fields = {"instruction": request.instructions[0].shape, "k_waves": 1, "stagger": 1}
    return Order({**UNSPLIT, **fields}, {2: (tile_depth(request),)})


def tile_depth(request: Request) -> int:
    """A cache line of the widest operand, which large tiles have room for; or two, if narrow
    weights would get too little of theirs. Blocks may force another."""
    instruction, operands = request.instructions[0], request.operands
    line = 8 * LINE_BYTES * (2 if request.dequantises else 1)
    if instruction.is_vector:  # the code of such a K tile would be too long
        line //= 4
    steps = [instruction.k]
    steps += [x.tensor.blocking.k * x.block[1] for x in operands if x.tensor.blocking]
    if request.dequantises:
        steps.append(LEAST_DEQUANTISED * lane_groups(instruction, request.target))
    usual = math.lcm(largest_power_of_two(0, int(line // request.widest_bits)), *steps)
    blocks = [operand.block[1] for operand in operands]
    return next(
        depth
        for depth in (usual, math.gcd(usual, max(blocks)), math.lcm(*steps, *blocks))
        if depth % math.lcm(*steps) == 0
        and all(takes_whole_blocks(depth, 1, block, is_rows=False) for block in blocks)
    )


def of_attention(command: Attention, target: Target, is_decoding: bool) -> Order:
    """Where prefill can be ping-pong, it has that design's instruction and keys at any length."""
    instruction, *others = _instructions(command, target)
    keys = _USUAL_KEYS
    if max(command.depths) > _USUAL_HEAD:
        keys //= 2
    elif target.accumulators == "unified" and not is_decoding:
        instruction = others[0]  # as fast, and twice as wide
        keys = largest_power_of_two(_MOST_KEYS, target.lds_bytes // _KEY_BYTES)
    return Order({"instruction": instruction.shape}, {1: (min(keys, most_keys(command, target)),)})


def most_keys(command: Attention, target: Target) -> int:
    """Of one trip, whose code must stay in the instruction cache."""
    instruction = _instructions(command, target)[0]
    if not instruction.is_vector:
        return _MOST_KEYS
    per_key = instruction.size * sum(command.depths) // (target.wave_size * instruction.k)
    return largest_power_of_two(0, max(MOST_VECTOR_PRODUCTS // per_key, instruction.size))


def _instructions(command: Attention, target: Target) -> list[MatrixInstruction]:
    return candidates(ProductTypes(command.q.dtype, command.q.dtype, f32, is_scaled=False), target)


def _formats(product: Product) -> tuple[object, ...]:
    sides = product.a, product.b
    parts = (x for side in sides for x in (side.tensor, *side.per_block))
    return *((x.dtype, x.unit, x.blocking) for x in parts), *(side.block for side in sides)
