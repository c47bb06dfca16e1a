"""The language's functions outside a trace, where the arrays' own library computes them.

As in a kernel, narrow floats are computed in f32 and rounded once, to the type that a kernel gives.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rocroller import dtypes
from rocroller.api.language.operations import fits
from rocroller.api.language.promotion import number_type, promote
from rocroller.api.specs import is_number
from rocroller.dtypes import DType, bool_, f32, f64
from rocroller.errors import Error
from rocroller.runtime import arrays


def _on_numpys_arrays() -> Any:
    from rocroller.api.language import eager_numpy

    return eager_numpy


# By the name of an array library, what loads the module that computes with it. Each module has
# the names of `eager_numpy`. `rocroller.torch`, which stands above this, adds its own.
LIBRARIES: dict[str, Callable[[], Any]] = dict.fromkeys(("numpy", "cupy"), _on_numpys_arrays)


def compute(
    name: str,
    operands: Sequence[Any],
    at_least: DType = bool_,
    tests: Sequence[Any] = (),
    optional: Sequence[Any] = (),
    **options: Any,
) -> Any:
    """A function of `tests`, which are taken as bools, `operands`, and `optional` ones or None."""
    tests, operands = ([_taken(x) for x in each] for each in (tests, operands))
    operands += [x if x is None else _taken(x) for x in optional]
    found = [x for x in (*tests, *operands) if _is_array(x)]
    module = _module_for(found)
    dtype = _result_type([x for x in operands if x is not None], at_least)
    if not found:  # numbers alone are computed as Python's
        dtype = f64 if dtype.kind == "float" else dtype
    working = dtype.wide if dtype.kind == "float" and name not in module.WIDE_INSIDE else dtype

    def prepared(x: Any, type_: DType) -> Any:
        if x is None or _is_array(x):
            return x if x is None else module.converted(x, type_)
        if type_.kind in ("int", "uint") and not fits(x, type_):
            raise Error(f"{x} does not fit {type_}; convert the other operand with .astype")
        return module.scalar(x, type_, found[0] if found else None)

    try:
        values = [prepared(x, bool_) for x in tests] + [prepared(x, working) for x in operands]
    except module.BAD_INPUT as error:
        raise _refusal(name, error) from error
    result = _run(module, name, values, dtype, **options)
    return result if found else result.item()


def concatenate(parts: Sequence[Any], axis: int) -> Any:
    """Unlike arithmetic, this keeps even the narrowest type, if all parts have it."""
    parts = [_taken(x) for x in parts]
    if len(types := {dtypes.dtype(x.dtype) for x in parts}) > 1:
        return compute("concatenate", parts, axis=axis)
    return _run(_module_for(parts), "concatenate", parts, types.pop(), axis=axis)


def as_floats(x: Any) -> Any:
    x = _taken(x)
    if not _is_array(x):
        return float(x)
    if dtypes.dtype(x.dtype).kind == "float":
        return x
    module = _module_for([x])
    try:
        return module.converted(x, f32)
    except module.BAD_INPUT as error:
        raise arrays.too_large(x.shape) from error


def _run(module: Any, name: str, values: Sequence[Any], dtype: DType, **options: Any) -> Any:
    try:
        with module.quietly():
            return module.converted(module.FUNCTIONS[name](*values, **options), dtype)
    except module.BAD_INPUT as error:
        raise _refusal(name, error) from error


def _refusal(name: str, error: Exception) -> Error:
    reason = str(error).strip().partition("\n")[0].rstrip(".")
    return Error(f"rr.{name}: {reason}; check the arrays' shapes and devices")


def _taken(x: Any) -> Any:
    """Refuses what a kernel would. Arrays of libraries that we do not know become NumPy's."""
    if _library_of(x) != "numpy" or is_number(x):
        return x
    if (library := arrays.library(x)) is None:
        raise Error(f"expected a number, or a NumPy, PyTorch or CuPy array, not {type(x).__name__}")
    if np.ma.is_masked(x):
        raise Error("the array's mask would be ignored; pass array.filled(value)")
    return library.to_numpy(x)


def _is_array(x: Any) -> bool:
    return x is not None and not is_number(x)


def _library_of(array: Any) -> str:
    """Not by `runtime.arrays`, whose cache `torch.compile` cannot look into."""
    for name, array_class in (("torch", "Tensor"), ("cupy", "ndarray")):
        if name in sys.modules and isinstance(array, getattr(sys.modules[name], array_class)):
            return name
    return "numpy"


def _module_for(found: Sequence[Any]) -> Any:
    names = sorted({_library_of(x) for x in found})
    if len(names) > 1:
        raise Error(f"these arrays are of {' and '.join(names)}; pass arrays of one library")
    return LIBRARIES[names[0] if names else "numpy"]()


def _result_type(operands: Sequence[Any], at_least: DType) -> DType:
    typed = [(dtypes.dtype(x.dtype), x.ndim) for x in operands if _is_array(x)]
    strong = [dtype for dtype, rank in typed if rank] or [dtype for dtype, _ in typed]
    weak = [number_type(x) for x in operands if not _is_array(x)]
    return promote(strong, [at_least, *weak, *(dtype for dtype, _ in typed)])
