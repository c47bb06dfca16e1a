"""Kernels as PyTorch operators, so that its tracers and transforms see every call.

An operator takes only text, tensors and numbers. Its text is a Python literal: the callee, and the
form that puts the tensors and numbers back together as arguments. Exported programs store that
text, so it opens with a version.
"""

from __future__ import annotations

import ast
import base64
import functools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from rocroller import dtypes
from rocroller.api import autograd, forms, gemm, kernel, linear, quantize, results
from rocroller.api.attention import calls as attention
from rocroller.api.experts import grouped, layer
from rocroller.api.scaled import Scaled, let_torch_load
from rocroller.api.specs import is_number
from rocroller.command.node import CODE_TYPES
from rocroller.command.product import MX_BLOCK
from rocroller.errors import Error
from rocroller.formats import Format
from rocroller.runtime.arrays import refuse_subclass
from rocroller.runtime.formulas import as_python
from rocroller.torch import fakes, names


def _with_blocks(described: list[Any]) -> list[Any]:
    """Since version 2, a scaled operand has zeros, a global scale, an order and a block."""
    for argument in described[1]:
        if isinstance(argument, list):
            argument[3][2:2] = [None, None, None, *MX_BLOCK]
    return described


FORMAT = Format((_with_blocks,))
NO_BACKWARD = "rocroller's kernels have no backward pass; train with torch.nn's own layers"
_ARGUMENTS = "str callee, str stored, Tensor[] tensors, SymInt[] wholes, float[] reals"
# Each has `run` and `dispatcher`.
_FAMILIES = {
    "matmul": gemm,
    "linear": linear,
    "quantize": quantize,
    "attention": attention,
    "grouped_matmul": grouped,
}
_MARK = torch.uint64  # no kernel has a result of this type
_VERSION = FORMAT.version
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
    With `detach`, they are as an eager call's. Otherwise a backward pass through them fails.
    """
    flat: dict[str, list[Any]] = {"tensor": [], "whole": [], "real": []}
    form = [_flatten(argument, flat) for argument in args]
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


def refuse_derivatives(tensors: Sequence[torch.Tensor]) -> None:
    """`torch.func` and forward mode would take a missing derivative for 0."""
    functorch = torch._C._functorch
    for tensor in map(unbatched, tensors):
        if (functorch.is_gradtrackingtensor(tensor) and tensor.requires_grad) or _has_tangent(
            tensor
        ):
            raise Error(NO_BACKWARD)


def unbatched(tensor: torch.Tensor) -> torch.Tensor:
    """What `torch.vmap` has wrapped, which alone knows whether it requires grad."""
    while torch._C._functorch.is_batchedtensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def refuse_out(tensors: Sequence[torch.Tensor]) -> None:
    """An `out` has no history, through which a backward pass could come to be refused."""
    if any([tensor.requires_grad for tensor in tensors]):  # noqa: C419 (for `torch.compile`)
        raise Error(
            "an input requires grad, and out= would hide that there is no backward pass; leave it "
            "out, or call under torch.no_grad()"
        )


def _has_tangent(tensor: torch.Tensor) -> bool:
    forward_ad = torch.autograd.forward_ad
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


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


def _flatten(argument: Any, flat: dict[str, list[Any]]) -> Any:
    """The argument's form. Its tensors and numbers go to `flat`."""
    if argument is None:
        return None
    if isinstance(argument, Scaled):
        parts = [
            _flatten(x, flat) for x in (*argument._arrays, *argument.block, *argument.stored_shape)
        ]
        return [argument.dtype.name, argument.transposed, argument.shuffled, parts]
    if isinstance(argument, torch.Tensor):
        kind = "tensor"
    elif isinstance(argument, (int, torch.SymInt)):
        kind, argument = "whole", argument + 0
    elif isinstance(argument, (float, torch.SymFloat)):
        kind, argument = "real", float(argument)
    elif is_number(argument):
        return _flatten(as_python(argument), flat)
    else:
        raise Error("while PyTorch traces a call, a kernel takes only its tensors, and numbers")
    flat[kind].append(argument)
    return kind


