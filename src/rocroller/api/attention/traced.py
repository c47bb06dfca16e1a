"""Attention inside a traced function: checking its operands, and noting what is asked for."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rocroller.api.attention import functions
from rocroller.api.language import look_ups, numbers
from rocroller.api.language.attended import Attended, AttentionCall
from rocroller.api.language.terms import Term, TraceState, tracer_of
from rocroller.api.language.value import Value
from rocroller.api.specs import is_array, is_number
from rocroller.command import Node, node
from rocroller.command.attention import DEPTH_STEP, MAX_DEPTH, MIN_SLOTS, SCORE
from rocroller.dtypes import FP8_TYPES, bf16, bool_, f16, f32, i32
from rocroller.errors import Error
from rocroller.runtime import formulas

_NO_WINDOW = 2**30  # no sequence is so long
_PLAIN_SCALES = 1e-30, 1e30
# The axes of each operand. The table has an entry for each page's worth of j.
_DENSE = {"q": ("b", "h", "i", "d"), "k": ("b", "kv", "j", "d"), "v": ("b", "kv", "j", "e")}
_PAGED = {
    "q": ("i", "h", "d"),
    "k_pages": ("page", "slot", "kv", "d"),
    "v_pages": ("page", "slot", "kv", "e"),
    "page_table": ("b", "j"),
    "lengths": ("b",),
    "query_starts": ("start",),
}
_WORDS = {
    "b": "sequences",
    "h": "heads",
    "kv": "kv_heads",
    "i": "queries",
    "j": "keys",
    "d": "head size",
    "e": "head size",
    "page": "pages",
    "slot": "page size",
    "start": "sequences + 1",
}


class Operands(NamedTuple):
    """What may change from one launch to the next. Each is an array, a number or None."""

    q: Any
    k: Any
    v: Any
    scale: Any = None
    mask: Any = None
    sinks: Any = None
    page_table: Any = None
    lengths: Any = None
    query_starts: Any = None
    k_scale: Any = None
    v_scale: Any = None


class Options(NamedTuple):
    """What a kernel is compiled for."""

    is_paged: bool
    causal: bool
    window: int
    return_lse: bool


def options(is_paged: bool, causal: Any, window: Any, return_lse: Any) -> tuple[Any, ...]:
    """The fields of Options, checked."""
    if type(causal) is not bool or type(return_lse) is not bool:
        causal, return_lse = _flag(causal, "causal"), _flag(return_lse, "return_lse")
    return is_paged, causal, 0 if window is None else _window(window), return_lse


def attend(given: Operands, chosen: Options, mask: Any = None, score: Any = None) -> Any:
    """The traced results. `mask` and `score` are functions."""
    layouts = _PAGED if chosen.is_paged else _DENSE
    listed = (*given[:3], given.page_table, given.lengths, given.query_starts)
    arrays = {
        name: _array(value, name, axes)
        for (name, axes), value in zip(layouts.items(), listed, strict=False)
        if value is not None or name != "query_starts"
    }
    tracer = tracer_of([*arrays.values(), *(x._held for x in given if isinstance(x, Value))])
    if tracer.attention:
        raise Error("one kernel attends once; compile a kernel for each call")
    sizes = _sizes(arrays, layouts)
    _check_types(arrays)
    graphs = _scaling(given, sizes, tracer)
    if mask is not None:
        graphs["mask"] = functions.graph_of("mask", mask, tracer)
    if score is not None:
        graphs["score"] = functions.graph_of("score", score, tracer)
    if given.mask is not None:
        graphs |= _masking(given.mask, graphs.get("score", SCORE), sizes)
    if given.sinks is not None:
        graphs["sinks"] = _per_head(given.sinks, "sinks", "h", sizes, tracer)
    placed = [(term, layouts[name]) for name, term in arrays.items()]
    tracer.attention = AttentionCall(placed, sizes, chosen.causal, chosen.window, graphs)
    q, v = placed[0][0], placed[2][0]
    rows = layouts["q"][:-1]
    out = Attended(tracer, q.dtype, (*q.extents[:-1], v.extents[-1]), (*rows, "e"))
    return (out, Attended(tracer, f32, q.extents[:-1], rows)) if chosen.return_lse else out


def _flag(value: Any, name: str) -> bool:
    if not isinstance(value, int | np.bool_ | np.integer) or value not in (0, 1):
        raise Error(f"{name} must be True or False, and known when the kernel is compiled")
    return bool(value)


def _window(window: Any) -> int:
    try:
        if not isinstance(window, bool) and (keys := operator.index(window)) > 0:
            return keys if keys < _NO_WINDOW else 0
    except (TypeError, Error):
        pass
    shown = f"an array of shape {tuple(window.shape)}" if is_array(window) else f"{window!r:.40}"
    raise Error(
        f"window cannot be {shown}; give None, or 1 or more keys, as a number that is known when "
        "the kernel is compiled"
    )


def _term(value: Any, name: str) -> Term:
    if not isinstance(value, Value) and is_array(value):
        raise Error(f"a kernel cannot use {name} from outside its function; make it an argument")
    if not isinstance(value, Value) or value._held.formula:
        raise Error(f"{name} must be an array")
    term = value._term
    if term.node.op != "argument" or term.node.dtype is not term.dtype:
        raise Error(f"attention takes {name} as it was given; compute it in a kernel of its own")
    if term.dtype.bits < 8 or term.node.source[0].parameter in term.tracer.k_dims:
        raise Error(f"{name} cannot be packed or scaled; pass a plain array")
    return term


def _array(value: Any, name: str, axes: Sequence[str]) -> Term:
    term = _term(value, name)
    if len(term.shape) != len(axes):
        words = ["pages of each" if (name, x) == ("page_table", "j") else _WORDS[x] for x in axes]
        raise Error(f"{name} has shape {term.shape}, and must be [{', '.join(words)}]")
    return term


def _sizes(arrays: dict[str, Term], layouts: dict[str, Any]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    witnesses: dict[str, str] = {}
    for name, term in arrays.items():
        for axis, extent in zip(layouts[name], term.shape, strict=True):
            shown = f"{name} has shape {term.shape}"
            if sizes.setdefault(axis, extent) != extent:
                raise Error(f"{witnesses[axis]} and {shown}, which differ in {_WORDS[axis]}")
            witnesses.setdefault(axis, shown)
    for axis in "de":
        if sizes[axis] % DEPTH_STEP or not 0 < sizes[axis] <= MAX_DEPTH:
            raise Error(
                f"{witnesses[axis]}, and a head's size must be a multiple of {DEPTH_STEP} up to "
                f"{MAX_DEPTH}; pad it with zeros, and give scale="
            )
    if sizes["h"] % sizes["kv"] if sizes["kv"] else sizes["h"]:
        raise Error(
            f"{witnesses['h']} and {witnesses['kv']}, but {sizes['h']} heads are no multiple of "
            f"{sizes['kv']}; are the axes in order?"
        )
    if "slot" in sizes:
        _check_pages(sizes, witnesses)
    return sizes


def _check_pages(sizes: dict[str, int], witnesses: dict[str, str]) -> None:
    if sizes["slot"] < MIN_SLOTS:
        raise Error(
            f"{witnesses['slot']}, and must be [pages, page size, kv_heads, head size] with pages "
            f"of {MIN_SLOTS} or more slots"
        )
    if "start" in sizes and sizes["start"] != sizes["b"] + 1:
        raise Error(f"{witnesses['start']}, and needs one entry more than {sizes['b']} sequences")
    if "start" not in sizes and sizes["i"] != sizes["b"]:
        raise Error(
            f"{witnesses['i']}, which is not one query for each of {sizes['b']} sequences; "
            "give query_starts"
        )


def _check_types(arrays: dict[str, Term]) -> None:
    (_, q), (k_name, k), (v_name, v), *tables = arrays.items()
    if q.dtype not in (f16, bf16):
        raise Error(f"q is {q.dtype}, and attention takes f16 or bf16; convert q, k and v")
    if k.dtype is not v.dtype or k.dtype not in (q.dtype, *(FP8_TYPES if tables else ())):
        raise Error(
            f"q is {q.dtype}, {k_name} {k.dtype} and {v_name} {v.dtype}; give both the type of q"
            + (", or one fp8 type" if tables else "")
        )
    for name, table in tables:
        if table.dtype is not i32:
            raise Error(
                f"{name} is {table.dtype}, and must be int32; convert it once, as by .int()"
            )


def _scaling(given: Operands, sizes: dict[str, int], tracer: TraceState) -> dict[str, Node]:
    """The host multiplies the factors that are numbers."""
    scale = sizes["d"] ** -0.5 if given.scale is None else given.scale
    number, by_head = _on_host(1.0, tracer), []
    for factor, name, axis in ((scale, "scale", "h"), (given.k_scale, "k_scale", "kv")):
        if _is_number(factor):
            number = numbers.compute("mul", number, _on_host(factor, tracer))
        elif factor is not None:
            by_head.append(_per_head(factor, name, axis, sizes, tracer))
    graphs = {"scale": numbers.passed(number, f32)}
    for each in by_head:
        graphs["scale"] = node.apply("mul", graphs["scale"], each)
    if by_head or not _is_plain(number):
        graphs["score"] = SCORE
    if given.v_scale is not None:
        graphs["out_scale"] = _per_head(given.v_scale, "v_scale", "kv", sizes, tracer)
    return graphs


def _is_plain(scale: Term) -> bool:
    """Whether it may wait until the scores' maximum is taken. Later calls must agree."""
    low, high = _PLAIN_SCALES
    is_plain = numbers.compute(
        "and", numbers.compute("lt", low, scale), numbers.compute("lt", scale, high)
    )
    holds = numbers.compute("eq", is_plain, is_plain.example).formula
    if holds and formulas.inputs([holds]):
        need = f"a scale that is {'' if is_plain.example else 'not '}between {low} and {high}"
        scale.tracer.guards.setdefault(holds, need)
    return is_plain.example


