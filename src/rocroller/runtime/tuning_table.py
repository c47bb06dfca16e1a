"""The tuning table: the Solution that a search found fastest, for each exact problem."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from rocroller import settings
from rocroller.command import AnyCommand, Attention, Operand, Tensor
from rocroller.command.attention import SCORE
from rocroller.command.product import MX_BLOCK
from rocroller.dtypes import e8m0
from rocroller.errors import Error
from rocroller.formats import malformed
from rocroller.runtime import tuning_file
from rocroller.runtime.tuning_file import Row
from rocroller.solution import Solution
from rocroller.target import Target, lookup, part_name


class Key(NamedTuple):
    """What decides a GEMM's best Solution. An epilogue is no part of it.

    Attention is keyed as its product of queries and keys, with the rest in the words of those.
    A grouped product says so in `a`, and its batch is the number of groups.
    """

    chip: str
    a: str
    b: str
    accumulator: str
    output: str
    fast_axis: str
    batch: int
    m: int
    n: int
    k: int

    def transposed(self) -> Key:
        """The same product with rows and columns exchanged: row-major for column-major."""
        other = "n" if self.fast_axis == "m" else "m"
        return self._replace(a=self.b, b=self.a, fast_axis=other, m=self.n, n=self.m)


class Entry(NamedTuple):
    solution: Solution
    microseconds: float
    timing: str  # "measured" or "modelled"
    is_uncalibrated: bool = False  # the model was never fitted to this chip or these types


class TuningTable(Mapping[Key, Entry]):
    """A file's entries. A row is checked, and its Solution built, when its sizes are asked for."""

    def __init__(self, place: Path) -> None:
        self._place, self._rows = place, tuning_file.read(place)
        self._by_sizes: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for number, row in enumerate(self._rows):
            try:
                sizes = int(row["batch"]), int(row["m"]), int(row["n"]), int(row["k"])
            except (LookupError, TypeError, ValueError, OverflowError):
                sizes = self._entry(number)[0][-4:]  # which says what is wrong
            self._by_sizes[sizes].append(number)

    def __getitem__(self, key: Key) -> Entry:
        return self._of_sizes(key[-4:])[key]

    def __iter__(self) -> Iterator[Key]:
        return (key for sizes in self._by_sizes for key in self._of_sizes(sizes))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __bool__(self) -> bool:
        return bool(self._rows)

    def whole(self) -> dict[Key, Entry]:
        return {k: entry for sizes in self._by_sizes for k, entry in self._of_sizes(sizes).items()}

    def _of_sizes(self, sizes: tuple[int, ...]) -> dict[Key, Entry]:
        """A later row replaces an earlier one, but no modelled time replaces a measured one."""
        found: dict[Key, Entry] = {}
        for key, entry in map(self._entry, self._by_sizes.get(sizes, ())):
            if key not in found or found[key].timing != "measured" or entry.timing == "measured":
                found[key] = entry
        return found

    def _entry(self, number: int) -> tuple[Key, Entry]:
        try:
            with malformed("it"):
                return _entry(self._rows[number])
        except Error as error:
            raise Error(f"the tuning table {self._place}, entry {number + 1}: {error}") from None


def key_of(command: AnyCommand, arch: Target | str, sizes: Mapping[str, int]) -> Key:
    if isinstance(command, Attention):
        return _attention_key(command, part_name(arch), sizes)
    assert command.product
    product, output = command.product, command.outputs[0][0]
    a, b = (_as_traced(side, sizes) for side in (product.a, product.b))
    groups = command.groups
    prefix = "" if not groups else "gathered groups, " if groups.rows else "groups, "
    summed = f"{product.dtype} of xf32" if product.in_xf32 else product.dtype.name
    kinds = (prefix + _kind(a), _kind(b), summed, output.dtype.name)
    return Key(part_name(arch), *kinds, command.fast_axis, *(sizes.get(axis, 1) for axis in "bmnk"))


def path() -> Path:
    if named := settings.get("tuning_table"):
        return Path(os.path.expanduser(named))
    data = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
    return Path(data, "rocroller", "tuning.json")


def in_use() -> Mapping[Key, Entry]:
    """The table at `path()`. It is read again only when it has changed."""
    place = path()
    try:
        status = place.stat()
    except OSError:
        return TuningTable(place) if settings.get("tuning_table") else {}
    return _read_once(place, status.st_mtime_ns, status.st_size)


