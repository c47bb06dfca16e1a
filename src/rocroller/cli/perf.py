"""`rocroller perf`, which also answers to `rrperf`."""

from __future__ import annotations

import shlex
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import yaml

from rocroller import files, logs, runtime
from rocroller.cli.main import FAILED, script
from rocroller.cli.perf_attention import attention
from rocroller.errors import Error
from rocroller.target import lookup
from rocroller.tools.perf import (
    autoperf,
    cases,
    clocks,
    codegen,
    comparison,
    git,
    pages,
    profiling,
    results,
    running,
    suites,
    tables,
)
from rocroller.tools.perf.cases import Case

SLOWDOWN = 4  # the exit code of --fail-if-slower
_FORMATS: dict[str, Callable[[Sequence[results.PerfRun], pages.Style], str]] = {
    "md": lambda runs, style: tables.markdown(runs),
    "html": pages.page,
    "email_html": lambda runs, style: pages.page(runs, None),
    "console": lambda runs, style: tables.console(runs),
    "gemmdf": lambda runs, style: tables.gemm_frame(runs),
}
say = click.echo


def _all_of(*options: Any) -> Any:
    def decorate(function: Any) -> Any:
        for option in reversed(options):
            function = option(function)
        return function

    return decorate


def _flag(name: str, help_: str) -> Any:
    return click.option(name, is_flag=True, help=help_)


_selection = _all_of(
    click.option("--suite", help="A name from `ls`, FILE.yaml or FILE.yaml:NAME; else `all`."),
    click.option("--token", help="One case, as `ls` prints it: 'GEMM(M=1024, hgemm=True)'."),
    click.option("--filter", "keep", metavar="TEXT", help="Only cases with this in name or token."),
    click.option("--arch", help="The chip, instead of the suite's or the local one."),
)
_rundir = click.option("--rundir", default="performance", show_default=True, help="Holds the runs.")
_judging = _all_of(
    _flag(
        "--fail-if-slower", f"Exit with {SLOWDOWN} if a case is slower, wrong, failed or missing."
    ),
    _flag("--normalize", "Plot shares of each case's first time."),
    _flag("--y_zero", "Start the plots at 0."),
    _flag("--plot_median", "Join the medians."),
    _flag("--plot_min", "Join the minima."),
    _flag("--exclude_boxplot", "Draw no boxes."),
    _flag("--group_results", "Plot the cases of one problem together."),
    click.option(
        "--x_value",
        type=click.Choice(["timestamp", "commit"], False),
        help="What labels a run in the plots; else its commit, if no other run has the same.",
    ),
)


@click.group()
def perf() -> None:
    """Run suites of benchmarks, and compare the runs.

    A kernel's time is measured on a GPU of its chip, and is modelled if there is none.
    """


@perf.command()
@_selection
@_rundir
@_flag("--pin_clocks", "Hold the GPU's clocks and fans steady, and reset them afterwards.")
@click.option("--rocm_smi", default="rocm-smi", help="The program that does that.")
@click.option("--submit", is_flag=True, hidden=True)
def run(rundir: str, pin_clocks: bool, rocm_smi: str, submit: bool, **selection: Any) -> int:
    """Generate, time and check each case."""
    title, chosen = _select(**selection)
    if submit:
        logs.notice("--submit has no effect: every run has a results.csv, and nothing is sent")
    with clocks.pinned(rocm_smi, 0) if pin_clocks else nullcontext():
        return _run(title, chosen, rundir, running.Checkout.running())[1]


@perf.command()
@_selection
@_rundir
def generate(rundir: str, **selection: Any) -> int:
    """Generate each case's kernel, and time only that."""
    title, chosen = _select(**selection)
    ours = [case for case in chosen if not case.foreign]
    return _run(title, ours, rundir, running.Checkout.running(), launch=False)[1]


@perf.command()
@_selection
def ls(**selection: Any) -> None:
    """Print a suite's tokens and command lines, or with no suite, the suites."""
    if not any(selection.values()):
        for name in suites.names():
            say(f"{len(suites.load(name)):>5}  {name}")
        return
    for case in _select(**selection)[1]:
        say(case.token if case.foreign else f"{case.token}\n  rocroller {shlex.join(case.words)}")


