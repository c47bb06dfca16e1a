"""Reads the command line by the original's rules: subcommands chain, and flags stand anywhere."""

from __future__ import annotations

import difflib
import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import click

from rocroller.client import options
from rocroller.client.options import FILES, OPTIONS, Option, Options

SUBCOMMANDS = {
    "generate": "Build the kernel, and write the files that are asked for.",
    "validate": "Launch once, and check the result.",
    "benchmark": "Time it, and check the result.",
    "info": "Print the metadata and the Command of X.co.",
    "example": "Write the solution YAML for these flags to X.yaml.",
    "exampleProblem": "Write the problem YAML for these flags to X.yaml.",
}
_TAKE_A_PATH = ("info", "example", "exampleProblem")
_EXCLUSIVE = ("wgts", "wgs")  # the original refuses these beside the flags that they stand for


@dataclass
class Arguments:
    """`steps` maps each subcommand to its path, if it takes one. `given` has no defaults."""

    steps: dict[str, str | None] = field(default_factory=dict)
    given: Options = field(default_factory=dict)


def parse(words: Sequence[str]) -> Arguments:
    found, left = Arguments(), deque(words)
    setters: dict[str, str] = {}
    implied: Options = {}
    while left:
        word = left.popleft()
        if step := _subcommand(word):
            found.steps[step] = None
        elif flag := re.fullmatch(r"--([^=]+)(?:=(.*))?|-([MNKmnk])(?:=?(.+))?", word, re.DOTALL):
            name, value = flag.group(1, 2) if flag[1] else flag.group(3, 4)
            option = _option(name)
            for key, its in _read(option, value, left).items():
                pair = {setters.setdefault(key, option.name), option.name}
                if len(pair) == 2 and pair.intersection(_EXCLUSIVE):
                    raise click.UsageError(
                        "--{} conflicts with --{}; give one.".format(*sorted(pair))
                    )
                found.given[key] = its
                implied |= option.implies if its else {}
        elif waiting := [
            s for s in _TAKE_A_PATH if found.steps.get(s, "") is None and word[:1] != "-"
        ]:
            found.steps[waiting[0]] = word
        else:
            raise click.UsageError(
                f"Unexpected {word!r}; a switch takes its value as --flag=value."
            )
    for step in _TAKE_A_PATH:
        if found.steps.get(step, "") is None:
            raise click.UsageError(f"{step} needs a path.")
    return Arguments(found.steps, implied | found.given)


def _subcommand(word: str) -> str | None:
    return next((name for name in SUBCOMMANDS if name.lower() == word.lower()), None)


def _option(name: str) -> Option:
    if option := options.find(name):
        return option
    close = difflib.get_close_matches(name, OPTIONS, 1)
    raise click.UsageError(f"No flag --{name}{f'; did you mean --{close[0]}?' if close else '.'}")


def _read(option: Option, value: object, left: deque[str]) -> Options:
    if value is None:
        following = left[0] if left and not left[0].startswith("--") else None
        if option.bare is None and following is None:
            raise click.UsageError(f"--{option.name} needs a value.")
        is_word = following and not _subcommand(following) and not following.startswith("-")
        takes_word = option.group == FILES or isinstance(option.bare, str)
        value = left.popleft() if option.bare is None or (takes_word and is_word) else option.bare
    try:
        return options.assigned(option, value)
    except ValueError as wanted:
        raise click.UsageError(f"--{option.name} cannot be {value!r:.60}; give {wanted}.") from None
