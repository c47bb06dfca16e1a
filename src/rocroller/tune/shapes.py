"""From a list's rows, or from flags, to the GEMMs that they state."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import click

from rocroller import files, logs, runtime
from rocroller.client import kernels, problem, scales
from rocroller.client.options import DEFAULTS, OPTIONS, Options
from rocroller.dtypes import bf8, dtype, fp8
from rocroller.errors import Error
from rocroller.target import lookup
from rocroller.tune.epilogue import Fusion
from rocroller.tune.gemm import Gemm
from rocroller.tune.lists import bench_logs, sheets
from rocroller.tune.lists.fields import NotGemm, Refused, Row, Values

MAX_SHAPES = 100_000
SHUFFLED_BITS = 128  # of one row, in a block of a pre-shuffled operand

Refusal = Callable[[str, Error], None]  # takes where a shape was listed, and what is wrong with it


def stop(origin: str, error: Error) -> None:
    raise type(error)(f"{origin}: {error}") if origin else error


def read(path: str, flags: Options, refuse: Refusal = stop) -> list[Gemm]:
    """The GEMMs in the file's order. `flags` hold where a row says nothing."""
    found = []
    for origin, values in _listed(path, flags, refuse):
        try:
            found.append(stated(values, origin))
        except Error as error:
            refuse(origin, error)
    if not found and refuse is stop:
        raise Error(f"{path} has 0 shapes; give 1 to {MAX_SHAPES:,}")
    return found


def stated(values: Values, origin: str = "") -> Gemm:
    """`values` are the client's options, and any that `lists.fields` adds."""
    given = {name: value for name, value in values.items() if name in OPTIONS}
    options = kernels.completed({"beta": 0.0} | given | {"arch": _arch(values)})
    _check_encodings(values, options)
    for name, reason in scales.unused(options).items():
        if options[name] != DEFAULTS[name]:
            logs.notice(f"--{name} has no effect: {reason}")
    strides = {x: values[f"stride_{x}"] for x in "ABCD" if f"stride_{x}" in values}
    if strides.get("D") == 0:
        raise Error("stride_d is 0, so the batch's results would overwrite each other")
    if odd := [x for x in strides if strides[x] * dtype(options[f"type_{x}"]).bits % 8]:
        raise Error(f"the batch stride of {odd[0]} is not a whole number of bytes; pad it")
    return Gemm(
        options | _pretiled(values, options),
        values.get("epilogue", Fusion()),
        values.get("row_major", False),
        strides,
        origin,
    )


def _listed(path: str, flags: Options, refuse: Refusal) -> list[tuple[str, Values]]:
    """Each row's origin and values. This quick step comes first, to find a late slip soon."""
    found, others = [], set()
    for row in _rows(path):
        origin = f"{path}:{row.place}"
        try:
            found.append((origin, row.dialect.values(row.fields, flags)))
        except NotGemm as routine:
            others.add(str(routine))
        except Refused as reason:
            refuse(origin, Error(str(reason)))
    if others:
        names = ", ".join(sorted(others))
        logs.notice(f"{path}: these are not GEMMs, and are left out: {names:.200}")
    return found


def _rows(path: str) -> Iterator[Row]:
    # Bytes that are not UTF-8 can only be in a title or a name, which are not used.
    lines = click.unstyle(files.read_text(path, errors="replace")).split("\n")
    distinct: dict[tuple[object, ...], Row] = {}
    for reader in (bench_logs, sheets):
        for row in reader.rows(lines, path):
            distinct.setdefault((row.dialect.name, *row.fields.items()), row)
            if len(distinct) > MAX_SHAPES:
                raise Error(f"{path} has over {MAX_SHAPES:,} shapes; split it")
        if distinct:
            break
    return iter(distinct.values())


def _arch(values: Values) -> str | None:
    if named := values.get("arch") or values.get("listed_arch"):
        return str(named)
    is_ocp = any(values.get(f"encoding_{x}") in (fp8, bf8) for x in "ABCD")
    return runtime.default_arch("gfx950") if is_ocp else None


def _check_encodings(values: Values, options: Options) -> None:
    target = lookup(options["arch"])
    for x in "ABCD":
        own = problem.element_type(options, x, target)
        if (listed := values.get(f"encoding_{x}")) not in (None, own):
            raise Error(
                f"{x} is {listed.numpy_name}, but {target.name} encodes 8-bit floats as "
                f"{own.numpy_name}; give another --arch, or name that type in the list"
            )


def _pretiled(values: Values, options: Options) -> Options:
    """The client's flags for pre-shuffled operands. Each takes a block as its matrix is written."""
    flags = {}
    for x in "AB":
        if rows := values.get(f"shuffled_{x}"):
            if (options["trans_A"], options["trans_B"]) != ("T", "N") or options[f"ld{x.lower()}"]:
                raise Error(f"{x} is pre-shuffled, which needs a dense matrix in a TN product")
            depth = SHUFFLED_BITS // dtype(options[f"type_{x}"]).bits
            flags[f"pretile{x}"] = (rows, depth) if x == "A" else (depth, rows)
    return flags
