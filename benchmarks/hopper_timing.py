"""Checks and times rival kernels for one problem on a Hopper GPU, for fit_hopper_chooser.py."""

import functools
import math
import multiprocessing
import statistics

import torch
from grouped_problems import CHOICES, GroupedProblem
from hopper import COLD_BYTES, normal, replay_seconds
from hopper_experts import ends_of, routings
from quantised_arrays import cold_operands, grouped_product, product, random_array

GRAPH_SECONDS = 0.001  # at least, so that the gaps between replays do not count
MOST_ROUTINGS = 32
PATIENCE_SECONDS = 20
TOLERANCE = 0.03  # of an element, plus as much of a typical one: a few roundings to bf16


class Card:
    """Runs functions in another process, since a kernel that faults or hangs ruins its context."""

    def __init__(self):
        self._open()

    def _open(self):
        self._pool = multiprocessing.get_context("spawn").Pool(1)
        self._ready = self._pool.apply_async(_make_context)

    def close(self):
        self._pool.terminate()

    def call(self, function, *args):
        self._ready.get()
        try:
            return self._pool.apply_async(function, args).get(PATIENCE_SECONDS)
        except Exception as error:
            self.close()
            self._open()
            raise KernelError(repr(error)) from None


class KernelError(Exception):
    pass


def _make_context():
    torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
    (normal(8, 8) @ normal(8, 8)).cpu()


class Arrays:
    """Enough sets of inputs that L2 holds none when its turn comes, and the first's result."""

    def __init__(self, problem):
        torch.manual_seed(0)
        if isinstance(problem, GroupedProblem):
            self._make_grouped(problem)
        elif problem.is_quantised:
            self.inputs = cold_operands(problem.kind, problem.m, problem.n, problem.k)
            self.wanted = product(*self.inputs[0], torch.float32)
        else:
            self._make_plain(problem)
        self.out = torch.empty_like(self.wanted, dtype=torch.bfloat16)
        self.slack = TOLERANCE * (self.wanted.abs() + self.wanted.std())

    def _make_grouped(self, problem):
        """Only the routing differs from set to set."""
        x, *weights = problem.operands(random_array)
        self.inputs = []
        for chosen in routings(problem.m, 1, problem.groups, 0.0, problem.n * problem.k / 2)[
            :MOST_ROUTINGS
        ]:
            rows = (chosen.flatten().argsort(stable=True) // CHOICES).int()
            self.inputs.append(
                [x, *weights, ends_of(chosen, problem.groups), *[rows] * problem.is_gated]
            )
        ends, *rows = self.inputs[0][1 + len(weights) :]
        first, *up = (grouped_product(x, w, ends, torch.float32, *rows) for w in weights)
        self.wanted = torch.nn.functional.silu(first) * up[0] if up else first

    def _make_plain(self, problem):
        layouts = [(spec.shape, getattr(torch, spec.dtype.numpy_name)) for spec in problem.specs()]
        set_bytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in layouts)
        self.inputs = [
            [normal(*shape, dtype=dtype) for shape, dtype in layouts]
            for _ in range(math.ceil(COLD_BYTES / set_bytes))
        ]
        first = [each.bfloat16() for each in self.inputs[0]]
        self.wanted = problem.function(torch.nn.functional.silu)(*first).float()


_arrays = functools.lru_cache(1)(Arrays)
_loaded = {}  # kernels that have passed, by problem and Solution


def is_right(problem, kernel):
    """Against PyTorch's result, on two launches, since the second finds a used workspace."""
    arrays = _arrays(problem)
    for _ in range(2):
        kernel(*arrays.inputs[0], out=arrays.out.fill_(math.nan))
        if not ((arrays.out - arrays.wanted).abs() <= arrays.slack).all():
            return False
    _loaded[problem, kernel.solution] = kernel
    return True


def microseconds(problem, kernels, turn_seconds):
    arrays = _arrays(problem)
    kernels = [_loaded.pop((problem, kernel.solution), kernel) for kernel in kernels]
    functions = [functools.partial(kernel, out=arrays.out) for kernel in kernels]
    return in_turns(functions, arrays.inputs, turn_seconds)


def in_turns(functions, inputs, turn_seconds):
    """The microseconds of a call of each function. Each replays alone for a turn, in the order
    ABBA, after a turn that heats the card."""
    for function in functions:
        function(*inputs[0])
    trial = _capture(functions[0], inputs, len(inputs))
    rotation = _replay(trial, 3)
    rotations = math.ceil(GRAPH_SECONDS / rotation)
    calls = rotations * len(inputs)
    replays = max(round(turn_seconds / (rotations * rotation)), 3)
    entries = [(_capture(function, inputs, calls), []) for function in functions]
    _replay(entries[0][0], 2 * replays)
    for graph, turns in [*entries, *reversed(entries)]:
        turns.append(_replay(graph, replays) / calls)
    return [float(f"{statistics.mean(turns) * 1e6:.5g}") for _, turns in entries]


def _capture(function, inputs, calls):
    """Without `torch.cuda.graph`, which empties the allocator's cache for every graph."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    for call in range(calls):
        function(*inputs[call % len(inputs)])
    graph.capture_end()
    return graph


def _replay(graph, count):
    """The seconds of a replay, once the clock has had a third of them to settle."""
    timers = [replay_seconds(graph) for _ in range(count)]
    torch.cuda.synchronize()
    return statistics.mean(timer() for timer in timers[count // 3 :])
