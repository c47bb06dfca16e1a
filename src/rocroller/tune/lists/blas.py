"""What hipBLASLt, rocBLAS and TunableOp have in common: BLAS's column-major GEMM."""

from __future__ import annotations

from collections.abc import Mapping

from rocroller.client import flag_readers as read
from rocroller.client.options import MAX_SIZE
from rocroller.tune.lists.fields import (
    Refused,
    Rule,
    Values,
    choice,
    each,
    harmless,
    option,
    sets,
    types,
)

ELEMENTS = read.whole(0, 2**40)
TYPES = tuple(f"type_{x}" for x in "ABCD")
DEFAULTS: Values = {"trans_A": "N", "trans_B": "N", "alpha": 1.0, "beta": 0.0}
BENCH_SIZES: Values = dict.fromkeys("MNK", 128)
_TRANSPOSES = {"N": "N", "T": "T", "C": "T"}  # a real matrix is its own conjugate


def _is_zero(text: str) -> Values:
    if read.number(text):
        raise Refused("no kernel here takes complex numbers")
    return {}


def _batch(text: str) -> Values:
    count = read.whole(0, MAX_SIZE)(text)
    return {"batch": None if count == 1 else count}


RULES: dict[str, Rule] = {
    **{name: option(x) for x in "MNK" for name in (x.lower(), f"size{x.lower()}")},
    **{f"trans{x.lower()}": sets(f"trans_{x}", choice(_TRANSPOSES)) for x in "AB"},
    **each("r precision", types("ABCD")),
    **{f"{x.lower()}_type": types(x) for x in "ABCD"},
    **{f"ld{x}": sets(f"ld{x}", ELEMENTS) for x in "abcd"},
    **{f"stride_{x.lower()}": sets(f"stride_{x}", ELEMENTS) for x in "ABCD"},
    **each("batch batch_count", _batch),
    **each("alphai betai", _is_zero),
    "alpha": option("alpha"),
    "beta": option("beta"),
    "any_stride": sets("any_stride", read.boolean),
    # How the library's own benchmark fills, runs, times and checks its kernels.
    **each("initialization HMM device workspace user_allocated_workspace", harmless),
    **each("i iters j cold_iters solution_index call_count name category timing", harmless),
    **each("v verify norm_check unit_check log_function_name function_filter", harmless),
}


def with_dimensions(values: Values, least_strides: str = "") -> Values:
    """Raises each leading dimension to its matrix's, as the benchmarks do, and likewise the batch
    strides of the matrices in `least_strides`. What a dense matrix has anyway is left out."""
    values = dict(values)
    for x, (length, lines) in _extents(values).items():
        leading = max(values.pop(f"ld{x.lower()}", None) or 0, length)
        stride = values.pop(f"stride_{x}", leading * lines)
        if x in least_strides:
            stride = max(stride, leading * lines)
        if leading != length:
            values[f"ld{x.lower()}"] = leading
        if stride != leading * lines and values.get("batch"):
            values[f"stride_{x}"] = stride
    return values


def _extents(values: Values) -> Mapping[str, tuple[int, int]]:
    """The contiguous extent of each matrix, and the other."""
    m, n, k = (values[axis] for axis in "MNK")
    a = (m, k) if values["trans_A"] == "N" else (k, m)
    b = (k, n) if values["trans_B"] == "N" else (n, k)
    return {"A": a, "B": b, "C": (m, n), "D": (m, n)}
