"""`rr.attention` and `rr.paged_attention`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from rocroller.api import autograd, bands, closures
from rocroller.api.attention import functions, traced
from rocroller.api.attention.traced import Operands, Options
from rocroller.api.dispatch import Dispatcher
from rocroller.api.kernel import as_tuple
from rocroller.api.language.terms import Term, TraceState
from rocroller.api.language.value import Value
from rocroller.api.problem import Problem, state
from rocroller.command import Node
from rocroller.errors import Error

_ROLES = closures.Roles(("mask", "score"), Operands._fields, functions.check, functions.graph_of)


def attention(
    q: Any,
    k: Any,
    v: Any,
    causal: bool = False,
    scale: Any = None,
    window: int | None = None,
    mask: Any = None,
    score: Callable[..., Any] | None = None,
    sinks: Any = None,
    return_lse: bool = False,
    *,
    out: Any = None,
    arch: str | None = None,
    stream: Any = None,
) -> Any:
    """softmax(scale * q @ k.mT) @ v, by one kernel that never stores the scores.

    A query that sees no key gives 0. The result has q's type, and q's order in memory.

    Args:
        q: [batch, heads, queries, head size], f16 or bf16, with any strides.
        k: [batch, kv_heads, keys, head size]. Adjacent heads of q share each of these.
        v: As k, and may have another head size.
        causal: Whether a query sees no later key. The last query is aligned with the last key.
        scale: A number, or an array with one for each head. By default, 1 / sqrt(head size).
        window: A query sees so many keys back, its own among them; unless causal, also ahead.
        mask: An array that broadcasts to [batch, heads, queries, keys], of bools that say which
            keys are seen, or of floats to add. Or a function of (b, h, i, j) that gives a bool.
        score: A function of (s, b, h, i, j) that replaces each scaled score s, before any mask.
        sinks: For each head, one more score, which takes part in the softmax and has no value.
        return_lse: Also return each query's log-sum-exp of its scores, in f32.
        out: The array to write to, or with `return_lse` the pair.
    """
    options = traced.options(False, causal, window, return_lse)
    array, function = (None, mask) if callable(mask) else (mask, None)
    return _call((q, k, v, scale, array, sinks), options, function, score, out, arch, stream)


def paged_attention(
    q: Any,
    k_pages: Any,
    v_pages: Any,
    page_table: Any,
    lengths: Any,
    query_starts: Any = None,
    *,
    scale: Any = None,
    window: int | None = None,
    mask: Callable[..., Any] | None = None,
    score: Callable[..., Any] | None = None,
    sinks: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    return_lse: bool = False,
    out: Any = None,
    arch: str | None = None,
    stream: Any = None,
) -> Any:
    """Causal attention over a cache of pages, for decoding and chunked prefill in one batch.

    A sequence's queries are its last tokens, whose keys are already in the cache. `mask` and
    `score` get i and j as positions in the sequence. The other options are `rr.attention`'s.

    Args:
        q: [tokens, heads, head size], f16 or bf16.
        k_pages: [pages, page size, kv_heads, head size], of q's type or fp8.
        v_pages: As k_pages, and may have another head size.
        page_table: [sequences, pages of each], int32.
        lengths: [sequences], int32: the keys of each.
        query_starts: [sequences + 1], int32. Without it, each sequence has one query.
        k_scale: What the stored keys are multiplied by: a number, or an array with one element
            or with one for each of the kv_heads. Likewise `v_scale`.
    """
    options = traced.options(True, True, window, return_lse)
    array, function = (None, mask) if callable(mask) else (mask, None)
    tables = page_table, lengths, query_starts
    args = q, k_pages, v_pages, scale, array, sinks, *tables, k_scale, v_scale
    return _call(args, options, function, score, out, arch, stream)


def run(args: tuple[Any, ...], outs: tuple[Any, ...], options: Any, arch: str | None) -> Any:
    return dispatcher(options, arch).run(args, outs)


def dispatcher(options: Any, arch: str | None, opened: Any = None) -> Dispatcher:
    try:
        return _dispatcher(options, arch, opened)
    except TypeError:
        raise Error("arch must be a name such as 'gfx942'") from None


def _call(
    args: tuple[Any, ...], options: Any, mask: Any, score: Any, out: Any, arch: Any, stream: Any
) -> Any:
    if isinstance(args[0], Value) or isinstance(args[1], Value) or isinstance(args[2], Value):
        return _inlined(args, options, mask, score, (out, arch, stream))
    outs = as_tuple(out)
    if not autograd.is_watched((*args, *outs)):
        return _run_now(args, outs, stream, options, mask, score, arch)
    if mask is None and score is None and stream is None:
        made = autograd.call_operator(("attention", options, arch), args, outs)
        return tuple(made) if options[-1] else made[0]
    return call_with_functions_or_a_stream(args, outs, stream, options, mask, score, arch)


def _run_now(
    args: tuple[Any, ...], outs: Any, stream: Any, options: Any, mask: Any, score: Any, arch: Any
) -> Any:
    opened = None
    if mask is not None or score is not None:
        opened, read = closures.opened(_ROLES, mask, score)
        args = (*args, *[None] * (len(Operands._fields) - len(args)), *read)
    launch = functools.partial(dispatcher(options, arch, opened).run, args, outs, stream)
    return autograd.with_no_backward(launch, args, outs)


@autograd.unrecorded
def call_with_functions_or_a_stream(*call: Any) -> Any:
    """No operator can take those, so such a call runs at once."""
    return _run_now(*call)


def _inlined(args: tuple[Any, ...], options: Any, mask: Any, score: Any, others: Any) -> Any:
    if any(each is not None for each in others):
        raise Error("out, arch and stream belong to a whole kernel; give them to the outer call")
    for role, function in (("mask", mask), ("score", score)):
        if function is not None:
            functions.check(role, function)
    return traced.attend(Operands(*args), Options(*options), mask, score)


@functools.lru_cache(maxsize=1024)
def _dispatcher(options: Any, arch: str | None, opened: closures.Closures | None) -> Dispatcher:
    chosen = Options(*options)

    def attend(*values: Any) -> Any:
        operands = Operands(*values[: len(Operands._fields)])
        if not isinstance(operands.q, Value):
            raise Error("q must be an array")
        tracer, graphs = operands.q._held.tracer, opened.graphs if opened else ()
        given = [graph and functools.partial(_as_value, graph, tracer) for graph in graphs]
        return traced.attend(operands, chosen, *given)

    def stated(args: tuple[Any, ...], outs: tuple[Any, ...]) -> Problem:
        return state(
            attend, args, outs, names=(opened.names if opened else Operands._fields)[: len(args)]
        )

    name = "paged_attention" if chosen.is_paged else "attention"
    return Dispatcher(stated, name, arch, bands.coarse)


def _as_value(graph: Node, tracer: TraceState, *positions: Value) -> Value:
    return Value(Term(graph, graph.dtype, (), tracer, graph.dtype.numpy))
