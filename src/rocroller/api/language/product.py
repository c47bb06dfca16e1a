"""`a @ b` while tracing."""

from __future__ import annotations

from typing import Any

import numpy as np

from rocroller.api.language.promotion import known_to_numpy, number_type, numpy_type, promote
from rocroller.api.language.terms import K, Term, broadcast, tracer_of
from rocroller.command import node
from rocroller.command.product import ACTIVATION_TYPES, WEIGHT_TYPES
from rocroller.dtypes import DType, bf16, i32
from rocroller.errors import Error


def matmul(a: Any, b: Any) -> Term:
    for operand in (a, b):
        if not isinstance(operand, Term):
            number_type(operand)
        if not isinstance(operand, Term) or not operand.extents:
            raise Error("@ takes arrays; multiply by a scalar with *")
        if operand.node.op != "argument":
            raise Error(
                "an operand of @ must be an argument, a slice or a transpose of one, since only "
                "what follows a product fuses with it; compute this one in a kernel of its own, "
                "or for softmax(q @ k.mT) @ v, call rr.attention"
            )
    tracer, a_rank, b_rank = tracer_of((a, b)), len(a.extents), len(b.extents)
    rows, columns = a.extents[-2:-1], b.extents[-1:] if b_rank > 1 else ()
    if a.shape[-1] != b.shape[-1 - len(columns)]:
        raise Error(f"cannot multiply {a.shape} by {b.shape}: their K differs; is a .T missing?")
    extents = (*broadcast(a.extents[:-2], b.extents[:-2]), *rows, *columns)
    # A vector operand leaves its axis out of the result, and the dimensions before it close up.
    gap = 2 - len(rows) - len(columns)
    a_places = {place: place + gap for place in range(-a_rank, -1)} | {-1: K}
    b_places = {place: place + gap for place in range(-b_rank, -2)} | {-1 - len(columns): K}
    accesses = (
        a.node.source[0]._replace(own=(-2,) if rows else ()).moved(a_places),
        b.node.source[0]._replace(own=(-1,) if columns else ()).moved(b_places),
    )
    for access in accesses:
        k_dim = tracer.k_dims.get(access.parameter)
        if K not in access.places or (k_dim is not None and access.places[k_dim] != K):
            raise Error("@ must sum along the axis that is scaled or shuffled; is a .T missing?")
    dtype, own_type = _result_types(a, b)
    product = node.node("matmul", dtype.wide, (), accesses)
    return Term(product, dtype if dtype.kind == "float" else i32, extents, tracer, own_type)


def _result_types(a: Term, b: Term) -> tuple[DType, np.dtype]:
    """Ours, and NumPy's."""
    for x, weight in ((a, b), (b, a)):
        if x.dtype in ACTIVATION_TYPES and weight.dtype in WEIGHT_TYPES:
            return x.dtype, numpy_type([x])
    if (a.dtype.kind == "float") != (b.dtype.kind == "float"):
        has_weights = a.dtype in WEIGHT_TYPES or b.dtype in WEIGHT_TYPES
        way = "make the activations f16 or bf16" if has_weights else "convert one"
        raise Error(f"cannot multiply {a.dtype} by {b.dtype}; {way} before the call")
    is_scaled = any(x.node.source[0].parameter in x.tracer.with_scales for x in (a, b))
    if is_scaled and a.dtype.kind != "float":
        return bf16, known_to_numpy(bf16)
    return promote([a.dtype, b.dtype]), numpy_type((a, b))
