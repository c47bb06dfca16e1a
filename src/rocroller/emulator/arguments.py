"""Packing the kernel-argument block."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rocroller.emulator.memory import POISON, GlobalMemory
from rocroller.errors import Error
from rocroller.toolchain import KernelSymbol

Triple = tuple[int, int, int]
_MOST_BYTES = 1 << 20
_FLOAT_NAMES = ("f16", "f32", "f64", "half", "float", "double")


class AddressTable(NamedTuple):
    """An argument that points to 64-bit `words`: the addresses of arrays, or plain numbers."""

    entries: list[Any]
    words: np.ndarray


def declared_arguments(kernel: KernelSymbol) -> list[dict[str, Any]]:
    """The metadata of the arguments that a caller gives."""
    return [entry for entry in _entries(kernel) if not entry[".value_kind"].startswith("hidden")]


def _entries(kernel: KernelSymbol) -> list[dict[str, Any]]:
    entries = kernel.metadata.get(".args") or []
    types = {".offset": int, ".size": int, ".value_kind": str}
    if not isinstance(entries, list) or not all(
        isinstance(entry, dict) and isinstance(entry.get(key), kind)
        for entry in entries
        for key, kind in types.items()
    ):
        raise Error("the code object's list of arguments is damaged; build or copy it again")
    return entries


def _matched(kernel: KernelSymbol, args: Sequence[Any]) -> list[tuple[str, dict[str, Any] | None]]:
    """A name for each argument, and its metadata if the two lists pair up."""
    entries: list[Any] = declared_arguments(kernel)
    if len(entries) != len(args) or any(isinstance(arg, bytes) for arg in args):
        entries = [None] * len(args)
    return [(_name(position, entry or {}), entry) for position, entry in enumerate(entries)]


def _name(position: int, entry: dict[str, Any]) -> str:
    return f"argument {position}" + (f" ({entry['.name']})" if ".name" in entry else "")


def typed(kernel: KernelSymbol, args: Sequence[Any]) -> list[Any]:
    """`args` as arrays, tables, bytes and NumPy scalars only."""
    if isinstance(args, np.ndarray | bytes | str) or not np.iterable(args):
        raise Error(f"args must be a list of the kernel's arguments, not a {type(args).__name__}")
    args = [bytes(arg) if isinstance(arg, bytearray) else arg for arg in args]
    declared = declared_arguments(kernel)
    is_counted = declared and not any(isinstance(arg, bytes) for arg in args)
    if is_counted and len(args) != len(declared) and any(type(a) in (int, float) for a in args):
        raise Error(f"{kernel.name} takes {len(declared)} arguments, but {len(args)} were given")
    return [_typed(arg, *match) for arg, match in zip(args, _matched(kernel, args), strict=True)]


def pack(
    kernel: KernelSymbol, args: list[Any], memory: GlobalMemory, hidden: dict[str, int]
) -> bytes:
    """The argument block, with typed `args` in order, and `hidden` where the metadata says."""
    declared, matched = declared_arguments(kernel), _matched(kernel, args)
    named = {name: arg for (name, _), arg in zip(matched, args, strict=True)}
    addresses = _placed(named, memory)
    block = bytearray()
    for name, entry in matched:
        value = np.uint64(addresses[name]) if name in addresses else named[name]
        if isinstance(value, bytes):
            block += value
            continue
        if entry and entry[".size"] != value.nbytes:
            given = "a pointer" if name in addresses else value.dtype
            raise Error(
                f"{name} of {kernel.name} has {entry['.size']} bytes, but {given} was given"
            )
        start = entry[".offset"] if entry else len(block) + -len(block) % value.nbytes
        block = block.ljust(min(start, _MOST_BYTES), bytes([POISON])) + value.tobytes()

    needed = max((entry[".offset"] + entry[".size"] for entry in declared), default=0)
    if declared and not needed <= len(block) <= needed + -needed % 16:
        mismatch = (
            f"{kernel.name} takes {len(declared)} arguments in {needed} bytes, "
            f"but the {len(args)} given fill {len(block)}"
        )
        # One struct often serves a family of kernels, each of which reads only its start.
        if len(block) < needed or len(declared) < len(_entries(kernel)):
            raise Error(mismatch)
        if not any(isinstance(arg, bytes) for arg in args):
            logging.getLogger("rocroller").warning(mismatch)
    return _with_hidden(block, kernel, hidden)


def _placed(named: dict[str, Any], memory: GlobalMemory) -> dict[str, int]:
    """Give every array and table its address, and fill in the tables."""
    tables = {name: arg for name, arg in named.items() if isinstance(arg, AddressTable)}
    arrays = {name: arg for name, arg in named.items() if isinstance(arg, np.ndarray)}
    for name, (entries, words) in tables.items():
        arrays[name] = np.broadcast_to(words, words.shape)  # a read-only view
        arrays |= {f"{name}[{i}]": a for i, a in enumerate(entries) if isinstance(a, np.ndarray)}
    addresses = memory.add_arrays(arrays)
    for name, (entries, words) in tables.items():
        words[:] = [addresses.get(f"{name}[{i}]", entry) for i, entry in enumerate(entries)]
    return addresses


def _table(entries: list[Any], name: str) -> AddressTable:
    if not all(isinstance(entry, np.ndarray | np.integer | int | None) for entry in entries):
        raise Error(f"{name} is a table of addresses, which holds arrays, None and integers")
    typed = [_typed(entry, f"{name}[{i}]", {".size": 8}) for i, entry in enumerate(entries)]
    plain = [entry if isinstance(entry, np.ndarray) else int(entry) % 2**64 for entry in typed]
    return AddressTable(plain, np.zeros(len(plain), np.uint64))


def _typed(arg: Any, name: str, entry: dict[str, Any] | None) -> Any:
    """A Python number takes its size, and its type if stated, from the metadata."""
    if arg is None:
        return np.uint64(0)
    if isinstance(arg, np.ndarray) and arg.dtype.hasobject:
        raise Error(f"{name} is an array of Python objects; give it a numeric dtype")
    if isinstance(arg, np.ndarray | np.generic | bytes | AddressTable) and not isinstance(arg, str):
        return arg
    if isinstance(arg, list | tuple) and any(isinstance(each, np.ndarray | None) for each in arg):
        return _table(list(arg), name)
    if not isinstance(arg, int | float):
        raise Error(
            f"{name} is a {type(arg).__name__}; give an array, a NumPy scalar, bytes or None"
        )
    if entry is None or entry[".size"] not in (1, 2, 4, 8):
        raise Error(f"the metadata gives no size for {name}; state its type, such as int32")
    stated = str(entry.get(".type_name") or entry.get(".value_type") or "").lower()
    is_float = stated in _FLOAT_NAMES or (isinstance(arg, float) and not stated)
    try:
        if isinstance(arg, float) and not is_float:
            raise OverflowError
        kind = "f" if is_float else "i" if arg < 0 else "u"
        return np.dtype(kind + str(entry[".size"])).type(arg)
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


def _with_hidden(block: bytearray, kernel: KernelSymbol, hidden: dict[str, int]) -> bytes:
    for entry in _entries(kernel):
        kind, start, size = entry[".value_kind"], entry[".offset"], entry[".size"]
        if kind.startswith("hidden") and 0 <= start < _MOST_BYTES and 0 < size <= 8:
            block = block.ljust(start, b"\0")
            block[start : start + size] = (hidden.get(kind, 0) % 256**size).to_bytes(size, "little")
    # Compilers widen scalar loads, which may then run a little past the last argument.
    return bytes(block.ljust(len(block) + -len(block) % 64 + 64, bytes([POISON])))
