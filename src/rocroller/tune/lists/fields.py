"""Rules for the fields of a list. Each field is honoured, harmless, or refused with a reason.

A rule turns a field's text into values. Those are the client's options, and these:

    encoding_A ... encoding_D   the exact FP8 type, where a name says which
    stride_A ... stride_D       elements between the matrices of a batch
    shuffled_A, shuffled_B      rows in a block of a pre-shuffled operand, each of 16 bytes
    row_major, epilogue         as in a Gemm

A format may add its own, for its `complete` to settle.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any, NamedTuple

from rocroller.client import flag_readers as read
from rocroller.client import options as table
from rocroller.dtypes import FP8_TYPES, DType, dtype
from rocroller.errors import Error

Values = dict[str, Any]
Rule = Callable[[str], Values]

OFF = ("0", "false", "no", "none", "off", "")
_BLAS_TYPES = {"h": "f16", "s": "f32", "d": "f64", "i": "i32"}
_BLAS_TYPES |= {f"{name}_r": name for name in ("f16", "bf16", "f32", "f64", "i8", "i32", "bf6")}
_BLAS_TYPES |= {"f4_r": "fp4", "f6_r": "fp6", "f8_fnuz_r": "fp8_fnuz", "bf8_fnuz_r": "bf8_fnuz"}
_BLAS_TYPES |= dict.fromkeys(("f8_r", "f8_ocp_r"), "float8_e4m3fn")
_BLAS_TYPES |= dict.fromkeys(("bf8_r", "bf8_ocp_r"), "float8_e5m2")
_EITHER_ENCODING = ("fp8", "bf8")  # the client's names, which follow the chip


class Refused(Exception):
    """Says why a row cannot be tuned."""


class NotGemm(Exception):
    """Names the routine of a row that is no matrix product."""


class Dialect(NamedTuple):
    """One library's way to state a GEMM.

    `rules` are by a field's name in lower case, and a later one's values replace an earlier one's.
    `complete` adds the library's defaults, and whatever follows from several fields.
    """

    name: str
    rules: Mapping[str, Rule]
    complete: Callable[[Values], Values]

    def values(self, fields: Mapping[str, str], flags: Values) -> Values:
        """`flags` are the command line's, which hold where the row says nothing."""
        values = dict(flags)
        for name in (name for name in self.rules if name in fields):
            try:
                values |= self.rules[name](fields[name])
            except ValueError as wanted:
                raise Refused(f"{name} cannot be {fields[name]!r:.40}; give {wanted}") from None
            except Refused as reason:
                raise Refused(f"{name:.60} is {fields[name]!r:.40}, but {reason}") from None
        if unknown := [name for name in fields if name not in self.rules]:
            raise Refused(
                f"{unknown[0]!r:.40} is no field of {self.name} that is known here; "
                "remove it if it does not change the problem"
            )
        return self.complete(values)


class Row(NamedTuple):
    """`place` is a line's number, or other words that find the row in its file."""

    place: int | str
    dialect: Dialect
    fields: Mapping[str, str]


def each(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.lower().split(), rule)


def harmless(text: str) -> Values:
    return {}


def refused(reason: str, unless: Iterable[str] = OFF) -> Rule:
    def rule(text: str) -> Values:
        if text.lower() not in unless:
            raise Refused(reason)
        return {}

    return rule


def sets(name: str, reader: read.Reader) -> Rule:
    return lambda text: {name: reader(text)}


def option(name: str) -> Rule:
    """As the client reads its flag."""
    return lambda text: table.assigned(table.OPTIONS[name], text)


def choice(meanings: Mapping[str, Any]) -> read.Reader:
    return lambda text: meanings[read.one_of(*meanings)(text)]


def element_type(text: str) -> DType:
    """By its name here, in PyTorch or in BLAS."""
    with suppress(Error):
        return dtype(_BLAS_TYPES.get(text.lower(), text))
    raise ValueError("a real type, such as f32, f16, bf16, fp8 or i8")


@cache
def types(matrices: str) -> Rule:
    @lru_cache
    def rule(text: str) -> Values:
        found, encoding = element_type(text), None
        name = found.name.removesuffix("_fnuz")
        if found in FP8_TYPES and text.lower() not in _EITHER_ENCODING:
            encoding = found
        values: Values = {}
        for x in matrices:
            values |= option(f"type_{x}")(name) | {f"encoding_{x}": encoding}
        return values

    return rule


def matrix_type(values: Values, x: str) -> DType:
    """Of A, B, C or D, in the encoding that its row names."""
    return values.get(f"encoding_{x}") or dtype(values[f"type_{x}"])


def chip(text: str) -> Values:
    """Where a time was measured. That chip is tuned for, unless --arch names another."""
    return {"listed_arch": text.partition(":")[0].lower()}


def require(values: Values, *names: str) -> None:
    if missing := [name for name in names if name not in values]:
        way_out = "" if missing[0] in "MNK" else f"; add it, or give --{missing[0]}"
        raise Refused(f"{missing[0]} is missing{way_out}")
