"""From a Command and a Solution to a kernel, through the target's back end."""

from importlib import import_module

from rocroller import trace
from rocroller.command import Command
from rocroller.command.tensor import check_name
from rocroller.errors import Error
from rocroller.generated import Generated
from rocroller.solution import Solution
from rocroller.target import Target, lookup

# Name -> (package, whether it is for AMD chips). The first that fits a chip is its default.
_BACKENDS = {"asm": ("amd.asm", True), "rocdl": ("amd.rocdl", True), "ptx": ("hopper", False)}


def generate(
    command: Command,
    solution: Solution,
    arch: Target | str,
    name: str = "kernel",
    backend: str | None = None,
) -> Generated:
    """Generate and assemble one kernel. Each back end's package has this same function."""
    target = lookup(arch)
    check_name(name, "a kernel")
    offered = [key for key, (_, for_amd) in _BACKENDS.items() if for_amd == target.is_amd]
    chosen = str(backend or offered[0]).lower()
    if chosen not in offered:
        raise Error(f"{target.name} has no back end {backend!r}; use {' or '.join(offered)}")
    with trace.range("generate"):
        package = import_module(f"rocroller.{_BACKENDS[chosen][0]}")
        return package.generate(command, solution, target, name)
