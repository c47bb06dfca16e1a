"""Triton kernels that reach gfx1250's own instructions. Importing this needs Triton."""

import tempfile

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

_POINTERS = {"float32": "*fp32", "float16": "*fp16", "bfloat16": "*bf16", "uint8": "*u8"}
_POINTERS |= {"float8_e4m3fn": "*fp8e4nv", "float8_e5m2": "*fp8e5", "int8": "*i8", "int32": "*i32"}


@triton.jit
def ragged_gemm(a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    """C = A @ B."""
    m = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    n = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    total = tl.zeros((BM, BN), c.dtype.element_ty)
    for start in range(0, K, BK):
        k = start + tl.arange(0, BK)
        x = tl.load(a + m * K + k[None, :], (m < M) & (k[None, :] < K), 0.0)
        y = tl.load(b + k[:, None] * N + n, (k[:, None] < K) & (n < N), 0.0)
        total = tl.dot(x, y, total, out_dtype=c.dtype.element_ty)
    tl.store(c + m * N + n, total, (m < M) & (n < N))


@triton.jit
def described_gemm(a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    """The same with tensor descriptors, which become tensor loads and stores."""
    of_a = tl.make_tensor_descriptor(a, [M, K], [K, 1], [BM, BK])
    of_b = tl.make_tensor_descriptor(b, [K, N], [N, 1], [BK, BN])
    of_c = tl.make_tensor_descriptor(c, [M, N], [N, 1], [BM, BN])
    m, n = tl.program_id(0) * BM, tl.program_id(1) * BN
    total = tl.zeros((BM, BN), tl.float32)
    for k in range(0, K, BK):
        total = tl.dot(of_a.load([m, k]), of_b.load([k, n]), total)
    of_c.store([m, n], total)


@triton.jit
def scaled_product(
    a, for_a, b, for_b, c, A: tl.constexpr, B: tl.constexpr,
    A_BYTES: tl.constexpr, B_BYTES: tl.constexpr, SCALES: tl.constexpr,
):  # fmt: skip
    """A @ B.T for 64 rows of each."""
    rows, columns = tl.arange(0, 64)[:, None], tl.arange(0, 64)[None, :]
    x = tl.load(a + rows * A_BYTES + tl.arange(0, A_BYTES)[None, :])
    y = tl.load(b + columns * B_BYTES + tl.arange(0, B_BYTES)[:, None])
    blocks = rows * SCALES + tl.arange(0, SCALES)[None, :]
    total = tl.dot_scaled(x, tl.load(for_a + blocks), A, y, tl.load(for_b + blocks), B)
    tl.store(c + rows * 64 + columns, total)


@triton.jit
def weight_only_product(a, b, for_b, c, B: tl.constexpr, B_BYTES: tl.constexpr):
    """A @ B.T for 64 rows of 256, where A is bf16."""
    rows, columns = tl.arange(0, 64)[:, None], tl.arange(0, 64)[None, :]
    x = tl.load(a + rows * 256 + tl.arange(0, 256)[None, :])
    y = tl.load(b + columns * B_BYTES + tl.arange(0, B_BYTES)[:, None])
    scales = tl.load(for_b + rows * 8 + tl.arange(0, 8)[None, :])
    tl.store(c + rows * 64 + columns, tl.dot_scaled(x, None, "bf16", y, scales, B))


@triton.jit
def softmax(x, y, N, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    places = tl.program_id(0) * N + columns
    row = tl.load(x + places, columns < N, -float("inf")).to(tl.float32)
    powers = tl.exp(row - tl.max(row))
    tl.store(y + places, powers / tl.sum(powers), columns < N)


@triton.jit
def attention(q, k, v, out, N, D: tl.constexpr, BLOCK: tl.constexpr):
    """One causal head."""
    rows, depth = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None], tl.arange(0, D)
    queries = tl.load(q + rows * D + depth[None, :])
    most, weight = tl.full((BLOCK,), -float("inf"), tl.float32), tl.zeros((BLOCK,), tl.float32)
    total = tl.zeros((BLOCK, D), tl.float32)
    for start in range(0, N, BLOCK):
        keys = start + tl.arange(0, BLOCK)
        scores = tl.dot(queries, tl.load(k + keys[None, :] * D + depth[:, None])) * D**-0.5
        scores = tl.where(keys[None, :] <= rows, scores, -float("inf"))
        higher = tl.maximum(most, tl.max(scores, 1))
        powers, shrink = tl.exp(scores - higher[:, None]), tl.exp(most - higher)
        values = tl.load(v + keys[:, None] * D + depth[None, :])
        total = tl.dot(powers.to(values.dtype), values, total * shrink[:, None])
        most, weight = higher, weight * shrink + tl.sum(powers, 1)
    tl.store(out + rows * D + depth[None, :], total / weight[:, None])


@triton.jit
def silu(x, y, N, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + places, places < N).to(tl.float32)
    tl.store(y + places, values * tl.sigmoid(values), places < N)


def compiled(function, args, stages=2, **constants):
    """The code object of `function` for four waves, and its bytes of LDS."""
    types = {
        name: "i32" if isinstance(value, int) else _POINTERS[value.dtype.name]
        for name, value in zip(function.arg_names, args, strict=False)
    }
    hints = {  # what Triton's launcher would infer
        (at,): [["tt.divisibility", 16]] + [["tt.pointer_range", 32]] * (not isinstance(value, int))
        for at, value in enumerate(args)
        if not isinstance(value, int) or value % 16 == 0
    }
    source = ASTSource(function, types | dict.fromkeys(constants, "constexpr"), constants, hints)
    with tempfile.TemporaryDirectory() as folder, triton.knobs.cache.scope():
        triton.knobs.cache.dir = folder
        options = {"num_warps": 4, "num_stages": stages}
        kernel = triton.compile(source, GPUTarget("hip", "gfx1250", 32), options)
    return kernel.asm["hsaco"], kernel.metadata.shared
