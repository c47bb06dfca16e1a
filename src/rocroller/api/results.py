"""From the arrays that a kernel writes to what its caller gets: two of them make a Scaled."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from rocroller import dtypes
from rocroller.api.scaled import Scaled


class ScaledResult(NamedTuple):
    """The array number `codes`, and the next, which has their scales."""

    codes: int
    dtype: str
    depth: int | None  # of a block; None for a whole row
    transposed: bool

    def of(self, arrays: Sequence[Any], k: int) -> Scaled:
        data, scales = arrays[self.codes], arrays[self.codes + 1]
        dtype, shape = dtypes.dtype(self.dtype), (*data.shape[:-1], k)
        return Scaled(data, scales, dtype, shape, self.transposed, None, (1, self.depth))


def grouped(arrays: Sequence[Any], scaled: Sequence[tuple[ScaledResult, int]]) -> list[Any]:
    """`scaled` has each with its K, which the bytes of packed codes do not tell."""
    results = list(arrays)
    for each, k in scaled[::-1]:
        results[each.codes : each.codes + 2] = [each.of(arrays, k)]
    return results


def flattened(results: Sequence[Any]) -> list[Any]:
    return [x for each in results for x in (each._arrays[:2] if type(each) is Scaled else [each])]


def described(results: Sequence[Any]) -> list[tuple[ScaledResult, int]]:
    """What `grouped` needs to undo `flattened`."""
    found: list[tuple[ScaledResult, int]] = []
    for index, each in enumerate(results):
        if type(each) is Scaled:
            form = ScaledResult(index + len(found), each.dtype.name, each.block[1], each.transposed)
            found.append((form, each.stored_shape[-1]))
    return found


def is_as_quantized(operand: Scaled) -> bool:
    """Whether a ScaledResult says all about it."""
    is_plain = operand._parts.keys() == {"data", "scales"} and not operand.shuffled
    return is_plain and operand.block[0] == 1
