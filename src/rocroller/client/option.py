"""What one option of the client is, and the kinds that its table has."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from rocroller.client import flag_readers as read
from rocroller.client.flag_readers import Reader

Options = dict[str, Any]


@dataclass(frozen=True)
class Option:
    """`name` is the flag. A shorthand `sets` other options and holds no value of its own."""

    name: str
    read: Reader
    default: Any
    help: str
    aliases: tuple[str, ...] = ()
    bare: Any = None  # its value when it is given without one
    sets: Callable[[Any], Options] | None = None
    implies: Options = field(default_factory=dict)  # for options that no other flag sets
    no_effect: str = ""  # why a value other than the default changes nothing
    group: str = ""

    def each(self, letters: str) -> Iterator[Option]:
        """A copy for each letter, which fills `{x}`, and `{X}` as a capital."""
        for x in letters:
            name, help_, *aliases = (
                text.format(x=x, X=x.upper()) for text in (self.name, self.help, *self.aliases)
            )
            yield replace(self, name=name, help=help_, aliases=tuple(aliases))


def switch(name: str, default: Any, help_: str, **more: Any) -> Option:
    return Option(name, read.boolean, default, help_, bare=True, **more)


def shorthand(
    name: str, reader: Reader, help_: str, sets: Callable[[Any], Options], **more: Any
) -> Option:
    return Option(name, reader, None, help_, sets=sets, **more)


def named(*names: str) -> Callable[[Any], Options]:
    return lambda numbers: dict(zip(names, numbers, strict=False))


def lettered(**names: str) -> Callable[[str], Options]:
    return lambda given: {name: letter in given for letter, name in names.items()}
