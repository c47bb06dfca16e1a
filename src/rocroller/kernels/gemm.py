"""Matrix products over one k, and any function of them and of other tensors."""

from __future__ import annotations

from rocroller.command import SCALE_BLOCK, Command, Operand, Scalar
from rocroller.kernels.translate import Subscripts, items, store_outputs, window_at
from rocroller.program.build import Builder, Tile, add, dot, full, load, scalar
from rocroller.program.ir import Program, Span


def gemm(command: Command, tile_m: int, tile_n: int, tile_k: int) -> Program:
    """Equal loads are one value, so an operand that several products share is read once."""
    program = Builder()
    tile = items(program, command, m=tile_m, n=tile_n)
    products = [node for node in command.nodes if node.op == "product"]

    def step(k: Span, *accumulators: Tile) -> list[Tile]:
        at = {**tile, "k": k}
        return [
            _multiply(product.source.a, product.source.b, at, accumulator)
            for product, accumulator in zip(products, accumulators, strict=True)
        ]

    zeros = [full(0, product.dtype, tile["m"], tile["n"]) for product in products]
    sums = program.loop(step, zeros, "k", tile_k, merge=add)
    store_outputs(program, command.outputs, tile, dict(zip(products, sums, strict=True)))
    return program.finish()


def _multiply(a: Operand, b: Operand, at: Subscripts, accumulator: Tile) -> Tile:
    left, right = (load(window_at(operand.tensor, at)) for operand in (a, b))
    return dot(left, right, at["k"], accumulator, scales=(_scale(a, at), _scale(b, at)))


def _scale(operand: Operand, at: Subscripts) -> Tile | None:
    if operand.scale is None:
        return None
    if isinstance(operand.scale, Scalar):
        return scalar(operand.scale)
    return load(window_at(operand.scale, {**at, "k": at["k"] // SCALE_BLOCK}))
