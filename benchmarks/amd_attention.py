"""Attention's modelled speed on gfx950 and gfx942, beside AITER's binaries in the same model.

    python benchmarks/amd_attention.py aiter [--all]

`aiter` is a checkout of https://github.com/ROCm/aiter at e4048607a535, or its folder `hsa`. Nothing
is run on a GPU. The counts of instructions need llvm-objdump-22.
"""

import argparse
import itertools
import tempfile
from functools import cache
from pathlib import Path

import loopstats
import numpy as np
from aiter_launches import attention_launch

from rocroller import emulator, runtime
from rocroller.choose.amd.attention import candidates
from rocroller.command import Attention, Pages, Scalar, Tensor, node
from rocroller.driver import backends
from rocroller.dtypes import bf16, f32, i32
from rocroller.target import lookup

CHIPS = ("gfx950", "gfx942")
HEAD_SIZE, SLOTS = 128, 16
LENGTHS = (1024, 2048, 4096, 8192)
HEADS = [(4, 32, 8), (4, 32, 32)]  # batch, heads and heads of keys
MORE_HEADS = [(1, 32, 8), (8, 64, 4), (1, 32, 32), (1, 8, 8), (2, 28, 4), (3, 12, 12)]
DECODES = [(64, 4096), (256, 512), (8, 8192), (1, 131072), (1, 32768)]  # batch and keys
SCALE = node.scalar(Scalar("scale", f32))
generate = cache(backends.generate)


def tile(name, dtype, *axes):
    return Tensor(name, dtype, axes, axes[-1])


def estimated(command, arch, arrays, sizes):
    sizes = sizes | {"d": HEAD_SIZE, "e": HEAD_SIZE}
    kernel = generate(command, candidates(command, lookup(arch), sizes)[0], arch)
    launch = runtime.bind(kernel, arrays | {"scale": HEAD_SIZE**-0.5}, sizes)
    return emulator.estimate(kernel.code_object, launch.grid, launch.block, launch.args), kernel


def prefill(arch, batch, heads, kv_heads, length, causal):
    """Arrays are [batch, length, heads, head size] in memory, as AITER's are."""
    q, out = tile("q", bf16, *"bhid"), tile("out", bf16, *"bhie")
    k, v = tile("k", bf16, "b", "kv", "j", "d"), tile("v", bf16, "b", "kv", "j", "e")
    command = Attention(q, k, v, out, (HEAD_SIZE, HEAD_SIZE), SCALE, causal)
    arrays = {
        name: np.empty((batch, length, count, HEAD_SIZE), bf16.numpy).swapaxes(1, 2)
        for name, count in {"q": heads, "k": kv_heads, "v": kv_heads, "out": heads}.items()
    }
    sizes = {"b": batch, "h": heads, "kv": kv_heads, "i": length, "j": length}
    return estimated(command, arch, arrays, sizes)


def decode(arch, dtype, batch, length, heads=32, kv_heads=8):
    """Terabytes of the cache in a second, with shuffled pages."""
    count = batch * length // SLOTS
    table, lengths = (
        Tensor("table", i32, ("b", "j"), "j", 4),
        Tensor("lengths", i32, ("b",), align=4),
    )
    q, out = tile("q", bf16, *"ihd"), tile("out", bf16, *"ihe")
    k, v = (tile(name, dtype, "page", "slot", "kv", axis) for name, axis in ("kd", "ve"))
    pages = Pages(SLOTS, table, lengths)
    command = Attention(q, k, v, out, (HEAD_SIZE, HEAD_SIZE), SCALE, causal=True, pages=pages)
    arrays = {name: np.empty((batch, heads, HEAD_SIZE), bf16.numpy) for name in ("q", "out")}
    arrays |= {name: np.empty((count, SLOTS, kv_heads, HEAD_SIZE), dtype.numpy) for name in "kv"}
    arrays["table"] = np.random.default_rng(0).permutation(count).astype("i4").reshape(batch, -1)
    arrays["lengths"] = np.full(batch, length, np.int32)
    sizes = {"b": batch, "h": heads, "kv": kv_heads, "i": batch, "j": length}
    estimate, _ = estimated(command, arch, arrays, sizes)
    return 2e-6 * arrays["k"].nbytes / estimate.microseconds


