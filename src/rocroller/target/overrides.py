"""Target records as files: ours, and the original's architecture files."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from rocroller import files, logs
from rocroller.dtypes import DType, dtype, multiplied_type
from rocroller.errors import Error
from rocroller.formats import Format
from rocroller.target.chips import CHIPS
from rocroller.target.matrix import MatrixInstruction
from rocroller.target.record import Target

FORMAT = Format()
MAX_BYTES = 2**26  # the original lists every opcode of every target
_MOST_CYCLES = 1024
_SUFFIXES = (".yaml", ".yml", ".msgpack")
# The generator's code depends on these.
_FIXED = ("family", "wave_size", "accumulators", "vector_registers", "largest_cluster")
# Traits that say how a chip's instructions behave, so a file can neither give them nor take them.
_QUIRKS = frozenset({"flushes_16_bit_operands", "paired_transposes"})
_CAPABILITIES = {
    "DefaultWavefrontSize": "wave_size",
    "MaxLdsSize": "lds_bytes",
    "DefaultRemapXCCValue": "xcds",
}


def to_data(target: Target) -> dict[str, Any]:
    """A record as plain data."""
    names = [field.name for field in fields(Target) if field.name not in ("name", "features")]
    return {name: _plain(getattr(target, name)) for name in names}


def dumps(targets: Iterable[Target], path: str) -> str | bytes:
    """A file's content, in the format that its name says."""
    document = {
        "format": FORMAT.version,
        "targets": {target.name: to_data(target) for target in targets},
    }
    if _is_msgpack(path):
        import msgpack

        return msgpack.packb(document)
    import yaml

    return yaml.safe_dump(document, sort_keys=False, default_flow_style=None, width=100)


def read(path: str) -> dict[str, Target]:
    """The built-in records, with what the file says laid over them."""
    document = _document(path)
    try:
        if "Architectures" in document:
            changes = _from_original(document["Architectures"])
        else:
            changes = FORMAT.migrated(document, document.get("format", 1), path)["targets"]
        return CHIPS | {str(n).lower(): _changed(str(n).lower(), its) for n, its in changes.items()}
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise Error(
            f"{path} is not an architecture file: {reason:.200}; see `rocroller arch export`"
        ) from None


def _is_msgpack(path: str) -> bool:
    suffix = Path(path).suffix.lower()
    if suffix not in _SUFFIXES:
        raise Error(f"{path} must end in {', '.join(_SUFFIXES)}")
    return suffix == ".msgpack"


def _document(path: str) -> Any:
    if not _is_msgpack(path):
        return files.parse_yaml(files.read_text(path), path, MAX_BYTES)
    import msgpack

    try:
        return msgpack.unpackb(files.read_bytes(path))
    except (ValueError, TypeError, msgpack.UnpackException):
        raise Error(f"{path} is not valid MessagePack; export it again") from None


# The key in a file -> the field.
_INSTRUCTION_FIELDS = {
    "edge" if field.name == "size" else field.name: field.name
    for field in fields(MatrixInstruction)
}


def _plain(value: Any) -> Any:
    if isinstance(value, MatrixInstruction):
        return {key: _plain(getattr(value, name)) for key, name in _INSTRUCTION_FIELDS.items()}
    if isinstance(value, tuple | frozenset):
        return [_plain(item) for item in (value if isinstance(value, tuple) else sorted(value))]
    return value.name if isinstance(value, DType) else value


def _positive(value: Any) -> int:
    if not isinstance(value, int) or not 0 < value < 2**40:
        raise ValueError(f"{value!r:.40} is not a positive whole number")
    return value


def _flags(value: Any) -> int:
    if not isinstance(value, int) or not 0 <= value < 2**32:
        raise ValueError(f"{value!r:.40} is not a word of 32 bits")
    return int(value)


