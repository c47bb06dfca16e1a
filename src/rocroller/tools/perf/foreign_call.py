"""A suite's recipe for launching a foreign GEMM: formulas for its grid and its arguments."""

from __future__ import annotations

import ast
import math
import operator
import os
import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import numpy as np

from rocroller import files
from rocroller.errors import Error, UnsupportedError
from rocroller.runtime import ForeignLauncher

MAX_FORMULA, MAX_ARGUMENT_BYTES, MAX_SCRATCH_BYTES = 200, 4096, 2**30

_REQUIRED, _OPTIONAL = {"code_object", "grid", "block", "args"}, {"kernel", "bytes", "dynamic_lds"}
_TYPES = {"i32": np.int32, "u32": np.uint32, "i64": np.int64, "u64": np.uint64}
_FLOATS = {"f16": np.float16, "f32": np.float32, "f64": np.float64}
_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_FUNCTIONS = {"ceil": math.ceil, "floor": math.floor, "min": min, "max": max}


class ForeignCall:
    def __init__(self, recipe: Mapping[str, Any]) -> None:
        keys = recipe.keys() - {"folder"}
        if odd := (_REQUIRED - keys) or (keys - _REQUIRED - _OPTIONAL):
            verb = "needs" if odd <= _REQUIRED else "has no"
            raise Error(f"a guidepost {verb} key {min(odd)!r:.60}")
        path = os.path.expandvars(str(recipe["code_object"]).replace("\0", ""))
        if unset := re.search(r"\$\{?(\w+)", path):
            raise UnsupportedError(f"set {unset[1]} to find {path}")
        data = files.read_bytes(recipe["folder"] / os.path.expanduser(path))
        self.kernel = ForeignLauncher(data, str(recipe["kernel"]) if "kernel" in recipe else None)
        self._recipe = recipe

    def geometry(self, values: Mapping[str, float]) -> tuple[Any, Any, int]:
        """The grid, the block and the dynamic LDS."""
        listed = (self._recipe[key] for key in ("grid", "block"))
        sizes = [[_whole(f, values) for f in (x if isinstance(x, list) else [x])] for x in listed]
        if not all(1 <= len(each) <= 3 and 0 < min(each) <= max(each) < 2**32 for each in sizes):
            raise Error(f"a guidepost's grid and block are one to three sizes each, not {sizes}")
        grid, block = ((*each, 1, 1)[:3] for each in sizes)
        if (lds := _whole(self._recipe.get("dynamic_lds", 0), values)) < 0:
            raise Error(f"a guidepost's dynamic_lds cannot be {lds}")
        return grid, block, lds

    def arguments(self, values: Mapping[str, float], tensors: Mapping[str, Any]) -> list[Any]:
        """As `emulator.run` takes them. A mapping gives byte offsets, with zeros between."""
        given = self._recipe["args"]
        if isinstance(given, list):
            return [_argument(word, values, tensors) for word in given]
        size = _whole(self._recipe.get("bytes", 0), values)
        if not isinstance(given, dict) or not all(isinstance(offset, int) for offset in given):
            raise Error("a guidepost's args are a list, or values by their byte offsets")
        args, end = [], 0
        for offset in sorted(given):
            argument = _argument(given[offset], values, tensors)
            width = argument.itemsize if isinstance(argument, np.generic) else 8
            if offset < end or offset % width or max(offset, size) > MAX_ARGUMENT_BYTES:
                raise Error(f"the argument at {offset} overlaps, is misaligned or is past 4 KiB")
            args += [bytes(offset - end), argument]
            end = offset + width
        args.append(bytes(max(size - end, 0)))
        return [each for each in args if not isinstance(each, bytes) or each]


def _argument(word: Any, values: Mapping[str, float], tensors: Mapping[str, Any]) -> Any:
    if isinstance(word, dict) and len(word) == 1:  # YAML's reading of `f32: alpha` without quotes
        word = "{}: {}".format(*next(iter(word.items())))
    if word is None or str(word) in tensors:
        return np.uint64(0) if word is None else tensors[word]
    kind, _, formula = (part.strip() for part in str(word).rpartition(":"))
    kind = kind.lower() or "i32"
    try:
        if kind in _FLOATS:
            return _FLOATS[kind](float(_evaluate(formula, values)))
        number = _whole(formula, values)
        if kind == "zeros" and 0 < number <= MAX_SCRATCH_BYTES:
            return np.zeros(number, np.uint8)
        return _TYPES[kind](number)
    except (KeyError, OverflowError):
        kinds = ", ".join([*_TYPES, *_FLOATS, "zeros"])
        raise Error(f"the argument {word!r:.60} does not fit, or is none of {kinds}") from None


def _whole(formula: Any, values: Mapping[str, float]) -> int:
    number = _evaluate(str(formula), values)
    if number.denominator != 1:
        raise Error(f"{formula} is {number} for this problem; use ceil(), or other sizes")
    return int(number)


def _evaluate(formula: str, values: Mapping[str, float]) -> Fraction:
    def value(node: ast.expr) -> Fraction:
        match node:
            case ast.Constant(int() | float() as number):
                return Fraction(number)
            case ast.Name(name):
                return Fraction(values[name])
            case ast.UnaryOp(ast.USub(), operand):
                return -value(operand)
            case ast.BinOp(left, op, right):
                return Fraction(_OPERATORS[type(op)](value(left), value(right)))
            case ast.Call(ast.Name(name), args, []):
                function: Any = _FUNCTIONS[name]
                return Fraction(function(*map(value, args)))
        raise ValueError

    try:
        if len(formula) > MAX_FORMULA:
            raise ValueError
        return value(ast.parse(formula.strip(), mode="eval").body)
    except (SyntaxError, ValueError, TypeError, KeyError, ArithmeticError):
        names = ", ".join([*values, *_FUNCTIONS])
        raise Error(f"cannot work out {formula!r:.60}; use + - * / // % and {names}") from None
