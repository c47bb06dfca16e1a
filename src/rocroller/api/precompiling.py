"""`rr.precompile`."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

from rocroller.api import forms, gemm, linear
from rocroller.api.fast_path import describe
from rocroller.api.kernel import Kernel
from rocroller.api.row_ranges import kernels_for_rows, sizes_in
from rocroller.api.scaled import Scaled
from rocroller.errors import Error


def precompile(
    a: Any,
    b: Any = None,
    c: Any = None,
    alpha: Any = 1.0,
    beta: Any = 0.0,
    *,
    m: int | Iterable[int],
    out_dtype: Any = None,
    arch: str | None = None,
) -> list[Kernel]:
    """Compile and load every kernel that calls with these numbers of rows will need.

    `precompile(a, b, m=range(1, 4097))` takes the arguments of `rr.matmul`, as arrays or specs. The
    rows of `a` vary, and those of `c`, `alpha` and `beta` if they have as many.
    `precompile(model, m=...)` does the same for each `rr.nn.Linear` in a `torch.nn.Module`.

    Returns the distinct kernels.
    """
    sizes = sizes_in(m)
    if not forms.is_module(a):
        args = gemm.with_exact_factors(gemm.arguments(a, b, c, alpha, beta))
        return kernels_for_rows(gemm.dispatcher(out_dtype, arch), args, sizes)
    if any(each is not None for each in (b, c, out_dtype, arch)) or (alpha, beta) != (1, 0):
        raise Error("a model's layers have their own weights, types and arch; give only m")
    kernels = {}
    for layer, x in _distinct_calls(a):
        args = (x, layer._matrix, layer.bias)
        for kernel in kernels_for_rows(
            linear.dispatcher(layer.activation, layer.arch), args, sizes
        ):
            kernels[kernel._launcher] = kernel
    return list(kernels.values())


def _distinct_calls(model: Any) -> Iterable[tuple[Any, Any]]:
    """Layers, each with an input that it may get."""
    ours = sys.modules.get("rocroller.torch.layers")  # without it, no model can have them
    layers = [layer for layer in model.modules() if ours and isinstance(layer, ours.LinearLayer)]
    if not layers:
        raise Error("the model has no rr.nn.Linear; call rr.nn.convert(model) first")
    # A scaled weight does not tell the activations' type, but the other parameters may.
    torch, calls = sys.modules["torch"], {}
    halves = [torch.float16, torch.bfloat16]
    halves = [x for x in halves if any(x == each.dtype for each in model.parameters())] or halves
    for layer in layers:
        is_scaled = isinstance(layer.weight, Scaled)
        data = layer.weight.data
        for dtype in halves if is_scaled else [data.dtype]:
            x = data.new_empty(2, layer._matrix.shape[1], dtype=dtype)
            calls[layer.activation, layer.arch, dtype, describe([layer._matrix, layer.bias])[0]] = (
                layer,
                x,
            )
    return calls.values()
