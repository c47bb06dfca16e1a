"""`rocroller run`: launch any AMD kernel with arguments from files."""

from typing import Any

import click

from rocroller import logs, runtime
from rocroller.cli.launching import LaunchJob, launch_command, launch_main, runs_main
from rocroller.emulator.causes import counted


@launch_command
def run(**options: Any) -> int:
    """Launch a kernel from FILE (a code object, assembly or MLIR) and save its outputs.

    It runs on a GPU of its chip if there is one, and else on the emulator. An MLIR module that has
    a `main`, and is given no ARGS, runs that.
    """
    if runs_main(**options):
        return launch_main(**options)
    job = LaunchJob(**options)
    if runtime.local_gpu(job.code_object.arch):
        kernel = runtime.ForeignLauncher(job.code_object.data, job.kernel.name)
        kernel.launch(job.grid, job.block, job.args, job.dynamic_lds)
        click.echo(f"Ran {job.kernel.name} on the {job.code_object.arch} GPU")
    else:
        report = job.emulate()
        click.echo(job.summary(report))
        if report.findings:
            count = counted(len(report.findings), "finding")
            logs.notice(f"{count}: a GPU may give other results; `rocroller check` lists them")
    job.save()
    return 0
