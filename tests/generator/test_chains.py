"""Chained dots on AMD's chips, as attention has them: emulated, against float64 NumPy."""

import random
from dataclasses import replace

import numpy as np
import pytest
from support.attention import Problem, random_amd_solution, random_problem
from support.waves import needs_mlir

from rocroller import Solution, emulator, runtime
from rocroller.choose.amd.attention import candidates
from rocroller.driver import backends
from rocroller.dtypes import bf8, bf8_fnuz, bf16, f16, fp8, fp8_fnuz
from rocroller.errors import Error, InternalError, OutOfRegistersError
from rocroller.target import lookup

CHIPS = ["gfx942", "gfx950", "gfx1201", "gfx1100", "gfx90a", "gfx908"]
FP8_KINDS = [fp8, bf8, fp8_fnuz, bf8_fnuz]
PING_PONG = Solution((128, 64, 2), (8, 1), stages=2, lds_prefetch=4, ping_pong=True)
DIRECT = replace(PING_PONG, tile=(128, 128, 2), load_a="direct", load_b="direct")
DECODE = Solution((8, 64, 2), (1, 4), lds_prefetch=3)
slow = pytest.mark.slow


def chosen(problem, arch, backend=None, times=1):
    """The first candidate that has the registers, for so many times the problem's heads."""
    sizes = problem.sizes | {axis: times * problem.sizes[axis] for axis in ("h", "kv")}
    *others, last = candidates(problem.command, lookup(arch), sizes)
    for solution in others:
        try:
            return problem.launch(solution, arch, backend)
        except OutOfRegistersError:
            continue
    return problem.launch(last, arch, backend)


def checked(problem, solution, arch):
    """A run raises an error if any sanitizer has a finding."""
    report = problem.launch(solution, arch).run()
    problem.check()
    return report