def _word(value: Any) -> str:
    """Such text goes into assembly."""
    if not isinstance(value, str) or not all(c.isalnum() or c in "_:[], " for c in value):
        raise ValueError(f"{value!r:.40} is not a name")
    return value


def _instruction(data: Mapping[str, Any]) -> MatrixInstruction:
    readers: dict[str, Callable[[Any], Any]] = {"accumulator": dtype}
    readers |= dict.fromkeys(("a", "b"), multiplied_type)
    readers |= dict.fromkeys(("mnemonic", "modifiers", "scaled"), _word) | {"k_groups": int}
    given = {_INSTRUCTION_FIELDS.get(k, k): readers.get(k, _positive)(v) for k, v in data.items()}
    row = MatrixInstruction(**given)
    is_known = row.size in (16, 32) and row.row_run in (1, 4, 8) and row.k_groups in (0, 1, 2, 4)
    if not is_known or row.k.bit_count() != 1:
        raise ValueError(f"{row.mnemonic} has a layout that the generator does not know")
    if not row.mnemonic.startswith("v_") or row.cycles > _MOST_CYCLES:
        raise ValueError(f"{row.mnemonic!r} of {row.cycles} cycles is no matrix instruction")
    return row


_READERS: dict[str, Callable[[Any], Any]] = {
    "family": _word,
    "accumulators": _word,
    "lds_quad_groups": lambda groups: tuple(tuple(int(q) % 8 for q in its) for its in groups),
    "direct_load_bytes": lambda widths: tuple(map(_positive, widths)),
    "transposing_read_bits": lambda bits: tuple(map(_positive, bits)),
    "buffer_flags": _flags,
    "fp8_types": lambda names: tuple(map(dtype, names)),
    "traits": lambda names: frozenset(map(_word, names)),
    "optional_features": lambda names: tuple(map(_word, names)),
    "instructions": lambda rows: tuple(map(_instruction, rows)),
}


def _changed(name: str, data: Mapping[str, Any]) -> Target:
    """A chip that we have no record of says which one it is `like`."""
    base = CHIPS.get(data.get("like", name))
    if base is None:
        raise ValueError(f"{name} is a new chip, and does not say which it is `like`")
    if "features" in data:
        raise ValueError(f"features go in a chip's name, as in {name}:xnack+")
    changes = {key: _READERS.get(key, _positive)(its) for key, its in data.items() if key != "like"}
    for key in _FIXED:
        if changes.get(key, getattr(base, key)) != getattr(base, key):
            raise ValueError(f"the {key} of {name} is {getattr(base, key)}, and cannot be changed")
    if "traits" in changes:
        changes["traits"] = changes["traits"] - _QUIRKS | base.traits & _QUIRKS
    for row in changes.get("instructions", ()):
        if row.k < (row.k_groups or base.wave_size // row.size):
            raise ValueError(f"the k of {row.mnemonic} leaves some lanes with no element")
    return replace(base, name=_word(name), **changes)


def _from_original(architectures: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """There a capability holds when its key is present, whatever its value."""
    changes = {}
    for arch, entry in sorted(architectures.items(), reverse=True):  # the plain name last, to win
        name, capabilities = arch.partition(":")[0].lower(), entry.get("Capabilities") or {}
        if name not in CHIPS:
            logs.notice(f"the architecture file's {name} is left out: there is no such chip here")
            continue
        change = {
            its: capabilities[key] for key, its in _CAPABILITIES.items() if capabilities.get(key)
        }
        opcodes = entry.get("InstructionInfos") or {}
        listed = [row for row in CHIPS[name].instructions if row.mnemonic in opcodes]
        if not capabilities.keys() & {"HasMFMA", "HasWMMA"}:
            on_vector_units = (row for row in CHIPS[name].instructions if row.is_vector)
            change["instructions"] = _plain(tuple(on_vector_units))
        elif listed:
            change["instructions"] = _plain(tuple(listed))
        changes[name] = change
    return changes
