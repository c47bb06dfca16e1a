"""Triton's kernels with no GPU. The other modules here import Triton."""

from collections.abc import Iterator
from contextlib import contextmanager

from rocroller.emulator.isa.chips import chip_named
from rocroller.emulator.machine import check_patience
from rocroller.emulator.report import Report
from rocroller.errors import Error

_OLDEST_TRITON = (3, 5)  # those before it need ROCm's linker


@contextmanager
def run_triton(arch: str = "gfx942", *, patience: int = 500_000) -> Iterator[Report]:
    """Inside this block, Triton compiles for `arch` and launches on the emulator.

        with emulator.run_triton("gfx942") as report:
            kernel[grid](x, y, n, BLOCK=128, num_warps=2)
        report.check()

    Kernels take PyTorch's CPU tensors. The report adds up all launches, and its findings have
    their Python lines. An autotuned kernel runs once in each of its configs, and leaves the results
    of the first. `patience` is that of `run`.
    """
    if not isinstance(arch, str):
        raise Error("run_triton takes a chip's name; launch the kernel inside its `with` block")
    chip = chip_named(arch.strip().lower().partition(":")[0])
    check_patience(patience)
    _check_triton()
    from rocroller.emulator.triton_driver.driver import EmulatedDriver

    driver = EmulatedDriver(chip, patience)
    with driver.installed():
        yield driver.report
    if not driver.has_launched:  # a clean report would pass for a clean kernel
        raise Error(
            "no Triton kernel was launched inside run_triton; "
            "does the code take another path for CPU tensors?"
        )


def _check_triton() -> None:
    try:
        import triton
    except ImportError:
        raise Error("run_triton needs Triton; run `pip install triton`") from None
    if tuple(map(int, triton.__version__.split(".")[:2])) < _OLDEST_TRITON:
        oldest = ".".join(map(str, _OLDEST_TRITON))
        raise Error(f"run_triton needs Triton {oldest} or later, not {triton.__version__}")
    if triton.knobs.runtime.interpret:
        raise Error("Triton's interpreter makes no binary to check; unset TRITON_INTERPRET")
