"""Seeded random tile programs, and running a Program on a back end without a Command."""

import random
from dataclasses import dataclass, field
from importlib import import_module
from types import SimpleNamespace

import numpy as np

from rocroller import runtime
from rocroller.command import Tensor
from rocroller.dtypes import bf16, f16, f32, f64, i8, i32
from rocroller.generated import Generated
from rocroller.program import build
from rocroller.program.build import Builder, apply, dot, full, index, load, reduce, where, window
from rocroller.program.interpret import interpret
from rocroller.solution import Solution
from rocroller.target import lookup

PACKAGES = {"asm": "amd.asm", "rocdl": "amd.rocdl", "ptx": "hopper"}
UNTOUCHED = 77


def generate(program, solution, arch, backend=None):
    target = lookup(arch)
    backend = backend or ("asm" if target.is_amd else "ptx")
    code = import_module(f"rocroller.{PACKAGES[backend]}").generate(program, solution, target, "k")
    outputs = [(tensor, None) for tensor in dict.fromkeys(s.window.tensor for s in program.stores)]
    tensors = program.tensors
    command = SimpleNamespace(
        arguments=tensors, tensors=tensors, block=lambda *_: 1, outputs=outputs
    )
    return Generated(command, solution, target.arch, backend, **code._asdict())


