"""Graphs in DOT: their nodes, what changed from one to the next, and their PDFs."""

from __future__ import annotations

import re
import shutil
import subprocess
from collections.abc import Iterator, Sequence

from rocroller import files, logs
from rocroller.errors import Error

MAX_GRAPHS, MAX_GRAPH_BYTES, LAYOUT_SECONDS = 10_000, 2**23, 120

_TOKEN = re.compile(
    r"""(?P<skipped>\s+|//.*|^\#.*|/\*(?s:.*?)\*/)
    |"(?:[^"\\]|\\(?s:.))*+"|->|--|-?[\w.]+|(?P<unclosed>"|/\*)|.""",
    re.VERBOSE | re.MULTILINE,
)
_KEYWORDS = ("strict", "digraph", "graph", "subgraph", "node", "edge")
_MARK = " // diff"  # ends each line that a diff adds, so that the next diff can drop it
_STYLES = {
    "the next step removes": 'style=filled, color=red, fillcolor="#ffb0b0"',
    "this step added": 'style=filled, color=blue, fillcolor="#b0ccff"',
    "added, then removed": 'style=filled, color=yellow, fillcolor="#fff080"',
    "this step changed": "penwidth=2.5",
}


def nodes(graph: str, origin: str) -> dict[str, str]:
    """Each node's last list of attributes, by its name in quotes."""
    if len(graph) > MAX_GRAPH_BYTES:
        raise Error(f"{origin} has a graph of over {MAX_GRAPH_BYTES >> 20} MiB, which is the limit")
    try:
        words = list(_words(graph))
        opens = words[0].lower() in _KEYWORDS[:3] and words[-1] == "}"
        if not opens or words.count("{") != words.count("}"):
            raise ValueError
    except (ValueError, IndexError):
        raise Error(f"{origin} is not a whole graph in DOT; write it again") from None
    found: dict[str, str] = {}
    for before, word, after in zip(words, words[1:], words[2:], strict=False):
        is_name = re.match(r'-?[\w."]', word) and word.lower() not in _KEYWORDS
        if is_name and before.lower() not in ("=", ":", *_KEYWORDS[1:4]) and after != "=":
            name = word if word[0] == '"' else f'"{word}"'
            is_described = after[0] == "[" and before not in ("->", "--")
            found[name] = after if is_described else found.get(name, "")
    return found


def with_diffs(graphs: Sequence[str], origins: Sequence[str]) -> list[str]:
    """Each graph with its nodes coloured by what the graphs before and after it have."""
    plain = [re.sub(f"(?m)^.*{_MARK}\n", "", graph) for graph in graphs]
    known = list(map(nodes, plain, origins))
    earlier, later = known[:1] + known[:-1], known[1:] + known[-1:]
    return list(map(_coloured, plain, earlier, known, later))


def write(graph: str, base: str, pdf: bool) -> list[str]:
    """Writes `base`.dot, and `base`.pdf if that is wanted and Graphviz is there."""
    files.write(f"{base}.dot", graph)
    program = shutil.which("dot")
    if pdf and not program:
        logs.notice("Graphviz's `dot` is not on PATH, so there is no PDF; install graphviz for one")
    if not (pdf and program):
        return [f"{base}.dot"]
    try:
        command = [program, "-Tpdf"]
        done = subprocess.run(
            command, input=graph.encode(), capture_output=True, timeout=LAYOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise Error(f"Graphviz needs over {LAYOUT_SECONDS} s for {base}.dot; use -d") from None
    if done.returncode:
        raise Error(f"Graphviz cannot draw {base}.dot: {done.stderr.decode(errors='replace'):.200}")
    files.write(f"{base}.pdf", done.stdout)
    return [f"{base}.dot", f"{base}.pdf"]


def write_series(graphs: Sequence[str], base: str, pdf: bool) -> Iterator[str]:
    if len(graphs) > MAX_GRAPHS:
        raise Error(f"there are {len(graphs):,} graphs; the limit is {MAX_GRAPHS:,}")
    for number, graph in enumerate(graphs):
        yield from write(graph, f"{base}_{number:04}", pdf)


def _words(graph: str) -> Iterator[str]:
    """The tokens, with a list of attributes or an HTML label as one."""
    group: list[str] = []
    depth = 0
    for token in _TOKEN.finditer(graph):
        if token["unclosed"]:
            raise ValueError
        if not token["skipped"]:
            if token[0] in ("[", "<"):
                depth += 1
            elif token[0] in ("]", ">"):
                depth -= 1
            group.append(token[0])
            if depth <= 0:
                yield " ".join(group)
                group, depth = [], 0
    if group:
        raise ValueError


def _coloured(
    graph: str, before: dict[str, str], now: dict[str, str], after: dict[str, str]
) -> str:
    goes, added, both, changed = _STYLES
    marks = []
    for name, attributes in now.items():
        if name not in before:
            marks.append((name, added if name in after else both))
        elif name not in after:
            marks.append((name, goes))
        if before.get(name, attributes) != attributes:
            marks.append((name, changed))
    used = {meaning for _, meaning in marks}
    key = [(f'"key: {meaning}"', meaning) for meaning in _STYLES if meaning in used]
    lines = "".join(f"{name} [{_STYLES[meaning]}]{_MARK}\n" for name, meaning in marks + key)
    end = max(token.start() for token in _TOKEN.finditer(graph) if token[0] == "}")
    return f"{graph[:end].rstrip()}\n{lines}{graph[end:]}"
