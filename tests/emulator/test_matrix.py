"""Every dense matrix instruction, with operands placed as AMD's own calculator says."""

import gzip
import json
from functools import cache

import ml_dtypes
import numpy as np
import pytest
from support import shared

from rocroller.emulator.isa.chips import CHIPS
from rocroller.emulator.isa.operations import operation
from rocroller.emulator.isa.registers import RegisterFile

TARGETS = {
    "gfx908": "cdna1_w64",
    "gfx90a": "cdna2_w64",
    "gfx942": "cdna3_w64",
    "gfx1100": "rdna3_w32",
    "gfx1201": "rdna4_w32",
}
ELEMENTS = {
    **dict.fromkeys(["fp32", "xf32"], np.float32),
    **{"fp16": np.float16, "bf16": ml_dtypes.bfloat16, "fp64": np.float64},
    **{"int8": np.int8, "iu8": np.int8, "iu4": ml_dtypes.int4, "int32": np.int32},
    **{"amd_fp8": ml_dtypes.float8_e4m3fnuz, "amd_bf8": ml_dtypes.float8_e5m2fnuz},
    **{"fp8": ml_dtypes.float8_e4m3fn, "bf8": ml_dtypes.float8_e5m2},
    **{
        "fp6": ml_dtypes.float6_e2m3fn,
        "bf6": ml_dtypes.float6_e3m2fn,
        "fp4": ml_dtypes.float4_e2m1fn,
    },
}
FIRST = {"A": 0, "B": 16, "C": 32, "D": 64}


@cache
def calculator():
    return json.loads(gzip.decompress(shared.path("data/matrix_layouts.json.gz").read_bytes()))


def packed(layout, values, lanes):
    """The registers, as [register, lane], that hold `values` in a layout of the calculator's."""
    codes = values.astype(ELEMENTS[layout["type"]]).ravel()
    codes = codes.view(f"u{codes.itemsize}").tolist()
    strings = [0] * lanes
    for code, lane, register, bit in zip(
        codes, *map(layout.get, ("lane", "reg", "bit")), strict=True
    ):
        for copy in layout["copies"]:
            strings[lane + copy] |= code % 2 ** layout["bits"] << 32 * register + bit
    data = b"".join(string.to_bytes(4 * layout["regs"], "little") for string in strings)
    return np.frombuffer(data, np.uint32).reshape(lanes, -1).T


def check(arch, mnemonic, entry, suffix="", factors=(1, 1), scales=()):
    chip, random = CHIPS[arch], np.random.default_rng(0)
    layouts = entry | {"C": entry["D"]}
    a, b, c = (random.integers(-3, 4, layouts[name]["shape"]) for name in "ABC")
    r = RegisterFile(np.zeros((128, 2, chip.lanes), np.uint32), np.zeros((129, 2, 1), np.uint32), 0)
    rows = {n: slice(FIRST[n], FIRST[n] + layouts[n]["regs"]) for n in "ABCD"}
    for name, values in zip("ABC", (a, b, c), strict=True):
        r.v[rows[name], 1] = packed(layouts[name], values, chip.lanes)
    for row, words in enumerate(scales, 100):
        r.v[row] = words
    operands = ", ".join(f"v[{rows[n].start}:{rows[n].stop - 1}]" for n in "DABC")
    built = operation(f"{mnemonic} {operands}{suffix}", chip)
    built.run(r)
    expected = packed(entry["D"], (a * factors[0]) @ (b * factors[1]) + c, chip.lanes)
    assert (r.v[rows["D"], 1] == expected).all(), mnemonic
    assert not r.v[rows["D"], 0].any()
    return built


@pytest.mark.parametrize("arch", TARGETS)
def test_layouts_and_cycles_match_amds_calculator(arch):
    for mnemonic, entry in calculator()["targets"][TARGETS[arch]].items():
        built = check(arch, mnemonic, entry, " neg_lo:[1,1,0]" * ("_iu" in mnemonic))
        assert 4 * built.matrix.passes == entry["cycles"], mnemonic