@dataclass
class Case:
    """A program in the making, with arrays for it. Small whole numbers keep most sums exact."""

    seed: int
    sizes: dict = field(default_factory=dict)
    arrays: dict = field(default_factory=dict)

    def __post_init__(self):
        self.pick, self.builder = random.Random(self.seed), Builder()
        self._numbers = np.random.default_rng(self.seed)

    def tensor(self, dtype, axes, low=-3, high=4, unit=None):
        unit = unit or (self.pick.choice([axes[-1]] * 3 + [axes[0]]) if axes else None)
        unit = None if unit == "b" else unit
        is_aligned = unit and self.sizes[unit] * dtype.bits % 128 == 0
        name = f"t{len(self.arrays)}"
        order = sorted(axes, key=lambda axis: axis == unit)
        stored = self._numbers.integers(low, high, [self.sizes[axis] for axis in order])
        stored = np.array(stored, dtype.numpy)
        self.arrays[name] = stored.transpose([order.index(axis) for axis in axes])
        return Tensor(name, dtype, tuple(axes), unit, 16 if is_aligned else dtype.bits // 8)

    def load(self, dtype, at, **options):
        """`at` has a subscript for each of a new tensor's axes."""
        return load(window(self.tensor(dtype, list(at), **options), *at.values()))

    def store(self, at, value):
        tensor = self.tensor(value.dtype, list(at), UNTOUCHED, UNTOUCHED + 1)
        self.builder.store(window(tensor, *at.values()), value)

    def some(self, at):
        return {axis: x for axis, x in at.items() if self.pick.random() < 0.7}

    def mixed(self, values):
        """A few operations on some of the values."""
        value = values[0]
        for _ in range(self.pick.randint(0, 3)):
            other, op = self.pick.choice([*values, 2]), self.pick.choice(OPERATIONS)
            value = op(value, other)
        return value

    def check(self, program, solution, arch, backend=None):
        expected = {name: array.copy() for name, array in self.arrays.items()}
        interpret(program, expected, self.sizes, parts=self.pick.randint(1, 3))
        kernel = generate(program, solution, arch, backend)
        report = runtime.bind(kernel, self.arrays, self.sizes).run()
        assert not (report and report.findings)
        for name, array in self.arrays.items():
            wanted = expected[name].astype(np.float64)
            slack = 1e-5 * np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            is_exact = array.dtype.kind != "f" or array.itemsize == 8
            found, message = array.astype(np.float64), f"{name} of seed {self.seed}"
            np.testing.assert_allclose(found, wanted, 0, 0 if is_exact else slack, err_msg=message)


OPERATIONS = [
    lambda a, b: a + b,
    lambda a, b: a - b,
    lambda a, b: a * 2 - b,
    lambda a, b: apply("maximum", a, b),
    lambda a, b: where(a < b, a, 1),
]


def without_dots(seed):
    """Reductions, loops that are split or not, edge trips, and indices from memory."""
    case = Case(seed)
    pick, program = case.pick, case.builder
    dtype, step = pick.choice([f32, f32, i32, f64]), pick.choice([1, 4, 16])
    stored = pick.choice([dtype, {f32: bf16, i32: i8}.get(dtype, dtype)])
    height, width = pick.choice([1, 2, 4, 16]), pick.choice([8, 64, 256, 512])
    case.sizes = {"b": 2, "i": pick.randint(1, 2 * height), "pages": 3}
    case.sizes |= {axis: pick.randint(1, 3 * width // step + 1) * step for axis in "jt"}
    tiles_columns = pick.random() < 0.3
    b, i, *j = program.items(b=None, i=height, **({"j": width} if tiles_columns else {}))
    item = {"b": b, "i": i, **dict(zip("j", j, strict=False))}
    at = {**item, "j": j[0] if j else build.whole("j", width)}

    def loaded(at):
        return case.load(stored, at).astype(dtype)

    page = index(window(case.tensor(i32, ["b"], -1, 5), b))
    values = [loaded(at), loaded(case.some(at)), loaded({"pages": page, "j": at["j"]})]
    values += [build.iota(at["j"]).astype(dtype), build.integer(page // 2).astype(dtype)]
    per_row = [loaded({"i": i})]
    for _ in range(pick.randint(0, 2)):
        per_row.append(reduce(pick.choice(["add", "maximum"]), case.mixed(values), at["j"]))
        values.append(per_row[-1])
    if pick.random() < 0.3:
        values.append(reduce("minimum", case.mixed(values), i))
    for _ in range(pick.randint(0, 2)):
        per_row += _random_loop(case, item, per_row, loaded, width)
        values.append(per_row[-1])
    case.store(at, case.mixed(pick.sample(values, len(values))))
    if not tiles_columns:
        case.store(item, case.mixed(per_row[::-1]))
    schedule = {"persistent": True, "workgroups": 3} if pick.random() < 0.3 else {}
    return case, program.finish(), Solution(waves=(pick.choice([1, 2, 4, 8]), 1), **schedule)


def _random_loop(case, item, per_row, loaded, width):
    pick, b, i = case.pick, item["b"], item["i"]
    axis, is_split = f"t{len(case.arrays)}", pick.random() < 0.5 or "j" in item
    options = {"over": "t", "first": pick.choice([0, 0, 3, width])}
    if pick.random() < 0.4:
        options["stop"] = index(window(case.tensor(i32, ["b"], -5, 2 * case.sizes["t"]), b))
    if pick.random() < 0.3:
        options["plain_until"] = i.start + pick.randint(0, 2 * width)

    def step(t, total, largest):
        at = {"b": b, "i": i, "t": t}
        value = case.mixed([loaded(at), loaded(case.some(at)), *per_row])
        value = where(build.iota(t) < 40, value, 0) if t.edge else value
        sums = (
            total + reduce("add", value, t),
            apply("maximum", largest, reduce("maximum", value, t)),
        )
        if is_split:
            return sums
        case.store(at, value + total)
        return sums[1], total

    def merge(left, right):
        return left[0] + right[0], apply("maximum", left[1], right[1])

    dtype, extent = per_row[0].dtype, pick.choice([width, 64, 128])
    init = [full(0, dtype, i), full(-9, dtype, i)]
    return case.builder.loop(step, init, axis, extent, merge=merge if is_split else None, **options)


def with_dots(seed, on_hopper=False):
    """Up to three dots, which share operands and accumulators at random, over any axes."""
    case = Case(seed)
    pick, program = case.pick, case.builder
    dtype, accumulator = pick.choice([(f16, f32), (bf16, f32), (i8, i32)])
    tile = (64, 64, 64) if on_hopper else (pick.choice([32, 64]), pick.choice([32, 64]), 64)
    step = pick.choice([1, 16, 16])
    case.sizes = {"b": 2, "h": 2} | {a: pick.randint(1, 150 // step) * step for a in "pqr"}
    batch = dict.fromkeys(pick.choice(["", "b", "bh"]))
    *points, p, q = program.items(**batch, p=tile[0], q=tile[1])
    outer = dict(zip(batch, points, strict=True))
    targets = pick.choice([[0], [0, 0], [0, 1], [0, 1], [0, 1, 1]])

    def trip(r, *totals):
        totals, sides = list(totals), ([], [])
        for target in targets:
            for side, axis, span in zip(sides, "pq", (p, q), strict=True):
                if not side or pick.random() < (0.3 if axis == "p" else 0.8):
                    unit = pick.choice(["r", "r", "r", axis])
                    side.append(
                        case.load(dtype, {**case.some(outer), axis: span, "r": r}, unit=unit)
                    )
            factors = pick.sample([side[-1] for side in sides], 2)
            totals[target] = dot(*factors, r, totals[target])
        return totals

    zeros = [full(0, accumulator, p, q) for _ in set(targets)]
    sums = program.loop(trip, zeros, "r", tile[2], merge=build.add)
    at = {**outer, "p": p, "q": q}
    values = [*sums, case.load(accumulator, case.some(at)), build.iota(q).astype(accumulator)]
    case.store(at, case.mixed(values) + sums[-1])
    schedule = pick.choice([{}, {"split_k": 3}, {"persistent": True, "workgroups": 2}])
    fields = {"tile": tile, "stages": 2, **schedule}
    if on_hopper:
        in_cluster = "split_k" in schedule and pick.random() < 0.5
        fields |= {"waves": (1, 1), "split_in_cluster": in_cluster}
    else:
        fields |= {"store_lds": pick.random() < 0.3, "k_waves": pick.choice([1, 1, 2])}
        fields |= {"prefetch": pick.randint(0, 1), "wide_stores": True, "swizzle": True}
        fields |= {f"load_{side}": pick.choice(["lds", "registers"]) for side in "ab"}
    return case, program.finish(), Solution(**fields)
