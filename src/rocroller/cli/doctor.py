"""`rocroller doctor`: does this machine make and run right kernels?"""

from __future__ import annotations

import itertools
import platform
import statistics
from collections.abc import Callable
from functools import partial
from importlib import metadata
from typing import Any, Literal, NamedTuple

import click
import numpy as np

import rocroller as rr
from rocroller import files, runtime, settings
from rocroller.client.session import WRONG_RESULT
from rocroller.driver import cache
from rocroller.emulator.timing import measurements
from rocroller.emulator.timing.hardware import calibration
from rocroller.errors import Error
from rocroller.runtime import Gpu, arrays, devices
from rocroller.target import Target, lookup
from rocroller.toolchain import assembler
from rocroller.tools import model_evidence

_PACKAGES = ("numpy", "ml_dtypes", "rocm-llvm-python", "cuda-bindings", "flydsl", "torch")
_SHAPES = ((4096, 4096, 4096), (2048, 2048, 2048), (128, 8192, 8192), (1000, 1000, 1000))
_SHAPES_UNALIGNED = ((1023, 1025, 1027), (17, 4097, 4095))
_LAUNCHES, _ROUNDS = 20, 7
_MEASUREMENTS = "rocroller-measurements.json"


class _Case(NamedTuple):
    """A small problem. Its inputs are cut from larger arrays, `margin` elements from the edge."""

    sizes: tuple[int, int, int]
    order: Literal["C", "F"] = "C"
    margin: int = 0


_CASES = {
    "kernel": _Case((72, 72, 136)),
    "unaligned": _Case((67, 35, 133), margin=1),
    "transposed": _Case((45, 51, 77), order="F"),
    "thin": _Case((1, 40, 1032)),
}


@click.command()
@click.option("--arch", help="Test this target instead of the local GPU's.")
@click.option(
    "--compare", is_flag=True, help="Check the GPU's speed against the timing model and PyTorch."
)
@click.option(
    "--output", help=f"Where --compare writes an AMD GPU's times. [default: {_MEASUREMENTS}]"
)
def doctor(arch: str | None, compare: bool, output: str | None) -> int:
    """Report on the toolchain, devices and cache, and run a few small kernels."""
    if output and not compare:
        raise click.UsageError("--output belongs to --compare.")
    torch = _import_torch() if compare else None  # first, so that its HIP is the one in use
    _row(
        "rocroller", f"{rr.__version__}, Python {platform.python_version()}, {platform.platform()}"
    )
    _row("packages", ", ".join(map(_version, _PACKAGES)))
    gpu = runtime.local_gpu(arch)
    for_amd = lookup(arch or (gpu.arch if gpu else "gfx942")).is_amd
    code = _check("assembler", assembler.description if for_amd else lambda: "the CUDA driver")
    for driver in devices.DRIVERS:
        found = devices.gpus(driver)
        if not isinstance(found, str):
            found = "; ".join(f"{gpu}, {gpu.compute_units} compute units" for gpu in found)
        _row(driver.upper(), found)
    _row("cache", _cache())
    target = lookup(arch or runtime.default_arch())
    for name, case in _CASES.items():
        code = max(code, _check(name, partial(_small_kernel, case, target)))
    if not compare:
        return code
    if gpu is None:
        raise Error("--compare needs a GPU of the target, and none is in use")
    if target.is_amd and target.has_matrix_unit:
        code = max(code, _compare_with_model(target, gpu, output or _MEASUREMENTS))
    elif output:
        raise Error(f"--output needs an AMD GPU with a matrix unit, and {gpu.arch} is none")
    return max(code, _compare_with_torch(torch, target, gpu, arch))


class _WrongResultError(Error):
    pass


def _row(name: str, text: str) -> None:
    click.echo(f"{name:<11} {text}")


def _check(name: str, examine: Callable[[], str]) -> int:
    """Print the outcome of one examination, and give its exit code."""
    try:
        _row(name, examine())
    except Error as error:
        _row(name, f"FAILED: {error}")
        return WRONG_RESULT if isinstance(error, _WrongResultError) else 1
    return 0


