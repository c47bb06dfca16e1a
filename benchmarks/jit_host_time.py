"""The host's time for a repeated call of a jitted function, beside its peers in the same run.

    python benchmarks/jit_host_time.py              # on a GPU: beside a Kernel and a Triton launch
    python benchmarks/jit_host_time.py --stand-in   # on a HIP that does nothing: beside a Kernel

On a GPU each call allocates its result, and the queue always has room. The stand-in's allocator is
slow, so there each call is given `out=`.
"""

import argparse
import ctypes
import functools
import runpy
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import rocroller as rr

ROUNDS, CALLS = 40, 200
M, N, K = 128, 256, 64


def down(x, w, r):
    return x @ w.T + r


def norm(x, weight, eps, is_weighted=True):
    return rr.rms_norm(x, weight if is_weighted else None, eps)


class Layer:
    def __init__(self, weight, eps):
        self.weight, self.eps = weight, eps

    @rr.jit
    def forward(self, x):
        return norm(x, self.weight, self.eps)


def report(title, calls, clock, between=lambda: None):
    """The last of `calls` is the peer."""
    times = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            between()
            start = clock()
            for _ in range(CALLS):
                call()
            times[name].append((clock() - start) / CALLS * 1e6)
    medians = {name: statistics.median(each) for name, each in times.items()}
    *_, peer = medians.values()
    shown = [f"{name} {each:.1f} µs ({each / peer:.2f})" for name, each in medians.items()]
    print(f"{title}: {', '.join(shown)}")


def on_a_gpu():
    import hopper
    import torch
    import triton_rows

    class Norm(torch.nn.Module):
        def __init__(self, weight):
            super().__init__()
            self.weight, self.eps = torch.nn.Parameter(weight, requires_grad=False), 1e-6

        def forward(self, x):
            return norm(x, self.weight, self.eps)

    def triton_norm(x, weight, eps):
        out, (rows, width) = torch.empty_like(x), x.shape
        triton_rows.rms_norm[(rows,)](x, weight, out, width, width, eps, N, num_warps=4)
        return out

    x, w, r, weight = (hopper.normal(*shape) for shape in [(M, K), (N, K), (M, N), (N,)])
    jit_down, jit_norm, module = rr.jit(down), rr.jit(norm), rr.jit(Norm(weight))
    of_down, of_norm = rr.compile(down, x, w, r), rr.compile(norm, r, weight, 1e-6)
    products = {
        "rr.jit": lambda: jit_down(x, w, r),
        "Kernel": lambda: of_down(x, w, r),
        "Triton, with no r": lambda: hopper.with_triton(x, w),
    }
    rows = {
        "rr.jit": lambda: jit_norm(r, weight, 1e-6),
        "rr.jit of a module": lambda: module(r),
        "Kernel": lambda: of_norm(r, weight, 1e-6),
        "Triton": lambda: triton_norm(r, weight, 1e-6),
    }
    product = x.double() @ w.double().T
    normed = torch.nn.functional.rms_norm(r.double(), (N,), weight.double(), 1e-6)
    exact = [product + r, product + r, product, *[normed] * len(rows)]
    for call, wanted in zip([*products.values(), *rows.values()], exact, strict=True):
        if hopper.error(call(), wanted) > 0.004:
            sys.exit("a kernel is wrong")
    print(torch.cuda.get_device_name())
    report("x @ w.T + r", products, time.perf_counter, torch.cuda.synchronize)
    report("rms_norm", rows, time.perf_counter, torch.cuda.synchronize)


def on_the_stand_in(folder):
    support = runpy.run_path(str(Path(__file__).parents[1] / "tests/support/stand_in_hip.py"))
    hip = support["StandIn"](folder)
    cupy = sys.modules["cupy"] = support["fake_cupy"](hip)
    rr.settings.set("hip_library", hip.path)
    shapes = [(M, K), (N, K), (M, N), (N,), (M, N)]
    x, w, r, weight, out = (cupy.asarray(np.ones(shape, np.float16)) for shape in shapes)
    rr.runtime.local_gpu()  # HIP starts only with its hook in place
    ctypes.c_void_p.in_dll(hip.library, "on_launch").value = None  # launches now do nothing
    products = {"rr.jit": rr.jit(down), "Kernel": rr.compile(down, x, w, r)}
    calls = {name: functools.partial(each, x, w, r, out=out) for name, each in products.items()}
    report("x @ w.T + r", calls, time.process_time)
    jitted, kernel = rr.jit(norm), rr.compile(norm, r, weight, 1e-6)
    layer = Layer(weight, 1e-6)
    calls = {
        "rr.jit": lambda: jitted(r, weight, 1e-6, out=out),
        "with a constant": lambda: jitted(r, weight, 1e-6, True, out=out),
        "a method": lambda: layer.forward(r, out=out),
        "Kernel": lambda: kernel(r, weight, 1e-6, out=out),
    }
    report("rms_norm", calls, time.process_time)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--stand-in", action="store_true")
    if parser.parse_args().stand_in:
        with tempfile.TemporaryDirectory() as folder:
            on_the_stand_in(Path(folder))
    elif rr.runtime.local_gpu():
        on_a_gpu()
    else:
        sys.exit("this needs a GPU; without one, give --stand-in")


if __name__ == "__main__":
    main()
