"""Users' modules in the gpu dialect are lowered and run."""

import itertools
import os
import re
from pathlib import Path

import numpy as np
import pytest
from support.client import run

pytest.importorskip("flydsl", reason="needs the [mlir] extra")

EXAMPLES = Path(__file__).parents[2] / "examples" / "mlir"
ID_OPS = list(itertools.product(("thread_id", "block_id", "block_dim", "grid_dim"), "xyz"))


def kernel(parameters, body, host=""):
    Path("k.mlir").write_text(
        "module attributes {gpu.container_module} { gpu.module @m {\n"
        f"gpu.func @k({parameters}) kernel {{\n{body}\ngpu.return }} }}\n{host} }}"
    )
    return "k.mlir"


def test_main_allocates_launches_and_prints():
    outcome = run("run", EXAMPLES / "vector_add.mlir")
    assert outcome.out.endswith("[0.5, 1.5, 2.5, 3.5, 4.5, 5.5]\n"), outcome.err


def test_a_report_needs_one_kernel_and_is_refused_for_main():
    outcome = run("run", EXAMPLES / "vector_add.mlir", "--report k.html")
    assert outcome.code == 109 and "give --kernel" in outcome.err


def test_a_kernel_takes_arrays_of_any_size():
    np.save("a.npy", np.arange(100, dtype=np.float32))
    launch = "--arch gfx1201 --grid 2 --block 64 a.npy a.npy sum.npy=f32:100"
    assert run("check", EXAMPLES / "vector_add.mlir", launch).code == 0
    np.testing.assert_array_equal(np.load("sum.npy"), 2 * np.arange(100))


@pytest.mark.parametrize("arch", ["gfx90a", "gfx1201"])
def test_all_twelve_ids_and_sizes(arch):
    lines = [f"%{op}_{axis} = gpu.{op} {axis}" for op, axis in ID_OPS]
    place = ", ".join(f"%{op}_{axis}" for op in ("block_id", "thread_id") for axis in "zyx")
    type_ = "memref<2x2x3x2x4x8x12xindex>"
    for i, (op, axis) in enumerate(ID_OPS):
        lines += [
            f"%c{i} = arith.constant {i} : index",
            f"memref.store %{op}_{axis}, %out[{place}, %c{i}] : {type_}",
        ]
    launch = f"--arch {arch} --grid 3,2,2 --block 8,4,2 ids.npy=i64:2x2x3x2x4x8x12"
    assert run("check", kernel(f"%out: {type_}", "\n".join(lines)), launch).code == 0
    ids = np.load("ids.npy")
    for at in np.ndindex(ids.shape[:-1]):
        assert list(ids[at]) == [*at[::-1], 8, 4, 2, 3, 2, 2]


def test_a_reduction_through_lds_and_its_race():
    rows = np.arange(1024, dtype=np.float32).reshape(4, 256)
    np.save("rows.npy", rows)
    launch = "--grid 4 --block 256 rows.npy sums.npy=f32:4"
    assert run("check", EXAMPLES / "reduction.mlir", launch).code == 0
    np.testing.assert_array_equal(np.load("sums.npy"), rows.sum(1))
    Path("racy.mlir").write_text(
        (EXAMPLES / "reduction.mlir").read_text().replace("gpu.barrier", "")
    )
    assert "lds-race" in run("check racy.mlir", launch).out


def test_an_mfma_tile():
    a, b = np.random.default_rng(0).integers(-4, 5, (2, 16, 16)).astype(np.float16)
    np.save("a.npy", a), np.save("b.npy", b)
    outcome = run("check", EXAMPLES / "mfma_tile.mlir", "--block 64 a.npy b.npy d.npy=f32:16x16")
    assert outcome.code == 0, outcome.err
    np.testing.assert_array_equal(np.load("d.npy"), b @ a.T)


