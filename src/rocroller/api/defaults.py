"""Which target, Solution and name a kernel gets when the user names none."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, replace
from itertools import chain
from typing import Any

from rocroller import settings
from rocroller.api.language.tracing import identifier
from rocroller.api.problem import Problem
from rocroller.command import AnyCommand, Command, Node, node
from rocroller.command.product import MX_TYPES
from rocroller.dtypes import DType, xf32
from rocroller.errors import Error, OutOfRegistersError
from rocroller.program.dots import lacks_mx
from rocroller.runtime import Gpu, choosing, default_arch, target_for
from rocroller.runtime.launcher import Launcher
from rocroller.solution import Solution
from rocroller.target import Target, check_fp8_encoding, lookup


def choose_target(types: Iterable[DType], arch: str | None, gpu: Gpu | None) -> Target:
    """`arch`, else the arrays' GPU, else the local one, else an emulated chip that fits."""
    if arch is None:
        emulated = "gfx950" if set(types) & set(MX_TYPES) else "gfx942"
        arch = gpu.arch.partition(":")[0] if gpu else default_arch(emulated)
    return lookup(arch)


def choose_arch(command: AnyCommand, arch: str | None, gpu: Gpu | None) -> str:
    """That of `choose_target`, if it has the Command's FP8 types."""
    types = {tensor.name: tensor.dtype for tensor in command.tensors}
    target = choose_target(types.values(), arch, gpu)
    in_software = _decoded_in_registers(command, target) | {
        tensor.name for tensor in command.encoded
    }
    for name, dtype in types.items():
        if name not in in_software:
            check_fp8_encoding(target, name, dtype)
    return target.arch


def as_allowed(problem: Problem, arch: str, given: Solution | Mapping[str, Any]) -> Problem:
    """With its f32 products in xf32, if the setting, the chip and the `given` Solution allow it."""
    command = problem.command
    if not (command.products and settings.get("allow_xf32") and _suits_xf32(given, lookup(arch))):
        return problem
    assert isinstance(command, Command)

    def cut_short(old: Node, args: tuple[Node, ...]) -> Node:
        is_f32 = old.op == "product" and old.source.is_f32
        source = replace(old.source, in_xf32=True) if is_f32 else old.source
        return node.node(old.op, old.dtype, args, source)

    tensors, values = zip(*command.outputs, strict=True)
    outputs = tuple(zip(tensors, node.rebuild(values, cut_short), strict=True))
    return problem._replace(command=replace(command, outputs=outputs))


def _suits_xf32(given: Solution | Mapping[str, Any], target: Target) -> bool:
    """Whether the chip has an xf32 instruction that the stated fields leave possible."""
    fields = asdict(given) if isinstance(given, Solution) else given
    shapes = [row.shape for row in target.instructions if row.a is xf32]
    if instruction := fields.get("instruction"):
        shapes = [shape for shape in shapes if shape == instruction]
    if tile := fields.get("tile"):
        waves = (*fields.get("waves", (1, 1)), fields.get("k_waves", 1))
        return any(
            all(
                extent % (n * size) == 0 for extent, n, size in zip(tile, waves, shape, strict=True)
            )
            for shape in shapes
        )
    return bool(shapes)


def _decoded_in_registers(command: AnyCommand, target: Target) -> set[str]:
    """Narrow weights, scales, and MX without an instruction. The back end checks those."""
    sides = [(product, side) for product in command.products for side in (product.a, product.b)]
    weights = {
        side.tensor.name
        for product, side in sides
        if product.dequantised(side) or lacks_mx(product.types, target)
    }
    return weights | {tensor.name for _, side in sides for tensor in side.per_block}


def checked_solution(solution: Any) -> Solution | dict[str, Any]:
    """A user's whole Solution, or the fields to keep while the rest are chosen."""
    if isinstance(solution, Solution):
        return solution
    if not (solution is None or isinstance(solution, Mapping)):
        raise Error(f"solution must be an rr.Solution or a dict, not {type(solution).__name__}")
    checked = Solution.from_dict(solution or {})
    return {field: getattr(checked, field) for field in solution or {}}


def choose_kernel(
    problem: Problem,
    arch: str,
    build: Callable[[Solution], Launcher],
    given: Solution | Mapping[str, Any],
    typical: Mapping[str, int],
) -> Launcher:
    """The one place where the library picks a Solution. What is `given` of it is kept.

    The tuning table is asked for the problem's own sizes, and the chooser for the `typical` ones.
    """
    command, target = problem.command, target_for(arch, problem.gpu)
    if isinstance(given, Solution):
        return build(choosing.stated(given, command, target, problem.sizes))
    tuned: Iterable[Solution] = ()
    if given.keys() <= {"launch_next"}:  # which suits any entry of the table
        tuned = (replace(x, **given) for x in choosing.tuned(command, target, problem.sizes))
    candidates = chain(tuned, choosing.chosen(command, target, typical, given))
    try:
        return choosing.first_usable(candidates, build, target, problem.sizes, problem.views)
    except OutOfRegistersError as refusal:
        if "tile" in given:
            raise
        cause = str(refusal).partition(";")[0]
        raise OutOfRegistersError(
            f"no tile fits: {cause}; split the function into two kernels"
        ) from None


def kernel_name(function: Any) -> str:
    name = identifier(getattr(function, "__name__", ""), "kernel")
    return "kernel" if name == "lambda" else name
