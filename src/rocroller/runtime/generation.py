"""Getting a kernel: from the disk cache, or from the generator with any files asked for."""

from __future__ import annotations

from rocroller import backends, files, log, settings, trace
from rocroller.command import Command, serialize
from rocroller.runtime import cache
from rocroller.solution import Solution
from rocroller.target import Target, lookup
from rocroller.tile.generated import Generated

# Settings that ask to watch a generation, which a kernel from the cache does not have.
_WATCHING = (
    "save_assembly",
    "kernel_analysis",
    "serialize_kernel_graph",
    "serialize_kernel_graph_dot",
)


def build(
    command: Command,
    solution: Solution,
    arch: Target | str,
    name: str = "kernel",
    backend: str | None = None,
    cached: bool = True,
) -> Generated:
    """`backends.generate`, with the disk cache before it and `write_artifacts` after."""
    for text in settings.review():
        log.notice(text)
    watched = any(map(settings.get, _WATCHING)) or log.enabled("debug")
    own_record = isinstance(arch, Target) or settings.get("architecture_file")
    key = None
    if cached and settings.get("cache") and not watched and not own_record:
        with trace.range("cache"):
            request = [serialize.to_data(command), solution.to_dict(), lookup(arch).arch]
            key = cache.key([*request, name, backend])
            if found := cache.fetch(key):
                return found
    generated = backends.generate(command, solution, arch, name, backend)
    write_artifacts(generated)
    if key and generated.code_object:
        cache.store(key, generated)
    return generated


def assembly_path(generated: Generated) -> str:
    default = f"{generated.contract.name}_{generated.arch.replace(':', '-')}.s"
    return settings.get("assembly_file") or default


def write_artifacts(generated: Generated) -> None:
    """Log and save what the settings ask for about a kernel that has just been generated."""
    if log.enabled("debug"):
        log.debug(f"Generated {generated.contract.name} for {generated.arch}: {generated.solution}")
        log.debug(f"Command:\n{serialize.listing(generated.command)}")
    if settings.get("save_assembly"):
        files.write(assembly_path(generated), generated.assembly)
