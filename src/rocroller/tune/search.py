"""Searches one shape: the chooser's runners-up, then steps from the best while they gain."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, as_completed
from typing import NamedTuple

from rocroller import logs, runtime
from rocroller.choose.chooser import choose, shortlist
from rocroller.errors import Error
from rocroller.runtime.tuning_table import Entry, key_of
from rocroller.solution import Solution
from rocroller.tune import workers
from rocroller.tune.space import neighbours
from rocroller.tune.store import TuningStore
from rocroller.tune.workers import Job, Shape


class Found(NamedTuple):
    entry: Entry
    chooser_microseconds: float
    tried: int


class Search:
    """Times a GEMM without its epilogue, since an entry serves every epilogue."""

    def __init__(self, shape: Shape) -> None:
        self.shape, self._target, self._sizes = shape, shape.target, shape.sizes
        self._command = shape.plain_command()
        self._gpu = runtime.local_gpu(self._target.arch)
        if not self._gpu and not self._target.is_amd:
            raise Error(f"there is no model of {self._target.name}; tune it on that GPU")
        if not all(self._sizes.values()):
            raise Error(f"{self} is empty, so there is nothing to tune; leave it out")
        shape.check_sizes()  # or each candidate would be built to find it out
        self.timing = "measured" if self._gpu else "modelled"
        self.key = key_of(self._command, self._target, self._sizes)
        self._chosen = choose(self._command, self._target, self._sizes, {})

    def __str__(self) -> str:
        return str(self.shape)

    def run(
        self, pool: Executor, store: TuningStore, budget: int, step: Callable[[], None]
    ) -> Found:
        """Tries up to `budget` Solutions, calling `step` after each, and stores the winner."""
        self._pool, self._store, self._step = pool, store, step
        times = self._times = store.tried(self.key, self.timing)
        for _ in times:
            step()
        self._try(shortlist(self._command, self._target, self._sizes, max(budget // 2, 1)), budget)
        for _ in range(budget):  # once the best has no new neighbours, those of the next best
            usable = sorted((s for s in times if math.isfinite(times[s])), key=times.__getitem__)
            steps = (neighbours(s, self._target, self._gpu is not None) for s in usable[:2])
            if not any(self._try(each, budget) for each in steps):
                break
        winner = self._first_correct(sorted(times, key=times.__getitem__))
        job = Job(self.shape, winner)
        is_uncalibrated = not (self._gpu or pool.submit(workers.is_calibrated, job).result())
        entry = Entry(winner, round(times[winner], 3), self.timing, is_uncalibrated)
        store.finish(self.key, entry)
        return Found(entry, times.get(self._chosen, math.inf), len(times))

    def _try(self, solutions: Iterable[Solution], budget: int) -> bool:
        """Whether any was new."""
        new = [s for s in dict.fromkeys(solutions) if s not in self._times]
        jobs = [Job(self.shape, s) for s in new[: max(budget - len(self._times), 0)]]
        futures = {self._pool.submit(workers.attempt, job, not self._gpu): job for job in jobs}
        for future in as_completed(futures):
            job, outcome = futures[future], future.result()
            if isinstance(outcome, str):
                logs.debug(f"{job.solution} cannot be used: {outcome}")
                outcome = math.inf
            elif isinstance(outcome, bytes):
                assert self._gpu
                outcome = workers.measured(job, outcome, self._gpu)
            self._times[job.solution] = outcome
            self._store.note(self.key, self.timing, job.solution, outcome)
            self._step()
        return bool(jobs)

    def _first_correct(self, solutions: list[Solution]) -> Solution:
        for solution in (s for s in solutions if math.isfinite(self._times[s])):
            job = Job(self.shape, solution)
            verdict = (
                workers.checked(job, self._gpu)
                if self._gpu
                else self._pool.submit(workers.checked, job).result()
            )
            if verdict.correct:
                return solution
            logs.notice(f"{solution} gives a wrong result, and is left out: {verdict.example}")
        reason = workers.attempt(Job(self.shape, self._chosen), modelled=False)
        raise Error(
            f"no kernel works for {self}: {reason if isinstance(reason, str) else 'all are wrong'}"
        )
