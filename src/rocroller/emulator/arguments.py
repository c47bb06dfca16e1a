"""Packing the kernel-argument block."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rocroller.emulator.memory import POISON, GlobalMemory
from rocroller.errors import Error
from rocroller.toolchain import Kernel

Triple = tuple[int, int, int]
_FLOAT_NAMES = ("f16", "f32", "f64", "half", "float", "double")


def declared_arguments(kernel: Kernel) -> list[dict[str, Any]]:
    """The metadata of the arguments that a caller gives."""
    return [entry for entry in _entries(kernel) if not entry[".value_kind"].startswith("hidden")]


def _entries(kernel: Kernel) -> list[dict[str, Any]]:
    entries = kernel.metadata.get(".args") or []
    types = {".offset": int, ".size": int, ".value_kind": str}
    if not isinstance(entries, list) or not all(
        isinstance(entry, dict) and isinstance(entry.get(key), kind)
        for entry in entries
        for key, kind in types.items()
    ):
        raise Error("the code object's list of arguments is damaged; build or copy it again")
    return entries


def pack(
    kernel: Kernel, args: Sequence[Any], memory: GlobalMemory, hidden: dict[str, int]
) -> bytes:
    """The argument block, with `args` at natural alignment and `hidden` where the metadata says."""
    declared = declared_arguments(kernel)
    is_one_to_one = not any(isinstance(arg, bytes | bytearray) for arg in args)
    names = [f"argument {position}" for position in range(len(args))]
    if is_one_to_one and len(declared) == len(args):
        names = [
            f"{n} ({e['.name']})" if ".name" in e else n
            for n, e in zip(names, declared, strict=True)
        ]
    else:
        is_one_to_one = False
    arrays = {
        name: arg for name, arg in zip(names, args, strict=True) if isinstance(arg, np.ndarray)
    }
    if any(array.dtype.hasobject for array in arrays.values()):
        raise Error("an array of Python objects cannot be a kernel's argument; give it a dtype")
    addresses = memory.add_arrays(arrays)

    block = bytearray()
    for position, (name, arg) in enumerate(zip(names, args, strict=True)):
        entry = declared[position] if is_one_to_one else None
        if isinstance(arg, bytes | bytearray):
            block += arg
            continue
        is_pointer = arg is None or name in addresses
        value = np.uint64(addresses.get(name, 0)) if is_pointer else _scalar(arg, name, entry)
        if entry and entry[".size"] != value.nbytes:
            given = "a pointer" if is_pointer else value.dtype
            raise Error(
                f"{name} of {kernel.name} has {entry['.size']} bytes, but {given} was given"
            )
        start = entry[".offset"] if entry else len(block) + -len(block) % value.nbytes
        block = block.ljust(min(start, 1 << 20), bytes([POISON])) + value.tobytes()

    needed = max((entry[".offset"] + entry[".size"] for entry in declared), default=0)
    if declared and not needed <= len(block) <= needed + -needed % 16:
        raise Error(
            f"{kernel.name} takes {len(declared)} arguments in {needed} bytes, "
            f"but the {len(args)} given fill {len(block)}"
        )
    return _with_hidden(block, kernel, hidden)


def _scalar(arg: Any, name: str, entry: dict[str, Any] | None) -> Any:
    """A NumPy scalar. A Python number takes its size, and its type if stated, from the metadata."""
    if isinstance(arg, np.generic):
        return arg
    if not isinstance(arg, int | float):
        raise Error(
            f"{name} is a {type(arg).__name__}; give an array, a NumPy scalar, bytes or None"
        )
    if entry is None or entry[".size"] not in (1, 2, 4, 8):
        raise Error(f"the metadata gives no size for {name}; state its type, as in np.int32({arg})")
    stated = str(entry.get(".type_name") or entry.get(".value_type") or "").lower()
    is_float = stated in _FLOAT_NAMES or (isinstance(arg, float) and not stated)
    try:
        if isinstance(arg, float) and not is_float:
            raise OverflowError
        return np.dtype(("f" if is_float else "ui"[arg < 0]) + str(entry[".size"])).type(arg)
    except (OverflowError, TypeError):
        raise Error(
            f"{name} is {stated or 'a value'} of {entry['.size']} bytes, which cannot hold {arg}"
        ) from None


def hidden_values(grid: Triple, block: Triple, dynamic_lds: int) -> dict[str, int]:
    values = {"hidden_dynamic_lds_size": dynamic_lds}
    for axis, name in enumerate("xyz"):
        values[f"hidden_block_count_{name}"] = grid[axis]
        values[f"hidden_group_size_{name}"] = block[axis]
        if axis == 0 or grid[axis] * block[axis] > 1:
            values["hidden_grid_dims"] = axis + 1
    return values


def _with_hidden(block: bytearray, kernel: Kernel, hidden: dict[str, int]) -> bytes:
    for entry in _entries(kernel):
        kind, start, size = entry[".value_kind"], entry[".offset"], entry[".size"]
        if kind.startswith("hidden") and 0 <= start < 1 << 20 and 0 < size <= 8:
            block = block.ljust(start, b"\0")
            block[start : start + size] = (hidden.get(kind, 0) % 256**size).to_bytes(size, "little")
    # Compilers widen scalar loads, which may then run a little past the last argument.
    return bytes(block.ljust(len(block) + -len(block) % 64 + 64, bytes([POISON])))
