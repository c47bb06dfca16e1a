"""Converts one module, or raises the reason to leave it. Nothing changes before that is known."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch.nn import Module

from rocroller.api.scaled import Scaled
from rocroller.errors import Error
from rocroller.torch import casts
from rocroller.torch.conversion import classes, stored, survey
from rocroller.torch.conversion.classes import BIASES, STACKS, Converted
from rocroller.torch.conversion.probing import ExpertsProbe
from rocroller.torch.gradients.dequantizing import as_floats

# What compressed-tensors puts on a layer, by which it would decompress that at the first call.
_OF_COMPRESSED_TENSORS = ("forward", "quantization_scheme", "quantization_status")
_LOAD_IT = "load its checkpoint into a converted model instead"
_MOST_EXPERTS = 4096  # each is tried, by code whose memory grows with their square
_PROBE_ERROR = 0.03  # relative. A zero point that is off by one makes several times as much.


def swap(module: Module, name: str, config: Any, arch: str | None, probe: ExpertsProbe) -> bool:
    """Whether it is of a kind that we convert."""
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)
    tensors = {k: x for k, x in (module._parameters | module._buffers).items() if x is not None}
    keys = stored.keys_of(tensors, "", "weight")
    if keys and (isinstance(module, torch.nn.Linear) or "qweight" in keys):
        _swap_quantized_linear(module, tensors, keys, config, arch)
    elif isinstance(module, torch.nn.Linear):
        _swap_linear(module, torch.nn.Linear, classes.ConvertedLinear)
    elif conv1d and isinstance(module, conv1d):
        _swap_linear(module, conv1d, classes.ConvertedConv1D)
    elif all(getattr(getattr(module, each, None), "ndim", 0) == 3 for each in STACKS):
        _swap_experts(module, tensors, config, arch, probe)
    elif survey.is_named_for_experts(module, name) and any(x.ndim > 1 for x in tensors.values()):
        raise Error("its experts are not plain stacks named gate_up_proj and down_proj")
    else:
        return False
    return True


def _swap_linear(module: Module, base: type[Module], ours: type[Converted]) -> None:
    if type(module).forward is not base.forward:
        raise Error("its class has a forward of its own")
    if isinstance(module, torch.nn.modules.linear.NonDynamicallyQuantizableLinear):
        raise Error("MultiheadAttention multiplies by its weight, and never calls it")
    if hasattr(module, "activation") or hasattr(module, "arch"):
        raise Error("it has an attribute activation or arch, which ours would take for its own")
    _check_unwrapped(module)
    _check_plain(module, "weight", "bias")
    if getattr(module.weight, "ndim", 0) != 2:
        raise Error("its weight is no matrix")
    module.__class__ = classes.converted_class(ours, type(module))


def _swap_quantized_linear(
    module: Any, tensors: dict[str, Any], keys: dict[str, str], config: Any, arch: str | None
) -> None:
    """Its class goes, whose other methods would look for the tensors that go too."""
    is_compressed = "quantization_scheme" in vars(module) and "_hf_hook" not in vars(module)
    if not is_compressed:
        _check_unwrapped(module)
    if module._modules or _refines_a_quantized_layer(type(module)):
        raise Error("it may do more than a quantised product")
    scale = tensors.get("weight_scale")
    if scale is not None and scale.shape == (1, getattr(module, "out_features", 0)):
        tensors = tensors | {"weight_scale": scale.T}  # as transformers keeps one for each row
    weight = _read(tensors, keys, config, arch)
    if len(weight.shape) != 2:
        raise Error("it may do more than a quantised product")
    bias: Any = tensors.get("bias")
    if not isinstance(module, torch.nn.Linear) and type(module).forward is not Module.forward:
        _check_product(module, weight, bias, arch)
    for name in (*tensors, *(_OF_COMPRESSED_TENSORS if is_compressed else ())):
        if name in tensors or name in vars(module):
            delattr(module, name)
    vars(module).pop("bias", None)
    module.__class__ = classes.converted_class(classes.ConvertedLinear, torch.nn.Linear)
    module.weight, (module.out_features, module.in_features) = weight, weight.shape
    is_ready = bias is None or isinstance(bias, torch.nn.Parameter)
    module.register_parameter("bias", bias if is_ready else torch.nn.Parameter(bias, False))


def _refines_a_quantized_layer(cls: type) -> bool:
    """The first `forward` below Linear's is the quantised product. A second is something else."""
    below = [each for each in cls.__mro__ if torch.nn.Linear in each.__mro__[1:]]
    return sum("forward" in vars(each) for each in below) > 1