def relaid(problem, name, order):
    """Moves an array's elements so that its axes lie in memory in this order."""
    array, tensor = problem.arrays[name], getattr(problem.command, name)
    problem.arrays[name] = array.transpose(order).copy().transpose(np.argsort(order))
    unit = tensor.axes[order[-1]]
    tensor = replace(tensor, unit=None if unit == "b" else unit, align=tensor.dtype.bits // 8)
    problem.command = replace(problem.command, **{name: tensor})


def run_random_solution(seed):
    """Gives whether any of a few Solutions was accepted for a problem, in any order in memory."""
    pick, arch = random.Random(-seed), CHIPS[seed % len(CHIPS)]
    problem = random_problem(seed, fp8_type=pick.choice(FP8_KINDS))
    for name in ("q", "k", "v", "out"):
        if pick.random() < 0.1:
            rank = problem.arrays[name].ndim
            relaid(problem, name, pick.sample(range(rank), rank))
    for _ in range(10):
        try:
            launch = problem.launch(random_amd_solution(pick), arch)
        except InternalError:
            raise
        except Error:
            continue
        launch.run()
        problem.check()
        return True
    return False


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(x, marks=slow) for x in range(6, 36))])
def test_a_random_problem_is_right_with_the_chosen_solution(seed):
    problem = random_problem(seed, fp8_type=FP8_KINDS[seed // len(CHIPS) % 4])
    chosen(problem, CHIPS[seed % len(CHIPS)], times=random.Random(seed).choice([1, 500])).run()
    problem.check()


@slow
def test_random_solutions_are_right_or_refused():
    assert sum(run_random_solution(seed) for seed in range(100, 112)) >= 10


@slow
@needs_mlir
@pytest.mark.parametrize(("arch", "slots"), [("gfx942", 16), ("gfx950", 0), ("gfx1100", 0)])
def test_the_mlir_back_end_takes_a_chain(arch, slots):
    problem = Problem(queries=(1 if slots else 140,), keys=(600,), slots=slots, causal=True)
    chosen(problem, arch, "rocdl", times=1 if slots else 500).run()
    problem.check()


@slow
@needs_mlir
def test_the_mlir_back_end_awaits_the_loads_of_the_item_before():
    problem = Problem(queries=(270,), keys=(300,), causal=True)
    solution = replace(PING_PONG, load_a="direct", persistent=True, workgroups=1)
    problem.launch(solution, "gfx950", "rocdl").run()
    problem.check()


@pytest.mark.parametrize(
    ("arch", "solution"),
    [("gfx942", PING_PONG), ("gfx950", replace(DIRECT, persistent=True, store_lds=True))],
)
def test_ping_pong_has_no_bank_conflict(arch, solution):
    problem = Problem(queries=(300,), keys=(400,), depths=(128, 128), causal=True, lse=True)
    assert checked(problem, solution, arch).bank_conflicts == []


@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
def test_decode_reads_each_byte_of_the_cache_once(arch):
    def loaded(keys):
        problem = Problem((1, 1), keys, depths=(128, 128), causal=True, slots=16)
        report = checked(problem, DECODE, arch)
        assert report.bank_conflicts == []
        return report.bytes_loaded

    cache, table = 512 * (384 - 128), 2 * 64 * 4 * (384 - 128) // 16  # each lane reads an entry
    assert loaded((384, 41)) - loaded((128, 41)) == cache + table


def test_blocks_outside_the_window_are_not_loaded():
    def loaded(keys):
        problem = Problem(queries=(8,), keys=(keys,), causal=True, window=40)
        return checked(problem, DECODE, "gfx942").bytes_loaded

    assert loaded(128) == loaded(1024)


@pytest.mark.parametrize(
    ("arch", "solution", "slots"),
    [
        ("gfx950", DIRECT, 16),
        ("gfx942", DECODE, 17),
        pytest.param("gfx1100", DECODE, 24, marks=slow),
    ],
)
def test_nan_in_unused_slots_reaches_no_result(arch, solution, slots):
    problem = Problem(queries=(1,), keys=(26,), slots=slots, causal=True)
    j = np.arange(26)
    problem.arrays["q"][...] = 0
    problem.arrays["v"][problem.arrays["table"][0, j // slots], j % slots] = j[:, None, None]
    problem.launch(solution, arch).run()
    assert (problem.arrays["out"] == 12.5).all()


@pytest.mark.parametrize("slots", [16, pytest.param(24, marks=slow)])
def test_bad_tables_touch_nothing_outside_the_arrays(slots):
    problem = Problem((3, 1, 9), (70, 300, 20), slots=slots, causal=True)
    kernel = backends.generate(problem.command, replace(DECODE, split_k=2), "gfx942")
    numbers, good = np.random.default_rng(0), dict(problem.arrays)
    extremes = np.array([-(2**31), -1, 0, 5, 1000, 2**27, 2**31 - 1], np.int32)
    for name in ("table", "lengths", "starts") * 2:
        arrays = good | {name: numbers.choice(extremes, good[name].shape)}
        launch = runtime.bind(kernel, arrays, problem.sizes)
        report = emulator.run(kernel.code_object, launch.grid, launch.block, launch.args)
        # Sequences whose queries overlap do write the same results.
        assert [str(x) for x in report.findings if x.kind != "global-race"] == []


def test_a_page_that_the_cache_lacks_reads_as_zeros():
    problem = Problem(queries=(1,), keys=(48,), slots=16, causal=True)
    table = problem.arrays["table"]
    for name in "kv":
        problem.arrays[name][table[0, :2]] = 0
    expected, _ = problem.expected()
    table[0, :2] = -1, table.size
    problem.launch(DECODE, "gfx950").run()
    np.testing.assert_allclose(problem.arrays["out"].astype(float), expected, 0.01, 0.01)


@pytest.mark.parametrize(("slots", "axis"), [(16, 0), pytest.param(0, 1, marks=slow)])
def test_keys_and_values_may_lie_past_4_gib(slots, axis):
    problem = Problem(queries=(1,), keys=(32,), kv_heads=2, slots=slots, causal=True)
    for name in "kv":
        near = problem.arrays[name]
        strides = [*near.strides[:axis], 2**32 + 2**20, *near.strides[axis + 1 :]]
        memory = np.zeros(near.shape[axis] * strides[axis], np.uint8)  # hardly any is touched
        problem.arrays[name] = np.ndarray(near.shape, near.dtype, memory, strides=strides)
        problem.arrays[name][...] = near
    checked(problem, DECODE, "gfx942")


def test_any_number_of_splits_is_right_and_repeats_its_bits():
    problem = Problem((1, 1, 1), (2700, 0, 300), slots=32, causal=True, lse=True, sinks=True)
    kernel = backends.generate(problem.command, replace(DECODE, split_k=2), "gfx942")
    assert "buffer_wbl2" not in kernel.assembly
    workspace = np.zeros(2**20, np.uint8)
    for splits in (1, 2, 10, 13):
        results = []
        for _ in range(2):
            problem.arrays["out"][...] = np.nan
            options = {"splits": splits}
            runtime.bind(kernel, problem.arrays, problem.sizes, options, None, workspace).run()
            results.append(problem.arrays["out"].tobytes())
        problem.check()
        assert results[0] == results[1]


def test_small_f16_weights_count_on_a_chip_that_flushes_denormals():
    problem = Problem(queries=(1,), keys=(1000,), dtype=f16)
    q, k, v = (problem.arrays[name] for name in "qkv")
    q[...], k[...], v[...] = 1, 0, 1
    k[0, 0, 999], v[0, 0, 999] = 1.25, 0  # in the first trip; the others weigh exp(-10) each
    problem.launch(DECODE, "gfx90a").run()
    np.testing.assert_allclose(problem.arrays["out"].astype(float), problem.expected()[0], 2e-3)


def test_a_nan_in_a_seen_key_reaches_its_rows():
    problem = Problem(queries=(8,), keys=(8,), causal=True)
    problem.arrays["k"][0, 0, 5, 0] = np.array(0x7FFF, np.uint16).view(bf16.numpy)
    problem.launch(DECODE, "gfx942").run()
    is_nan = np.isnan(problem.arrays["out"].astype(float))
    assert is_nan[:, :, 5:].all() and not is_nan[:, :, :5].any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k_waves": 2}, "k_waves has no use"),
        ({"interleave": True}, "interleave has no use"),
        ({"stream_k": "Standard"}, "stream_k has no use"),
        ({"workgroups": 4}, "for a persistent kernel"),
        ({"stages": 3}, "one or two tiles"),
        ({"ping_pong": True}, "needs 8 waves"),
        ({"load_a": "registers"}, "stream through LDS"),
        ({"load_b": "direct"}, "only in ping-pong"),
        ({"store_lds": True}, "one wave across"),
        ({"waves": (3, 1)}, "power of two of waves"),
        ({"tile": (8, 48, 2)}, "power of two"),
        ({"tile": (4, 64, 2)}, "multiple of 16"),
        ({"tile": (8, 256, 2), "stages": 2}, "bytes of LDS"),
        ({"instruction": (16, 16, 32)}, "no .* matrix instruction"),
    ],
)
def test_a_solution_that_does_not_fit_is_refused(change, message):
    with pytest.raises(Error, match=message):
        backends.generate(Problem().command, replace(DECODE, **change), "gfx942")


@slow
@pytest.mark.parametrize(("arch", "least"), [("gfx942", 556), ("gfx950", 1288)])
def test_the_modelled_speed_of_prefill(arch, least):
    """The floors are 0.97 of AITER's binaries, which are modelled at 573 and 1,327 TFLOP/s."""
    command = Problem(depths=(128, 128)).command
    sizes = {"b": 4, "h": 32, "kv": 8, "i": 4096, "j": 4096, "d": 128, "e": 128}
    heads = {"q": 32, "k": 8, "v": 8, "out": 32}
    arrays = {name: np.empty((4, count, 4096, 128), bf16.numpy) for name, count in heads.items()}
    kernel = backends.generate(command, candidates(command, lookup(arch), sizes)[0], arch)
    launch = runtime.bind(kernel, arrays | {"scale": 0.1}, sizes)
    estimate = emulator.estimate(kernel.code_object, launch.grid, launch.block, launch.args)
    assert 4e-6 * 4 * 32 * 4096**2 * 128 / estimate.microseconds > least
