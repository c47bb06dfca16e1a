"""The exported header of a Hopper kernel launches what Python would: recorded, and on the card."""

import ctypes
import re
import shutil
import subprocess
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from support import cuda_c
from support.attention_calls import operands, paged
from support.layers import normal

import rocroller as rr

RECORDER = Path(__file__).parents[1] / "support" / "stand_in" / "cuda_recorder.c"
WORKSPACE = 2**40
X, W = normal(200, 2048, dtype=rr.f16), normal(2, 136, 2048, dtype=rr.f16)
CASES = {  # the function, its arguments, and fields of its Solution
    "product": (lambda x, w, s: rr.relu(x @ w.T * s), (X, W[0], 0.5), {}),
    "split": (lambda x, w: x @ w.T, (X, W[0]), {"split_k": 3, "split_in_cluster": False}),
    "odd": (lambda x, w: x @ w.T, (X[:, :1001].copy(), W[0, :, :1001].copy()), {}),
    "groups": (lambda x, w, e: rr.grouped_matmul(x, w.mT, e), (X, W, np.int32([70, 190])), {}),
    "rows": (lambda x: rr.softmax(x), (X,), {}),
    "attention": (lambda q, k, v: rr.attention(q, k, v, True), operands(queries=200, keys=200), {}),
    "pages": (lambda *args: rr.paged_attention(*args), paged([1, 1], [40, 900])[:5], {}),
}


def exported(name, args, folder):
    function, _, fields = CASES[name]
    kernel = rr.compile(function, *args, arch="sm_90a", solution=fields, name="k")
    return kernel, kernel.export_c(folder)


def caller(header, values):
    """C for a function that launches the kernel with a Python launch's sizes and addresses."""
    fields = re.search(r"(?s)typedef struct \{(.*?)\} k_args", header.read_text())[1]
    lines = []
    for field in re.findall(r"(\w+);", fields):
        symbol = re.sub(r"_(stride_\w+)$", r".\1", re.sub("_data$", ".address", field))
        cast = "(void*)" if field.endswith("_data") else ""
        lines.append(f"args.{field} = {cast}{0.5 if field.endswith('_value') else values[symbol]};")
    body = f"k_args args; {' '.join(lines)} return k_launch(&args, workspace, NULL);"
    return f'#include "{header}"\nint call(void* workspace) {{ {body} }}\n'


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_it_gives_the_driver_what_python_would(name, tmp_path):
    compiler = cuda_c.gcc()
    kernel, header = exported(name, CASES[name][1], tmp_path)
    values, contract = kernel.bind(*CASES[name][1])._values, kernel._launcher.contract
    sizes = [*(0 for _ in contract.tensor_maps), *(each.size for each in contract.arguments), -1]
    (tmp_path / "main.c").write_text(
        f"{caller(header, values)}const int parameter_bytes[] = {{{str(sizes)[1:-1]}}};\n"
        f"int main(void) {{ return call((void*){WORKSPACE}); }}\n"
    )
    subprocess.run([*compiler, "-std=c99", "main.c", RECORDER], cwd=tmp_path, check=True)
    if shutil.which("g++"):
        subprocess.run(
            [*compiler, "-x", "c++", "-fsyntax-only", "main.c"], cwd=tmp_path, check=True
        )

    grid, arguments, fields = kernel._launcher.evaluate(values | {"workspace.address": WORKSPACE})
    expected, fields = [], iter(fields)
    for each in contract.tensor_maps:
        address, extents, strides, box = each.described([*islice(fields, len(each.fields))])
        expected.append(["map", address, *extents, *strides, *box])
    expected += [["code", len(kernel.code_object)], ["shared", contract.dynamic_lds]]
    expected.append(["launch", "k", grid[0], contract.block[0], *arguments])
    printed = subprocess.check_output([tmp_path / "a.out"], text=True)
    assert printed.splitlines() == [" ".join(map(str, line)) for line in expected]


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_it_gives_pythons_bits_on_the_card(name, tmp_path):
    if not rr.runtime.local_gpu("sm_90a"):
        pytest.skip("needs an H100 or H200")
    torch = pytest.importorskip("torch")
    args = [torch.from_numpy(x).cuda() if np.ndim(x) else x for x in CASES[name][1]]
    kernel, header = exported(name, args, tmp_path)
    launch = kernel.bind(*args)
    (tmp_path / "call.c").write_text(caller(header, launch._values))
    workspace = torch.zeros(max(launch.workspace_bytes, 1), dtype=torch.uint8, device="cuda")
    call = cuda_c.loaded(tmp_path / "call.c").call
    for _ in range(2):
        launch.outputs[0].fill_(torch.nan)
        assert call(ctypes.c_void_p(workspace.data_ptr())) == 0
        assert torch.equal(launch.outputs[0], kernel(*args))
