"""The grouped products that Hopper's benchmarks and its chooser's fit take."""

from quantised_kinds import BLOCK

import rocroller as rr

# Experts, choices for each token, and the sizes H and I, of some open models.
LAYERS = {
    "Qwen3-30B": (128, 8, 2048, 768),
    "Mixtral-8x7B": (8, 2, 4096, 14336),
    "gpt-oss-20b": (32, 4, 2880, 2880),
    "DeepSeek-V2-Lite": (64, 6, 2048, 1408),
    "Qwen3-Next": (512, 10, 2048, 512),
}


def _bf16(array, groups, n, k):
    return array((groups, n, k), rr.bf16)


def _block_fp8(array, groups, n, k):
    scales = array((groups, n // BLOCK, k // BLOCK), rr.f32, values=(0.5, 1.5))
    return rr.scaled(array((groups, n, k), rr.fp8), scales, block=(BLOCK, BLOCK))


def _int4(array, groups, n, k):
    """With rows adjacent in the scales, as `rr.from_checkpoint` gives them."""
    codes = array((groups, n, k // 2), rr.u8, values=(0, 256))
    scales = array((groups, k // BLOCK, n), rr.bf16, values=(0.2, 0.3)).swapaxes(1, 2)
    return rr.scaled(codes, scales, rr.i4, block=(1, BLOCK))


def _mxfp4(array, groups, n, k):
    codes = array((groups, n, k // 2), rr.u8, values=(0, 256))
    return rr.scaled(codes, array((groups, n, k // 32), rr.u8, values=(124, 128)), rr.fp4)


# Each makes a stack of weights, given a maker of arrays as in quantised_kinds.py.
STACKS = {"bf16": _bf16, "block_fp8": _block_fp8, "int4": _int4, "mxfp4": _mxfp4}


def activations(array, kind, m, k):
    if kind != "block_fp8":
        return array((m, k), rr.bf16)
    scales = array((m, k // BLOCK), rr.f32, "F", values=(0.5, 1.5))
    return rr.scaled(array((m, k), rr.fp8), scales, block=(1, BLOCK))


def plain(x, w, ends):
    return rr.grouped_matmul(x, w.mT, ends).astype(rr.bf16)


def gated(x, gate, up, ends, rows):
    """The first product of a layer."""
    gates, ups = (rr.grouped_matmul(x[rows], w.mT, ends) for w in (gate, up))
    return (rr.silu(gates) * ups).astype(rr.bf16)
