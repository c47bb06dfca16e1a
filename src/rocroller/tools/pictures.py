"""PNG pictures, drawn by Matplotlib."""

from __future__ import annotations

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rocroller import files
from rocroller.errors import Error

_STYLE: Any = {"text.parse_math": False, "text.usetex": False, "font.size": 10}


@contextmanager
def picture(path: files.StrPath, title: str, width: float, height: float) -> Iterator[Any]:
    """A figure of so many inches, which is saved when the block ends."""
    try:
        import matplotlib
        from matplotlib.figure import Figure
    except ImportError:
        raise Error("drawing a PNG needs Matplotlib: pip install matplotlib") from None
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure((width, height), layout="constrained")
        figure.suptitle(title.encode(errors="replace").decode(), wrap=False)
        yield figure
        content = io.BytesIO()
        figure.savefig(content, format="png", dpi=100)
    files.write(path, content.getvalue())
