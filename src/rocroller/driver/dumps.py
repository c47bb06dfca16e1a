"""What the settings ask to see of a generation: graphs, the assembly and register liveness."""

from __future__ import annotations

import re
import textwrap
from dataclasses import replace
from typing import Any

from rocroller import files, logs, settings
from rocroller.command import serialize
from rocroller.generated import Generated
from rocroller.kernels import program_for
from rocroller.program import graph, listing
from rocroller.target import lookup

PROGRAM_GRAPH = "// program graph: "  # opens each of its lines, in assembly and in PTX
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
    program = program_for(generated.command, generated.solution.tile)
    logs.debug(f"Program:\n{listing.listing(program)}")
    if settings.get("log_graphs"):
        logs.debug(f"Graph of the program:\n{graph.to_dot(program)}")
        for name, steps in generated.passes:
            logs.debug(f"Graph after {name}:\n{_steps_dot(steps, name)}")


def _steps_dot(steps: Any, after: str) -> str:
    from rocroller.amd.graph import to_dot

    return to_dot(steps, f"after {after}", settings.get("log_graphs_with_mapper"))


def _with_graph(generated: Generated) -> Generated:
    """Only the text gets the graphs, so that watching a kernel never changes its code object."""
    import yaml

    as_dot, as_yaml = map(settings.get, ("serialize_kernel_graph_dot", "serialize_kernel_graph"))
    as_dot = settings.get("save_assembly") if as_dot is None else as_dot
    program, fields = program_for(generated.command, generated.solution.tile), ""
    # The assembler takes // for a comment, even inside the metadata.
    data: dict[str, Any] = {"program": listing.listing(program).replace("//", "div").splitlines()}
    if generated.passes:
        from rocroller.amd.graph import to_data

        last, steps = generated.passes[-1]
        data |= to_data(steps)
        if as_dot:
            fields += ".kernel_graph_dot: |\n" + textwrap.indent(_steps_dot(steps, last), "  ")
    if as_yaml and not lookup(generated.arch).is_amd:
        logs.notice(f"a kernel for {generated.arch} has no metadata to hold its graph as YAML")
    elif as_yaml:
        fields += yaml.safe_dump({".kernel_graph": data}, sort_keys=False, width=2**20)
    block = textwrap.indent(fields, "    ")
    text = re.sub(r"(?m)^(?=    \.symbol:)", lambda _: block, generated.assembly, count=1)
    if as_dot:
        text += textwrap.indent(graph.to_dot(program), PROGRAM_GRAPH)
    return replace(generated, assembly=text)


def _write_liveness(generated: Generated, path: str) -> None:
    from rocroller.driver.listing import listing as code_listing
    from rocroller.driver.listing import live_file

    if not lookup(generated.arch).is_amd:
        logs.notice(f"there is no .live file for {generated.arch}: its driver allocates registers")
    elif generated.code_object:
        name, text = generated.contract.name, generated.assembly
        files.write(
            path, live_file(code_listing(generated.code_object, name, text, generated.holdings))
        )
