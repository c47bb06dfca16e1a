"""Carries out the client's subcommands, printing what the original prints."""

from __future__ import annotations

import csv
import io
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import click
import yaml

from rocroller import emulator, files, logs, runtime, toolchain, trace
from rocroller.client import describe, documents, kernels, problem
from rocroller.client import options as table
from rocroller.client.arguments import Arguments
from rocroller.client.options import DEFAULTS, PROBLEM, TUNING, TYPES, Options
from rocroller.client.visualize import visualize
from rocroller.command import serialize
from rocroller.driver import saved
from rocroller.emulator import causes
from rocroller.emulator.source import Source
from rocroller.errors import Error
from rocroller.generated import Generated
from rocroller.runtime import Device, Gpu
from rocroller.runtime.device import FindingsError
from rocroller.runtime.launcher import RefusedError
from rocroller.target import lookup
from rocroller.verify import Trial, Verdict

WRONG_RESULT = 2
UNCHECKED_RNORM = 1e12
MAX_FINDINGS = 20
_BAND = "workgroupMappingValue"  # the one tuning option that is an argument of the launch
_RESOURCES = {"sgprCount": ".sgpr_count", "vgprCount": ".vgpr_count", "agprCount": ".agpr_count"}
_RESOURCES["ldsBytes"] = ".group_segment_fixed_size"

say = click.echo


def run(arguments: Arguments, report: Callable[[Generated, Options, str], None]) -> int:
    """The exit code. `report` writes the page of --report."""
    steps, given = arguments.steps, _with_files(arguments.given)
    if not steps:
        steps = {"benchmark": None} if "load" in given else {"generate": None, "benchmark": None}
    launches = [step for step in ("validate", "benchmark") if step in steps]
    _check_flags(given, "generate" in steps, bool(launches))
    with trace.timers() as nanoseconds:
        if path := steps.get("info"):
            _info(path)
        if path := steps.get("example"):
            _write(path, documents.solution_text(kernels.recipe(given).options))
        if path := steps.get("exampleProblem"):
            _write(path, documents.problem_text(DEFAULTS | given))
        code = 0
        if "generate" in steps or launches:
            kernel, options = _generate(given) if "generate" in steps else _load(given)
            for line in visualize(kernel, problem.sizes(options)) if options["visualize"] else ():
                say(line)
            if launches:
                code = _Run(kernel, options, launches).finish(nanoseconds)
    if "report" in given:
        report(kernel, options, given["report"])
        say(f"Wrote: {given['report']}")
    if "timers" in given:
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(
            [("timer", "nanoseconds"), *nanoseconds.items()]
        )
        _write(given["timers"], text.getvalue())
    return code


def _with_files(given: Options) -> Options:
    """Flags override the files that they name."""
    stored: Options = {}
    for flag, groups in (("config", (TYPES, TUNING)), ("loadRunParams", (PROBLEM,))):
        if flag in given:
            document = documents.read(given[flag])
            stored |= table.in_groups(document, *groups)
            if document.get(_BAND, -1) > 0:
                stored[_BAND] = document[_BAND]
            say(f"NOTE: {' and '.join(groups).lower()} options come from {given[flag]}")
    for name, value in given.items():
        if name in stored and stored[name] != value:
            say(f"NOTE: --{name}={value} overrides the file's {stored[name]}")
    return stored | given


def _check_flags(given: Options, generates: bool, launches: bool) -> None:
    if launches and not generates and "load" not in given:
        raise Error("there is no kernel to run; add `generate`, or --load X.co")
    if generates and "load" in given:
        raise Error("generate and --load both give a kernel; keep one")
    needs = dict.fromkeys(("asm", "co", "mlir"), (generates, "generate"))
    needs |= dict.fromkeys(("load", "yaml"), (launches, "validate or benchmark"))
    needs["report"] = (generates or launches, "generate, validate or benchmark")
    for flag, (met, step) in needs.items():
        if flag in given and not met:
            raise click.UsageError(f"--{flag} belongs to {step}.")


def _write(path: str, text: str) -> None:
    files.write(path, text)
    files.announce(f"Wrote: {path}", path)


def _info(path: str) -> None:
    data = files.read_bytes(kernels.binary_of(path))
    kernel = saved.loads(data, path)[0] if saved.is_saved(data) else None
    if kernel is None or lookup(kernel.arch).is_amd:
        metadata = toolchain.read_code_object(kernel.code_object if kernel else data).metadata
        say(yaml.safe_dump(metadata, explicit_start=True, explicit_end=True), nl=False)
    if kernel:
        say(f"Command:\n{serialize.listing(kernel.command)}")


def _generate(given: Options) -> tuple[Generated, Options]:
    recipe = kernels.recipe(given)
    options = recipe.options
    if isinstance(_device(options), Gpu):
        say(f"Setting {_driver(options).upper()} device to {options['device']}")
    say(f"Generating for architecture: {options['arch']}")
    say(describe.solution_listing(options))
    say(f"Generating: {describe.kernel_name(options)}...")
    kernel = recipe.kernel or kernels.generate(recipe)
    for path in kernels.save(kernel, options):
        say(f"Wrote: {path}")
    return kernel, options


def _load(given: Options) -> tuple[Generated, Options]:
    say(f"Loading kernel from: {given['load']}")
    kernel, own = kernels.load(given["load"])
    if _BAND in given and "group_size" in kernel.contract.launch_parameters:
        own[_BAND] = given[_BAND]
    for name, value in given.items():
        if name in own and value not in (own[name], -1):
            logs.notice(f"--{name} has no effect: the loaded kernel has {own[name]}")
    if ("b" in kernel.command.axes) != ("batch" in given) and given.get("batch", 1) != 1:
        raise Error("the loaded kernel takes no batch; generate one with --batch")
    options = DEFAULTS | given | own
    say(describe.solution_listing(options))
    return kernel, options


