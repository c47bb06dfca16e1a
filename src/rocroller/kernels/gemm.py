"""Matrix products over one k, and any function of them and of other tensors.

Products over a second k come first, in a loop of their own. Groups of rows change only where a
tile lies, and so which matrix it meets.
"""

from __future__ import annotations

from collections.abc import Sequence

from rocroller.command import Command, Node, Operand, Product, Scalar, Tensor
from rocroller.dtypes import f32, xf32
from rocroller.kernels.addends import addends
from rocroller.kernels.translate import Subscripts, items, store_outputs, values_at, window_at
from rocroller.program.build import Builder, Tile, add, apply, dot, full, load, scalar
from rocroller.program.ir import Program
from rocroller.program.values import Span


def program(command: Command, tile_m: int, tile_n: int, tile_k: int) -> Program:
    """Equal loads are one value, so an operand that several products share is read once."""
    builder = Builder()
    tile = items(builder, command, m=tile_m, n=tile_n)
    of_operands = dict(tile)
    if command.groups and command.groups.rows:
        (rows,) = values_at([command.groups.rows], tile, {})
        of_operands["m"] = tile["m"].through(rows.node)

    def sums_of(products: Sequence[Node], may_split: bool) -> dict[Node, Tile]:
        def step(k: Span, *accumulators: Tile) -> list[Tile]:
            at = {**of_operands, "k": k}
            return [
                _multiply(product.source, at, accumulator)
                for product, accumulator in zip(products, accumulators, strict=True)
            ]

        zeros = [full(0, product.dtype, tile["m"], tile["n"]) for product in products]
        depth, merge = products[0].source.depth, add if may_split else None
        sums = builder.loop(step, zeros, "k", tile_k, over=depth, merge=merge)
        return dict(zip(products, sums, strict=True))

    added = addends(command)
    opening = sums_of([each.product for each in added.values()], False) if added else {}
    sums = sums_of([x for x in command.nodes if x.op == "product" and x not in opening], True)
    for product, (_, term, is_negated) in added.items():
        (start,) = values_at([term], tile, opening)
        sums[product] += apply("neg", start) if is_negated else start
        sums[term] = full(0, term.dtype)
    store_outputs(builder, command.outputs, tile, sums)
    return builder.finish()


def _multiply(product: Product, at: Subscripts, accumulator: Tile) -> Tile:
    (a, scale_a), (b, scale_b) = (_factor(product, side, at) for side in (product.a, product.b))
    return dot(a, b, at["k"], accumulator, scales=(scale_a, scale_b))


def _factor(product: Product, operand: Operand, at: Subscripts) -> tuple[Tile, Tile | None]:
    """What is multiplied, and its scale. Weights beside 16-bit activations take theirs first."""

    def per_block(source: Tensor | Scalar) -> Tile:
        if isinstance(source, Scalar):
            return scalar(source)
        sizes = zip(source.axes[-2:], operand.block, strict=True)
        return load(window_at(source, {**at, **{a: at[a] // n for a, n in sizes if n > 1}}))

    codes = load(window_at(operand.tensor, at))
    scale = per_block(operand.scale) if operand.scale else None
    if not (dtype := product.dequantised(operand)):
        return codes.astype(xf32) if product.in_xf32 else codes, scale
    values = codes.astype(f32)
    if operand.zero:
        values -= per_block(operand.zero).astype(f32)
    return (values * scale.astype(f32) if scale else values).astype(dtype), None
