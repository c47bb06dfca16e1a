"""Our own kernels with each wait, barrier and no-op removed or weakened in turn."""

import dataclasses
import re

import pytest
from support import gemms

from rocroller import emulator
from rocroller.errors import Error

PIPELINED = {"lds_prefetch": 1, "interleave": True, "swizzle": True, "wide_stores": True}
DIRECT = {"load_a": "direct", "load_b": "direct", "stages": 2}
KERNELS = {
    "through registers": gemms.Gemm(
        "gfx942", (), "bf16", solution=PIPELINED | {"tile": (64, 64, 64), "prefetch": 1}
    ),
    "direct to LDS": gemms.Gemm(
        "gfx950", (), "f16", trans="NT", solution=PIPELINED | DIRECT | {"tile": (64, 64, 64)}
    ),
    "scaled": gemms.Gemm(
        "gfx950", (), "fp4", scales=("separate",) * 2, solution={"tile": (64, 64, 256)}
    ),
    "split": gemms.Gemm("gfx90a", (), "f32", solution={"tile": (64, 64, 16), "split_k": 2}),
    "RDNA": gemms.Gemm("gfx1201", (), "f16", solution={"tile": (64, 64, 32), "store_lds": True}),
}
# In tiles. Together they take every path: long and short loops, with and without a ragged end.
DEPTHS = (5.5, 4, 1, 0.5, 2.5, 3, 0)


def mutants(assembly):
    """Each changed line's number, and what it becomes."""
    for number, line in enumerate(assembly.split("\n")):
        text = re.split(";|//", line)[0].strip()
        if not re.match(r"s_wait(cnt|_\w+cnt)|s_barrier(_wait)?\b|s_nop", text):
            continue
        yield number, ""
        step = -1 if text.startswith("s_nop") else 1
        for count in re.finditer(r"(?<=[( ])\d+\b", text) if "barrier" not in text else ():
            if int(count[0]) + step >= 0:
                yield number, f"{text[: count.start()]}{int(count[0]) + step}{text[count.end() :]}"


def is_reported(case, kernel):
    for depth in DEPTHS:
        sizes = (64, 64, int(depth * case.solution["tile"][2]))
        try:
            gemms.check(dataclasses.replace(case, sizes=sizes), kernel)
        except Error:  # the runtime raises on any finding
            return True
    return False


def survivors(case):
    """How many mutants there are, and those that no sanitizer reports."""
    case = dataclasses.replace(case, sizes=(64, 64, case.solution["tile"][2] // 2))
    kernel = gemms.generate(case)
    assert not is_reported(case, kernel)
    lines, count, unreported = kernel.assembly.split("\n"), 0, []
    for number, changed in mutants(kernel.assembly):
        text = "\n".join([*lines[:number], changed, *lines[number + 1 :]])
        code_object = emulator.assemble(text, case.arch)
        count += 1
        if not is_reported(case, dataclasses.replace(kernel, code_object=code_object)):
            unreported.append(
                f"line {number + 1}: {lines[number].strip()} -> {changed or 'nothing'}"
            )
    return count, unreported


@pytest.mark.slow
def test_nearly_every_mutant_is_reported():
    results = {name: survivors(case) for name, case in KERNELS.items()}
    total = sum(count for count, _ in results.values())
    unreported = [f"{name}, {line}" for name, (_, lines) in results.items() for line in lines]
    print(f"{total - len(unreported)} of {total} mutants reported", *unreported, sep="\n")
    assert total > 100 and len(unreported) <= 0.05 * total
