"""`rocroller gemm`, which also answers to the original client's names."""

from __future__ import annotations

import itertools
import sys
from typing import NoReturn

import click

from rocroller.cli.main import describe_settings, exit_code
from rocroller.client import arguments, session
from rocroller.client.options import OPTIONS, Option, Options
from rocroller.generated import Generated


class _Client(click.Command):
    """The original's rules for flags are not Click's, so the words go to our own reader."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if {"-h", "--help"} & {word.lower() for word in args}:
            click.echo(self.get_help(ctx))
            ctx.exit()
        ctx.params["words"] = args
        return []

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Subcommands, which chain"):
            formatter.write_dl(list(arguments.SUBCOMMANDS.items()))
        groups = list(dict.fromkeys(option.group for option in OPTIONS.values()))
        ordered = sorted(OPTIONS.values(), key=lambda option: groups.index(option.group))
        for group, members in itertools.groupby(ordered, lambda option: option.group):
            with formatter.section(group):
                formatter.write_dl([(f"--{option.name}", _help(option)) for option in members])
        describe_settings(formatter)


def _help(option: Option) -> str:
    return option.help if option.default in (None, ()) else f"{option.help} [{option.default}]"


@click.command(cls=_Client, options_metavar="[SUBCOMMAND]... [FLAG]...")
def gemm(words: list[str]) -> int:
    """Generate, check and time D = alpha·A·B + beta·C, with BLAS's column-major matrices.

    With no subcommand it does all three. With no tuning flag the chooser picks the kernel.
    """
    return session.run(arguments.parse(words), _report)


def _report(kernel: Generated, options: Options, path: str) -> None:
    from rocroller.tools import report

    report.of_client(kernel, options, path)


def main() -> NoReturn:
    sys.exit(exit_code(gemm, None, "rocroller-gemm"))
