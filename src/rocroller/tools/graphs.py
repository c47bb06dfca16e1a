"""Finds a kernel's graphs in its saved assembly or in a debug log."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from rocroller import files
from rocroller.driver.dumps import PROGRAM_GRAPH
from rocroller.errors import Error
from rocroller.tools import dot

_GRAPH = re.compile(r"digraph \{.*\n?(?:.*\S.*(?:\n|\Z))*+")  # up to a blank line
_NEXT_KERNEL = re.compile(r"^(?=\[rr/debug\] Generated )", re.MULTILINE)
_PROGRAM_TITLE = 'graph [label="program: '


def from_log(path: str, base: str, pdf: bool, diff: bool) -> Iterator[str]:
    """Writes each graph, and the log without them. Yields the files' names."""
    text, graphs = files.read_text(path), list[str]()
    for found in map(_GRAPH.findall, _NEXT_KERNEL.split(text)):
        passes = [graph for graph in found if _PROGRAM_TITLE not in graph]
        graphs += [graph for graph in found if _PROGRAM_TITLE in graph]
        graphs += dot.with_diffs(passes, [path] * len(passes)) if diff else passes
    if not graphs:
        raise Error(f"{path} has no graph; log one with ROCROLLER_LOG_LEVEL=Debug")
    yield from dot.write_series(graphs, base, pdf)
    yield _write(f"{base}_clean.log", _GRAPH.sub("", text))


def from_assembly(path: str, base: str, pdf: bool) -> Iterator[str]:
    """Writes the graphs in a saved kernel's text, and the text without comments or metadata.

    The last stage goes to `base`: the steps if the kernel has any, and else its program.
    """
    lines = files.read_text(path).split("\n")
    code, kernel = _split(lines, path) if ".amdgpu_metadata" in "".join(lines) else (lines, {})
    program = "".join(
        f"{line.removeprefix(PROGRAM_GRAPH)}\n" for line in lines if line.startswith(PROGRAM_GRAPH)
    )
    found = [
        graph
        for graph in (kernel.get(".kernel_graph_dot"), program)
        if graph and isinstance(graph, str)
    ]
    if (data := kernel.get(".kernel_graph")) is None and not found:
        raise Error(f"{path} has no graph; generate it with ROCROLLER_SAVE_ASSEMBLY=1")
    for graph, name in zip(found, (base, f"{base}_program"), strict=False):
        dot.nodes(graph, path)
        yield from dot.write(graph, name, pdf)
    if data is not None:
        yield _write(f"{base}.yaml", yaml.safe_dump(data, sort_keys=False))
    bare = (re.split(";|//", line, maxsplit=1)[0].rstrip() for line in code)
    normalized = "".join(f"{line}\n" for line in bare if line and "amdgpu_metadata" not in line)
    yield _write(str(Path(base).with_name(f"{Path(path).stem}_normalized.s")), normalized)


def _split(lines: list[str], path: str) -> tuple[list[str], dict[str, Any]]:
    """The lines outside the metadata, and the metadata of the first kernel."""
    try:
        trimmed = [line.rstrip() for line in lines]
        start = trimmed.index("---")
        end = trimmed.index("...", start)
        metadata = files.parse_yaml("\n".join(trimmed[start:end]).replace("!str ", "") + "\n", path)
        return lines[:start] + lines[end + 1 :], {**metadata["amdhsa.kernels"][0]}
    except (ValueError, LookupError, TypeError):
        raise Error(f"{path} has no kernel's metadata; give a saved .s or a debug .log") from None


def _write(path: str, text: str) -> str:
    files.write(path, text)
    return path
