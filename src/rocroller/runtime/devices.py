"""Finding the machine's GPUs, and the device that runs a target's kernels."""

from __future__ import annotations

import threading
from dataclasses import replace
from importlib import import_module

from rocroller import logs, settings
from rocroller.errors import Error, UnsupportedError
from rocroller.runtime.device import Device, Emulator, Gpu
from rocroller.target import Target, chips, lookup

# Modules of this package. Each has `gpus() -> list[Gpu]`, which raises an Error that says why
# if there are none, and `current() -> int`, the index of the thread's current device.
DRIVERS = ("hip", "cuda")

_found: dict[str, list[Gpu] | str] = {}
_finding = threading.Lock()


def gpus(driver: str) -> list[Gpu] | str:
    """A driver's GPUs, or the reason why it has none."""
    with _finding:
        if driver not in _found:
            try:
                with settings.override(break_on_throw=False):  # having no GPU is no fault
                    _found[driver] = import_module(f"rocroller.runtime.{driver}").gpus()
            except (Error, ImportError) as error:
                _found[driver] = str(error)
        return _found[driver]


def gpu(driver: str, index: int) -> Gpu:
    if isinstance(_found.get(driver), str):
        _found.pop(driver, None)  # a library that was imported since may have brought the driver
    found = gpus(driver)
    if isinstance(found, str):
        raise Error(f"cannot use {driver.upper()} device {index}: {found}")
    if not 0 <= index < len(found):
        raise Error(f"there is no {driver.upper()} device {index}; use 0 to {len(found) - 1}")
    return found[index]


def local_gpu(arch: str | None = None) -> Gpu | None:
    """The current GPU, or another, that runs kernels for `arch`, or for any chip that we know."""
    if settings.get("emulate"):
        return None
    drivers = DRIVERS if arch is None else [lookup(arch).driver]
    for driver in drivers:
        if isinstance(found := gpus(driver), list):
            current = found[import_module(f"rocroller.runtime.{driver}").current()]
            for candidate in (current, *found):
                if runs(candidate, arch) if arch else _is_known(candidate):
                    return candidate
    return None


def _is_known(gpu: Gpu) -> bool:
    if not (known := gpu.arch.partition(":")[0] in chips()):
        logs.notice(f"{gpu} has no target record; ROCROLLER_ARCHITECTURE_FILE can add one")
    return known


def runs(gpu: Gpu, arch: str) -> bool:
    """Whether `gpu` is that chip, and has the features that `arch` asks for."""
    return set(arch.split(":")) <= set(gpu.arch.split(":"))


def target_for(arch: str, gpu: Gpu | None = None) -> Target:
    """The record of `arch`, cut to the size of the GPU that will run its kernels, if there is one.

    That is `gpu`, or else a local one. It may be a smaller part of the family, or a partition.
    """
    target = lookup(arch)
    if not (gpu and runs(gpu, target.arch)):
        gpu = local_gpu(target.arch)
    if gpu is None:
        return target
    # Smaller parts and partitions mostly have fewer chiplets of the same size.
    xcds = gpu.xcds or max(round(target.xcds * gpu.compute_units / target.compute_units), 1)
    return replace(target, compute_units=gpu.compute_units, xcds=xcds)


def default_arch(emulated: str = "gfx942") -> str:
    """The local GPU's target. Without one it is `emulated`, and a notice says so."""
    if found := local_gpu():
        return found.arch.partition(":")[0]
    logs.notice(f"no GPU in use and no arch given: taking {emulated}, on the emulator")
    return emulated


def check_runs(device: Device) -> None:
    """Refuses the emulator for a chip that it does not run, and says why there is no GPU."""
    target = lookup(device.arch) if isinstance(device, Emulator) else None
    if target and not target.is_amd:
        reason = found if isinstance(found := gpus(target.driver), str) else "none is in use"
        raise UnsupportedError(f"{device.arch} is not emulated, and needs its GPU: {reason}")


def device_for(arch: str) -> Device:
    """Where host arrays run: on a GPU of that target if there is one, else on the emulator."""
    return local_gpu(lookup(arch).arch) or emulator_for(arch)


def emulator_for(arch: str) -> Emulator:
    target = lookup(arch)
    return Emulator(target.arch, target.compute_units)
