"""What a listed GEMM does to its sums besides alpha and beta, in hipBLASLt's order:

D = scale_D · activation(alpha · scale_alpha · scale_A · scale_B · A·B + beta · scale_C · C + bias)
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from rocroller.command import Command, Node, Scalar, Tensor, node
from rocroller.command.expand import call
from rocroller.dtypes import DType, f32, f64

_FACTORS = ("scale_A", "scale_B", "scale_alpha")


def _clamp(x: Node) -> Node:
    low, high = (node.scalar(Scalar(f"activation_arg{i}", x.dtype)) for i in (1, 2))
    return call("maximum", low, call("minimum", x, high))


ACTIVATIONS: dict[str, Callable[[Node], Node]] = {
    "none": lambda x: x,
    "relu": lambda x: call("maximum", x, node.constant(0, x.dtype)),
    "gelu": partial(call, "gelu_tanh"),
    "swish": partial(call, "silu"),
    "sigmoid": partial(call, "sigmoid"),
    "clamp": _clamp,
}


class FusedVector(NamedTuple):
    """A bias or a scale in device memory. With no `axes` it is one number."""

    name: str
    axes: tuple[str, ...] = ()
    dtype: DType = f32

    @property
    def label(self) -> str:
        """Its part of a C name."""
        if self.name == "bias":
            return f"bias_{self.dtype}"
        return self.name.replace("_", "") + ("vec" if self.axes else "")

    def load(self) -> Node:
        unit = self.axes[-1] if self.axes else None
        return node.load(Tensor(self.name, self.dtype, self.axes, unit, self.dtype.bits // 8))


class Fusion(NamedTuple):
    vectors: tuple[FusedVector, ...] = ()
    activation: str = "none"

    @property
    def labels(self) -> list[str]:
        named = [vector.label for vector in self.vectors]
        return named if self.activation == "none" else [*named, self.activation]

    def applied(self, plain: Command) -> Command:
        """`plain`, which is alpha·A·B + beta·C, with this epilogue."""
        if not self.labels:
            return plain
        assert plain.product
        product, (c, d) = plain.product, plain.elementwise
        wide = f64 if product.dtype is f64 else f32
        loaded = {vector.name: node.convert(vector.load(), wide) for vector in self.vectors}

        def combined(op: str, value: Node, *names: str) -> Node:
            for name in filter(loaded.__contains__, names):
                value = call(op, value, loaded[name])
            return value

        alpha, beta = (node.scalar(Scalar(name, wide)) for name in ("alpha", "beta"))
        sums = node.convert(node.node("product", product.dtype, (), product), wide)
        addend = combined("mul", node.convert(node.load(c, unless_zero=beta), wide), "scale_C")
        total = call("fma", beta, addend, combined("mul", call("mul", alpha, sums), *_FACTORS))
        activated = ACTIVATIONS[self.activation](combined("add", total, "bias"))
        return Command(((d, node.convert(combined("mul", activated, "scale_D"), d.dtype)),))
