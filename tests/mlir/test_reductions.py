"""gpu.all_reduce gives every thread the whole workgroup's result."""

import math
from pathlib import Path

import numpy as np
import pytest

from rocroller import emulator
from rocroller.errors import Error
from rocroller.mlir.module import Module

pytest.importorskip("flydsl", reason="needs the [mlir] extra")

BLOCKS = [(192, 1, 1), (1, 1, 1), (24, 1, 1), (65, 1, 1), (7, 5, 3), (1000, 1, 1), (32, 32, 1)]
FLAT_ID = """
%x = gpu.thread_id x  %y = gpu.thread_id y  %z = gpu.thread_id z
%w = gpu.block_dim x  %h = gpu.block_dim y
%t = affine.apply affine_map<(x, y, z)[w, h] -> ((z * h + y) * w + x)>(%x, %y, %z)[%w, %h]
"""
TYPES = {"i8": np.int8, "i32": np.int32, "i64": np.int64}
TYPES |= {"f16": np.float16, "f32": np.float32, "f64": np.float64}


def unsigned(function):
    return lambda x: function(x.view(f"u{x.itemsize}")).view(x.dtype)


INTEGER = {"add": np.sum, "mul": np.prod, "minsi": np.min, "maxsi": np.max}
INTEGER |= {"minui": unsigned(np.min), "maxui": unsigned(np.max), "and": np.bitwise_and.reduce}
INTEGER |= {"or": np.bitwise_or.reduce, "xor": np.bitwise_xor.reduce}
FLOAT = {"add": np.sum, "mul": np.prod, "minnumf": np.min, "maxnumf": np.max}
FLOAT |= {"minimumf": np.min, "maximumf": np.max}


def compiled(arch, kernels):
    """Each kernel has a type, and lines that make %r from the thread's own %v."""
    functions = "".join(
        f"gpu.func @{name}(%data: memref<1024x{type_}>) kernel "
        f'attributes {{rocdl.flat_work_group_size = "1,1024"}} {{{FLAT_ID}'
        f"%v = memref.load %data[%t] : memref<1024x{type_}>\n{lines}\n"
        f"memref.store %r, %data[%t] : memref<1024x{type_}>\ngpu.return }}\n"
        for name, (type_, lines) in kernels.items()
    )
    text = f"module attributes {{gpu.container_module}} {{ gpu.module @m {{\n{functions}}} }}"
    Path("k.mlir").write_text(text)
    return Module("k.mlir", arch).code_object(None)


def reduced(code_object, kernel, block, values):
    data = np.resize(values, 1024)
    assert not emulator.run(code_object, 1, block, [data], kernel).findings
    (result,) = set(data[: len(values)].tolist())
    return result


def named(op, type_):
    return type_, f"%r = gpu.all_reduce {op} %v uniform {{}} : ({type_}) -> {type_}"


WITH_BODY = """%r = gpu.all_reduce %v {
^entry(%a: i32, %b: i32):
  %less = arith.cmpi slt, %a, %b : i32
  cf.cond_br %less, ^second, ^first
^first: gpu.yield %a : i32
^second: gpu.yield %b : i32
} : (i32) -> i32"""
IN_LOOP = """%c0 = arith.constant 0 : index  %c1 = arith.constant 1 : index
%c2 = arith.constant 2 : index
%r = scf.for %i = %c0 to %c2 step %c1 iter_args(%s = %v) -> i32 {
  %sum = gpu.all_reduce add %s uniform {} : (i32) -> i32
  scf.yield %sum : i32
}"""


@pytest.mark.parametrize("arch", ["gfx942", pytest.param("gfx1201", marks=pytest.mark.slow)])
def test_any_workgroup_size(arch):
    kernels = {"sum": named("add", "i32"), "body": ("i32", WITH_BODY), "twice": ("i32", IN_LOOP)}
    code_object = compiled(arch, kernels)
    for block in BLOCKS:
        ids = np.arange(math.prod(block), dtype=np.int32)
        assert reduced(code_object, "sum", block, ids) == ids.sum()
        assert reduced(code_object, "body", block, ids - 2000) == ids[-1] - 2000
        assert reduced(code_object, "twice", block, ids) == ids.sum() * len(ids)


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["gfx90a", "gfx1100"])
def test_every_reduction_and_type(arch):
    cases = [(op, t) for t in TYPES for op in (FLOAT if t.startswith("f") else INTEGER)]
    code_object = compiled(arch, {f"{op}_{t}": named(op, t) for op, t in cases})
    random = np.random.default_rng(0)
    for op, t in cases:
        values = random.choice([-1, 1], 171).astype(TYPES[t])
        values[[-1, 100, 40]] = 3, -5, 7
        expected = (FLOAT if t.startswith("f") else INTEGER)[op](values).astype(values.dtype)
        assert reduced(code_object, f"{op}_{t}", len(values), values) == expected, (op, t)


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "lanes"), [("gfx942", 64), ("gfx1201", 32)])
def test_subgroups_and_their_clusters(arch, lanes):
    line = "%r = gpu.subgroup_reduce {} %v {} : ({t}) -> {t}"
    kernels = {"sum": ("f32", line.format("add", "", t="f32"))}
    kernels["least"] = "i64", line.format("minsi", "cluster(size = 4, stride = 2)", t="i64")
    code_object, threads = compiled(arch, kernels), np.arange(107)
    values = np.random.default_rng(0).integers(-99, 99, 1024)
    for kernel, dtype, groups, reduce in (
        ("sum", np.float32, threads // lanes, np.sum),
        ("least", np.int64, threads & ~6, np.min),
    ):
        data = values.astype(dtype)
        assert not emulator.run(code_object, 1, len(threads), [data], kernel).findings
        assert data[threads].tolist() == [reduce(values[threads[groups == g]]) for g in groups]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (IN_LOOP.replace("uniform", ""), r"k.mlir:\d+:\d+: all threads must reach"),
        (
            "%n = arith.constant 24 : i32\n%r, %ok = gpu.shuffle xor %v, %n, %n : i32",
            "a power of two",
        ),
        ("%r = gpu.subgroup_reduce add %v cluster(size = 128) : (i32) -> i32", "wider than a wave"),
    ],
    ids=["not uniform", "odd width", "wide cluster"],
)
def test_what_would_be_wrong_is_refused(lines, expected):
    with pytest.raises(Error, match=expected):
        compiled("gfx942", {"k": ("i32", lines)})
