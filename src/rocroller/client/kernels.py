"""Where the client's kernel comes from and goes to: the generator, and files."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from rocroller import driver, files, logs, runtime, settings, toolchain
from rocroller.client import describe, documents, problem, scales, tuning
from rocroller.client import options as table
from rocroller.client.options import DEFAULTS, TUNING, TYPES, Options
from rocroller.command import Command
from rocroller.driver import saved
from rocroller.dtypes import xf32
from rocroller.errors import Error, OutOfRegistersError
from rocroller.generated import Generated
from rocroller.runtime import Gpu, choosing, tuning_table
from rocroller.runtime.launcher import Launcher
from rocroller.solution import Solution
from rocroller.target import lookup

DEFAULT_BAND = 8
_OWN_ACCUMULATORS = {"int8": "int32", "double": "double"}


@dataclass(frozen=True)
class KernelRecipe:
    """`options` is complete: nothing in it is left for a default or the chooser to decide.

    `kernel` is there if choosing has already generated it.
    """

    options: Options
    command: Command
    solution: Solution
    kernel: Generated | None = None


def completed(given: Mapping[str, Any]) -> Options:
    """Every option, with its default if it was not given."""
    options = DEFAULTS | _implied(given) | dict(given)
    target = lookup(options["arch"] or runtime.default_arch(_emulated_arch(options)))
    is_f32 = all(options[f"type_{x}"] == "float" for x in ("A", "B", "acc"))
    allowed = settings.get("allow_xf32") and is_f32 and target.multiplies(xf32)
    return options | {"arch": target.arch, "xf32": given.get("xf32", allowed)}


def recipe(given: Mapping[str, Any]) -> KernelRecipe:
    """With no tuning flag the chooser picks all. With any, the rest take the original's defaults,
    unless --auto is on."""
    options = completed(given)
    target = lookup(options["arch"])
    flags = table.in_groups(given, TUNING)
    automatic = options["auto"] or not flags or not target.is_amd
    command = problem.command(options, target, flags if automatic else options)
    if scheduler := settings.get("scheduler"):
        flags = {"scheduler": scheduler, **flags}
        options |= flags
    if automatic:
        result = _chosen(options, flags, command)
    else:
        solution = tuning.stated(options, command, target)
        solution = choosing.stated(solution, command, target, problem.sizes(options))
        spelled = tuning.as_options(solution, command, target)
        settled = ("wave_m", "wave_n", "wave_k", "wave_b", "prefetchMixMemOps", "streamK")
        result = KernelRecipe(
            options | {name: spelled[name] for name in settled}, command, solution
        )
    tuning.notice_unused(given, result.options)
    return result


def _chosen(options: Options, flags: Options, command: Command) -> KernelRecipe:
    """Only generating a kernel tells whether its Solution can be used."""
    target, sizes = runtime.target_for(options["arch"], gpu(options)), problem.sizes(options)
    recipes: dict[Launcher, KernelRecipe] = {}

    def build(solution: Solution) -> Launcher:
        draft = KernelRecipe(
            options | tuning.as_options(solution, command, target), command, solution
        )
        launcher = Launcher(generate(draft))
        recipes[launcher] = replace(draft, kernel=launcher.generated)
        return launcher

    tuned = [] if flags else list(choosing.tuned(command, target, sizes))
    candidates = chain(tuned, tuning.chosen(options, flags, command, target, sizes))
    views = problem.views(options, command)
    found = recipes[choosing.first_usable(candidates, build, target, sizes, views)]
    if found.solution in tuned:
        logs.notice(f"the Solution is that of the tuning table {tuning_table.path()}")
    return found


def gpu(options: Options) -> Gpu | None:
    """The GPU that --device names, if the machine has any of the target."""
    if runtime.local_gpu(options["arch"]) is None:
        return None
    return runtime.devices.gpu(lookup(options["arch"]).driver, options["device"])


def generate(recipe: KernelRecipe) -> Generated:
    options = recipe.options
    backend = options["backend"] or ("rocdl" if options["mlir"] else None)

    def build(solution: Solution) -> Generated:
        name = describe.kernel_name(options)
        return driver.build(recipe.command, solution, options["arch"], name, backend, cached=False)

    try:
        return build(recipe.solution)
    except OutOfRegistersError:
        for solution in tuning.shallower(recipe.solution, options):
            try:
                kernel = build(solution)
            except OutOfRegistersError:
                continue
            logs.notice(
                f"registers hold only {solution.prefetch} K tile(s) of loads and "
                f"{solution.lds_prefetch} early read(s) from LDS, so the prefetch is cut to that"
            )
            return kernel
        raise


def save(kernel: Generated, options: Options) -> list[Path]:
    """Writes what --asm, --co and --mlir ask for, and gives the paths."""
    contents: dict[Path, str | bytes] = {}
    sidecar = documents.solution_text(options)
    for flag, suffix in (("asm", ".s"), ("co", ".co")):
        if options[flag] is not None:
            path = Path(options[flag] or kernel.contract.name + suffix)
            if not path.name or path.suffix.lower() in {".s", ".co", ".yaml"} - {suffix}:
                raise Error(f"--{flag} cannot be {path}; give a name that ends in {suffix}")
            if flag == "asm":
                contents[path] = kernel.assembly
            if not files.is_replaceable(path):  # no file belongs beside /dev/stdout
                contents.setdefault(path, saved.dumps(kernel, {"client": sidecar}))
                continue
            binary = path if flag == "co" else path.with_suffix(".co")
            contents[binary] = saved.dumps(kernel, {"client": sidecar})
            contents[path.with_suffix(".yaml")] = sidecar
    if options["mlir"]:
        if kernel.mlir is None:
            raise Error("--mlir needs --backend=rocdl")
        contents[Path(options["mlir"])] = kernel.mlir
    files.write_all(contents)
    return list(contents)


def binary_of(name: str) -> Path:
    """The code object among the files that `save` wrote together."""
    path = Path(name)
    return path.with_suffix(".co") if path.suffix.lower() in (".s", ".yaml", ".yml") else path


def load(name: str) -> tuple[Generated, Options]:
    """A kernel that `save` wrote, with its types and tuning. Assembly is assembled again."""
    path, binary = Path(name), binary_of(name)
    kernel, extra = saved.loads(files.read_bytes(binary), str(binary))
    if not isinstance(extra.get("client"), str):
        raise Error(f"{binary} is not a kernel of the GEMM client; run it with rr.load")
    options = documents.parse(extra["client"], str(binary))
    if path.suffix.lower() == ".s":
        text = files.read_text(path)
        is_amd = lookup(kernel.arch).is_amd
        code = toolchain.assemble(text, kernel.arch, line_info=True) if is_amd else text.encode()
        kernel = replace(kernel, assembly=text, code_object=code)
    sidecar = path if path.suffix.lower() == ".yml" else path.with_suffix(".yaml")
    if sidecar.exists():  # the width of the bands is a run-time value, which users edit there
        width = documents.read(str(sidecar)).get("workgroupMappingValue", -1)
        options |= {"workgroupMappingValue": width} if width > 0 else {}
    return kernel, table.in_groups(DEFAULTS, TYPES, TUNING) | options


def _implied(given: Mapping[str, Any]) -> Options:
    implied = scales.implied(given)
    is_plain = given.get("type_A") == given.get("type_B") and not implied
    if is_plain and given.get("type_A") in _OWN_ACCUMULATORS:
        implied["type_acc"] = _OWN_ACCUMULATORS[given["type_A"]]
    if given.get("workgroupMappingDim", -1) >= 0:  # its width may be left to the launch
        implied["workgroupMappingValue"] = DEFAULT_BAND
    return implied


def _emulated_arch(options: Options) -> str:
    is_scaled = any(options[f"scale_{x}"] != "None" for x in "AB")
    return "gfx950" if is_scaled or problem.has_packed_floats(options) else "gfx942"
