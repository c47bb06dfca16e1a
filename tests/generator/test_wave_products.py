"""Matrix instructions that feed each other and the vector ALU, driven by hand."""

import random

import numpy as np
import pytest
from support.machine_ir import assert_nothing_added, needs_llvm
from support.waves import AMD, BACKENDS, HandKernel, Tiles, bits, elements, instructions

from rocroller.dtypes import f16, f32, f64
from rocroller.expr import less

WITH_MATRIX = ["gfx908", "gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"]
POOL_WORDS = 32


def chain_of_addends(k, dtype, size=16):
    """Each product takes the last one's result as C, in other registers; then C is overwritten."""
    wave, tiles = k.wave, Tiles(k, dtype, size)
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-3, 4, (size, tiles.instruction.k)) for _ in range(2))
    operands = tiles.operand(a), tiles.operand(b)
    first, second, third = (tiles.accumulator() for _ in range(3))
    wave.multiply(tiles.instruction, first, operands, 0, None)
    wave.multiply(tiles.instruction, second, operands, first, None)
    wave.multiply(tiles.instruction, second, operands, second, None)
    wave.multiply(tiles.instruction, third, operands, second, None)
    wave.set(second, [0] * len(second))
    results = [tiles.result(its) for its in (first, second, third)]
    assembly = k.run()
    for result, times in zip(results, (1, 0, 4), strict=True):
        np.testing.assert_array_equal(result(), times * a @ b.T)
    return assembly


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("arch", WITH_MATRIX)
def test_the_addend_is_zero_or_the_result_or_other_registers(arch, backend):
    assembly = chain_of_addends(HandKernel(arch, backend), f16)
    if backend == "asm":
        first = next(x for x in instructions(assembly) if x.startswith(("v_mfma", "v_wmma")))
        assert first.endswith(", 0") == (arch != "gfx908")


@pytest.mark.parametrize("arch", ["gfx908", "gfx90a", "gfx942", "gfx950"])
def test_a_result_is_the_next_factor(arch):
    """A lane's first f32 result is row 4 * group of its column: as B, k is that group."""
    k = HandKernel(arch)
    tiles, rng = Tiles(k, f32), np.random.default_rng(0)
    a, b = (rng.integers(-3, 4, (16, 4)) for _ in range(2))
    left, first, second = tiles.operand(a), tiles.accumulator(), tiles.accumulator()
    k.wave.multiply(tiles.instruction, first, (left, tiles.operand(b)), 0, None)
    k.wave.multiply(tiles.instruction, second, (left, first[0]), 0, None)
    k.wave.multiply(tiles.instruction, second, (left, second[0]), 0, None)  # B lies in the result
    result = tiles.result(second)
    k.run()
    np.testing.assert_array_equal(result(), a @ (a @ (a @ b.T)[::4])[::4])


@pytest.mark.parametrize("arch", ["gfx908", "gfx90a", "gfx942", "gfx950"])
def test_an_addend_that_is_not_forwarded(arch):
    """One is the result of another instruction, and one is a part of a larger result."""
    k = HandKernel(arch)
    wave, kinds = k.wave, [Tiles(k, f16), Tiles(k, f32), Tiles(k, f16, 32)]
    ones = [(t.operand(np.ones((t.size, t.instruction.k))),) * 2 for t in kinds]
    half, single, large = (tiles.instruction for tiles in kinds)
    total, whole, part = (tiles.accumulator() for tiles in (kinds[0], kinds[2], kinds[0]))
    wave.multiply(half, total, ones[0], 0, None)
    wave.multiply(single, total, ones[1], total, None)
    wave.multiply(large, whole, ones[2], 0, None)
    wave.multiply(half, part, ones[0], whole[4:8], None)
    results = [kinds[0].result(its) for its in (total, part)]
    k.run()
    assert (results[0]() == half.k + single.k).all() and (results[1]() == half.k + large.k).all()


