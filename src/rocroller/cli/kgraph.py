"""`rocroller kgraph`."""

import shutil
import subprocess
from pathlib import Path

import click

from rocroller.cli.main import script
from rocroller.errors import Error
from rocroller.tools import graphs


@click.command()
@click.argument("file")
@click.option("-o", "--output", metavar="BASE", help="How the files' names start; else as FILE's.")
@click.option("-d", "--dot-only", is_flag=True, help="Write no PDF.")
@click.option("-x", "--xdg-open", is_flag=True, help="Open the PDFs with xdg-open.")
@click.option("-c", "--code-open", is_flag=True, help="Open the PDFs with VS Code.")
@click.option("--omit_diff", is_flag=True, help="Leave a log's graphs uncoloured.")
def kgraph(
    file: str, output: str | None, dot_only: bool, xdg_open: bool, code_open: bool, omit_diff: bool
) -> None:
    """Draw the graphs in a saved .s file, or the program and each pass in a debug log.

    In a log's graphs a node is red if the next pass removes it, blue if this pass added it, and
    yellow if both. A thick border marks one that this pass changed.
    """
    viewers = [name for name, wanted in (("xdg-open", xdg_open), ("code", code_open)) if wanted]
    if missing := [viewer for viewer in viewers if not shutil.which(viewer)]:
        raise Error(f"{missing[0]} is not on PATH; open the files yourself")
    suffix = Path(file).suffix
    base = output or file.removesuffix(suffix)
    if suffix.lower() in (".s", ".asm", ".ptx"):
        written = graphs.from_assembly(file, base, not dot_only)
    else:
        written = graphs.from_log(file, base, not dot_only, not omit_diff)
    for path in written:
        click.echo(f"Wrote {path}")
        for viewer in viewers if path.endswith(".dot" if dot_only else ".pdf") else ():
            subprocess.run([viewer, Path(path).absolute()], check=False)


main = script(kgraph, "kgraph")