@perf.command()
@click.argument("directories", nargs=-1, required=True)
@click.option("--format", "form", type=click.Choice(list(_FORMATS), False), default="md")
@click.option("-o", "--output", help="Write this file instead of printing.")
@_judging
def compare(
    directories: tuple[str, ...], form: str, output: str | None, fail_if_slower: bool, **style: Any
) -> int:
    """Compare runs with the first one."""
    if len(directories) < 2:
        raise click.UsageError("Give two or more run folders; the first is the baseline.")
    runs = list(map(results.read, directories))
    text = _FORMATS[form](runs, pages.Style(**style))
    if output:
        _write(output, text)
    else:
        say(text, nl=False)
    return _gate(runs) if fail_if_slower else 0


@perf.command()
@click.argument("directory")
def analyze(directory: str) -> None:
    """Print a sweep's mapping dimension, mapping size and median ns, fastest first."""
    timed = [(r.kernel, r.settled.flags) for r in results.read(directory).results if r.kernel]
    kinds = sorted({times.how for times, _ in timed})
    if len(kinds) != 1:
        raise Error(f"{directory} has {' and '.join(kinds) or 'no'} kernel times; give one kind")
    logs.notice(f"these times are {kinds[0]}")
    for times, flags in sorted(timed, key=lambda pair: pair[0].median):
        dimension, size = (flags.get(f"workgroupMapping{x}", -1) for x in ("Dim", "Value"))
        say(f"{dimension}, {size}, {times.median}")


@perf.command("autoperf")
@click.argument("commits", nargs=-1)
@_flag("--current", "Also run the working tree, as it is now.")
@_flag("--ancestral", "Run every commit from the first to the last.")
@click.option("--clonedir", type=Path, help="Holds the checkouts for a while, and doc_<date>/.")
@click.option("--no-fail", multiple=True, metavar="COMMIT", help="Its failures do not count.")
@click.option("--rundir", help="Holds the runs; else doc_<date>/ does.")
@_selection
@_judging
def autoperf_(
    commits: tuple[str, ...],
    current: bool,
    ancestral: bool,
    clonedir: Path | None,
    no_fail: tuple[str, ...],
    rundir: str | None,
    fail_if_slower: bool,
    **options: Any,
) -> int:
    """Run a suite on commits of the repository here, and compare them with the first."""
    title, chosen = _select(*(options.pop(name) for name in ("suite", "token", "keep", "arch")))
    repository = git.top(Path.cwd())
    wanted = autoperf.targets(repository, commits, current, ancestral)
    if len(wanted) < 2:
        raise click.UsageError("Give two commits, or one and --current.")
    excused = {n if n == autoperf.CURRENT else git.resolve(repository, n) for n in no_fail}
    date = time.strftime("%Y-%m-%d-%H-%M-%S")
    documents, runs, code = Path(clonedir or "", f"doc_{date}"), [], 0
    files.make_folder(documents.parent)
    with autoperf.checkouts(repository, wanted, clonedir) as sources:
        files.make_folder(documents)
        for source in sources:
            folder, its = _run(title, chosen, rundir or documents, source)
            name = autoperf.label(repository, source.commit)
            runs.append(replace(results.read(folder), name=name))
            if source.commit not in excused:
                code = code or its
    say(f"\n{tables.console(runs)}", nl=False)
    _write(documents / f"comparison_{date}.html", pages.page(runs, pages.Style(**options)))
    return code or (_gate(runs) if fail_if_slower else 0)


@perf.command()
@_selection
@click.option("--output_dir", default="profiles", show_default=True)
@click.option("--config", "--tensile_repo", "tensile", hidden=True)
def profile(output_dir: str, tensile: str | None, **selection: Any) -> None:
    """Run each case under ROCm's profiler, if there are one and a GPU.

    Else give the emulator's counters, the kernel's report and a flame graph of its generation.
    """
    if tensile:
        raise Error("Tensile is not built here; name its code object in a suite's `guidepost`")
    ours = [case for case in _select(**selection)[1] if not case.foreign]
    for number, (case, label) in enumerate(zip(ours, cases.labels(ours), strict=True)):
        say(tables.printable(label))
        for line in profiling.profile(case, Path(output_dir, f"{case.kind}-{number:06}")):
            say(f"  {line}")