def tuned(command: AnyCommand, arch: Target | str, sizes: Mapping[str, int]) -> Solution | None:
    """The table's Solution for this problem, in either storage order of the output."""
    table = in_use() if len(command.products) == 1 or isinstance(command, Attention) else {}
    if not table:
        return None
    key = key_of(command, arch, sizes)
    if key in table:
        return table[key].solution
    is_symmetric = command.products and not command.groups and lookup(arch).is_amd
    if not is_symmetric:
        return None
    if key.transposed() in table:
        return _transposed(table[key.transposed()].solution)
    other = table.get(key._replace(fast_axis=key.transposed().fast_axis))
    return other.solution if other else None


def read(place: Path) -> dict[Key, Entry]:
    """Every entry, checked."""
    return TuningTable(place).whole()


def dumps(table: Mapping[Key, Entry]) -> str:
    return tuning_file.dumps(as_row(key, table[key]) for key in sorted(table))


def as_row(key: Key, entry: Entry) -> Row:
    """With only the fields of the Solution that are set."""
    solution = entry.solution
    fields = solution.to_dict()
    chosen = {name: fields[name] for name in ("tile", "waves", *solution.changed())}
    time = {"microseconds": entry.microseconds, "timing": entry.timing}
    caveat = {"calibrated": False} if entry.is_uncalibrated else {}
    return {**key._asdict(), **time, **caveat, "solution": chosen}


@lru_cache(4)
def _read_once(place: Path, modified: int, size: int) -> TuningTable:
    return TuningTable(place)


def _entry(data: Row) -> tuple[Key, Entry]:
    names, sizes = Key._fields[:-4], Key._fields[-4:]
    words = [" ".join(data[name].lower().split()) for name in (*names, "timing")]
    if odd := [word for word in words if not re.fullmatch(r"[a-z0-9_, ]+", word)]:
        raise Error(f"{odd[0]!r:.40} is not a name that the tuner writes; tune that shape again")
    key = Key._make([*words[:-1], *(int(data[name]) for name in sizes)])
    solution, microseconds = Solution.from_dict(data["solution"]), float(data["microseconds"])
    return key, Entry(solution, microseconds, words[-1], data.get("calibrated") is False)


def _attention_key(command: Attention, chip: str, sizes: Mapping[str, int]) -> Key:
    pages, (depth, value_depth) = command.pages, command.depths
    traits = {
        "causal": command.causal,
        f"window {command.window}": command.window,
        f"pages of {pages and pages.slots}": pages,
        "query starts": pages and pages.query_starts,
        "masked": command.mask,
        "scored": command.score not in (None, SCORE),
    }
    queries = f"attention, {sizes['h']} heads of {command.q.dtype}"
    keys = [f"{sizes['kv']} heads of {command.k.dtype}", *(x for x in traits if traits[x])]
    kinds = queries, ", ".join(keys), "f32", f"{value_depth} of {command.out.dtype}", "n"
    return Key(chip, *kinds, sizes["b"], sizes["i"], sizes["j"], depth)


def _as_traced(operand: Operand, sizes: Mapping[str, int]) -> Operand:
    """One form for scales whose place or order a traced call and the client may state unalike."""
    scale = operand.scale
    if not isinstance(scale, Tensor) or (scale.dtype, operand.block) == (e8m0, MX_BLOCK):
        return operand
    height, depth = operand.block
    one_row, one_column = sizes.get(scale.axes[-2], 1) <= height, sizes.get("k", 1) <= depth
    if one_column and (one_row or height == 1) and not operand.zero:
        return Operand(operand.tensor)  # they multiply the finished sums, as an epilogue does
    if one_row or one_column:  # both orders are the same bytes
        return replace(operand, scale=replace(scale, unit="k"))
    return operand


def _kind(operand: Operand) -> str:
    def layout(tensor: Tensor) -> str:
        order = "k" if tensor.unit == "k" else "rows"
        blocks = tensor.blocking
        return f"{tensor.dtype} along {order}" + (f" in {blocks.rows}x{blocks.k}" if blocks else "")

    scale = operand.scale
    scaled = f", {layout(scale)}" if isinstance(scale, Tensor) else ", one scale" * bool(scale)
    if operand.block != MX_BLOCK:
        scaled += " per {}x{}".format(*operand.block)
    return layout(operand.tensor) + scaled + ", zero points" * bool(operand.zero)


def _transposed(solution: Solution) -> Solution:
    m, n, k = solution.tile
    swapped = {
        f"{name[:-2]}_{'b' if name.endswith('_a') else 'a'}": value
        for name, value in asdict(solution).items()
        if name.endswith(("_a", "_b"))
    }
    other_axis = "n" if solution.group_axis == "m" else "m"
    return replace(
        solution, tile=(n, m, k), waves=solution.waves[::-1], group_axis=other_axis, **swapped
    )
