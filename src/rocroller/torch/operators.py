"""Kernels as PyTorch operators, so that its tracers and transforms see every call."""

from __future__ import annotations

import base64
import functools
import inspect
import zlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from rocroller import dtypes
from rocroller.api import autograd, forms, gemm, kernel, linear, quantize, results
from rocroller.api.attention import calls as attention
from rocroller.api.experts import grouped, layer
from rocroller.api.experts.gating import gating_of, is_gating
from rocroller.api.scaled import let_torch_load
from rocroller.command.node import CODE_TYPES
from rocroller.errors import Error
from rocroller.expr import INDEX_MAX
from rocroller.files import MAX_BYTES
from rocroller.runtime.arrays import refuse_subclass
from rocroller.torch import fakes, flattening, names
from rocroller.torch.gradients.operator import backward, keep_inputs
from rocroller.torch.no_backward import refuse_derivatives, refuse_out

_ARGUMENTS = f"str callee, str stored, {flattening.SCHEMA}"
# Each has `run` and `dispatcher`.
_FAMILIES = {
    "matmul": gemm,
    "linear": linear,
    "quantize": quantize,
    "attention": attention,
    "grouped_matmul": grouped,
}
_ARGUMENT_COUNTS = {"matmul": 5, "linear": 3, "quantize": 1, "grouped_matmul": 4, "moe": 9}
_MARK = torch.uint64  # no kernel has a result of this type
_VERSION = flattening.FORMAT.version
_CODE_TYPES = tuple(dtype.name for dtype in (*CODE_TYPES, dtypes.i8))


class _Callee(NamedTuple):
    run: Callable[[Any, Any], Any]  # on (arguments, outputs)
    faked: Callable[[Any], fakes.FakeResults]  # for arguments
    form: Sequence[Any]
    marks_tuples: bool = False


def call(
    callee: tuple[Any, ...], args: Sequence[Any], outs: Sequence[Any] = (), detach: bool = False
) -> Sequence[Any]:
    """The outputs of ("kernel", token), or of "moe" or one of the _FAMILIES with its options.

    `call_jitted` has another kind of callee.
    With `detach`, they are as an eager call's. Otherwise autograd follows them.
    """
    flat: dict[str, list[Any]] = {"tensor": [], "whole": [], "real": []}
    form = [flattening.flatten(argument, flat) for argument in args]
    tensors, wholes, reals = flat.values()
    if not all(isinstance(out, torch.Tensor) for out in outs):
        raise Error("while PyTorch traces a call, out must be a tensor too, and no Scaled")
    for tensor in (*tensors, *outs):
        if not isinstance(tensor, (FakeTensor, FunctionalTensor)):
            refuse_subclass(torch, tensor)
    if not torch.compiler.is_compiling():
        refuse_derivatives(tensors)
        if detach:
            autograd.before_launch(tensors, ())
            tensors = [tensor.detach() for tensor in tensors]
    text, stored = f"{(_VERSION, callee, form)!r}", _stored(callee)
    if not outs:
        return _regrouped(torch.ops.rocroller.call(text, stored, tensors, wholes, reals))
    if torch.is_grad_enabled():
        autograd.check_outs(outs)
        if not detach:
            refuse_out(tensors)
    flattened = (text, stored, [tensor.detach() for tensor in tensors], wholes, reals)
    if torch.compiler.is_compiling() or _follows_writes():
        torch.ops.rocroller.call_into(*flattened, list(outs))
        return outs
    made = [x for x in torch.ops.rocroller.call(*flattened) if x.dtype != _MARK]
    if [(x.shape, x.dtype) for x in made] != [(x.shape, x.dtype) for x in outs]:
        raise Error(f"out must be {len(made)} array(s) of the results' shape and types")
    return [out.copy_(result) for out, result in zip(outs, made, strict=True)]


