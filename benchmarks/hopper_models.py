"""Whole models under torch.compile, with our back end beside Inductor, on one H100 or H200.

    python benchmarks/hopper_models.py [--model NAME] [--layers N] [--case CASE] [--no-peer]
        [--alone] [--profile]

The models have random weights in bf16. Prefill is 4,096 tokens with the last logits only. Decode is
one token after 1,024, with a StaticCache of 2,048, as a CUDA graph but for the case "no-graph".
Our int4 weights meet the peer's bf16. For experts, the peer's time is that of the best of
transformers' implementations. Logits and the cache's update are checked against eager PyTorch.

Each compiled model has a process of its own, whose caches start empty. They compile side by side,
unless --alone spares their first calls each other's load. Then they take turns on the card by the
method of hopper.py, while the others are idle. "Ours" is the share of the GPU's busy time in which
nothing but our kernels runs.
"""

import argparse
import collections
import math
import multiprocessing
import os
import statistics
import sys
import tempfile
import traceback
from contextlib import ExitStack, closing
from pathlib import Path

from model_cases import CASES, OURS, PRESETS, cases_of

USUAL_MODELS = ["llama", "moe"]
PREFILL_SECONDS, DECODE_SECONDS = 1.0, 0.3  # of a turn. Only prefill runs at the power limit
PATIENCE_SECONDS, CLOSING_SECONDS = 240, 2
# Of the difference from eager bf16, by its norm. A rounding can send a token to another expert.
TOLERANCE, TOLERANCE_WITH_EXPERTS = 0.1, 0.3
CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "ROCROLLER_CACHE_DIR", "CUDA_CACHE_PATH")
OUR_PREFIX = "rr_"


class Contender:
    """A CompiledModel in another process. After a failure it answers None, and the rest go on."""

    def __init__(self, preset, setup):
        self.setup, self.failure, self.first_seconds = setup, None, math.nan
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        context = multiprocessing.get_context("spawn")
        self._pipe, other_end = context.Pipe()
        self._process = context.Process(
            target=serve, args=(other_end, self._folder.name, preset, setup)
        )
        self._process.start()
        other_end.close()

    def ask(self, method, *args):
        if not self.failure:
            self._pipe.send((method, args))

    def answer(self):
        if self.failure:
            return None
        try:
            is_ready = self._pipe.poll(PATIENCE_SECONDS)
            result, failure = self._pipe.recv() if is_ready else (None, "no answer")
        except (EOFError, OSError):
            result, failure = None, "the process ended"
        if failure:
            self.fail(failure)
        return result

    def call(self, method, *args):
        self.ask(method, *args)
        return self.answer()

    def check(self, error, tolerance):
        if error is not None and not error <= tolerance:
            self.fail(f"its results differ from eager PyTorch's by {error:.3g}")

    def fail(self, reason):
        print(f"{self.setup} failed: {reason}", flush=True)
        self.failure = reason
        self._process.kill()

    def close(self):
        self._pipe.close()
        self._process.join(CLOSING_SECONDS)
        self._process.kill()
        self._process.join()
        self._folder.cleanup()


def serve(pipe, folder, preset, setup):
    os.environ.update({name: str(Path(folder, name)) for name in CACHES})
    sys.path.insert(0, str(Path(__file__).parents[1] / "src"))
    try:
        from compiled_model import CompiledModel  # once the caches are named

        model, result = CompiledModel(preset, setup), None
        while True:
            pipe.send((result, None))
            method, args = pipe.recv()
            result = getattr(model, method)(*args)
    except EOFError:
        return
    except Exception:
        pipe.send((None, traceback.format_exc()))


def compile_all(contenders, tolerance, alone):
    """Nobody compiles until all models are built, since Inductor times kernels as it does so."""
    for each in contenders:
        each.answer()
    for together in [[each] for each in contenders] if alone else [contenders]:
        for each in together:
            each.ask("first_call")
        for each in together:
            each.first_seconds, error = each.answer() or (math.nan, None)
            each.check(error, tolerance)


