"""Parts of a sum pass between workgroups by device-scope accesses, and each control is needed."""

import re

import numpy as np
import pytest
from support.layers import run, whole_numbers
from support.waves import BACKENDS, ONE_OF_EACH_FAMILY

import rocroller as rr
from rocroller import emulator

# On RDNA, LLVM's barrier also invalidates the workgroup's own L0.
WHOLE_CACHE = re.compile(r"buffer_(wb|inv|gl1_inv)|global_(wb|inv(?! scope:SCOPE_SE))")
CONTROL = re.compile(r" (sc1|glc|dlc|scope:SCOPE_DEV)\b")
STORE_WAIT = re.compile(r"s_waitcnt vmcnt|s_waitcnt_vscnt|s_wait_storecnt")
CHIPS = [
    chip if chip == "gfx942" else pytest.param(chip, marks=pytest.mark.slow)
    for chip in ONE_OF_EACH_FAMILY
]
OPERANDS = whole_numbers(32, 192), whole_numbers(24, 192)


def product(x, w):
    return (x @ w.T).astype(np.float32)


def row_sums(x):
    return x.sum(-1)


SUMS = {
    "split_k": (product, OPERANDS, {"tile": (32, 32, 32), "split_k": 3}),
    "stream_k": (
        product,
        OPERANDS,
        {"tile": (32, 32, 32), "stream_k": "Standard", "workgroups": 3},
    ),
    "team": (row_sums, (whole_numbers(1, 4096, dtype=rr.f32),), {"split_k": 2}),
}


def mutants(assembly):
    """Without each control of each kind of access, and without the wait before an arrival.

    All accesses of a kind change at once, since one that reads a wave's own part needs no control.
    """
    lines = assembly.split("\n")
    accesses = [line for line in lines if "atomic" not in line]
    for op, control in {(x.split()[0], c[0]) for x in accesses for c in CONTROL.finditer(x)}:
        # gfx120x's L0 and L1 write through, so LLVM too releases a plain store by a wait alone.
        if not ("store" in op and "SCOPE" in control):
            yield (op, control), re.sub(rf"({op} .*){control}", r"\1", assembly)
    waits = [n for n, line in enumerate(lines) if STORE_WAIT.search(line)]
    arrivals = [n for n, line in enumerate(lines) if "atomic_inc" in line]
    inline = {n for n in waits if "ASMSTART" in lines[n - 1]}
    removed = inline or {max(n for n in waits if n < arrival) for arrival in arrivals}
    yield "wait", "\n".join(line for n, line in enumerate(lines) if n not in removed)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("name", SUMS)
def test_a_sum_needs_each_of_its_controls_and_no_whole_cache_operation(name, chip, backend):
    function, args, solution = SUMS[name]
    kernel = rr.compile(function, *args, arch=chip, backend=backend, solution=solution)
    assert not WHOLE_CACHE.search(kernel.assembly)
    np.testing.assert_array_equal(run(kernel, *args), function(*args))

    found = {}
    for change, assembly in mutants(kernel.assembly):
        launch, code = kernel.bind(*args), emulator.assemble(assembly, chip)
        report = emulator.run(code, launch.grid, launch.block, launch.args)
        found[change] = any(finding.kind == "global-race" for finding in report.findings)
    assert len(found) > 1 and all(found.values()), found
