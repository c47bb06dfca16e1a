"""SwiGLU and the row kernels beside torch.compile, measured on one H100 or H200.

    python benchmarks/hopper_layers.py [--kind KIND]

The method is that of hopper.py. All data is bf16.
"""

import argparse
import sys

import torch
from hopper import COLD_BYTES, error, normal, race
from torch.nn import functional

import rocroller as rr

ROW_SHAPES = [(16, 4096), (8192, 4096), (32768, 128), (4096, 16384), (256, 128256)]
# Name -> our function, PyTorch's, and the shapes of each case's arguments.
KINDS = {
    "swiglu": (
        lambda x, g, u: rr.silu(x @ g.T) * (x @ u.T),
        lambda x, g, u: functional.silu(x @ g.T) * (x @ u.T),
        [((m, 4096), (14336, 4096), (14336, 4096)) for m in (16, 256, 4096)],
    ),
    "softmax": (rr.softmax, lambda x: x.softmax(-1), [(shape,) for shape in ROW_SHAPES]),
    "rms_norm": (
        rr.rms_norm,
        lambda x, w: functional.rms_norm(x, w.shape, w, eps=1e-6),
        [(shape, shape[-1:]) for shape in ROW_SHAPES],
    ),
}


def compare(kind):
    traced, plain, cases = KINDS[kind]
    print(f"\n{kind:<16}{'rocroller':>10}{'torch.compile':>15}   ratio   errors (µs, measured)")
    for shapes in cases:
        inputs = []
        while sum(x.nbytes for each in inputs for x in each) < COLD_BYTES:
            inputs.append([normal(*shape) for shape in shapes])
        torch.compiler.reset()  # or it would stop compiling after a few shapes
        contenders = rr.compile(traced, *inputs[0]), torch.compile(plain, dynamic=False)
        wanted = plain(*(x.double() for x in inputs[0]))
        errors = [error(function(*inputs[0]), wanted) for function in contenders]
        if not errors[0] <= 1.02 * errors[1]:
            sys.exit(f"{kind} {shapes}: our error is {errors[0]:.2e}, the peer's {errors[1]:.2e}")
        ours, theirs = (1e6 * seconds for seconds in race(contenders, inputs))
        name, shown = "×".join(map(str, shapes[0])), " ".join(f"{each:.2e}" for each in errors)
        print(f"{name:<16}{ours:10.1f}{theirs:15.1f}{theirs / ours:8.3f}   {shown}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kind", action="append", choices=KINDS, help="run only these tables")
    options = parser.parse_args()
    if not rr.runtime.local_gpu("sm_90a"):
        sys.exit("this benchmark needs an H100 or H200")
    for kind in options.kind or KINDS:
        compare(kind)


if __name__ == "__main__":
    main()
