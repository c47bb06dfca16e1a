"""`rr.moe`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np

from rocroller import settings
from rocroller.api import autograd
from rocroller.api.experts import activations, parts
from rocroller.api.experts.operands import LayerArrays, halves
from rocroller.api.experts.plan import LayerPlan, plan_for
from rocroller.api.fast_path import describe
from rocroller.api.jit import Jitted
from rocroller.api.kernel import as_tuple, on_a_gpu
from rocroller.api.language.value import Value
from rocroller.api.specs import view_of
from rocroller.errors import Error
from rocroller.runtime import arrays

_MAX_PLANS = 4096
_plans: dict[Any, LayerPlan] = {}


def moe(
    x: Any,
    w_in: Any,
    w_out: Any,
    experts: Any,
    weights: Any,
    activation: str | Callable[[Any, Any], Any] = "silu",
    bias_in: Any = None,
    bias_out: Any = None,
    out: Any = None,
    arch: str | None = None,
    stream: Any = None,
) -> Any:
    """A layer of gated experts: for each token, the weighted sum of its chosen experts' results.

    Nothing is read back from the device, so one captured graph serves any routing. The result has
    x's shape and type. Any of the matrices may be a Scaled.

    Args:
        x: [..., H], the tokens.
        w_in: [E, 2 I, H] with the gate's rows first, or a pair (gate, up) of [E, I, H] each.
        w_out: [E, H, I].
        experts: [..., k], int32 or int64: each token's choices. One of -1 adds nothing.
        weights: [..., k], floats: what each choice's result is multiplied by.
        activation: A name such as "silu" or "gelu_tanh", for that function of the gate times up.
            Or a function of (gate, up), which is traced and computes in f32.
        bias_in: [E, 2 I], or a pair of [E, I] each.
        bias_out: [E, H].
    """
    if isinstance(x, Value):
        raise Error("rr.moe is several kernels; call it outside the traced function")
    args = x, *halves(w_in, "w_in"), w_out, experts, weights, *halves(bias_in, "bias_in"), bias_out
    if isinstance(activation, str):
        activation = activations.name_of(activation)
    return call(args, as_tuple(out), activation, arch, stream)


def call(
    args: tuple[Any, ...], outs: tuple[Any, ...], activation: Any, arch: Any, stream: Any = None
) -> Any:
    """On the LayerArrays. The activation is the text of a Gating, or a user's function."""
    if not autograd.is_watched((*args, *outs)):
        return _run_now(args, outs, activation, arch, stream)
    if stream is not None or not _is_fixed(activation):
        return autograd.call_with_a_closure_or_a_stream(
            _run_now, args, outs, activation, arch, stream
        )
    name = activation if isinstance(activation, str) else autograd.name_of(activation)
    return autograd.call_operator(("moe", name, arch), args, outs)[0]


def run(
    args: tuple[Any, ...], outs: tuple[Any, ...], activation: Any, arch: Any, stream: Any = None
) -> Any:
    if stream is not None and (first := on_a_gpu(args)):
        library, index = first
        with library.using(arrays.stream_handle(stream), index):
            return run(args, outs, activation, arch)
    if not (arch is None or isinstance(arch, str)):
        raise Error("arch must be a name such as 'gfx942'")
    opened, numbers = activations.opened(activation)
    layout, slots = describe((*args, *numbers, None, *outs))
    plan = _plans.get(key := (layout, opened, arch))
    if plan is None:
        if len(_plans) >= _MAX_PLANS:
            _plans.clear()
        plan = _plans[key] = plan_for(LayerArrays(*args), outs, opened, arch)
    if plan.is_on_host:
        _check_experts(view_of(LayerArrays(*args).experts).owner, plan.expert_count)
    if plan.parts > 1:
        rest = functools.partial(run, activation=activation, arch=arch, stream=stream)
        return parts.run(rest, LayerArrays(*args), outs, plan.parts)
    return plan.kernels.run((*args, *numbers), outs, slots, stream)


def _is_fixed(activation: Any) -> bool:
    """Whether a graph can name it. PyTorch takes all functions that share their code for one."""
    if isinstance(activation, FunctionType):
        # With further parameters it has defaults, which are as a closure.
        code = activation.__code__
        return not code.co_freevars and code.co_argcount == 2 and not code.co_kwonlyargcount
    return isinstance(activation, (str, Jitted))


def _run_now(args: tuple[Any, ...], outs: Any, activation: Any, arch: Any, stream: Any) -> Any:
    launch = functools.partial(run, args, outs, activation, arch, stream)
    if isinstance(activation, str) and not outs and stream is None:
        return autograd.with_gradients(launch, ("moe", activation, arch), args)
    return autograd.with_no_backward(launch, args, outs)


settings.listeners.append(_plans.clear)


def _check_experts(experts: np.ndarray, count: int) -> None:
    """Only on the host, where it needs no wait for a device."""
    with arrays.needing_memory(experts.shape):
        strays = np.argwhere((experts < -1) | (experts >= count))
    for at in strays[:1]:
        raise Error(
            f"experts{at.tolist()} is {experts[tuple(at)]}, and there are {count} experts; give 0 "
            f"to {count - 1}, or -1 for none"
        )