def _arguments(form: Sequence[Any], *flat: Sequence[Any]) -> tuple[Any, ...]:
    sources: dict[str, Iterator[Any]] = dict(
        zip(("tensor", "whole", "real"), map(iter, flat), strict=True)
    )

    def read(part: Any) -> Any:
        if not isinstance(part, list):
            return next(sources[part]) if isinstance(part, str) else part
        dtype, transposed, shuffled, parts = part
        data, scales, zeros, factor, order, *sizes = map(read, parts)
        # `torch.jit.trace` makes tensors of sizes.
        rows, depth, *shape = [int(n) if isinstance(n, torch.Tensor) else n for n in sizes]
        stored = (dtypes.dtype(dtype), tuple(shape), transposed, shuffled)
        return Scaled(data, scales, *stored, (rows, depth), zeros, factor, order)

    return tuple(map(read, form))


_callees: dict[str, _Callee] = {}


def opened(text: str, *flat: Sequence[Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The callee and the arguments that `call` was given, from those of the operator."""
    callee, form = _described(text)
    return tuple(callee), _arguments(form, *flat)


def run(text: str, stored: str, *flat: Any) -> list[torch.Tensor]:
    """The operator's work, for callers that need nothing of PyTorch's dispatcher."""
    found = _callee(text, stored)
    returned = found.run(_arguments(found.form, *flat), ())
    made = kernel.as_tuple(returned)
    return _marked(
        results.flattened(made), results.described(made), found, isinstance(returned, tuple)
    )


def _described(text: str) -> list[Any]:
    version, *described = ast.literal_eval(text)
    return FORMAT.migrated(described, version, "the exported program")


def _callee(text: str, stored: str) -> _Callee:
    if text not in _callees:
        (family, *options), form = _described(text)
        if family == "kernel":
            found = _kernel(options[0], stored)
            faked = functools.partial(fakes.results, found.command, found._signature)
            callee = _Callee(found._run_now, faked, form)
        elif family == "moe":
            callee = _of_experts(form, *options)
        elif family == "jit":
            callee = _of_jitted(form, *options)
        else:
            module = _FAMILIES[family]
            callee = _Callee(
                lambda args, outs: module.run(args, outs, *options),
                functools.partial(fakes.traced, module.dispatcher(*options)),
                form,
            )
        _callees[text] = callee
    return _callees[text]


def _of_jitted(form: Any, name: str, call_form: Any, object_names: Sequence[str]) -> _Callee:
    function, objects = names.find(name), [names.find(each) for each in object_names]
    return _Callee(
        functools.partial(function._run_now, call_form, objects),
        lambda args: fakes.traced_variant(function._variant(call_form, objects), args),
        form,
        marks_tuples=True,
    )


def _of_experts(form: Any, name: str, arch: str | None) -> _Callee:
    activation = name if name in linear.ACTIVATIONS else names.find(name)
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


def _kernel(token: str, stored: str) -> kernel.Kernel:
    try:
        return kernel.find(token)
    except Error:
        if not stored:
            raise
    return kernel._from_bytes(zlib.decompress(base64.b64decode(stored)), "the exported kernel")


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
    found.run(_arguments(found.form, *flat[:-1]), tuple(flat[-1]))


@_call.register_fake
def _outputs(callee: str, stored: str, *flat: Any) -> list[torch.Tensor]:
    found = _callee(callee, stored)
    arrays, scaled, is_tuple = found.faked(_arguments(found.form, *flat))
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


# `torch.compile` traces the backward pass even if it never runs, so the refusal is an operator too.
@torch.library.custom_op("rocroller::gradient", mutates_args=())
def _gradient(of: torch.Tensor, given: torch.Tensor) -> torch.Tensor:
    raise Error(NO_BACKWARD)


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[2])
    ctx.of_numbers = [None if numbers else [] for numbers in inputs[3:]]


def _backward(ctx: Any, given: list[torch.Tensor]) -> tuple[Any, ...]:
    gradients = [_gradient(t, given[0]) if t.requires_grad else None for t in ctx.saved_tensors]
    return None, None, gradients, *ctx.of_numbers


_gradient.register_fake(lambda of, given: torch.empty_like(of))
_call_into.register_fake(lambda *_: None)
_call.register_autograd(_backward, setup_context=_keep_inputs)
let_torch_load()