def call_jitted(function: Any, parts: forms.Parts, out: Any) -> Any:
    """The result of a function from `rr.jit`, which is traced where the sizes are known."""
    objects = tuple([name_of(each) for each in parts.objects])
    callee = ("jit", name_of(function), parts.form, objects)
    made = call(callee, parts.leaves, kernel.as_tuple(out), detach=True)
    if out is not None:
        return tuple(made) if isinstance(out, (tuple, list)) else made[0]
    return made[0] if len(made) == 1 else tuple([x for x in made if not _is_mark(x)])


def name_of(value: Any) -> str:
    """By which a callee refers to a function or a constant."""
    if not torch.compiler.is_dynamo_compiling():
        return names.name_of(value)
    from rocroller.torch import dynamo

    return dynamo.constant_of_object(names.name_of, value)


def _follows_writes() -> bool:
    """`torch.jit.trace` would drop an operator with no result, and `torch.func` refuses one."""
    return not (torch._C._is_tracing() or torch._C._are_functorch_transforms_active())


def _stored(callee: tuple[Any, ...]) -> str:
    """A graph that may outlive the Kernel, or the process, carries the kernel itself."""
    if callee[0] != "kernel":
        return ""
    if not torch.compiler.is_dynamo_compiling():
        return _as_text(callee[1])
    from rocroller.torch import dynamo

    return dynamo.constant(_if_exporting, callee[1])


def _if_exporting(token: str) -> str:
    return _as_text(token) if getattr(torch.compiler, "_is_exporting_flag", True) else ""


@functools.lru_cache(maxsize=256)
def _as_text(token: str) -> str:
    return base64.b64encode(zlib.compress(kernel.find(token)._to_bytes())).decode()


def _from_text(stored: str) -> bytes:
    """No more than a file may hold is unpacked. What is cut short is then refused as damaged."""
    try:
        return zlib.decompressobj().decompress(base64.b64decode(stored), MAX_BYTES)
    except zlib.error:
        raise Error("the exported kernel is damaged; export the program again") from None


_callees: dict[str, _Callee] = {}


def run(text: str, stored: str, *flat: Any) -> list[torch.Tensor]:
    """The operator's work, for callers that need nothing of PyTorch's dispatcher."""
    found = _callee(text, stored)
    returned = found.run(flattening.arguments(found.form, *flat), ())
    made = kernel.as_tuple(returned)
    return _marked(
        results.flattened(made), results.described(made), found, isinstance(returned, tuple)
    )


def _callee(text: str, stored: str) -> _Callee:
    if text not in _callees:
        callee, form = flattening.described(text)
        with flattening.reading():
            family, *options = callee
            _check(family, options, form)
            if family == "kernel":
                _callees[text] = _of_kernel(form, stored, *options)
            elif family == "moe":
                _callees[text] = _of_experts(form, *options)
            elif family == "jit":
                _callees[text] = _of_jitted(form, *options)
            else:
                _callees[text] = _of_family(form, _FAMILIES[family], *options)
    return _callees[text]


def _check(family: str, options: Sequence[Any], form: Sequence[Any]) -> None:
    """What the families take on trust, since only a damaged program could break it."""
    if len(form) != _ARGUMENT_COUNTS.get(family, len(form)):
        raise ValueError
    if family == "attention" and not all(0 <= each <= INDEX_MAX for each in options[0]):
        raise ValueError
    activation = options[0] if family == "linear" else None
    if family == "moe" and is_gating(options[0]):
        activation = gating_of(options[0]).name
    if activation not in (None, *linear.ACTIVATIONS):
        raise ValueError


def _of_family(form: Any, module: ModuleType, *options: Any) -> _Callee:
    inspect.signature(module.run).bind((), (), *options)
    return _Callee(
        lambda args, outs: module.run(args, outs, *options),
        functools.partial(fakes.traced, module.dispatcher(*options)),
        form,
    )


def _of_kernel(form: Any, stored: str, token: str) -> _Callee:
    try:
        found = kernel.find(token)
    except Error:
        if not stored:
            raise
        found = kernel._from_bytes(_from_text(stored), "the exported kernel")
    faked = functools.partial(fakes.results, found.command, found._signature)
    return _Callee(found._run_now, faked, form)


