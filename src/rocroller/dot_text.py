"""Writing graphs in DOT.

Each node and edge has a line of its own, and no line has a `;`, which the assembler would take for
a comment.
"""

from collections.abc import Iterable


def digraph(title: str, lines: Iterable[str]) -> str:
    styles = [
        f'graph [label={_quoted(title)}, labelloc=t, fontname="Helvetica", ranksep=0.22]',
        'node [shape=box, fontname="Helvetica", fontsize=11, height=0.3]',
        "edge [arrowsize=0.6]",
    ]
    return "\n".join(["digraph {", *styles, *lines, "}"]) + "\n"


def cluster(name: str, label: str, lines: Iterable[str]) -> list[str]:
    head = [f"subgraph cluster{name} {{", f"graph [label={_quoted(label)}, color=gray]"]
    return [*head, *lines, "}"]


def box(name: str, label: str, style: str = "") -> str:
    return f"{_quoted(name)} [label={_quoted(label)}{style and ', '}{style}]"


def edge(source: str, end: str, style: str = "") -> str:
    return f"{_quoted(source)} -> {_quoted(end)}" + (f" [{style}]" if style else "")


def _quoted(text: str) -> str:
    """Graphviz takes a name that opens with % for one of its own, so a space goes before it."""
    escaped = text.replace("\\", "\\\\").replace('"', '\\"')
    return f'" {escaped}"' if text.startswith("%") else f'"{escaped}"'
