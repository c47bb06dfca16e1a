"""A Command as plain data, as YAML, and as a listing for people."""

from __future__ import annotations

import math
from collections.abc import Mapping
from types import UnionType
from typing import TYPE_CHECKING, Any, get_args, get_origin

import numpy as np

from rocroller import dtypes
from rocroller.command import node
from rocroller.command.expand import FUNCTIONS, call
from rocroller.command.groups import Groups
from rocroller.command.node import Node
from rocroller.command.product import MX_BLOCK, Operand
from rocroller.command.tensor import Blocking, Scalar, Tensor, axis_of
from rocroller.dtypes import f32, i32
from rocroller.errors import Error
from rocroller.formats import Format

if TYPE_CHECKING:
    from rocroller.command import AnyCommand

FORMAT = Format()
MAX_YAML_BYTES = 2**20
_MAX_BLOCK = 2**16
_XF32_PRODUCT = "xf32_product"
_PRODUCTS = ("product", _XF32_PRODUCT)
_ONLY_IN_COMMANDS = ("scatter", "load", *_PRODUCTS, "reduce", "reduce_blocks", "encode")


def to_data(command: AnyCommand) -> dict[str, Any]:
    """Lists, dicts, strings and ints. Each operation names its operands by their row."""
    rows = {each: row for row, each in enumerate(command.nodes)}
    data = {
        "format": FORMAT.version,
        "arguments": [_argument_data(argument) for argument in command.arguments],
        "operations": [_node_data(each, rows) for each in command.nodes],
    }
    if hasattr(command, "stated"):
        return data | {command.kind: {k: _field_data(x, rows) for k, x in command.stated.items()}}
    if command.groups:
        data["groups"] = {k: _field_data(x, rows) for k, x in vars(command.groups).items()}
    return data | {"outputs": [{"name": x.name, "value": rows[y]} for x, y in command.outputs]}


def outputs_from(data: Mapping[str, Any]) -> tuple[tuple[tuple[Tensor, Node], ...], Groups | None]:
    """Those of what `to_data` gives, and its groups. Each operation is checked as it is built."""
    arguments, nodes = _graph(data, _node)
    outputs = tuple((arguments[out["name"]], nodes[out["value"]]) for out in data["outputs"])
    if not (groups := data.get("groups")):
        return outputs, None
    rows = None if groups["rows"] is None else nodes[groups["rows"]]
    return outputs, Groups(arguments[groups["ends"]], rows, bool(groups["fills"]))


def kind_of(data: Mapping[str, Any]) -> str | None:
    """The Family under whose name `data` has its fields. A Command has outputs instead."""
    others = (key for key in data if key not in ("format", "arguments", "operations", "groups"))
    return None if "outputs" in data else next(others, None)


def stated_from(data: Mapping[str, Any], kind: str, types: Mapping[str, Any]) -> dict[str, Any]:
    """A Family's `stated` fields, each of which must have its type."""
    arguments, nodes = _graph(data, _family_node)

    def field(value: Any, declared: Any) -> Any:
        type_ = get_args(declared)[0] if isinstance(declared, UnionType) else declared
        if get_origin(type_) is tuple:
            return tuple(field(each, get_args(type_)[0]) for each in value)
        found = nodes[value] if type_ is Node else arguments.get(value, value)
        if not isinstance(found, type_):
            raise TypeError(found)
        return found

    return {name: field(value, types[name]) for name, value in data[kind].items()}


def to_yaml(command: AnyCommand) -> str:
    import yaml

    return yaml.safe_dump(to_data(command), default_flow_style=None, sort_keys=False, width=100)


