"""What a format's name, or a model's `quantization_config`, says of its layers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from rocroller.errors import Error

_Fields = Mapping[str, Any]
_SPELLINGS = {"compressed_tensors": "compressed-tensors", "gptq-v2": "gptq_v2"}
_NEAREST = {
    "gptq": "marlin gptq_marlin gptq_p bitblas qqq gguf ggml exl2 exl3 hqq aqlm vptq spqr higgs "
    "auto-round bitnet int4",
    "awq": "awq_marlin gemv gemv_fast llm-awq paroquant w4a16_awq w4a8_awq",
    "nvfp4": "bitsandbytes bnb nf4 fp4 fp_quant fouroversix nvfp4_svd w4a8_nvfp4_fp8",
    "compressed-tensors": "torchao quanto eetq int8 marlin-24 sparse-bitmask sparse-24-bitmask "
    "lut-b",
}
_MODELOPT_ALGORITHMS = (
    "fp8 fp8_per_channel_per_token fp8_pb_wo mxfp8 nvfp4 w4a16_nvfp4 nvfp4_awq mxfp4 w4a16_mxfp4 "
    "w4a8_mxfp4_fp8 w8a16 w8a8_sq_per_channel".split()
)
_COMPRESSED_FORMATS = (
    "dense mixed-precision naive-quantized int-quantized float-quantized pack-quantized "
    "nvfp4-pack-quantized mxfp4-pack-quantized mxfp6-pack-quantized mxfp8-quantized".split()
)
_QUARK_TYPES = ("fp4", "fp8_e4m3", "fp8_e5m2")
_WHOLE_ROW = -1  # as a group's size


@dataclass(frozen=True)
class Config:
    """A model may mix schemes, so these list all that a layer might have. Empty means any."""

    format: str
    bits: tuple[int, ...] = ()
    block_rows: tuple[int, ...] = ()
    block_depths: tuple[int, ...] = ()
    has_zeros: bool = False  # every layer does
    is_reordered: bool = False  # every layer's columns are
    by_gptqmodel: bool = False  # which has its own way with zeros that wrap around
    scales_divide: bool = False


def config_of(format: Any) -> Config:
    if isinstance(format, str):
        return Config(_word(format))
    try:
        fields = _fields(format)
        fields = _fields(fields.get("quantization_config") or fields)
        is_modelopt = "quantization" in fields or "quant_algo" in fields  # hf_quant_config.json
        method = _word(fields.get("quant_method") or ("modelopt" if is_modelopt else ""))
        if not method:
            raise Error("the config has no quant_method; give the format's name, such as 'gptq'")
        return _METHODS[method](fields) if method in _METHODS else Config(method)
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as fault:
        raise Error(f"the config is malformed ({fault!r:.80}); give the format's name") from None


def refuse_format(name: str, supported: Iterable[str]) -> NoReturn:
    nearest = next((ours for ours, others in _NEAREST.items() if name in others.split()), None)
    way_out = f"the nearest is '{nearest}'" if nearest else f"use one of {', '.join(supported)}"
    raise Error(f"the format {name!r:.40} is not supported; {way_out}")


def _fp8(fields: _Fields) -> Config:
    rows, depth = fields.get("weight_block_size") or (None, None)
    # GPTQModel's weight_scale_inv is the reciprocal of DeepSeek's.
    divides = _word(fields.get("weight_scale_semantics")) == "inverse"
    return Config("fp8", (), _numbers([rows]), _numbers([depth]), scales_divide=divides)


def _awq(fields: _Fields) -> Config:
    _check_among(fields.get("version") or fields.get("format") or "gemm", ["gemm"])
    if _word(fields.get("backend")) == "llm-awq":
        refuse_format("llm-awq", ["awq"])
    return Config("awq", _everywhere(fields, "bits"), (), _everywhere(fields, "group_size"))


def _gptq(fields: _Fields) -> Config:
    layout = fields.get("checkpoint_format") or fields.get("format") or "gptq"
    layout = "marlin" if fields.get("is_marlin_format") else layout
    _check_among(layout, ["gptq", "gptq_v2"])
    if fields.get("rotation"):
        _refuse_rotation("rotation", _word(layout))
    is_reordered = fields.get("desc_act") and not fields.get("static_groups")
    return Config(
        _word(layout),
        bits=_everywhere(fields, "bits"),
        block_depths=_everywhere(fields, "group_size"),
        is_reordered=bool(is_reordered and not fields.get("dynamic")),
        by_gptqmodel="gptqmodel" in _word((fields.get("meta") or {}).get("quantizer")),
    )


def _compressed_tensors(fields: _Fields) -> Config:
    groups = list((fields.get("config_groups") or {}).values())
    described = [group for group in groups if isinstance(group, Mapping)]  # others name a preset
    for part in (fields, fields.get("sparsity_config") or {}, *described):
        _check_among(part.get("format") or "dense", _COMPRESSED_FORMATS)
    for transform in ((fields.get("transform_config") or {}).get("config_groups") or {}).values():
        if not all(_word(use["location"]).startswith("weight") for use in transform["apply"]):
            _refuse_rotation("transform_config", "compressed-tensors")
    schemes = [group["weights"] for group in described if group.get("weights")]
    if not schemes or len(described) < len(groups):
        return Config("compressed-tensors")
    blocks = [_block_of(scheme) for scheme in schemes]
    return Config(
        "compressed-tensors",
        bits=_numbers(scheme.get("num_bits", 8) for scheme in schemes),
        block_rows=_numbers(rows for rows, _ in blocks),
        block_depths=_numbers(depth for _, depth in blocks),
        has_zeros=not any(scheme.get("symmetric", True) for scheme in schemes),
        is_reordered=all(_word(each.get("actorder")) in ("group", "dynamic") for each in schemes),
    )


def _block_of(scheme: _Fields) -> Any:
    block = scheme.get("block_structure") or (1, scheme.get("group_size") or _WHOLE_ROW)
    return block.split("x") if isinstance(block, str) else block


def _modelopt(fields: _Fields) -> Config:
    fields = fields.get("quantization") or fields
    is_mixed = _word(fields["quant_algo"]) == "mixed_precision"
    for layer in fields["quantized_layers"].values() if is_mixed else [fields]:
        _check_among(layer["quant_algo"], _MODELOPT_ALGORITHMS)
    return Config("modelopt")


def _quark(fields: _Fields) -> Config:
    schemes = [fields["global_quant_config"]]
    for overrides in ("layer_quant_config", "layer_type_quant_config"):
        schemes += (fields.get(overrides) or {}).values()
    for weights in filter(None, (scheme.get("weight") for scheme in schemes)):
        kind = _word(weights["dtype"]) if isinstance(weights, Mapping) else "two-stage"
        if kind not in _QUARK_TYPES:
            raise Error(f"Quark's {kind} weights are not supported; the nearest are 'mxfp4', 'fp8'")
    if "rotation" in _word(fields.get("algo_config")):
        _refuse_rotation("algo_config", "quark")
    return Config("quark")


_METHODS: dict[str, Callable[[_Fields], Config]] = {
    "fp8": _fp8,
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "quark": _quark,
}


def _fields(config: Any) -> _Fields:
    if isinstance(config, Mapping):
        return config
    for method in ("model_dump", "to_dict"):  # pydantic's, and transformers'
        if hasattr(config, method):
            return getattr(config, method)()
    raise Error(f"format cannot be {config!r:.40}; give a name or a model's quantization_config")


def _word(value: Any) -> str:
    """A string or an enum's member, in our spelling."""
    word = str(getattr(value, "value", value)).strip().lower()
    return _SPELLINGS.get(word, word)


def _numbers(values: Iterable[Any]) -> tuple[int, ...]:
    numbers = [value for value in values if value is not None]
    if any(int(each) != float(each) for each in numbers):
        raise ValueError("a count is not whole")
    return tuple(map(int, numbers))


def _everywhere(fields: _Fields, name: str) -> tuple[int, ...]:
    """The model's value, and those that GPTQModel's `dynamic` gives to some layers instead."""
    if fields.get(name) is None:
        return ()
    overrides = filter(None, (fields.get("dynamic") or {}).values())
    return _numbers(each.get(name) for each in (fields, *overrides))


def _check_among(value: Any, supported: list[str]) -> None:
    if _word(value) not in supported:
        refuse_format(_word(value), supported)


def _refuse_rotation(field: str, format: str) -> NoReturn:
    raise Error(
        f"the config's {field} transforms the activations, which is not supported; do that "
        f"yourself, and give the format as '{format}'"
    )
