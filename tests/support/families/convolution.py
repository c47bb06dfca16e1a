"""A causal convolution along time, with a filter for each channel and then SiLU, as in Mamba.

The product does not have this family. Tests add this folder to `rocroller.kernels`, to show that
one file is all that a family needs.
"""

from dataclasses import dataclass
from typing import ClassVar

from rocroller import expr
from rocroller.command import Family, Scalar, Tensor
from rocroller.command.tensor import size
from rocroller.dtypes import f32
from rocroller.program.build import Builder, apply, iota, load, scalar, window
from rocroller.solution import Solution


@dataclass(frozen=True)
class Convolution(Family):
    """out[b, i, c] = silu(gain * sum(x[b, i - width + 1 + w, c] * weight[w, c] for each w))."""

    x: Tensor
    weight: Tensor
    gain: Scalar
    out: Tensor
    width: int

    kind: ClassVar[str] = "convolution"

    @property
    def needs(self):
        return {f"a filter of {self.width} taps": expr.equal(size("w"), self.width)}


def program(command, tile_i, tile_c, _):
    builder = Builder()
    b, i, c = builder.items(b=None, i=tile_i, c=tile_c)
    terms = (
        # A position before the start is outside the tensor, and so reads 0.
        load(window(command.x, b, iota(i) - (command.width - 1 - w), c)).astype(f32)
        * load(window(command.weight, w, c)).astype(f32)
        for w in range(command.width)
    )
    result = apply("silu", sum(terms) * scalar(command.gain))
    builder.store(window(command.out, b, i, c), result.astype(command.out.dtype))
    return builder.finish()


def candidates(command, target, sizes):
    """The first that a chip's back end accepts is used."""
    return [Solution((rows, 256, 1), (256 // target.wave_size, 1)) for rows in (32, 16, 8)]
