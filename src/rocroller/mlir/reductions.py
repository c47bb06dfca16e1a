"""Our own lowering of gpu.all_reduce and gpu.subgroup_reduce. No pass of MLIR's has the second.

Its first lets several lanes store different totals to one place, and shuffles with widths that
ROCDL cannot do. So it is wrong unless the workgroup is 32 times a power of two (LLVM's PR 221532).

Here each 32 threads reduce by shuffles, in either wave size, and the first stores the result.
After a barrier every thread combines those results in the same order.
"""

from __future__ import annotations

import re
from typing import Any

GROUP = 32
_MOST_GROUPS = 1024 // GROUP

_PARTS = """
llvm.mlir.global internal @{name}_parts() {{addr_space = 3 : i32}} : !llvm.array<{groups} x {bits}>
"""
_COMBINATION = """
func.func private @{name}(%a: {type}, %b: {type}) -> {type}
    attributes {{llvm.linkage = #llvm.linkage<internal>}} {{
  %c = {combination}
  return %c : {type}
}}
"""
_SHUFFLES = """
func.func @reduction(%own: {type}) -> {type} {{
  %zero = arith.constant 0 : i32
  %one = arith.constant 1 : i32
  %group = arith.constant {group} : i32
  %x = gpu.thread_id x
  %y = gpu.thread_id y
  %z = gpu.thread_id z
  %width = gpu.block_dim x
  %height = gpu.block_dim y
  %depth = gpu.block_dim z
  %flat = affine.apply affine_map<(x, y, z)[w, h] -> ((z * h + y) * w + x)>
      (%x, %y, %z)[%width, %height]
  %area = arith.muli %width, %height : index
  %volume = arith.muli %area, %depth : index
  %thread = arith.index_cast %flat : index to i32
  %threads = arith.index_cast %volume : index to i32
  %sum{first} = arith.bitcast %own : {type} to {type}
  {rounds}
"""
_THROUGH_LDS = """
  %parts = llvm.mlir.addressof @{name}_parts : !llvm.ptr<3>
  %lane = arith.remui %thread, %group : i32
  %is_first = arith.cmpi eq, %lane, %zero : i32
  scf.if %is_first {{
    %number = arith.divui %thread, %group : i32
    %place = llvm.getelementptr %parts[%number] : (!llvm.ptr<3>, i32) -> !llvm.ptr<3>, {bits}
    %stored = arith.bitcast %sum{group} : {type} to {bits}
    llvm.store %stored, %place : {bits}, !llvm.ptr<3>
  }}
  gpu.barrier
  %groups = arith.ceildivui %threads, %group : i32
  %first_bits = llvm.load %parts : !llvm.ptr<3> -> {bits}
  %first = arith.bitcast %first_bits : {bits} to {type}
  %total = scf.for %i = %one to %groups step %one iter_args(%so_far = %first) -> {type} : i32 {{
    %place = llvm.getelementptr %parts[%i] : (!llvm.ptr<3>, i32) -> !llvm.ptr<3>, {bits}
    %loaded = llvm.load %place : !llvm.ptr<3> -> {bits}
    %part = arith.bitcast %loaded : {bits} to {type}
    %more = func.call @{name}(%so_far, %part) : ({type}, {type}) -> {type}
    scf.yield %more : {type}
  }}
  gpu.barrier
  return %total : {type}
}}
"""
# In a wave that is not full, only the first lane of a cluster has met all the others.
_FROM_FIRST_LANE = """
  %cluster_bits = arith.constant {cluster_bits} : i32
  %leader = arith.andi %thread, %cluster_bits : i32
  %total, %_ = gpu.shuffle idx %sum{last}, %leader, %group : {type}
  return %total : {type}
}}
"""
_ROUND = """
  %step{step} = arith.constant {step} : i32
  %other{step}, %_{step} = gpu.shuffle xor %sum{step}, %step{step}, %group : {type}
  %partner{step} = arith.xori %thread, %step{step} : i32
  %exists{step} = arith.cmpi ult, %partner{step}, %threads : i32
  %sum{following} = scf.if %exists{step} -> {type} {{
    %both = func.call @{name}(%sum{step}, %other{step}) : ({type}, {type}) -> {type}
    scf.yield %both : {type}
  }} else {{
    scf.yield %sum{step} : {type}
  }}
"""