def cdna4_layout(operand, element, edge, depth):
    """gfx950, which the calculator lacks, by the formulas of composable_kernel and rocjitsu."""
    bits, groups = ml_dtypes.finfo(ELEMENTS[element]).bits, 64 // edge
    shape = {"A": (1, edge, depth), "B": (1, depth, edge), "D": (1, edge, edge)}[operand]
    _, row, column = np.indices(shape).reshape(3, -1)
    i, k = (row, column) if operand == "A" else (column, row)
    run = 4 if operand == "D" else 16 if bits == 8 else depth // groups
    position = (k % run + run * (k // (run * groups))) * bits
    return {
        **{"type": element, "bits": bits, "shape": shape, "copies": [0]},
        **{"regs": len(i) * bits // 2048, "lane": (i + edge * (k // run % groups)).tolist()},
        **{"reg": (position // 32).tolist(), "bit": (position % 32).tolist()},
    }


def cdna4_entry(a, b, edge, depth):
    elements = {"A": a, "B": b, "D": "fp32"}
    return {name: cdna4_layout(name, each, edge, depth) for name, each in elements.items()}


@pytest.mark.parametrize(("edge", "depth"), [(16, 128), (32, 64)])
def test_gfx950_formats_and_scales(edge, depth):
    check(
        "gfx950",
        f"v_mfma_f32_{edge}x{edge}x{depth // 4}_bf16",
        cdna4_entry("bf16", "bf16", edge, depth // 4),
    )
    formats = ("fp8", "bf8", "fp6", "bf6", "fp4")
    scales = np.random.default_rng(1).integers(126, 129, (2, 64, 4), np.uint8)
    for_a, for_b = (
        np.exp2(scales[x, :, byte] - 127.0).reshape(-1, edge).repeat(32, 0)
        for x, byte in ((0, 1), (1, 2))
    )
    for cbsz, blgp in np.ndindex(5, 5):
        entry, fields = (
            cdna4_entry(formats[cbsz], formats[blgp], edge, depth),
            f" cbsz:{cbsz} blgp:{blgp}",
        )
        name = f"f32_{edge}x{edge}x{depth}_f8f6f4"
        check("gfx950", f"v_mfma_{name}", entry, fields)
        suffix = f", v100, v101 op_sel:[1,0,0] op_sel_hi:[0,1,0]{fields}"
        check(
            "gfx950",
            f"v_mfma_scale_{name}",
            entry,
            suffix,
            (for_a.T, for_b),
            scales.view("u4")[..., 0],
        )


def in_runs(values, element, run):
    """A matrix, by rows, as [register, lane]. Groups of lanes take runs of its columns in turn."""
    groups = 64 // len(values)
    lanes = values.reshape(len(values), -1, groups, run).transpose(2, 0, 1, 3).reshape(64, -1)
    return np.ascontiguousarray(lanes.astype(element)).view(np.uint32).T


@pytest.mark.parametrize(
    ("arch", "name", "element", "abid"),
    [
        ("gfx942", "f32_16x16x32_f16", np.float16, 3),
        ("gfx942", "i32_32x32x32_i8", np.int8, 1),
        ("gfx942", "f32_16x16x64_fp8_fp8", ml_dtypes.float8_e4m3fnuz, 0),
        ("gfx950", "f32_32x32x32_bf16", ml_dtypes.bfloat16, 1),
        ("gfx950", "f32_16x16x128_fp8_fp8", ml_dtypes.float8_e4m3fn, 0),
    ],
)
def test_sparse_products(arch, name, element, abid):
    """By the layouts in the CDNA3 manual, and for gfx950 in rocjitsu."""
    (edge, _, depth), random = map(int, name.split("_")[1].split("x")), np.random.default_rng(0)
    kept, b = (random.integers(-3, 4, (edge, columns)) for columns in (depth // 2, depth))
    places = np.sort(random.random((edge, depth // 4, 4)).argsort()[..., :2])
    a = np.zeros((edge, depth // 4, 4))
    np.put_along_axis(a, places, kept.reshape(places.shape), -1)

    run, result = edge * depth // 128, np.int32 if name[0] == "i" else np.float32
    words = in_runs(kept, element, run), in_runs(b, element, 16 // np.dtype(element).itemsize)
    words += (in_runs(np.ones((edge, edge)), result, 4),)
    r = RegisterFile(np.zeros((64, 1, 64), np.uint32), np.zeros((129, 1, 1), np.uint32), 0)
    for first, each in zip((0, 8, 16), words, strict=True):
        r.v[first : first + len(each), 0] = each
    indices = in_runs(places.reshape(edge, -1), np.uint32, run)
    r.v[40, 0] = sum(index << 2 * (abid * run + at) for at, index in enumerate(indices))
    spans = [f"v[{8 * at}:{8 * at + len(words[at]) - 1}]" for at in (2, 0, 1)]
    operation(f"v_smfmac_{name} {', '.join(spans)}, v40 abid:{abid}", CHIPS[arch]).run(r)
    expected = in_runs(b @ a.reshape(edge, depth).T + 1, result, 4)
    assert (r.v[16 : 16 + len(expected), 0] == expected).all()
