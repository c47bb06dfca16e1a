"""Fits the constants of the AMD chooser's estimate to the timing model. Nothing is measured.

    python benchmarks/fit_amd_chooser.py collect [--problems 300] [--jobs 2]
    python benchmarks/fit_amd_chooser.py fit [--write] [--jobs 2]

`collect` goes on from where it stopped. When the timing model or the kernels have changed, give it
--afresh. `fit` needs SciPy.
"""

import argparse
import math
import random
from dataclasses import replace
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import NamedTuple

import chooser_fit
import numpy as np

from rocroller import driver, dtypes, emulator, runtime
from rocroller.choose.amd.candidates import Candidates
from rocroller.choose.amd.constants import FITTED, FITTED_FILE, Constants
from rocroller.choose.amd.designs import Designs
from rocroller.choose.amd.estimate import cycles
from rocroller.choose.amd.gemm import ranked_by
from rocroller.choose.amd.request import Request
from rocroller.choose.amd.resources import resources_of
from rocroller.choose.amd.schedules import schedules_of
from rocroller.command import (
    SCALE_BLOCK,
    SHUFFLED_SCALES,
    Blocking,
    Command,
    Operand,
    Tensor,
    gemm,
    node,
)
from rocroller.errors import Error, InternalError
from rocroller.target import lookup
from rocroller.tune import workers

TIMES = Path(__file__).parent / "data" / "amd_chooser_times.csv"
COLUMN = "modelled_us"
TARGET = lookup("gfx950")

# The fields of a Problem other than its sizes.
KINDS = [
    (inputs, scales, epilogue, "")
    for epilogue in ("none", "blas")
    for inputs, scales in (("bf16", ""), ("fp8", ""), ("fp4", "plain"), ("fp4", "shuffled"))
]
KINDS += [("fp8", "", "vectors", "", "B"), ("fp4", "shuffled", "none", "", "B")]
TRANSPOSED_KINDS = [
    ("bf16", "", "none", "B"),
    ("bf16", "", "blas", "B"),
    ("bf16", "", "none", "AB"),
    ("fp8", "", "blas", "B"),
]
WEIGHT_KINDS = [("u4", "groups", "none", "")]  # beside bf16
MX_WEIGHT_KINDS = [("fp4", "weights", "none", "")]
GROUP = 128
M_BANDS = ((1, 16), (17, 64), (65, 256), (257, 1024), (1025, 4096), (4097, 16384))
DESIGNS = 10  # the most that are timed for each problem
JITTER = 0.5  # the deviation of each constant's logarithm, among those that pick the designs

# Round values that agree roughly with the timing model of gfx950.
START = Constants(
    cache_latency=400,
    memory_latency=800,
    warm_bytes=3e6,
    warm_sharpness=4,
    memory_efficiency=0.8,
    streaming_efficiency=0.85,
    write_efficiency=0.6,
    bytes_in_flight=20_000,
    port_bytes=45,
    shared_hits=0.15,
    lagging_hits=0.4,
    lagging_onset=8,
    round_trip=1.2,
    queueing=0.2,
    reissue=0.5,
    store_line=3,
    hiding_trips=0.3,
    refetched=0.8,
    refetched_scales=0.3,
    issue=3.5,
    arithmetic_stall=1,
    code_fetch=3,
    barrier=100,
    barrier_stall=300,
    second_barrier=0.3,
    lds_exposed=0.03,
    setup=10,
    filling=0.8,
    epilogue=60,
    result_operation=0.75,
    second_wave=0.4,
    handover=2500,
    partial_store_bytes=40,
    partial_load_bytes=40,
    partial_setup=12,
    launch=4000,
    workgroup_start=400,
    drift=0.8,
    ends_hidden=0.8,
    ramp=1,
    exposed=0.1,
    latency_exposed=0.15,
    port_exposed=0.05,
    memory_exposed=0.05,
    throttle=0.6,
    fp4_power=1.2,
)
SEARCH = chooser_fit.Search(
    START,
    most=dict.fromkeys(["memory_efficiency", "streaming_efficiency", "write_efficiency"], 1)
    | {"shared_hits": 0.4, "lagging_hits": 0.6}
    | {"refetched": 1, "drift": 1, "exposed": 1},
    prior_weight=0.1,
)


