"""Grouped products and sorts, on data whose sums are exact, so that any wrong bit shows."""

import random
from dataclasses import dataclass, field, replace

import numpy as np

from rocroller import driver
from rocroller.command import Command, Groups, Tensor, node
from rocroller.command.reference import reference
from rocroller.command.tensor import GATHERED_ROWS
from rocroller.dtypes import dtype as dtype_named
from rocroller.dtypes import f32, i32
from rocroller.kernels.sorting import NO_SLOT, Sorting
from rocroller.solution import Solution
from support.gemms import GUARD, Blocks, Gemm, guarded, random_elements, run

# The types of A and B, and their scales.
FORMATS = {
    "bf16": ("bf16", "bf16", (None, None)),
    "f16": ("f16", "f16", (None, None)),
    "fp8": ("fp8", "fp8", (Blocks((1, 128), along_k=False), Blocks((128, 128)))),
    "int4": ("bf16", "u4", (None, Blocks((1, 128), "bf16", "u8"))),
    "mxfp4": ("bf16", "fp4", (None, "separate")),
}


@dataclass(frozen=True)
class Grouped:
    """`gemm` has the formats, and `ends` its groups. With `sources`, A has so many rows, and they
    are gathered. With `gated`, two products share A."""

    gemm: Gemm
    ends: tuple[int, ...]
    sources: int = 0
    fills: bool = True
    gated: bool = False
    bias: bool = False
    residual: bool = False
    index_type: str = "i32"
    solution: dict = field(default_factory=dict)  # the fields to keep, or a whole Solution

    @staticmethod
    def of(arch, sizes, ends, weights="bf16", d="f32", **options):
        a, b, scales = FORMATS[weights]
        gemm = Gemm(arch, sizes, a, b, d, output_unit="n", scales=scales, batch=len(ends))
        return Grouped(gemm, tuple(ends), **options)

    @property
    def extents(self):
        return self.gemm.extents | {"b": len(self.ends), GATHERED_ROWS: self.sources}

    def command(self):
        dense, index_type = self.gemm.command(), dtype_named(self.index_type)
        (out, _), b = dense.outputs[0], dense.product.b
        a = _with_parts(dense.product.a, self._of_rows)
        out = replace(out, axes=("m", "n"), sizes=())
        value = node.product(a, b)
        if self.gated:
            up = _with_parts(b, lambda part: replace(part, name=f"{part.name}_up"))
            value = node.apply("maximum", value, node.product(a, up))
        value = node.convert(value, f32)
        addends = [replace(out, name="bias", axes=("b", "n"), unit="n", align=out.dtype.bits // 8)]
        for tensor in addends * self.bias + [replace(out, name="residual")] * self.residual:
            value = node.apply("add", value, node.convert(node.load(tensor), f32))
        ends = Tensor("ends", index_type, ("b",), None, index_type.bits // 8)
        rows = node.load(Tensor("rows", i32, ("m",), "m", 4)) if self.sources else None
        return Command(((out, node.convert(value, out.dtype)),), Groups(ends, rows, self.fills))

    def _of_rows(self, part):
        sizes = (GATHERED_ROWS if self.sources else "m", "k")
        align = part.align if part.unit == "k" else part.dtype.bits // 8
        return replace(part, axes=("m", "k"), sizes=sizes, align=align)

    def generate(self, backend=None):
        command, solution, arch = self.command(), self.solution, self.gemm.arch
        if not isinstance(solution, Solution):
            solution = Solution.choose(command, arch, self.extents, **solution)
        return driver.build(command, solution, arch, backend=backend, cached=False)

    def values(self, command, seed=0):
        numbers, extents = np.random.default_rng(seed), self.extents
        values = {x.name: random_elements(x, command, extents, numbers) for x in command.arguments}
        values["ends"] = np.array(self.ends, dtype_named(self.index_type).numpy)
        if self.sources:
            values["rows"] = numbers.integers(-1, self.sources + 1, extents["m"], np.int32)
        return values

    def check(self, kernel=None, seed=0, gpu=None, **options):
        """Runs on `gpu`, or else with every sanitizer on, and gives the emulator's report.

        All that the result must not depend on is NaN. With ends that fall, only the guards count.
        """
        kernel = kernel or self.generate()
        command, rows = kernel.command, self.extents["m"]
        values, edges = self.values(command, seed), np.clip([0, *self.ends], 0, rows)
        expected = reference(command, values | {"ends": edges[1:]}, self.extents)["D"]
        for tensor in (x for side in command.operands for x in side.arguments):
            if tensor in command.tensors and tensor.dtype.kind == "float" and tensor.dtype.bits > 7:
                unused = np.diff(edges) == 0 if "b" in tensor.axes else slice(edges[-1], None)
                values[tensor.name][unused if tensor.sizes[0] != GATHERED_ROWS else []] = np.nan
        arrays, blocks = dict(values), {}
        for tensor in command.tensors:
            name, fill = tensor.name, GUARD if tensor.name == "D" else 0xFF
            stored = tensor if tensor.unit else replace(tensor, axes=("m",), unit="m")
            arrays[name], blocks[name] = guarded(stored, values[name], self.gemm.pad, fill)
        arrays["D"][...] = untouched = np.full(1, GUARD * 0x0101010101010101).view(expected.dtype)[
            0
        ]
        report = run(kernel, arrays, blocks, self.extents, gpu, **options)
        if not self.fills:
            expected[edges[-1] :] = untouched
        if (np.diff(edges) >= 0).all():
            np.testing.assert_array_equal(arrays["D"].astype(float), expected.astype(float))
        arrays["D"][...] = untouched
        assert (blocks["D"] == GUARD).all(), "bytes around D were written"
        return report


def _with_parts(operand, new):
    parts = {role: x for role, x in vars(operand).items() if isinstance(x, Tensor)}
    return replace(operand, **{role: new(part) for role, part in parts.items()})


def random_ends(pick, rows, groups):
    """Even, skewed or all in one; often with empty groups, and with rows after the last."""
    used = pick.choice([rows, rows, pick.randint(0, rows)])
    chosen = pick.sample(range(groups), pick.choice([groups, min(groups, 3), 1]))
    weights = [pick.choice([1, 1, 10]) for _ in chosen]
    return np.bincount(pick.choices(chosen, weights, k=used), minlength=groups).cumsum().tolist()


def random_grouped(seed, arch, most_rows=200, formats=tuple(FORMATS)):
    pick = random.Random(seed)
    weights, rows = pick.choice(formats), pick.randint(1, most_rows)
    is_plain, groups = weights in ("bf16", "f16"), pick.choice([1, 2, 5, 5, 9, 130, 300])
    step = pick.choice([1, 8, 8, 8]) if is_plain else 32
    n, k = (pick.randint(1, most // step) * step for most in (160 if groups > 9 else 300, 320))
    options = {name: pick.random() < 0.4 for name in ("gated", "bias", "residual")}
    options |= {"fills": pick.random() < 0.7, "index_type": pick.choice(["i32", "i64"])}
    options["sources"] = pick.choice([0, pick.randint(1, 2 * rows)])
    ends, d = random_ends(pick, rows, groups), pick.choice(["f32", "bf16", "bf16"])
    case = Grouped.of(arch, (rows, n, k), ends, weights, d, **options)
    if is_plain and pick.random() < 0.3:
        case = replace(case, gemm=replace(case.gemm, trans="TT"))
    return case


def check_sort(keys, groups, choices, chunks, arch, gpu=None, backend=None):
    """Against NumPy's stable sort."""
    pairs, key_type = len(keys), dtype_named(keys.dtype)
    extents = {"p": pairs, "g": groups, "c": chunks}
    given = Tensor("keys", key_type, ("p",), "p", key_type.bits // 8)
    counts = Tensor("counts", i32, ("g", "c"), "c", 4) if chunks > 1 else None
    names = {"ends": "g", "slots": "p", "sources": "p"}
    written = [Tensor(name, i32, (axis,), axis, 4) for name, axis in names.items()]
    arrays, blocks = {}, {}
    for tensor in filter(None, [given, counts, *written]):
        values = keys if tensor is given else np.full([extents[a] for a in tensor.axes], -7, "i4")
        arrays[tensor.name], blocks[tensor.name] = guarded(tensor, values, 0)
    commands = [Sorting(given, counts)] if counts else []
    for command in [*commands, Sorting(given, counts, *written, choices)]:
        solution = Solution.choose(command, arch, extents)
        run(driver.build(command, solution, arch, backend=backend), arrays, blocks, extents, gpu)
    placed = np.flatnonzero((keys >= 0) & (keys < groups))
    order = placed[np.argsort(keys[placed], kind="stable")]
    slots, sources = np.full(pairs, NO_SLOT), np.full(pairs, -7)
    slots[order], sources[: len(order)] = np.arange(len(order)), order // choices
    ends = np.bincount(keys[placed], minlength=groups).cumsum()
    for name, expected in zip(names, (ends, slots, sources), strict=True):
        np.testing.assert_array_equal(arrays[name], expected, name)
        arrays[name][...] = GUARD * 0x01010101
        assert (blocks[name] == GUARD).all(), f"bytes around {name} were written"


def check_random_sort(seed, arch, most_pairs=700, **options):
    pick, numbers = random.Random(seed), np.random.default_rng(seed)
    pairs, groups = pick.randint(1, most_pairs), pick.choice([1, 8, 60, 512])
    keys = numbers.integers(-1, groups + 1, pairs).astype(pick.choice(["i4", "i8"]))
    if keys.itemsize == 8:
        keys[::7] += pick.choice([2**32, -(2**32), 2**31])
    chunks = pick.choice([1, 2, -(-pairs // 256), 70])
    check_sort(keys, groups, pick.choice([1, 2, 6, 8]), chunks, arch, **options)
