"""Records that describe many candidates at once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self, TypeAlias

import numpy as np

Column: TypeAlias = np.ndarray  # an entry for each row


class Columns:
    """The base of a frozen dataclass whose fields are Columns, or records or dicts of them.

    A field of any other type holds for all rows. Such records are not compared or printed, and
    leaving those methods out shortens the import.
    """

    def take(self, rows: np.ndarray) -> Self:
        """The rows that a mask or an array of indices names."""
        indices = np.flatnonzero(rows) if rows.dtype == bool else rows
        return _mapped(self, lambda column: column[indices])

    def in_single_precision(self) -> Self:
        """With every number a float32, which is twice as quick to rate. Flags stay flags."""
        return _mapped(self, lambda x: x if x.dtype == bool else x.astype(np.float32))


def divides(divisor: int, values: Column) -> Column:
    """NumPy's remainder is many times slower."""
    quotients = values / divisor
    return quotients == np.floor(quotients)


def _mapped(value: Any, change: Callable[[Column], Column]) -> Any:
    if isinstance(value, np.ndarray):
        return change(value)
    if isinstance(value, Columns):
        return type(value)(*[_mapped(field, change) for field in vars(value).values()])
    if isinstance(value, dict):
        return {name: _mapped(field, change) for name, field in value.items()}
    return value
