"""What a Command computes, in NumPy."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from rocroller.command.command import Command
from rocroller.command.expand import FUNCTIONS, expand
from rocroller.command.groups import Groups
from rocroller.command.node import Node, identity, in_order, stored
from rocroller.command.product import Operand, Product
from rocroller.command.tensor import TABLE, Scalar, Tensor, axis_of
from rocroller.dtypes import DType, bool_, e5m3, e5m3_values, f32, f64, xf32
from rocroller.errors import Error


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


_erfc = np.vectorize(math.erfc, otypes=[float])

_OPERATIONS: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "rounded_div": np.divide,
    "fma": lambda a, b, c: a * b + c,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "fmax": np.fmax,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "neg": np.negative,
    "abs": np.abs,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shl": lambda a, count: a << (count & 31),
    "shr": lambda a, count: a >> (count & 31),
    "rcp": np.reciprocal,
    "exp2": np.exp2,
    "log2": np.log2,
    "sqrt": np.sqrt,
    "double_sqrt": np.sqrt,
    "floor": np.floor,
    "rint": np.rint,
    "select": np.where,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "binary_log": np.log2,
    "power": np.float_power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "round": np.rint,
    "sin": np.sin,
    "cos": np.cos,
    "erf": np.vectorize(math.erf, otypes=[float]),
    "tanh": np.tanh,
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: x * _erfc(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
    "floor_divide": np.floor_divide,
    "remainder": np.remainder,
}


def reference(
    command: Command,
    values: Mapping[str, Any],
    sizes: Mapping[str, int] | None = None,
    rounded: bool = True,
) -> dict[str, np.ndarray]:
    """The outputs, by name, for the input tensors and scalars in `values`.

    A tensor is an array of its elements in the order of its axes, neither packed nor shuffled.
    `sizes` gives any extent that no input has. Each operation is done in float64 and rounded to its
    type; without `rounded`, floats stay float64 to the end. A scattered output starts as a copy of
    its array in `values`, or else as zeros.
    """
    extents = {
        name: extent
        for tensor in command.tensors
        if values.get(tensor.name) is not None
        for name, extent in zip(tensor.sizes, np.shape(values[tensor.name]), strict=True)
        if command.block(tensor, axis_of(name)) == 1
    } | dict(sizes or {})
    evaluation = _Evaluation(command.axes, extents, values)
    if command.groups:
        evaluation = _GroupedEvaluation(command.groups, command.axes, extents, values)
    roots = [root for _, value in command.outputs for root in stored(value)]
    results = dict(zip(roots, evaluation.of_graphs(roots, rounded), strict=True))

    def elements(out: Tensor, root: Node) -> np.ndarray:
        names = [name for name in out.sizes if axis_of(name) != TABLE]
        shape = [extents[axis] if axis in out.axes else 1 for axis in command.axes]
        whole = np.broadcast_to(results[root], shape).reshape(shape[: len(names)])
        own = tuple(slice(0, extents[x], command.block(out, axis_of(x))) for x in names)
        return np.array(whole[own])

    outputs = {}
    for out, value in command.outputs:
        result, *positions = (elements(out, root) for root in stored(value))
        if positions:
            slots = np.arange(extents[out.sizes[-1]])
            before = np.asarray(values.get(out.name, 0), result.dtype)
            result = np.where(positions[0][..., None] == slots, result[..., None], before)
        outputs[out.name] = result
    return outputs


def operate(node: Node, *args: np.ndarray) -> np.ndarray:
    """A constant, or an operation on single elements. Floats are computed in f64, and left so."""
    if node.op == "constant":
        return np.array(node.source, f"u{node.dtype.numpy.itemsize}").view(node.dtype.numpy)
    if node.op == "bitcast":
        return cast(args[0], node.args[0].dtype).view(node.dtype.numpy)
    if node.op == "word":
        return (args[0] >> 32 * node.source).astype(np.int32)
    wide = [widened(value, arg.dtype) for value, arg in zip(args, node.args, strict=True)]
    if node.op in ("convert", "encode"):
        return wide[0].astype(np.float64) if node.dtype.kind == "float" else wide[0]
    if node.op == "fma" and all(arg.dtype == np.float32 for arg in args):
        return _sum_rounded_to_odd(wide[0] * wide[1], wide[2])
    return np.asarray(_OPERATIONS[node.op](*wide))


def _sum_rounded_to_odd(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """An f64 that rounds on to f32 just as the exact sum would."""
    total = np.asarray(a + b)
    share = total - a
    lost = (a - (total - share)) + (b - share)
    is_even_and_inexact = (total.view(np.int64) % 2 == 0) & (np.abs(lost) > 0)
    return np.where(is_even_and_inexact, np.nextafter(total, lost * np.inf), total)


def reduced(op: str, values: np.ndarray, dtype: DType, axis: int) -> np.ndarray:
    """One of the REDUCTIONS along an axis, which stays with an extent of 1."""
    function: Any = _OPERATIONS[op]
    wide, first = widened(values, dtype), operate(identity(op, dtype))
    return np.asarray(function.reduce(wide, axis, wide.dtype, keepdims=True, initial=first))


def reduced_in_blocks(op: str, values: np.ndarray, dtype: DType, axis: int, block: int) -> Any:
    """The same for each block along the axis. Every element gets its block's result."""
    function: Any = _OPERATIONS[op]
    wide, positions = widened(values, dtype), np.arange(values.shape[axis])
    return function.reduceat(wide, positions[::block], axis, wide.dtype).take(
        positions // block, axis
    )