@pytest.mark.parametrize("arch", ["gfx908", "gfx90a", "gfx942", "gfx950"])
def test_an_addend_is_overwritten_only_once_it_is_read(arch):
    k = HandKernel(arch)
    tiles = Tiles(k, f16)
    ones = tiles.operand(np.ones((16, tiles.instruction.k)))
    addend, total = tiles.accumulator(), tiles.accumulator()
    k.wave.set(addend, [bits(1)] * 4)
    k.wave.multiply(tiles.instruction, total, (ones, ones), addend, None)
    k.wave.set(addend, [0] * 4)
    result = tiles.result(total)
    k.run()
    assert (result() == tiles.instruction.k + 1).all()


def random_program(arch, seed, hot, **options):
    """Any operation may follow any other, on so few registers that most depend on each other.
    Returns the assembly and the registers' last bits."""
    k, pick = HandKernel(arch), random.Random(seed)
    wave, rng = k.wave, np.random.default_rng(seed)
    data = rng.standard_normal((3, k.lanes, POOL_WORDS)).astype(np.float32)
    pools, source = [k.read(its) for its in data], k.buffer(data)
    rows = pick.sample(k.target.instructions, min(len(k.target.instructions), 3))
    rows += [row for row in k.target.instructions if row.a is f64 and seed % 2]
    if arch == "gfx908":  # there LLVM charges a result with the passes of any slower one since
        rows = [row for row in rows if row.size == rows[0].size]

    def some(words):
        first = pick.choice([0, 0, 2, 4, 8] if words > 1 else [0, 0, 1, 2, 4])
        return pick.choice(pools)[first : first + words]

    def multiply():
        row = pick.choice(rows)
        tiles = Tiles(k, row.a, row.size, row)
        types = (f32, f32) if row.widens else (row.a, row.b)
        operands = tuple(some(tiles.depth * dtype.bits // 32) for dtype in types)
        into = some(tiles.slots * row.accumulator.bits // 32)
        wave.multiply(row, into, operands, pick.choice([into, some(len(into)), 0]), None)

    def compute():
        op, dtype, arity = pick.choice([("fma", f32, 3), ("exp2", f32, 1), ("fma", f64, 3)])
        words = pick.choice([1, 2]) if dtype is f32 else 2
        into, *operands = (elements(some(words), dtype.bits // 32) for _ in range(arity + 1))
        wave.compute(op, dtype, *operands, into=into)

    def exchange():
        moved = wave.exchange([some(1)], 1 << pick.randrange(k.lanes.bit_length() - 1))
        wave.compute("add", f32, moved, moved, into=[some(1)])

    def load():
        index = wave.uniform(some(1)) % 4 if pick.random() < 0.5 else 0
        wave.load(some(2), source, (wave.lane + index) * 8, 8)

    def lds():
        if pick.random() < 0.5:
            wave.lds_write(some(2), wave.lane * 8, 8, "x")
        else:
            wave.lds_read(some(2), wave.lane * 8, 8, "x")

    def sometimes():
        with wave.when(less(0, trip)):
            pick.choice(operations[:-1])()

    operations = [*([multiply] * 4 if rows else []), compute, exchange, load, lds, sometimes]
    wave.lds_write(some(2), wave.lane * 8, 8, "x")
    trip = wave.variable(0)
    with wave.loop(hot):
        for step in range(60):
            wave.note(f"step {step % 5}")
            pick.choice(operations)()
        wave.assign(trip, trip + 1)
        wave.leave_unless(less(trip, 2))
    out = k.write([word for pool in pools for word in elements(pool[:16])], np.uint32)
    return k.run(lds_bytes=8 * k.lanes, **options), out


@pytest.mark.parametrize("arch", WITH_MATRIX)
def test_the_emulator_finds_no_hazard_in_a_random_program(arch):
    random_program(arch, seed=1, hot=False)


@pytest.mark.slow
@needs_llvm
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("arch", [name for name in AMD if name not in ("gfx1151", "gfx1200")])
def test_nor_does_llvm_and_scheduling_changes_no_bit(arch, seed):
    plain, expected = random_program(arch, seed, hot=False)
    shuffled, found = random_program(arch, seed, hot=True, scheduler="Random")
    np.testing.assert_array_equal(found, expected)
    assert_nothing_added(plain, arch)
    assert_nothing_added(shuffled, arch)
