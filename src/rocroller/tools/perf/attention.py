"""Generates, times and checks the kernel that the library would use for one attention problem."""

from __future__ import annotations

from itertools import chain
from typing import Any

from rocroller import driver, emulator, runtime
from rocroller.client.attention import AttentionShape
from rocroller.generated import Generated
from rocroller.runtime import choosing
from rocroller.runtime.launcher import Launcher
from rocroller.solution import Solution
from rocroller.verify import Verdict

WARMUP, ROUNDS, BATCH = 3, 10, 20  # a round is one timing, of a batch of queued launches


def generate(shape: AttentionShape) -> Generated:
    command, target, sizes = shape.plain_command(), shape.target, shape.sizes

    def build(solution: Solution) -> Launcher:
        return Launcher(driver.build(command, solution, target.arch, "attention", cached=False))

    tuned = choosing.tuned(command, target, sizes)
    candidates = chain(tuned, choosing.chosen(command, target, sizes, {}))
    return choosing.first_usable(candidates, build, target, sizes, {}).generated


def timed(shape: AttentionShape, kernel: Generated) -> dict[str, Any]:
    """The fields of a result that say how long a launch takes."""
    if gpu := runtime.local_gpu(kernel.arch):
        trial = shape.trial(kernel, gpu)
        trial.fill()
        seconds = trial.measure(WARMUP, ROUNDS, 1, shape.rotating_bytes, BATCH)
        return {"kernelExecute": [round(each * 1e9) for each in seconds]}
    device = runtime.emulator_for(kernel.arch)
    runtime.devices.check_runs(device)
    its = shape.trial(kernel, device).launch
    estimate = emulator.estimate(
        kernel.code_object, its.grid, its.block, its.args, its.name, its.dynamic_lds
    )
    how = {"timing": "modelled", "calibrated": estimate.calibrated}
    return {"kernelExecute": [round(estimate.microseconds * 1e3)], **how}


def verdict(shape: AttentionShape, kernel: Generated) -> Verdict:
    gpu = runtime.local_gpu(kernel.arch)
    trial = shape.for_checking(not gpu).trial(kernel, gpu or runtime.emulator_for(kernel.arch))
    trial.fill()
    trial.run()
    return trial.verdict()