def math_kernel(ops):
    lines = [
        f"%c{i} = arith.constant {i} : index\n%y{i} = math.{op} %x : f32\n"
        f"memref.store %y{i}, %out[%c{i}] : memref<?xf32>"
        for i, op in enumerate(ops)
    ]
    return kernel("%x: f32, %out: memref<?xf32>", "\n".join(lines))


def test_math_that_needs_no_library():
    ops = ["exp", "exp2", "log", "log2", "log10", "sqrt", "floor", "ceil", "trunc", "rsqrt"]
    assert run("check", math_kernel(ops), "--block 1 2.25 y.npy=f32:10").code == 0
    np.testing.assert_allclose(
        np.load("y.npy"), [*(getattr(np, op)(2.25) for op in ops[:-1]), 1 / 1.5], 1e-6
    )


@pytest.mark.parametrize(
    ("form", "mark"), [("rocdl", "rocdl.mfma"), ("llvm", "llvm.amdgcn.mfma"), ("asm", "v_mfma_f32")]
)
def test_each_stage_can_be_written(form, mark):
    assert mark in run("mlir lower", EXAMPLES / "mfma_tile.mlir", f"--arch=gfx950 --to={form}").out


@pytest.mark.slow
@pytest.mark.parametrize(("form", "name"), [("rocdl", "k.mlir"), ("asm", "k.s"), ("co", "k.co")])
def test_each_stage_runs(form, name):
    assert run("mlir lower", EXAMPLES / "reduction.mlir", f"--to={form} -o {name}").code == 0
    np.save("rows.npy", np.ones((4, 256), np.float32))
    assert run("check", name, "--grid 4 --block 256 rows.npy sums.npy=f32:4").code == 0
    assert list(np.load("sums.npy")) == [256] * 4


def main(body):
    return kernel("", "", f"func.func @main() {{\n{body}\nreturn }} func.func private @system()")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (lambda: ("mlir lower", kernel("", "%x = arith.addi")), r"k.mlir:\d+:\d+: expected"),
        (lambda: ("mlir lower", math_kernel(["tanh"])), r"k.mlir:4:\d+: math.tanh needs"),
        (lambda: ("mlir lower", math_kernel(["erf"])), "math.erf on f32 needs"),
        (lambda: ("mlir lower", kernel("", 'gpu.printf "hi"')), "gpu.printf needs"),
        (lambda: ("mlir lower", kernel("", ""), "--arch=gfx9"), "unknown architecture"),
        (lambda: ("mlir lower", EXAMPLES / "mfma_tile.mlir", "--arch=gfx1030 --to=asm"), "mfma"),
        (lambda: ("mlir lower", kernel("", "{" * 100_000)), "nests over"),
        (
            lambda: ("run", EXAMPLES / "reduction.mlir", "--block 256 a.npy=f32:4 b.npy=f32:4"),
            "memref<4x256xf32>",
        ),
        (lambda: ("run", main("call @system() : () -> ()")), "@system is not defined"),
        (
            lambda: (
                "run",
                main(
                    "%a = memref.alloc() : memref<0xf32>\n%i = arith.constant 0 : index\n"
                    "%x = memref.load %a[%i] : memref<0xf32>"
                ),
            ),
            "outside",
        ),
    ],
)
def test_bad_input_gets_one_line(words, expected):
    outcome = run(*words())
    assert outcome.code == 1 and re.search(expected, outcome.err.splitlines()[-1])


def llvm_programs():
    """LLVM's mlir/test/Integration/GPU/ROCM, from the folder that ROCROLLER_MLIR_TESTS names."""
    folder = os.environ.get("ROCROLLER_MLIR_TESTS")
    paths = sorted(Path(folder).glob("*.mlir")) if folder else []
    return [path for path in paths if "printf" not in path.read_text()]


@pytest.mark.parametrize("path", llvm_programs(), ids=lambda path: path.stem)
def test_llvms_own_programs(path):
    outcome = run("run", path)
    assert outcome.code == 0, outcome.err
    lines = iter(outcome.out.splitlines())
    assert all(expected in lines for expected in re.findall(r"CHECK: (.*)", path.read_text()))
