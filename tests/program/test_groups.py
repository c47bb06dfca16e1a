"""Commands with groups, and sorts: their reference, their Programs and their stored form."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from support.groups import Grouped, random_grouped

import rocroller as rr
from rocroller.choose.groups import GroupSizes
from rocroller.command import Command, Groups, Tensor
from rocroller.command.reference import reference
from rocroller.kernels import program_for
from rocroller.kernels.sorting import NO_SLOT, Sorting
from rocroller.program.interpret import interpret
from rocroller.program.listing import listing


def by_numpy(case, values):
    """Of a case with plain operands."""
    x, w = (values[name].astype(float) for name in "AB")
    if case.sources:
        exists = (values["rows"] >= 0) & (values["rows"] < len(x))
        x = np.where(exists[:, None], x[values["rows"] % len(x)], 0)
    out = np.zeros((len(x), w.shape[1]))
    for group, (start, end) in enumerate(itertools.pairwise([0, *case.ends])):
        out[start:end] = x[start:end] @ w[group].T
        if case.gated:
            up = x[start:end] @ values["B_up"][group].astype(float).T
            out[start:end] = np.maximum(out[start:end], up)
        if case.bias:
            out[start:end] += values["bias"][group].astype(float)
    return (out + values["residual"].astype(float) if case.residual else out).astype("f4")


@pytest.mark.parametrize("seed", range(12))
def test_the_reference_and_the_program_equal_numpy(seed):
    case = random_grouped(seed, "gfx942", 40, ["bf16"])
    command = case.command()
    values = case.values(command, seed)
    expected = by_numpy(case, values).astype(values["D"].dtype)
    np.testing.assert_array_equal(reference(command, values, case.extents)["D"], expected)
    if not case.fills:
        expected[case.ends[-1] :] = values["D"][case.ends[-1] :]
    if not case.sources:
        values["A"][case.ends[-1] :] = np.nan
    interpret(program_for(command, (8, 128, 128)), values, case.extents, parts=2)
    np.testing.assert_array_equal(values["D"], expected)
    assert Command.from_yaml(command.to_yaml()) == command


def test_a_listing_names_the_group_and_the_gathered_rows():
    command = Grouped.of("gfx942", (9, 8, 8), [4, 9], sources=3).command()
    text = listing(program_for(command, (16, 16, 16)))
    assert text.startswith("for each group of ends, m by 16, n by 16:")
    assert text.index("load rows[m]") < text.index("loop k") < text.index("load B[group, n, k]")
    assert "groups of m end at ends[b]" in str(command)


def test_groups_that_no_kernel_can_take_are_refused():
    plain = Grouped.of("gfx942", (9, 8, 8), [4, 9])
    command = plain.command()
    with pytest.raises(rr.Error, match="one int32 or int64 for each group"):
        replace(command, groups=Groups(replace(command.groups.ends, dtype=rr.f32)))
    with pytest.raises(rr.Error, match="must be contiguous"):
        replace(plain, gemm=replace(plain.gemm, trans="NN")).command()


def test_a_sort_in_chunks_is_stable():
    keys = np.random.default_rng(0).integers(-1, 7, 600).astype("i4")
    given, counts = (
        Tensor("keys", rr.i32, ("p",), "p", 4),
        Tensor("counts", rr.i32, ("g", "c"), "c", 4),
    )
    axes = {"ends": "g", "slots": "p", "sources": "p"}
    written = [Tensor(name, rr.i32, (axis,), axis, 4) for name, axis in axes.items()]
    sizes = {"p": 600, "g": 6, "c": 3}
    arrays = {x.name: np.zeros([sizes[a] for a in x.axes], "i4") for x in (counts, *written)}
    for command in (Sorting(given, counts), Sorting(given, counts, *written, choices=3)):
        interpret(program_for(command, (64, 128, 2)), arrays | {"keys": keys}, sizes, parts=2)
        assert Command.from_yaml(command.to_yaml()) == command
    order = [p for group in range(6) for p in np.flatnonzero(keys == group)]
    assert arrays["slots"][order].tolist() == list(range(arrays["ends"][-1]))
    assert arrays["sources"][: len(order)].tolist() == [p // 3 for p in order]
    assert (np.delete(arrays["slots"], order) == NO_SLOT).all()


@pytest.mark.parametrize(
    ("groups", "rows"), [(1, 100), (128, 8), (128, 512), (32, 4096), (8, 8192)]
)
@pytest.mark.parametrize("height", [8, 128, 144])
def test_the_expected_blocks_are_those_of_random_routing(groups, rows, height):
    sizes = np.random.default_rng(0).multinomial(rows, [1 / groups] * groups, 2000)
    blocks = np.ceil(sizes / height).sum(1).mean()
    assert GroupSizes(groups, rows).blocks(height) == pytest.approx(blocks, rel=0.01)
