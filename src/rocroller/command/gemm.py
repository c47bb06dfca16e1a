"""The BLAS GEMM as a Command."""

from rocroller.command import node
from rocroller.command.command import Command
from rocroller.command.node import Operand
from rocroller.command.tensor import Scalar, Tensor
from rocroller.dtypes import DType, f32, f64


def gemm(
    a: Operand,
    b: Operand,
    c: Tensor | None,
    d: Tensor,
    accumulator: DType | None = None,
    beta_in_fma: bool = True,
) -> Command:
    """D = alpha·A·B + beta·C, with scalars named alpha and beta. C is not read when beta is 0.

    The scalars and the sum are f64 for a product of f64, else f32. An integer D is summed in f64
    too, since f32 would round it from 2^24 on. `beta_in_fma` says which term is fused into the
    last addition, which affects only rounding.
    """
    product = node.product(a, b, accumulator)
    scalar_type = f64 if product.dtype is f64 else f32
    wide = scalar_type if d.dtype.kind == "float" else f64
    alpha, beta = (node.scalar(Scalar(name, scalar_type)) for name in ("alpha", "beta"))
    first = (node.convert(alpha, wide), node.convert(product, wide))
    if c is None:
        total = node.apply("mul", *first)
    else:
        second = (node.convert(beta, wide), node.convert(node.load(c, unless_zero=beta), wide))
        fused, rounded = (second, first) if beta_in_fma else (first, second)
        total = node.apply("fma", *fused, node.apply("mul", *rounded))
    return Command(((d, node.convert(total, d.dtype)),))
