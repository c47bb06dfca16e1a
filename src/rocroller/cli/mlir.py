"""`rocroller mlir`: users' MLIR modules."""

from __future__ import annotations

from pathlib import Path

import click

from rocroller import files, runtime
from rocroller.errors import Error
from rocroller.mlir import gpu_to_rocdl


@click.group()
def mlir() -> None:
    """Lower an MLIR module. `rocroller run K.mlir` runs one."""


@mlir.command()
@click.argument("file")
@click.option("--arch", help="The chip; else the local GPU, else gfx942.")
@click.option(
    "--to",
    "form",
    type=click.Choice(gpu_to_rocdl.FORMS, case_sensitive=False),
    default="rocdl",
    show_default=True,
    help="The ROCDL dialect, LLVM IR, assembly or a code object.",
)
@click.option("-o", "--output", help="Where to write it; else standard output, or FILE.co.")
def lower(file: str, arch: str | None, form: str, output: str | None) -> None:
    """Lower FILE, a module in the gpu or rocdl dialect.

    With several gpu.modules, each gets an output with its name before the suffix.
    """
    results = gpu_to_rocdl.lowered(
        gpu_to_rocdl.read(file), file, arch or runtime.default_arch(), form
    )
    if output is None and form != "co":
        click.echo("".join(map(str, results.values())), nl=False)
        return
    path = Path(output) if output else Path(file).with_suffix(".co")
    if len(results) > 1 and not all(name.isidentifier() for name in results):
        raise Error("each gpu.module's name goes into a file name; use letters, digits and _")
    outputs = {
        path.with_suffix(f".{name}{path.suffix}") if len(results) > 1 else path: content
        for name, content in results.items()
    }
    files.write_all(outputs)
    for own in outputs:
        files.announce(f"Wrote: {own}", own)
