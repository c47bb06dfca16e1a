"""The formulas of a traced function, as the part of an exported header that computes them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rocroller.command import Node, Scalar
from rocroller.runtime import formulas
from rocroller.runtime.formulas import Guard

C_TYPES = {"f32": "float", "f64": "double", "i32": "int32_t", "u32": "uint32_t", "e8m0": "uint8_t"}


class CFormulas(NamedTuple):
    """`axes` has the Command's axis for each size that is one. Other sizes get a field."""

    scalars: Mapping[Scalar, Node] = {}
    guards: Sequence[Guard] = ()
    names: Sequence[str] = ()
    axes: Mapping[Node, str] = {}

    @property
    def fields(self) -> dict[Node, tuple[str, str]]:
        """The C type and name of each field that the formulas add to the arguments."""
        found = {}
        for leaf in formulas.inputs([*self.scalars.values(), *(g.holds for g in self.guards)]):
            name, detail = self.names[leaf.source[0]], leaf.source[1]
            if leaf.op == "parameter":
                found[leaf] = ("double" if detail else "int64_t", f"{name}_value")
            elif leaf not in self.axes:
                found[leaf] = ("int64_t", f"{name}_shape_{detail}")
        return found

    def needs(self) -> list[Guard]:
        """The guards, with those that Python checks as it reads the arguments."""
        sizes = [(leaf, name) for leaf, (_, name) in self.fields.items() if leaf.op == "size"]
        needs = [Guard(formulas.within(x, 1, 2**62), f"{name} to be set") for x, name in sizes]
        for scalar, root in self.scalars.items():
            if scalar.dtype.kind != "float":
                limits = np.iinfo(scalar.dtype.numpy)
                holds = formulas.within(root, limits.min, limits.max)
                needs.append(Guard(holds, f"{scalar.name} to fit {scalar.dtype}"))
        return [*needs, *self.guards]

    def function(self, prefix: str, name: str, root: Node, c_type: str) -> str:
        """A function of the arguments that gives the bits of `root` as a `c_type`."""
        leaves = {leaf: ("int64_t", f"args->{axis}") for leaf, axis in self.axes.items()}
        leaves |= {leaf: (type_, f"args->{field}") for leaf, (type_, field) in self.fields.items()}
        lines, variables = formulas.in_c([root], leaves)
        lines += [] if formulas.inputs([root]) else ["(void)args;"]
        lines.append(f"const {c_type} value = ({c_type}){variables[root]};")
        lines.append(f"return {prefix}_bits(&value, sizeof value);")
        body = "".join(f"    {line}\n" for line in lines)
        return f"static inline int64_t {prefix}_{name}(const {prefix}_args* args) {{\n{body}}}\n\n"
