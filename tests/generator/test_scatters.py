"""Scatters, and unrelated outputs in one Command: interpreted, emulated and simulated."""

import re
from dataclasses import replace

import numpy as np
import pytest
from support.ptx import simulated_hopper
from support.scatters import PARTS, Merged
from support.waves import needs_mlir

import rocroller as rr
from rocroller.command import Command, Operand, Tensor, node
from rocroller.command.reference import reference
from rocroller.driver import backends

slow = pytest.mark.slow
X, AT = Tensor("x", rr.bf16, ("m", "n"), "n"), Tensor("at", rr.i32, ("m",), "m", 4)
CACHE = Tensor("cache", rr.bf16, ("m", "n", "t"), "n")
UPDATE = node.scatter(node.load(X), node.load(AT))


@pytest.mark.parametrize("seed", range(4))
def test_the_interpreter_equals_numpy(seed):
    merged = Merged(seed, PARTS, rows=seed % 2)
    merged.interpret()
    assert Command.from_yaml(merged.command.to_yaml()) == merged.command


@pytest.mark.parametrize("arch", ["gfx942", "sm_90a"])
def test_every_kind_of_part_beside_the_others(arch):
    with simulated_hopper():
        Merged(0, PARTS, rows=True).run(arch)


@slow
@pytest.mark.parametrize(
    ("arch", "backend"),
    [
        ("gfx950", "asm"),
        ("gfx1201", "asm"),
        pytest.param("gfx942", "rocdl", marks=needs_mlir),
        ("sm_90a", None),
    ],
)
def test_one_part_and_dozens_of_tensors(arch, backend):
    with simulated_hopper():
        for seed, parts in enumerate([*([part] for part in PARTS), None, PARTS * 3]):
            Merged(seed, parts).run(arch, backend)


@pytest.mark.parametrize(
    ("arch", "stores"), [("gfx942", {"buffer_store_dwordx4"}), ("sm_90a", {"st.global.v4.u32"})]
)
def test_rows_are_stored_in_wide_pieces(arch, stores):
    command = Command(((CACHE, UPDATE),))
    solution = rr.Solution.choose(command, arch, {"m": 8, "n": 1024})
    text = backends.generate(command, solution, arch).assembly
    assert {*re.findall(r"buffer_store\S+|st\.global\S+", text)} == stores


def test_the_reference_leaves_other_elements_alone():
    x, cache = np.arange(6).reshape(3, 2).astype(rr.bf16.numpy), np.full((3, 2, 4), 9.0)
    command = Command(((CACHE, UPDATE),))
    found = reference(command, {"x": x, "at": np.int32([2, -1, 4]), "cache": cache})["cache"]
    cache[0, :, 2] = x[0]
    np.testing.assert_array_equal(found.astype(float), cache)
    assert "scatter %0, %1" in str(command)


def test_what_cannot_be_scattered_is_refused():
    a, b = (Operand(Tensor(axis, rr.bf16, (axis, "k"), "k")) for axis in "mn")
    product = node.convert(node.product(a, b), rr.bf16)
    for out, value, message in (
        (replace(X, name="y"), UPDATE, "axes m, n, t"),
        (CACHE, node.load(X), "axes m, n$"),
        (CACHE, node.scatter(UPDATE, node.load(AT)), "whole value"),
        (CACHE, node.scatter(product, node.load(AT)), "multiply matrices and scatter"),
    ):
        with pytest.raises(rr.Error, match=message):
            Command(((out, value),))
    with pytest.raises(rr.Error, match="must be i32"):
        node.scatter(node.load(X), node.index("n"))
