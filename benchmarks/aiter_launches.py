"""Writes the measured times of AITER's assembly, with their launches, as a file of measurements.

    python benchmarks/aiter_launches.py aiter_times.csv aiter assembly.json

The GEMMs' times are a CSV with the columns arch, cu_num, dtype, M, N, K, kernel, splitK, out, bias
and us. The binaries, and attention's speeds, are in a checkout of https://github.com/ROCm/aiter at
e4048607a535.
"""

import argparse
import csv
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rocroller import files, toolchain
from rocroller.emulator.timing import measurements
from rocroller.emulator.timing.measurements import Measurement, TimedLaunch, stand_in

BLOCK = 256
_ATTENTION_SPEEDS = "op_tests/cpp/mha/README.md"
_ATTENTION = {  # in the order of that table's columns
    "gfx942": (304, "MI300/fwd_hd128_bf16{}_rtna.co"),
    "gfx950": (256, "fwd_hd128_bf16{}.co"),
}
_HEAD_SIZE, _TILE_QUERIES = 128, 256
_FOLDERS = {
    "bf16": "bf16gemm",
    "mxfp4": "f4gemm",
    "int8": "i8gemm",
    "fp8_block": "fp8gemm_blockscale",
}


class Row(NamedTuple):
    arch: str
    cus: int
    dtype: str
    m: int
    n: int
    k: int
    kernel: str
    split: int
    out: str
    bias: bool
    us: float

    @property
    def is_shuffled(self):
        """Whether the kernel takes B shuffled beforehand."""
        return bool(re.search(r"_b(pre)?shuffle", self.kernel.lower()))

    @property
    def cleared_bytes(self):
        """What a memset, in a launch of its own, must clear before the kernel adds to it."""
        is_split = self.split > (0 if self.dtype == "mxfp4" else 1)
        return _output(self).nbytes if is_split and "clean" not in self.kernel else 0


def read_rows(path):
    with open(path, newline="", encoding="utf-8-sig") as file:
        return [
            Row(
                *(line["arch"], int(line["cu_num"]), line["dtype"]),
                *(int(line[axis]) for axis in "MNK"),
                *(line["kernel"], int(line["splitK"]), line["out"]),
                *(line["bias"] == "1", float(line["us"])),
            )
            for line in csv.DictReader(file)
        ]


def gemms(times, checkout):
    for row in read_rows(times):
        timed = (row.m, row.n, row.k), row.us, (launch(row, checkout),), row.cleared_bytes
        yield Measurement(row.arch, row.cus, "assembly", row.dtype, *timed)


def attention(checkout):
    """Forwards, in bf16."""
    row = r"^" + r"\| *(\d+) *" * 7 + r"\| *([\d.]+) *" * 2
    for cells in re.findall(row, files.read_text(checkout / _ATTENTION_SPEEDS), re.MULTILINE):
        batch, heads, kv_heads, length, keys, size, causal = map(int, cells[:7])
        if (keys, size) != (length, _HEAD_SIZE):
            continue
        for (arch, (cus, _)), teraflops in zip(_ATTENTION.items(), cells[7:], strict=True):
            us = 4e-6 * batch * heads * length**2 * size / (1 + causal) / float(teraflops)
            timed = attention_launch(checkout / "hsa", arch, batch, heads, kv_heads, length, causal)
            yield Measurement(
                arch, cus, "assembly", "attention", (batch, heads, length), us, (timed,)
            )


def attention_launch(hsa, arch, batch, heads, kv_heads, length, causal):
    path = hsa / arch / "fmha_v3_fwd" / _ATTENTION[arch][1].format("_causal" * causal)
    grid = length // _TILE_QUERIES // (1 + causal), heads, batch
    args = _slots(_attention_fields(batch, heads, kv_heads, length))
    return TimedLaunch(_binary(path)[0], grid, (2 * BLOCK,), args)


