"""Where this machine's HIP libraries lie.

PyTorch loads its own HIP whether or not another is in the process, and two do not know each other's
streams. So the one that it would load comes first, and is found without the slow import.
"""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_NAMES = ("libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6")
_ANY_NAME = "libamdhip64*.so*"


def installed() -> Iterator[str]:
    """Files to load, the best first. The last are bare names, for the library path."""
    yield from _in_package("torch", f"lib/{_ANY_NAME}")
    if not _in_package("torch", "_rocm_init.py"):  # which PyTorch has if its ROCm is from pip
        # A PyTorch that was built on the system's ROCm. This library of it links to its HIP.
        yield from _in_package("torch", "lib/libc10_hip.so")
    yield from _from_rocm_sdk() or _in_package("_rocm_sdk_core", f"lib/{_ANY_NAME}")
    rocm = Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib")
    yield from (str(rocm / name) for name in _NAMES)
    yield from _NAMES


def _in_package(package: str, pattern: str) -> list[str]:
    with suppress(ValueError):  # a module that was made by hand has no spec
        if spec := importlib.util.find_spec(package):
            folders = map(Path, spec.submodule_search_locations or ())
            return sorted(str(path) for folder in folders for path in folder.glob(pattern))
    return []


def _from_rocm_sdk() -> list[str]:
    # It raises a NameError when it is installed without its libraries.
    with suppress(ImportError, OSError, NameError):
        import rocm_sdk

        return [str(path) for path in rocm_sdk.find_libraries("amdhip64")]
    return []