def listing(command: AnyCommand) -> str:
    """One line for each operation and each output."""
    names = {each: f"%{row}" for row, each in enumerate(command.nodes)}
    lines = []
    for each, name in names.items():
        operands = [*_leaf_text(each), *(names[arg] for arg in each.args)]
        lines.append(f"{name}: {each.dtype} = {each.op} {', '.join(operands)}".rstrip())
    if hasattr(command, "stated"):
        stated = [f"  {k} = {names.get(x) or _text(x)}" for k, x in command.stated.items()]
        return "\n".join([*lines, f"{command.kind}:", *stated])
    if groups := command.groups:
        rows = f", with the rows {names[groups.rows]}" if groups.rows else ""
        rest = "" if groups.fills else "; later rows are not written"
        lines.append(f"groups of m end at {_text(groups.ends)}{rows}{rest}")
    return "\n".join(lines + [f"{_text(out)} = {names[value]}" for out, value in command.outputs])


def _graph(data: Mapping[str, Any], read: Any) -> tuple[dict[str, Any], dict[int, Node]]:
    arguments = {entry["name"]: _argument(entry) for entry in data["arguments"]}
    nodes: dict[int, Node] = {}
    for row, entry in enumerate(data["operations"]):
        nodes[row] = read(entry, [nodes[arg] for arg in entry.get("of", ())], arguments)
    return arguments, nodes


def _field_data(value: Any, rows: Mapping[Node, int]) -> Any:
    if isinstance(value, Node):
        return rows[value]
    return list(value) if isinstance(value, tuple) else getattr(value, "name", value)


def _argument_data(argument: Tensor | Scalar) -> dict[str, Any]:
    data: dict[str, Any] = {"name": argument.name, "type": argument.dtype.name}
    if isinstance(argument, Tensor):
        are_letters = all(len(name) == 1 for name in argument.sizes)
        axes = "".join(argument.sizes) if are_letters else list(argument.sizes)
        data |= {"axes": axes, "unit": argument.unit, "align": argument.align}
        if argument.block != 1:
            data["block"] = argument.block
        if blocking := argument.blocking:
            data["blocking"] = [blocking.rows, blocking.k, [list(d) for d in blocking.digits]]
    return data


def _argument(data: Mapping[str, Any]) -> Any:
    name, dtype = data["name"], dtypes.multiplied_type(data["type"])
    if "axes" not in data:
        return Scalar(name, dtype)
    blocking = _blocking(*data["blocking"]) if data.get("blocking") else None
    axes, sizes = tuple(map(axis_of, data["axes"])), tuple(data["axes"])
    block = int(data.get("block", 1))
    return Tensor(name, dtype, axes, data["unit"], data["align"], blocking, sizes, block)


def _blocking(rows: int, k: int, digits: list[Any]) -> Blocking:
    blocking = Blocking(int(rows), int(k), tuple((str(a), int(w), int(r)) for a, w, r in digits))
    numbers = [blocking.rows, blocking.k, *(x for digit in blocking.digits for x in digit[1:])]
    cells = math.prod(radix for _, _, radix in blocking.digits)
    if cells != rows * k or not all(1 <= number <= _MAX_BLOCK for number in (cells, *numbers)):
        raise ValueError("the digits do not cover the block")
    return blocking


def _node_data(each: Node, rows: Mapping[Node, int]) -> dict[str, Any]:
    data: dict[str, Any] = {"op": each.op, "type": each.dtype.name}
    if each.args:
        data["of"] = [rows[arg] for arg in each.args]
    if each.op == "product":
        sides = (each.source.a, each.source.b)
        data["source"] = [*map(_operand_data, sides)]
        if each.source.in_xf32:  # under another name, so that an older reader refuses it
            data["op"] = _XF32_PRODUCT
    elif each.op == "reduce_blocks":
        data["source"] = list(each.source)
    elif each.source is not None:
        data["source"] = getattr(each.source, "name", each.source)
    return data


def _operand_data(operand: Operand) -> list[Any]:
    data = [operand.tensor.name, operand.scale and operand.scale.name]
    is_usual = operand.block == MX_BLOCK and not operand.zero
    return data if is_usual else [*data, list(operand.block), operand.zero and operand.zero.name]


