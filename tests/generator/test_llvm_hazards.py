"""LLVM's own hazard passes, run over whole generated kernels, find nothing to add."""

import re

import numpy as np
import pytest
from support import gemms, tuned
from support.gemms import Blocks, Gemm
from support.machine_ir import HAZARD_PASSES, assert_nothing_added, before_and_after, needs_llvm
from support.random_gemms import random_gemm

import rocroller as rr
from rocroller.target import CHIPS

pytestmark = needs_llvm

AMD = [name for name, chip in CHIPS.items() if chip.is_amd]
WITH_MATRIX = [name for name in AMD if CHIPS[name].has_matrix_unit]
REMEDIES = re.compile(r"^ *(s_nop|v_nop|s_waitcnt_depctr|s_wait_alu|s_mov_b32 null).*\n", re.M)


def floats(x, y, i):
    z = rr.maximum(x / (1 + abs(y)), rr.tanh(x)) + rr.sqrt(y) * rr.exp(x)
    wide = rr.maximum(z.astype(rr.f64) / y.astype(rr.f64) + 1, 2)
    return rr.where(z > 0.5, z, -z).astype(rr.bf16), z.astype(rr.f16), wide


def integers(x, y, i):
    return (x * 9).astype(rr.i8) ^ 5, (i >> 3) * i, rr.random_bits(x, 3), x < y


def elementwise(arch, function=floats, shape=(64, 64), **options):
    specs = (rr.spec(shape, dtype) for dtype in (rr.f32, rr.f16, rr.i32))
    return rr.compile(function, *specs, arch=arch, **options).assembly


def random_gemms(arch, seeds):
    for seed in seeds:
        try:
            yield gemms.generate(random_gemm(seed, [arch])).assembly
        except rr.Error as refusal:
            assert "; use " in str(refusal)


@pytest.mark.parametrize("arch", AMD)
def test_an_elementwise_kernel(arch):
    assert_nothing_added(elementwise(arch), arch)


@pytest.mark.slow
@pytest.mark.parametrize("arch", AMD)
@pytest.mark.parametrize("function", [floats, integers])
def test_elementwise_kernels_with_odd_rows_and_loops(arch, function):
    assert_nothing_added(elementwise(arch, function, (33, 7)), arch)
    assert_nothing_added(elementwise(arch, function, solution={"persistent": True}), arch)


@pytest.mark.parametrize("arch", ["gfx90a", "gfx950", "gfx1201"])
def test_a_gemm(arch):
    assert_nothing_added(next(random_gemms(arch, range(2, 9))), arch)


@pytest.mark.slow
@pytest.mark.parametrize("arch", WITH_MATRIX)
def test_random_gemms(arch):
    assemblies = list(random_gemms(arch, range(100, 116)))
    assert len(assemblies) >= 8
    for assembly in assemblies:
        assert_nothing_added(assembly, arch)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["gfx942-bf16", "gfx950-bf16", "gfx950-fp8", "gfx950-mxfp4", "gfx1250-bf16", "gfx1250-mxfp4"],
)
def test_the_tuned_gemms(name):
    assert_nothing_added(tuned.kernel(name).assembly, name.partition("-")[0])


# LLVM asks nothing of gfx1030 and gfx1151 that our instructions could need.
@pytest.mark.parametrize("arch", [a for a in AMD if a not in ("gfx1030", "gfx1151", "gfx1200")])
def test_llvm_puts_back_the_remedies_that_are_taken_out(arch):
    case = Gemm(arch, (64, 64, 64), solution={"load_a": "direct"})
    looping = elementwise(arch, solution={"persistent": True})
    ours = gemms.generate(case).assembly if arch.startswith("gfx9") else looping
    if arch == "gfx1250":  # only sums that are scaled at once need its no-ops
        ours = gemms.generate(
            Gemm(arch, (64, 64, 64), "i8", scales=(Blocks((1, 64)), None))
        ).assembly
    before, after = before_and_after(REMEDIES.sub("", ours), arch, HAZARD_PASSES)
    assert len(after) > len(before)
    assert [line for line in after if not REMEDIES.match(f"{line}\n")] == before


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["gfx1012", "gfx1030", "gfx1100", "gfx1201"])
def test_the_emulator_finds_no_hardware_bug_in_a_looping_elementwise_kernel(arch):
    x = np.linspace(1, 2, 33 * 700, dtype=np.float32).reshape(33, 700)
    solution = {"persistent": True, "workgroups": 3}
    kernel = rr.compile(lambda x: rr.sqrt(x) / x, x, arch=arch, solution=solution)
    np.testing.assert_allclose(kernel(x), x**-0.5, 1e-6)


@pytest.mark.parametrize("arch", ["gfx908", "gfx942", "gfx1100"])
def test_llvm_adds_no_wait_for_memory(arch):
    """gfx908 must drain its counters at each barrier. The others keep loads under way."""
    case = Gemm(arch, (64, 64, 256), solution={"tile": (64, 64, 32), "prefetch": 2, "split_k": 2})
    kernel = gemms.generate(case)
    gemms.check(case, kernel)
    assert_nothing_added(kernel.assembly, arch, ["si-insert-waitcnts"])


@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "gfx1201"])
@pytest.mark.parametrize("kind", [0, 1])
def test_every_8_bit_float_is_widened_with_no_finding(arch, kind):
    codes = np.arange(256, dtype=np.uint8).view(CHIPS[arch].fp8_types[kind].numpy)
    kernel = rr.compile(lambda x: x.astype(rr.f32), codes, arch=arch)
    np.testing.assert_array_equal(kernel(codes), codes.astype(np.float32))
    assert_nothing_added(kernel.assembly, arch)
