"""Each operation of a Wave, driven by hand through both back ends."""

import numpy as np
import pytest
from support.waves import (
    BACKENDS,
    ONE_OF_EACH_FAMILY,
    HandKernel,
    bits,
    count,
    elements,
    hot_loop,
    instructions,
)

from rocroller import expr
from rocroller.amd.packing import packed
from rocroller.dtypes import bf16, f16, f32, f64, fp8, i32, u32
from rocroller.expr import less

both_backends = pytest.mark.parametrize("backend", BACKENDS)
every_family = pytest.mark.parametrize("arch", ONE_OF_EACH_FAMILY)


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(dtype)


@both_backends
@every_family
def test_exchange_at_every_distance(arch, backend):
    k = HandKernel(arch, backend, waves=2)
    wave, x, wide = k.wave, normal(k.threads, 3), normal(k.threads, 1, dtype=np.float64)
    words, double, common = elements(k.read(x)), k.read(wide), wave.value(k.number(bits(7)))
    outs = {}
    for distance in (1 << bit for bit in range(k.lanes.bit_length() - 1)):
        doubled = wave.compute("add", f32, words, words)  # fresh results need wait states
        moved = wave.exchange([*doubled, common, bits(3)], distance)
        assert moved[-1] == bits(3)
        outs[distance] = k.write(moved), k.write(wave.exchange([double], distance), np.float64)
    k.run()
    for distance, (single, twice) in outs.items():
        partner = np.arange(k.threads) ^ distance
        np.testing.assert_array_equal(single[:, :3], 2 * x[partner])
        assert (single[:, 3:] == (7, 3)).all()
        np.testing.assert_array_equal(twice, wide[partner])


FORMULAS = [
    lambda i: i,
    lambda i: i * 4096 + 5,
    lambda i: i // 16,
    lambda i: i % 16,
    lambda i: i // 7,
    lambda i: i % 7,
    lambda i: expr.maximum(i, 0),
    lambda i: expr.minimum(i, 9),
    lambda i: expr.select(less(i, 0), 1, 2),
]


@both_backends
@pytest.mark.parametrize("arch", ["gfx908", "gfx942", "gfx1012", "gfx1201"])
@pytest.mark.parametrize("hot", [False, True])
def test_an_index_from_memory_is_signed_and_stays_in_its_loop(arch, backend, hot):
    k, table = HandKernel(arch, backend), np.array([3, -1, 100, -15, -14], np.int32)
    wave, out = k.wave, np.zeros((6, len(FORMULAS), k.lanes), np.int32)
    source, results, trip = k.buffer(table), k.buffer(out), wave.variable(0)
    with wave.loop(hot):
        index = wave.load_index(source, trip * 4)
        for i, formula in enumerate(FORMULAS):
            place = ((trip * len(FORMULAS) + i) * k.lanes + wave.lane) * 4
            wave.store(wave.value(formula(index) + wave.lane), results, place, 4)
        wave.assign(trip, trip + 1)
        wave.leave_unless(less(trip, 6))
    k.run()
    expected = np.array([[formula(i) for formula in FORMULAS] for i in (*table.tolist(), 0)])
    np.testing.assert_array_equal(out, expected[..., None] + np.arange(k.lanes))


@both_backends
@pytest.mark.parametrize("hot", [False, True])
def test_nothing_is_remembered_of_a_register_that_changes(backend, hot):
    k = HandKernel("gfx942", backend)
    wave, x = k.wave, normal(k.threads, 2)
    total, table = elements(k.read(x)), np.array([2, 3, 5], np.float32)
    source, step, trip = k.buffer(table), wave.variable(bits(1)), wave.variable(0)
    with wave.loop(hot):
        factor, before = wave.value(wave.load_index(source, trip * 4)), wave.value(step)
        wave.assign(step, step + (1 << 23))  # doubles it
        for term in (before, wave.value(step)):
            wave.compute("add", f32, total, [term] * 2, into=total)
        wave.compute("mul", f32, total, [factor] * 2, into=total)
        wave.assign(trip, trip + 1)
        wave.leave_unless(less(trip, 3))
    out = k.write(total)
    k.run()
    np.testing.assert_allclose(out, (((x + 3) * 2 + 6) * 3 + 12) * 5, 1e-6)


def test_invariants_and_arguments_still_leave_a_hot_loop():
    k = HandKernel("gfx942")
    wave, out = k.wave, np.zeros((3, 64), np.int32)
    results, trip = k.buffer(out), wave.variable(0)
    first = wave.load_index(k.buffer(np.array([5], np.int32)), 0)
    with wave.loop(hot=True):
        held = wave.materialize(first * k.number(3))
        wave.store(wave.value(held * 7 + wave.lane), results, trip * 256 + wave.lane * 4, 4)
        wave.assign(trip, trip + 1)
        wave.leave_unless(less(trip, 3))
    assert count(hot_loop(k.run()), "s_mul", "s_load") == 0
    assert (out == 105 + np.arange(64)).all()