def widened(values: np.ndarray, dtype: DType) -> np.ndarray:
    return np.asarray(values, f64.numpy if dtype.kind == "float" else None)


def cast(values: Any, dtype: DType) -> np.ndarray:
    """`values` as `dtype`, by a kernel's rules: see `node.convert`."""
    values = np.asarray(values)
    if dtype is xf32:
        dropped = f32.mantissa - xf32.mantissa
        return (cast(values, f32).view(np.uint32) >> dropped << dropped).view(np.float32)
    if values.dtype == dtype.numpy or dtype is bool_:
        return values.astype(dtype.numpy, copy=False)
    if dtype is e5m3:
        known = e5m3_values()[:-1]
        return np.searchsorted((known[1:] + known[:-1]) / 2, values).astype(np.uint8)
    if dtype.kind == "float" and dtype.bits <= 8:
        import ml_dtypes

        largest = float(ml_dtypes.finfo(dtype.numpy).max)
        values = np.clip(values.astype(np.float64), -largest, largest)
    elif dtype.kind != "float" and values.dtype.kind not in "iub":
        limits = np.iinfo(dtype.wide.numpy)
        whole = np.clip(np.nan_to_num(values.astype(np.float64)), limits.min, limits.max)
        values = whole.astype(dtype.wide.numpy)
    with np.errstate(all="ignore"):
        return np.asarray(values).astype(dtype.numpy)


def operand_values(operand: Operand, values: Mapping[str, Any]) -> np.ndarray:
    """One side of a product as float64 [..., rows, k], with its scales applied."""
    elements = np.asarray(values[operand.tensor.name]).astype(np.float64)
    if isinstance(operand.scale, Scalar):
        return elements * float(values[operand.scale.name])
    rows, depth = map(np.floor_divide, map(np.arange, elements.shape[-2:]), operand.block)

    def spread(tensor: Tensor) -> np.ndarray:
        blocks = np.asarray(values[tensor.name]).view(tensor.dtype.numpy)
        blocks = e5m3_values()[blocks] if tensor.dtype is e5m3 else blocks
        return blocks.astype(np.float64)[..., rows[:, None], depth]

    if operand.zero:
        elements = (elements - spread(operand.zero)).astype(np.float32)  # as in a kernel
    return elements * spread(operand.scale) if operand.scale else elements


def multiplied_values(product: Product, operand: Operand, values: Mapping[str, Any]) -> np.ndarray:
    """The same, but weights are rounded as a kernel dequantises them, and xf32 is cut short."""
    exact = operand_values(operand, values)
    dtype = xf32 if product.in_xf32 else product.dequantised(operand)
    return cast(cast(exact, f32), dtype).astype(np.float64) if dtype else exact


