"""A Command's outputs, element by element. Epilogues and elementwise kernels share this."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence

from rocroller.command import Command, Node, Tensor
from rocroller.command.node import in_order
from rocroller.command.tensor import size
from rocroller.hopper import arithmetic, memory
from rocroller.hopper.arithmetic import Value
from rocroller.hopper.memory import Place, Run
from rocroller.hopper.ptx import Operand, Ptx


class Elements:
    """Computes each node once for each place along the axes that it depends on."""

    def __init__(self, ptx: Ptx, command: Command) -> None:
        self._ptx = ptx
        self._axes: dict[Node, list[str]] = {}
        self._order = {value: in_order([value]) for _, value in command.outputs}
        for node in command.nodes:
            own = {"product": "bmn", "index": node.source}.get(node.op, "")
            axes = {*(node.source.axes if node.op == "load" else own)}
            self._axes[node] = sorted(axes.union(*(self._axes[arg] for arg in node.args)))

    def define(self, node: Node, run: Run, values: Iterable[Value]) -> None:
        """Give a leaf the values that were fetched or computed elsewhere."""
        for place, value in zip(run.places(), values, strict=True):
            self._ptx.once(self._key(node, place), lambda value=value: value)  # type: ignore[misc]

    def knows(self, node: Node, place: Place) -> bool:
        return self._ptx.knows(self._key(node, place))

    def load(self, node: Node, run: Run) -> None:
        """Start the loads of a run, in accesses as wide as the tensor allows."""
        tensor = node.source
        for access in run.accesses(tensor):
            if not self.knows(node, access.start):
                words = memory.load(self._ptx, tensor, access, self.is_read(node))
                values = arithmetic.unpack(self._ptx, words, tensor.dtype, access.length)
                self.define(node, access, values)

    def is_read(self, load: Node) -> Operand:
        """Whether a load takes place: BLAS does not read C when beta is 0."""
        if not load.args:
            return 1
        factor = load.args[0]
        name, value = arithmetic.type_name(factor.dtype), str(self.value(factor, {}))
        zero = arithmetic.constant(self._ptx, 0, factor.dtype)
        test = f"setp.neu.{name}" if factor.dtype.kind == "float" else f"setp.ne.{name}"
        return self._ptx.once(
            (test, value), lambda: self._ptx.op(test, value, str(zero), kind="pred")
        )

    def fetched_from(self, load: Node, place: Place) -> Place:
        """Where TMA fetches a matrix's tile. One that must not be read is past the last row."""
        if not load.args:
            return place
        row = self._ptx.index("selp.b32", place["m"], size("m"), self.is_read(load))
        return {**place, "m": row}

    def words(self, node: Node, run: Run) -> list[str]:
        """A run of a node's values, as memory holds them."""
        values = [self.value(node, place) for place in run.places()]
        return arithmetic.pack(self._ptx, values, node.dtype)

    def store(self, tensor: Tensor, node: Node, runs: Sequence[Run]) -> None:
        for run in runs:
            for access in run.accesses(tensor):
                memory.store(self._ptx, tensor, access, self.words(node, access))

    def value(self, root: Node, place: Place) -> Value:
        values: dict[Node, Value] = {}
        for node in self._order.get(root) or in_order([root]):
            values[node] = self._ptx.once(
                self._key(node, place),
                lambda node=node: self._compute(node, place, values),  # type: ignore[misc]
            )
        return values[root]

    def _key(self, node: Node, place: Place) -> Hashable:
        return node, *(place[axis] for axis in self._axes[node])

    def _compute(self, node: Node, place: Place, values: dict[Node, Value]) -> Value:
        ptx = self._ptx
        if node.op == "constant":
            return arithmetic.constant(ptx, node.source, node.dtype)
        if node.op == "scalar":
            return ptx.argument(node.source.bits, node.dtype.name, node.source.name)
        if node.op == "index":
            return ptx.op("mov.b32", place[node.source])
        if node.op == "load":
            words = memory.load(ptx, node.source, Run(place, "", 1), self.is_read(node))
            return arithmetic.unpack(ptx, words, node.dtype, 1)[0]
        return arithmetic.compute(ptx, node, [values[arg] for arg in node.args])
