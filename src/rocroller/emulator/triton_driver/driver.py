"""The emulator as one of Triton's drivers, which is how Triton's back ends plug in.

Triton itself binds and specialises the arguments, compiles, and works out the grid, so the binary
is the one that a GPU would get.
"""

import copy
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from math import prod
from typing import Any, NoReturn
from unittest import mock

import numpy as np
from triton.backends.compiler import GPUTarget
from triton.backends.driver import DriverBase
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime import Autotuner, OutOfResources
from triton.runtime import driver as drivers

from rocroller import toolchain
from rocroller.emulator import machine
from rocroller.emulator.arguments import declared_arguments
from rocroller.emulator.isa.chips import Chip
from rocroller.emulator.isa.registers import Array
from rocroller.emulator.report import Finding, Report, Site
from rocroller.emulator.source import Source
from rocroller.emulator.triton_driver.arguments import TritonArgument, flattened, with_tables
from rocroller.errors import Error

_MOST_THREADS = 1024
_REGISTERS_PER_CU = 65536  # as HIP reports them
_COMPUTE_UNITS = 4  # few, so that a persistent kernel goes round its loop on a small problem
_AUTOTUNED_RUN = Autotuner.run
_UNFIT = (OutOfResources, CompileTimeAssertionFailure)  # the autotuner passes over such a config


class EmulatedDriver(DriverBase):
    def __init__(self, chip: Chip, patience: int) -> None:
        self._chip, self._patience = chip, patience
        self.report, self.has_launched = Report(), False
        self._overwritten: list[tuple[Array, Array]] | None = None  # during a trial
        self._seen: dict[object, Finding] = {}
        self._previous: Any = None  # the driver that was active before
        self.utils = self

    @contextmanager
    def installed(self) -> Iterator[None]:
        with suppress(RuntimeError):  # there is no GPU
            self._previous = drivers.active
        drivers.set_active(self)
        try:
            # Timing the configs here would leave a meaningless winner in the autotuner's caches.
            with mock.patch.object(Autotuner, "run", _run_each_config):
                yield
        finally:
            drivers.set_active(self._previous)

    @classmethod
    def is_active(cls) -> bool:
        return False  # Triton must never choose it unasked

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("hip", self._chip.name, self._chip.lanes)

    def get_current_device(self) -> str:
        """Triton caches kernels by device, so this is none that a GPU or another chip has."""
        return f"emulated {self._chip.name}"

    def get_current_stream(self, device: object = None) -> int:
        return 0

    def get_active_torch_device(self) -> Any:
        import torch

        return torch.device("cpu")

    def get_device_properties(self, device: object = None) -> dict[str, Any]:
        return {
            "arch": self._chip.name,
            "warpSize": self._chip.lanes,
            "max_shared_mem": self._chip.lds_bytes,
            "max_num_regs": _REGISTERS_PER_CU,
            "max_threads_per_sm": 2 * _MOST_THREADS,
            "multiprocessor_count": _COMPUTE_UNITS,
        }

    def get_benchmarker(self) -> NoReturn:
        raise Error("the emulator cannot time a Triton kernel; launch it with one config")

    get_device_interface = get_empty_cache_for_benchmark = get_benchmarker

    def map_python_to_cpp_type(self, ty: str) -> str:
        from triton.backends.amd.driver import ty_to_cpp

        return ty_to_cpp(ty)

    def load_binary(self, name: str, binary: bytes, shared: int, device: object) -> tuple[Any, ...]:
        """No module to unload, the binary as the function, its registers, spills and threads."""
        kernel = toolchain.read_code_object(binary).kernel(name)
        spilled = kernel.descriptor.private_bytes // 4
        return None, binary, kernel.metadata[".vgpr_count"], spilled, _MOST_THREADS

    def unload_module(self, module: object) -> None:
        """A GPU's kernel that is collected inside the block asks whichever driver is active."""
        self._previous.utils.unload_module(module)

    def launcher_cls(self, source: Any, metadata: Any) -> Any:
        return partial(_launch, source.signature, metadata)

    def launch(self, binary: bytes, metadata: Any, grid: Any, given: list[TritonArgument]) -> None:
        self.has_launched = True
        if 0 in grid:
            return
        # After a kernel's own arguments come Triton's pointers to scratch memory.
        declared = declared_arguments(toolchain.read_code_object(binary).kernel(metadata.name))
        size = getattr(metadata, "global_scratch_size", 0)
        pointers = [np.zeros(size * prod(grid), np.uint8) if size else None, None]
        scratch = pointers[: len(declared) - len(given)]
        given = given + [TritonArgument("scratch memory", each) for each in scratch]
        run = partial(self._run, binary, metadata, grid)
        args, tables = [each.value for each in given], with_tables(given)
        # A large index can look like an address, so it is one only if the kernel strays by it.
        report = run(tables if tables and self._strays(run, args) else args)
        for finding in report.findings:  # Triton's metadata has no names
            finding.message = re.sub(
                r"argument (\d+)", lambda found: given[int(found[1])].name, finding.message
            )
        self._add(binary, report)

    def _run(self, binary: bytes, metadata: Any, grid: Any, args: list[Any]) -> Report:
        if self._overwritten is not None:
            self._overwritten += [(array, array.copy()) for array in _writable(args)]
        block = metadata.num_warps * metadata.warp_size
        try:
            return machine.run(
                binary, grid, block, args, metadata.name, metadata.shared, patience=self._patience
            )
        except Error as error:
            raise Error(_in_tritons_words(str(error), metadata.name, binary)) from None

    def _strays(self, run: Callable[[list[Any]], Report], args: list[Any]) -> bool:
        with suppress(Error), self.undoing_stores():
            return any("in no array" in finding.message for finding in run(args).findings)
        return True

    def _add(self, binary: bytes, report: Report) -> None:
        """A finding that an earlier launch of the same binary had is counted, not listed again."""
        for finding in report.findings:
            key = binary, finding.kind, finding.instruction, finding.other
            if (known := self._seen.setdefault(key, finding)) is finding:
                self.report.findings.append(finding)
            else:
                known.count += finding.count
        self.report.bank_conflicts += report.bank_conflicts
        for name in ("workgroups", "instructions", "bytes_loaded", "bytes_stored"):
            setattr(self.report, name, getattr(self.report, name) + getattr(report, name))

    @contextmanager
    def undoing_stores(self) -> Iterator[None]:
        outer, self._overwritten = self._overwritten, []
        try:
            yield
        finally:
            for array, old in reversed(self._overwritten):
                array[...] = old
            self._overwritten = outer


