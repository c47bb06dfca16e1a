"""Row kernels as Triton's tutorials write them: one program for each row, which it holds whole."""

import triton
import triton.language as tl

WARPS = 8


@triton.jit
def rms_norm(x, weight, out, stride, width, eps, BLOCK: tl.constexpr):
    start, columns = tl.program_id(0) * stride, tl.arange(0, BLOCK)
    row = tl.load(x + start + columns, columns < width, 0).to(tl.float32)
    normed = row * tl.rsqrt(tl.sum(row * row) / width + eps)
    tl.store(
        out + start + columns, normed * tl.load(weight + columns, columns < width), columns < width
    )


@triton.jit
def softmax(x, out, stride, width, BLOCK: tl.constexpr):
    start, columns = tl.program_id(0) * stride, tl.arange(0, BLOCK)
    row = tl.load(x + start + columns, columns < width, -float("inf")).to(tl.float32)
    powers = tl.exp(row - tl.max(row))
    tl.store(out + start + columns, powers / tl.sum(powers), columns < width)
