"""`rr.nn.convert`."""

from __future__ import annotations

import collections
import warnings
from typing import Any, TypeVar

from torch.nn import Module
from torch.nn.utils import parametrize

from rocroller.api.scaled import Scaled
from rocroller.errors import Error
from rocroller.target import lookup
from rocroller.torch import casts
from rocroller.torch.conversion import libraries, swaps
from rocroller.torch.conversion import weights as formats
from rocroller.torch.conversion.classes import Converted
from rocroller.torch.conversion.probing import ExpertsProbe
from rocroller.torch.conversion.survey import Survey
from rocroller.torch.conversion.weights import WeightFormat
from rocroller.torch.layers import Linear

_Model = TypeVar("_Model", bound=Module)
_NAMES_SHOWN = 2


def convert(model: _Model, weights: str | None = None, *, arch: str | None = None) -> _Model:
    """Make a model's linear layers and experts run our kernels, in place, and return the model.

    Weights that are already quantised are used as they are stored. One warning lists all that is
    left as it was, with the reasons.

    Args:
        weights: "fp8", "int4" or "mxfp4", to quantise the weights on their own device.
        arch: The target. By default, that of the input's GPU.
    """
    if not isinstance(model, Module):
        raise Error(f"convert takes a torch.nn.Module, not a {type(model).__name__}")
    format = formats.format_named(weights)
    arch = None if arch is None else lookup(arch).arch
    if format:
        formats.check_devices(model, format, arch)
    survey, probe = Survey(model), ExpertsProbe()
    left, has_any = collections.defaultdict(list), False
    for path, module in list(model.named_modules()):
        if module in survey.adapters:
            continue
        config, is_ours = survey.configs.get(module), isinstance(module, Converted | Linear)
        try:
            if not (is_ours or swaps.swap(module, path, config, arch, probe)):
                continue
        except Error as reason:
            left[f"not converted, since {reason}"].append(path)
            continue
        has_any = True
        if reason_kept := _finish(module, format, config, arch, survey.kept_as_floats.get(module)):
            left[f"not quantised, since {reason_kept}"].append(path)
    libraries.bring_up_to_date(model)
    if left or not has_any:
        warnings.warn(_notice(left), stacklevel=2)
    return model


def _finish(
    module: Any, format: WeightFormat | None, config: Any, arch: str | None, reason: str | None
) -> str | None:
    """Quantises a layer of ours if that is asked, unless there is a reason, which it returns."""
    module.arch = arch or module.arch
    is_converted = isinstance(module, Converted)
    if is_converted:
        matrices = {name: module._by_rows(name) for name in module._MATRICES}
        module._checkpoint_config = config or module._checkpoint_config
    else:
        matrices = {"weight": module.weight}
    if parametrize.is_parametrized(module):
        reason = "its weight is computed"
    if format:
        reasons = [reason, *(_why_not_quantized(each, format) for each in matrices.values())]
        reason = next(filter(None, reasons), None)
    if format and not reason:
        floats = {name: x for name, x in matrices.items() if not isinstance(x, Scaled)}
        made = {name: formats.quantized(x, format, module.arch) for name, x in floats.items()}
        for name, weight in made.items():
            setattr(module, name, weight.mT if is_converted and module._is_transposed else weight)
    if is_converted:
        module._lay_out()
    return reason if format else None


def _why_not_quantized(matrix: Any, format: WeightFormat) -> str | None:
    if isinstance(matrix, Scaled):
        return None if format.describes(matrix) else f"it is {matrix.dtype} already"
    if matrix.dtype not in casts.FLOATS:
        return f"its weight is {matrix.dtype}"
    return formats.why_too_odd(*matrix.shape[-2:])


def _notice(left: dict[str, list[str]]) -> str:
    if not left:
        return "rr.nn.convert found no linear layer and no experts in this model"
    lines = ["rr.nn.convert left some modules as they were:"]
    for reason, paths in left.items():
        shown = ", ".join(path or "the model" for path in paths[:_NAMES_SHOWN])
        more = f" and {len(paths) - _NAMES_SHOWN} more" if paths[_NAMES_SHOWN:] else ""
        lines.append(f"  {shown}{more}: {reason}")
    return "\n".join(lines)
