"""The activations of experts that a graph can name by text, and that have a backward pass."""

from __future__ import annotations

import ast
import functools
from typing import Any, NamedTuple

from rocroller.api.language.functions import clip, minimum, where
from rocroller.api.linear import ACTIVATIONS
from rocroller.api.slopes import SLOPES


class Gating(NamedTuple):
    """`f(alpha * gate) / alpha * (up + offset)`, for the activation f of that name.

    gpt-oss has `Gating("silu", 7.0, alpha=1.702, offset=1.0)`.

    Attributes:
        limit: Of up's magnitude, and of the gate from above.
        limits_result: Whether the gate is limited after f, rather than before it.
    """

    name: str
    limit: float | None = None
    limits_result: bool = False
    alpha: float = 1.0
    offset: float = 0.0

    @property
    def text(self) -> str:
        return self.name if self == Gating(self.name) else repr(tuple(self))

    def __call__(self, gate: Any, up: Any) -> Any:
        return self._of_gate(gate) * self._of_up(up)

    def slopes(self, gate: Any, up: Any) -> tuple[Any, Any]:
        """The derivatives by the gate and by up."""
        by_gate, by_up = SLOPES[self.name](gate * self.alpha) * self._of_up(up), self._of_gate(gate)
        if self.limit is None:
            return by_gate, by_up
        limited = self._activated(gate) if self.limits_result else gate
        return where(limited > self.limit, 0.0, by_gate), where(abs(up) > self.limit, 0.0, by_up)

    def _of_gate(self, gate: Any) -> Any:
        if self.limit is None:
            return self._activated(gate)
        if self.limits_result:
            return minimum(self._activated(gate), self.limit)
        return self._activated(minimum(gate, self.limit))

    def _activated(self, gate: Any) -> Any:
        function = ACTIVATIONS[self.name]
        return function(gate) if self.alpha == 1 else function(gate * self.alpha) * (1 / self.alpha)

    def _of_up(self, up: Any) -> Any:
        limited = up if self.limit is None else clip(up, -self.limit, self.limit)
        return limited + self.offset if self.offset else limited


def is_gating(text: str) -> bool:
    """As against the name by which a graph refers to a user's function."""
    return text in ACTIVATIONS or text.startswith("(")


@functools.cache
def gating_of(text: str) -> Gating:
    return Gating(text) if text in ACTIVATIONS else Gating(*ast.literal_eval(text))
