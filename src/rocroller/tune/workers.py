"""Where candidates are generated and timed: local processes, or a Dask cluster."""

from __future__ import annotations

import multiprocessing
import os
import signal
import statistics
import threading
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

from rocroller import driver, emulator, runtime
from rocroller.client.attention import AttentionShape
from rocroller.driver import saved
from rocroller.errors import Error, InternalError
from rocroller.generated import Generated
from rocroller.runtime import Device, Gpu, Launch
from rocroller.solution import Solution
from rocroller.tune.gemm import Gemm
from rocroller.verify import Trial, Verdict
from rocroller.verify.attention import AttentionTrial

Shape: TypeAlias = Gemm | AttentionShape
CONNECT_SECONDS = 10
WARMUP, ROUNDS, BATCH = 3, 5, 20  # a round is one timing, of a batch of queued launches


class Job(NamedTuple):
    """A candidate for a shape, as plain data that any worker can take."""

    shape: Shape
    solution: Solution

    def kernel(self) -> Generated:
        command, arch = self.shape.plain_command(), self.shape.target.arch
        return driver.build(command, self.solution, arch, "candidate", cached=False)

    def trial(self, kernel: Generated, device: Device | None = None) -> Trial | AttentionTrial:
        return self.shape.trial(kernel, device or runtime.emulator_for(kernel.arch))


def attempt(job: Job, modelled: bool) -> float | bytes | str:
    """The modelled microseconds, or else the kernel for the GPU's owner to time. Text says why the
    Solution cannot be used."""
    try:
        kernel = job.kernel()
        launch = job.trial(kernel).launch
    except InternalError:
        raise
    except Error as refusal:
        return str(refusal)
    return _estimate(kernel, launch).microseconds if modelled else saved.dumps(kernel)


def is_calibrated(job: Job) -> bool:
    """Whether the model was fitted to this chip, and to the types that the kernel multiplies."""
    kernel = job.kernel()
    return _estimate(kernel, job.trial(kernel).launch).calibrated


def _estimate(kernel: Generated, launch: Launch) -> emulator.Estimate:
    return emulator.estimate(
        kernel.code_object, launch.grid, launch.block, launch.args, dynamic_lds=launch.dynamic_lds
    )


def measured(job: Job, kernel: bytes, gpu: Gpu) -> float:
    """Microseconds for one launch, in the median round."""
    trial = job.trial(saved.loads(kernel)[0], gpu)
    trial.fill()
    rotating_bytes = job.shape.rotating_bytes
    return statistics.median(trial.measure(WARMUP, ROUNDS, 1, rotating_bytes, BATCH)) * 1e6


def checked(job: Job, gpu: Gpu | None = None) -> Verdict:
    telling = job._replace(shape=job.shape.for_checking(not gpu))
    trial = telling.trial(job.kernel(), gpu)
    trial.fill()
    trial.run()
    return trial.verdict()


@contextmanager
def pool(jobs: int, cluster: str | None) -> Iterator[Executor]:
    if cluster:
        with _dask(cluster) as executor:
            yield executor
        return
    context = multiprocessing.get_context("spawn")
    local = (
        ProcessPoolExecutor(jobs, context, _follow_parent) if jobs > 1 else ThreadPoolExecutor(1)
    )
    try:
        yield local
    except BrokenProcessPool:
        raise Error("a worker was killed; run the same command again to go on from here") from None
    finally:
        local.shutdown(cancel_futures=True)


@contextmanager
def _dask(address: str) -> Iterator[Executor]:
    """Dask runs a task again if its worker dies."""
    try:
        from distributed import Client
    except ImportError:
        raise Error("--cluster needs Dask: pip install 'dask[distributed]'") from None
    try:
        client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise Error(f"cannot reach a Dask scheduler at {address}: {error}") from None
    with client:
        try:
            client.wait_for_workers(1, timeout=CONNECT_SECONDS)
        except TimeoutError:
            raise Error(
                f"the cluster has no workers; start some with `dask worker {address}`"
            ) from None
        yield client.get_executor(pure=False)


def _follow_parent() -> None:
    """Leaves Ctrl-C to the parent, and ends with it even if it is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