def race(case, rivals, tolerance):
    """The seconds of a step and the error, for each that is right."""
    errors = {each: each.call("prepare", case.as_graph) for each in rivals}
    for each, error in errors.items():
        each.check(error, tolerance)
    rivals = [each for each in rivals if not each.failure]
    seconds, turns = DECODE_SECONDS if case.decodes else PREFILL_SECONDS, {x: [] for x in rivals}
    for each in rivals[-1:]:  # heats the card
        each.call("turn", seconds)
    for each in [*rivals, *reversed(rivals)]:
        turns[each].append(each.call("turn", seconds))
    return {x: (statistics.mean(turns[x]), errors[x]) for x in rivals if not x.failure}


def added_times(events):
    """Each event's name, and how far it moved the end of the busy time. Launches may overlap."""
    latest = -math.inf
    for start, end, name in events:
        yield name, max(end - max(start, latest), 0)
        latest = max(latest, end)


def our_share(events):
    foreign = [event for event in events if not event[2].startswith(OUR_PREFIX)]
    others, busy = (sum(time for _, time in added_times(each)) for each in (foreign, events))
    return 1 - others / busy if busy else math.nan


def print_kernels(title, events):
    times = collections.defaultdict(list)
    for name, time in added_times(events):
        times[name].append(time)
    busy = sum(map(sum, times.values()))
    print(f"\n{title}: {len(events)} launches, busy for {busy:.0f} µs\n   count    µs each   share")
    for name, each in sorted(times.items(), key=lambda item: -sum(item[1])):
        print(f"{len(each):8}{statistics.mean(each):11.1f}{sum(each) / busy:8.1%}   {name[:80]}")


def row(title, ours, results, share):
    peers = [each for each in results if each is not ours]
    peer = min(peers, key=results.get, default=None)
    (time, error), (peer_time, peer_error) = (results.get(x, [math.nan] * 2) for x in (ours, peer))
    first, experts = (peer.first_seconds, peer.setup.experts) if peer else (math.nan, None)
    cells = f"{time * 1e3:10.3f}{peer_time * 1e3:10.3f}{peer_time / time:7.2f}{share:8.1%}"
    cells += f"{ours.first_seconds:9.1f}{first:7.1f}{error:9.4f}{peer_error:8.4f}"
    return f"{title:<16}{cells}  {experts or ''}".rstrip()


def measure(model, options):
    """The table's rows for one model, and whether all our cases were right."""
    preset = PRESETS[model]._replace(layers=options.layers or PRESETS[model].layers)
    names = [name for name in cases_of(preset) if name in (options.case or CASES)]
    setups = {name: CASES[name].setups(preset, not options.no_peer) for name in names}
    tolerance, rows = TOLERANCE_WITH_EXPERTS if preset.has_experts else TOLERANCE, []
    with ExitStack() as stack:
        distinct = dict.fromkeys(setup for each in setups.values() for setup in each)
        contenders = {x: stack.enter_context(closing(Contender(preset, x))) for x in distinct}
        compile_all([*contenders.values()], tolerance, options.alone)
        rivals = {name: [contenders[setup] for setup in setups[name]] for name in names}
        results = {name: race(CASES[name], rivals[name], tolerance) for name in names}
        for name in names:  # last, since the profiler slows a process's later launches
            ours, title = rivals[name][0], f"{model} {name}"
            ours.call("prepare", CASES[name].as_graph)
            events = ours.call("profile") or []
            if options.profile:
                print_kernels(title, events)
            rows.append(row(title, ours, results[name], our_share(events)))
        return rows, not any(x.failure for x in contenders.values() if x.setup.backend == OURS)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", action="append", choices=PRESETS)
    parser.add_argument("--layers", type=int)
    parser.add_argument("--case", action="append", choices=CASES)
    parser.add_argument("--no-peer", action="store_true", help="leave out Inductor")
    parser.add_argument("--alone", action="store_true", help="compile one model at a time")
    parser.add_argument("--profile", action="store_true", help="list our side's kernels")
    options = parser.parse_args()
    heading = f"\n{'measured':<16}{'ms':>10}{'peer':>10}{'ratio':>7}{'ours':>8}"
    heading += f"{'first, s':>9}{'peer':>7}{'error':>9}{'peer':>8}"
    table, all_right = [heading], True
    for model in options.model or USUAL_MODELS:
        rows, is_right = measure(model, options)
        table, all_right = table + rows, all_right and is_right
        print("\n".join(table), flush=True)
    sys.exit(0 if all_right else "some of our cases failed")


if __name__ == "__main__":
    main()
