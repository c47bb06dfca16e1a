"""`rocroller check`: what the emulator's sanitizers find in a kernel, and what it cannot run."""

from collections import Counter
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from rocroller import emulator, settings
from rocroller.cli.launching import KernelFile, LaunchJob, launch_command, launch_main, runs_main
from rocroller.emulator import causes
from rocroller.emulator.baseline import KINDS, Accepted
from rocroller.emulator.causes import counted
from rocroller.emulator.source import Source
from rocroller.errors import Error

_CODE_OBJECT_SUFFIXES = (".co", ".hsaco")
_FILTERS = ("ignore", "baseline", "update_baseline")
_LAUNCH = ("grid", "block", "dynamic_lds", "kernel", "report")


@launch_command
@click.option("--ignore", multiple=True, metavar="KIND", help=f"Any of {', '.join(KINDS)}.")
@click.option("--baseline", metavar="X.json", help="Pass over the findings that this file accepts.")
@click.option("--update-baseline", is_flag=True, help="Add the other findings to that file.")
@click.option(
    "--instructions",
    is_flag=True,
    help="Run nothing, and list the instructions that the emulator does not know. FILE and ARGS "
    "are then files, or folders of code objects.",
)
def check(
    ignore: tuple[str, ...],
    baseline: str | None,
    update_baseline: bool,
    instructions: bool,
    **options: Any,
) -> int:
    """Run a kernel from FILE on the emulator, and list what the sanitizers find, by cause.

    Outputs are saved as by `run`. The exit code is 1 if a finding is neither ignored nor in the
    baseline.
    """
    if instructions:
        _refuse((*_FILTERS, *_LAUNCH), "--instructions, which runs nothing")
        return _list_unknown([options["file"], *options["args"]], options["arch"])
    if runs_main(**options):
        _refuse(_FILTERS, "a module's `main`; give --kernel and its arguments")
        with settings.override(emulate=True):
            return launch_main(**options)
    accepted, job = Accepted(ignore, baseline, update_baseline), LaunchJob(**options)
    report = job.emulate()
    source = Source(job.file, job.code_object.data, job.text)
    source.locate(report.findings)
    new = accepted.new(report.findings)
    for cause in causes.listed(new, job.file):
        click.echo(cause)
    _note_bank_conflicts(report, source, job.file)
    click.echo(job.summary(report))
    job.save()
    if update_baseline:
        click.echo(f"Wrote {baseline}")
    passed_over = len(report.findings) - len(new)
    click.echo(causes.total(new) + (f" ({passed_over:,} accepted)" if passed_over else ""))
    return 1 if new else 0


def _refuse(names: tuple[str, ...], beside: str) -> None:
    for name in names:
        if click.get_current_context().get_parameter_source(name) is ParameterSource.COMMANDLINE:
            raise click.UsageError(f"--{name.replace('_', '-')} does not go with {beside}.")


def _note_bank_conflicts(report: emulator.Report, source: Source, file: str) -> None:
    """One note for each mnemonic, at its worst instruction."""
    by_mnemonic: dict[str, list[emulator.BankConflicts]] = {}
    for conflicts in report.bank_conflicts:
        by_mnemonic.setdefault(conflicts.instruction.text.split()[0], []).append(conflicts)
    for mnemonic, group in by_mnemonic.items():
        site = max(group, key=lambda each: each.extra_cycles).instruction
        lost = counted(sum(each.extra_cycles for each in group), "cycle")
        runs = counted(sum(each.executions for each in group), "execution")
        spread = f" of {len(group):,} {mnemonic}, this being the worst" if group[1:] else ""
        line = source.line(site)
        place = causes.place(site, line, file)
        click.echo(f"{place}: note: bank conflicts cost {lost} in {runs}{spread}")
        click.echo(causes.quoted(site, line))


def _list_unknown(names: list[str], arch: str | None) -> int:
    files = [file for name in names for file in _files_in(name)]
    known = 0
    for file in files:
        try:
            complaints = _unknown_in(KernelFile(file, arch, None))
        except Error as error:
            if len(files) == 1:
                raise
            complaints = [f"{file}: {error}"]
        known += not complaints
        for complaint in complaints:
            click.echo(complaint)
    click.echo(
        f"The emulator knows every instruction of {known:,} of {counted(len(files), 'file')}"
    )
    return 0 if known == len(files) else 1


def _files_in(name: str) -> list[str]:
    if not Path(name).is_dir():
        return [name]
    paths = sorted(Path(name).rglob("*"))
    found = [str(path) for path in paths if path.suffix.lower() in _CODE_OBJECT_SUFFIXES]
    if not found:
        raise Error(f"{name} holds no {' or '.join(_CODE_OBJECT_SUFFIXES)} file")
    return found


def _unknown_in(kernels: KernelFile) -> list[str]:
    """A line for each mnemonic, at its first instruction."""
    data = kernels.code_object.data
    sites, source = emulator.unknown_instructions(data), Source(kernels.file, data, kernels.text)
    counts = Counter(site.text.split()[0] for site in sites)
    first = {site.text.split()[0]: site for site in reversed(sites)}
    return [
        f"{causes.place(first[name], source.line(first[name]), kernels.file)}: "
        f"unknown: {first[name].text}" + (f" (and {count - 1:,} more)" if count > 1 else "")
        for name, count in counts.items()
    ]
