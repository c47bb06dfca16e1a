"""Whether the parts of a saved kernel's record agree with each other.

The host indexes the caller's arrays by what the record says, so it is checked as it is loaded.
Each test raises ValueError, which `formats.malformed` reports as damage.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from rocroller import expr
from rocroller.api.language.terms import Cut
from rocroller.api.scaled import PARTS
from rocroller.api.signature import Dim, Signature, Use, is_depth
from rocroller.command import AnyCommand, Scalar, Tensor
from rocroller.command.tensor import AXES
from rocroller.contract import Contract
from rocroller.runtime import formulas

_MAX_RANK = 2**12


def check(command: AnyCommand, contract: Contract, signature: Signature) -> None:
    _require(0 <= signature.rank <= _MAX_RANK)
    _check_contract(command, contract)
    _check_inputs(command, signature)
    _check_results(command, signature)
    _check_formulas(signature)
    for dims in signature.groups.values():
        _check_dims(dims, signature)
    for tensor in command.tensors:
        _require(_are_distinct(dim for size in tensor.sizes for dim in signature.groups[size]))
    _require(all(extent >= 0 for _, extent in signature.fixed))


def _check_contract(command: AnyCommand, contract: Contract) -> None:
    known = {*AXES, *command.sizes, *contract.launch_parameters, "workspace.address"}
    known |= {f"{each.name}.bits" for each in command.arguments if isinstance(each, Scalar)}
    for tensor in command.tensors:
        known |= {f"{tensor.name}.address", *(f"{tensor.name}.stride_{x}" for x in tensor.axes)}
    roots = [*contract.grid, contract.workspace_bytes, *(x.value for x in contract.arguments)]
    roots += [predicate.holds for predicate in contract.predicates]
    roots += [field for tensor_map in contract.tensor_maps for field in tensor_map.fields]
    expr.evaluator(roots)  # which fails if an operation lacks an operand
    _require({row[1] for row in expr.flatten(roots)[0] if row[0] == "symbol"} <= known)
    arrays = {None, "workspace", *(tensor.name for tensor in command.tensors)}
    _require(all(isinstance(x.type, str) and x.points_into in arrays for x in contract.arguments))
    _require(min(contract.block) > 0 and contract.dynamic_lds >= 0)
    for tensor_map in contract.tensor_maps:
        _require(tensor_map.element_bytes in (1, 2, 4) and len(tensor_map.fields) % 2)
        _require(tensor_map.box and all(type(extent) is int for extent in tensor_map.box))


def _check_inputs(command: AnyCommand, signature: Signature) -> None:
    written = [tensor for tensor, _ in command.outputs]
    read = {each.name: each for each in command.arguments if each not in written}
    supplied = [use.name for use in signature.uses if use.name is not None]
    _require(sorted([*supplied, *signature.host.scalars]) == sorted(read))
    _require(all(isinstance(read[name], Scalar) for name in signature.host.scalars))
    parameters = range(len(signature.parameters))
    _require(all(index in parameters for index in (*signature.absent, *signature.host.kinds)))
    parts = {(use.parameter, use.part) for use in signature.uses}
    dims = {(x.parameter, dim) for x in signature.uses if x.part == "data" for dim in x.dims or ()}
    for use in signature.uses:
        _require(use.parameter in parameters and use.part in PARTS)
        _require((use.parameter, "data") in parts)
        _require(use.name is None or isinstance(read[use.name], Tensor) == (use.dims is not None))
        if use.ordered_by is not None:
            _require(type(use.ordered_by) is int and (use.ordered_by, "order") in parts)
            (depth,) = filter(is_depth, use.dims or ())
            _require(use.part == "data" and use.parameter != use.ordered_by)
            _require((use.ordered_by, depth) in dims)
        _check_use(use, signature)


def _check_use(use: Use, signature: Signature) -> None:
    dims = use.dims or ()
    _check_dims(dims, signature)
    _check_cuts(use.cuts, len(dims))
    _require(len(use.shares) in (0, len(dims)))
    _require(all(share is None or share > 0 for share in use.shares))


def _check_results(command: AnyCommand, signature: Signature) -> None:
    count = len(command.outputs)
    for listed in (signature.results, signature.pieces, signature.orders):
        _require(len(listed) in (0, count))
    ranks: dict[int, int] = {}
    for index in range(count):
        dims, (result, cuts) = signature.result_dims(index), signature.piece(index)
        _check_dims(dims, signature)
        _check_cuts(cuts, len(dims))
        _require(ranks.setdefault(result, len(dims)) == len(dims))
        _require(not signature.orders or sorted(signature.orders[index]) == [*range(len(dims))])
    _require(list(ranks) == list(range(len(ranks))))
    for each in signature.scaled:
        _require(signature.results and ranks[each.codes] and ranks[each.codes + 1])
        _require(each.depth is None or each.depth > 0)


def _check_formulas(signature: Signature) -> None:
    host = signature.host
    tests = [guard.holds for guard in (*host.guards, *host.broadcast_guards)]
    for leaf in formulas.inputs([*host.scalars.values(), *tests]):
        parameter, _ = leaf.source
        _require(parameter in range(len(signature.parameters)))


def _check_dims(dims: Sequence[Dim], signature: Signature) -> None:
    numbered = [dim for dim in dims if not isinstance(dim, str | None)]
    _require(all(type(dim) is int and dim in range(signature.rank) for dim in numbered))
    _require(_are_distinct(dim for dim in dims if dim is not None))


def _check_cuts(cuts: Sequence[Cut | None], rank: int) -> None:
    _require(len(cuts) in (0, rank))
    for length, start, extent, step in filter(None, cuts):
        _require(min(start, extent) >= 0 and step > 0)
        _require(start + (extent - 1) * step < length if extent else start <= length)


def _are_distinct(items: Iterable[Any]) -> bool:
    listed = list(items)
    return len(set(listed)) == len(listed)


def _require(holds: Any) -> None:
    if not holds:
        raise ValueError
