"""One call's arguments as the Command's tensors: checked, and copied only if they must be."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from rocroller import logs
from rocroller.api import blocks
from rocroller.api.arguments import Argument, Array, gathered_order, parts_of
from rocroller.api.language.terms import Cut
from rocroller.api.signature import (
    Dim,
    Extents,
    NewArray,
    Signature,
    Use,
    is_depth,
    is_named,
)
from rocroller.command import AnyCommand, Scalar, Tensor
from rocroller.dtypes import FP8_TYPES, DType
from rocroller.errors import Error
from rocroller.runtime import View, arrays
from rocroller.runtime.launch import common_gpu

_DAMAGED = "if the kernel was loaded, its file is damaged, so save it again"


class Binding:
    """With `dry`, nothing is allocated or copied: new arrays are Views at address 0.

    Attributes:
        views: Each tensor of the Command, with its axes.
        scalars: Each scalar of the Command.
        host_inputs: The numbers and sizes that the host computed scalars from.
        offsets: For each tensor, the bytes from the caller's array to the slice that it is.
        outputs: The arrays that the caller gets.
        scaled: Which of those make a Scaled, and its K.
        allocators: What made them, unless the caller gave them.
        pending: Pairs of the caller's output and the array that stands in for it.
        copies: For each copy of an input that the kernel reads, what fills it.
    """

    def __init__(
        self,
        command: AnyCommand,
        signature: Signature,
        arguments: Sequence[Argument],
        outs: Sequence[Array],
        dry: bool = False,
    ) -> None:
        self._signature, self._arguments, self._dry = signature, arguments, dry
        self._axes = command.axes
        self._declared = {each.name: each for each in command.arguments}
        self.views: dict[str, View] = {}
        self.offsets: dict[str, int] = {}
        self.scalars: dict[str, Any] = {}
        self.outputs: list[Any] = []
        self.allocators: list[Callable[[], Any]] = []
        self.pending: list[tuple[Any, Any]] = []
        self.copies: list[Callable[[], None]] = []

        if unused := [signature.parameters[i] for i in signature.absent if arguments[i]]:
            raise Error(f"{unused[0]} must be None, as its example was; compile a kernel with it")
        given = {use: self._given(use) for use in signature.uses}
        parts = {use: part for use, part in given.items() if use.dims is not None}
        self.scalars = {u.name: x for u, x in given.items() if u.name and u.dims is None}
        self._extents = self._solve(parts, outs)
        self.host_inputs = signature.host.inputs(arguments, signature.parameters)
        self.scalars |= signature.host.computed(self.host_inputs)
        self.sizes = signature.sizes(self._extents)
        named = {self._label(use): part.view for use, part in parts.items()}
        self.gpu = common_gpu(named | {f"out[{i}]": out.view for i, out in enumerate(outs)})
        self.example = next((part.array for part in (*outs, *parts.values())), np.empty(0))
        for use, part in parts.items():
            if use.name:
                self.views[use.name] = self._input(use, self._cut(use.name, part, use.cuts))
        if not dry and not self.gpu:
            command.check_tables(lambda tensor: _indices(self.views[tensor.name]), self.sizes)
        results = signature.new_results(command, self._extents)
        if outs and len(outs) != len(results):
            raise Error(f"out must be {len(results)} array(s), not {len(outs)}")
        wholes = [*map(_checked, outs, results)] or [*map(self._allocated, results)]
        self.outputs = [whole.array for whole in wholes]
        self.scaled = signature.scaled_results(self._extents)
        self._result_of: dict[str, int] = {}
        for index, (tensor, _) in enumerate(command.outputs):
            self._result_of[tensor.name], cuts = signature.piece(index)
            piece = self._cut(tensor.name, wholes[self._result_of[tensor.name]], cuts)
            self.views[tensor.name] = self._output(tensor, index, piece, is_given=bool(outs))

    @property
    def copied(self) -> bool:
        return bool(self.copies or self.pending)

    def refresh(self, stream: int) -> None:
        """Brings every copy of an input up to date, for a launch that is run again."""
        for part in (
            x for parts in self._arguments for x in parts.values() if isinstance(x, Array)
        ):
            if part.unpacked is not None:
                part.array[...] = parts_of(part.unpacked, "")["data"].array
        for fill in self.copies:
            library = arrays.library(self.example)
            assert library
            with library.using(stream, self.gpu.index) if self.gpu else nullcontext():
                fill()

    def _label(self, use: Use) -> str:
        name = self._signature.parameters[use.parameter]
        return name if use.part == "data" else f"the {use.part} of {name}"

    def _given(self, use: Use) -> Any:
        """The array or number for `use`, if it is what the kernel was compiled for."""
        label, parts = self._label(use), self._arguments[use.parameter]
        part, declared = parts.get(use.part), self._declared.get(use.name or "")
        wanted = {other.part for other in self._signature.uses if other.parameter == use.parameter}
        if parts and wanted != parts.keys():
            odd, name = min(wanted ^ parts.keys()), self._signature.parameters[use.parameter]
            has = "with" if odd in wanted else "without"
            raise Error(f"the kernel was compiled for {name} {has} {odd}; compile another")
        if part is None or isinstance(part, Array) != (use.dims is not None):
            kind = "a number" if use.dims is None else "an array"
            raise Error(f"{label} must be {kind}, as it was when the kernel was compiled")
        if use.dims is None or isinstance(declared, Scalar):
            return part
        if len(part.view.shape) != len(use.dims):
            raise Error(f"{label} must have {len(use.dims)} dimensions, not {part.view.shape}")
        for dim, cut in enumerate(use.cuts):
            if cut and part.view.shape[dim] != cut.length:
                raise Error(
                    f"the kernel needs {label}.shape[{dim}] to be {cut.length}, as the function "
                    "slices it; compile one for these arguments"
                )
        if declared:
            _check_type(label, part.view, declared.dtype)
        if declared and part.blocking != declared.blocking:
            way = "pass it through rr.shuffle" if declared.blocking else "compile a kernel for that"
            raise Error(f"{label} is not shuffled as its example was; {way}")
        depths = [at for at, dim in enumerate(self._data_dims(use)) if is_depth(dim)]
        if part.k_dim is not None and part.k_dim not in depths:
            raise Error(f"{label} must run along K; is a .T missing?")
        shares = use.shares if use.part != "data" else ()
        if shares and not blocks.serves(shares, part.shares, parts["data"].view.shape):
            raise Error(
                f"{label} must be one for each block of {blocks.shown(use.shares)}, not of "
                f"{blocks.shown(part.shares)}; compile a kernel for these arguments"
            )
        return part

    def _data_dims(self, use: Use) -> tuple[Dim, ...]:
        """Those of the data that it goes with, or its own if they have K."""
        if use.part == "data" or (use.shares and any(map(is_depth, use.dims or ()))):
            return use.dims or ()
        uses = self._signature.uses
        return next(x.dims or () for x in uses if (x.parameter, x.part) == (use.parameter, "data"))

    def _solve(self, parts: dict[Use, Array], outs: Sequence[Array]) -> Extents:
        """The extent of each dimension, by NumPy's broadcasting."""
        extents: dict[Dim, int] = dict(self._signature.fixed)
        witnesses = {dim: f"a slice has the extent {extent}" for dim, extent in extents.items()}
        for use, part in parts.items():
            shown = f"{self._label(use)} has shape {part.view.shape}"
            for dim, extent in zip(use.dims or (), use.shape(part.view.shape), strict=True):
                if use.part != "data" or (extent == 1 and not is_named(dim)):
                    continue
                if dim is None:
                    raise Error(f"{shown}, but must have a 1 where its example was broadcast")
                if extents.setdefault(dim, extent) != extent:
                    raise Error(f"the shapes do not fit: {witnesses[dim]}, and {shown}")
                witnesses.setdefault(dim, shown)
        rank = self._signature.rank
        if outs and not self._signature.pieces:  # a Command may have an axis that no input has
            grouped = {dim for group in self._signature.groups.values() for dim in group}
            free = grouped.difference(extents, *(use.dims or () for use in parts))
            own = zip(self._signature.result_dims(0), outs[0].view.shape, strict=False)
            extents |= {dim: extent for dim, extent in own if dim in free}
        return dict.fromkeys(range(rank), 1) | extents

    def _cut(self, name: str, whole: Array, cuts: Sequence[Cut | None]) -> Array:
        if any(cut and cut.length != n for cut, n in zip(cuts, whole.view.shape, strict=False)):
            raise Error(f"{name} is no slice of the shape {whole.view.shape}; {_DAMAGED}")
        part = whole.cut(cuts)
        self.offsets[name] = part.view.address - whole.view.address
        return part

    def _input(self, use: Use, part: Array) -> View:
        tensor, signature = self._tensor(use.name), self._signature
        dims, extents = use.dims or (), use.extents(self._extents)
        pairs = zip(dims, part.view.shape, strict=True)
        if any(n not in (1, extents.get(dim, 1)) for dim, n in pairs):
            raise Error(f"{self._label(use)} cannot have shape {part.view.shape}; {_DAMAGED}")
        if use.ordered_by is not None:
            part = self._gathered(part, dims, self._arguments[use.ordered_by]["order"])
        view = signature.collapse(part.view, dims, extents, tensor.sizes, tensor.unit)
        if view and not _repeats_odd_lines(view, tensor):
            return view._replace(strides=_shuffled_strides(view, part)) if part.blocking else view
        if part.blocking or tensor.dtype.bits < 8:
            raise Error(
                f"{self._label(use)} is packed or shuffled, and not laid out or broadcast as its "
                "example was; compile a kernel for it"
            )
        self._note_copy(self._label(use))
        copy, view = self._new(tensor, signature.widened(dims, tensor.sizes), extents, part.array)
        if copy is not None and (library := arrays.library(part.array)):
            self._fill(library.assign, copy, part.array)
        return view

    def _gathered(self, part: Array, dims: Sequence[Dim], order: Array) -> Array:
        """A copy with its columns in the order in which the other operand stores its own."""
        view, k_dim = part.view, [*map(is_depth, dims)].index(True)
        layout = NewArray(view.shape, gathered_order(len(dims), k_dim), view.dtype)
        copy = self._allocated(layout, part.array)
        if copy.array is not None and (library := arrays.library(part.array)):
            self._fill(library.gather, copy.array, part.array, order.array, k_dim)
        return copy

    def _fill(self, function: Callable[..., None], *args: Any) -> None:
        self.copies.append(functools.partial(function, *args))
        function(*args)

    def _output(self, tensor: Tensor, index: int, out: Array, is_given: bool) -> View:
        signature, dims = self._signature, self._signature.result_dims(index)
        dtype, extents = signature.as_stored(index, tensor.dtype, tensor.block, self._extents)
        if out.view.shape != (shape := tuple(extents.get(dim, 1) for dim in dims)):
            raise Error(f"cannot join pieces of the shapes {out.view.shape} and {shape}")
        view = signature.collapse(out.view, dims, extents, tensor.sizes, tensor.unit)
        others = self.views if is_given else ()
        if not view or any(self._clashes(tensor, view, name) for name in others):
            array, view = self._new(replace(tensor, dtype=dtype), dims, extents, out.array)
            if 0 not in shape:
                self._note_copy("out")
                self.pending.append((out.array, array))
        return view if dtype is tensor.dtype or 0 in shape else view.unpacked(tensor.dtype, -1)

    def in_step(self, first: str, second: str, view: View | None = None) -> bool:
        """Whether each thread has the same bytes of both, so that one may overwrite the other."""
        a, b = view or self.views[first], self.views[second]
        one, other = self._tensor(first), self._tensor(second)
        same_axes = one.axes == self._axes and one.sizes == other.sizes
        is_plain = one.block == other.block == 1 and one.dtype.bits >= 8
        return same_axes and is_plain and (a.strides, a.dtype.bits) == (b.strides, b.dtype.bits)

    def _clashes(self, tensor: Tensor, view: View, name: str) -> bool:
        other = self.views[name]
        if self._dry or self._result_of.get(name) == self._result_of[tensor.name]:
            return False
        if view.address == other.address and self.in_step(tensor.name, name, view):
            return False
        if view.gpu is None:
            return np.shares_memory(view.owner, other.owner)
        overlap = -view.span < view.address - other.address < other.span
        return overlap and not _interleave(view, other)

    def _new(
        self, tensor: Tensor, dims: tuple[Dim, ...], extents: Extents, like: Any
    ) -> tuple[Any, View]:
        """A new array that fits `tensor`, of the library and stored type of `like`."""
        signature, shape = self._signature, tuple(extents.get(dim, 1) for dim in dims)
        order = signature.memory_order(dims, tensor.sizes, tensor.unit)
        new = self._allocated(NewArray(shape, order, tensor.dtype), like)
        fitted = signature.collapse(new.view, dims, extents, tensor.sizes, tensor.unit)
        if fitted is None:
            raise Error(f"no array of shape {shape} can be {tensor.name}; {_DAMAGED}")
        return new.array, fitted

    def _allocated(self, result: NewArray, like: Any = None) -> Array:
        if self._dry:
            return Array(None, result.view._replace(gpu=self.gpu))
        model = self.example if like is None else like
        library = arrays.library(model)
        assert library
        dtype = result.dtype if like is None else arrays.view(like).dtype
        self.allocators.append(library.allocator(model, result.shape, result.order, dtype))
        try:
            array = self.allocators[-1]()
        except (MemoryError, ValueError):
            raise arrays.too_large(result.shape) from None
        return Array(array, arrays.view(array)._replace(dtype=result.dtype))

    def _tensor(self, name: str | None) -> Tensor:
        tensor = self._declared[name or ""]
        assert isinstance(tensor, Tensor)
        return tensor

    def _note_copy(self, label: str) -> None:
        if not self._dry:
            logs.write("verbose", f"{label} goes through a copy, since the kernel cannot use it")


