"""What the settings ask to see of a generation: graphs, the assembly and register liveness."""

from __future__ import annotations

import re
import textwrap
from dataclasses import replace

from rocroller import files, logs, settings
from rocroller.amd import graph
from rocroller.amd.steps import Steps
from rocroller.command import serialize
from rocroller.generated import Generated
from rocroller.target import lookup

_WATCHING = (
    "save_assembly",
    "kernel_analysis",
    "serialize_kernel_graph",
    "serialize_kernel_graph_dot",
)


def are_wanted() -> bool:
    return any(map(settings.get, _WATCHING)) or logs.enabled("debug")


def write(generated: Generated) -> Generated:
    """Log and save them. Gives the kernel with its graph in its assembly, if that is wanted."""
    if logs.enabled("debug"):
        _log(generated)
    generated = _with_graph(generated)
    default = f"{generated.contract.name}_{generated.arch.replace(':', '-')}.s"
    path = settings.get("assembly_file") or default
    if settings.get("save_assembly"):
        files.write(path, generated.assembly)
    if settings.get("kernel_analysis"):
        _write_liveness(generated, f"{path}.live")
    return generated


def _log(generated: Generated) -> None:
    logs.debug(f"Generated {generated.contract.name} for {generated.arch}: {generated.solution}")
    logs.debug(f"Command:\n{serialize.listing(generated.command)}")
    if settings.get("log_graphs"):
        for name, program in generated.passes:
            logs.debug(f"Graph after {name}:\n{_dot(program, name)}")


def _dot(program: Steps, after: str) -> str:
    return graph.to_dot(program, f"after {after}", settings.get("log_graphs_with_mapper"))


def _with_graph(generated: Generated) -> Generated:
    """Only the text gets the graph, so that watching a kernel never changes its code object."""
    import yaml

    as_dot, as_yaml = map(settings.get, ("serialize_kernel_graph_dot", "serialize_kernel_graph"))
    if not generated.passes:
        if as_dot or as_yaml:
            logs.notice(f"a kernel for {generated.arch} has no Tile IR, so it has no graph")
        return generated
    last, program = generated.passes[-1]
    fields = ""
    if settings.get("save_assembly") if as_dot is None else as_dot:
        fields += ".kernel_graph_dot: |\n" + textwrap.indent(_dot(program, last), "  ")
    if as_yaml:
        fields += yaml.safe_dump({".kernel_graph": graph.to_data(program)}, sort_keys=False)
    block = textwrap.indent(fields, "    ")
    text = re.sub(r"(?m)^(?=    \.symbol:)", lambda _: block, generated.assembly, count=1)
    return replace(generated, assembly=text)


def _write_liveness(generated: Generated, path: str) -> None:
    from rocroller.driver.listing import listing, live_file

    if not lookup(generated.arch).is_amd:
        logs.notice(f"there is no .live file for {generated.arch}: its driver allocates registers")
    elif generated.code_object:
        name, text = generated.contract.name, generated.assembly
        files.write(path, live_file(listing(generated.code_object, name, text, generated.holdings)))
