"""Reductions over blocks, and stores of packed codes, in Commands and on each back end."""

import numpy as np
import pytest
from support.waves import needs_mlir

import rocroller as rr
from rocroller import driver, runtime
from rocroller.command import Command, Tensor, node, storage
from rocroller.command.codes import code_of, largest
from rocroller.command.expand import call, expand
from rocroller.command.reference import reference
from rocroller.dtypes import f32, u32
from rocroller.kernels import program_for
from rocroller.program.interpret import interpret
from rocroller.program.listing import listing
from rocroller.solution import Solution

BACK_ENDS = [
    ("gfx942", "asm"),
    pytest.param("gfx1201", "asm", marks=pytest.mark.slow),
    pytest.param("gfx950", "rocdl", marks=[pytest.mark.slow, needs_mlir]),
    pytest.param("gfx1030", "rocdl", marks=[pytest.mark.slow, needs_mlir]),
]


def matrix(name, dtype, align=None, **options):
    return Tensor(name, dtype, ("m", "n"), "n", align or max(dtype.bits // 8, 1), **options)


def run(command, arrays, arch, backend="asm", sizes=None, **fixed):
    sizes = sizes or dict(zip("mn", arrays["x"].shape, strict=True))
    solution = Solution.choose(command, arch, sizes, **fixed)
    kernel = driver.build(command, solution, arch, "k", backend)
    assert not runtime.bind(kernel, arrays, sizes).run().findings
    return kernel


def block_sums(block, after_rows=False, align=None):
    """x + 1 is not 0 past a row's end, so a missing mask shows."""
    x = node.apply("add", node.load(matrix("x", f32, align)), node.constant(1, f32))
    if after_rows:
        x = node.apply("sub", x, node.reduce("maximum", x))
    total = node.reduce_blocks("add", x, block)
    sums = Tensor("sums", f32, ("m", "n"), "m", 4, block=block)
    return Command(((sums, total), (matrix("y", f32, align), node.apply("sub", x, total))))


def case_of_block_sums(shape, block, after_rows):
    x = np.random.default_rng(0).integers(-9, 9, shape).astype(np.float32)
    terms = x - x.max(-1, keepdims=True) if after_rows else x + 1
    sums = np.add.reduceat(terms, range(0, shape[1], block), 1)
    expected = {"sums": sums, "y": terms - sums.repeat(block, 1)[:, : shape[1]]}
    empty = {"sums": np.full(sums.shape, np.nan, np.float32, "F"), "y": np.full_like(x, np.nan)}
    return {"x": x, **empty}, expected


@pytest.mark.parametrize(("arch", "backend"), BACK_ENDS)
@pytest.mark.parametrize(
    ("width", "block", "after_rows", "fixed"),
    [
        (300, 128, False, {}),
        (77, 2, False, {}),
        (1100, 1024, False, {}),
        (45, 256, True, {}),
        (700, 32, True, {"tile": (2, 256, 128), "waves": (2, 1)}),
        (1500, 64, True, {"split_k": 2}),
    ],
)
def test_each_element_meets_its_blocks_sum(arch, backend, width, block, after_rows, fixed):
    command = block_sums(block, after_rows, 16 if width % 4 == 0 else 4)
    arrays, expected = case_of_block_sums((3, width), block, after_rows)
    kernel = run(command, arrays, arch, backend, **fixed)
    for name, wanted in expected.items():
        np.testing.assert_array_equal(arrays[name], wanted)
    assert after_rows or "s_barrier" not in kernel.assembly


@pytest.mark.parametrize("after_rows", [False, True])
def test_the_reference_and_the_interpreter_agree_with_numpy(after_rows):
    command = block_sums(16, after_rows)
    arrays, expected = case_of_block_sums((3, 75), 16, after_rows)
    found = reference(command, {"x": arrays["x"]})
    interpret(program_for(command, (2, 32, 16)), arrays, {"m": 3, "n": 75})
    for name, wanted in expected.items():
        np.testing.assert_array_equal(found[name], wanted)
        np.testing.assert_array_equal(arrays[name], wanted)


def test_blocks_are_saved_and_listed():
    command = block_sums(16)
    assert Command.from_yaml(command.to_yaml()) == command
    assert "reduce_blocks add by 16" in str(command)
    assert "sums[m:1, n/16]" in str(command)
    assert "store sums[m, n // 16]" in listing(program_for(command, (2, 32, 1)))


def test_a_tile_must_hold_whole_blocks():
    arrays, _ = case_of_block_sums((3, 300), 128, False)
    with pytest.raises(rr.Error, match="the tile cuts blocks of 128"):
        run(block_sums(128), arrays, "gfx942", tile=(4, 192, 1))


def test_what_a_command_refuses():
    x = node.load(matrix("x", f32))
    total, per_block = node.reduce_blocks("add", x, 32), matrix("y", f32, block=32)
    refused = {
        "blocks' reductions alone": (per_block, node.apply("add", x, total)),
        "its blocks' reductions": (per_block, node.reduce_blocks("add", x, 16)),
        "can come from a block's": (matrix("y", f32), node.reduce("add", total)),
        "can only be stored": (matrix("y", f32), node.convert(node.encode(x, rr.fp8), f32)),
        "along n": (Tensor("y", rr.fp4, ("m", "n"), "m"), node.encode(x, rr.fp4)),
    }
    for message, output in refused.items():
        with pytest.raises(rr.Error, match=message):
            Command((output,))
    with pytest.raises(rr.Error, match="a power of two"):
        node.reduce_blocks("add", x, 96)


def near_ties(dtype):
    """Each number of the type, each midpoint, their neighbours in f32, and extremes."""
    numbers = np.arange(2**dtype.bits, dtype=np.uint8).view(dtype.numpy).astype(np.float32)
    numbers = np.unique(np.abs(numbers[np.isfinite(numbers)]))
    exact = np.concatenate([numbers, (numbers[1:] + numbers[:-1]) / 2, np.float32([1e-44, 3e38])])
    sizes = np.concatenate([exact, *(np.nextafter(exact, np.float32(x)) for x in (0, np.inf))])
    return np.concatenate([sizes, -sizes])


def rounded(values, dtype):
    return values.clip(-largest(dtype), largest(dtype)).astype(dtype.numpy)


@pytest.mark.parametrize("dtype", node.CODE_TYPES, ids=str)
def test_codes_are_those_of_ml_dtypes(dtype):
    x = near_ties(dtype)[None]
    command = Command(((matrix("y", u32), code_of(node.load(matrix("x", f32)), dtype)),))
    found = reference(command, {"x": x})["y"]
    np.testing.assert_array_equal(found, rounded(x, dtype).view(np.uint8))


@pytest.mark.parametrize(("arch", "backend"), BACK_ENDS)
@pytest.mark.parametrize(
    ("dtype", "width", "align"),
    [(rr.fp4, 96, 16), (rr.fp4, 97, 1), (rr.fp6, 208, 4), (rr.bf6, 201, 1), (rr.fp8, 768, 16)],
    ids=str,
)
def test_codes_are_packed_with_zeros_at_a_lines_end(arch, backend, dtype, width, align):
    x = np.resize(near_ties(dtype), (3, width))
    source = node.load(matrix("x", f32, 16 if align > 1 else 4))
    value = node.select(
        node.apply("lt", node.index("n"), node.constant(width, u32)), source, node.constant(1, f32)
    )
    command = Command(((matrix("y", dtype, align), node.encode(value, dtype)),))
    expected = storage.packed(rounded(x, dtype))
    y = np.full((3, expected.shape[1] + 48), 0xAB, np.uint8)
    run(command, {"x": x, "y": y[:, :-48]}, arch, backend)
    np.testing.assert_array_equal(y[:, :-48], expected)
    assert (y[:, -48:] == 0xAB).all()


def divided(x, y, error):
    """The recipe in exact arithmetic, with a reciprocal that is so many ulps off."""
    leaves = [node.load(matrix(name, f32)) for name in "xy"]
    divisor = leaves[1] if np.ndim(y) else node.constant(y, f32)
    (quotient,) = expand([call("rounded_div", leaves[0], divisor)])

    def roughened(old, args):
        new = node.node(old.op, old.dtype, args, old.source)
        if old.op != "rcp":
            return new
        return node.bitcast(
            node.apply("add", node.bitcast(new, rr.i32), node.constant(error, rr.i32)), f32
        )

    (quotient,) = node.rebuild([quotient], roughened)
    return reference(Command(((matrix("z", f32), quotient),)), {"x": x, "y": y})["z"]


@pytest.mark.parametrize("step", [4099, pytest.param(1, marks=pytest.mark.slow)])
def test_a_rounded_quotient_is_ieees(step):
    """With a step of 1, for every mantissa. The one of all ones comes first."""
    every = np.arange(2**30 - 1, 2**30 - 1 - 2**23, -step, np.uint32).view(np.float32)
    for mantissas in np.array_split(every[None], 1 if step > 1 else 64, 1):
        ones, others = np.ones_like(mantissas), np.random.default_rng(0).permutation(mantissas, 1)
        for x, error in ((ones, -2), (ones, -1), (ones, 1), (ones, 2), (others, 1)):
            np.testing.assert_array_equal(divided(x, mantissas, error), x / mantissas)
        for top in (448, 240, 57344, 127):
            np.testing.assert_array_equal(divided(mantissas, top, 0), mantissas / np.float32(top))
