"""Emitted kernels, called through their C on the stand-in HIP or on Hopper, against plain NumPy."""

import ctypes
import re
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support import cuda_c
from support.client import run
from support.ptx import simulated_hopper
from support.stand_in_hip import StandIn, compile_library, fake_cupy

import rocroller as rr
from rocroller.runtime import tuning_table

RNG = np.random.default_rng(0)
LINE = "hipblaslt-bench -m 64 -n 32 -k 128 --transA T"
CALLER = """
#include "rocroller_gemm.h"
int pick(const NAME_args* args) { return NAME_pick(args); }
const char* why_not(const NAME_args* args) { return NAME_why_not(args); }
size_t workspace_bytes(const NAME_args* args) { return NAME_workspace_bytes(args); }
int launch(const NAME_args* args, void* workspace) { return NAME_launch(args, workspace, 0); }
"""
C_TYPES = {"int64_t": ctypes.c_int64, "float": ctypes.c_float, "void*": ctypes.c_void_p}


class OnHip:
    chip = "gfx942"

    def __init__(self, folder):
        self._stand_in = StandIn(folder)
        self.cupy = fake_cupy(self._stand_in)

    def loaded(self, source):
        strict = ("-std=c99", "-Wall", "-Wextra", "-Werror", self._stand_in.path)
        return ctypes.CDLL(str(compile_library(source, Path("caller.so").resolve(), *strict)))


class OnHopper:
    chip, loaded = "sm_90a", staticmethod(cuda_c.loaded)

    def __init__(self):
        self.cupy = pytest.importorskip("cupy")


@pytest.fixture(scope="module")
def on_hip(tmp_path_factory):
    return OnHip(tmp_path_factory.mktemp("hip"))


@pytest.fixture
def stand_in(on_hip, monkeypatch):
    monkeypatch.setenv("ROCROLLER_EMULATE", "1")
    return on_hip


@pytest.fixture(params=["stand_in", pytest.param("hopper", marks=pytest.mark.gpu)])
def machine(request):
    if request.param == "stand_in":
        return request.getfixturevalue("stand_in")
    if not rr.runtime.local_gpu("sm_90a"):
        pytest.skip("needs an H100 or H200")
    return OnHopper()


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Emitted:
    """The one family of a list, compiled."""

    def __init__(self, machine, text, name, file="list.txt"):
        Path(file).write_text(text)
        chip = re.match(r"gemm_(\w+?)_[NT]{2}_", name)[1]
        self.outcome = run(f"tune {file} --arch {chip} --budget 1 -j 1 -o table.json --emit out")
        assert self.outcome.code == 0, self.outcome.err
        Path("out/caller.c").write_text(CALLER.replace("NAME", name))
        self.library, self._cupy = machine.loaded(Path("out/caller.c")), machine.cupy
        self.library.workspace_bytes.restype = ctypes.c_size_t
        self.library.why_not.restype = ctypes.c_char_p
        body = re.search(r"typedef struct \{(.*?)\}", Path(f"out/{name}_0.h").read_text(), re.S)[1]
        declared = re.findall(r"(\S+) ([\w, ]+);", body.replace("const ", ""))
        fields = [(n, C_TYPES[type_]) for type_, names in declared for n in names.split(", ")]
        self.Args = type("Args", (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})

    def call(self, output, **given):
        """D, and the number of the kernel. An array is given by its tensor's name."""
        args, there = self.Args(), {}
        for name, value in (given | {"D": output}).items():
            if isinstance(value, np.ndarray):
                there[name] = self._cupy.asarray(value)
                name, value = f"{name}_data", there[name].data.ptr
            setattr(args, name, value)
        pointer = ctypes.byref(args)
        scratch = self._cupy.asarray(np.zeros(self.library.workspace_bytes(pointer) + 1, np.uint8))
        status = self.library.launch(pointer, ctypes.c_void_p(scratch.data.ptr))
        assert status == 0, self.library.why_not(pointer)
        assert self.library.why_not(pointer) is None
        return there["D"].get().astype(float), self.library.pick(pointer)


def drawn(*shape, dtype=np.float32):
    return (RNG.integers(-4, 5, shape) / 4).astype(dtype)


