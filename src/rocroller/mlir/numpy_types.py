"""MLIR's types and values as NumPy's."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from rocroller import dtypes
from rocroller.errors import Error

_OUR_NAMES = {
    "index": "i64",
    "i1": "bool",
    "f8E4M3FN": "fp8",
    "f8E5M2": "bf8",
    "f8E4M3FNUZ": "fp8_fnuz",
    "f8E5M2FNUZ": "bf8_fnuz",
}
_SHAPED = re.compile(r"(memref|vector)<((?:[\d?*]+x)*)(\w+)[,>]")


def element_type(type_: Any) -> np.dtype:
    """Of a scalar, a vector or a memref."""
    shaped = _SHAPED.match(str(type_))
    name = shaped[3] if shaped else str(type_)
    return dtypes.dtype(_OUR_NAMES.get(name, name)).numpy


def shape(type_: Any) -> list[int | None]:
    """None stands for a size that is known only at run time."""
    shaped = _SHAPED.match(str(type_))
    return (
        [int(size) if size.isdigit() else None for size in shaped[2].split("x")[:-1]]
        if shaped
        else []
    )


def kernel_argument(type_: Any, value: Any, bare: bool, name: str) -> list[Any]:
    """What stands for one value in a lowered kernel's argument block."""
    if not str(type_).startswith("memref"):
        is_plain = isinstance(value, int | float) and not str(type_).startswith(("!", "vector"))
        return [_number(element_type(type_), value, name) if is_plain else value]
    wanted = shape(type_)
    fits = isinstance(value, np.ndarray) and value.ndim == len(wanted)
    fits = fits and all(size in (None, its) for size, its in zip(wanted, value.shape, strict=True))
    if not fits or not _same_elements(value.dtype, element_type(type_)):
        given = f"{value.dtype} {value.shape}" if isinstance(value, np.ndarray) else repr(value)
        raise Error(f"{name} is a {type_}, and {given} was given")
    if "strided" not in str(type_) and not value.flags.c_contiguous:
        raise Error(f"{name} is a row-major {type_}; save the array with np.ascontiguousarray")
    strides = [stride // value.itemsize for stride in value.strides]
    return [value] if bare else [value, value, *map(np.int64, (0, *value.shape, *strides))]


def _same_elements(given: np.dtype, wanted: np.dtype) -> bool:
    """MLIR's integers have no sign, and .npy files no bf16."""
    alike = given.kind == "V" or {given.kind, wanted.kind} <= {"i", "u"}
    return given == wanted or (alike and given.itemsize == wanted.itemsize)


def _number(dtype: np.dtype, value: float, name: str) -> Any:
    with np.errstate(all="ignore"):
        number = np.array(value).astype(dtype)[()]
    if dtype.kind in "iub" and (isinstance(value, float) or abs(value) >> 8 * dtype.itemsize):
        raise Error(f"{name} is an integer of {8 * dtype.itemsize} bits, and {value} was given")
    return number
