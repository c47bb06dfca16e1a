"""`rocroller doctor`: does this machine make and run right kernels?"""

from __future__ import annotations

import platform
import statistics
from collections.abc import Callable
from functools import partial
from importlib import metadata
from typing import Any

import click
import numpy as np

import rocroller as rr
from rocroller import runtime, settings
from rocroller.errors import Error
from rocroller.runtime import arrays, cache, devices
from rocroller.target import lookup
from rocroller.toolchain import llvm

_WRONG_RESULT = 2
_PACKAGES = ("numpy", "ml_dtypes", "rocm-llvm-python", "cuda-bindings", "flydsl", "torch")
_SHAPES = ((4096, 4096, 4096), (2048, 2048, 2048), (128, 8192, 8192), (1000, 1000, 1000))
_LAUNCHES, _ROUNDS = 20, 7


@click.command()
@click.option("--arch", help="Test this target instead of the local GPU's.")
@click.option("--compare", is_flag=True, help="Check results and speed against PyTorch on the GPU.")
def doctor(arch: str | None, compare: bool) -> int:
    """Report on the toolchain, devices and cache, and run a small kernel."""
    _row(
        "rocroller", f"{rr.__version__}, Python {platform.python_version()}, {platform.platform()}"
    )
    _row("packages", ", ".join(map(_version, _PACKAGES)))
    gpu = runtime.local_gpu(arch)
    for_amd = lookup(arch or (gpu.arch if gpu else "gfx942")).is_amd
    code = _check("assembler", _assembler if for_amd else lambda: "the CUDA driver")
    for driver in devices.DRIVERS:
        found = devices.gpus(driver)
        if not isinstance(found, str):
            found = "; ".join(f"{gpu}, {gpu.compute_units} compute units" for gpu in found)
        _row(driver.upper(), found)
    _row("cache", _cache())
    code = max(code, _check("kernel", lambda: _small_kernel(arch or runtime.default_arch())))
    return max(code, _compare(arch)) if compare else code


class _WrongResultError(Error):
    pass


def _row(name: str, text: str) -> None:
    click.echo(f"{name:<10} {text}")


def _check(name: str, examine: Callable[[], str]) -> int:
    """Print the outcome of one examination, and give its exit code."""
    try:
        _row(name, examine())
    except Error as error:
        _row(name, f"FAILED: {error}")
        return _WRONG_RESULT if isinstance(error, _WrongResultError) else 1
    return 0


def _version(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"no {package}"


def _assembler() -> str:
    tools = llvm.chosen_tools()
    printed = llvm.run([*tools.assembler, "--version"]).stdout.decode(errors="replace")
    version = next((line.strip() for line in printed.splitlines() if "version" in line), "unknown")
    return f"{version} ({'the bundled LLVM' if tools.bundled else tools.assembler[0]})"


def _cache() -> str:
    if not settings.get("cache"):
        return "off"
    sizes = [size for _, size, _ in cache.entries()]
    used = f"{sum(sizes) / 2**20:.1f} of {settings.get('cache_megabytes')} MiB"
    return f"{cache.folder()}: {len(sizes)} kernels, {used}"


def _small_kernel(arch: str) -> str:
    target, rng = lookup(arch), np.random.default_rng(0)
    x, w = (rng.integers(-3, 4, (72, 136)).astype(np.float16) for _ in range(2))
    has_product = bool(target.instructions) or not target.is_amd

    def small(x: Any, w: Any) -> Any:
        return (x @ w.T if has_product else x * w) + 1

    with settings.override(cache=False):
        result = rr.compile(small, x, w, arch=arch)(x, w)
    where = f"for {target.arch} on {runtime.device_for(arch).name}"
    if not np.array_equal(result, small(x, w)):
        raise _WrongResultError(f"a wrong result {where}")
    return f"correct {where}"


def _compare(arch: str | None) -> int:
    if runtime.local_gpu(arch) is None:
        raise Error("--compare needs a GPU of the target, and none is in use")
    try:
        import torch
    except ImportError:
        raise Error("--compare needs PyTorch; install its build for this GPU") from None
    if not torch.cuda.is_available():
        raise Error("--compare needs a PyTorch that sees this GPU; install its ROCm or CUDA build")
    click.echo(f"\nx @ w.T, measured on {torch.cuda.get_device_name()}")
    cases = [(dtype, shape) for dtype in (torch.bfloat16, torch.float16) for shape in _SHAPES]
    return max(
        _check(str(dtype).removeprefix("torch."), partial(_compare_one, torch, dtype, shape, arch))
        for dtype, shape in cases
    )


def _compare_one(torch: Any, dtype: Any, shape: tuple[int, int, int], arch: str | None) -> str:
    m, n, k = shape
    x, w = (torch.randn(rows, k, device="cuda").to(dtype) for rows in (m, n))
    out = rr.matmul(x, w.T, arch=arch)
    exact = x.double() @ w.double().T
    # One rounding to the output's type, and far more than f32 sums of these inputs can drift.
    bound = torch.finfo(dtype).eps * exact.abs() + k * 2.0**-18
    if not bool(((out.double() - exact).abs() <= bound).all()):
        raise _WrongResultError(f"a wrong result at {m}x{n}x{k}")

    gpu, stream = arrays.view(x).gpu, torch.cuda.current_stream().cuda_stream
    assert gpu
    sides = [
        _graph(torch, lambda: rr.matmul(x, w.T, out=out, arch=arch)),
        _graph(torch, lambda: torch.matmul(x, w.T, out=out)),
    ]
    rounds = [[gpu.time(side.replay, stream) for side in sides] for _ in range(_ROUNDS)]
    ours, theirs = (
        2e-12 * m * n * k * _LAUNCHES / statistics.median(times)
        for times in zip(*rounds, strict=True)
    )
    speeds = f"{ours:6.1f} TFLOP/s, PyTorch {theirs:6.1f}, ratio {ours / theirs:.2f}"
    return f"{f'{m}x{n}x{k}':<16} correct, {speeds}"


def _graph(torch: Any, launch: Callable[[], object]) -> Any:
    """Launches as a graph, so that their time is the GPU's and not Python's."""
    launch()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(_LAUNCHES):
            launch()
    return graph
