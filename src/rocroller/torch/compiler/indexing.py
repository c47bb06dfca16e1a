"""Positions in tensors, as linear functions of a kernel's loop variables.

A view only rewrites such a position. Where that is not linear, as when a reshape divides it, the
variable at fault is refined into others for which it is, and the kernel is stated again.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from rocroller.command import Node
from rocroller.torch.compiler.sizes import Size, at_most, quotient, tidy, typical

STORED, REDUCED = 0, 1  # what a variable's name starts with


class LoopVariable(NamedTuple):
    """Runs from 0 to its extent. Those of one dimension sort by name, the slowest first."""

    name: tuple[int, ...]
    extent: Size

    @property
    def is_reduced(self) -> bool:
        return self.name[0] == REDUCED

    def part(self, number: int, extent: Size) -> Affine:
        return counted((*self.name, number), extent)


class Lookup(NamedTuple):
    """An i32 that a kernel computes. Outside 0 to its extent, nothing is read or written."""

    position: Node
    extent: Size


class Refinement(Exception):
    """State the kernel again, once for each of the `portions`, with that in place of `variable`."""

    def __init__(self, variable: LoopVariable, *portions: Affine) -> None:
        self.variable, self.portions = variable, portions


class NotLinear(Exception):
    """No refinement helps."""


@dataclass(frozen=True)
class Affine:
    """`offset`, plus each term times its coefficient."""

    terms: tuple[tuple[LoopVariable | Lookup, Size], ...] = ()
    offset: Size = 0

    def __add__(self, other: Affine | Size) -> Affine:
        if not isinstance(other, Affine):
            return Affine(self.terms, tidy(self.offset + other))
        sums = dict(self.terms)
        for term, factor in other.terms:
            sums[term] = tidy(sums.get(term, 0) + factor)
        terms = sorted((pair for pair in sums.items() if pair[1] != 0), key=_order)
        return Affine(tuple(terms), tidy(self.offset + other.offset))

    def __mul__(self, factor: Size) -> Affine:
        if factor == 0:
            return Affine()
        terms = tuple((term, tidy(own * factor)) for term, own in self.terms)
        return Affine(terms, tidy(self.offset * factor))

    def coefficient(self, variable: LoopVariable | None) -> Size:
        return next((factor for term, factor in self.terms if term == variable), 0)

    def substituted(self, others: Mapping[Any, Affine]) -> Affine:
        """With each of these in place of its variable, and so on within them."""
        result = Affine((), self.offset)
        for term, factor in self.terms:
            other = others[term].substituted(others) if term in others else Affine(((term, 1),))
            result += other * factor
        return result

    @property
    def variables(self) -> list[LoopVariable]:
        return [term for term, _ in self.terms if isinstance(term, LoopVariable)]

    @property
    def lookups(self) -> list[tuple[Lookup, Size]]:
        return [(term, factor) for term, factor in self.terms if isinstance(term, Lookup)]

    @property
    def last(self) -> Size:
        """Its value where every term has its last one."""
        return tidy(self.offset + sum((term.extent - 1) * factor for term, factor in self.terms))

    def lies_within(self, start: Size, stop: Size) -> bool:
        rises = all(at_most(0, factor) for _, factor in self.terms)
        return rises and at_most(start, self.offset) and at_most(self.last + 1, stop)

    def divided(self, divisor: Size) -> tuple[Affine, Affine]:
        """The quotient and the remainder."""
        whole, rest = _divided(self.offset, divisor)
        for term, factor in self.terms:
            if (times := quotient(factor, divisor)) is not None:
                whole += Affine(((term, times),))
            else:
                rest += Affine(((term, factor),))
        if rest.lies_within(0, divisor):
            return whole, rest
        for variable in rest.variables:
            inner = quotient(divisor, rest.coefficient(variable))
            outer = None if inner is None else quotient(variable.extent, inner)
            if outer not in (None, 1):
                raise Refinement(
                    variable, variable.part(0, outer) * inner + variable.part(1, inner)
                )
        raise NotLinear

    def is_below(self, boundary: Size) -> bool:
        """The same for all values of its variables, one of which is cut in two if need be."""
        if self.lies_within(0, boundary):
            return True
        if self.lies_within(boundary, self.last + 1):
            return False
        for variable in self.variables:
            before = quotient(tidy(boundary - self.offset), self.coefficient(variable))
            if before is None or variable.is_reduced:
                continue
            after = tidy(variable.extent - before)
            if at_most(1, before) and at_most(1, after):
                raise Refinement(
                    variable, variable.part(0, before), variable.part(1, after) + before
                )
        raise NotLinear


Coordinates: TypeAlias = tuple[Affine, ...]  # one for each dimension of a tensor


def counted(name: tuple[int, ...], extent: Size) -> Affine:
    """A new variable, unless it could only be 0."""
    return Affine() if extent == 1 else Affine(((LoopVariable(name, extent), 1),))


def weighted(at: Iterable[Affine], strides: Iterable[Size]) -> Affine:
    return sum((each * stride for each, stride in zip(at, strides, strict=True)), Affine())


def replaced(at: Sequence[Affine], dim: int, *others: Affine) -> Coordinates:
    return (*at[:dim], *others, *at[dim + 1 :])


def by_stride(address: Affine, variables: Iterable[LoopVariable]) -> list[LoopVariable]:
    """The slowest in memory first. One that has no stride there comes before all."""
    strides = {variable: typical(address.coefficient(variable)) for variable in variables}
    return sorted(strides, key=lambda variable: (strides[variable] != 0, -strides[variable]))


def _divided(offset: Size, divisor: Size) -> tuple[Affine, Affine]:
    if isinstance(offset, int) and isinstance(divisor, int):
        return Affine((), offset // divisor), Affine((), offset % divisor)
    whole = quotient(offset, divisor)
    return (Affine(), Affine((), offset)) if whole is None else (Affine((), whole), Affine())


def _order(pair: tuple[LoopVariable | Lookup, Size]) -> tuple[int, ...]:
    return pair[0].name if isinstance(pair[0], LoopVariable) else (REDUCED + 1,)
