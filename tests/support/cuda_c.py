"""Compiling C that calls CUDA's driver."""

import ctypes
import importlib.util
import shutil
import subprocess
from pathlib import Path

import pytest


def gcc():
    """Its command line. The test is skipped if there is none."""
    triton = importlib.util.find_spec("triton")
    folders = [Path("/usr/local/cuda/include")]
    folders += [Path(triton.origin).parent / "backends/nvidia/include"] if triton else []
    found = [folder for folder in folders if (folder / "cuda.h").exists()]
    if not found or not shutil.which("gcc"):
        pytest.skip("needs GCC, and cuda.h from CUDA's toolkit or from Triton")
    return ["gcc", "-Wall", "-Werror", "-isystem", found[0]]


def loaded(source):
    """A C file as a library that calls the real driver."""
    built = source.resolve().with_suffix(".so")
    subprocess.run([*gcc(), "-shared", "-fPIC", source, "-o", built], check=True)
    ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)  # wherever it lies, it then has the symbols
    return ctypes.CDLL(str(built))
