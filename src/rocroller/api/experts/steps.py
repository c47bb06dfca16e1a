"""The kernels of a layer of experts. All but the sort are ordinary traced functions."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rocroller.api import bands
from rocroller.api.arguments import parts_of
from rocroller.api.dispatch import Dispatcher
from rocroller.api.experts import activations
from rocroller.api.experts.grouped import grouped_matmul
from rocroller.api.language import gathers
from rocroller.api.language.functions import where
from rocroller.api.language.terms import Term
from rocroller.api.language.value import Value
from rocroller.api.problem import Problem, problem_of, state
from rocroller.api.quantize import quantize
from rocroller.api.signature import Signature
from rocroller.command import Command, Tensor, node
from rocroller.dtypes import DType, f32, i32
from rocroller.kernels.sorting import NO_SLOT, Sorting, chunk_count

QUANTIZED_BLOCK = (1, 128)  # of activations that meet block-scaled FP8 weights


@functools.lru_cache(maxsize=256)
def sorting(experts: int, choices: int, arch: str, only_counts: bool = False) -> Dispatcher:
    """From the flat expert numbers, and any counts, to the counts or to (ends, slots, sources)."""

    def stated(args: tuple[Any, ...], outs: tuple[Any, ...]) -> Problem:
        arguments = [parts_of(each, "experts") for each in args]
        view = arguments[0]["data"].view
        keys = Tensor("experts", view.dtype, ("p",), "p", view.dtype.bits // 8)
        chunks = chunk_count(view.shape[0])
        counts = _indices("counts", "g", "c") if chunks > 1 else None
        written = _indices("ends", "g"), _indices("slots", "p"), _indices("sources", "p")
        command = Sorting(keys, counts) if only_counts else Sorting(keys, counts, *written, choices)
        sizes = (("g", experts), ("c", chunks))
        return problem_of(command, replace(Signature.of_command(command), fixed=sizes), arguments)

    return Dispatcher(stated, "moe_count" if only_counts else "moe_sort", arch, bands.coarse)


@functools.lru_cache(maxsize=1024)
def first_product(activation: activations.Activation, dtype: DType, arch: str) -> Dispatcher:
    """The hidden values in sorted order. In an FP8 type, they are quantised."""

    def hidden(x: Value, sources: Value, ends: Value, *others: Any) -> Any:
        w_in, w_up, bias_in, bias_up = others[:4]
        gate, up = (
            grouped_matmul(x[sources], w.mT, ends, bias, out_dtype=f32)
            for w, bias in zip(_halves(w_in, w_up), _halves(bias_in, bias_up), strict=True)
        )
        result = activations.applied(activation, gate, up)
        if dtype.bits > 8:
            return result.astype(dtype)
        return quantize(result, dtype, block=QUANTIZED_BLOCK)

    names = (*activations.OPERANDS, *activations.numbers_of(activation))
    return _product(hidden, names, "moe_in", arch)


@functools.lru_cache(maxsize=256)
def second_product(dtype: DType, arch: str) -> Dispatcher:
    """Each pair's result, in sorted order."""

    def results(hidden: Value, w_out: Value, ends: Value, bias_out: Value | None) -> Value:
        return grouped_matmul(hidden, w_out.mT, ends, bias_out, out_dtype=dtype)

    return _product(results, None, "moe_out", arch)


@functools.lru_cache(maxsize=256)
def weighted_sum(arch: str) -> Dispatcher:
    """Each token's results, added in the order of its choices."""

    def total(y: Value, slots: Value, weights: Value) -> Value:
        def term(choice: int) -> Value:
            slot, weight = _column(slots, choice), _column(weights, choice).astype(f32)
            return where(slot[..., None] == NO_SLOT, 0.0, weight[..., None]) * y[slot].astype(f32)

        terms = map(term, range(slots._term.shape[-1]))
        return functools.reduce(operator.add, terms).astype(y.dtype)

    return Dispatcher(functools.partial(state, total), "moe_sum", arch, bands.coarse)


def _indices(name: str, *axes: str) -> Tensor:
    return Tensor(name, i32, axes, axes[-1], i32.bits // 8)


def _halves(both: Any, up: Any) -> tuple[Any, Any]:
    if both is None or up is not None:
        return both, up
    half = both._term.shape[1] // 2
    return both[:, :half], both[:, half:]


def _product(
    function: Callable[..., Any], names: tuple[str, ...] | None, name: str, arch: str
) -> Dispatcher:
    """No step reads the rows after the last group, so they are left unwritten."""

    def stated(args: tuple[Any, ...], outs: tuple[Any, ...]) -> Problem:
        problem = state(function, args, outs, names=names)
        command = problem.command
        assert isinstance(command, Command) and command.groups
        unfilled = replace(command.groups, fills=False)
        return problem._replace(command=replace(command, groups=unfilled))

    return Dispatcher(stated, name, arch, bands.coarse)


def _column(table: Value, at: int) -> Value:
    """`table[..., at]` as a look-up. As slices, each column would be an argument of the kernel."""
    whole = table._term
    position = Term(node.constant(at, i32), i32, (), whole.tracer, i32.numpy)
    return Value(gathers.at_positions(whole, position, -1).rearranged(range(table.ndim - 1)))
