"""Saved kernels: the code object, then a JSON record, then a footer that locates and checks it.

Loaders ignore what follows an ELF file's sections, or the NUL after PTX, so a saved kernel is
still a code object for any other host code.
"""

from __future__ import annotations

import json
import struct
import zlib
from collections.abc import Mapping
from typing import Any

from rocroller import expr
from rocroller.command import serialize
from rocroller.command.command import from_data
from rocroller.command.tensor import check_name
from rocroller.contract import Argument, Contract, Predicate, TensorMap
from rocroller.errors import Error
from rocroller.formats import Format, malformed
from rocroller.generated import Generated
from rocroller.solution import Solution
from rocroller.target import lookup
from rocroller.version import __version__


def _with_plain_signature(record: dict[str, Any]) -> dict[str, Any]:
    """Since version 2, a Python signature has what the host evaluates, and each result's shape."""
    if signature := record["extra"].get("signature"):
        signature |= {"host": None, "results": []}
    return record


FORMAT = Format((_with_plain_signature, dict))  # version 3 may hold an Attention
_MAGIC = b"rocroller kernel"
_FOOTER = struct.Struct(f"<QI{len(_MAGIC)}s")  # the code's length, a CRC-32 of all before, _MAGIC


def is_saved(data: bytes) -> bool:
    return data.endswith(_MAGIC) and len(data) >= _FOOTER.size


def is_cut_short(data: bytes) -> bool:
    """Whether `data` has the start of a record but no footer."""
    return b'\0{"format":' in data and not is_saved(data)


def dumps(generated: Generated, extra: Mapping[str, Any] | None = None) -> bytes:
    """A saved kernel. `extra` is plain data that `loads` hands back."""
    record = {
        "format": FORMAT.version,
        "generator": __version__,
        "arch": generated.arch,
        "backend": generated.backend,
        "command": serialize.to_data(generated.command),
        "solution": generated.solution.to_dict(),
        "contract": _contract_data(generated.contract),
        "assembly": generated.assembly,
        "mlir": generated.mlir,
        "extra": dict(extra or {}),
    }
    body = (
        generated.compiled().code_object
        + b"\0"
        + json.dumps(record, separators=(",", ":")).encode()
    )
    return body + _FOOTER.pack(len(generated.code_object), zlib.crc32(body), _MAGIC)


def loads(data: bytes, origin: str = "the saved kernel") -> tuple[Generated, dict[str, Any]]:
    """The inverse of `dumps`. No generator runs."""
    if not is_saved(data):
        raise Error(f"{origin} is not a saved kernel, or is cut short; save it again")
    body = data[: -_FOOTER.size]
    length, checksum, _ = _FOOTER.unpack(data[-_FOOTER.size :])
    if zlib.crc32(body) != checksum:
        raise Error(f"{origin} is damaged: its checksum is wrong; save or copy it again")
    with malformed(origin):
        record = json.loads(body[length + 1 :])
        record = FORMAT.migrated(record, record["format"], origin)
        generated = Generated(
            command=from_data(record["command"]),
            solution=Solution.from_dict(record["solution"]),
            arch=lookup(record["arch"]).arch,
            backend=str(record["backend"]),
            contract=_contract(record["contract"]),
            assembly=str(record["assembly"]),
            code_object=body[:length],
            mlir=record["mlir"],
        )
        return generated, dict(record["extra"])


def _contract_data(contract: Contract) -> dict[str, Any]:
    roots = [
        *contract.grid,
        contract.workspace_bytes,
        *(argument.value for argument in contract.arguments),
        *(predicate.holds for predicate in contract.predicates),
        *(field for tensor_map in contract.tensor_maps for field in tensor_map.fields),
    ]
    rows, places = expr.flatten(roots)
    row = dict(zip(roots, places, strict=True))
    return {
        "name": contract.name,
        "expressions": rows,
        "arguments": [[a.name, a.type, row[a.value], a.points_into] for a in contract.arguments],
        "grid": [row[count] for count in contract.grid],
        "block": contract.block,
        "predicates": [[row[p.holds], p.need] for p in contract.predicates],
        "workspace_bytes": row[contract.workspace_bytes],
        "dynamic_lds": contract.dynamic_lds,
        "knobs": dict(contract.launch_parameters),
        "tensor_maps": [
            [m.name, m.element_bytes, m.box, [row[field] for field in m.fields]]
            for m in contract.tensor_maps
        ],
    }


def _contract(data: Mapping[str, Any]) -> Contract:
    at = expr.unflatten(data["expressions"])
    for name in (data["name"], *data["knobs"]):
        check_name(name, "a kernel or its parameter")
    (x, y, z), (width, height, depth) = data["grid"], map(int, data["block"])
    return Contract(
        name=data["name"],
        arguments=tuple(Argument(n, type_, at[i], into) for n, type_, i, into in data["arguments"]),
        grid=(at[x], at[y], at[z]),
        block=(width, height, depth),
        predicates=tuple(Predicate(at[i], str(need)) for i, need in data["predicates"]),
        workspace_bytes=at[data["workspace_bytes"]],
        dynamic_lds=int(data["dynamic_lds"]),
        launch_parameters={name: int(value) for name, value in data["knobs"].items()},
        tensor_maps=tuple(
            TensorMap(name, size, tuple(box), tuple(at[i] for i in fields))
            for name, size, box, fields in data["tensor_maps"]
        ),
    )
