"""Reference material that lives beside the checkout. Tests that need it skip without it."""

from pathlib import Path

import pytest

FOLDER = Path(__file__).resolve().parents[3] / "shared"


def path(name):
    found = FOLDER / name
    if not found.exists():
        pytest.skip(f"needs {name} in a folder 'shared' beside the checkout")
    return found
