"""`rr.quantize` while tracing. What it gives can only be returned, and then is two results."""

from __future__ import annotations

import operator
from dataclasses import replace
from typing import Any, NoReturn

from rocroller.api.language import operations, reductions, slices
from rocroller.api.language.promotion import known_to_numpy
from rocroller.api.language.terms import RowBlocks, Term, users_line
from rocroller.api.language.value import Size, Value
from rocroller.api.quantizing import schemes
from rocroller.api.quantizing.schemes import Scheme
from rocroller.command import Node, node, quantizing
from rocroller.dtypes import DType, f32
from rocroller.errors import Error
from rocroller.runtime.formulas import formula, literal


class Quantized(Value):
    """Its codes and its scales are untransposed. A scale is repeated over its block."""

    def __init__(
        self, codes: Term, scales: Term, depth: int | None, line: str, transposed: bool = False
    ) -> None:
        super().__init__(Value(codes).mT._held if transposed else codes)
        self._codes, self._scales, self._depth = codes, scales, depth
        self._line, self._transposed = line, transposed

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._term

    @property
    def mT(self) -> Quantized:
        transposed = not self._transposed and self.ndim > 1
        return Quantized(self._codes, self._scales, self._depth, self._line, transposed)

    @property
    def T(self) -> Quantized:
        if self.ndim > 2:
            raise Error("a batch of scaled matrices has no .T; use .mT to transpose each")
        return self.mT

    @property
    def _term(self) -> NoReturn:
        raise Error(
            f"what rr.quantize makes at {self._line} can only be returned; end the function "
            "there, and pass its result to the next one"
        )


def quantized(value: Value, dtype: DType, block: Any) -> Quantized:
    """Along its last axis, from the f32 that it is held in."""
    x = value._term
    scheme = _scheme(x, dtype, block)
    if not scheme.has_kernel or x.dtype.bits > 32:
        raise Error(
            f"a kernel quantizes only to {schemes.KERNELS_MAKE}; convert the value, or return "
            "it and call rr.quantize on that"
        )
    elements, depth = operations.as_node(x, f32), scheme.block[1]
    peak = _peak(_like(x, quantizing.magnitude(elements)), depth)
    is_mx = scheme.kind == schemes.MX
    rule = quantizing.with_mx_scale if is_mx else quantizing.with_float_scale
    codes, scale = rule(elements, peak.node, dtype)
    return Quantized(_like(x, codes), _like(peak, scale), depth, users_line() or "that line")


def _scheme(x: Term, dtype: DType, block: Any) -> Scheme:
    width = x.extents[-1]
    if isinstance(block, tuple | list) and len(block) == 2:
        rows, depth = block
        if isinstance(depth, Size) and depth._held.formula is width.formula:
            depth = None
        block = tuple(operator.index(n) if isinstance(n, Value) else n for n in (rows, depth))
    scheme = schemes.scheme_of(dtype, block, width.example)
    if block and scheme.block[1] is None and block[1] not in (None, -1):
        covers_row = formula("le", width.formula, literal(int(block[1])))
        x.tracer.guards.setdefault(covers_row, f"rows of at most {block[1]}, for {users_line()}")
    return scheme


def _peak(magnitude: Term, depth: int | None) -> Term:
    if depth is None:
        if any(each.op == "matmul" for each in node.in_order([magnitude.node])):
            raise Error(
                "no tile of a product holds a whole row; give a block such as (1, 128), or "
                "return the product and call rr.quantize on that"
            )
        return reductions.reduce("maximum", magnitude, -1, keepdims=True)
    if len(slices.split(magnitude, range(-len(magnitude.extents), 0))) > 1:
        raise Error(
            "a kernel cannot quantize joined pieces in blocks; quantize each, or return the "
            "value and call rr.quantize on that"
        )
    source = RowBlocks("maximum", magnitude.extents[-1], depth)
    peak = node.node("block_reduction", magnitude.dtype, (magnitude.node,), (source,))
    return replace(magnitude, node=peak)


def _like(x: Term, value: Node) -> Term:
    return Term(value, value.dtype, x.extents, x.tracer, known_to_numpy(value.dtype))