def sum_of_waves(k, trips):
    """Loop-carried registers, and LDS, barriers and memory on both sides of branches."""
    wave, x = k.wave, normal(trips, k.threads)
    source, total, word, trip = k.buffer(x), wave.registers(1), wave.registers(1), wave.variable(0)
    steps = np.zeros_like(x)
    history = k.buffer(steps)
    wave.set(total, [0])
    with wave.loop():
        place = (trip * k.threads + wave.thread) * 4
        wave.load(word, source, place, 4)
        with wave.when(less(0, trip)):
            wave.lds_write(word, wave.thread * 4, 4, "sums")
            wave.barrier(["sums"])
            wave.lds_read(word, (wave.thread ^ k.lanes) * 4, 4, "sums")
            wave.barrier(["sums"])
        wave.compute("add", f32, [total], [word], into=[total])
        wave.store(total, history, place, 4)
        wave.assign(trip, trip + 1)
        wave.leave_unless(less(trip, k.number(trips)))
    assembly = k.run(lds_bytes=4 * k.threads)
    x[1:] = x[1:, np.arange(k.threads) ^ k.lanes]
    np.testing.assert_array_equal(steps, x.cumsum(0))
    return assembly


@both_backends
@every_family
def test_lds_and_barriers_among_branches(arch, backend):
    assembly = sum_of_waves(HandKernel(arch, backend, waves=2), trips=3)
    if backend == "asm":
        assert ("s_waitcnt_vscnt" in assembly) == (arch == "gfx1012")


FLOATS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "maximum": np.maximum,
    "fmax": np.fmax,
    "fmin": np.fmin,
}
THREE = {
    "fma": lambda a, b, c: a * b + c,
    "fmax": lambda a, b, c: np.fmax(np.fmax(a, b), c),
    "fmin": lambda a, b, c: np.fmin(np.fmin(a, b), c),
}


@both_backends
@pytest.mark.parametrize("arch", ["gfx908", "gfx950", "gfx1012", "gfx1201"])
@pytest.mark.parametrize("dtype", [f32, f64], ids=str)
def test_results_may_land_on_their_operands(arch, backend, dtype):
    k, words = HandKernel(arch, backend), dtype.bits // 32
    x = normal(k.threads, 4, dtype=dtype.numpy)
    x[::3, 1] = x[::5, 0] = np.nan
    checks = []
    for table, arity in ((FLOATS, 2), (THREE, 3), ({"neg": np.negative}, 1)):
        for op, reference in table.items():
            for order in ([0, 1, 2, 3], [1, 0, 0, 2]):  # in place, and across the elements
                own = elements(k.read(x), words)
                picks = [order, [0, 1, 2, 3], [2, 3, 2, 3]][:arity]
                operands = [[own[i] for i in pick] for pick in picks]
                assert k.wave.compute(op, dtype, *operands, into=own) == own
                checks.append((k.write(own, dtype.numpy), reference(*(x[:, p] for p in picks))))
    k.run()
    for out, expected in checks:
        np.testing.assert_allclose(out, expected, 1e-6, 1e-6)


@both_backends
def test_set_reads_all_before_it_writes(backend):
    k = HandKernel("gfx942", backend)
    x = normal(k.threads, 2)
    own = k.read(x)
    k.wave.set(own, [own[1], own[0]])
    out = k.write(elements(own))
    k.run()
    np.testing.assert_array_equal(out, x[:, ::-1])


def vector_cost(arch, emit):
    """The vector instructions that `emit` adds for 8 elements."""
    k = HandKernel(arch)
    a, b = (elements(k.read(normal(k.threads, 8))) for _ in range(2))
    before = len(k.wave.builder.instructions())
    emit(k.wave, a, b)
    return [inst.op for inst in k.wave.builder.instructions()[before:] if inst.op[0] == "v"]


@pytest.mark.parametrize(
    ("arch", "op", "dtype", "arity", "expected"),
    [
        ("gfx942", "fma", f32, 3, ["v_pk_fma_f32"] * 4),
        ("gfx1201", "fma", f32, 3, ["v_fma_f32"] * 8),
        ("gfx942", "exp2", f32, 1, ["v_exp_f32"] * 8),
        ("gfx942", "fmax", f32, 2, ["v_max_f32"] * 8),
        ("gfx942", "fmin", f32, 3, ["v_min3_f32"] * 8),
        ("gfx942", "shr", i32, 2, ["v_ashrrev_i32"] * 8),
    ],
)
def test_one_instruction_for_each_result_in_place(arch, op, dtype, arity, expected):
    def emit(wave, a, b):
        wave.compute(op, dtype, *(a, b, a)[:arity], into=a)

    assert vector_cost(arch, emit) == expected


@pytest.mark.parametrize(("arch", "cost"), [("gfx942", 20), ("gfx950", 4), ("gfx1201", 20)])
def test_the_cost_of_rounding_to_bf16_without_nans(arch, cost):
    def emit(wave, a, _):
        packed(wave, bf16, wave.narrow(bf16, a, may_be_nan=False))

    assert len(vector_cost(arch, emit)) == cost


@both_backends
@pytest.mark.parametrize(
    ("arch", "dtype"),
    [("gfx942", bf16), ("gfx950", bf16), ("gfx1100", bf16), ("gfx942", f16), ("gfx950", fp8)],
    ids=str,
)
def test_the_cheaper_rounding_gives_the_same_bits(arch, backend, dtype):
    k = HandKernel(arch, backend)
    x = normal(k.threads, 8)
    x[0] = np.inf, -np.inf, 1 + 2**-8, 1 + 3 * 2**-8, 3.4e38, 1e-40, -0.0, 500
    values, outs = elements(k.read(x)), []
    for may_be_nan in (True, False):
        words = packed(k.wave, dtype, k.wave.narrow(dtype, values, may_be_nan))
        outs.append(k.write(elements(words), u32.numpy))
    assert instructions(k.run())
    np.testing.assert_array_equal(*outs)
    np.testing.assert_array_equal(outs[1].view(dtype.numpy)[1:], x[1:].astype(dtype.numpy))
