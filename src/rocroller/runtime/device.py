"""What runs kernels: the emulator, or a GPU behind its maker's driver."""

from __future__ import annotations

import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from rocroller.contract import COUNTER_BYTES, Contract
from rocroller.errors import Error
from rocroller.expr import ceil_div

Dim3: TypeAlias = tuple[int, int, int]
Start: TypeAlias = Callable[[int], None]  # queues a prepared launch on the stream with this handle

_PER_THREAD_STREAM = 2  # in HIP and CUDA, this handle means another stream in each thread


class FindingsError(Error):
    """The emulator's sanitizers found a fault in a kernel."""

    findings: Sequence[Any] = ()


@dataclass(frozen=True)
class Emulator:
    """Runs AMD kernels on host arrays, under the sanitizers."""

    arch: str
    compute_units: int
    name = "the emulator"

    def run(
        self,
        code_object: bytes,
        kernel: str,
        grid: Dim3,
        block: Dim3,
        args: Sequence[Any],
        dynamic_lds: int = 0,
        **options: Any,
    ) -> Any:
        """The emulator's report. A finding is an error, since the results cannot be trusted."""
        from rocroller import emulator

        report = emulator.run(code_object, grid, block, args, kernel, dynamic_lds, **options)
        if report.findings:
            count, first = len(report.findings), " ".join(str(report.findings[0]).split())
            error = FindingsError(
                f"the emulator found {count} fault(s) in {kernel}; the first: {first}"
            )
            error.findings = report.findings
            raise error
        return report


class Gpu(ABC):
    """One GPU. Addresses and streams are ints, and stream 0 is the default one.

    A method leaves the thread's current device as it found it. `load`, `prepare`, `allocate` and
    `zero` are legal while a stream is being captured into a graph, and are not captured.
    """

    def __init__(self, index: int, name: str, arch: str, compute_units: int, xcds: int = 0) -> None:
        self.index, self.name, self.arch, self.compute_units = index, name, arch, compute_units
        self.xcds = xcds  # 0 if the driver does not say
        self._workspaces: dict[Any, list[Memory]] = {}
        self._growing = threading.Lock()

    def __repr__(self) -> str:
        return f"GPU {self.index} ({self.name}, {self.arch})"

    @abstractmethod
    def load(self, code_object: bytes, contract: Contract) -> Any:
        """A handle for `prepare`. It stays valid for the life of the process."""

    @abstractmethod
    def prepare(
        self, function: Any, grid: Dim3, arguments: bytes, map_fields: Sequence[int]
    ) -> Start:
        """Do all that a launch needs but to queue it. `map_fields` are the tensor maps' values."""

    @abstractmethod
    def allocate(self, size: int) -> int: ...

    @abstractmethod
    def free(self, address: int) -> None: ...

    @abstractmethod
    def zero(self, address: int, size: int) -> None:
        """Clear memory that nothing is using. It is clear on return."""

    @abstractmethod
    def upload(self, address: int, host_address: int, size: int, stream: int) -> None:
        """Copy after the stream's earlier work, and wait for the copy."""

    @abstractmethod
    def download(self, host_address: int, address: int, size: int, stream: int) -> None:
        """Copy after the stream's earlier work, and wait for the copy."""

    @abstractmethod
    def synchronize(self, stream: int) -> None: ...

    @abstractmethod
    def time(self, work: Callable[[], object], stream: int) -> float:
        """Seconds between events before and after what `work` queues on `stream`."""

    def workspace(self, size: int, stream: int) -> int:
        """The address of the stream's own scratch memory, with at least `size` bytes."""
        owner = (stream, threading.get_ident()) if stream == _PER_THREAD_STREAM else stream
        held = self._workspaces.get(owner)
        if held and held[-1].size >= size:
            return held[-1].address
        with self._growing:
            memory = Memory(self, max(1 << (size - 1).bit_length(), COUNTER_BYTES))
            self.zero(memory.address, COUNTER_BYTES)
            # The smaller ones stay: queued kernels and captured graphs may point into them.
            self._workspaces[owner] = [*self._workspaces.get(owner, ()), memory]
        return memory.address


_PIECE = 16  # bytes. NVIDIA's memory checker takes a copy of a part of one for a read of it all


class Memory:
    """Device memory that is freed with this object."""

    def __init__(self, gpu: Gpu, size: int) -> None:
        self.size, self.address = size, gpu.allocate(ceil_div(max(size, 1), _PIECE) * _PIECE)
        weakref.finalize(self, gpu.free, self.address).atexit = False  # type: ignore[misc]


Device: TypeAlias = Emulator | Gpu
