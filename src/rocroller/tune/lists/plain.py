"""A user's own table: M, N and K, the client's flags as further columns, and any labels."""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import suppress

from rocroller.client import options as table
from rocroller.client import scales
from rocroller.client.options import PROBLEM, TYPES
from rocroller.tune.lists import blas
from rocroller.tune.lists.fields import (
    Dialect,
    Refused,
    Rule,
    Values,
    each,
    element_type,
    option,
    refused,
    require,
    types,
)

_SHORTHANDS: dict[str, Rule] = {
    "precision": types("ABCD"),
    **each("dtype type", types("AB")),
    "out": types("CD"),
    **{f"{x.lower()}_type": types(x) for x in "ABCD"},
    **each("b batch batch_count", blas.RULES["batch"]),
}
_RULE_OF_OPTION = {f"type_{x}": types(x) for x in "ABCD"} | {"batch": blas.RULES["batch"]}
_WIDE_TYPES = ("half", "bf16", "float", "double")
_OF_A_PROBLEM = re.compile(
    r"dtype|data.?type|precision|bias|scale|activation|epilog|quant|stride|batch|shuffle|swizzle"
    r"|spars|layout|major|transp|grouped|(^|[ _])(act|trans|groups?|experts?|ld.?)($|[ _])"
)
_NOT_A_LABEL = "that column is unknown, and may change the problem; rename or remove it"


def dialect(columns: Iterable[str]) -> tuple[Dialect, list[str]]:
    """Also gives the columns that are taken for labels."""
    rules = dict(_SHORTHANDS)
    labels = []
    for name in (name for name in columns if name not in _SHORTHANDS):
        found = table.find(name.replace(" ", ""))
        if found and found.group in (PROBLEM, TYPES):
            rules[name] = _RULE_OF_OPTION.get(found.name) or option(found.name)
        elif _OF_A_PROBLEM.search(name):
            rules[name] = refused(_NOT_A_LABEL)
        else:
            rules[name] = _label
            labels.append(name)
    return Dialect("a list of shapes", rules, _complete), labels


def _label(text: str) -> Values:
    """Whatever its column is called, the name of a type is no label."""
    with suppress(ValueError):
        if len(text) > 1 and element_type(text):  # BLAS has types of one letter
            raise Refused(_NOT_A_LABEL)
    return {}


def _complete(values: Values) -> Values:
    """If a row names only the inputs' type, the output has the type that `rr.matmul` gives it."""
    require(values, "M", "N", "K")
    row_names_a = "encoding_A" in values  # which only a column sets
    if row_names_a and not {"type_C", "type_D"} & values.keys():
        return values | types("CD")(_output(values))
    return values


def _output(values: Values) -> str:
    inputs = [values.get(f"type_{x}") for x in "AB"]
    if inputs == ["int8", "int8"] and not scales.implied(values):
        return "int32"
    return next((name for name in _WIDE_TYPES if name in inputs), "bf16")