@perf.command("codegen", context_settings={"token_normalize_func": str.lower})
@click.option("--inst_count", type=click.IntRange(1, cases.MAX_STRESS_INSTRUCTIONS), default=40_000)
@click.option("--instructions", type=click.Choice(cases.WORKLOADS, False), default="simple_mi")
@click.option("--num_warmup", type=click.IntRange(0, 1000), default=2)
@click.option("--num_runs", type=click.IntRange(1, 1000), default=10)
@click.option("--yaml", "path", help="Write the result here.")
def codegen_(
    inst_count: int, instructions: str, num_warmup: int, num_runs: int, path: str | None
) -> None:
    """Time the assembly back end's passes on made-up instructions."""
    for _ in range(num_warmup):
        codegen.nanoseconds_per_instruction(instructions, inst_count)
    times = [codegen.nanoseconds_per_instruction(instructions, inst_count) for _ in range(num_runs)]
    say(f"{statistics.median(times):,.0f} ns of CPU time for each instruction (measured)")
    if path:
        result = {"client": "CodeGenv00", "instCount": inst_count, "instructions": instructions}
        result |= {"numWarmUp": num_warmup, "numRuns": num_runs}
        result |= {"kernelGenerate": 0, "kernelAssemble": 0, "kernelExecute": times}
        _write(
            path, yaml.safe_dump(result, sort_keys=False, explicit_start=True, explicit_end=True)
        )


perf.add_command(attention)


@perf.command("optimize_weights", hidden=True, context_settings={"ignore_unknown_options": True})
@click.argument("words", nargs=-1)
def optimize_weights(words: tuple[str, ...]) -> None:
    raise Error("the scheduler has no weights; `rocroller tune` searches for faster Solutions")


def _select(
    suite: str | None, token: str | None, keep: str | None, arch: str | None
) -> tuple[str, list[Case]]:
    if not suite and not token:
        gpu = runtime.local_gpu()
        suite = "all_gfx120X" if (arch or (gpu.arch if gpu else "")).startswith("gfx120") else "all"
    chosen = (suites.load(suite) if suite else []) + ([cases.from_token(token)] if token else [])
    if any(case.kind == "guidepost" and not case.foreign for case in chosen):
        raise Error("a guidepost's token does not say how to launch it; use --suite and --filter")
    if arch:
        chip = {"arch": lookup(arch).arch}
        chosen = [
            c if c.kind == "codegen" else replace(c, flags={**c.flags, **chip}) for c in chosen
        ]
    chosen = [c for c in chosen if (keep or "").lower() in f"{c.name} {c.token}".lower()]
    if not chosen:
        raise Error("no case is left to run; see the tokens with `rrperf ls --suite`")
    return suite or "", suites.unique(chosen)


def _run(
    title: str, chosen: list[Case], rundir: Any, source: running.Checkout, launch: bool = True
) -> tuple[Path, int]:
    """The run's folder, and the exit code."""
    folder, done = running.new_folder(rundir, source, title), []
    say(f"Running {len(chosen)} case(s) into {folder}")
    labels = map(tables.printable, cases.labels(chosen))
    for label, result in zip(labels, running.run(chosen, folder, source, launch), strict=True):
        done.append(result)
        say(f"[{len(done)}/{len(chosen)}] {label}: {tables.outcome(result)}")
    for line in tables.against_guideposts(done):
        say(line)
    files.write(folder / results.SUMMARY, tables.results_csv(done, title))
    failures = sum(result.status in (results.FAILED, results.WRONG) for result in done)
    if failures:
        say(f"{failures} case(s) failed or gave a wrong result; see the logs in {folder}", err=True)
    return folder, FAILED if failures else 0


def _gate(runs: Sequence[results.PerfRun]) -> int:
    """The exit code of --fail-if-slower."""
    objections = comparison.objections(runs)
    for objection in objections:
        say(tables.printable(objection), err=True)
    return SLOWDOWN if objections else 0


def _write(path: files.StrPath, text: str) -> None:
    files.write(path, text)
    files.announce(f"Wrote {path}", path)


main = script(perf, "rrperf")
codegen_main = script(codegen_, "rocroller-codegen-stress")
