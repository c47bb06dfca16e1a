"""A family that the product lacks runs on both makers' chips from one file under `kernels/`."""

import subprocess
import sys
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from support.ptx import simulated_hopper

import rocroller as rr
from rocroller import kernels
from rocroller.command import Scalar, Tensor

FOLDER = str(Path(__file__).parents[1] / "support" / "families")
WIDTH = 4


@pytest.fixture
def command(monkeypatch):
    monkeypatch.setattr(kernels, "__path__", [*kernels.__path__, FOLDER])
    x, out = (Tensor(name, rr.f16, ("b", "i", "c"), "c") for name in ("x", "out"))
    weight = Tensor("weight", rr.f16, ("w", "c"), "c")
    family = import_module("rocroller.kernels.convolution").Convolution
    return family(x, weight, Scalar("gain", rr.f32), out, WIDTH)


def check(kernel, length=37, channels=264):
    numbers = np.random.default_rng(0)
    x = numbers.standard_normal((2, length, channels)).astype(np.float16)
    weight = numbers.standard_normal((WIDTH, channels)).astype(np.float16)
    padded = np.pad(x.astype(np.float64), ((0, 0), (WIDTH - 1, 0), (0, 0)))
    sums = 0.5 * sum(padded[:, w : w + length] * weight[w] for w in range(WIDTH))
    np.testing.assert_allclose(kernel(x, weight, 0.5), sums / (1 + np.exp(-sums)), 1e-3, 1e-5)


@pytest.mark.parametrize("arch", ["gfx942", "gfx1201", "sm_90a"])
def test_it_equals_numpy(command, arch):
    with simulated_hopper() if arch == "sm_90a" else nullcontext():
        check(rr.compile(command, arch=arch))


@pytest.mark.gpu
def test_it_equals_numpy_on_the_gpu(command):
    if not rr.runtime.local_gpu():
        pytest.skip("needs a GPU")
    check(rr.compile(command), 1001, 4104)


def test_its_needs_are_checked(command):
    kernel = rr.compile(command, arch="gfx942")
    why_not = kernel.why_not(rr.spec((1, 8, 8), rr.f16), rr.spec((3, 8), rr.f16), 1.0)
    assert "a filter of 4 taps" in why_not


def test_it_is_listed_and_stored(command):
    assert "convolution:\n  x = x[b, i, c:1]" in str(command)
    assert rr.Command.from_yaml(command.to_yaml()) == command


@pytest.mark.slow
def test_it_is_reported_on_and_opens_in_another_process(command, tmp_path):
    kernel = rr.compile(command, arch="gfx942")
    kernel.report(tmp_path / "k.html")
    kernel.save(tmp_path / "k.co")
    assert "gain" in kernel.export_c(tmp_path).read_text()
    assert "convolution" in (tmp_path / "k.html").read_text()
    script = (
        f"import rocroller as rr; rr.kernels.__path__.append({FOLDER!r}); print(rr.load('k.co'))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert "kernel(x, weight, gain) for gfx942" in printed
