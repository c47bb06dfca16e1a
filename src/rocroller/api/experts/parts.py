"""A layer of experts over more tokens than one set of launches takes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

from rocroller.api.experts.operands import LayerArrays
from rocroller.api.scaled import Scaled
from rocroller.api.sequence import reshaped
from rocroller.api.specs import is_array, view_of
from rocroller.expr import ceil_div
from rocroller.runtime import View, arrays

_PER_TOKEN = ("x", "experts", "weights")


def run(layer: Callable[..., Any], given: LayerArrays, outs: Sequence[Any], count: int) -> Any:
    """`layer(operands, outs)` on so many runs of tokens, one after the other."""
    x, library = view_of(given.x), arrays.library(given.x)
    assert library
    tokens = math.prod(x.shape[:-1])
    rows = {name: getattr(given, name) for name in _PER_TOKEN}
    rows = {name: reshaped(each, (tokens, each.shape[-1])) for name, each in rows.items()}
    is_direct = bool(outs) and _can_take_parts(view_of(outs[0]), given)
    order = range(len(x.shape))
    with arrays.needing_memory(x.shape):
        result = outs[0] if is_direct else library.allocator(given.x, x.shape, order, x.dtype)()
    flat, step = reshaped(result, (tokens, x.shape[-1])), ceil_div(tokens, count)
    for start in range(0, tokens, step):
        part = slice(start, start + step)
        layer(given._replace(**{name: each[part] for name, each in rows.items()}), (flat[part],))
    if outs and not is_direct:
        library.assign(outs[0], result)
    return outs[0] if outs else result


def _can_take_parts(out: View, given: LayerArrays) -> bool:
    """Whether it is a matrix with no copy, and one part's results cannot change a later's input."""
    steps = [(n, stride) for n, stride in zip(out.shape, out.strides, strict=True) if n > 1]
    is_dense = all(outer == n * inner for (_, outer), (n, inner) in pairwise([*steps, (1, 1)]))
    stored = [x for each in given for x in (each._arrays if isinstance(each, Scaled) else [each])]
    inputs = [view_of(each) for each in stored if is_array(each)]
    return is_dense and not any(
        -out.span < out.address - each.address < each.span or min(each.strides) < 0
        for each in inputs
    )
