"""Readers for the values of flags and YAML keys. Each raises ValueError(what it wants)."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from rocroller.dtypes import dtype
from rocroller.errors import Error

Reader = Callable[[Any], Any]

_TRUTHS = dict.fromkeys(("true", "on", "yes", "enable", "1", "t", "y"), True)
_TRUTHS |= dict.fromkeys(("false", "off", "no", "disable", "0", "f", "n"), False)
# The original's names. Which encoding fp8 and bf8 are depends on the chip.
TYPE_NAMES = {"f32": "float", "f16": "half", "f64": "double", "i8": "int8", "i32": "int32"}
TYPE_NAMES |= {"u8": "uint8", "i4": "int4", "u4": "uint4"}
TYPE_NAMES |= {name: name for name in ("bf16", "fp8", "bf8", "fp6", "bf6", "fp4")}


def boolean(value: Any) -> bool:
    if (truth := _TRUTHS.get(str(value).strip().lower())) is None:
        raise ValueError("True or False")
    return truth


def whole(low: int, high: int) -> Reader:
    def read(value: Any) -> int:
        if re.fullmatch(r"[+-]?\d{1,20}", text := str(value).strip()) and low <= int(text) <= high:
            return int(text)
        raise ValueError(f"a whole number from {low} to {high}")

    return read


def number(value: Any) -> float:
    try:
        return float(str(value))
    except ValueError:
        raise ValueError("a number") from None


def text(value: Any) -> str:
    if not str(value):
        raise ValueError("a value that is not empty")
    return str(value)


def one_of(*choices: str, true: str = "", false: str = "") -> Reader:
    """A choice in any letter case. If it used to be a boolean, `true` and `false` say which."""

    def read(value: Any) -> str:
        word = str(value).strip().lower()
        if true and word in _TRUTHS:
            return true if _TRUTHS[word] else false
        for choice in choices:
            if choice.lower() == word:
                return choice
        raise ValueError(f"one of {', '.join(choices)}")

    return read


def element_type(*allowed: str) -> Reader:
    """One of these words in any letter case, or any other name of a type that is among them."""
    words = {word.lower(): word for word in allowed}

    def read(value: Any) -> str:
        name = words.get(str(value).strip().lower())
        with suppress(Error):
            name = name or TYPE_NAMES.get(dtype(str(value)).name)
        if name not in allowed:
            raise ValueError(f"one of {', '.join(allowed)}")
        return name

    return read


def numbers(form: str, low: int, *lengths: int, high: int = 2**20) -> Reader:
    """Whole numbers as `form` shows them, such as MxNxK, or as a YAML list or mapping."""

    def read(value: Any) -> tuple[int, ...]:
        parts = list(value.values()) if isinstance(value, dict) else value
        parts = parts if isinstance(parts, list | tuple) else re.split(r"[xX,/]", str(value))
        try:
            found = tuple(map(whole(low, high), parts))
        except ValueError:
            found = ()
        if len(found) not in lengths:
            raise ValueError(f"{form}, each from {low} to {high}")
        return found

    return read


def letters(allowed: str) -> Reader:
    def read(value: Any) -> str:
        if set(found := str(value).strip().upper()) - set(allowed):
            raise ValueError(f"some of the letters {allowed}")
        return found

    return read
