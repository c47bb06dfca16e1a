"""A flame graph of one call, from a trace of every Python function that it enters."""

from __future__ import annotations

import gc
import sys
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from rocroller.tools import html
from rocroller.tools.html import Html, tag

_LEAST_SHARE, _MOST_DEPTH = 0.003, 60


@dataclass(slots=True)
class _Call:
    module: str
    name: str
    nanoseconds: int = 0
    count: int = 0
    inner: dict[Any, _Call] = field(default_factory=dict)


def of(work: Callable[[], object]) -> Html:
    root = _Call("", "")
    stack = [(root, 0)]

    def on_event(frame: FrameType, event: str, argument: Any) -> None:
        if event == "call":
            known, code = stack[-1][0].inner, frame.f_code
            if code not in known:
                known[code] = _Call(str(frame.f_globals.get("__name__")), code.co_qualname)
            stack.append((known[code], time.perf_counter_ns()))
        elif event == "return":
            call, start = stack.pop()
            call.nanoseconds += time.perf_counter_ns() - start
            call.count += 1

    before = sys.getprofile()
    gc.disable()  # a collection would be charged to whichever function it interrupts
    sys.setprofile(on_event)
    try:
        work()
    finally:
        sys.setprofile(before)
        gc.enable()
    root.nanoseconds = sum(call.nanoseconds for call in root.inner.values())
    legend = (
        f"{root.nanoseconds / 1e6:.0f} ms, measured under a tracer that slows small functions "
        "most. A function's callees lie below it, and each module has a colour."
    )
    return html.join(html.note(legend), _callees(root, root.nanoseconds, 0))


def _callees(caller: _Call, total: int, depth: int) -> Html:
    boxes = []
    for call in sorted(caller.inner.values(), key=lambda call: -call.nanoseconds):
        if call.nanoseconds >= total * _LEAST_SHARE and depth < _MOST_DEPTH:
            share = call.nanoseconds / total
            hint = f"{call.module}.{call.name}: {share:.1%}, {call.count} call(s)"
            colour = f"background:hsl({zlib.crc32(call.module.encode()) % 360} 70% 82%)"
            bar = tag("span", call.name, title=hint, style=colour)
            width = f"width:{call.nanoseconds / caller.nanoseconds:.2%}"
            boxes.append(tag("div", bar, _callees(call, total, depth + 1), style=width))
    return tag("div", boxes, class_="flame")
