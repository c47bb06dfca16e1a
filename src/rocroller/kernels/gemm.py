"""Matrix products over one k, and any function of them and of other tensors.

Products over a second k come first, in a loop of their own.
"""

from __future__ import annotations

from collections.abc import Sequence

from rocroller.command import SCALE_BLOCK, Command, Node, Operand, Scalar
from rocroller.kernels.addends import addends
from rocroller.kernels.translate import Subscripts, items, store_outputs, values_at, window_at
from rocroller.program.build import Builder, Tile, add, apply, dot, full, load, scalar
from rocroller.program.ir import Program, Span


def gemm(command: Command, tile_m: int, tile_n: int, tile_k: int) -> Program:
    """Equal loads are one value, so an operand that several products share is read once."""
    program = Builder()
    tile = items(program, command, m=tile_m, n=tile_n)

    def sums_of(products: Sequence[Node], may_split: bool) -> dict[Node, Tile]:
        def step(k: Span, *accumulators: Tile) -> list[Tile]:
            at = {**tile, "k": k}
            return [
                _multiply(product.source.a, product.source.b, at, accumulator)
                for product, accumulator in zip(products, accumulators, strict=True)
            ]

        zeros = [full(0, product.dtype, tile["m"], tile["n"]) for product in products]
        depth, merge = products[0].source.depth, add if may_split else None
        sums = program.loop(step, zeros, "k", tile_k, over=depth, merge=merge)
        return dict(zip(products, sums, strict=True))

    added = addends(command)
    opening = sums_of([each.product for each in added.values()], False) if added else {}
    sums = sums_of([x for x in command.nodes if x.op == "product" and x not in opening], True)
    for product, (_, term, is_negated) in added.items():
        (start,) = values_at([term], tile, opening)
        sums[product] += apply("neg", start) if is_negated else start
        sums[term] = full(0, term.dtype)
    store_outputs(program, command.outputs, tile, sums)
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
