"""`rocroller dot-diff`."""

import click

from rocroller import files
from rocroller.cli.main import script
from rocroller.tools import dot


@click.command()
@click.argument("paths", metavar="FILES...", nargs=-1, required=True)
@click.option("-o", "--output", metavar="BASE", default="dot_output", show_default=True)
@click.option("-d", "--dot-only", is_flag=True, help="Write no PDF.")
def dot_diff(paths: tuple[str, ...], output: str, dot_only: bool) -> None:
    """Colour a series of DOT files by what changes, as BASE_0000.dot and .pdf onwards.

    A node is red if the next graph lacks it, blue if the one before did, and yellow if both. A
    thick border marks one whose attributes have changed.
    """
    graphs = dot.with_diffs([files.read_text(path) for path in paths], paths)
    for path in dot.write_series(graphs, output, not dot_only):
        click.echo(f"Wrote {path}")


main = script(dot_diff, "dot_diff")
