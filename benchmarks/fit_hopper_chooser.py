"""Fits the rates of the Hopper chooser's cost model to times measured on an H100.

    python benchmarks/fit_hopper_chooser.py collect [--groups] [--jobs 16] [--seconds 200]
    python benchmarks/fit_hopper_chooser.py fit [--groups] [--write]
    python benchmarks/fit_hopper_chooser.py clusters

`collect` needs the card and PyTorch, and goes on from where it stopped. When the kernels have
changed, give it --afresh. `fit` needs only SciPy. The shapes of hopper.py and hopper_quantised.py
are timed as a test set, and stay out of the fit. With --groups, both take grouped products
instead, whose rates are fitted with all others fixed. `clusters` asks the driver how many
multiprocessors clusters can use.
"""

import argparse
import math
import random
import time
from collections import Counter, namedtuple
from contextlib import closing
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import chooser_fit
import grouped_problems
import numpy as np
import quantised_kinds
from grouped_problems import GroupedProblem

import rocroller as rr
from rocroller import driver
from rocroller.api.problem import state
from rocroller.choose import several
from rocroller.choose.hopper.cost import cycles
from rocroller.choose.hopper.gemm import candidates, check, ranked_by
from rocroller.choose.hopper.rates import FITTED, FITTED_FILE, Rates
from rocroller.choose.hopper.shapes import Candidate, GemmShape
from rocroller.runtime.launcher import Launcher
from rocroller.target import lookup
from rocroller.tune import workers

TIMES = Path(__file__).parent / "data" / "hopper_chooser_times.csv"
GROUP_TIMES = TIMES.with_name("hopper_chooser_group_times.csv")
COLUMN = "measured_us"
TARGET = lookup("sm_90a")

KINDS = ("bf16", "fp8", "fused")  # as in hopper.py
QUANTISED_KINDS, QUANTISED_DRAWS = ("block_fp8", "int4", "mxfp4"), 4
OTHER_DRAWS = {"f32": 2, "odd_k": 5}
M_BANDS = ((2, 16), (17, 64), (65, 256), (257, 1024), (1025, 4096), (4097, 16384))
DRAWS = 7  # of each kind in each band
MORE_BF16 = 100  # with over 64 rows, where a tile's fit to the chip counts most
MORE_BANDS = (*M_BANDS[2:], M_BANDS[3])
HOT_RIVALS, COOL_RIVALS = 10, 18  # the most that are timed for each problem
GROUPED_RANKS, GROUPED_RIVALS = 80, 15
SCATTERS, JITTER = 24, 0.4  # sets of rates that pick rivals, and the deviation of their logarithms

# A product of this many operations, and this many for each element loaded, reaches the power limit.
HOT_OPERATIONS, HOT_INTENSITY = 1e10, 300
COOL_TURN_SECONDS = 0.005
HOT_TURN_SECONDS = {"fit": 0.05, "test": 0.12}

