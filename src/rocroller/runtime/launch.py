"""Binding a generated kernel to arrays that have the axes of its Command."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from rocroller import trace
from rocroller.command import AnyCommand, Scalar, Tensor
from rocroller.command.tensor import AXES, axis_of
from rocroller.contract import COUNTER_BYTES, Argument
from rocroller.dtypes import u8
from rocroller.errors import Error
from rocroller.generated import Generated
from rocroller.runtime.arrays import needing_memory
from rocroller.runtime.device import Device, Emulator, Gpu
from rocroller.runtime.devices import check_runs, device_for
from rocroller.runtime.launcher import Launcher, PreparedLaunch
from rocroller.runtime.scalars import scalar_bits
from rocroller.runtime.view import View, download, host_view, upload

_SCALAR_TYPES = {"f32": np.float32, "f64": np.float64, "i32": np.int32}


class Launch:
    """A kernel with its arguments: all that other host code needs to launch it.

    Attributes:
        name: The kernel's symbol.
        grid: Workgroups along x, y and z. There is nothing to launch if one is 0.
        block: The workgroup's size along x, y and z.
        dynamic_lds: Bytes of LDS to ask for at launch.
        args: The argument block, in order. An array stands for its address, a NumPy scalar for its
            value, each at its natural alignment. Scratch is one of the arrays. On Hopper, any
            tensor maps come before these, and only `run` makes them.
        outputs: The arrays that the kernel writes.
    """

    def __init__(
        self,
        launcher: Launcher,
        device: Device,
        views: Mapping[str, View],
        values: Mapping[str, int],
        outputs: tuple[Any, ...],
        workspace: View | None = None,
    ) -> None:
        contract = launcher.contract
        self.name, self.block, self.dynamic_lds = (
            contract.name,
            contract.block,
            contract.dynamic_lds,
        )
        self.device, self.outputs = device, outputs
        self._launcher, self._views, self._workspace = launcher, views, workspace
        self._values = {**values, "workspace.address": 0}
        launcher.check(self._values)
        self.workspace_bytes = launcher.workspace_bytes(self._values)
        if workspace and self.workspace_bytes:
            _check_workspace(workspace, self.workspace_bytes, self._gpu)
        self.grid = launcher.evaluate(self._values).grid

    @cached_property
    def args(self) -> list[Any]:
        """The argument block. Device arrays appear as their addresses."""
        views = dict(self._views)
        if self.workspace_bytes:
            views["workspace"] = self._workspace = self._workspace or self._new_workspace()
        addresses = {f"{name}.address": view.address for name, view in views.items()}
        values = self._launcher.evaluate(self._values | addresses).arguments
        pairs = zip(self._launcher.contract.arguments, values, strict=True)
        return [_typed(each, value, views.get(each.points_into or "")) for each, value in pairs]

    def run(self, stream: int = 0, **emulator_options: Any) -> Any:
        """Launch it. Host arrays are complete on return. Gives the emulator's report, or None."""
        if 0 in self.grid:
            return None
        if isinstance(self.device, Emulator):
            return self._emulate(self.device, emulator_options)
        if self._gpu:
            self._start(self._views, stream, self._workspace.address if self._workspace else 0)
            return None
        copies = {name: upload(self.device, view, stream) for name, view in self._views.items()}
        self._start(copies, stream, 0)
        for tensor, _ in self._launcher.generated.command.outputs:
            download(copies[tensor.name], self._views[tensor.name].owner, stream)
        return None

    @cached_property
    def _prepared(self) -> PreparedLaunch:
        """Repeats this launch on its GPU, with other addresses and scalars."""
        assert isinstance(self.device, Gpu)
        return PreparedLaunch(self._launcher, self.device, self._values)

    @cached_property
    def _gpu(self) -> Gpu | None:
        """Where the arrays lie."""
        return next(iter(self._views.values())).gpu

    def _start(self, views: Mapping[str, View], stream: int, workspace: int) -> None:
        values = self._values
        if views is not self._views:
            values = values | {f"{name}.address": view.address for name, view in views.items()}
        self._prepared.launch([values[name] for name in self._launcher.varying], stream, workspace)

    def _emulate(self, emulator: Emulator, options: Mapping[str, Any]) -> Any:
        check_runs(emulator)
        code = self._launcher.generated.compiled().code_object
        with trace.range(f"launch {self.name}"):
            geometry = (self.grid, self.block)
            return emulator.run(code, self.name, *geometry, self.args, self.dynamic_lds, **options)

    def _new_workspace(self) -> View:
        with needing_memory([self.workspace_bytes]):
            view = host_view(np.zeros(self.workspace_bytes, np.uint8))
        return upload(self._gpu, view) if self._gpu else view


