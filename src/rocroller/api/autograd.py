"""Keeping PyTorch informed of calls that do not go through it. Nothing here imports PyTorch."""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from rocroller.errors import Error

_Function = TypeVar("_Function", bound=Callable[..., Any])
_DETACHED = (
    "an input of a rocroller kernel requires grad, but kernels have no backward pass, so the "
    "result is detached and no gradient flows through it; call under torch.no_grad(), or detach it"
)
_has_warned = False

# `rocroller.torch`, which stands above this package, fills these in.
call_operator: Any = None
outside_graph: Any = None
call_jitted: Any = None
refuse_backward: Any = None
follow_gradients: Any = None
name_of: Any = None


def is_tracing() -> bool:
    """Whether PyTorch traces or transforms all calls on its tensors."""
    torch = sys.modules.get("torch")
    if torch is None:
        return False
    if torch.compiler.is_compiling():
        return True
    state = torch._C
    return bool(
        state._len_torch_dispatch_stack()
        or state._are_functorch_transforms_active()
        or state._is_tracing()
        or torch.autograd.forward_ad._current_level >= 0
        or (state._is_torch_function_mode_enabled() and _is_recording(torch))
    )


def is_watched(values: Sequence[Any]) -> bool:
    """Whether PyTorch traces or transforms this call, and so must get it as an operator."""
    torch = sys.modules.get("torch")
    if torch is None:
        return False
    if is_tracing():
        return torch.compiler.is_compiling() or bool(tensors_of(values))
    plain = _plain_types(torch)
    if plain.issuperset(map(type, values)):
        return False
    for value in values:  # a scaled operand, most likely
        if type(value) not in plain:
            parts = value._arrays if hasattr(type(value), "_arrays") else (value,)
            if not plain.issuperset(map(type, parts)):
                return any(map(_has_own_dispatch, tensors_of(values)))
    return False


def before_launch(args: Sequence[Any], outs: Sequence[Any], workspace: Any = None) -> None:
    """Tells autograd of the writes to come, and the user of a gradient that will be cut."""
    global _has_warned
    torch = sys.modules.get("torch")
    if torch is None:
        return
    if torch.is_grad_enabled():
        if outs:
            check_outs(outs)
        if not _has_warned and _requires_grad(args):
            _has_warned = True
            warnings.warn(_DETACHED, stacklevel=3)
    if outs or workspace is not None:
        for tensor in tensors_of((*outs, workspace)):
            torch.autograd.graph.increment_version(tensor)


def with_no_backward(launch: Callable[[], Any], args: Sequence[Any], outs: Sequence[Any]) -> Any:
    """The results of `launch`. A backward pass that reaches them raises."""
    torch = sys.modules.get("torch")
    if torch is None or not ((torch.is_grad_enabled() and _requires_grad(args)) or is_tracing()):
        if outs:
            before_launch((), outs)
        return launch()
    return refuse_backward(launch, tensors_of(args), outs)


def with_gradients(launch: Callable[[], Any], callee: tuple[Any, ...], args: Sequence[Any]) -> Any:
    """The result of `launch`, which does what the operator would for a callee with gradients."""
    torch = sys.modules.get("torch")
    if torch is None or not (torch.is_grad_enabled() and _requires_grad(args)):
        return launch()
    return follow_gradients(launch, callee, args)


def check_outs(outs: Sequence[Any]) -> None:
    """Its history would go on giving gradients for the values that it no longer holds."""
    if _requires_grad(outs):
        raise Error(
            "out requires grad, and kernels have no backward pass; detach it, or call under "
            "torch.no_grad()"
        )


def blame_autocast(error: Error, args: Sequence[Any]) -> None:
    """Adds to a refusal the cause of its types, if that is autocast."""
    for tensor in tensors_of(args):
        torch, device = sys.modules["torch"], tensor.device.type
        is_on = device in ("cpu", "cuda") and torch.is_autocast_enabled(device)
        if is_on and tensor.dtype == torch.get_autocast_dtype(device) and "f32" in str(error):
            error.args = (f"{error} (autocast is on, and kernels do not follow it; cast with .to)",)
            return


def unrecorded(function: _Function) -> _Function:
    """For work that no graph can hold: `torch.compile` breaks its graph; tracers are refused."""

    def checked(*args: Any, **options: Any) -> Any:
        refuse_recording(function.__name__.replace("_", " "), (*args, *options.values()))
        return function(*args, **options)

    @functools.wraps(function)
    def guarded(*args: Any, **options: Any) -> Any:
        if "torch._dynamo" not in sys.modules:
            return checked(*args, **options)
        return outside_graph(checked, *args, **options)

    return guarded  # type: ignore[return-value]


@unrecorded
def call_with_a_closure_or_a_stream(run: Callable[..., Any], args: Any, *others: Any) -> Any:
    """No operator can take those, so such a call runs at once."""
    return run(args, *others)


def refuse_recording(what: str, values: Sequence[Any]) -> None:
    if tensors_of(values) and _is_recording(sys.modules["torch"]):
        raise Error(f"PyTorch cannot trace {what}; do that before or after the traced function")


def tensors_of(values: Iterable[Any]) -> list[Any]:
    """The PyTorch tensors among `values`, also those in a tuple or a scaled operand."""
    torch, found = sys.modules.get("torch"), []
    for value in values if torch else ():
        if value is None or type(value) is float:  # sooner than the tests below would say
            continue
        if isinstance(value, torch.Tensor):  # type: ignore[union-attr]
            found.append(value)
        elif isinstance(value, (tuple, list)):
            found += tensors_of(value)
        elif hasattr(type(value), "_arrays"):
            found += tensors_of(value._arrays)
    return found


def _is_recording(torch: Any) -> bool:
    make_fx = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return bool(make_fx and make_fx.get_proxy_mode()) or torch._C._is_tracing()


@functools.cache
def _plain_types(torch: Any) -> frozenset[type]:
    """Those of most arguments. None has a dispatch of its own, or holds a tensor that has."""
    return frozenset({torch.Tensor, torch.nn.Parameter, float, int, bool, type(None)})


def _requires_grad(values: Sequence[Any]) -> bool:
    for tensor in tensors_of(values):  # noqa: SIM110 (a generator would slow every call)
        if tensor.requires_grad:
            return True
    return False


def _has_own_dispatch(tensor: Any) -> bool:
    return type(tensor).__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__
