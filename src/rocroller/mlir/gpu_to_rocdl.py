"""Lowers a user's module from the gpu dialect to rocdl, and on to LLVM IR or code."""

from __future__ import annotations

import re
from collections.abc import Iterator
from math import prod
from typing import Any, NoReturn

from rocroller import files
from rocroller.amd.rocdl import compiler
from rocroller.errors import Error, UnsupportedError
from rocroller.generated import MISSING_MLIR
from rocroller.mlir import library, reductions
from rocroller.mlir.isolation import isolated
from rocroller.target import Target, lookup

MAX_BYTES = 2**26
MAX_NESTING = 200  # MLIR's parser recurses, and would overflow the stack
FORMS = ("rocdl", "llvm", "asm", "co")
_REDUCTIONS = ("gpu.all_reduce", "gpu.subgroup_reduce")
_HOST_SERVICES = ("gpu.printf", "cf.assert", "memref.alloc")


def read(path: str) -> str:
    text = files.read_text(path)
    if len(text) > MAX_BYTES:
        raise Error(f"{path} is over the limit of {MAX_BYTES >> 20} MiB for a module")
    depth = 0
    for bracket in re.findall(r"[][(){}<]|(?<!-)>", re.sub(r'"[^"\n]*"|//.*', "", text)):
        depth = max(depth + (1 if bracket in "([{<" else -1), 0)
        if depth > MAX_NESTING:
            raise Error(f"{path} nests over {MAX_NESTING} deep; flatten it")
    return text


def walk(op: Any) -> Iterator[Any]:
    """Every operation inside `op`."""
    for region in op.operation.regions:
        for block in region.blocks:
            for inner in block.operations:
                yield inner.operation
                yield from walk(inner)


def name_of(op: Any) -> str:
    return op.attributes["sym_name"].value


def device_modules(module: Any) -> list[Any]:
    return [op for op in module.body.operations if op.operation.name == "gpu.module"]


def outline(module: Any, origin: str) -> None:
    """Turns each gpu.launch into a kernel of a gpu.module, and checks that there is one."""
    compiler.run_passes(
        module, "lower-affine", "gpu-launch-sink-index-computations", "gpu-kernel-outlining"
    )
    if not device_modules(module):
        raise Error(f"{origin} has no kernel; put one in a gpu.module, or use gpu.launch")


def takes_bare_pointers(device_module: Any) -> bool:
    """Whether a memref can be passed as its address alone. Otherwise all of the module's memrefs
    are passed as MLIR's descriptors: two addresses, an offset, the sizes and the strides."""
    from flydsl._mlir import ir

    functions = [op for op in walk(device_module) if op.name in ("gpu.func", "func.func")]
    types = [
        t for op in functions for t in ir.TypeAttr(op.attributes["function_type"]).value.inputs
    ]
    return not any(
        "memref" in text and re.search(r"[?*]|strided|affine_map", text) for text in map(str, types)
    )


def lowered(text: str, origin: str, arch: str, form: str) -> dict[str, str | bytes]:
    """Each gpu.module of a file in one of the FORMS, by name. As "rocdl" the file stays whole."""
    target = lookup(arch)
    if not target.is_amd:
        raise UnsupportedError(f"ROCDL is for AMD chips, not {target.name}; give a gfx name")
    if not compiler.is_installed():
        raise Error(MISSING_MLIR)
    return isolated(origin, _lowered, text, origin, target, form)


def _lowered(text: str, origin: str, target: Target, form: str) -> dict[str, Any]:
    from flydsl._mlir.dialects import llvm

    with compiler.parsed(text, origin) as module:
        outline(module, origin)
        module.context.emit_error_diagnostics = True  # some passes report one, and carry on
        for device_module in device_modules(module):
            _to_rocdl(device_module, target, origin)
        if form == "rocdl":
            return {"": f"{module}\n"}
        if form == "llvm":
            return {
                name_of(op): llvm.translate_module_to_llvmir(op.operation)
                for op in device_modules(module)
            }
        found = compiler.compiled(module, target, form)
    return found if form == "co" else {k: compiler.assembly(v, target) for k, v in found.items()}


def _to_rocdl(device_module: Any, target: Target, origin: str) -> None:
    from flydsl._mlir.passmanager import PassManager

    def refuse(op: Any, what: str) -> NoReturn:
        raise Error(f"{compiler.place(op.location, origin)}: {what}; write it another way")

    for op in walk(device_module):
        if op.name in _HOST_SERVICES:
            refuse(op, f"{op.name} needs ROCm's device library")
        if op.name == "gpu.shuffle" and _constant(op.operands[2], otherwise=1).bit_count() != 1:
            refuse(op, "ROCDL shuffles only within a width that is a power of two")
    for number, op in enumerate([op for op in walk(device_module) if op.name in _REDUCTIONS]):
        name = f"__rocroller_reduce{number}"
        if "uniform" not in op.attributes and not _starts_kernel(op.block):
            refuse(op, f"all threads must reach {op.name}, which `uniform` promises")
        if op.name == "gpu.all_reduce":
            reductions.lower_all_reduce(op, device_module, name)
        elif str(op.result.type).startswith("vector"):
            refuse(op, f"{op.name} takes one number here, not a vector")
        elif prod(reductions.cluster_of(op, target.wave_size)) > target.wave_size:
            refuse(op, f"its cluster is wider than a wave of {target.wave_size}")
        else:
            reductions.lower_subgroup_reduce(op, device_module, name, target.wave_size)
    chip, bare = f"chipset={target.name}", str(takes_bare_pointers(device_module)).lower()
    passes = [
        "convert-vector-to-scf",
        f"convert-arith-to-amdgpu{{{chip}}}",
        "expand-strided-metadata",
        "lower-affine",
        "convert-scf-to-cf",
        "convert-vector-to-llvm",
        f"convert-gpu-to-rocdl{{{chip} use-bare-ptr-memref-call-conv={bare}}}",
        "reconcile-unrealized-casts",
    ]
    if not all(map(_is_lowered, walk(device_module))):
        PassManager.parse(f"gpu.module({','.join(passes)})").run(device_module.operation)
    missing = _define_library(device_module)
    for op in walk(device_module):
        if not _is_lowered(op):
            refuse(op, f"{op.name} has no lowering to ROCDL")
        if op.name in library.WITHOUT_CODE:
            refuse(op, f"math.{op.name.rpartition('.')[2]} needs ROCm's device library")
        callee = op.attributes["callee"].value if "callee" in op.attributes else None
        if callee in missing:
            refuse(op, f"{library.user_name(callee)} needs ROCm's device library, or a definition")


def _constant(value: Any, otherwise: int) -> int:
    maker = getattr(value.owner, "operation", None)  # a block's argument has none
    if maker is None or maker.name != "arith.constant":
        return otherwise
    return maker.attributes["value"].value


def _starts_kernel(block: Any) -> bool:
    function = block.owner.operation
    return function.name == "gpu.func" and block == function.regions[0].blocks[0]


def _is_lowered(op: Any) -> bool:
    return op.name.startswith(("llvm.", "rocdl."))


def _define_library(device_module: Any) -> set[str]:
    """Gives bodies to the declared functions that `library` has, and returns the others' names."""
    from flydsl._mlir import ir

    missing = set()
    for op in list(device_module.operation.regions[0].blocks[0].operations):
        if op.operation.name == "llvm.func" and not op.regions[0].blocks:
            if text := library.definition(name_of(op)):
                holder = ir.Module.parse(text)
                holder.body.operations[0].move_after(op)
                op.erase()
            elif not name_of(op).startswith("llvm."):
                missing.add(name_of(op))
    return missing
