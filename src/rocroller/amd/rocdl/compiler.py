"""Runs MLIR and LLVM, from the `[mlir]` extra, on modules in the gpu or rocdl dialect."""

from __future__ import annotations

import importlib.util
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rocroller.errors import Error
from rocroller.generated import MISSING_MLIR
from rocroller.target import Target
from rocroller.toolchain.assembler import link

_FORMATS = {"llvm": "llvm", "asm": "isa", "co": "bin"}


def is_installed() -> bool:
    return importlib.util.find_spec("flydsl") is not None


@contextmanager
def parsed(text: str, origin: str) -> Iterator[Any]:
    """The module, with MLIR's own errors turned into one line that gives file and line."""
    if not is_installed():
        raise Error(MISSING_MLIR)
    from flydsl._mlir import ir

    try:
        with ir.Context(), ir.Location.unknown():
            yield ir.Module.parse(text)
    except ir.MLIRError as error:
        first = next(iter(error.error_diagnostics), None)
        message = " ".join((first.message if first else str(error)).split())
        raise Error(f"{place(first.location if first else '', origin)}: {message:.500}") from None


def place(location: Any, origin: str) -> str:
    found = re.search(r'"[^"]*":(\d+):(\d+)', str(location))
    return f"{origin}:{found[1]}:{found[2]}" if found else origin


def run_passes(module: Any, *passes: str) -> None:
    from flydsl._mlir.passmanager import PassManager

    PassManager.parse(f"builtin.module({','.join(passes)})").run(module.operation)


def compiled(module: Any, target: Target, form: str) -> dict[str, bytes]:
    """Each gpu.module, which must be in the rocdl and llvm dialects, as "llvm" (bitcode), "asm" or
    "co". LLVM writes code objects itself: its text may be newer than the assembler."""
    from flydsl._mlir import ir
    from flydsl._mlir.dialects import gpu

    copy = module.operation.clone()
    modules = [op for op in copy.regions[0].blocks[0] if op.operation.name == "gpu.module"]
    for op in modules:
        if "targets" in op.attributes:
            del op.attributes["targets"]
    features = ",".join(f"+{name[:-1]}" for name in target.features)
    options = f"chip={target.name} O=3 wave64={str(target.wave_size == 64).lower()} abi=500"
    if features:
        options += f" features={features}"
    with _toolkit() as toolkit:
        serialise = f"gpu-module-to-binary{{format={_FORMATS[form]} toolkit={{{toolkit}}}}}"
        run_passes(copy, f"rocdl-attach-target{{{options}}}", serialise)
    binaries = [op for op in copy.regions[0].blocks[0] if op.operation.name == "gpu.binary"]
    names = [ir.StringAttr(op.attributes["sym_name"]).value for op in binaries]
    objects = [gpu.ObjectAttr(op.attributes["objects"][0]).object for op in binaries]
    return dict(zip(names, map(link, objects) if form == "co" else objects, strict=True))


def assembly(listing: bytes, target: Target) -> str:
    """LLVM's text, less two things that the bundled assembler is too old for."""
    text = re.sub(r".*\.amdhsa_inst_pref_size.*\n", "", listing.decode())
    return re.sub(r"amdhsa-unknown-[\w:+-]+", f"amdhsa--{target.arch}", text)


@contextmanager
def _toolkit() -> Iterator[str]:
    """A folder laid out like ROCm's, whose linker passes the object file on as it is."""
    with tempfile.TemporaryDirectory() as folder:
        linker = Path(folder, "llvm", "bin", "ld.lld")
        linker.parent.mkdir(parents=True)
        linker.write_text('#!/bin/sh\nexec /bin/cp "$2" "$4"\n')  # run as: -shared IN -o OUT
        linker.chmod(0o700)
        yield folder
