"""Reading attention's mask from the operators that make it.

Models build a causal mask as an array, by comparing positions. A kernel that knows as much passes
over whole blocks of keys, such as the unused end of a static cache, and reads no array for them.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rocroller.command import Node
from rocroller.command.shorthand import known
from rocroller.dtypes import bool_, f32, i32, i64
from rocroller.torch.compiler import elements
from rocroller.torch.compiler.elements import apply, cast, variables_of
from rocroller.torch.compiler.indexing import Affine, Coordinates
from rocroller.torch.compiler.nests import Nest
from rocroller.torch.compiler.sizes import Size, at_most, tidy
from rocroller.torch.compiler.storing import Storer
from rocroller.torch.compiler.values import LazyTensor, Strided

_WIDEST_WINDOW = 2**24


class Masking(NamedTuple):
    """What `Attention` takes. `array` has bools, or floats to add, for all that the rest omits."""

    is_causal: bool = False
    window: int = 0
    shift: Strided | None = None
    array: Strided | None = None


class _Sum(NamedTuple):
    """An integer: a position, and other terms that each count so many times."""

    index: Affine  # type: ignore[assignment]
    others: frozenset[tuple[Node, int]]


def masking_of(
    storer: Storer, mask: LazyTensor | None, is_causal: bool, shape: Sequence[Size]
) -> Masking:
    """`shape` is that of the scores. PyTorch's `is_causal` aligns the first query and key."""
    stated = mask and _as_a_test(mask, shape)
    _, _, i, j = at = stated[0] if stated else Nest({}).over(shape)
    tests = [apply("le", *(elements.position(x, i64) for x in (j, i)))] if is_causal else []
    array = None
    if stated:
        tests += _conjuncts(stated[1])
    elif mask:
        array, missing = storer.strided(mask), len(shape) - mask.rank
        array = array._replace(
            shape=(1,) * missing + array.shape, strides=(0,) * missing + array.strides
        )
    # Each is how far past its query a key may lie, or with the other sign how far before it.
    ahead, behind = ({x: _limit(x, at, sign) for x in tests} for sign in (1, -1))
    causal, shift = next(((x, limit) for x, limit in ahead.items() if limit), (None, None))
    windows = {x: _window(shift, limit) for x, limit in behind.items() if shift and limit}
    narrow, window = next(((x, n) for x, n in windows.items() if n), (None, 0))
    if others := [x for x in tests if x not in (causal, narrow, elements.TRUE)]:
        array = storer.holding(elements.combined("and", others), at, shape, "mask")
    if shift is None:
        return Masking(array=array)
    usual = tidy(shape[3] - shape[2])
    if not (shift.others or shift.index.terms):
        if not window and at_most(shape[3] - 1, shift.index.offset):
            return Masking(array=array)
        if shift.index.offset == usual:
            return Masking(True, window, None, array)
    stored = storer.holding(
        cast(elements.saturated(_value(shift)), i32), at[:1], shape[:1], "shift"
    )
    return Masking(True, window, stored, array)


def _as_a_test(mask: LazyTensor, shape: Sequence[Size]) -> tuple[Coordinates, Node] | None:
    """Whether a query sees a key, if that is all the mask says and it is not yet in memory."""
    if mask.in_memory or not (probe := Nest.plain_element(mask, shape)):
        return None
    at, element = probe[0], _unconverted(probe[1])
    if element.dtype is bool_:
        return at, element
    if element.op == "select":
        test, *choices = element.args
        added = [known(_unconverted(each)) for each in choices]
        if added in ([0, -math.inf], [-math.inf, 0]):
            return at, test if added[0] == 0 else apply("not", test)
    return None


def _unconverted(x: Node) -> Node:
    """Zero and infinity are the same in every type of float."""
    while x.op == "convert" and x.dtype.wide is x.args[0].dtype.wide is f32:
        x = x.args[0]
    return x


def _conjuncts(test: Node) -> Iterator[Node]:
    if test.op == "and":
        for each in test.args:
            yield from _conjuncts(each)
    else:
        yield test


def _limit(test: Node, at: Coordinates, sign: int) -> _Sum | None:
    """What `sign * (j - i)` may be at most, if the test says just that."""
    is_negated = test.op == "not"
    test = test.args[0] if is_negated else test
    if test.op not in ("lt", "le") or test.args[0].dtype is not i64:
        return None
    small, large = test.args[:: -1 if is_negated else 1]
    is_strict = (test.op == "lt") != is_negated
    index, counts = at[3] * sign + at[2] * -sign + -int(is_strict), Counter[Node]()
    for term, factor in (*_terms(large, 1), *_terms(small, -1)):
        if term.op == "position":
            index += term.source * factor
        else:
            counts[term] += factor
    others = frozenset((term, factor) for term, factor in counts.items() if factor)
    varying = variables_of(term for term, _ in others).union(index.variables)
    is_plain = all(abs(factor) == 1 for _, factor in others) and len(others) < 2
    return _Sum(index, others) if is_plain and varying <= set(at[0].variables) else None


def _terms(x: Node, factor: int) -> Iterator[tuple[Node, int]]:
    if x.op in ("add", "sub"):
        yield from _terms(x.args[0], factor)
        yield from _terms(x.args[1], factor if x.op == "add" else -factor)
    else:
        yield x, factor


def _window(ahead: _Sum, behind: _Sum) -> int:
    """The keys between the two limits, if those move together."""
    between = ahead.index + behind.index + 1
    cancel = ahead.others == {(term, -factor) for term, factor in behind.others}
    is_fixed = cancel and not between.terms and isinstance(between.offset, int)
    return between.offset if is_fixed and 0 < between.offset <= _WIDEST_WINDOW else 0


def _value(total: _Sum) -> Node:
    value = elements.position(total.index, i64)
    for term, factor in total.others:
        value = apply("add" if factor > 0 else "sub", value, term)
    return value