def bind(
    kernel: Generated | Launcher,
    arguments: Mapping[str, Any],
    sizes: Mapping[str, int] | None = None,
    launch_parameters: Mapping[str, int] | None = None,
    device: Device | None = None,
    workspace: np.ndarray | View | None = None,
) -> Launch:
    """A launch on the Command's tensors and scalars, by name.

    A tensor is an ndarray as `command.storage.stored` makes it, or a View of one from `upload`, or
    None if it will not be read. `sizes` gives the extents that packing or shuffling has hidden.
    """
    launcher = kernel if isinstance(kernel, Launcher) else Launcher(kernel)
    command = launcher.generated.command
    if missing := [each.name for each in command.arguments if each.name not in arguments]:
        raise Error(f"{launcher.contract.name} needs a value for {', '.join(missing)}")
    given = [tensor for tensor in command.tensors if arguments[tensor.name] is not None]
    views = {tensor.name: _view(tensor, arguments[tensor.name]) for tensor in given}
    extents = _extents(command, views, sizes or {})
    device = common_gpu(views) or device or device_for(launcher.generated.arch)
    values = symbol_values(command, extents, views, arguments) | launcher.launch_parameters(
        device, launch_parameters
    )
    outputs = tuple(arguments[tensor.name] for tensor, _ in command.outputs)
    scratch = host_view(workspace) if isinstance(workspace, np.ndarray) else workspace
    return Launch(launcher, device, views, values, outputs, scratch)


def common_gpu(views: Mapping[str, View]) -> Gpu | None:
    """The GPU that holds all the arrays, or None for the host."""
    places = {view.gpu: name for name, view in views.items()}
    if len(places) > 1:
        where = ", ".join(f"{name} is on {gpu or 'the host'}" for gpu, name in places.items())
        raise Error(f"{where}; move the arrays to one device")
    return next(iter(places), None)


def symbol_values(
    command: AnyCommand,
    sizes: Mapping[str, int],
    views: Mapping[str, View],
    scalars: Mapping[str, Any],
) -> dict[str, int]:
    """What a Contract's expressions are over, but for launch parameters and the workspace."""
    values = dict.fromkeys(AXES, 1) | dict(sizes)
    for each in command.arguments:
        if isinstance(each, Scalar):
            values[f"{each.name}.bits"] = scalar_bits(each, scalars[each.name])
            continue
        view = views.get(each.name)
        filled = view if view and 0 not in view.shape else None
        values[f"{each.name}.address"] = filled.address if filled else 0
        for index, axis in enumerate(each.axes):
            values[f"{each.name}.stride_{axis}"] = filled.strides[index] if filled else 0
    return values


def _view(tensor: Tensor, array: np.ndarray | View) -> View:
    view = array if isinstance(array, View) else host_view(np.asarray(array))
    if len(view.shape) != len(tensor.axes):
        raise Error(f"{tensor.name} needs the axes {tensor.axes}, but has shape {view.shape}")
    unit = tensor.axes.index(tensor.unit) if tensor.unit else None
    if view.dtype is u8 and tensor.dtype.bits <= 8:
        packed = unit is not None and tensor.dtype.bits < 8
        view = (
            view.unpacked(tensor.dtype, unit or 0) if packed else view._replace(dtype=tensor.dtype)
        )
    elif view.dtype is not tensor.dtype or tensor.dtype.bits < 8:
        wanted = "packed bytes" if tensor.dtype.bits < 8 else tensor.dtype
        raise Error(f"{tensor.name} must be {wanted}, not {view.dtype}; convert it")
    if 0 not in view.shape:
        if unit is not None and view.shape[unit] > 1 and view.strides[unit] != 1:
            raise Error(f"{tensor.name} must be contiguous along {tensor.unit}; copy it")
        if min(view.strides, default=0) < 0:
            raise Error(f"{tensor.name} has a negative stride; copy it")
    return view


def _extents(
    command: AnyCommand, views: Mapping[str, View], given: Mapping[str, int]
) -> dict[str, int]:
    """The sizes, each from `given` or else the least that the arrays allow."""
    room: dict[str, int] = {}
    for tensor in (tensor for tensor in command.tensors if tensor.name in views):
        for axis, extent in zip(tensor.sizes, views[tensor.name].shape, strict=True):
            held = extent * command.block(tensor, axis_of(axis))
            if held < given.get(axis, 0):
                raise Error(f"{tensor.name} is too small for {axis} = {given[axis]}")
            room[axis] = min(held, room.get(axis, held))
    return room | {axis: int(extent) for axis, extent in given.items()}


def _check_workspace(workspace: View, size: int, gpu: Gpu | None) -> None:
    whole = workspace.span == workspace.dtype.bytes_for(int(np.prod(workspace.shape)))
    if workspace.span < size or not whole or workspace.address % 16 or workspace.gpu is not gpu:
        raise Error(f"the workspace must be {size:,} contiguous, aligned bytes beside the arrays")
    if not gpu and workspace.owner.reshape(-1).view(np.uint8)[:COUNTER_BYTES].any():
        raise Error("the workspace must be filled with zeros before its first use")


def _typed(argument: Argument, value: int, view: View | None) -> Any:
    """An argument as an array, if it is that array's address or a host pointer, else a scalar."""
    if view and value and not view.gpu:
        if value == view.address:
            return view.owner
        span = host_view(view.owner).span
        first = view.owner[(slice(1),) * view.owner.ndim + (None,)].reshape(1).view(np.uint8)
        return np.lib.stride_tricks.as_strided(first, (span,), (1,))[value - view.address :]
    bits = np.uint64(value) if argument.size == 8 else np.uint32(value)
    return bits.view(_SCALAR_TYPES.get(argument.type, bits.dtype))
