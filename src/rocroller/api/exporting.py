"""What a C header takes from a Signature, since its caller gives only the Command's sizes."""

from __future__ import annotations

from collections.abc import Sequence

from rocroller.api.language.tracing import identifier
from rocroller.api.signature import Dim, Signature
from rocroller.command import AnyCommand, Scalar
from rocroller.errors import Error
from rocroller.generated import Generated
from rocroller.runtime.c_formulas import CFormulas
from rocroller.runtime.c_header import c_header
from rocroller.runtime.formulas import formula


def header(generated: Generated, signature: Signature) -> str:
    check_exportable(signature)
    names = [identifier(name, f"arg{index}") for index, name in enumerate(signature.parameters)]
    sizes = {size: _in_python(dims, signature, names) for size, dims in signature.groups.items()}
    host = _formulas(generated.command, signature, names)
    return c_header(generated, host, sizes | _repeats(signature))


def _repeats(signature: Signature) -> dict[str, str]:
    """An array that the function reads in two ways is two tensors of the Command."""
    first: dict[tuple[int, str], str] = {}
    found = {}
    for use in signature.uses:
        if use.name and (same := first.setdefault((use.parameter, use.part), use.name)) != use.name:
            found[f"{use.name}_data"] = f"the array of {same}_data again"
    return found


def check_exportable(signature: Signature) -> None:
    if signature.pieces or signature.fixed or any(use.cuts for use in signature.uses):
        raise Error("a header cannot slice or concatenate; make each part an argument or result")
    if any(use.ordered_by is not None for use in signature.uses):
        raise Error(
            "a header cannot apply an operand's order; compile without it, and gather the "
            "other operand's columns before each launch"
        )


def _formulas(command: AnyCommand, signature: Signature, names: Sequence[str]) -> CFormulas:
    size_of = {dims[0]: axis for axis, dims in signature.groups.items() if len(dims) == 1}
    axes = {
        formula("size", source=(use.parameter, index)): size_of[dim]
        for use in signature.uses
        for index, dim in enumerate(use.dims or ())
        if use.part == "data" and dim in size_of and not use.shares
    }
    formulas = signature.host.scalars
    scalars = {
        x: formulas[x.name]
        for x in command.arguments
        if isinstance(x, Scalar) and x.name in formulas
    }
    return CFormulas(scalars, signature.host.guards, names, axes)


def _in_python(dims: Sequence[Dim], signature: Signature, names: Sequence[str]) -> str:
    """A size as a product of the arguments' extents. Empty if only a result has one of them."""
    extents: dict[Dim, str] = {}
    for use in (use for use in signature.uses if use.part == "data"):
        for index, dim in enumerate(use.dims or ()):
            share = use.shares[index] if use.shares else 1
            extent = f"{names[use.parameter]}.shape[{index}]"
            extents.setdefault(dim, extent if share == 1 else f"{extent} * {share}")
    if not extents.keys() >= set(dims):
        return ""
    return " * ".join(extents[dim] for dim in dims) or "1"
