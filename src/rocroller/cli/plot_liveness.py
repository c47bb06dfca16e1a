"""`rocroller plot-liveness`."""

from contextlib import suppress
from pathlib import Path

import click

from rocroller import files
from rocroller.cli.main import script
from rocroller.tools import liveness, serving


@click.command()
@click.argument("file")
@click.option("-o", "--output", metavar="X.html|X.png", help="Write this file; serve nothing.")
@click.option("--filter_comments", is_flag=True, help="Leave out the rows of comments.")
@click.option("--port", type=click.IntRange(0, 65535), default=8050, show_default=True)
def plot_liveness(file: str, output: str | None, filter_comments: bool, port: int) -> None:
    """Plot the live and allocated registers in a .live file, on a page served to this machine.

    ROCROLLER_KERNEL_ANALYSIS=1 makes a generation write that file.
    """
    suffix = Path(output or "").suffix.lower()
    if output is not None and suffix not in (".html", ".htm", ".png"):
        raise click.UsageError(f"--output cannot be {output!r}; give an .html or a .png.")
    lines, name = liveness.read(file), Path(file).name
    if filter_comments:
        lines = liveness.without_comments(lines)
    if output is None:
        with serving.server(liveness.page(lines, name), port) as server:
            click.echo(f"Serving http://{serving.LOOPBACK}:{server.server_port}/ until Ctrl-C")
            with suppress(KeyboardInterrupt):
                server.serve_forever()
        return
    if suffix == ".png":
        liveness.draw(lines, name, output)
    else:
        files.write(output, liveness.page(lines, name))
    files.announce(f"Wrote {output}", output)


main = script(plot_liveness, "plot_liveness")