def _indices(view: View) -> np.ndarray:
    strides = [stride * view.owner.itemsize for stride in view.strides]
    with arrays.needing_memory(view.shape):
        return np.lib.stride_tricks.as_strided(view.owner, view.shape, strides).astype(np.int64)


def _repeats_odd_lines(view: View, tensor: Tensor) -> bool:
    """Whether it is broadcast along k, so that no later line covers a dword past a line's end."""
    if tensor.align >= 4 or "k" not in tensor.axes or tensor.unit == "k":
        return False
    along_k = tensor.axes.index("k")
    return view.shape[along_k] > 1 and view.strides[along_k] == 0


def _shuffled_strides(view: View, part: Array) -> tuple[int, ...]:
    """A shuffled array's rows keep their true stride even if there is only one."""
    assert part.k_dim is not None
    row_dim = -2 if part.k_dim == len(part.view.shape) - 1 else -1
    return (*view.strides[:-2], part.view.strides[row_dim], 1)


def _interleave(a: View, b: View) -> bool:
    """Whether the lines of each lie in the gaps of the other, as the halves of a matrix do."""
    widths, steps = [], []
    for view in (a, b):
        moving = [(n, stride) for n, stride in zip(view.shape, view.strides, strict=True) if n > 1]
        widths.append(view.dtype.bytes_for(1 + sum(n - 1 for n, stride in moving if stride == 1)))
        steps += [stride * view.dtype.bits // 8 for _, stride in moving if stride != 1]
    period = math.gcd(*steps)
    is_plain = period > 0 and min(a.dtype.bits, b.dtype.bits) >= 8
    return is_plain and widths[1] <= (a.address - b.address) % period <= period - widths[0]


def _checked(out: Array, result: NewArray) -> Array:
    view = out.view
    _check_type("out", view, result.dtype)
    if view.shape != result.shape:
        raise Error(f"out must have shape {result.shape}, not {view.shape}")
    repeats = any(n > 1 and not s for n, s in zip(view.shape, view.strides, strict=True))
    read_only = isinstance(view.owner, np.ndarray) and not view.owner.flags.writeable
    if read_only or (repeats and 0 not in view.shape):
        raise Error("out is read-only or a broadcast; pass an array that can be written")
    return out


def _check_type(label: str, view: View, dtype: DType) -> None:
    if view.dtype is not dtype:
        encodings = view.dtype in FP8_TYPES and dtype in FP8_TYPES
        way = "convert it with rr.convert_fp8" if encodings else "convert it, or compile another"
        raise Error(f"{label} is {view.dtype}, but the kernel takes {dtype}; {way}")
