"""Settings: `ROCROLLER_*` environment variables, which code can override."""

import os
from typing import Any

_DEFAULTS = {"break_on_throw": False, "assembler": "InProcess", "debug_assembler_path": ""}


def get(name: str) -> Any:
    return os.environ.get("ROCROLLER_" + name.upper(), _DEFAULTS[name])
