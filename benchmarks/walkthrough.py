"""The layer of docs/walkthrough.md at each of its stages: modelled for gfx942, or measured.

    python benchmarks/walkthrough.py [--measure]

`--measure` needs a Hopper GPU. Its method is that of hopper.py, and it adds PyTorch's times.
"""

import argparse

import numpy as np

import rocroller as rr

TOKENS, WIDTH, INNER = 16, 4096, 14336
SHAPES = (TOKENS, WIDTH), (WIDTH,), (INNER, WIDTH), (INNER, WIDTH), (WIDTH, INNER)


def norm(x, weight):
    return rr.rms_norm(x, weight)


def product(x, w):
    return x @ w.T


def swiglu(gate, up):
    return rr.silu(gate) * up


def add(a, b):
    return a + b


def gated(x, gate, up):
    return swiglu(product(x, gate), product(x, up))


def down(hidden, w, residual):
    return product(hidden, w) + residual


def unfused(run, x, weight, w_gate, w_up, w_down):
    normed = run(norm, x, weight)
    hidden = run(swiglu, run(product, normed, w_gate), run(product, normed, w_up))
    return run(add, run(product, hidden, w_down), x)


def fused(run, x, weight, w_gate, w_up, w_down):
    return run(down, run(gated, run(norm, x, weight), w_gate, w_up), w_down, x)


def with_int4(args):
    return [*args[:2], *(rr.quantize(w, rr.u4, block=(1, 128)) for w in args[2:])]


def modelled(layer, args):
    """In microseconds. The model looks only at addresses, so no kernel has to run."""
    times = []

    def run(function, *operands):
        kernel = rr.compile(function, *operands, arch="gfx942")
        launch = kernel.bind(*operands)
        estimate = rr.emulator.estimate(kernel.code_object, launch.grid, launch.block, launch.args)
        times.append(estimate.microseconds)
        return launch.outputs[0]

    layer(run, *args)
    return sum(times)


def model():
    args = [np.zeros(shape, rr.bf16) for shape in SHAPES]
    stages = {"six kernels": (unfused, args), "fused": (fused, args)}
    for name, stage in (stages | {"fused, int4": (fused, with_int4(args))}).items():
        print(f"{name:<16}{modelled(*stage):8.1f} µs, modelled for gfx942")


def measure():
    import torch
    from hopper import error, normal, race
    from torch.nn import functional

    def in_pytorch(x, weight, w_gate, w_up, w_down):
        normed = functional.rms_norm(x, weight.shape, weight, 1e-6)
        return (functional.silu(normed @ w_gate.T) * (normed @ w_up.T)) @ w_down.T + x

    jitted = {each: rr.jit(each) for each in (norm, product, swiglu, add, gated, down)}

    def run(function, *operands):
        return jitted[function](*operands)

    # Even as int4, the weights are larger than L2, so one set of them is always cold.
    args = [normal(*shape) * (shape[-1] ** -0.5 if i > 1 else 1) for i, shape in enumerate(SHAPES)]
    narrow, compiled = with_int4(args), torch.compile(in_pytorch)
    stages = {
        "eager PyTorch": lambda: in_pytorch(*args),
        "torch.compile": lambda: compiled(*args),
        "six kernels": lambda: unfused(run, *args),
        "fused": lambda: fused(run, *args),
        "fused, int4": lambda: fused(run, *narrow),
    }
    exact = in_pytorch(*(each.double() for each in args))
    for (name, stage), seconds in zip(stages.items(), race([*stages.values()], [()]), strict=True):
        print(f"{name:<16}{1e6 * seconds:8.1f} µs, measured; error {error(stage(), exact):.2g}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--measure", action="store_true")
    measure() if parser.parse_args().measure else model()
