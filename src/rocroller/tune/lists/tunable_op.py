"""PyTorch's TunableOp: the lines of its untuned and its results files. Its sizes are BLAS's."""

from __future__ import annotations

import re

from rocroller.client import flag_readers as read
from rocroller.tune.epilogue import FusedVector, Fusion
from rocroller.tune.lists import blas
from rocroller.tune.lists.fields import (
    Dialect,
    Refused,
    Rule,
    Values,
    chip,
    choice,
    each,
    element_type,
    matrix_type,
    sets,
    types,
)

LINE = re.compile(r'\b(\w{1,40}TunableOp_[\w:<>]{1,200})[\s",;|]+(\w*)(.*)', re.IGNORECASE)
CHIP_LINE = re.compile(r'[\s"]*Validator[\s",;|]+GCN_ARCH_NAME[\s",;|]+(\w+)', re.IGNORECASE)
_TYPE = r"float\d_[a-z0-9]+(?:_x2)?|[a-z0-9:<>]+"
_OPERATION = re.compile(
    rf"(?P<kind>gemm|gemmandbias|gemmstridedbatched)tunableop_(?P<precision>{_TYPE})_[nt]{{2}}"
)
_SCALED = re.compile(
    rf"(?P<kind>scaledgemm)tunableop_(?P<a_type>{_TYPE})_(?P<b_type>{_TYPE})_(?P<c_type>{_TYPE})"
    r"_[nt]{2}"
)
_SIGNATURE = re.compile(
    r"(?P<transa>[ntc])(?P<transb>[ntc])_(?P<m>\d+)_(?P<n>\d+)_(?P<k>\d+)(?:_b_(?P<batch>\d+))?"
    r"(?:_ld_(?P<lda>\d+)_(?P<ldb>\d+)_(?P<ldc>(?P<ldd>\d+)))?"
    rf"(?:_rw_(?P<rw>[01]))?(?:_bias_(?P<bias>{_TYPE}))?"
)
# What PYTORCH_TUNABLEOP_BLAS_LOG adds to a line, and its signature lacks.
_LOGGED = re.compile(r"\b(alpha|beta|activation|c_type|stride_[a-d]): ([^,}\s]+)")


def fields(operation: str, signature: str, rest: str) -> dict[str, str]:
    named = _OPERATION.fullmatch(operation.lower()) or _SCALED.fullmatch(operation.lower())
    sized = _SIGNATURE.fullmatch(signature.lower())
    if not named or not sized or bool(sized["batch"]) != ("batched" in named["kind"]):
        return {"operation": f"{operation},{signature}"}
    stated = {name: text for name, text in (named.groupdict() | sized.groupdict()).items() if text}
    return dict(_LOGGED.findall(rest)) | stated


def _unknown(text: str) -> Values:
    raise Refused(
        "only Gemm, GemmAndBias, GemmStridedBatched and ScaledGemm, "
        "as PyTorch 2.13 and earlier write them, are known here"
    )


def _precision(text: str) -> Values:
    if text == "tf32":
        return types("ABCD")("f32") | {"xf32": True}
    return types("ABCD")(text)


_RULES: dict[str, Rule] = {
    "operation": _unknown,
    **blas.RULES,
    "precision": _precision,
    "c_type": types("CD"),
    "kind": sets("kind", str),
    "rw": sets("has_row_scales", read.boolean),
    "bias": lambda text: {} if text == "none" else {"bias_type": element_type(text)},
    "activation": sets("activation", choice({name: name for name in ("none", "relu", "gelu")})),
    **each("GCN_ARCH_NAME", chip),
}


def _complete(values: Values) -> Values:
    vectors = []
    if values["kind"] == "scaledgemm":
        for x, axis in zip("AB", "mn", strict=True):
            vectors.append(
                FusedVector(f"scale_{x}", (axis,) if values.get("has_row_scales") else ())
            )
    if values["kind"] == "gemmandbias":
        vectors.append(FusedVector("bias", ("m",), matrix_type(values, "A")))
    elif "bias_type" in values:
        vectors.append(FusedVector("bias", ("m",), values["bias_type"]))
    epilogue = Fusion(tuple(vectors), values.get("activation", "none"))
    return blas.with_dimensions(blas.DEFAULTS | values) | {"epilogue": epilogue}


DIALECT = Dialect("TunableOp", _RULES, _complete)
