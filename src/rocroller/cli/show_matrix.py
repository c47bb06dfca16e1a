"""`rocroller show-matrix`."""

import os

import click

from rocroller.cli.main import script
from rocroller.tools import matrices


class _WithOutputList(click.Command):
    """`--output` takes every name that follows it, which Click's options cannot."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        words, in_list = [], False
        for word in args:
            in_list = word in ("--output", "-o") or (in_list and not word.startswith("-"))
            if word not in ("--output", "-o"):
                words.append(f"--output={word}" if in_list else word)
        return super().parse_args(ctx, words)


@click.command(cls=_WithOutputList)
@click.argument("files", nargs=-1, required=True)
@click.option("-o", "--output", multiple=True, metavar="PNG...", help="One name for each file.")
@click.option("-v", "--verbose", is_flag=True, help="Print each map's sizes and range.")
def show_matrix(files: tuple[str, ...], output: tuple[str, ...], verbose: bool) -> None:
    """Draw the .dat files of `rocroller gemm --visualize`, each as a PNG beside it."""
    if output and len(output) != len(files):
        raise click.UsageError(f"--output has {len(output)} name(s) for {len(files)} file(s).")
    pictures = output or [f"{os.path.splitext(path)[0]}.png" for path in files]
    for path, picture in zip(files, pictures, strict=True):
        cells = matrices.read(path)
        matrices.draw(cells, path, picture)
        if verbose:
            sizes = "x".join(map(str, cells.shape))
            click.echo(f"{path}: {sizes} cells, from {cells.min()} to {cells.max()}")
        click.echo(f"Wrote {picture}")


main = script(show_matrix, "show_matrix")
