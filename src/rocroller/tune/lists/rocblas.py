"""rocBLAS: the flags of rocblas-bench, and the keys of its YAML."""

from __future__ import annotations

import re

from rocroller.client import flag_readers as read
from rocroller.tune.lists import blas
from rocroller.tune.lists.fields import (
    OFF,
    Dialect,
    NotGemm,
    Refused,
    Rule,
    Values,
    each,
    element_type,
    harmless,
    option,
    refused,
    require,
    sets,
    types,
)

_GEMM = re.compile(r"(?:rocblas_)?([hsdcz]?)gemm(_strided_batched|_batched)?(_ex3?)?(?:_64)?")
_BENCH_DEFAULTS = {f"ld{x}": 128 for x in "abcd"} | {f"stride_{x}": 128 * 128 for x in "ABCD"}
_SAME_RESULT_FLAGS = (*OFF, "2", "8", "10", "use_cu_efficiency", "check_solution_index")


def _function(text: str) -> Values:
    if not (match := _GEMM.fullmatch(text.lower())):
        raise NotGemm(text)
    letter, batching, extended = match.groups()
    if batching == "_batched":
        raise Refused("no kernel here takes an array of pointers; use a strided batch")
    if extended == "_ex3" or letter in ("c", "z"):
        raise Refused("only the real gemm and gemm_ex, and their strided batches, are tuned")
    stated = types("ABCD")(letter) if letter else {}
    return stated | {"is_batched": bool(batching), "is_extended": bool(extended)}


def _precision(text: str) -> Values:
    return types("ABCD")(text) | {"precision": element_type(text).name}


_RULES: dict[str, Rule] = {
    **each("f function rocblas_function", _function),
    **blas.RULES,
    **each("r precision", _precision),
    **{f"transpose{x}": blas.RULES[f"trans{x}"] for x in "ab"},
    "compute_type": lambda text: option("type_acc")(element_type(text).name),
    "composite_compute_type": refused("that is for gemm_ex3", ("invalid", "-1")),
    "math_mode": sets("is_xf32_allowed", read.boolean),
    **each(
        "flags stochastic_rounding",
        refused("no kernel here packs or rounds in that way", _SAME_RESULT_FLAGS),
    ),
    # Other routines' arguments, which a GEMM does not read.
    **each("kl ku incx incy stride_x stride_y side uplo diag geam_ex_op", harmless),
    # How rocBLAS is called, and how it picks, runs and times its own kernel.
    **each("algo atomics_mode atomics_allowed atomics_not_allowed use_hipblaslt", harmless),
    **each("api fortran outofplace c_noalias_d parallel_devices init t test z", harmless),
    **each("flush_batch_count flush_memory_size log_datatype name_filter", harmless),
}


def _complete_bench(values: Values) -> Values:
    """The benchmark's own leading dimensions and strides are for 128 rows, whatever the sizes."""
    defaults = _BENCH_DEFAULTS | dict.fromkeys(blas.TYPES, "float")
    if values.get("is_extended") and "precision" in values and "type_acc" not in values:
        defaults |= _accumulator(values["precision"])
    keeps_strides = values.get("any_stride") and values.get("is_extended")
    return _complete(defaults | values, least_strides="" if keeps_strides else "CD")


def _complete(values: Values, least_strides: str = "") -> Values:
    if values.get("is_xf32_allowed") and values.get("type_A") == "float":
        values = values | {"xf32": True}
    if "is_batched" not in values:
        raise Refused("it names no function; add -f gemm, or -f gemm_ex")
    values = blas.DEFAULTS | blas.BENCH_SIZES | values
    if not values["is_batched"]:
        values["batch"] = None
    if not values["is_extended"]:  # one type for all, the sums too, and C is the output
        require(values, "type_A")
        values |= _accumulator(values["type_A"]) | types("BCD")(values["type_A"])
        values = {name: its for name, its in values.items() if name not in ("ldd", "stride_D")}
        values |= {
            d: values[c] for c, d in (("ldc", "ldd"), ("stride_C", "stride_D")) if c in values
        }
    require(values, *blas.TYPES)
    return blas.with_dimensions(values, least_strides)


def _accumulator(name: str) -> Values:
    try:
        return option("type_acc")(name)
    except ValueError:
        raise Refused(f"sums cannot be {name}; use gemm_ex, and give its compute_type") from None


BENCH = Dialect("rocblas-bench", _RULES, _complete_bench)
RECORD = Dialect("rocBLAS", _RULES, _complete)
