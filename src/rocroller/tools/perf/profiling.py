"""Profiles a case: under ROCm's profiler, or else by the emulator's counters and a flame graph."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from pathlib import Path

from rocroller import files, runtime
from rocroller.client import arguments, kernels, problem
from rocroller.client.attention import AttentionShape
from rocroller.errors import Error
from rocroller.generated import Generated
from rocroller.target import lookup
from rocroller.tools import flame, html, report
from rocroller.tools.perf import attention, codegen
from rocroller.tools.perf.cases import Case
from rocroller.verify import Trial

# The words before the profiled command, best profiler first. Each writes under the current folder.
_PROFILERS = {
    "rocprof-compute": ("profile", "-n", "rocroller", "--"),
    "omniperf": ("profile", "-n", "rocroller", "--"),
    "rocprofv3": ("--kernel-trace", "--stats", "--output-format", "csv", "-d", ".", "--"),
}


def profile(case: Case, folder: Path) -> list[str]:
    """Writes into `folder`, and gives lines for the user."""
    files.make_folder(folder)
    if case.kind == "codegen":
        work = case.flags.get("instructions", "simple_mi"), case.flags.get("instCount", 40_000)
        return [_write_flame(case, flame.of(lambda: codegen.assembly(*work)), folder)]
    if case.kind == "attention":
        return _of_attention(case, folder)
    recipe = kernels.recipe(arguments.parse(case.words[1:]).given)
    arch = recipe.options["arch"]
    if profiler := _profiler(arch):
        return [_under(profiler, case, folder)]
    kernel = kernels.generate(recipe)
    lines = [_write_flame(case, flame.of(lambda: kernels.generate(recipe)), folder)]
    if lookup(arch).is_amd:
        counters = _counters(kernel, recipe)
        files.write(folder / "counters.txt", "\n".join([case.token, *counters, ""]))
        report.of_client(kernel, recipe.options, folder / "report.html")
        lines = [*counters, *lines, f"Wrote {folder / 'report.html'}"]
    return lines


def _of_attention(case: Case, folder: Path) -> list[str]:
    shape = AttentionShape.of(case.flags)
    if profiler := _profiler(shape.target.arch):
        return [_under(profiler, case, folder)]
    report.of_generated(attention.generate(shape), shape.sizes, folder / "report.html")
    graph = flame.of(lambda: attention.generate(shape))
    return [_write_flame(case, graph, folder), f"Wrote {folder / 'report.html'}"]


def _profiler(arch: str) -> list[str] | None:
    """Its command line, if this machine has one, and an AMD GPU of that chip."""
    if not (lookup(arch).is_amd and runtime.local_gpu(arch)):
        return None
    rocm = os.path.join(os.environ.get("ROCM_PATH", "/opt/rocm"), "bin")
    for name, words in _PROFILERS.items():
        if program := shutil.which(name) or shutil.which(name, path=rocm):
            return [program, *words]
    return None


def _under(profiler: list[str], case: Case, folder: Path) -> str:
    command = [*profiler, sys.executable, "-m", "rocroller", *case.words, "--no-check"]
    done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    files.write(folder / "profiler.log", done.stdout)
    if done.returncode:
        raise Error(f"{profiler[0]} failed; see {folder / 'profiler.log'}")
    return f"Measured with {Path(profiler[0]).name}, into {folder}"


def _counters(kernel: Generated, recipe: kernels.KernelRecipe) -> list[str]:
    device = runtime.emulator_for(kernel.arch)
    stated = problem.problem(recipe.options, problem.launch_parameters(recipe.options, kernel))
    trial = Trial(kernel, stated, device)
    trial.fill()
    seen = trial.run()
    if seen is None:
        return ["There is no workgroup to run."]
    counts = {
        "instructions": seen.instructions,
        "bytes loaded": seen.bytes_loaded,
        "bytes stored": seen.bytes_stored,
        "cycles lost to LDS bank conflicts": sum(c.extra_cycles for c in seen.bank_conflicts),
    }
    return [
        f"Emulated {seen.workgroups:,} of {trial.launch.grid[0]:,} workgroups. For each one:",
        *(f"{count / seen.workgroups:>16,.0f} {name}" for name, count in counts.items()),
    ]


def _write_flame(case: Case, graph: html.Html, folder: Path) -> str:
    title = f"Generation of {case.heading}"
    files.write(folder / "generation.html", html.page(title, html.note(case.token), graph))
    return f"Wrote {folder / 'generation.html'}"