def _driver(options: Options) -> str:
    return lookup(options["arch"]).driver


def _device(options: Options) -> Device:
    if gpu := kernels.gpu(options):
        return gpu
    if options["device"]:
        raise Error(
            f"there is no {options['arch']} GPU {options['device']}; leave --device out to emulate"
        )
    return runtime.emulator_for(options["arch"])


class _Run:
    def __init__(self, kernel: Generated, options: Options, steps: Sequence[str]) -> None:
        self._kernel, self._options, self._steps = kernel, options, steps
        self._device = _device(options)
        self._seconds: list[float] = []
        self._estimate: emulator.Estimate | None = None
        self._verdict: Verdict | None = None

    def finish(self, nanoseconds: Mapping[str, int]) -> int:
        trial = self._prepare()
        checks = "validate" in self._steps or not self._options["no-check"]
        say("Launching GPU kernel(s)...")
        try:
            self._launch(trial, checks)
            self._verdict = trial.verdict() if checks else None
        except FindingsError as error:
            self._list(error.findings)
            summary = f"the emulator found {len(error.findings)} fault(s)"
            self._verdict = Verdict(
                wrong=1, error_squares=math.nan, reference_squares=1, example=summary
            )
        self._print_outcome()
        if self._options["yaml"]:
            _write(self._options["yaml"], self._result(nanoseconds))
        return WRONG_RESULT if self._verdict and not self._verdict.correct else 0

    def _prepare(self) -> Trial:
        options = self._options
        launch_parameters = problem.launch_parameters(options, self._kernel)
        say("Running...\nGenerating input data...")
        try:
            trial = Trial(self._kernel, problem.problem(options, launch_parameters), self._device)
        except RefusedError as refusal:
            way_out = (
                "generate it with these sizes"
                if options["load"]
                else "try a smaller tile or problem"
            )
            raise Error(
                f"{refusal}; {way_out}".replace(self._kernel.contract.name, "the kernel")
            ) from None
        trial.fill()
        say("Generating launch parameters and runtime arguments...")
        say(describe.problem_listing(options))
        return trial

    def _launch(self, trial: Trial, checks: bool) -> None:
        options, grid = self._options, math.prod(trial.launch.grid)
        timed = "benchmark" in self._steps and grid > 0
        if isinstance(self._device, Gpu):
            if timed:
                names = ("num_warmup", "num_outer", "num_inner", "rotating_buff_size")
                self._seconds = trial.measure(*(options[name] for name in names))
            else:
                trial.run()
            return
        if checks:
            trial.run()
            sample, arch = trial.sample, options["arch"]
            count = len(sample.workgroups) if sample else grid
            part = f", and checked {len(sample.tiles)} whole tile(s) of D" if sample else ""
            say(f"Emulated {count} of {grid} workgroups on the CPU, with no {arch} GPU{part}.")
        if timed:
            launch = trial.launch
            self._estimate = emulator.estimate(
                self._kernel.code_object, launch.grid, launch.block, launch.args
            )
            self._seconds = [self._estimate.microseconds / 1e6]

    def _list(self, findings: Sequence[emulator.Finding]) -> None:
        file = self._options["load"] or "kernel"
        text = self._kernel.assembly if file.lower().endswith(".s") else ""
        Source(file, self._kernel.code_object, text).locate(findings)
        for cause in causes.listed(list(findings), file)[:MAX_FINDINGS]:
            say(cause, err=True)

    def _print_outcome(self) -> None:
        if self._seconds:
            seconds = statistics.fmean(self._seconds)
            operations = 2 * math.prod(problem.sizes(self._options).values())
            label = ""
            if self._estimate:
                caveat = "" if self._estimate.calibrated else ", uncalibrated"
                label = f" (modelled, not measured{caveat})"
            say(f"Average runtime (s): {seconds:g}{label}")
            say(f"Average GFLOPS:      {operations / seconds / 1e9:g}{label}")
        if verdict := self._verdict:
            say(
                f"Result: {'Correct' if verdict.correct else 'Incorrect'}\nRNorm: {verdict.rnorm:g}"
            )
            if not verdict.correct:
                count = f"{verdict.wrong} of {verdict.elements} elements are wrong: "
                count = count if verdict.elements else ""
                say(f"WARNING: Result incorrect. {count}{verdict.example}", err=True)

    def _result(self, nanoseconds: Mapping[str, int]) -> str:
        verdict, assembling = self._verdict, nanoseconds.get("assemble", 0)
        outcome: dict[str, Any] = {
            "kernelGenerate": max(nanoseconds.get("generate", 0) - assembling, 0),
            "kernelAssemble": assembling,
            "kernelExecute": [round(seconds * 1e9) for seconds in self._seconds],
            "checked": verdict is not None,
            "correct": verdict is None or verdict.correct,
            "rnorm": verdict.rnorm if verdict else UNCHECKED_RNORM,
        }
        if self._estimate:
            outcome |= {"timing": "modelled", "calibrated": self._estimate.calibrated}
        resources = {}
        if lookup(self._kernel.arch).is_amd:
            metadata = toolchain.read_code_object(self._kernel.code_object).kernel().metadata
            resources = {name: metadata.get(key, 0) for name, key in _RESOURCES.items()}
        return documents.result_text(self._options, outcome, resources)
