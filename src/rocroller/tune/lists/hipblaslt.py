"""hipBLASLt: the flags of hipblaslt-bench, the keys of its YAML, and the columns of its results."""

from __future__ import annotations

import math

from rocroller.client import flag_readers as read
from rocroller.dtypes import DType, bf16, dtype, f16, f32, f64, i32
from rocroller.tune.epilogue import ACTIVATIONS, FusedVector, Fusion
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
    harmless,
    matrix_type,
    refused,
    require,
    sets,
)

_UNSET_TYPES = ("default", "non-supported type", "invalid", "hipblaslt_datatype_invalid")
_BIAS_TYPES = (f16, bf16, f32, f64, i32)
_FACTOR_MODES = {"0": "none", "1": "one", "2": "vector"}
_FACTOR_MODES |= {"false": "none", "true": "one", "s": "one", "v": "vector"}  # in older releases
# The scales' type, and the elements along K that share one.
_BLOCK_MODES = {"3": ("E8M0", 32), "4": ("E8M0", 16), "5": ("E4M3", 32), "6": ("E4M3", 16)}
_BLOCK_MODES |= {"7": ("E5M3", 32), "8": ("E5M3", 16)}
_SHUFFLED_MODE = "1001"
_BLOCK_MODES[_SHUFFLED_MODE] = _BLOCK_MODES["3"]
# The accumulator, and the type that the operands are first converted to.
_COMPUTE_TYPES: dict[str, tuple[str, str | None]] = {
    **dict.fromkeys(("s", "f32_r", "f32_pedantic_r"), ("float", None)),
    **dict.fromkeys(("d", "f64_r", "f64_pedantic_r"), ("double", None)),
    **dict.fromkeys(("i", "i32_r", "i32_pedantic_r"), ("int32", None)),
    **dict.fromkeys(("f32_f16_r", "f32_fast_f16_r"), ("float", "half")),
    **dict.fromkeys(("f32_bf16_r", "f32_fast_bf16_r"), ("float", "bf16")),
    "f16_r": ("half", None),
}


def _compute_type(text: str) -> Values:
    name = text.lower().removeprefix("c_")
    if name in ("x", "xf32_r"):
        return {"type_acc": "float", "xf32": True}
    accumulator, operands = choice(_COMPUTE_TYPES)(name)
    converted = operands and dtype(operands)
    return {"type_acc": accumulator, "converted_A": converted, "converted_B": converted}


def _type_if_set(name: str) -> Rule:
    return lambda text: {} if text.lower() in _UNSET_TYPES else {name: element_type(text)}


def _scale_mode(x: str) -> Rule:
    def rule(text: str) -> Values:
        mode = read.one_of(*_FACTOR_MODES, *_BLOCK_MODES)(text)
        if mode in _FACTOR_MODES:
            return {f"mode_{x}": _FACTOR_MODES[mode], f"scale_{x}": "None"}
        type_, depth = _BLOCK_MODES[mode]
        scales = {f"scale_{x}": "Separate", f"scaleType_{x}": type_, f"scaleBlock_{x}": (1, depth)}
        return {f"mode_{x}": mode} | scales

    return rule


def _swizzle(x: str) -> Rule:
    return lambda text: {f"shuffled_{x}": 16} if read.boolean(text) else {}


_RULES: dict[str, Rule] = {
    **each("f function", refused("only matmul is tuned", ("matmul",))),
    **blas.RULES,
    "compute_type": _compute_type,
    **{f"compute_input_type{x.lower()}": _type_if_set(f"converted_{x}") for x in "AB"},
    **{f"scale{x.lower()}": _scale_mode(x) for x in "AB"},
    **{
        f"scale{x.lower()}block{side}size": sets(f"block_{side}_{x}", blas.ELEMENTS)
        for x in "AB"
        for side in ("row", "col")
    },
    **{f"scale{x.lower()}": sets(f"has_scale_{x}", read.boolean) for x in "CD"},
    **{f"swizzle{gap}{x.lower()}": _swizzle(x) for x in "AB" for gap in ("", "_")},
    "scalealpha_vector": sets("has_scale_alpha", read.boolean),
    "bias_vector": sets("has_bias", read.boolean),
    "bias_type": _type_if_set("bias_type"),
    "bias_stride": sets("bias_stride", blas.ELEMENTS),
    "activation_type": sets("activation", read.one_of(*ACTIVATIONS)),
    **each("gcnArchName", chip),
    "grouped_gemm": refused("no kernel here takes a group; list each of its GEMMs alone"),
    "batch_mode": refused("no kernel here takes an array of pointers; use a strided batch"),
    "gradient": refused("no kernel here computes an epilogue's gradient"),
    "use_e": refused("no kernel here writes or reads the auxiliary matrix E"),
    **each("amaxD amaxScaleA amaxScaleB", refused("no kernel here finds a matrix's maximum")),
    # These count only beside a field that is refused above.
    **each("lde stride_e aux_type scaleE bias_source use_user_args", harmless),
    # The caller passes alpha, beta, a clamp's bounds and each address at run time.
    **each("scale_type activation_arg1 activation_arg2 c_equal_d", harmless),
    # How hipBLASLt picks, runs and times its own kernel.
    **each("api_method algo algo_method requested_solution requested_solution_num", harmless),
    **each("splitk wgm gsu_vector wgm_vector use_ext use_ext_setproblem workspace_size", harmless),
    **each("rotating rotating_buffer flush use_gpu_timer skip_slow_solution_ratio", harmless),
    **each("print_kernel_info print_solution_found dump_matrix allclose_check", harmless),
    **each("kernel_name solution_name CUs", harmless),
}