def _attention_fields(batch, heads, kv_heads, length):
    """Arrays are [batch, length, heads, head size]."""
    head = 2 * _HEAD_SIZE
    out, q, k, v = (stand_in(batch, length, n * head) for n in (heads, heads, kv_heads, kv_heads))
    q_steps, k_steps = ([n * head, head, length * n * head] for n in (heads, kv_heads))
    tile_order = 5  # what AITER's launcher picks at these sizes
    fields = [out, q, k, v, 0, _HEAD_SIZE**-0.5, length, q_steps[0], _TILE_QUERIES * q_steps[0]]
    fields += [*q_steps[1:], heads // kv_heads, *k_steps, tile_order, 0, length]
    return [*fields, _HEAD_SIZE, _HEAD_SIZE, heads, *k_steps, *q_steps, 0, 0, 4 * length, 0, 0]


def launch(row, binaries):
    root = binaries / "hsa" if (binaries / "hsa").is_dir() else binaries
    code, size = _binary(root / row.arch / _FOLDERS[row.dtype] / row.kernel)
    tile_m, tile_n = map(int, re.search(r"_(\d+)x(\d+)", row.kernel).groups())
    family = {"bf16": _bf16, "mxfp4": _mxfp4}.get(row.dtype, _eight_bit)
    grid, fields = family(row, -(-row.n // tile_n), -(-row.m // tile_m))
    args = _slots(fields.get(offset, 0) for offset in range(0, size, 16))
    return TimedLaunch(code, grid, (BLOCK,), args)


def _slots(values):
    """Each argument starts a slot of 16 bytes."""
    args = []
    for value in values:
        if isinstance(value, np.ndarray):
            args += [value, bytes(8)]
        else:
            args += [np.float32(value) if isinstance(value, float) else np.int32(value), bytes(12)]
    return args


@cache
def _binary(path):
    code = path.read_bytes()
    last = toolchain.read_code_object(code).kernel().metadata[".args"][-1]
    return code, last[".offset"] + last[".size"]


def _output(row):
    return stand_in(row.m, row.n * (4 if row.out == "f32" else 2))


def _bf16(row, across, down):
    m, n, k, d = row.m, row.n, row.k, _output(row)
    fields = {0: d, 32: stand_in(m, 2 * k), 48: stand_in(n, 2 * k), 64: 1.0, 96: d.shape[1]}
    fields |= {128: d.shape[1], 160: 2 * k, 192: 2 * k, 224: m, 240: n, 256: k, 272: row.split}
    fields |= {288: int(row.out == "bf16"), 304: stand_in(2 * n), 320: int(row.bias)}
    return (across, down, row.split), fields | {336: stand_in(4096)}


def _mxfp4(row, across, down):
    m, n, k = row.m, row.n, row.k
    blocks, depth = k // 32 + -(k // 32) % 8, (k >> row.split) + -(k >> row.split) % 256
    fields = {0: _output(row), 32: stand_in(m, k // 2), 48: stand_in(n, k // 2), 64: 1.0, 128: n}
    fields |= {160: k, 192: k, 224: m, 240: n, 256: k, 304: blocks, 336: blocks, 368: row.split}
    fields |= {272: stand_in(m + -m % 32, blocks), 288: stand_in(n + -n % 32, blocks)}
    return (across, down, -(-k // depth)), fields


def _eight_bit(row, across, down):
    m, n, k = row.m, row.n, row.k
    scales = (m, n) if row.dtype == "int8" else (k // 128 * m, k // 128 * n // 128)
    fields = {0: _output(row), 16: stand_in(m, k), 32: stand_in(n, k), 80: stand_in(4 * n)}
    fields |= {48: stand_in(4 * scales[0]), 64: stand_in(4 * scales[1]), 96: m, 112: n, 128: k}
    fields |= {144: k, 160: k, 176: 2 * n, 192: row.split, 208: m, 224: n // 128, 240: k // 128}
    return (row.split * across, down, 1), fields


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("times", type=Path, help="CSV of AITER's measured times")
    parser.add_argument("checkout", type=Path, help="of AITER")
    parser.add_argument("output", type=Path)
    options = parser.parse_args()
    found = [*gemms(options.times, options.checkout), *attention(options.checkout)]
    files.write(options.output, measurements.dumps(found))


if __name__ == "__main__":
    main()
