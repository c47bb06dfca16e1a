"""The arguments of `rr.moe`, and what must hold of their shapes and types."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from rocroller.api.arguments import Array, parts_of
from rocroller.api.kernel import output_parts
from rocroller.api.scaled import Scaled
from rocroller.api.specs import Spec, is_array
from rocroller.command.groups import INDEX_TYPES
from rocroller.command.product import ACTIVATION_TYPES, WEIGHT_TYPES
from rocroller.dtypes import bf16, f16, f32
from rocroller.errors import Error
from rocroller.expr import INDEX_MAX
from rocroller.runtime import Gpu, View
from rocroller.runtime.launch import common_gpu

_TOKEN_TYPES = (bf16, f16, f32)
_MAX_CHOICES = 32  # the kernel that adds them holds each one's slot and weight in registers
_OPTIONAL = ("w_up", "bias_in", "bias_up", "bias_out")
MATRICES = ("w_in", "w_up", "w_out")


class LayerArrays(NamedTuple):
    """`w_up` is None if `w_in` has the gate's rows and then its own. Likewise `bias_up`."""

    x: Any
    w_in: Any
    w_up: Any
    w_out: Any
    experts: Any
    weights: Any
    bias_in: Any
    bias_up: Any
    bias_out: Any


def halves(given: Any, name: str) -> tuple[Any, Any]:
    """The gate's part and up's, or else the whole and None."""
    if not isinstance(given, (tuple, list)):
        return given, None
    if len(given) != 2 or given[0] is None or given[1] is None:
        raise Error(f"{name} must be one array, or a pair of arrays (gate, up)")
    return given[0], given[1]


def checked(given: LayerArrays, outs: Sequence[Any]) -> tuple[dict[str, View], Gpu | None]:
    """The View of each that is not None, and their device."""
    views, placed = dict[str, View](), dict[str, View]()
    for name, operand in zip(LayerArrays._fields, given, strict=True):
        label = _label(name, given)
        parts = {role: x for role, x in parts_of(operand, label).items() if isinstance(x, Array)}
        if operand is None and name in _OPTIONAL:
            continue
        if "data" not in parts or (isinstance(operand, Scaled) and name not in MATRICES):
            raise Error(f"{label} must be an array, not {type(operand).__name__}")
        if any(isinstance(part.array, Spec) for part in parts.values()):
            raise Error(f"{label} is a spec, which has no data; call rr.moe with arrays")
        views[name] = parts["data"].view
        placed |= {f"the {role} of {label}": part.view for role, part in parts.items()}
        placed[label] = views[name]
    _check_tokens(views)
    _check_shapes(views, given)
    sizes = (math.prod(views["experts"].shape), *views["w_out"].shape)
    for what, size in zip(("tokens times k", "E", "H", "I"), sizes, strict=True):
        if size > INDEX_MAX:
            raise Error(f"{what} is {size:,}, and a kernel's sizes are below 2^31; split the work")
    for name in filter(views.get, MATRICES):
        _check_matrix(name, given, views)
    written = [part.view for part in output_parts(outs)]
    x = views["x"]
    if outs and [(out.shape, out.dtype) for out in written] != [(x.shape, x.dtype)]:
        raise Error(f"out must be one array of x's shape {x.shape} and type {x.dtype}")
    return views, common_gpu(placed | ({"out": written[0]} if outs else {}))


def _label(name: str, given: LayerArrays) -> str:
    """As the caller would write it."""
    for first, second in (("w_in", "w_up"), ("bias_in", "bias_up")):
        if name in (first, second) and getattr(given, second) is not None:
            return f"{first}[{int(name == second)}]"
    return name


def _check_tokens(views: dict[str, View]) -> None:
    x, experts, weights = views["x"], views["experts"], views["weights"]
    if x.dtype not in _TOKEN_TYPES or not x.shape:
        raise Error(f"x must be [tokens, H] of bf16, f16 or f32, not {x.shape} of {x.dtype}")
    if experts.dtype not in INDEX_TYPES:
        way = "are it and weights swapped?" if weights.dtype in INDEX_TYPES else "convert it"
        raise Error(f"experts must be int32 or int64, not {experts.dtype}; {way}")
    if weights.dtype.kind != "float" or weights.dtype.bits < 8:
        raise Error(f"weights must be floats, not {weights.dtype}; convert them")
    if not experts.shape or experts.shape[:-1] != x.shape[:-1]:
        wanted = ", ".join([*map(str, x.shape[:-1]), "k"])
        raise Error(f"experts must have shape ({wanted}), not {experts.shape}")
    if not 0 < experts.shape[-1] <= _MAX_CHOICES:
        raise Error(
            f"a token chooses 1 to {_MAX_CHOICES} experts, not {experts.shape[-1]}; for more, add "
            "the results of several calls"
        )
    if weights.shape != experts.shape:
        raise Error(f"weights must have the shape {experts.shape} of experts, not {weights.shape}")


def _check_shapes(views: dict[str, View], given: LayerArrays) -> None:
    hidden, shape = views["x"].shape[-1], views["w_out"].shape
    if len(shape) != 3 or shape[1] != hidden or not shape[0]:
        way = "; is a .mT missing?" if shape[2:] == (hidden,) else ""
        raise Error(f"w_out must be [E, H, I] with H = {hidden} and E at least 1, not {shape}{way}")
    count, _, inner = shape
    rows = {name: inner if name in views else 2 * inner for name in ("w_up", "bias_up")}
    wanted = {
        **dict.fromkeys(("w_in", "w_up"), (count, rows["w_up"], hidden)),
        **dict.fromkeys(("bias_in", "bias_up"), (count, rows["bias_up"])),
        "bias_out": (count, hidden),
    }
    for name, view in views.items():
        if view.shape != wanted.get(name, view.shape):
            way = "; is a .mT missing?" if view.shape[:0:-1] == wanted[name][1:] else ""
            raise Error(
                f"{_label(name, given)} must have shape {wanted[name]} to go with w_out's {shape}, "
                f"not {view.shape}{way}"
            )


def _check_matrix(name: str, given: LayerArrays, views: dict[str, View]) -> None:
    w, label = getattr(given, name), _label(name, given)
    dtype, tokens = views[name].dtype, views["x"].dtype
    if dtype is not tokens and not (dtype in WEIGHT_TYPES and tokens in ACTIVATION_TYPES):
        wanted = "bf16 or f16" if dtype in WEIGHT_TYPES else dtype
        raise Error(f"{label} is {dtype}, and x is {tokens}; convert x to {wanted}")
    if not isinstance(w, Scaled):
        return
    if w.transposed:
        raise Error(
            f"{label} must be quantised along its last axis; is a .mT missing, or too many?"
        )
    rows, half = w.block[0] or 1, views["w_out"].shape[2]
    if label == "w_in" and is_array(w.scales) and half % rows:
        raise Error(
            f"in w_in, gate and up share a block of scales, since I = {half} is no multiple of "
            f"{rows}; quantise each, and pass the pair"
        )
