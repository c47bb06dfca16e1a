"""AITER's CSV files. Each is of x[M, K] @ w[N, K].T, with a row-major result.

Most do not say which of AITER's operators they are for: the file's name does.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from functools import partial

from rocroller.client import flag_readers as read
from rocroller.dtypes import dtype, f32
from rocroller.tune.epilogue import FusedVector, Fusion
from rocroller.tune.lists import blas
from rocroller.tune.lists.fields import (
    Dialect,
    Refused,
    Rule,
    Values,
    chip,
    each,
    element_type,
    harmless,
    matrix_type,
    option,
    require,
    sets,
    types,
)

_OWN_COLUMNS = {"outdtype", "q_dtype_w", "q_dtype_a", "scaleab", "bpreshuffle", "cu_num"}
_FILE_NAME = re.compile(r"tuned_(batched_)?gemm|a8w8.*gemm|a4w4.*gemm|gemm.*a8w8")
_LAYOUT: Values = {"trans_A": "T", "trans_B": "N", "alpha": 1.0, "row_major": True}
_ROW_SCALES: Values = {"has_scales": True}
# What each part of a file's name says. A later row replaces an earlier one.
_NAMES: dict[str, Values] = {
    "bf16": types("AB")("bf16"),
    "a8w8": types("AB")("fp8") | _ROW_SCALES,
    "a8w8.*batched": types("AB")("int8"),
    "asm_a8w8": types("AB")("int8") | {"shuffled_B": 32, "bias_type": f32},
    "bpreshuffle": {"shuffled_B": 16},
    "a4w4": types("AB")("fp4")
    | {"scale_A": "Separate", "scale_B": "Separate", "shuffled_B": 16}
    | {"scaleSkipPermlane": "PreSwizzleScaleGFX950"},
    "a8w8.*blockscale": {"scale_A": "Separate", "scaleType_A": "float", "scaleBlock_A": (1, 128)}
    | {"scale_B": "Separate", "scaleType_B": "float", "scaleBlock_B": (128, 128)},
    "a8w8.*blockscale.*bpreshuffle": {"transScale_A": "N"},  # that operator's x_scale is transposed
    "a8w8.*(mxscale|mxfp8|group32|wpreshuffle)": {"has_other_scales": True},
}


def _quantized(text: str) -> Values:
    """The activations have the weights' type, unless a column gives theirs."""
    return types("AB")(text) | _ROW_SCALES


_RULES: dict[str, Rule] = {
    **{x.lower(): option(x) for x in "MNK"},
    "b": blas.RULES["batch"],
    "dtype": lambda text: types("AB")(text) | {"dtype": text},
    "q_dtype_w": _quantized,
    "q_dtype_a": types("A"),
    "outdtype": types("CD"),
    "bias": sets("has_bias", read.boolean),
    "scaleab": sets("has_scales", read.boolean),
    "bpreshuffle": lambda text: {"shuffled_B": 16 if read.boolean(text) else None},
    "gfx": chip,
    # AITER's own winner, and what was measured of it.
    **each("cu_num libtype kernelId kernelName solidx splitK _tag", harmless),
    **each("us soltimes tflops bw errRatio err_ratio", harmless),
    **each("name layer model note notes comment comments remarks", harmless),  # which users add
}


def dialect(file_name: str, columns: Collection[str]) -> Dialect | None:
    """None if the file is not one of AITER's. A file with our own columns is ours."""
    name = file_name.lower()
    is_named = _FILE_NAME.search(name) and not {"trans_a", "type_a", "out"} & set(columns)
    if not is_named and not _OWN_COLUMNS & set(columns):
        return None
    named: Values = {}
    for pattern, values in _NAMES.items():
        if re.search(pattern, name):
            named |= values
    return Dialect("AITER", _RULES, partial(_complete, named))


def _complete(named: Values, values: Values) -> Values:
    values = _LAYOUT | named | values
    if values.get("has_other_scales"):
        raise Refused(
            "the layout of this AITER operator's scales is not known here; copy M, N and K to a "
            "file with a name of your own, and give the client's flags for the scales"
        )
    require(values, "M", "N", "K", "type_A", "type_B")
    is_narrow = dtype(values["type_A"]).bits <= 8
    unquantized = values.get("dtype") or values["type_A"]
    values = types("CD")(unquantized if element_type(unquantized).bits > 8 else "bf16") | values
    batch = ("b",) if values.get("batch") else ()
    vectors = []
    if values.get("has_scales") and values.get("scale_A") != "Separate":
        for x, axis in zip("AB", "mn", strict=True):
            vectors.append(FusedVector(f"scale_{x}", (*batch, axis) if is_narrow else ()))
    if values.get("has_bias"):
        bias_type = values.get("bias_type", matrix_type(values, "D"))
        vectors.append(FusedVector("bias", (*batch, "n"), bias_type))
    return values | {"epilogue": Fusion(tuple(vectors))}