def lower_all_reduce(op: Any, device_module: Any, name: str) -> None:
    """Replaces the op. `name` is a symbol that the module does not have."""
    text = _PARTS + _COMBINATION + _SHUFFLES + _THROUGH_LDS
    _replace(op, device_module, text, name=name, group=GROUP, first=1, last=GROUP)


def cluster_of(op: Any, wave_size: int) -> tuple[int, int]:
    """How many lanes a gpu.subgroup_reduce combines, and how far apart they lie."""
    size, stride = (
        op.attributes[key].value if key in op.attributes else default
        for key, default in (("cluster_size", wave_size), ("cluster_stride", 1))
    )
    return size, stride


def lower_subgroup_reduce(op: Any, device_module: Any, name: str, wave_size: int) -> None:
    size, stride = cluster_of(op, wave_size)
    fields = {"group": wave_size, "first": stride, "last": size * stride}
    fields["cluster_bits"] = wave_size - 1 - (size - 1) * stride
    _replace(op, device_module, _COMBINATION + _SHUFFLES + _FROM_FIRST_LANE, name=name, **fields)


def _replace(op: Any, device_module: Any, text: str, **fields: Any) -> None:
    """The shuffles go by steps from `first` lanes, doubling while they are under `last`."""
    from flydsl._mlir import ir

    type_ = op.result.type
    fields |= {"type": type_, "bits": f"i{type_.width}", "groups": _MOST_GROUPS}
    steps = (
        1 << bit for bit in range(*(fields[end].bit_length() - 1 for end in ("first", "last")))
    )
    rounds = "".join(_ROUND.format(step=step, following=2 * step, **fields) for step in steps)
    holder = ir.Module.parse(text.format(rounds=rounds, combination=_combination(op), **fields))
    holder.operation.walk(lambda inner: _relocate(inner, op.location))
    *helpers, reduction = holder.body.operations
    if any(region.blocks for region in op.regions):
        _take_body(helpers[-1], op)
    for helper in helpers:
        helper.move_before(device_module.regions[0].blocks[0].operations[0])
    body = reduction.regions[0].blocks[0]
    body.arguments[0].replace_all_uses_with(op.operands[0])
    *inner, end = body.operations
    op.result.replace_all_uses_with(end.operands[0])
    for each in inner:
        each.move_before(op)
    end.erase()
    op.erase()


def _combination(op: Any) -> str:
    """The arith op that a named reduction stands for. One with a body gets a stand-in."""
    from flydsl._mlir import ir

    type_ = op.result.type
    if "op" not in op.attributes:
        return f"arith.bitcast %a : {type_} to {type_}"
    kind = re.findall(r"\w+", str(op.attributes["op"]))[-1]
    if kind in ("add", "mul", "and", "or", "xor"):
        kind += "f" if isinstance(type_, ir.FloatType) else "i"
    return f"arith.{kind} %a, %b : {type_}"


def _relocate(op: Any, location: Any) -> Any:
    """So that an error names the user's line."""
    from flydsl._mlir import ir

    op.location = location
    return ir.WalkResult.ADVANCE


def _take_body(function: Any, op: Any) -> None:
    """Makes the function's entry block jump to the op's body, whose yields become returns."""
    from flydsl._mlir import ir

    entry, blocks = function.regions[0].blocks[0], list(op.regions[0].blocks)
    for stand_in in reversed(list(entry.operations)):
        stand_in.erase()
    for block in blocks:
        block.append_to(function.regions[0])
        last = block.operations[len(block.operations) - 1]
        if last.operation.name == "gpu.yield":
            ir.Operation.create(
                "func.return", operands=list(last.operands), ip=ir.InsertionPoint(last)
            )
            last.erase()
    jump = {"operands": list(entry.arguments), "successors": blocks[:1]}
    ir.Operation.create("cf.br", **jump, ip=ir.InsertionPoint(entry))
