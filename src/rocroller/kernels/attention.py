"""Attention: for prefill and for decode, with keys in one array or in pages.

A tile's rows are some queries of some heads that share their keys. Its loop keeps each row's
largest score, and the sums of its weights and of its weighted values, both relative to that.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rocroller.command import Attention, Tensor
from rocroller.command.tensor import size
from rocroller.dtypes import f32
from rocroller.expr import Int, ceil_div, less, maximum, minimum, select
from rocroller.kernels.scores import cheapened, is_capped, value_at
from rocroller.program import build
from rocroller.program.build import Builder, Tile, apply, dot, full, iota, load, reduce, where
from rocroller.program.ir import Program
from rocroller.program.values import Span, Window

DEPTH_STEP = 16  # a head's size is padded to a multiple of it
_LOG2_E = math.log2(math.e)
_LOWEST = float(np.finfo(np.float32).min)  # finite, so that a row with no key has no ∞ - ∞


class _Rows(NamedTuple):
    """An item's queries. Query i is aligned with key `i + shift`."""

    b: Int
    kv: Int
    h: Span
    i: Span
    length: Int
    shift: Int


def program(command: Attention, tile_i: int, tile_j: int, tile_h: int) -> Program:
    builder, dtype = Builder(), command.q.dtype
    b, kv, h, i, length, shift = _rows(builder, command, tile_i, tile_h)
    d, e = (
        Span(axis, ceil_div(depth, DEPTH_STEP) * DEPTH_STEP, 0, depth)
        for axis, depth in zip("de", command.depths, strict=True)
    )
    at: dict[str, Any] = {"b": b, "kv": kv, "h": h, "i": i, "d": d, "e": e}
    aligned = iota(i) + shift
    positions = {**at, "i": aligned} if command.pages else at
    query, gain = load(_window(command.q, at)), _gain(command, positions)
    score, unit = command.score and cheapened(command.score, command.scale), 1 if gain else _LOG2_E

    def relative(x: Tile, top: Tile) -> Tile:
        return apply("exp2", x - top if gain else (x - top) * unit)

    def step(j: Span, top: Tile, total: Tile, o: Tile) -> list[Tile]:
        keys = {**at, "j": j}
        if pages := command.pages:
            page = load(build.window(pages.table, b, j // pages.slots))
            keys |= {"page": page, "slot": j % pages.slots}
        k, v = (load(_window(each, keys)).astype(dtype) for each in (command.k, command.v))
        s = dot(query, k, d, full(0, f32))
        # An array can be read in wide pieces up to its own end. What is past the loop's is masked.
        of_scores = {**positions, "j": replace(j, limit=size("j"))}
        if score:
            s = value_at(score, of_scores, s)
        if command.mask:
            s = where(value_at(command.mask, of_scores), s, -math.inf)
        if j.edge:
            s = _within_reach(command, s, j, aligned)
        largest = reduce("fmax", s, j)
        new = apply("fmax", top, largest * gain if gain else largest)
        p = apply("exp2", apply("fma", s, gain, apply("neg", new))) if gain else relative(s, new)
        fade = relative(top, new)
        total = apply("fma", total, fade, reduce("add", p, j))
        return [new, total, dot(p.astype(dtype), v, j, o * fade)]

    def merge(x: Sequence[Tile], y: Sequence[Tile]) -> list[Tile]:
        new = apply("fmax", x[0], y[0])
        fade_x, fade_y = relative(x[0], new), relative(y[0], new)
        return [new, *(a * fade_x + b * fade_y for a, b in zip(x[1:], y[1:], strict=True))]

    init = full(_LOWEST, f32, h, i), full(0, f32, h, i), full(0, f32, h, i, e)
    reach = _reach(command, i, length, shift, tile_j)
    top, total, o = builder.loop(step, init, "j", tile_j, merge=merge, **reach)
    factor = value_at(command.out_scale, positions) if command.out_scale else None
    if command.sinks:
        sink = value_at(command.sinks, positions) * (_LOG2_E / unit)
        new = apply("fmax", top, sink)
        fade = relative(top, new)
        top, total = new, apply("fma", total, fade, relative(sink, new))
        factor = factor * fade if factor else fade
    inverse = where(total > 0, apply("rcp", total), 0)
    result = o * (inverse * factor if factor else inverse)
    builder.store(_window(command.out, at), result.astype(command.out.dtype))
    if command.lse:
        builder.store(
            _window(command.lse, at), apply("fma", top, unit / _LOG2_E, apply("log", total))
        )
    return builder.finish()


def _gain(command: Attention, positions: dict[str, Any]) -> Tile | None:
    """What takes scores to base 2 in the fma before their exponential, after their maximum.

    A function's scores may be so large that this overflows, unless they are capped.
    """
    if not command.score:
        return value_at(command.scale, positions) * _LOG2_E
    return full(_LOG2_E, f32) if is_capped(command.score) else None


def _rows(builder: Builder, command: Attention, tile_i: int, tile_h: int) -> _Rows:
    """Late queries come first, since under a causal mask they have the most keys."""
    pages, kv_heads = command.pages, maximum(size("kv"), 1)
    starts = pages.query_starts if pages else None
    group = size("h") // kv_heads
    tiles = maximum(ceil_div(group, tile_h), 1)
    if starts:
        counts = {"head": kv_heads * tiles, "block": size("i") // tile_i + size("start")}
    else:
        blocks = 1 if pages else ceil_div(size("i"), tile_i)
        counts = {"head": size("b") * kv_heads * tiles, "block": blocks}
    head, block = builder.numbered_items(**counts)
    block = maximum(counts["block"] - 1 - block, 0) if counts["block"] != 1 else 0
    b, kv = head // tiles // kv_heads, head // tiles % kv_heads
    h = Span("h", tile_h, kv * group + head % tiles * tile_h, kv * group + group)
    if not pages:
        i = Span("i", tile_i, block * tile_i, size("i"))
        return _Rows(b, kv, h, i, size("j"), _shift(command, b))
    first, end = b, b + 1
    if starts:
        # The queries after the last sequence's are one more sequence, which has no key.
        b = build.holder(starts, tile_i, block)
        first = select(less(0, b), _clamped(starts, b, size("i")), 0)
        end = select(less(b, size("b")), _clamped(starts, b + 1, size("i")), size("i"))
        first += maximum(block - b - first // tile_i, 0) * tile_i
    length = select(less(first, end), _clamped(pages.lengths, b, size("j")), 0)
    return _Rows(b, kv, h, Span("i", tile_i, first, end), length, length - end)


def _shift(command: Attention, b: Int) -> Int:
    """One from memory is clamped where a further step changes nothing that a query sees."""
    if not command.shift:
        return size("j") - size("i")
    return _clamped(command.shift, b, size("j") + command.window, 0 - size("i") - command.window)


def _clamped(tensor: Tensor, point: Int, most: Int, least: Int = 0) -> Int:
    return minimum(maximum(build.index(build.window(tensor, point)), least), most)


def _reach(command: Attention, i: Span, length: Int, shift: Int, tile_j: int) -> dict[str, Any]:
    """The keys that any of a tile's queries sees, and those that all of them do."""
    earliest, latest = i.start + shift, minimum(i.stop, i.limit) - 1 + shift
    reach: dict[str, Any] = {"stop": length, "plain_until": length}
    if ahead := 1 if command.causal else command.window:
        reach["stop"] = minimum(length, latest + ahead)
        reach["plain_until"] = minimum(length, earliest + ahead)
    if command.window:
        # A page that the window has left may hold anything, so the loop must not start in it.
        step = math.gcd(tile_j, command.pages.slots) if command.pages else tile_j
        reach["first"] = maximum(earliest + 1 - command.window, 0) // step * step
        reach["plain_from"] = latest + 1 - command.window
    return reach


def _within_reach(command: Attention, s: Tile, j: Span, aligned: Tile) -> Tile:
    stop = build.integer(j.limit)
    if ahead := 1 if command.causal else command.window:
        stop = apply("minimum", stop, aligned + ahead)
    s = where(iota(j) < stop, s, -math.inf)
    return where(iota(j) > aligned - command.window, s, -math.inf) if command.window else s


def _window(tensor: Tensor, at: dict[str, Any]) -> Window:
    return build.window(tensor, *(at[axis] for axis in tensor.axes))