def print_prefill(hsa, shapes):
    print("| Chip | Batch, heads, KV heads | Causal |", *(f"{n:,} |" for n in LENGTHS))
    print("|---|---|---|" + "--:|" * len(LENGTHS))
    for arch, shape, causal in itertools.product(CHIPS, shapes, (False, True)):
        cells = []
        for length in LENGTHS:
            ours, _ = prefill(arch, *shape, length, causal)
            if any(cost.bank_conflict_cycles for cost in ours.instructions.values()):
                print(f"{arch} {shape} {length} has bank conflicts")
            timed = attention_launch(hsa, arch, *shape, length, causal)
            theirs = emulator.estimate(timed.code_object, timed.grid, timed.block, timed.args)
            work = 4e-6 * shape[0] * shape[1] * length**2 * HEAD_SIZE / (1 + causal)
            ratio = theirs.microseconds / ours.microseconds
            cells.append(f"{work / ours.microseconds:,.0f} ({ratio:.3f}) |")
        print(f"| {arch} | {', '.join(map(str, shape))} | {'yes' if causal else 'no'} |", *cells)


def vector_instructions(path, arch):
    """For 2,048 matrix cycles, in each loop that has matrix instructions: all of them, and those
    outside any stretch that a branch can skip."""
    instructions, found = loopstats.disassemble(path, arch), []
    while any(each.kind == "matrix" for each in instructions):
        try:
            body = loopstats.main_loop(instructions)
        except ValueError:
            break
        skips = [(x.address, x.target) for x in body if x.target and x.target <= body[-1].address]
        vector = [x.address for x in body if x.kind == "valu"]
        always = [at for at in vector if not any(start < at < end for start, end in skips)]
        cycles = loopstats.body_stats(arch, body)["matrix_cycles"]
        found.append(tuple(round(2048 * len(each) / cycles) for each in (vector, always)))
        instructions = [x for x in instructions if x.address > body[-1].address]
    return found


def print_loops(hsa):
    """AITER's mask is a branch inside its loop, and ours a loop of its own before the plain one."""
    print("| Chip | Ours, plain | Ours, masked | AITER, plain | AITER, masked |")
    print("|---|" + "--:|" * 4)
    to_nearest_even = {"gfx950": "fwd_hd128_bf16.co", "gfx942": "MI300/fwd_hd128_bf16_rtne.co"}
    for arch in CHIPS:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "ours.co")
            path.write_bytes(prefill(arch, *HEADS[0], LENGTHS[-1], False)[1].code_object)
            (masked, _), (plain, _) = vector_instructions(path, arch)
        theirs = vector_instructions(hsa / arch / "fmha_v3_fwd" / to_nearest_even[arch], arch)[0]
        print(f"| {arch} | {plain} | {masked} | {theirs[1]} | {theirs[0]} |")


def print_decode():
    print("| Chip | Cache |", *(f"{batch} × {length:,} |" for batch, length in DECODES))
    print("|---|---|" + "--:|" * len(DECODES))
    for arch in CHIPS:
        for dtype in (bf16, lookup(arch).fp8_types[0]):
            print(f"| {arch} | {dtype} |", *(f"{decode(arch, dtype, *x):.2f} |" for x in DECODES))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("aiter", type=Path)
    parser.add_argument("--all", action="store_true", help="more numbers of heads")
    options = parser.parse_args()
    hsa = options.aiter / "hsa" if (options.aiter / "hsa").is_dir() else options.aiter
    if not all((hsa / arch / "fmha_v3_fwd").is_dir() for arch in CHIPS):
        parser.error(f"{options.aiter} has no binaries of attention; name a checkout of AITER")
    print("Prefill: modelled TFLOP/s, and the ratio to AITER's\n")
    print_prefill(hsa, HEADS + MORE_HEADS if options.all else HEADS)
    print("\nVector instructions for 2,048 matrix cycles\n")
    print_loops(hsa)
    print("\nPaged decode, sequences × keys: modelled TB/s of the cache\n")
    print_decode()


if __name__ == "__main__":
    main()