# Round values that agree roughly with an H100.
START = Rates(
    shared_line=0.65,
    incoming_line=1.5,
    copy_slowdown=6,
    l2_line=5,
    l2_heat=0.36,
    incoming_heat=0.06,
    merging_units=12,
    cluster_merging=1.2,
    neighbour=0.88,
    memory_line=0.058,
    memory_idle=0.33,
    memory_small=0.5,
    blend=11,
    step=58,
    short_ring=1.02,
    promotion=57,
    promoted_column=3.5,
    code=0.03,
    interleaved_code=0.024,
    few_warps=0.5,
    code_wait=0.7,
    interleaved_line=3,
    code_step=100,
    scaled_step=60,
    column_scale=3,
    realign_slowdown=5,
    fma=1.15,
    fma_read=2.5,
    lone_fma=1.2,
    search=500,
    gathered_line=0.5,
    group_l2=0.7,
    asked_heat=0.4,
    empty_heat=0.8,
    last_round=0.5,
    group_memory=1,
    group_blend=4,
    padding=5000,
    padded_line=0.16,
    first_line=6.5,
    cluster=110,
    late_cluster=760,
    chunk=140,
    element=0.06,
    operation=0.024,
    direct_byte=0.07,
    short_line=0.02,
    lone_consumer=1.5,
    overlap=0.05,
    turn=210,
    cluster_split=52,
    cluster_sum=0.31,
    workspace_meeting=3600,
    workspace_sum=0.15,
    pair_parts=1.5,
)
# Rivals often differ by less than the clock wanders at the power limit. With a weaker pull, the
# fit follows that noise and picks no better.
SEARCH = chooser_fit.Search(START, most={"neighbour": 1, "pair_parts": 2}, prior_weight=1)
# The rates of the other kinds are fitted second, so that their few problems do not move the rest.
OtherRates = namedtuple(
    "OtherRates",
    "code interleaved_code few_warps code_wait interleaved_line code_step scaled_step column_scale "
    "realign_slowdown padding padded_line fma fma_read lone_fma",
)
OTHER_START = OtherRates(*(getattr(START, name) for name in OtherRates._fields))
OTHER_SEARCH = chooser_fit.Search(OTHER_START, most={"code_wait": 1}, prior_weight=0.1)
# Those of groups come last, and are fitted to times of their own.
GroupRates = namedtuple(
    "GroupRates",
    "search gathered_line group_l2 asked_heat empty_heat last_round group_memory group_blend",
)
GROUP_START = GroupRates(*(getattr(START, name) for name in GroupRates._fields))
GROUP_SEARCH = chooser_fit.Search(GROUP_START, {"empty_heat": 1, "last_round": 1}, prior_weight=0.1)


class Problem(NamedTuple):
    use: str  # "fit" or "test"
    kind: str
    m: int
    n: int
    k: int

    def __str__(self):
        return f"{self.kind} {self.m}×{self.n}×{self.k}"

    @property
    def sizes(self):
        return {"b": 1, "m": self.m, "n": self.n, "k": self.k}

    @property
    def is_hot(self):
        operations = 2 * self.m * self.n * self.k
        intensity = operations / ((self.m + self.n) * self.k)
        return operations > HOT_OPERATIONS and intensity > HOT_INTENSITY

    @property
    def turn_seconds(self):
        return HOT_TURN_SECONDS[self.use] if self.is_hot else COOL_TURN_SECONDS

    @property
    def is_quantised(self):
        return self.kind in QUANTISED_KINDS

    def specs(self):
        if self.is_quantised:
            return quantised_kinds.KINDS[self.kind](quantised_kinds.specs, self.m, self.n, self.k)
        dtype = {"fp8": rr.fp8, "f32": rr.f32}.get(self.kind, rr.bf16)
        others = {
            "fp8": [rr.spec((), rr.f32)] * 2,
            "fused": [rr.spec(self.n, rr.bf16), rr.spec((self.m, self.n), rr.bf16)],
        }
        return [
            *(rr.spec((rows, self.k), dtype) for rows in (self.m, self.n)),
            *others.get(self.kind, []),
        ]

    def function(self, silu):
        """Of arrays of the library that `silu` belongs to."""
        return {
            "fp8": lambda x, w, x_scale, w_scale: x @ w.T * (x_scale * w_scale),
            "fused": lambda x, w, b, r: silu(x @ w.T + b) * r,
        }.get(self.kind, lambda x, w: x @ w.T)

    def layer(self, *arrays):
        return self.function(rr.silu)(*arrays).astype(rr.bf16)


@cache
def command_of(problem):
    return state(problem.layer, problem.specs(), (), None).command


