"""The BLAS GEMM as a Command."""

from collections.abc import Sequence

from rocroller.command import node
from rocroller.command.command import Command
from rocroller.command.node import Node
from rocroller.command.product import Operand
from rocroller.command.tensor import Scalar, Tensor
from rocroller.dtypes import DType, f32, f64


def gemm(
    a: Operand,
    b: Operand,
    c: Tensor | None,
    d: Tensor,
    accumulator: DType | None = None,
    beta_in_fma: bool = True,
    in_xf32: bool = False,
) -> Command:
    """D = alpha·A·B + beta·C, with scalars named alpha and beta. C is not read when beta is 0.

    The scalars and the sum are f64 for a product of f64, else f32. An integer D is summed in f64
    too, since f32 would round it from 2^24 on. `beta_in_fma` says which term is fused into the
    last addition, which affects only rounding.
    """
    product = node.product(a, b, accumulator, in_xf32)
    scalar_type = f64 if product.dtype is f64 else f32
    wide = scalar_type if d.dtype.kind == "float" else f64
    alpha, beta = (node.scalar(Scalar(name, scalar_type)) for name in ("alpha", "beta"))
    terms = [alpha, product, beta, node.load(c, unless_zero=beta)] if c else [alpha, product]
    total = scaled_sum([node.convert(term, wide) for term in terms], beta_in_fma)
    return Command(((d, node.convert(total, d.dtype)),))


def scaled_sum(terms: Sequence[Node], beta_in_fma: bool = True) -> Node:
    """alpha·product + beta·c, of these four in one wide type, or of the first two.

    Floats fuse one term into the addition.
    """
    alpha, product, *old = terms
    if not old:
        return _times(alpha, product)
    fused, other = (old, (alpha, product)) if beta_in_fma else ((alpha, product), old)
    if product.dtype.kind == "float":
        return node.apply("fma", *fused, _times(*other))
    return node.apply("add", _times(*fused), _times(*other))


def _times(factor: Node, value: Node) -> Node:
    return value if factor is node.constant(1, factor.dtype) else node.apply("mul", factor, value)
