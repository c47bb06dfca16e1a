"""Access maps: reading `.dat` files, and drawing them."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, NamedTuple

import msgpack
import numpy as np

from rocroller import files
from rocroller.client.visualize import MAX_CELLS
from rocroller.errors import Error
from rocroller.expr import ceil_div
from rocroller.tools.pictures import picture

_CORNER = (16, 12)  # cells whose numbers are written out
_MOST_PIXELS = 1024  # along one side; a larger map is thinned


class _Meaning(NamedTuple):
    title: str
    value: str
    rows: str = "index along the contiguous dimension"
    columns: str = "index along the strided dimension"


_MEANINGS = {
    "workitem": _Meaning(
        "the thread that loads each element of one tile of {}",
        "thread × elements per thread + element",
    ),
    "LDS": _Meaning("the thread that writes each element of {} to LDS", "thread", "m or n", "k"),
    "workgroups": _Meaning(
        "the workgroup that reads each element of {} in one K step", "workgroup"
    ),
    "loop_idx": _Meaning("the K step that reads each element of {}", "K step"),
}


def read(path: str) -> np.ndarray:
    """The map as [s0, s1]. A negative cell is one that nothing touches."""
    data = files.read_bytes(path)
    try:
        content = msgpack.unpackb(data, max_array_len=min(MAX_CELLS, len(data)))
        (rows, columns), values = content["sizes"], content["data"]
        if {type(rows), type(columns), *map(type, values)} != {int} or min(rows, columns) < 0:
            raise ValueError
        return np.array(values, np.int64).reshape(columns, rows).T
    except (ValueError, TypeError, LookupError, OverflowError):
        raise Error(
            f"{path} is not a map of two sizes and at most {MAX_CELLS:,} whole numbers; "
            "write one with `rocroller gemm --visualize`"
        ) from None


def draw(cells: np.ndarray, name: str, path: str) -> None:
    """The whole map; the touched part, if that is smaller; and its corner, with the numbers."""
    if not cells.size:
        raise Error(f"{name} has no cells to draw; use sizes above 0")
    meaning, touched = _meaning(name), cells >= 0
    rows, columns = (_span(touched.any(axis)) for axis in (1, 0))
    views = {"all": (range(cells.shape[0]), range(cells.shape[1]))}
    if 0 < len(rows) * len(columns) <= cells.size // 2:
        views["the touched part"] = (rows, columns)
    if rows:
        views["its first cells"] = (rows[: _CORNER[0]], columns[: _CORNER[1]])
    title = meaning.title if touched.all() else f"{meaning.title}; grey cells are untouched"
    with picture(path, title, 5 * len(views) + 1, 5.5) as figure:
        from matplotlib.ticker import MaxNLocator

        colours = _colours(cells[touched] if rows else np.zeros(1, int))
        panels = figure.subplots(1, len(views), squeeze=False)[0]
        for axes, (label, view) in zip(panels, views.items(), strict=True):
            image = _show(axes, cells, *view, colours)
            axes.set(title=label, xlabel=meaning.columns)
        panels[0].set_ylabel(meaning.rows)
        if rows:
            _write_numbers(panels[-1], cells, *view, image)
            figure.colorbar(image, label=meaning.value, ticks=MaxNLocator(integer=True))


def _meaning(name: str) -> _Meaning:
    name = Path(name).name
    found = re.fullmatch(r"(\w+)_([AB])\.dat", name)
    if not found or found[1] not in _MEANINGS:
        return _Meaning(name, "value", "s0", "s1")
    meaning = _MEANINGS[found[1]]
    return meaning._replace(title=f"{name}: {meaning.title.format(found[2])}")


def _span(marks: Any) -> range:
    found = np.flatnonzero(marks)
    return range(found[0], found[-1] + 1) if len(found) else range(0)


def _colours(values: np.ndarray) -> dict[str, Any]:
    from matplotlib import colormaps

    low, high = int(values.min()), int(values.max())
    palette = colormaps["turbo"].resampled(min(high - low + 1, 256)).with_extremes(bad="0.9")
    return {"cmap": palette, "vmin": low - 0.5, "vmax": high + 0.5}


def _show(axes: Any, cells: np.ndarray, rows: range, columns: range, colours: Any) -> Any:
    thinned = (slice(r.start, r.stop, ceil_div(len(r), _MOST_PIXELS)) for r in (rows, columns))
    edges = np.array([columns.start, columns.stop, rows.stop, rows.start]) - 0.5
    axes.locator_params(integer=True)
    shown = np.ma.masked_less(cells[tuple(thinned)], 0)
    return axes.imshow(shown, extent=edges, aspect="auto", interpolation="nearest", **colours)


def _write_numbers(axes: Any, cells: np.ndarray, rows: range, columns: range, image: Any) -> None:
    for row in rows:
        for column in columns:
            if (value := cells[row, column]) >= 0:
                brightness = np.dot(image.to_rgba(value)[:3], (0.3, 0.6, 0.1))
                colour = "black" if brightness > 0.5 else "white"
                axes.text(column, row, value, ha="center", va="center", size=8, color=colour)
