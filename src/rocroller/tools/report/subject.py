"""All that a report knows of its kernel."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rocroller import emulator, runtime, toolchain
from rocroller.driver.listing import Line, listing
from rocroller.emulator.timing import Estimate, InstructionCost
from rocroller.errors import Error
from rocroller.generated import Generated
from rocroller.target import lookup

_NOT_MODELLED = (
    "The timing model does not cover {arch}, so this page cannot say where the time goes. On the "
    "GPU, `rocroller tune` measures other Solutions of a product or of attention, and NVIDIA's "
    "Nsight Compute shows what warps wait for: `ncu --set full -k {name} python program.py`."
)
_NO_COST = InstructionCost("", 0, 0)


@dataclass(frozen=True)
class Subject:
    """A Hopper kernel has no `kernel` and no `lines`. `why_not` says why there is no `estimate`."""

    name: str
    arch: str
    kernel: toolchain.KernelSymbol | None = None
    lines: Sequence[Line] = ()
    generated: Generated | None = None
    sizes: Mapping[str, int] = field(default_factory=dict)
    estimate: Estimate | None = None
    why_not: str = ""
    dynamic_lds: int = 0

    def cost(self, line: Line) -> InstructionCost:
        if self.estimate and line.step:
            return self.estimate.instructions.get(line.step.address, _NO_COST)
        return _NO_COST

    @staticmethod
    def of(
        generated: Generated, sizes: Mapping[str, int], launch: Callable[[], runtime.Launch]
    ) -> Subject:
        name, arch = generated.contract.name, generated.arch
        if not lookup(arch).is_amd:
            why_not = _NOT_MODELLED.format(arch=arch, name=name)
            return Subject(name, arch, generated=generated, why_not=why_not)
        code, estimate, why_not = generated.compiled().code_object, None, ""
        try:
            its = launch()
            estimate = emulator.estimate(code, its.grid, its.block, its.args, name, its.dynamic_lds)
        except Error as error:
            why_not = f"This launch cannot be modelled: {error}."
        kernel = toolchain.read_code_object(code).kernel(name)
        lines = listing(code, name, generated.assembly)
        return Subject(name, arch, kernel, lines, generated, sizes, estimate, why_not)

    @staticmethod
    def foreign(
        code: bytes, name: str, launch: tuple[Any, Any, Sequence[Any], int] | None
    ) -> Subject:
        parsed, estimate, dynamic_lds = toolchain.read_code_object(code), None, 0
        if launch:
            grid, block, args, dynamic_lds = launch
            estimate = emulator.estimate(code, grid, block, args, name, dynamic_lds)
        why_not = "Give a grid, a block and arguments to see a time, stalls and a roofline."
        kernel, lines = parsed.kernel(name), listing(code, name)
        return Subject(name, parsed.target, kernel, lines, None, {}, estimate, why_not, dynamic_lds)
