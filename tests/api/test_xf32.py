"""xf32 products: only on request, only on gfx942, and never mistaken for exact ones."""

import pickle

import numpy as np
import pytest
from support.client import gemm
from support.machine_ir import assert_nothing_added, needs_llvm
from support.waves import BACKENDS

import rocroller as rr
from rocroller.command.reference import reference
from rocroller.kernels import program_for
from rocroller.program.dots import dot_loop
from rocroller.runtime.tuning_table import key_of
from rocroller.target import lookup
from rocroller.tune import shapes

SMALL = "--M=40 --N=24 --K=52"
SPEC = rr.spec((64, 64), rr.f32)


@pytest.fixture(autouse=True)
def emulated(monkeypatch):
    monkeypatch.setenv("ROCROLLER_EMULATE", "1")


def cut(x):
    mantissa, exponent = np.frexp(x.astype(np.float64))
    return np.ldexp(np.trunc(mantissa * 2**11), exponent - 11)


def arrays(*sizes):
    return [np.random.default_rng(0).normal(size=size).astype(np.float32) for size in sizes]


def allowed(function, *examples, arch="gfx942", **options):
    with rr.settings.override(allow_xf32=True):
        return rr.compile(function, *examples, arch=arch, **options)


def product(a, b):
    return a @ b


def test_matmul_follows_the_setting_from_call_to_call():
    a, b = arrays((20, 30), (30, 12))
    for allow in (False, True, False):
        with rr.settings.override(allow_xf32=allow):
            found = rr.matmul(a, b, arch="gfx942")
        np.testing.assert_allclose(found, cut(a) @ cut(b) if allow else a @ b, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("instruction", [(16, 16, 8), (32, 32, 4)])
def test_only_the_factors_are_cut(backend, instruction):
    x, gate, up = arrays((70, 36), (36, 36), (36, 36))

    def layer(x, gate, up, read=lambda x: x):
        return rr.relu(read(x) @ read(gate).T) * (read(x) @ read(up)) + x

    options = {"backend": backend, "solution": {"instruction": instruction}}
    kernel = allowed(lambda x, gate, up: layer(x, gate, up), x, gate, up, **options)
    assert "_xf32" in kernel.assembly
    np.testing.assert_allclose(kernel(x, gate, up), layer(x, gate, up, cut), atol=2e-4)


@pytest.mark.slow
def test_other_chips_and_types_keep_their_product():
    for arch, spec in (("gfx950", SPEC), ("sm_90a", SPEC), ("gfx942", rr.spec((64, 64), rr.f16))):
        plain = rr.compile(product, spec, spec, arch=arch)
        assert allowed(product, spec, spec, arch=arch).command == plain.command


@pytest.mark.slow
def test_a_kernel_and_its_command_stay_xf32(tmp_path):
    a, b = arrays((20, 32), (32, 12))
    kernel = allowed(product, a, b)
    command, sizes = kernel.command, {"m": 20, "n": 12, "k": 32}
    kernel.save(tmp_path / "k.co")
    np.testing.assert_allclose(rr.load(tmp_path / "k.co")(a, b), cut(a) @ cut(b), atol=1e-5)
    assert rr.load(tmp_path / "k.co").command == rr.Command.from_yaml(command.to_yaml()) == command
    assert "in xf32" in str(command)
    assert dot_loop(program_for(command, (16, 16, 16))).types == command.product.types
    assert pickle.loads(pickle.dumps(lookup("gfx942"))) == lookup("gfx942")
    (expected,) = reference(command, {"a": a, "b": b.T}, sizes).values()
    np.testing.assert_allclose(expected, cut(a) @ cut(b), atol=1e-6)
    exact = rr.compile(product, a, b, arch="gfx942").command
    assert key_of(command, "gfx942", sizes) != key_of(exact, "gfx942", sizes)
    for arch in ("gfx950", "sm_90a"):
        with pytest.raises(rr.UnsupportedError, match="xf32"):
            rr.compile(command, arch=arch)


@pytest.mark.slow
@needs_llvm
@pytest.mark.parametrize("instruction", [(16, 16, 8), (32, 32, 4)])
def test_llvm_adds_no_wait_state(instruction):
    kernel = allowed(product, SPEC, SPEC, solution={"instruction": instruction})
    assert_nothing_added(kernel.assembly, "gfx942")


@pytest.mark.slow
def test_the_client(tmp_path):
    saved = tmp_path / "k.s"
    assert gemm(f"generate --arch=gfx942 --xf32 --asm={saved}").code == 0
    assert "_xf32" in saved.read_text()
    assert "Correct" in gemm(f"validate --load={saved} {SMALL}").out
    for arch, is_used in (("gfx942", True), ("gfx950", False)):
        with rr.settings.override(allow_xf32=True):
            outcome = gemm(f"--arch={arch} {SMALL}")
        assert "Correct" in outcome.out and ("XF32" in outcome.out) == is_used
    assert "these do: gfx942" in gemm("generate --arch=gfx950 --xf32").err
    assert "xf32 is for f32 operands" in gemm("generate --arch=gfx942 --xf32 --hgemm").err


@pytest.mark.parametrize(
    "line",
    [
        "hipblaslt-bench -m 64 -n 32 -k 128 -r s --compute_type xf32_r",
        "rocblas-bench -m 64 -n 32 -k 128 -f gemm --math_mode 1",
        "GemmTunableOp_tf32_TN,tn_64_32_128_ld_128_128_64",
    ],
)
def test_other_libraries_ask_for_it(line, tmp_path):
    (tmp_path / "list.txt").write_text(line)
    (listed,) = shapes.read(str(tmp_path / "list.txt"), {"arch": "gfx942"})
    assert listed.options["xf32"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("solution", "is_cut"),
    [
        ({"instruction": (16, 16, 4)}, False),
        (rr.Solution(tile=(32, 32, 16), instruction=(16, 16, 4)), False),
        (rr.Solution(tile=(32, 32, 4)), False),
        (rr.Solution(tile=(32, 32, 16), instruction=(16, 16, 8)), True),
    ],
)
def test_a_solution_that_only_f32_fits_stays_in_f32(solution, is_cut):
    kernel = allowed(product, SPEC, SPEC, solution=solution)
    assert ("in xf32" in str(kernel.command)) == is_cut
