"""Pages that need nothing but themselves. All text is escaped unless it is already `Html`."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from html import escape
from importlib import resources
from typing import Any

_NOTHING_FROM_OUTSIDE = (
    "default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'unsafe-inline'"
)


class Html(str):
    """Markup, as opposed to text."""


def join(*children: Any) -> Html:
    """Each child is text, Html, None, or an iterable of those."""
    return Html("".join(map(_markup, children)))


def tag(name: str, /, *children: Any, **attributes: Any) -> Html:
    """In an attribute's name `_` stands for `-`, and is dropped from the end: `class_`."""
    spelled = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_escaped(value)}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Html(f"<{name}{spelled}>{join(*children)}</{name}>")


def table(head: Sequence[Any], rows: Iterable[Sequence[Any]], **attributes: Any) -> Html:
    heading = tag("tr", (tag("th", cell) for cell in head)) if head else None
    body = (tag("tr", (tag("td", cell) for cell in row)) for row in rows)
    return tag("table", heading, body, **attributes)


def section(title: str, *children: Any) -> Html:
    return tag("section", tag("h2", title), *children, id=anchor(title))


def anchor(title: str) -> str:
    return title.lower().replace(" ", "-")


def note(text: str) -> Html:
    return tag("p", text, class_="note")


def widget(kind: str, data: Any) -> Html:
    """A place that page.js fills from `data`, with its function named `kind`."""
    return tag("div", data_widget=kind, data_json=json.dumps(data, separators=(",", ":")))


def page(title: str, *body: Any, script: bool = True) -> str:
    head = [
        Html('<meta charset="utf-8"><meta name="viewport" content="width=device-width">'),
        Html(f'<meta http-equiv="Content-Security-Policy" content="{_NOTHING_FROM_OUTSIDE}">'),
        tag("title", title),
        tag("style", _asset("page.css")),
    ]
    ending = tag("script", _asset("page.js")) if script else None
    content = tag("body", tag("h1", title), *body, ending)
    return f"<!doctype html>\n{tag('html', tag('head', head), content, lang='en')}\n"


def _markup(child: Any) -> str:
    if child is None or isinstance(child, Html):
        return child or ""
    if isinstance(child, Iterable) and not isinstance(child, str):
        return join(*child)
    return _escaped(child)


def _escaped(value: Any) -> str:
    return escape(str(value).encode(errors="replace").decode())  # a file's name may not be UTF-8


def _asset(name: str) -> Html:
    return Html(resources.files(__package__).joinpath(name).read_text(encoding="utf-8"))
