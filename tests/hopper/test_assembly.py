"""Without a GPU: every variant assembles, with no spill and no serialised wgmma."""

import importlib.util
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from support import gemms
from support.gemms import Blocks, Gemm
from support.groups import Grouped
from support.hopper import ELEMENTWISE, SHARED_DESIGNS, VARIANTS, Variant
from support.layers import LORAS, PRODUCTS, ROWS, VIEWS

import rocroller as rr

QUICK = ("fused", "ping_pong", "skinny", "split_and_multicast", "stream_k", "fp8", "unaligned")
SHAPES = [(4096, 4096, 4096), (4864, 4096, 4160), (8192, 8192, 512), (1024, 1024, 16384)]
SHAPES += [(m, 4096, 4096) for m in (1, 48, 144, 336, 544, 1184, 2656, 3072)]
KINDS = {
    "plain": Variant({}, fused=False),
    "fused": Variant({}),
    "fp8": Variant({}, rr.fp8),
    "transposed": Variant({}, transposed="wy"),
    "float_output": Variant({}, out=rr.f32),
    "float": Variant({}, rr.f32, rr.f32),
    "unaligned": Variant({}, align=2),
    "unaligned_plain": Variant({}, fused=False, align=2),
}


@pytest.fixture(scope="module")
def assemble(tmp_path_factory):
    wheels = importlib.util.find_spec("nvidia")
    folders = wheels.submodule_search_locations if wheels else []
    found = [path for folder in folders for path in Path(folder).glob("*/bin/ptxas")]
    ptxas = found[0] if found else shutil.which("ptxas")
    if not ptxas:
        pytest.skip("needs ptxas: pip install nvidia-cuda-nvcc-cu12")
    folder = tmp_path_factory.mktemp("ptx")

    def report(text):
        (folder / "k.ptx").write_text(text)
        command = [ptxas, "-arch=sm_90a", "-v", "k.ptx", "-o", "k.cubin"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stderr

    return report


def faults(report):
    found = [line for line in report.splitlines() if re.search(r"\(C7\d+\)|warn", line)]
    return found + [report] * (" 0 bytes spill stores" not in report)


@pytest.mark.parametrize(
    "name",
    [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in VARIANTS],
)
def test_variant(assemble, name):
    assert faults(assemble(VARIANTS[name].compile().assembly)) == []


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_chosen_kernel(assemble, shape, kind):
    assert faults(assemble(KINDS[kind].compile(shape).assembly)) == []


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_elementwise(assemble, name):
    function, dtype = ELEMENTWISE[name]
    x = rr.spec((64, 64), dtype)
    assert faults(assemble(rr.compile(function, x, x, arch="sm_90a").assembly)) == []


@pytest.mark.parametrize("shape", [(4096, 4096), pytest.param((8, 50257), marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ROWS)
def test_rows(assemble, name, shape):
    x, weight = rr.spec(shape, rr.bf16), rr.spec(shape[-1:], rr.bf16)
    assert faults(assemble(rr.compile(ROWS[name][0], x, weight, arch="sm_90a").assembly)) == []


@pytest.mark.parametrize(
    ("dtype", "block", "width"),
    [(rr.fp8, (1, 128), 4096), (rr.i8, (1, None), 4096), (rr.fp4, None, 4096), (rr.fp6, None, 77)],
    ids=str,
)
def test_quantizing(assemble, dtype, block, width):
    def layer(x, residual, weight):
        total = x + residual
        return total, rr.quantize(rr.rms_norm(total, weight), dtype, block=block)

    x, weight = rr.spec((4096, width), rr.bf16), rr.spec(width, rr.bf16)
    assert faults(assemble(rr.compile(layer, x, x, weight, arch="sm_90a").assembly)) == []


@pytest.mark.parametrize("in_cluster", [False, True])
def test_a_team_of_workgroups(assemble, in_cluster):
    x, solution = rr.spec((4, 2**16), rr.bf16), {"split_k": 8, "split_in_cluster": in_cluster}
    assert (
        faults(assemble(rr.compile(rr.softmax, x, arch="sm_90a", solution=solution).assembly)) == []
    )


@pytest.mark.parametrize("name", VIEWS)
def test_views(assemble, name):
    function, arguments = VIEWS[name]
    assert faults(assemble(rr.compile(function, *arguments(512), arch="sm_90a").assembly)) == []


@pytest.mark.parametrize("m", [16, pytest.param(4096, marks=pytest.mark.slow)])
def test_swiglu(assemble, m):
    x, w = rr.spec((m, 4096), rr.bf16), rr.spec((14336, 4096), rr.bf16)
    kernel = rr.compile(PRODUCTS["swiglu"][0], x, w, w, arch="sm_90a")
    assert faults(assemble(kernel.assembly)) == []


@pytest.mark.parametrize(
    "design", [None, *(pytest.param(x, marks=pytest.mark.slow) for x in SHARED_DESIGNS)], ids=str
)
@pytest.mark.parametrize("name", ["plain", "two halves"])
def test_lora(assemble, name, design):
    x, t = rr.spec((4096, 4096), rr.bf16), rr.spec((4096, 16), rr.bf16)
    kernel = rr.compile(LORAS[name], x, x, t, t, arch="sm_90a", solution=design)
    assert faults(assemble(kernel.assembly)) == []


def test_the_check_sees_a_serialised_wgmma_and_a_spill(assemble):
    text = VARIANTS["plain"].compile().assembly
    first_sum = re.search(r"wgmma.mma_async\S+ \{(%r\d+)", text)[1]
    meddling = text.replace("wgmma.commit", f"neg.f32 {first_sum}, {first_sum}; wgmma.commit")
    assert "GMMA" in faults(assemble(meddling))[0]
    text = VARIANTS["unaligned_without_room"].compile().assembly
    assert faults(assemble(text.replace(".reqntid 384", ".reqntid 640")))


QUANTISED = {
    "block_fp8": ("fp8", "fp8", (Blocks((1, 128), along_k=False), Blocks((128, 128)))),
    "int4": ("bf16", "u4", (None, Blocks((1, 128), "bf16", "u8", along_k=False))),
    "mxfp4": ("bf16", "fp4", (None, "separate")),
    "int8": ("f16", "i8", (None, Blocks((1, 64)))),
}


@pytest.mark.parametrize("m", [16, *(pytest.param(m, marks=pytest.mark.slow) for m in (128, 4096))])
@pytest.mark.parametrize("name", QUANTISED)
def test_quantised_product(assemble, name, m):
    a, b, scales = QUANTISED[name]
    case = Gemm("sm_90a", (m, 7168, 4096), a, b, "bf16", output_unit="n", scales=scales)
    solution = rr.Solution.choose(case.command(), case.arch, case.extents)
    assert faults(assemble(gemms.generate(replace(case, solution=solution)).assembly)) == []


@pytest.mark.slow
@pytest.mark.parametrize("depth", [32, 64, 80, 96, 128, 192, 256])
@pytest.mark.parametrize("kind", ["causal", "not causal", "decode", "chunked", "fp8"])
def test_chosen_attention(assemble, depth, kind):
    dense, tokens = rr.spec((8, 16, 4608, depth), rr.bf16), 4096 if kind == "chunked" else 8
    cache = rr.spec((999, 16, 8, depth), rr.fp8 if kind == "fp8" else rr.bf16)
    tables = [rr.spec(shape, rr.i32) for shape in ((8, 512), 8, 9)]
    if "causal" in kind:
        function, args = lambda q: rr.attention(q, q, q, kind == "causal"), [dense]
    else:
        function = lambda q, x, table, n, starts: rr.paged_attention(q, x, x, table, n, starts)  # noqa: E731
        args = [rr.spec((tokens, 32, depth), rr.bf16), cache, *tables]
    assert faults(assemble(rr.compile(function, *args, arch="sm_90a").assembly)) == []


@pytest.mark.slow
@pytest.mark.parametrize("rows", [8, 512, 4096, 32768, 2**18])
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("weights", ["bf16", "fp8", "int4", "mxfp4"])
def test_chosen_grouped_kernel(assemble, weights, gated, rows):
    options = {"sources": 9 * gated, "gated": gated, "bias": True}
    case = Grouped.of("sm_90a", (rows, 1536, 2048), [0] * 128, weights, "bf16", **options)
    assert faults(assemble(case.generate().assembly)) == []
