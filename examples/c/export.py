"""Write the header that main.c includes: a layer with 4-bit weights, a bias and a ReLU.

python export.py FOLDER [ARCH]
"""

import sys

import rocroller as rr


def layer(x, w, bias):
    return rr.relu(x @ w.T + bias)


folder, arch = (*sys.argv[1:], "gfx942")[:2]

# The examples fix the types and layouts. Their sizes only guide the choice of tile.
codes = rr.spec((4096, 2048), rr.u8)  # two to a byte
scales = rr.spec((4096, 32), rr.f32, order="F")  # adjacent rows have adjacent scales
w = rr.scaled(codes, scales, rr.i4, block=(1, 128))
x, bias = rr.spec((8, 4096), rr.bf16), rr.spec(4096, rr.bf16)
print(rr.compile(layer, x, w, bias, arch=arch).export_c(folder))