def drawn(index, kinds=KINDS, bands=M_BANDS, least=512):
    """Every kind comes in every band of M in turn. N and K are log-uniform up to 16,384."""
    rng = random.Random(index)
    band, kind = divmod(index, len(kinds))
    low, high = bands[band % len(bands)]
    m = round(2 ** rng.uniform(math.log2(low), math.log2(high)))
    n, k = (128 * round(2 ** rng.uniform(math.log2(least // 128), 7)) for _ in "nk")
    return Problem("fit", kinds[kind], m, n, k)


def quantised_problems():
    """Of the sizes of a model's weights."""
    from hopper_quantised import FP8_SHAPES, WEIGHT_SHAPES

    bands = M_BANDS[:-1]
    count = QUANTISED_DRAWS * len(QUANTISED_KINDS) * len(bands)
    return [
        Problem("test", kind, *shape)
        for kind in QUANTISED_KINDS
        for shape in (FP8_SHAPES if kind == "block_fp8" else WEIGHT_SHAPES)
    ] + [drawn(index, QUANTISED_KINDS, bands, least=2048) for index in range(count)]


def fit_problems():
    """Those with an odd K are in bf16."""
    plain = [drawn(index) for index in range(DRAWS * len(KINDS) * len(M_BANDS))]
    plain += [drawn(1000 + index, ["bf16"], MORE_BANDS) for index in range(MORE_BF16)]
    bands = M_BANDS[:-1]
    others = [drawn(i, [x], bands) for x, n in OTHER_DRAWS.items() for i in range(n * len(bands))]
    return [p._replace(k=p.k + 1) if p.kind == "odd_k" else p for p in others] + plain


def ranked(problem, rates, count):
    request = command_of(problem), TARGET, problem.sizes, {}, count, math.inf
    rank = partial(ranked_by, rates)
    return several.ranked(rank, check, *request) if request[0].products[1:] else rank(*request)


def pick(problem, rates):
    return ranked(problem, rates, 1)[0]


def rivals(problem):
    """The stored rates' pick, the commonest under rates scattered about the start, and runners-up.

    So the fit sees the Solutions that it could be led to.
    """
    if isinstance(problem, GroupedProblem):
        return grouped_rivals(problem)
    rng = random.Random(str(problem))
    votes = Counter(pick(problem, SEARCH.scattered(rng, JITTER)) for _ in range(SCATTERS))
    count = HOT_RIVALS if problem.is_hot else COOL_RIVALS
    best = ranked(problem, START, 4 * count)
    scattered = [solution for solution, _ in votes.most_common(count // 2)]
    designs = {}
    for each in best:
        designs.setdefault((each.tile, each.split_k, each.pad_a, each.pad_b), each)
    found = [pick(problem, FITTED), *best[:2], *scattered, *designs.values(), *best]
    return list(dict.fromkeys(found))[:count]


def grouped_rivals(problem):
    """The best of each design. Heights that differ by a few rows count as one."""
    designs = {}
    for x in ranked(problem, FITTED, GROUPED_RANKS):
        height = round(math.log2(x.tile[0]))
        designs.setdefault((height, x.tile[1], x.waves, x.ping_pong, x.cluster, x.split_k), x)
    # A poor rate may put a whole kind of design last, so the widest of each kind is always timed.
    kinds = {}
    for x in sorted(designs.values(), key=lambda x: -x.tile[1]):
        kinds.setdefault((x.waves, x.ping_pong, x.cluster), x)
    return list(dict.fromkeys([*[*designs.values()][:7], *kinds.values()]))[:GROUPED_RIVALS]


def built(problem, solution):
    """Loaded once, so that the driver's cache has it when the timing process asks."""
    kernel = rr.compile(problem.layer, *problem.specs(), arch=TARGET.arch, solution=solution)
    generated = driver.build(kernel.command, solution, TARGET.arch, kernel.name)
    Launcher(generated).function(rr.runtime.local_gpu(TARGET.arch))
    return kernel


def kernels_for(problems, pool):
    """For each problem, its rivals' kernels. Problems of one Command share them."""
    solutions = dict(zip(problems, pool.map(rivals, problems), strict=True))
    wanted = {(command_of(p), each): p for p, own in solutions.items() for each in own}
    futures = {key: pool.submit(built, problem, key[1]) for key, problem in wanted.items()}
    kernels = {}
    for key, future in futures.items():
        try:
            kernels[key] = future.result()
        except rr.Error as error:
            print(f"SKIPPED {key[1]} for {wanted[key]}: {error}", flush=True)
    return {
        problem: [kernels[key] for each in own if (key := (command_of(problem), each)) in kernels]
        for problem, own in solutions.items()
    }


def measured(card, problem, kernels):
    """The microseconds of each Solution whose kernel gives the right result."""
    from hopper_timing import KernelError, is_right, microseconds

    right = []
    for kernel in kernels:
        try:
            if not card.call(is_right, problem, kernel):
                raise KernelError("its result is wrong")
            right.append(kernel)
        except KernelError as error:
            print(f"SKIPPED {kernel.solution} for {problem}: {error}", flush=True)
    try:
        found = card.call(microseconds, problem, right, problem.turn_seconds) if right else []
    except KernelError as error:
        print(f"SKIPPED {problem}: {error}", flush=True)
        return {}
    return {kernel.solution: us for kernel, us in zip(right, found, strict=True)}


def collect(path, groups, afresh, jobs, seconds):
    start = time.monotonic()
    if not rr.runtime.local_gpu(TARGET.arch):
        raise SystemExit("collect needs an H100")
    from hopper import SHAPES
    from hopper_timing import Card

    times = read_times(path, groups) if path.exists() and not afresh else {}
    tests = [Problem("test", kind, *shape) for kind in KINDS for shape in SHAPES]
    every = [*quantised_problems(), *tests, *fit_problems()]
    every = grouped_problems.problems() if groups else every
    problems = [problem for problem in every if problem not in times]
    with closing(Card()) as card:
        with workers.pool(jobs, None) as pool:
            kernels = kernels_for(problems, pool)
        for index, problem in enumerate(problems):
            elapsed = time.monotonic() - start
            if elapsed > seconds:
                print("The time is up. Run the same command again to go on.")
                break
            print(f"{elapsed:.0f} s, {index + 1} of {len(problems)}: {problem}", flush=True)
            if found := measured(card, problem, kernels[problem]):
                times[problem] = found
                chooser_fit.write_times(path, times, COLUMN)


def read_times(path, groups=False):
    return chooser_fit.read_times(path, GroupedProblem if groups else Problem, COLUMN)


def print_clusters():
    """For workgroups that take a multiprocessor each."""
    from cuda.bindings import driver as cuda

    def call(function, *args):
        status, *results = function(*args)
        if status:
            raise SystemExit(f"{function.__name__} failed with {status.name}")
        return results[0] if results else None

    call(cuda.cuInit, 0)
    call(cuda.cuCtxSetCurrent, call(cuda.cuDevicePrimaryCtxRetain, call(cuda.cuDeviceGet, 0)))
    ptx = b".version 8.0\n.target sm_90\n.address_size 64\n.visible .entry idle() { ret; }\0"
    idle = call(cuda.cuModuleGetFunction, call(cuda.cuModuleLoadData, ptx), b"idle")
    limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    call(cuda.cuFuncSetAttribute, idle, limit, TARGET.lds_bytes)
    for size in range(1, 9):
        cluster = cuda.CUlaunchAttribute()
        cluster.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        shape = cluster.value.clusterDim
        shape.x, shape.y, shape.z = size, 1, 1
        config = cuda.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = size, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = 384, 1, 1
        config.sharedMemBytes, config.attrs, config.numAttrs = TARGET.lds_bytes, [cluster], 1
        count = call(cuda.cuOccupancyMaxActiveClusters, idle, config)
        print(f"Clusters of {size} can use {count * size} multiprocessors.")


def as_ranked(problem, solutions):
    """The model's problem, and its Candidates. Two products count as one of twice the width."""
    command, sizes, count = command_of(problem), problem.sizes, len(command_of(problem).products)
    if count > 1:
        command, sizes = several.with_one_product(command, count), sizes | {"n": count * problem.n}
    joint = (replace(x, tile=(x.tile[0], count * x.tile[1], x.tile[2])) for x in solutions)
    fields = ([getattr(x, name) for name in Candidate._fields] for x in joint)
    return GemmShape.of(command, TARGET, sizes), [*map(Candidate._make, fields)]


def offered(problem, times):
    """Without the Solutions that groups rule out. They stay rivals of the picks."""
    if not isinstance(problem, GroupedProblem):
        return times
    shape, own = as_ranked(problem, times)
    possible = {*candidates(shape, {}, (1, 1 + problem.is_gated))}
    return {x: times[x] for x, its in zip(times, own, strict=True) if its in possible}


def estimator(problem, solutions):
    """A function from rates to the cycles of each Solution."""
    shape, own = as_ranked(problem, solutions)
    return lambda rates: np.hstack([cycles(shape, each, rates) for each in own])


def fitted(times):
    """The stored rates, with those that these problems bear on fitted anew."""
    if all(isinstance(problem, GroupedProblem) for problem in times):
        return refitted(FITTED, GROUP_SEARCH, times)
    plain = refitted(FITTED, SEARCH, {p: own for p, own in times.items() if p.kind in KINDS})
    others = refitted(plain, OTHER_SEARCH, {p: x for p, x in times.items() if p.kind not in KINDS})
    return others._replace(**{name: getattr(FITTED, name) for name in GroupRates._fields})


def refitted(rates, search, times):
    def with_rest(some):
        return rates._replace(**some._asdict())

    cases = [
        chooser_fit.Case(
            lambda some, estimate=estimate: estimate(with_rest(some)),
            np.array(list(own.values())) * TARGET.clock_mhz,
        )
        for problem, timed in times.items()
        if problem.use == "fit"
        for own in [offered(problem, timed)]
        for estimate in [estimator(problem, own)]
    ]
    return with_rest(search.fitted(cases))


def timed_pick(problem, solutions, rates):
    """The best by these rates, of the Solutions that were timed."""
    solutions = offered(problem, solutions)
    return list(solutions)[np.argmin(estimator(problem, solutions)(rates))]


def report_regret(times, rates):
    rates_by_label = {
        "starting rates": dict.fromkeys(times, START),
        "fitted rates, not held out": dict.fromkeys(times, rates),
        "fitted rates, held out": chooser_fit.held_out(times, fitted),
    }
    picks = {
        label: {problem: timed_pick(problem, times[problem], own[problem]) for problem in times}
        for label, own in rates_by_label.items()
    }
    for kinds in (KINDS, QUANTISED_KINDS, ["f32"], ["odd_k"]):
        name, some = ", ".join(kinds), {p: own for p, own in times.items() if p.kind in kinds}
        theirs = {label: {p: own[p] for p in some} for label, own in picks.items()}
        if some:
            chooser_fit.print_regrets(theirs, some, f"{name}: measured, among the timed Solutions")
    untimed = sum(1 for problem in times if pick(problem, rates) not in times[problem])
    print(f"  Left free, the fitted rates pick one that was not timed for {untimed} problems.")


def report_tests(times, rates):
    print("The test set (measured): the pick's time over that of the pick when it was collected")
    for problem, own in times.items():
        old, new = next(iter(own)), pick(problem, rates)
        if new not in own:
            print(f"  {problem!s:32} not timed: {new}")
            continue
        ratio = "same pick" if new == old else f"{own[new] / own[old]:.3f}"
        print(f"  {problem!s:32} {ratio:10} regret {own[new] / min(own.values()):.3f}")


def fit(path, groups, write):
    times = read_times(path, groups)
    rates = fitted(times)
    chooser_fit.print_constants(START, FITTED, rates)
    report_regret({p: own for p, own in times.items() if p.use == "fit"}, rates)
    report_tests({p: own for p, own in times.items() if p.use == "test"}, rates)
    if write:
        chooser_fit.store(FITTED_FILE, rates)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("step", choices=["collect", "fit", "clusters"])
    parser.add_argument("--times", type=Path, help="the CSV of measured times")
    parser.add_argument("--groups", action="store_true", help="take grouped products")
    parser.add_argument("--jobs", type=int, default=1, help="processes that compile kernels")
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop after this long")
    parser.add_argument("--afresh", action="store_true", help="collect every time again")
    parser.add_argument("--write", action="store_true", help="store the fitted rates")
    options = parser.parse_args()
    path = options.times or (GROUP_TIMES if options.groups else TIMES)
    if options.step == "collect":
        collect(path, options.groups, options.afresh, options.jobs, options.seconds)
    elif options.step == "fit":
        fit(path, options.groups, options.write)
    else:
        print_clusters()


if __name__ == "__main__":
    main()