def _in_tritons_words(message: str, kernel: str, binary: bytes) -> str:
    found = re.search(r"` at (0x[0-9a-f]+)", message)
    line = found and Source("", binary).line(Site(int(found[1], 16), ""))
    if "MSG_INTERRUPT" in message:
        message = "it prints, or fails a tl.device_assert; the emulator serves no call to the host"
    return f"{line or kernel}: {message}"


def _writable(args: list[Any]) -> Iterator[Array]:
    for arg in args:
        if isinstance(arg, list):
            yield from _writable(arg)
        elif isinstance(arg, np.ndarray):
            yield arg


def _launch(signature: dict[str, Any], metadata: Any, *launch: Any) -> None:
    """Triton keeps this with the compiled kernel, so it may outlive the driver that made it."""
    x, y, z, _stream, binary, _packed, launch_metadata, enter_hook, exit_hook, *values = launch
    if getattr(metadata, "tensordesc_meta", None):
        raise Error(
            f"{metadata.name} takes a hardware tensor descriptor from the host; "
            "make it in the kernel, with tl.make_tensor_descriptor"
        )
    if len(values) != len(signature):
        raise Error(
            f"{metadata.name} takes {len(signature)} arguments, its constexprs included, "
            f"but {len(values)} were given"
        )
    if enter_hook is not None:
        enter_hook(launch_metadata)
    drivers.active.launch(binary, metadata, (x, y, z), flattened(signature, values))
    if exit_hook is not None:
        exit_hook(launch_metadata)


def _run_each_config(tuner: Any, *args: Any, **kwargs: Any) -> Any:
    """A GPU may pick any config, so all are checked, each on the same inputs."""
    single = copy.copy(tuner)
    single.nargs = dict(zip(tuner.arg_names, args, strict=False))
    configs = single.prune_configs(kwargs) if tuner.configs[1:] else tuner.configs

    def run(config: Any) -> Any:
        single.configs, tuner.best_config = [config], config
        return _AUTOTUNED_RUN(single, *args, **kwargs)

    fitting = []
    for config in configs[1:]:
        with suppress(*_UNFIT), drivers.active.undoing_stores():
            run(config)
            fitting.append(config)
    try:
        return run(configs[0])
    except _UNFIT:
        if not fitting:
            raise
        return run(fitting[0])