def _of_jitted(form: Any, name: str, call_form: Any, object_names: Sequence[str]) -> _Callee:
    function, objects = names.find(name), [names.find(each) for each in object_names]
    return _Callee(
        functools.partial(function._run_now, call_form, objects),
        lambda args: fakes.traced_variant(function._variant(call_form, objects), args),
        form,
        marks_tuples=True,
    )


def _of_experts(form: Any, name: str, arch: str | None) -> _Callee:
    activation = name if is_gating(name) else names.find(name)
    run = functools.partial(layer.run, activation=activation, arch=arch)
    return _Callee(run, lambda args: fakes.like(args[0], "x"), form)


def _marked(
    arrays: list[torch.Tensor],
    scaled: Sequence[tuple[results.ScaledResult, int]],
    callee: _Callee,
    is_tuple: bool,
) -> list[torch.Tensor]:
    """An operator gives only a list of tensors. The shapes of empty ones at its end tell the rest.

    That is, which pairs make a Scaled, and for a jitted function, whether it gave `(y,)` or `y`.
    """
    shapes: list[tuple[int, ...]] = [
        (0, x.codes, _CODE_TYPES.index(x.dtype), x.depth or 0, int(x.transposed), k)
        for x, k in scaled
    ]
    if callee.marks_tuples and is_tuple and len(arrays) - len(scaled) == 1:
        shapes.append((0,))
    return [*arrays, *(arrays[0].new_empty(shape, dtype=_MARK) for shape in shapes)]


def _is_mark(result: Any) -> bool:
    return isinstance(result, torch.Tensor) and result.dtype == _MARK


def _regrouped(marked: Sequence[torch.Tensor]) -> list[Any]:
    """With each Scaled put together, and without its mark."""
    others, scaled = [], []
    for tensor in marked:
        if _is_mark(tensor) and tensor.ndim > 1:
            codes, dtype, depth, transposed = [int(n) for n in tensor.shape[1:-1]]
            form = results.ScaledResult(codes, _CODE_TYPES[dtype], depth or None, transposed > 0)
            scaled.append((form, tensor.shape[-1]))
        else:
            others.append(tensor)
    return results.grouped(others, scaled)


@torch.library.custom_op("rocroller::call", mutates_args=(), schema=f"({_ARGUMENTS}) -> Tensor[]")
def _call(callee: str, stored: str, *flat: Any) -> list[torch.Tensor]:
    return run(callee, stored, *flat)


@torch.library.custom_op(
    "rocroller::call_into",
    mutates_args=("outs",),
    schema=f"({_ARGUMENTS}, Tensor(a!)[] outs) -> ()",
)
def _call_into(callee: str, stored: str, *flat: Any) -> None:
    found = _callee(callee, stored)
    found.run(flattening.arguments(found.form, *flat[:-1]), tuple(flat[-1]))


@_call.register_fake
def _outputs(callee: str, stored: str, *flat: Any) -> list[torch.Tensor]:
    found = _callee(callee, stored)
    arrays, scaled, is_tuple = found.faked(flattening.arguments(found.form, *flat))
    return _marked(arrays, scaled, found, is_tuple)


def _entry(tensors: Sequence[Any], dims: Sequence[int | None], index: int) -> list[Any]:
    pairs = zip(tensors, dims, strict=True)
    return [tensor if dim is None else tensor.select(dim, index) for tensor, dim in pairs]


@_call.register_vmap
def _call_for_each(info: Any, dims: Any, callee: str, stored: str, tensors: Any, *rest: Any) -> Any:
    """One launch for each entry of the batch, since a Kernel's rank is fixed."""
    if not info.batch_size:
        raise Error("vmap of a kernel needs a batch that is not empty")
    entries = [
        _call(callee, stored, _entry(tensors, dims[2], index), *rest)
        for index in range(info.batch_size)
    ]
    return [torch.stack(each) for each in zip(*entries, strict=True)], [0] * len(entries[0])


_call_into.register_fake(lambda *_: None)
_call.register_autograd(backward, setup_context=keep_inputs)
let_torch_load()
