"""What a traced function leaves to the host: scalars to compute, and guards to check, per call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from rocroller.api.arguments import Argument, Array
from rocroller.api.specs import is_number
from rocroller.command.node import Node, in_order
from rocroller.errors import Error
from rocroller.runtime import formulas
from rocroller.runtime.formulas import Guard


@dataclass(frozen=True)
class HostPart:
    """Most functions leave nothing.

    Attributes:
        scalars: The formula of each of the Command's scalars that is not simply an argument.
        guards: What the function relied on while it was traced.
        broadcast_guards: Those that only a call that broadcasts otherwise than its examples breaks.
        kinds: What each parameter must be, where the Command takes no part of it.
    """

    scalars: Mapping[str, Node] = field(default_factory=dict)
    guards: tuple[Guard, ...] = ()
    broadcast_guards: tuple[Guard, ...] = ()
    kinds: Mapping[int, str] = field(default_factory=dict)

    @cached_property
    def _nodes(self) -> list[Node]:
        tests = [guard.holds for guard in (*self.guards, *self.broadcast_guards)]
        return in_order([*self.scalars.values(), *tests])

    def inputs(self, arguments: Sequence[Argument], names: Sequence[str]) -> dict[Node, Any]:
        """The value of each number and size that the formulas read."""
        for index, kind in self.kinds.items():
            if kind_of(arguments[index]) != kind:
                raise Error(
                    f"{names[index]} must be {kind}, as it was when the kernel was compiled"
                )
        values = {}
        for leaf in formulas.inputs(self._nodes):
            (index, dim), is_size = leaf.source, leaf.op == "size"
            data = arguments[index].get("data")
            if is_size and isinstance(data, Array) and 0 <= dim < len(data.view.shape):
                values[leaf] = data.view.shape[dim]
            elif not is_size and is_number(data):
                values[leaf] = formulas.as_python(data)
            else:
                raise Error(
                    f"{names[index]} is not what the kernel was compiled for; compile another"
                )
        return values

    def computed(self, inputs: Mapping[Node, Any]) -> dict[str, Any]:
        """The scalars' values. Refuses a call that breaks a guard."""
        values = formulas.evaluate(self._nodes, inputs.__getitem__)
        for holds, need in (*self.guards, *self.broadcast_guards):
            if not values[holds]:
                raise Error(f"the kernel needs {need}; compile one for these arguments")
        return {name: values[root] for name, root in self.scalars.items()}

    def to_data(self) -> dict[str, Any]:
        rows, row = formulas.to_rows(self._nodes)
        return {
            "formulas": rows,
            "scalars": {name: row[root] for name, root in self.scalars.items()},
            "guards": [[row[holds], need] for holds, need in self.guards],
            "broadcast_guards": [[row[holds], need] for holds, need in self.broadcast_guards],
            "kinds": list(self.kinds.items()),
        }

    @staticmethod
    def from_data(data: Mapping[str, Any]) -> HostPart:
        at = formulas.from_rows(data["formulas"])
        return HostPart(
            {name: at[row] for name, row in data["scalars"].items()},
            tuple(Guard(at[row], str(need)) for row, need in data["guards"]),
            tuple(Guard(at[row], str(need)) for row, need in data["broadcast_guards"]),
            {int(index): str(kind) for index, kind in data["kinds"]},
        )


def kind_of(parts: Argument) -> str:
    data = parts.get("data")
    if isinstance(data, Array):
        return f"an array of {data.view.dtype} with {len(data.view.shape)} dimensions"
    return "a number" if parts else "None"
