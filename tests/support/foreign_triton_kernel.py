"""A plain Triton GEMM, C = A @ B.T in whole tiles. Importing this needs Triton."""

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@triton.jit
def gemm(
    a, b, c, scale_a, scale_b, M, N, K, lda, ldb, ldc, lds,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, TN: tl.constexpr, MX: tl.constexpr,
):  # fmt: skip
    tl.assume(lda > 0)
    tl.assume(ldb > 0)
    STEP: tl.constexpr = BK // 2 if MX else BK  # two FP4 to a byte
    m = tl.program_id(0) // (N // BN) * BM + tl.arange(0, BM)
    n = tl.program_id(0) % (N // BN) * BN + tl.arange(0, BN)
    k, block = tl.arange(0, STEP), tl.arange(0, BK // 32)
    if TN:
        in_a, in_b = m[:, None] * lda + k[None, :], k[:, None] + n[None, :] * ldb
    else:
        in_a, in_b = m[:, None] + k[None, :] * lda, k[:, None] * ldb + n[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for _ in range(K // BK):
        x, y = tl.load(a + in_a), tl.load(b + in_b)
        if MX:
            for_x = tl.load(scale_a + m[:, None] * lds + block[None, :])
            for_y = tl.load(scale_b + n[:, None] * lds + block[None, :])
            total = tl.dot_scaled(x, for_x, "e2m1", y, for_y, "e2m1", total)
            scale_a += BK // 32
            scale_b += BK // 32
        else:
            total = tl.dot(x, y, total)
        a += STEP if TN else STEP * lda
        b += STEP if TN else STEP * ldb
    tl.store(c + m[:, None] * ldc + n[None, :], total.to(c.dtype.element_ty))


def compile_gemm(arch, dtype, tile, trans, edge):
    """The code object, and its block and LDS. `edge` picks 16x16 or 32x32 instructions."""
    fp8 = "*fp8e4b8" if arch == "gfx942" else "*fp8e4nv"
    operand = {"f16": "*fp16", "bf16": "*bf16", "fp8": fp8, "mxfp4": "*u8"}[dtype]
    types = {"a": operand, "b": operand, "c": "*fp16" if dtype == "f16" else "*bf16"}
    types |= dict.fromkeys(["scale_a", "scale_b"], "*u8")
    types |= dict.fromkeys(["M", "N", "K", "lda", "ldb", "ldc", "lds"], "i32")
    constants = dict(zip(("BM", "BN", "BK"), map(int, tile.split("x")), strict=True))
    constants |= {"TN": trans == "TN", "MX": dtype == "mxfp4"}
    hints = {  # what Triton's launcher would infer
        (position,): [["tt.divisibility", 16]] + [["tt.pointer_range", 32]] * kind.startswith("*")
        for position, kind in enumerate(types.values())
    }
    source = ASTSource(gemm, types | dict.fromkeys(constants, "constexpr"), constants, hints)
    target = GPUTarget("hip", arch, 64 if arch.startswith("gfx9") else 32)
    options = {"num_warps": 4, "num_stages": 2, "matrix_instr_nonkdim": edge}
    kernel = triton.compile(source, target=target, options=options | {"enable_fp_fusion": True})
    contract = {"block": 4 * target.warp_size, "dynamic_lds_bytes": kernel.metadata.shared}
    return kernel.asm["hsaco"], contract