class _Evaluation:
    """Evaluates one node, as an array that broadcasts against the outputs."""

    def __init__(
        self, axes: tuple[str, ...], extents: Mapping[str, int], values: Mapping[str, Any]
    ) -> None:
        self.axes, self.extents, self.values = axes, extents, values

    def of_graphs(self, graphs: Iterable[Node], rounded: bool) -> list[np.ndarray]:
        roots = expand(graphs, FUNCTIONS.keys() - _OPERATIONS.keys())
        results: dict[Node, np.ndarray] = {}
        with np.errstate(all="ignore"):
            for node in in_order(roots):
                result = self._of(node, *(results[arg] for arg in node.args))
                if rounded or node.dtype.kind != "float":
                    result = cast(result, node.dtype)
                results[node] = result
        return [results[root] for root in roots]

    def _of(self, node: Node, *args: np.ndarray) -> np.ndarray:
        if node.op == "load":
            if args and args[0] == 0:
                return np.zeros((), node.dtype.numpy)
            return self._spread(self._padded(node.source), node.source.axes)
        if node.op == "gather":
            return self._gathered(node.source, *args)
        if node.op == "scalar":
            return cast(self.values[node.source.name], node.dtype)
        if node.op == "index":
            if node.source not in self.axes:
                return np.zeros((), np.uint32)
            return self._spread(np.arange(self.extents[node.source]), (node.source,))
        if node.op == "product":
            return self._product(node.source)
        if node.op in ("reduce", "reduce_blocks"):
            rows = np.broadcast_to(args[0], (*args[0].shape[:-1], self.extents["n"]))
            if node.op == "reduce":
                return reduced(node.source, rows, node.dtype, -1)
            return reduced_in_blocks(node.source.op, rows, node.dtype, -1, node.source.block)
        return operate(node, *args)

    def _product(self, product: Product) -> np.ndarray:
        a, b = (multiplied_values(product, side, self.values) for side in (product.a, product.b))
        sums = self._sums(a, np.swapaxes(b, -1, -2))
        return sums if product.dtype.kind == "float" else sums.astype(np.int64)

    def _sums(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.asarray(a @ b)

    def _gathered(self, table: Tensor, positions: np.ndarray) -> np.ndarray:
        rows = self._padded(table)
        count = rows.shape[-1]
        with_zeros = np.concatenate([rows, np.zeros((*rows.shape[:-1], 1), rows.dtype)], -1)
        own = [self._spread(np.arange(self.extents[a]), (a,)) for a in table.axes if a != TABLE]
        return with_zeros[
            (*own, np.where((positions >= 0) & (positions < count), positions, count))
        ]

    def _padded(self, tensor: Tensor) -> np.ndarray:
        """With zeros where it has a size of its own, and ends early."""
        array = np.asarray(self.values[tensor.name])
        if tensor.sizes == tensor.axes:
            return array
        own = dict(zip(tensor.axes, array.shape, strict=True))
        shape = [own[axis] if axis == TABLE else self.extents[axis] for axis in tensor.axes]
        if any(extent > most for extent, most in zip(array.shape, shape, strict=True)):
            raise Error(f"{tensor.name} has shape {array.shape}, and may not exceed {(*shape,)}")
        padded = np.zeros(shape, array.dtype)
        padded[tuple(map(slice, array.shape))] = array
        return padded

    def _spread(self, array: Any, axes: tuple[str, ...]) -> np.ndarray:
        return np.asarray(array)[
            tuple(slice(None) if a in axes else None for a in self.axes) or ...
        ]


class _GroupedEvaluation(_Evaluation):
    """The ends must not fall. Rows after the last group are given, whether it fills them or not."""

    def __init__(self, groups: Groups, *others: Any) -> None:
        super().__init__(*others)
        self._groups, rows = groups, np.arange(self.extents["m"])
        self._owners = np.searchsorted(self.values[groups.ends.name], rows, "right")

    def _sums(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        if self._groups.rows:
            (positions,) = self.of_graphs([self._groups.rows], True)
            a = _taken(a, np.broadcast_to(positions, (len(self._owners), 1))[:, 0])
        sums = np.zeros((len(a), b.shape[-1]))
        for group in np.unique(self._owners[self._owners < len(b)]):
            sums[self._owners == group] = a[self._owners == group] @ b[group]
        return sums

    def _spread(self, array: Any, axes: tuple[str, ...]) -> np.ndarray:
        if "b" in axes:
            array, axes = _taken(np.asarray(array), self._owners), ("m", *axes[1:])
        return super()._spread(array, axes)


def _taken(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """With zeros for those that it lacks."""
    padded = np.concatenate([array, np.zeros((1, *array.shape[1:]), array.dtype)])
    return padded[np.where((rows >= 0) & (rows < len(array)), rows, len(array))]
