"""Timing a kernel's launches on a GPU."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from rocroller import runtime
from rocroller.runtime import Gpu, Launch, View

MAX_COPIES = 64


def measure(
    gpu: Gpu,
    arrays: Mapping[str, np.ndarray],
    bind: Callable[[Mapping[str, View]], Launch],
    output: str,
    warmup: int,
    outer: int,
    inner: int,
    rotating_bytes: int,
    batch: int,
) -> list[float]:
    """Seconds for one launch, `inner` times in each of `outer` rounds. Fetches the `output`.

    Each figure is the mean of `batch` launches that are queued between one pair of events, which
    spreads the host's latency over them. Launches take turns on copies of the arrays that add up to
    `rotating_bytes`, so that the caches do not hold them.
    """
    copy_bytes = max(sum(array.nbytes for array in arrays.values()), 1)
    copies = [
        {name: runtime.upload(gpu, array) for name, array in arrays.items()}
        for _ in range(min(rotating_bytes // copy_bytes + 1, MAX_COPIES))
    ]
    launches = itertools.cycle([bind(views) for views in copies])

    def queue(count: int) -> None:
        for launch in itertools.islice(launches, count):
            launch.run()

    seconds = []
    for _ in range(outer):
        queue(warmup)
        seconds += [gpu.time(partial(queue, batch), 0) / batch for _ in range(inner)]
    runtime.download(copies[0][output], arrays[output])
    return seconds
