"""The `rocroller` command: finds a subcommand, and turns its failures into exit codes."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import NoReturn

import click

from rocroller import logs, settings
from rocroller.errors import Error, UnsupportedError, internal_checks
from rocroller.version import __version__

# Name -> summary. `a-b` is the click command `a_b` of the module `rocroller.cli.a_b`.
SUBCOMMANDS = {
    "gemm": "Generate, check and time a matrix product.",
    "run": "Launch any kernel with arguments from files.",
    "check": "Run a kernel on the emulator and list what the sanitizers find.",
    "tune": "Search for the fastest Solution of each shape.",
    "perf": "Run and compare suites of benchmarks.",
    "kgraph": "Draw a kernel's graph.",
    "dot-diff": "Show what changed between graphs.",
    "show-matrix": "Draw which workgroups and lanes touch a matrix.",
    "plot-liveness": "Plot live registers along a kernel.",
    "arch": "List, show and export the target records.",
    "mlir": "Lower an MLIR module.",
    "doctor": "Report on the toolchain, devices and cache, and run a few small kernels.",
}

# The original's codes (CLI11 has 100 and up for bad flags), and the shell's for signals.
FAILED, UNSUPPORTED, BAD_USAGE, INTERRUPTED, BROKEN_PIPE = 1, 3, 109, 130, 141


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(SUBCOMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        name = cmd_name.lower().replace("_", "-")
        return subcommand(name) if name in SUBCOMMANDS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(SUBCOMMANDS.items()))
        describe_settings(formatter)


def subcommand(name: str) -> click.Command:
    identifier = name.replace("-", "_")
    return getattr(import_module(f"rocroller.cli.{identifier}"), identifier)


def describe_settings(formatter: click.HelpFormatter) -> None:
    """Add the environment variables to a command's help."""
    with formatter.section("Environment"):
        rows = [(settings.variable(name), row.meaning) for name, row in settings.SETTINGS.items()]
        formatter.write_dl(rows, col_max=40)


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="rocroller %(version)s")
def rocroller() -> None:
    """Generate, run and inspect GPU kernels."""


def exit_code(command: click.Command, args: Sequence[str] | None, name: str) -> int:
    """Run a click command. Whatever goes wrong becomes one line on standard error."""
    try:
        for text in settings.review():
            logs.notice(text)
        words = list(sys.argv[1:] if args is None else args)
        with internal_checks(), command.make_context(name, words) as context:
            code = command.invoke(context)
        sys.stdout.flush()
        return code if isinstance(code, int) else 0
    except click.exceptions.Exit as stop:
        return stop.exit_code
    except BrokenPipeError:
        return _pipe_closed()
    except click.exceptions.NoArgsIsHelpError as help_:
        click.echo(help_.format_message())
        return BAD_USAGE
    except click.UsageError as error:
        path = error.ctx.command_path if error.ctx else name
        return _report(name, f"{error.format_message()} See `{path} --help`.", BAD_USAGE)
    except click.ClickException as error:
        return _report(name, error.format_message(), error.exit_code)
    except (click.Abort, KeyboardInterrupt):
        return _report(name, "interrupted", INTERRUPTED)
    except Error as error:
        code = UNSUPPORTED if isinstance(error, UnsupportedError) else FAILED
        return _report(name, str(error), code)
    except MemoryError:
        return _report(name, "out of memory; try a smaller problem", FAILED)
    except OSError as error:
        return _report(name, str(error), FAILED)


def _report(name: str, message: str, code: int) -> int:
    click.echo(f"{name}: error: {' '.join(message.split())}", err=True)
    return code


def _pipe_closed() -> int:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the last flush fails too
    return BROKEN_PIPE


def main(args: Sequence[str] | None = None) -> NoReturn:
    sys.exit(exit_code(rocroller, args, "rocroller"))


def script(command: click.Command, name: str) -> Callable[[], NoReturn]:
    """The entry point by which a subcommand answers to a name of its own."""
    command.context_settings["help_option_names"] = ["-h", "--help"]
    return lambda: sys.exit(exit_code(command, None, name))
