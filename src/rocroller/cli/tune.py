"""`rocroller tune`."""

from __future__ import annotations

import os
from functools import partial
from pathlib import Path

import click
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from rocroller import logs
from rocroller.client import arguments, attention, flag_readers
from rocroller.client.options import MAX_SIZE, OPTIONS, PROBLEM, TYPES, Options
from rocroller.errors import Error
from rocroller.runtime import tuning_table
from rocroller.tune import shapes, workers
from rocroller.tune.emit import Winner, emit
from rocroller.tune.gemm import Gemm
from rocroller.tune.search import Found, Search
from rocroller.tune.store import TuningStore

_LIST_SUFFIXES = (".csv", ".log", ".txt", ".yaml", ".yml")


@click.command(context_settings={"ignore_unknown_options": True, "token_normalize_func": str.lower})
@click.option("--shape", "sizes", multiple=True, metavar="MxNxK", help="A shape; may be repeated.")
@click.option(
    "--shapes", "lists", multiple=True, metavar="FILE", help="A list of shapes, or a log."
)
@click.option(
    "--attention",
    "attentions",
    multiple=True,
    metavar="NAME=VALUE,...",
    help=f"An attention shape, from {', '.join(attention.FLAGS)}; may be repeated.",
)
@click.option("-o", "--table", type=Path, help="The table to add to; else the one in use.")
@click.option(
    "--budget",
    type=click.IntRange(1, 10_000),
    default=64,
    show_default=True,
    help="Solutions to try for each shape.",
)
@click.option(
    "-j", "--jobs", type=click.IntRange(1, 1024), help="Local processes; else one a core."
)
@click.option("--cluster", metavar="ADDRESS", help="Use this Dask scheduler's workers instead.")
@click.option("--emit", "folder", type=Path, help="Also write code objects and a C header here.")
@click.option("--again", is_flag=True, help="Search shapes that the table already has.")
@click.option("--skip-refused", is_flag=True, help="Leave out listed shapes that cannot be tuned.")
@click.argument("words", nargs=-1, type=click.UNPROCESSED, metavar="[FILE]... [GEMM FLAG]...")
def tune(
    sizes: tuple[str, ...],
    lists: tuple[str, ...],
    attentions: tuple[str, ...],
    table: Path | None,
    budget: int,
    jobs: int | None,
    cluster: str | None,
    folder: Path | None,
    again: bool,
    skip_refused: bool,
    words: tuple[str, ...],
) -> None:
    """Search for the fastest Solution of each shape, and keep it for the library and the client.

    A FILE is a CSV, or what hipBLASLt, rocBLAS, PyTorch's TunableOp or AITER logs or lists.

    Types, transposes, --arch and --M, --N, --K are given as to `rocroller gemm`. Times are measured
    on a GPU of that chip if there is one, and else modelled. A run that is killed goes on from
    where it was when it is started again.
    """
    refuse = _leave_out if skip_refused else shapes.stop
    if folder and attentions:
        raise click.UsageError("--emit writes only GEMMs; export attention with Kernel.export_c.")
    listed = _searches(_shapes(sizes, lists, attentions, words, refuse), refuse)
    searches: dict[tuning_table.Key, Search] = {}
    for search in listed:
        searches.setdefault(search.key, search)
    store = TuningStore(table or tuning_table.path())
    try:
        known = store.entries()
        left = [
            s
            for key, s in searches.items()
            if again or key not in known or known[key].timing not in (s.timing, "measured")
        ]
        if len(left) < len(searches):
            click.echo(f"{len(searches) - len(left)} shape(s) are in the table already")
        console = Console(stderr=True)
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with (
            workers.pool(jobs or os.cpu_count() or 1, cluster) as pool,
            Progress(
                *columns, console=console, transient=True, disable=not console.is_terminal
            ) as bar,
        ):
            task = bar.add_task("Tuning", total=len(left) * budget)
            for done, search in enumerate(left, 1):
                print(
                    _line(search, search.run(pool, store, budget, partial(bar.advance, task))),
                    flush=True,
                )
                bar.update(task, completed=done * budget)
        if any(search.key in known for search in left):
            store.drop_replaced()
    finally:
        store.close()
    click.echo(f"Table: {store.path}")
    if store.path.resolve() != tuning_table.path().resolve():
        logs.notice(f"set ROCROLLER_TUNING_TABLE={store.path} to use it")
    if folder:
        entries = store.entries()
        winners = [
            Winner(s.shape, entries[s.key].solution) for s in listed if isinstance(s.shape, Gemm)
        ]
        click.echo(f"Wrote: {emit(folder, winners)}")


def _shapes(
    sizes: tuple[str, ...],
    lists: tuple[str, ...],
    attentions: tuple[str, ...],
    words: tuple[str, ...],
    refuse: shapes.Refusal,
) -> list[workers.Shape]:
    named = [
        word
        for word in words
        if os.path.isfile(word) or Path(word).suffix.lower() in _LIST_SUFFIXES
    ]
    parsed = arguments.parse([word for word in words if word not in named])
    foreign = [f"--{name}" for name in parsed.given if OPTIONS[name].group not in (PROBLEM, TYPES)]
    if foreign := [*parsed.steps, *foreign]:
        raise click.UsageError(
            f"{foreign[0]} is for `rocroller gemm`; the tuner takes only the problem and its types."
        )
    try:
        read = flag_readers.numbers("MxNxK", 1, 3, high=MAX_SIZE)
        listed: list[Options] = [dict(zip("MNK", read(text), strict=True)) for text in sizes]
    except ValueError as wanted:
        raise click.UsageError(f"--shape takes {wanted}.") from None
    if parsed.given.keys() & set("MNK"):
        listed.append({})
    if not (listed or lists or named or attentions):
        raise click.UsageError("Give a shape: --shape 4096x4096x4096, or a CSV file.")
    if not (listed or lists or named) and (unused := parsed.given.keys() - {"arch"}):
        raise click.UsageError(f"--{min(unused)} is for GEMMs; give all but --arch in --attention.")
    chip = {"arch": parsed.given.get("arch") or ""}
    others = [
        attention.AttentionShape.of(chip | attention.parsed(text, "--attention"))
        for text in attentions
    ]
    from_flags = [shapes.stated(parsed.given | shape) for shape in listed]
    from_files = [g for path in (*lists, *named) for g in shapes.read(path, parsed.given, refuse)]
    # Emitted kernels are numbered in this order.
    return [*from_flags[: len(sizes)], *from_files, *from_flags[len(sizes) :], *others]


def _searches(listed: list[workers.Shape], refuse: shapes.Refusal) -> list[Search]:
    found = []
    for shape in listed:
        try:
            found.append(Search(shape))
        except Error as error:
            refuse(shape.origin, error)
    if not found:
        raise Error("every shape was left out, so there is nothing to tune")
    return found


def _leave_out(origin: str, error: Error) -> None:
    logs.notice(f"{origin or 'a shape'} is left out: {error}")


def _line(search: Search, found: Found) -> str:
    solution, microseconds, timing, is_uncalibrated = found.entry
    gain = found.chooser_microseconds / microseconds
    caveat = ", uncalibrated" if is_uncalibrated else ""
    has_epilogue = isinstance(search.shape, Gemm) and search.shape.epilogue.labels
    without = " without its epilogue" if has_epilogue else ""
    return (
        f"{search}: {microseconds:.4g} us ({timing}{caveat}){without}, "
        f"{gain:.2f} x the chooser's speed, checked, of {found.tried} tried: {solution}"
    )