def gelu(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def blas(m, n, k):
    """The sizes and strides of a dense TN product. In NumPy, its D is [n, m]."""
    strides = {"A_stride_m": k, "B_stride_n": k, "C_stride_n": m, "D_stride_n": m}
    return {"m": m, "n": n, "k": k, **strides}


def test_bias_activation_and_scales_at_the_listed_size_and_any_other(machine):
    flags = "--bias_vector --activation_type gelu --scaleA 2 --scaleB 1 --scaleC --scaleD"
    epilogue = "scaleAvec_scaleB_scalealphavec_scaleC_scaleD_bias_f16_gelu"
    name = f"gemm_{machine.chip}_TN_half_half_half_{epilogue}"
    family = Emitted(machine, f"{LINE} {flags} --scaleAlpha_vector", name)
    for (m, n, k), kernel in {(64, 32, 128): 0, (37, 19, 51): 1, (1, 3, 1): 1}.items():
        a, b, c, bias = (drawn(*s, dtype=np.float16) for s in ((m, k), (n, k), (n, m), (m,)))
        scales = {"scale_A": drawn(m), "scale_alpha": drawn(m), "scale_B": np.float32([0.5])}
        scales |= {"scale_C": np.float32([3]), "scale_D": np.float32([-2])}
        arrays = {"A": a, "B": b, "C": c, "bias": bias, **scales}
        d, picked = family.call(c * 0, **blas(m, n, k), **arrays, alpha_value=2, beta_value=0.25)
        product = 2 * scales["scale_A"] * scales["scale_alpha"] * 0.5 * (b.astype(float) @ a.T)
        np.testing.assert_allclose(d, -2 * gelu(product + 0.25 * 3 * c + bias), 1e-3, 1e-4)
        assert picked == kernel
    misplaced = family.Args(**blas(8, 8, 8), A_data=1)
    assert b"address and strides of A" in family.library.why_not(ctypes.byref(misplaced))
    assert family.library.launch(ctypes.byref(misplaced), None) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("activation", "function", "bounds"),
    [
        ("relu", lambda x: np.maximum(x, 0), {}),
        ("swish", lambda x: x / (1 + np.exp(-x)), {}),
        ("sigmoid", lambda x: 1 / (1 + np.exp(-x)), {}),
        (
            "clamp",
            lambda x: x.clip(-1, 2),
            {"activation_arg1_value": -1, "activation_arg2_value": 2},
        ),
    ],
)
def test_each_activation(stand_in, activation, function, bounds):
    name = f"gemm_gfx942_TN_float_float_float_{activation}"
    family = Emitted(stand_in, f"{LINE} -r s --activation_type {activation}", name)
    a, b = drawn(64, 128), drawn(32, 128)
    d, _ = family.call(drawn(32, 64), **blas(64, 32, 128), A=a, B=b, alpha_value=1, **bounds)
    np.testing.assert_allclose(d, function(b.astype(float) @ a.T), 1e-5, 1e-6)


def test_aiters_product_is_row_major_with_a_scale_for_each_token(stand_in):
    text = "M,N,K,q_dtype_w,bias\n16,64,128,torch.int8,True"
    name = "gemm_gfx942_TN_int8_int8_bf16_rowmajor_scaleAvec_scaleBvec_bias_bf16"
    family = Emitted(stand_in, text, name, "a8w8_bpreshuffle_untuned_gemm.csv")
    for m in (16, 1):
        x, w = (RNG.integers(-9, 9, (rows, 128)).astype(np.int8) for rows in (m, 64))
        shuffled = w.reshape(4, 16, 4, 2, 16).transpose(0, 2, 3, 1, 4).reshape(64, 128)
        per_row, per_column, bias = drawn(m), drawn(64), drawn(64, dtype=ml_dtypes.bfloat16)
        sizes = {"m": m, "n": 64, "k": 128, "A_stride_m": 128, "B_stride_n": 128, "D_stride_m": 64}
        arrays = {"A": x, "B": shuffled, "scale_A": per_row, "scale_B": per_column, "bias": bias}
        d, _ = family.call(np.zeros((m, 64), bias.dtype), **sizes, **arrays, alpha_value=1)
        wanted = (x.astype(float) @ w.T) * per_row[:, None] * per_column + bias.astype(float)
        np.testing.assert_allclose(d, wanted, 2**-8)


