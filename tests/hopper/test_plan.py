"""Layouts, the chooser and refusals, which need no GPU."""

import random
import subprocess
import sys

import numpy as np
import pytest
from support.hopper import LARGE, SQUARE, VARIANTS, Variant

import rocroller as rr
from rocroller.choose.hopper.gemm import check
from rocroller.hopper.staging import Panels
from rocroller.target import lookup


def compiled(m, n, k, dtype=rr.bf16, **options):
    specs = rr.spec((m, k), dtype), rr.spec((n, k), dtype)
    return rr.compile(lambda x, w: x @ w.T, *specs, arch="sm_90a", **options)


@pytest.mark.parametrize("span", [16, 32, 64, 128])
def test_the_swizzle_is_that_of_the_ptx_manual(span):
    layout = Panels("k", "m", 2, span, lines=24, panels=3)
    m, k = np.mgrid[:24, : 3 * layout.width]
    plain = layout.offset({"m": m, "k": k})
    assert sorted(plain.flat) == list(range(0, layout.size, 2))
    assert (layout.swizzled({"m": m, "k": k}) == plain ^ (plain >> 7) % (span // 16) << 4).all()


def test_every_shape_gets_a_solution_that_fills_the_chip():
    rng, target = random.Random(0), lookup("sm_90a")
    for name in ("plain", "fp8", "all_transposed", "unaligned", "float", "int8") * 4:
        command = VARIANTS[name].compile().command
        sizes = {axis: int(2 ** rng.uniform(0, 14)) for axis in "mnk"}
        check(command, rr.Solution.choose(command, target, sizes), target)
    assert compiled(0, 0, 0).solution.tile
    for shape in [(4096, 4096, 4096), (1024, 1024, 16384), (16, 8192, 8192), (256, 256, 32768)]:
        m, n, k = shape
        x, w = (np.empty((rows, k), rr.bf16.numpy) for rows in (m, n))
        launch = compiled(*shape).bind(x, w)
        assert 64 <= launch.grid[0] <= 132


@pytest.mark.parametrize("name", VARIANTS)
def test_given_fields_are_kept(name):
    solution = VARIANTS[name].compile().solution
    assert {field: getattr(solution, field) for field in VARIANTS[name].fields} == VARIANTS[
        name
    ].fields


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prefetch": 2}, "prefetch=2 has no meaning on sm_90a"),
        ({"load_a": "direct"}, "load_a='direct' has no meaning"),
        (LARGE | {"stages": 8}, "bytes of shared memory"),
        (LARGE | {"tile": (256, 256, 64)}, "registers a thread"),
        (LARGE | {"tile": (100, 100, 64)}, "whole wgmma"),
        (LARGE | {"instruction": (32, 32, 8)}, "no wgmma of shape"),
        (LARGE | {"waves": (4, 2)}, "8 consumer warpgroups"),
        (LARGE | {"cluster": (4, 4)}, "too large"),
        (LARGE | {"split_in_cluster": True}, "set split_k"),
        (SQUARE | {"workgroup_size": 256}, "give 384 threads"),
        (SQUARE | {"ping_pong": True, "persistent": False}, "set persistent"),
    ],
)
def test_a_solution_that_cannot_be_built_is_refused(fields, message):
    with pytest.raises(rr.Error, match=message):
        compiled(512, 512, 512, solution=fields)


def test_multicast_needs_aligned_operands():
    with pytest.raises(rr.Error, match="cannot share"):
        Variant(LARGE, align=2).compile()


@pytest.mark.parametrize("dtype", [rr.f64, rr.fp8_fnuz])
def test_a_type_that_the_chip_lacks_is_refused(dtype):
    with pytest.raises(rr.UnsupportedError, match=dtype.name):
        compiled(512, 512, 512, dtype)


def test_a_saved_kernel_keeps_its_tensor_maps(tmp_path):
    kernel = compiled(500, 512, 512)
    kernel.save(tmp_path / "k.co")
    loaded = rr.load(tmp_path / "k.co")
    values = {"m": 500, "n": 512, "k": 512, **kernel._launcher.contract.launch_parameters}
    for index, tensor in enumerate(kernel.command.tensors):
        values |= {
            f"{tensor.name}.address": 4096 << index,
            f"{tensor.name}.stride_{tensor.axes[0]}": 512,
        }
    assert loaded.code_object == kernel.assembly.encode()
    assert loaded._launcher.evaluate(values) == kernel._launcher.evaluate(values)


def test_no_amd_toolchain_is_imported():
    program = """
import sys, rocroller as rr
x = rr.spec((256, 256), rr.bf16)
rr.compile(lambda a, b: a @ b, x, x, arch="sm_90a")
print([m for m in sys.modules if m.startswith(("rocroller.amd", "ziglang", "elftools", "rocm"))])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


def test_three_products_find_a_tile_where_all_are_too_narrow_to_share():
    x, w = rr.spec((2, 64), rr.bf16), rr.spec((64, 64), rr.bf16)
    kernel = rr.compile(lambda x, q, k, v: (x @ q.T, x @ k.T, x @ v.T), x, w, w, w, arch="sm_90a")
    assert len(kernel.command.products) == 3
