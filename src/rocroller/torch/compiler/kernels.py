"""The kernel for a step, once its sizes are numbers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from rocroller.api import bands
from rocroller.api.defaults import choose_arch
from rocroller.api.dispatch import launcher_for
from rocroller.api.problem import Problem
from rocroller.errors import Error
from rocroller.expr import INDEX_MAX
from rocroller.runtime import View, arrays, device_for, target_for
from rocroller.runtime.device import Device
from rocroller.runtime.launch import symbol_values
from rocroller.runtime.launcher import Launcher
from rocroller.torch.compiler.sizes import Size
from rocroller.torch.compiler.steps import KernelStep

Evaluate = Callable[[Size], Any]


class Sized(NamedTuple):
    """A step with numbers. Each View's address is its offset in its TensorStorage."""

    launcher: Launcher
    device: Device
    views: dict[str, View]
    values: dict[str, int]  # of its Contract's symbols


class KernelSource:
    """For one graph. `traced` gives the sizes with which that was traced."""

    def __init__(self, device: torch.device, arch: str, traced: Evaluate) -> None:
        self.device, self.arch, self._traced = device, arch, traced
        self.gpu = gpu_of(device)
        self._launchers: dict[Any, Launcher] = {}

    def build(self, step: KernelStep) -> None:
        """Generates its kernel, or raises an Error."""
        self.sized(step, self._traced)

    def sized(self, step: KernelStep, evaluate: Evaluate) -> Sized:
        sizes = {name: evaluate(size) for name, size in step.sizes.items()}
        if any(abs(x) > INDEX_MAX for x in (*sizes.values(), *map(evaluate, step.positions))):
            raise Error("a kernel's sizes and positions are below 2^31")
        views = {}
        for tensor in step.command.tensors:
            _, offset, shape, strides = step.tensors[tensor.name]
            shape, strides = (tuple(map(evaluate, each)) for each in (shape, strides))
            views[tensor.name] = View(evaluate(offset), shape, strides, tensor.dtype, self.gpu)
        scalars = {name: evaluate(value) for name, value in step.scalars.items()}
        launcher = self._launcher(step, sizes, views)
        device = self.gpu or device_for(self.arch)
        values = symbol_values(step.command, sizes, views, scalars) | {"workspace.address": 0}
        values |= launcher.launch_parameters(device)
        launcher.check(values)
        return Sized(launcher, device, views, values)

    def _launcher(self, step: KernelStep, sizes: dict[str, int], views: Any) -> Launcher:
        """Sizes that vary are taken in bands, so that a new length seldom needs a new kernel."""
        varying = {name for name, size in step.sizes.items() if not isinstance(size, int)}
        tops = {x: bands.coarse(n, self.arch) if x in varying else n for x, n in sizes.items()}
        if (key := (step.command, step.name, *tops.items())) not in self._launchers:
            problem = Problem(step.command, None, sizes, self.gpu, views)  # type: ignore[arg-type]
            typical = bands.typical_sizes(problem._replace(sizes=tops), self.arch, bands.fine)
            arch = choose_arch(step.command, self.arch, self.gpu)  # which checks its FP8 types
            # In a model another kernel always follows, which gains by an early start.
            given = {"launch_next": True} if target_for(arch, self.gpu).overlaps_launches else {}
            self._launchers[key] = launcher_for(problem, arch, step.name, typical, given)
        return self._launchers[key]


def gpu_of(device: torch.device) -> Any:
    return arrays.view(torch.empty(0, device=device)).gpu