@pytest.mark.slow
def test_swizzled_block_scales(stand_in):
    flags = "-r s --a_type f4_r --b_type f4_r --scaleA 1001 --scaleB 1001"
    family = Emitted(
        stand_in, f"{LINE.replace('128', '256')} {flags}", "gemm_gfx950_TN_fp4_fp4_float"
    )
    a, b = (
        rr.quantize(drawn(rows, 256) * RNG.lognormal(0, 2, (rows, 1)), rr.fp4) for rows in (64, 32)
    )
    arrays = {"A": a.data, "B": b.data, "scale_A_stride_m": 8, "scale_B_stride_n": 8}
    for name, operand in (("scale_A", a), ("scale_B", b)):
        arrays[name] = operand.scales.reshape(-1, 2, 16, 1, 2, 4).transpose(0, 3, 5, 2, 4, 1).copy()
    d, _ = family.call(drawn(32, 64), **blas(64, 32, 256), **arrays, alpha_value=1)
    np.testing.assert_allclose(d, b.dequantize() @ a.dequantize().T, 1e-5)


@pytest.mark.slow
def test_int4_weights_at_the_tuned_size_and_another(machine):
    text = "M,N,K,trans_A,type_A,type_B,out,scaleType_A,zeroType_A\n64,32,128,T,u4,f16,f32,f32,u8"
    family = Emitted(
        machine, text, f"gemm_{machine.chip}_TN_uint4_half_float_A_stfloat_bs32_ztuint8"
    )
    for m, n, k in ((64, 32, 128), (21, 5, 70)):
        blocks = (m, -(-k // 32))
        codes, zeros = RNG.integers(0, 256, (m, k // 2), "u1"), RNG.integers(0, 16, blocks, "u1")
        w = rr.scaled(codes, drawn(*blocks), rr.u4, block=(1, 32), zeros=zeros)
        x = drawn(n, k, dtype=np.float16)
        arrays = {"A": codes, "B": x, "scale_A": w.scales, "zero_A": zeros}
        strides = {"scale_A_stride_m": blocks[1], "zero_A_stride_m": blocks[1]}
        d, _ = family.call(drawn(n, m), **blas(m, n, k), **arrays, **strides, alpha_value=1)
        wanted = x.astype(float) @ w.dequantize().astype(np.float16).T
        np.testing.assert_allclose(d, wanted, atol=1e-3)


@pytest.mark.slow
def test_a_batch_that_shares_its_weights(machine):
    text = f"{LINE} -r s --batch_count 2 --stride_a 0 --any_stride --bias_vector"
    family = Emitted(machine, text, f"gemm_{machine.chip}_TN_float_float_float_batched_bias_f32")
    a, b, bias = drawn(64, 128), drawn(2, 32, 128), drawn(64)
    sizes = blas(64, 32, 128) | {"b": 2, "B_stride_b": 32 * 128, "D_stride_b": 32 * 64}
    d, _ = family.call(drawn(2, 32, 64), **sizes, A=a, B=b, bias=bias, alpha_value=1)
    np.testing.assert_array_equal(d, b @ a.T + bias)


@pytest.mark.slow
def test_an_entry_that_does_not_fit_gives_way_to_the_chooser(stand_in):
    Path("list.txt").write_text(LINE)
    assert run("tune list.txt --arch gfx942 --budget 1 -j 1 -o table.json").code == 0
    ((key, entry),) = tuning_table.read(table := Path("table.json")).items()
    table.write_text(
        tuning_table.dumps({key: entry._replace(solution=rr.Solution((512, 512, 64)))})
    )
    family = Emitted(stand_in, LINE, "gemm_gfx942_TN_half_half_half")
    a, b = drawn(64, 128, dtype=np.float16), drawn(32, 128, dtype=np.float16)
    d, _ = family.call(drawn(32, 64, dtype=a.dtype), **blas(64, 32, 128), A=a, B=b, alpha_value=1)
    np.testing.assert_array_equal(d, b @ a.T)
    assert "the chooser's is used" in family.outcome.err


@pytest.mark.slow
def test_hoppers_header_needs_only_cudas_driver():
    compiler = cuda_c.gcc()
    with simulated_hopper() as gpu:
        gpu.time = lambda work, stream: 1e-3  # it has no clock
        outcome = run("tune --shape 64x64x64 --hgemm --arch sm_90a --budget 1 -o t.json --emit out")
    assert outcome.code == 0, outcome.err
    Path("out/caller.c").write_text(CALLER.replace("NAME", "gemm_sm_90a_NN_half_half_half"))
    subprocess.run([*compiler, "-std=c99", "-fsyntax-only", "out/caller.c"], check=True)