def _is_number(value: Any) -> bool:
    return bool(value._held.formula) if isinstance(value, Value) else is_number(value)


def _on_host(number: Any, tracer: TraceState) -> Term:
    """Even a constant is an argument of the kernel, so that its value needs no new one."""
    return number._term if isinstance(number, Value) else numbers.constant(tracer, float(number))


def _per_head(value: Any, name: str, axis: str, sizes: dict[str, int], tracer: TraceState) -> Node:
    if _is_number(value):
        return numbers.passed(_on_host(value, tracer), f32)
    term = _term(value, name)
    if term.dtype.kind != "float":
        raise Error(f"{name} is {term.dtype}; give floats")
    return look_ups.along(term, [axis], [sizes[axis]], name)


def _masking(mask: Any, score: Node, sizes: dict[str, int]) -> dict[str, Node]:
    if "slot" in sizes:
        raise Error("with pages, mask must be a function of (b, h, i, j), which may read arrays")
    term = _term(mask, "mask")
    if term.dtype.kind not in ("bool", "float"):
        raise Error(f"mask is {term.dtype}; give bools, or floats to add to the scores")
    element = look_ups.along(term, "bhij", [sizes[axis] for axis in "bhij"], "mask")
    return (
        {"mask": element} if term.dtype is bool_ else {"score": node.apply("add", score, element)}
    )