def _operand(
    arguments: Mapping[str, Any], name: str, scale: Any, block: Any = MX_BLOCK, zero: Any = None
) -> Operand:
    rows, depth = map(int, block)
    operand = Operand(
        arguments[name], scale and arguments[scale], (rows, depth), zero and arguments[zero]
    )
    if isinstance(operand.tensor, Scalar) or isinstance(operand.zero, Scalar):
        raise ValueError("an operand is no tensor")
    return operand


def _node(data: Mapping[str, Any], args: list[Node], arguments: Mapping[str, Any]) -> Node:
    op, dtype = data["op"], dtypes.dtype(data["type"])
    source: Any = data.get("source")
    if op in node.PRIMITIVES or op in FUNCTIONS:
        return call(op, *args)
    if op in ("load", "gather") and isinstance(arguments[source], Tensor):
        return getattr(node, op)(arguments[source], *args)
    if op == "word" and source in (0, 1):
        return node.words(*args)[source]
    if op == "scalar" and isinstance(arguments[source], Scalar):
        return node.scalar(arguments[source])
    if op in _PRODUCTS:
        a, b = (_operand(arguments, *side) for side in source)
        return node.product(a, b, dtype, in_xf32=op == _XF32_PRODUCT)
    if op == "index" and source in ("b", "m", "n"):
        return node.index(source)
    if op == "constant" and 0 <= source < 2**dtype.bits:
        return node.node(op, dtype, (), int(source))
    if op == "reduce":
        return node.reduce(source, *args)
    if op == "reduce_blocks":
        (value,), (combine, block) = args, source
        return node.reduce_blocks(combine, value, block)
    if op in ("select", "scatter"):
        return getattr(node, op)(*args)
    if op in ("convert", "encode", "bitcast"):
        (value,) = args
        return getattr(node, op)(value, dtype)
    raise Error(f"the Command has an operation {op!r:.40} that is unknown or has a wrong source")


def _family_node(data: Mapping[str, Any], args: list[Node], arguments: Any) -> Node:
    """A Family's functions have leaves of their own: a score, positions and look-ups."""
    op, source = data["op"], data.get("source")
    if op == "score":
        return node.node(op, f32)
    if op == "index" and any(source in getattr(x, "axes", ()) for x in arguments.values()):
        return node.node(op, i32, (), source)
    if op == "gather" and [arg.dtype for arg in args] == [i32] * len(arguments[source].axes):
        return node.node(op, arguments[source].dtype, tuple(args), arguments[source])
    if op in ("index", "gather", *_ONLY_IN_COMMANDS):
        raise ValueError(op)
    return _node(data, args, arguments)


def _leaf_text(each: Node) -> list[str]:
    if each.op == "product":
        operands = [_operand_text(each.source.a), _operand_text(each.source.b)]
        return [*operands, "in xf32"] if each.source.in_xf32 else operands
    if each.op == "reduce_blocks":
        return ["{} by {}".format(*each.source)]
    if each.op == "constant":
        return [str(np.array(each.source, f"u{each.dtype.numpy.itemsize}").view(each.dtype.numpy))]
    return [] if each.source is None else [_text(each.source)]


def _operand_text(operand: Operand) -> str:
    text = _text(operand.tensor)
    if operand.zero:
        text = f"({text} - {_text(operand.zero)})"
    if operand.scale:
        text += f" * {_text(operand.scale)}"
    return text if operand.block == MX_BLOCK else "{} per {}x{}".format(text, *operand.block)


def _text(source: Tensor | Scalar | str | int) -> str:
    if not isinstance(source, Tensor):
        return source.name if isinstance(source, Scalar) else str(source)
    blocks = {"n": f"/{source.block}"} if source.block > 1 else {}
    axes = ", ".join(
        name + blocks.get(axis, "") + (":1" if axis == source.unit else "")
        for name, axis in zip(source.sizes, source.axes, strict=True)
    )
    shuffled = " shuffled" if source.blocking else ""
    return f"{source.name}[{axes}] ({source.dtype}{shuffled}, align {source.align})"
