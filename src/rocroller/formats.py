"""Versions of stored files. An older file is migrated as it is read, and a newer one is refused."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from rocroller.errors import Error

Migration = Callable[[Any], Any]


class Format(NamedTuple):
    """The first migration turns version 1's plain data into version 2's, and so on.

    To change a format, append a migration. That alone raises the version that is written.
    """

    migrations: tuple[Migration, ...] = ()

    @property
    def version(self) -> int:
        return len(self.migrations) + 1

    def migrated(self, document: Any, found: object, origin: object) -> Any:
        """`document`, which says that its version is `found`, as this release would write it."""
        if not re.fullmatch(r"[1-9][0-9]{0,8}", str(found)):
            raise Error(f"{origin} has format {found!r:.20}, which is no version; write it again")
        version = int(str(found))
        if version > self.version:
            raise Error(
                f"{origin} has format {version}, and this rocroller reads up to {self.version}; "
                "upgrade rocroller"
            )
        for migrate in self.migrations[version - 1 :]:
            document = migrate(document)
        return document


@contextmanager
def malformed(what: str) -> Iterator[None]:
    """Turn the exceptions that data of the wrong shape causes into one Error."""
    try:
        yield
    except json.JSONDecodeError as error:
        raise Error(f"{what} is not valid JSON: {error}") from None
    except KeyError as missing:
        raise Error(f"{what} is damaged: it lacks {missing!s:.60}; write it again") from None
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError):
        raise Error(f"{what} is damaged: a field has the wrong form; write it again") from None