def _complete_bench(values: Values) -> Values:
    values = blas.DEFAULTS | blas.BENCH_SIZES | dict.fromkeys(blas.TYPES, "half") | values
    return _complete(values, least_strides="" if values.get("any_stride") else "ABCD")


def _complete_record(values: Values) -> Values:
    """A log or a table has the strides that were used, and no default for a type."""
    require(values, *blas.TYPES)
    return _complete(blas.DEFAULTS | blas.BENCH_SIZES | values, least_strides="")


def _complete(values: Values, least_strides: str) -> Values:
    for x in "AB":
        own = matrix_type(values, x)
        if (converted := values.get(f"converted_{x}")) not in (None, own):
            raise Refused(f"{x} is converted from {own} to {converted}, which no kernel here does")
    values = blas.with_dimensions(values, least_strides) | _block_scales(values)
    return values | {"epilogue": _epilogue(values)}


def _block_scales(values: Values) -> Values:
    modes = {x: values[f"mode_{x}"] for x in "AB" if values.get(f"mode_{x}") in _BLOCK_MODES}
    for x, mode in modes.items():
        _, depth = _BLOCK_MODES[mode]
        sides = zip(("row", "col"), (depth, 1) if x == "A" else (1, depth), strict=True)
        block = [values.get(f"block_{side}_{x}", extent) for side, extent in sides]
        if math.prod(block) != depth or 1 not in block:
            raise Refused(
                f"a scale of {x} is for {block[0]}x{block[1]} elements, and must be {depth}x1"
            )
    if _SHUFFLED_MODE not in modes.values():
        return {}
    if len(set(modes.values())) > 1:
        raise Refused("the block scales of A and B differ in order; give both 3, or both 1001")
    return {"scaleSkipPermlane": "PreSwizzleScaleGFX950"}


def _epilogue(values: Values) -> Fusion:
    vectors = []
    for x, axis in zip("AB", "mn", strict=True):
        if (mode := values.get(f"mode_{x}")) in ("one", "vector"):
            vectors.append(FusedVector(f"scale_{x}", (axis,) if mode == "vector" else ()))
    others = (FusedVector("scale_alpha", ("m",)), FusedVector("scale_C"), FusedVector("scale_D"))
    vectors += [vector for vector in others if values.get(f"has_{vector.name}")]
    if values.get("has_bias"):
        axes = ("b", "m") if values.get("batch") and values.get("bias_stride") else ("m",)
        vectors.append(FusedVector("bias", axes, _bias_type(values)))
    return Fusion(tuple(vectors), values.get("activation", "none"))


def _bias_type(values: Values) -> DType:
    """The default is D's type, except for products of 8 bits."""
    output = default = dtype(values["type_D"])
    if values["type_A"] == "int8":
        default = i32
    elif {values["type_A"], values["type_B"]} <= {"fp8", "bf8"}:
        default = bf16 if output in (f32, bf16) else f16
    if (chosen := values.get("bias_type", default)) not in _BIAS_TYPES:
        raise Refused(f"a bias cannot be {chosen}; give a bias_type of f16_r, bf16_r or f32_r")
    return chosen


BENCH = Dialect("hipblaslt-bench", _RULES, _complete_bench)
RECORD = Dialect("hipBLASLt", _RULES, _complete_record)