def _version(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"no {package}"


def _cache() -> str:
    if not settings.get("cache"):
        return "off"
    sizes = [size for _, size, _ in cache.entries()]
    used = f"{sum(sizes) / 2**20:.1f} of {settings.get('cache_megabytes')} MiB"
    return f"{cache.folder()}: {len(sizes)} kernels, {used}"


def _has_product(target: Target) -> bool:
    return bool(target.instructions) or not target.is_amd


def _small_kernel(case: _Case, target: Target) -> str:
    (m, n, k), rng, has_product = case.sizes, np.random.default_rng(0), _has_product(target)

    def whole_numbers(rows: int) -> np.ndarray:
        larger = rng.integers(-3, 4, (rows + case.margin, k + case.margin))
        return larger.astype(np.float16, order=case.order)[case.margin :, case.margin :]

    def small(x: Any, w: Any) -> Any:
        return (x @ w.T if has_product else x * w) + 1

    x, w = whole_numbers(m), whole_numbers(n if has_product else m)
    with settings.override(cache=False):
        result = rr.compile(small, x, w, arch=target.arch)(x, w)
    shape = "x".join(map(str, case.sizes if has_product else x.shape))
    where = f"at {shape} for {target.arch} on {runtime.device_for(target.arch).name}"
    if not np.array_equal(result, small(x, w)):
        raise _WrongResultError(f"a wrong result {where}")
    return f"correct {where}"


def _import_torch() -> Any:
    try:
        import torch
    except ImportError:
        return None
    return torch


def _compare_with_model(target: Target, gpu: Gpu, path: str) -> int:
    """Only the times of right results are written."""
    found = []

    def examine(probe: model_evidence.Probe) -> str:
        measurement, modelled, verdict = model_evidence.gathered(probe, target, gpu)
        shape, measured = "x".join(map(str, probe.shape)), measurement.microseconds
        if not verdict.correct:
            raise _WrongResultError(f"a wrong result at {shape}: {verdict.example}")
        found.append(measurement)
        times = f"{measured:8.1f} us measured, {modelled:8.1f} modelled"
        return f"{shape:<16} correct, {times}, {modelled / measured - 1:+.0%}"

    is_calibrated = rr.bf16.name in calibration(target.name).inputs
    caveat = "" if is_calibrated else ", which is uncalibrated for this chip"
    click.echo(f"\nbf16 GEMMs on {gpu.name}, beside the timing model{caveat}")
    code = max(_check(probe.name, partial(examine, probe)) for probe in model_evidence.PROBES)
    if found:
        files.write(path, measurements.dumps(found))
        files.announce(f"Wrote: {path}", path)
    return code


def _compare_with_torch(torch: Any, target: Target, gpu: Gpu, arch: str | None) -> int:
    if torch is None:
        raise Error("--compare needs PyTorch; install its build for this GPU")
    if not torch.cuda.is_available() or target.is_amd != bool(torch.version.hip):
        raise Error("--compare needs a PyTorch that sees this GPU; install its ROCm or CUDA build")
    compare, title = (_product, "x @ w.T") if _has_product(target) else (_elementwise, "x * w")
    click.echo(f"\n{title}, measured on {gpu.name}")
    cases = itertools.product((torch.bfloat16, torch.float16), _SHAPES + _SHAPES_UNALIGNED)
    with torch.cuda.device(gpu.index):
        return max(
            _check(str(dtype).removeprefix("torch."), partial(compare, torch, dtype, shape, arch))
            for dtype, shape in cases
        )


def _product(torch: Any, dtype: Any, shape: tuple[int, int, int], arch: str | None) -> str:
    m, n, k = shape
    x, w = (torch.randn(rows, k, device="cuda").to(dtype) for rows in (m, n))
    out, exact = rr.matmul(x, w.T, arch=arch), x.double() @ w.double().T
    # Far more than f32 sums of these inputs can drift.
    _check_close(torch, out, exact, k * 2.0**-18, f"{m}x{n}x{k}")
    seconds = _seconds(
        torch,
        out,
        lambda: rr.matmul(x, w.T, out=out, arch=arch),
        lambda: torch.matmul(x, w.T, out=out),
    )
    return _speeds(f"{m}x{n}x{k}", 2e-12 * m * n * k, "TFLOP/s", *seconds)


def _elementwise(torch: Any, dtype: Any, shape: tuple[int, int, int], arch: str | None) -> str:
    m, n, _ = shape
    x, w = (torch.randn(m, n, device="cuda").to(dtype) for _ in range(2))
    kernel = rr.compile(lambda x, w: x * w, x, w, arch=arch)
    out = kernel(x, w)
    _check_close(torch, out, x.double() * w.double(), torch.finfo(dtype).tiny, f"{m}x{n}")
    seconds = _seconds(torch, out, lambda: kernel(x, w, out=out), lambda: torch.mul(x, w, out=out))
    return _speeds(f"{m}x{n}", 3e-9 * m * n * out.element_size(), "GB/s", *seconds)


def _check_close(torch: Any, out: Any, exact: Any, drift: float, shape: str) -> None:
    """Allows `drift`, and one rounding to the output's type."""
    bound = torch.finfo(out.dtype).eps * exact.abs() + drift
    if not bool(((out.double() - exact).abs() <= bound).all()):
        raise _WrongResultError(f"a wrong result at {shape}")


def _seconds(torch: Any, out: Any, *launches: Callable[[], object]) -> list[float]:
    """The median time of each launch. They take turns, so that all meet the same clocks."""
    gpu, stream = arrays.view(out).gpu, torch.cuda.current_stream().cuda_stream
    assert gpu
    graphs = [_graph(torch, launch) for launch in launches]
    rounds = [[gpu.time(graph.replay, stream) for graph in graphs] for _ in range(_ROUNDS)]
    return [statistics.median(times) / _LAUNCHES for times in zip(*rounds, strict=True)]


def _speeds(shape: str, work: float, unit: str, ours: float, theirs: float) -> str:
    speeds = f"{work / ours:6.1f} {unit}, PyTorch {work / theirs:6.1f}, ratio {theirs / ours:.2f}"
    return f"{shape:<16} correct, {speeds}"


def _graph(torch: Any, launch: Callable[[], object]) -> Any:
    """Launches as a graph, so that their time is the GPU's and not Python's."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        launch()  # makes the stream's scratch memory, which HIP 6.0 cannot do in a capture
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(_LAUNCHES):
            launch()
    return graph
