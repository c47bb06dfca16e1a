"""The tuning table: the Solution that a search found fastest, for each exact problem."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from rocroller import files, settings
from rocroller.command import Command, Operand, Tensor, serialize
from rocroller.errors import Error
from rocroller.formats import Format
from rocroller.solution import Solution
from rocroller.target import lookup

FORMAT = Format()


class Key(NamedTuple):
    """What decides a GEMM's best Solution. An epilogue is no part of it."""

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


def key_of(command: Command, arch: str, sizes: Mapping[str, int]) -> Key:
    assert command.product
    product, output = command.product, command.outputs[0][0]
    kinds = (_kind(product.a), _kind(product.b), product.dtype.name, output.dtype.name)
    return Key(
        lookup(arch).name, *kinds, command.fast_axis, *(sizes.get(axis, 1) for axis in "bmnk")
    )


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
        return read(place) if settings.get("tuning_table") else {}
    return _read_once(place, status.st_mtime_ns, status.st_size)


def tuned(command: Command, arch: str, sizes: Mapping[str, int]) -> Solution | None:
    """The table's Solution for this problem, in either storage order of the output."""
    table = in_use() if command.product else {}
    if not table:
        return None
    key = key_of(command, arch, sizes)
    if key in table:
        return table[key].solution
    if not lookup(arch).is_amd:  # Hopper's tiles are not symmetric
        return None
    if key.transposed() in table:
        return _transposed(table[key.transposed()].solution)
    other = table.get(key._replace(fast_axis=key.transposed().fast_axis))
    return other.solution if other else None


def read(place: Path) -> dict[Key, Entry]:
    text = files.read_text(place)
    with serialize.malformed(f"the tuning table {place}"):
        document = json.loads(text)
        document = FORMAT.migrated(document, document["format"], place)
        table = {}
        for number, data in enumerate(document["entries"], 1):
            try:
                with serialize.malformed("it"):
                    key, entry = _entry(data)
            except Error as error:
                raise Error(f"the tuning table {place}, entry {number}: {error}") from None
            table[key] = entry
        return table


def dumps(table: Mapping[Key, Entry]) -> str:
    """One entry to a line, with only the fields of each Solution that are set."""
    lines = []
    for key, (solution, microseconds, timing) in sorted(table.items()):
        fields = {name: solution.to_dict()[name] for name in ("tile", "waves", *solution.changed())}
        lines.append(
            json.dumps(
                {
                    **key._asdict(),
                    "microseconds": microseconds,
                    "timing": timing,
                    "solution": fields,
                }
            )
        )
    return f'{{"format": {FORMAT.version}, "entries": [\n' + ",\n".join(lines) + "\n]}\n"


@lru_cache(4)
def _read_once(place: Path, modified: int, size: int) -> dict[Key, Entry]:
    return read(place)


def _entry(data: Mapping[str, Any]) -> tuple[Key, Entry]:
    names, sizes = Key._fields[:-4], Key._fields[-4:]
    words = [" ".join(data[name].lower().split()) for name in (*names, "timing")]
    if odd := [word for word in words if not re.fullmatch(r"[a-z0-9_, ]+", word)]:
        raise Error(f"{odd[0]!r:.40} is not a name that the tuner writes; tune that shape again")
    key = Key._make([*words[:-1], *(int(data[name]) for name in sizes)])
    return key, Entry(Solution.from_dict(data["solution"]), float(data["microseconds"]), words[-1])


def _kind(operand: Operand) -> str:
    def layout(tensor: Tensor) -> str:
        order = "k" if tensor.unit == "k" else "rows"
        blocks = tensor.blocking
        return f"{tensor.dtype} along {order}" + (f" in {blocks.rows}x{blocks.k}" if blocks else "")

    scale = operand.scale
    scaled = f", {layout(scale)}" if isinstance(scale, Tensor) else ", one scale" * bool(scale)
    return layout(operand.tensor) + scaled


def _transposed(solution: Solution) -> Solution:
    m, n, k = solution.tile
    return replace(
        solution,
        tile=(n, m, k),
        waves=solution.waves[::-1],
        load_a=solution.load_b,
        load_b=solution.load_a,
        load_scale_a=solution.load_scale_b,
        load_scale_b=solution.load_scale_a,
        group_axis="n" if solution.group_axis == "m" else "m",
    )
