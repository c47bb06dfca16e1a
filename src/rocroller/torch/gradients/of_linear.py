"""The backward pass of a linear layer, whose arguments are (x, weight, bias)."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from rocroller.api import bands, gemm, linear
from rocroller.api.dispatch import Dispatcher
from rocroller.api.language.value import Value
from rocroller.api.problem import state
from rocroller.api.slopes import SLOPES
from rocroller.dtypes import f32
from rocroller.errors import Error
from rocroller.torch.gradients.dequantizing import as_floats


def reads(needed: Sequence[bool], activation: str | None, arch: str | None) -> Sequence[bool]:
    """The arguments whose values `gradients` reads. A frozen layer need not keep its input."""
    return (True, True, True) if activation else (needed[1], needed[0], False)


def gradients(
    given: torch.Tensor,
    args: Sequence[Any],
    needed: Sequence[bool],
    activation: str | None,
    arch: str | None,
) -> list[torch.Tensor | None]:
    x, weight, bias = args
    if not isinstance(x, torch.Tensor) or x.element_size() < 2:
        raise Error("a layer with a quantised input has no backward pass; give it bf16 or f16")
    given = given.contiguous()
    if activation:
        given = _before(activation, arch).run((x, weight, bias, given), ())
    rows = given.view(x.shape[:-1].numel(), given.shape[-1]).to(x.dtype)
    found: list[torch.Tensor | None] = [None] * len(args)
    if needed[0]:
        found[0] = _product(rows, as_floats(weight, x.dtype, arch), arch).reshape(x.shape)
    if needed[1]:
        found[1] = _product(rows.T, x.reshape(len(rows), x.shape[-1]), arch)
    if needed[2]:
        found[2] = given.view(rows.shape).sum(0, dtype=torch.promote_types(bias.dtype, x.dtype))
    return found


def _product(a: torch.Tensor, b: torch.Tensor, arch: str | None) -> torch.Tensor:
    return gemm.run((a, b, None, None, None), (), None, arch)


@functools.cache
def _before(activation: str, arch: str | None) -> Dispatcher:
    """The gradient before the activation. The sums are computed anew, as they were never stored."""

    def through(x: Value, weight: Value, bias: Value | None, given: Value) -> Value:
        total = linear.traced(x, weight, bias, activation=None)
        wide = total if total.dtype.bits > f32.bits else total.astype(f32)
        return (given * SLOPES[activation](wide)).astype(given.dtype)

    return Dispatcher(functools.partial(state, through), "linear_backward", arch, bands.fine)