def _check_product(module: Module, weight: Scaled, bias: Any, arch: str | None) -> None:
    """GPTQ's and AWQ's libraries may repack a layer as they load it, and keep its names."""
    dtype = casts.type_beside(weight)
    x = torch.rand(4, weight.shape[1], generator=torch.Generator().manual_seed(0), device="cpu")
    x = x.to(weight.device, dtype)
    with torch.no_grad():
        ours = x.float() @ as_floats(weight, dtype, arch).float().T
        try:
            theirs = module.forward(x).float() - (0 if bias is None else bias)
        except Exception:  # it is anyone's code, which may lack its kernels
            raise Error(
                f"its forward fails, so its packing cannot be checked; {_LOAD_IT}"
            ) from None
    if theirs.shape != ours.shape or not (theirs - ours).norm() <= _PROBE_ERROR * ours.norm():
        raise Error(f"its library has repacked its weights; {_LOAD_IT}")


def _swap_experts(
    module: Any, tensors: dict[str, Any], config: Any, arch: str | None, probe: ExpertsProbe
) -> None:
    _check_unwrapped(module)
    keys = {name: stored.keys_of(tensors, "", name) for name in STACKS}
    quantized = {name: _read(tensors, each, config, arch) for name, each in keys.items() if each}
    _check_plain(module, *(name for name in STACKS if name not in quantized), *BIASES)
    read = {key for each in keys.values() for key in each.values()}
    if module.state_dict().keys() - {*STACKS, *BIASES, *read}:
        raise Error("it has more tensors than two stacks and their biases")
    if len(classes.parameters_of(type(module))) != 3:
        raise Error("its forward takes other than the tokens, their experts and their weights")
    if not 0 < len(module.down_proj) <= _MOST_EXPERTS:
        raise Error(f"it has no experts, or more than {_MOST_EXPERTS:,}")
    gating, is_interleaved, is_transposed = probe.behaviour_of(module, len(module.down_proj))
    floats = {name: getattr(module, name) for name in STACKS}
    by_rows = {name: x.mT if is_transposed else x for name, x in floats.items()} | quantized
    count, hidden, inner = by_rows["down_proj"].shape
    if tuple(by_rows["gate_up_proj"].shape) != (count, 2 * inner, hidden):
        raise Error("the shapes of its stacks do not go together")
    module.__class__ = classes.converted_class(classes.ConvertedExperts, type(module))
    for key in read:
        delattr(module, key)
    module._gating, module._is_interleaved = gating.text, is_interleaved
    module._is_transposed = is_transposed
    for name, weight in quantized.items():
        module._set_by_rows(name, weight)


def _read(tensors: dict[str, Any], keys: dict[str, str], config: Any, arch: str | None) -> Scaled:
    if config is None:
        raise Error("it is quantised, and the model has no config.quantization_config to say how")
    if any(tensors[key].is_meta for key in keys.values()):
        raise Error(f"its quantised weights are not loaded; {_LOAD_IT}")
    return stored.read(tensors, keys, config, arch)


def _check_unwrapped(module: Module) -> None:
    if "forward" in vars(module):
        raise Error("its forward has been replaced, as a device_map over several devices does")


def _check_plain(module: Module, *names: str) -> None:
    for name in names:
        tensor = getattr(module, name, None)
        if tensor is None:
            continue
        if name not in module._parameters:
            raise Error(f"its {name} is computed, or is no parameter")
        if type(tensor) is not torch.nn.Parameter or tensor.layout != torch.strided:
            raise Error(f"its {name} is no plain tensor, but a {type(tensor).__name__}")
        if tensor.dtype not in casts.FLOATS:
            way_out = f"; {_LOAD_IT}" if tensor.element_size() == 1 else ""
            raise Error(f"its {name} is {tensor.dtype}{way_out}")
