"""Checks and times a foreign kernel on the inputs, and by the rules, that ours get."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml

from rocroller import emulator, files, runtime
from rocroller.client import arguments, kernels, problem
from rocroller.client.options import DEFAULTS, Options
from rocroller.errors import UnsupportedError
from rocroller.generated import Generated
from rocroller.runtime import Device, Gpu, View
from rocroller.target import lookup
from rocroller.tools.perf.cases import Case
from rocroller.tools.perf.foreign_call import ForeignCall
from rocroller.tools.perf.results import MODELLED, OK, WRONG
from rocroller.verify import Trial, TrialInputs
from rocroller.verify.inputs import line_pitch

# Which workgroup of a foreign kernel makes a tile is unknown, so the emulator cannot sample a large
# problem. It runs all of one that is cut to these sizes.
EMULATED_SIZES = {"b": 2, "m": 512, "n": 512, "k": 1024}
_TIMING_FLAGS = ("num_warmup", "num_outer", "num_inner", "rotating_buff_size")


class _Launch(NamedTuple):
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    args: list[Any]
    dynamic_lds: int
    run: Callable[[], Any]


class _ForeignTrial(Trial):
    """Our kernel only describes the tensors. The foreign one is launched on them."""

    def __init__(
        self, ours: Generated, its: TrialInputs, device: Device, call: ForeignCall
    ) -> None:
        self._call = call
        super().__init__(ours, its, device)

    def run(self) -> Any:
        return self.launch.run()

    def _bind(self, tensors: Mapping[str, Any]) -> Any:
        values, kernel, gpu = self._values(), self._call.kernel, self.device
        grid, block, lds = self._call.geometry(values)
        args = self._call.arguments(values, tensors)
        if isinstance(gpu, Gpu) and any(isinstance(each, View) for each in tensors.values()):
            args = [runtime.upload(gpu, a) if isinstance(a, np.ndarray) else a for a in args]
            start = kernel._prepare(gpu, grid, block, args, lds)
            return _Launch(grid, block, args, lds, lambda: start(0))
        return _Launch(grid, block, args, lds, lambda: kernel.launch(grid, block, args, lds))

    def _values(self) -> dict[str, float]:
        sizes = self.problem.sizes
        values = {"batch": sizes["b"], **{axis.upper(): sizes[axis] for axis in "mnk"}}
        for tensor in self.kernel.command.tensors:
            if tensor.name in "ABCD" and tensor.unit:
                leading = self.problem.leading.get(tensor.name)
                pitch = line_pitch(tensor, sizes[tensor.unit], leading)
                values[f"ld{tensor.name.lower()}"] = pitch * 8 // tensor.dtype.bits
        return {**values, **{name: self.problem.scalars[name] for name in ("alpha", "beta")}}


def run(case: Case, path: Path) -> dict[str, Any]:
    """Writes a result in the client's form, and gives the fields of the case's record."""
    call = ForeignCall(case.foreign)
    recipe = kernels.recipe(arguments.parse(case.words[1:]).given)
    options = recipe.options
    if lookup(options["arch"]).name != call.kernel.arch:
        raise UnsupportedError(f"{case.name} is for {call.kernel.arch}, not {options['arch']}")
    ours = kernels.generate(recipe)
    whole, device = problem.problem(options, {}), runtime.device_for(ours.arch)
    if isinstance(device, Gpu):
        device = runtime.devices.gpu("hip", options["device"])
    trial, outcome = _ForeignTrial(ours, whole, device, call), dict[str, Any]()
    if isinstance(device, Gpu):
        trial.fill()
        seconds = trial.measure(*(options[name] for name in _TIMING_FLAGS))
    else:
        its, outcome = trial.launch, {"timing": MODELLED}
        launch = (its.grid, its.block, its.args, call.kernel.name, its.dynamic_lds)
        seconds = [emulator.estimate(call.kernel.code_object, *launch).microseconds / 1e6]
        cut = {axis: min(size, EMULATED_SIZES[axis]) for axis, size in whole.sizes.items()}
        trial = _ForeignTrial(ours, replace(whole, sizes=cut), device, call)
        trial.fill()
        trial.run()
    verdict = trial.verdict()
    outcome |= {"kernelExecute": [round(each * 1e9) for each in seconds], "checked": True}
    outcome |= {"correct": verdict.correct, "rnorm": verdict.rnorm}
    files.write(path, yaml.safe_dump({"client": "GEMMv00", **_stated(options), **outcome}))
    checked = "checked at {m}x{n}x{k}".format(**trial.problem.sizes)
    status = OK if verdict.correct else WRONG
    return {"status": status, "message": verdict.example or checked, "arch": ours.arch}


def _stated(options: Options) -> Options:
    names = ("M", "N", "K", "alpha", "beta")
    return {k: options[k] for k in DEFAULTS if k in names or k.startswith(("type_", "trans_"))}
