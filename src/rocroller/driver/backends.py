"""From a Command and a Solution to a kernel, through a Program and the target's back end."""

from dataclasses import replace
from importlib import import_module

from rocroller import trace
from rocroller.command import AnyCommand
from rocroller.command.tensor import check_name
from rocroller.contract import Predicate
from rocroller.errors import Error
from rocroller.generated import Generated
from rocroller.kernels import program_for
from rocroller.solution import Solution
from rocroller.target import Target, lookup

# Each maker's back ends and their packages. The first is the default.
_BACKENDS = {"amd": {"asm": "amd.asm", "rocdl": "amd.rocdl"}, "hopper": {"ptx": "hopper"}}


def generate(
    command: AnyCommand,
    solution: Solution,
    arch: Target | str,
    name: str = "kernel",
    backend: str | None = None,
) -> Generated:
    """Generate and assemble one kernel."""
    target = lookup(arch)
    check_name(name, "a kernel")
    offered = _BACKENDS[target.maker]
    chosen = str(backend or next(iter(offered))).lower()
    if chosen not in offered:
        raise Error(f"{target.name} has no back end {backend!r}; use {' or '.join(offered)}")
    with trace.range("generate"):
        package = import_module(f"rocroller.{offered[chosen]}")
        code = package.generate(program_for(command, solution.tile), solution, target, name)
    needs = (Predicate(holds, need) for need, holds in command.needs.items())
    predicates = (*needs, *code.contract.predicates)
    code = code._replace(contract=replace(code.contract, predicates=predicates))
    return Generated(command, solution, target.arch, chosen, **code._asdict())
