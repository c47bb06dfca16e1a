"""`a @ b` while tracing."""

from __future__ import annotations

from typing import Any

from rocroller.api.language.promotion import number_type, numpy_type, promote
from rocroller.api.language.terms import K, Term, broadcast, tracer_of
from rocroller.command import node
from rocroller.dtypes import i32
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
                "what follows a product fuses with it; compute this one in a kernel of its own"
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
    if (a.dtype.kind == "float") != (b.dtype.kind == "float"):
        raise Error(f"cannot multiply {a.dtype} by {b.dtype}; convert one before the call")
    dtype = promote([a.dtype, b.dtype])
    product = node.node("matmul", dtype.wide, (), accesses)
    stored = dtype if dtype.kind == "float" else i32
    return Term(product, stored, extents, tracer, numpy_type((a, b)))
