"""Quantised layers as their makers store them. Each format is a row in `READERS`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from rocroller.api import autograd
from rocroller.api.checkpoints import compressed_tensors, floats, integers
from rocroller.api.checkpoints.config import Config, config_of, refuse_format
from rocroller.api.checkpoints.layer import Layer
from rocroller.api.quantizing.repacking import convert_fp8
from rocroller.api.scaled import Scaled
from rocroller.dtypes import bf8, fp8
from rocroller.runtime import arrays
from rocroller.target import lookup

READERS: dict[str, Callable[[Layer, Config], Scaled]] = {
    "fp8": floats.fp8_layer,
    "mxfp8": floats.fp8_layer,
    "fbgemm_fp8": floats.fp8_layer,
    "awq": integers.awq_layer,
    "gptq": integers.gptq_layer,
    "gptq_v2": integers.gptq_layer,
    "mxfp4": floats.mxfp4_layer,
    "nvfp4": floats.nvfp4_layer,
    "compressed-tensors": compressed_tensors.any_layer,
    "modelopt": floats.modelopt_layer,
    "quark": floats.quark_layer,
}


@autograd.unrecorded
def from_checkpoint(tensors: Mapping[str, Any], format: Any, arch: str | None = None) -> Scaled:
    """A quantised layer's weights [..., N, K], on the device of its tensors.

    What needs no repacking is shared with `tensors`, which are never changed.

    Args:
        tensors: One layer's arrays by name, such as "qweight" and "scales", with any dotted prefix.
        format: "fp8", "awq", "gptq", "gptq_v2", "mxfp4", "nvfp4", "compressed-tensors", or the
            model's `quantization_config`.
        arch: The chip that will multiply them; by default, the tensors' GPU. If its FP8 is FNUZ,
            OCP's weights are converted, exactly.
    """
    config = config_of(format)
    if config.format not in READERS:
        refuse_format(config.format, READERS)
    layer = Layer(tensors, config.format)
    if arch is None and layer.gpu:
        arch = layer.gpu.arch.partition(":")[0]
    own_types = () if arch is None else lookup(arch).fp8_types
    with layer.on_its_device(), arrays.needing_memory(layer.largest_shape):
        weights = READERS[config.format](layer, config)
        layer.check_all_read()
        if arch and own_types and weights.dtype in (fp8, bf8) and weights.dtype not in own_types:
            return convert_fp8(weights, arch)[0]
    return weights