class Problem(NamedTuple):
    inputs: str
    scales: str  # "", "plain", "shuffled"; beside bf16, "weights" or "groups" with zero points
    epilogue: str  # "none", "blas" for alpha·A·B + beta·C with beta = 0, or "vectors" of scales
    m: int
    n: int
    k: int
    transposed: str  # the operands in which k is not contiguous
    shuffled: str = ""  # and those that are pre-shuffled

    @property
    def sizes(self):
        return {"b": 1, "m": self.m, "n": self.n, "k": self.k}

    def command(self):
        a, b = self._operand("A", "m"), self._operand("B", "n")
        c, d = (Tensor(name, dtypes.bf16, ("m", "n"), "n") for name in "CD")
        if self.epilogue == "blas":
            return gemm(a, b, c, d)
        result = node.product(a, b)
        for axis in "mn" if self.epilogue == "vectors" else "":
            scales = Tensor(f"scale_{axis}", dtypes.f32, (axis,), axis, 4 if axis == "m" else 16)
            result = node.apply("mul", result, node.load(scales))
        return Command(((d, node.convert(result, d.dtype)),))

    def request(self):
        return Request(self.command(), TARGET, self.sizes, {})

    def _operand(self, name, axis):
        contiguous = axis if name in self.transposed else "k"
        data = Tensor(name, dtypes.dtype(self.inputs), (axis, "k"), contiguous)
        if name in self.shuffled:
            data = replace(data, blocking=Blocking.tiles(16, 128 // data.dtype.bits))
        if self.scales in ("groups", "weights") and name == "A":
            return Operand(Tensor(name, dtypes.bf16, data.axes, contiguous))
        if self.scales == "groups":
            scales = Tensor("scale_B", dtypes.bf16, data.axes, axis)
            return Operand(data, scales, (1, GROUP), Tensor("zero_B", dtypes.u8, data.axes, axis))
        if not self.scales:
            return Operand(data)
        blocking = SHUFFLED_SCALES if self.scales == "shuffled" else None
        align = 16 if blocking else math.gcd(self.k // SCALE_BLOCK, 16)
        return Operand(data, Tensor(f"scale_{name}", dtypes.e8m0, data.axes, "k", align, blocking))


def drawn(index, kinds):
    """Every kind comes in every band of M in turn. N and K are log-uniform from 512 up."""
    rng = random.Random(index)
    band, kind = divmod(index, len(kinds))
    inputs, scales, epilogue, transposed, *shuffled = kinds[kind]
    low, high = M_BANDS[band % len(M_BANDS)]
    m = round(2 ** rng.uniform(math.log2(low), math.log2(high)))
    n, k = (256 * round(2 ** rng.uniform(1, most)) for most in (7, 6))  # to 32,768 and 16,384
    if "A" in transposed:
        m += -m % 16  # so that its lines are aligned
    return Problem(inputs, scales, epilogue, m, n, k, transposed, *shuffled)


def problems(count):
    shares = (KINDS, 60), (TRANSPOSED_KINDS, 15), (WEIGHT_KINDS, 15), (MX_WEIGHT_KINDS, 10)
    return [drawn(i, kinds) for kinds, percent in shares for i in range(count * percent // 100)]


def pick(problem, constants):
    return ranked_by(constants, problem.request(), 1)[0]


def contenders(problem):
    """The picks under constants scattered about the start, and then the start's runners-up.

    So the fit sees the designs that it could be led to, and its result has no say in its data.
    """
    rng = random.Random(repr(problem[:6]))
    found = {pick(problem, START): None}
    for _ in range(4 * DESIGNS):
        found[pick(problem, SEARCH.scattered(rng, JITTER))] = None
    scattered = list(found)[: DESIGNS - 2]
    return list(dict.fromkeys(scattered + ranked_by(START, problem.request(), DESIGNS)))[:DESIGNS]


def modelled_us(problem, solution):
    """Infinite if the generator refuses the Solution."""
    command = problem.command()
    try:
        kernel = driver.build(command, solution, TARGET.arch, cached=False)
    except InternalError:
        raise
    except Error as refusal:
        print(f"{solution} is refused for {problem}: {refusal}", flush=True)
        return math.inf
    values = {tensor.name: _untouched(command, tensor, problem.sizes) for tensor in command.tensors}
    if problem.epilogue == "blas":
        values |= {"alpha": 1.0, "beta": 0.0}
    launch = runtime.bind(kernel, values, problem.sizes, device=runtime.emulator_for(TARGET.arch))
    estimate = emulator.estimate(kernel.code_object, launch.grid, launch.block, launch.args)
    return float(f"{estimate.microseconds:.5g}")


def _untouched(command, tensor, sizes):
    if len(tensor.axes) == 1:
        return np.empty(sizes[tensor.unit], tensor.dtype.numpy)
    rows, length = (sizes[axis] // command.block(tensor, axis) for axis in tensor.axes)
    if tensor.unit == tensor.axes[0]:
        return np.empty((rows, length), tensor.dtype.numpy, order="F")
    if tensor.blocking:
        rows += -rows % tensor.blocking.rows
    data = np.empty((rows, length * tensor.dtype.bits // 8), np.uint8)
    return data.view(tensor.dtype.numpy) if tensor.dtype.bits > 8 else data


def read_times(path):
    return chooser_fit.read_times(path, Problem, COLUMN)


def collect(path, count, afresh, pool):
    times = read_times(path) if path.exists() and not afresh else {}
    for index, problem in enumerate(problems(count)):
        if problem not in times:
            solutions = contenders(problem)
            found = zip(solutions, pool.map(modelled_us, repeat(problem), solutions), strict=True)
            times[problem] = {solution: us for solution, us in found if math.isfinite(us)}
            chooser_fit.write_times(path, times, COLUMN)
            print(f"{index + 1} of {count}: {problem}", flush=True)


def _pair_skips_lds(solution):
    paths = zip((solution.load_b, solution.load_a), solution.waves, strict=True)
    return int(("registers", 2) in paths)


def candidates_for(problem, solutions):
    """The chooser's rows for Solutions that it made."""
    request = problem.request()
    rows = [
        (*s.tile[:2], *s.waves, s.k_waves, s.tile[2], s.stages, s.prefetch, s.lds_prefetch)
        for s in solutions
    ]
    skips = [_pair_skips_lds(solution) for solution in solutions]
    designs = Designs(*np.array(rows).T, np.array(skips), instruction=request.instructions[0])
    resources = resources_of(request, designs)
    schedules = schedules_of(request, designs, resources, np.array([s.split_k for s in solutions]))
    candidates = Candidates(request, designs, resources, schedules)
    if [candidates.solution(row) for row in range(len(rows))] != solutions:
        raise SystemExit(f"the chooser no longer makes the designs of {problem}; collect --afresh")
    return candidates


def case(problem, times):
    estimate = partial(cycles, candidates_for(problem, list(times)))
    return chooser_fit.Case(estimate, np.array(list(times.values())) * TARGET.clock_mhz)


def fitted(times):
    return SEARCH.fitted([case(problem, own) for problem, own in times.items()])


def report(times, pool):
    """A pick that the file lacks is timed now."""
    unseen = chooser_fit.held_out(times, fitted)
    held_out = {problem: pick(problem, constants) for problem, constants in unseen.items()}
    picks = {
        "starting constants": {problem: pick(problem, START) for problem in times},
        "stored constants, not held out": {problem: pick(problem, FITTED) for problem in times},
        "fitted constants, held out": held_out,
    }
    known = {problem: dict(own) for problem, own in times.items()}
    wanted = dict.fromkeys(pair for each in picks.values() for pair in each.items())
    new = [(problem, solution) for problem, solution in wanted if solution not in known[problem]]
    for (problem, solution), future in [(pair, pool.submit(modelled_us, *pair)) for pair in new]:
        known[problem][solution] = future.result()
    chooser_fit.print_regrets(picks, known, "modelled")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("step", choices=["collect", "fit"])
    parser.add_argument("--times", type=Path, default=TIMES, help="the CSV of modelled times")
    parser.add_argument("--jobs", type=int, default=1, help="processes that run the timing model")
    parser.add_argument("--problems", type=int, default=300, help="how many to collect")
    parser.add_argument("--afresh", action="store_true", help="collect every time again")
    parser.add_argument("--write", action="store_true", help="store the fitted constants")
    options = parser.parse_args()
    with workers.pool(options.jobs, None) as pool:
        if options.step == "collect":
            collect(options.times, options.problems, options.afresh, pool)
            return
        times = read_times(options.times)
        constants = fitted(times)
        chooser_fit.print_constants(START, FITTED, constants)
        report(times, pool)
    if options.write:
        chooser_fit.store(FITTED_FILE, constants)


if __name__ == "__main__":
    main()
