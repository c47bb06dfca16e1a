"""Builds GEMMs, and runs them on data whose sums are exact, so that any wrong bit shows."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from rocroller import driver, dtypes, runtime
from rocroller.command import SCALE_BLOCK, SHUFFLED_SCALES, Blocking, Operand, Scalar, Tensor, gemm
from rocroller.command.reference import cast, reference
from rocroller.command.storage import stored
from rocroller.errors import Error, InternalError
from rocroller.runtime.view import host_view
from rocroller.solution import Solution

GUARD = 0x7F  # as a float of any width, this is huge or NaN


class Blocks(NamedTuple):
    """Scales of another kind than MX's, and perhaps zero points."""

    block: tuple[int, int]
    scale: str = "f32"
    zero: str | None = None
    along_k: bool = True


@dataclass(frozen=True)
class Gemm:
    """`scales` has "separate", "single", "shuffled", Blocks or None for each side. `pad` moves each
    tensor's first byte as well as its lines, by so many dwords, or elements if it has no
    alignment. `poison` fills every bit of an input's memory that belongs to no element."""

    arch: str
    sizes: tuple[int, int, int]
    a: str = "f16"
    b: str | None = None
    d: str = "f32"
    accumulator: str | None = None
    trans: str = "TN"
    output_unit: str = "m"
    scales: tuple[str | Blocks | None, str | Blocks | None] = (None, None)
    shuffled_a: bool = False
    shuffled_b: bool = False
    batch: int = 0
    align: int = 16
    pad: int = 0
    poison: int = 0xFF
    beta: float = 0.5
    solution: dict = field(default_factory=dict)

    @property
    def extents(self):
        return dict(zip("mnk", self.sizes, strict=True)) | {"b": self.batch or 1}

    def command(self):
        a = self._operand("A", self.a, "m", self.trans[0] == "T", self.scales[0])
        b = self._operand("B", self.b or self.a, "n", self.trans[1] == "N", self.scales[1])
        a, b = _shuffled(a) if self.shuffled_a else a, _shuffled(b) if self.shuffled_b else b
        c, d = (self._tensor(name, self.d, ("m", "n"), self.output_unit) for name in "CD")
        return gemm(a, b, c, d, self.accumulator and dtypes.dtype(self.accumulator))

    def _operand(self, name, dtype, row, k_contiguous, scale):
        tensor = self._tensor(name, dtype, (row, "k"), "k" if k_contiguous else row)
        if scale == "single":
            return Operand(tensor, Scalar(f"scale_{name}", dtypes.e8m0))
        if isinstance(scale, Blocks):
            unit, count = ("k", scale.block[1]) if scale.along_k else (row, scale.block[0])
            scales, zeros = (
                its and self._tensor(f"{role}_{name}", its, (row, "k"), unit, count)
                for role, its in (("scale", scale.scale), ("zero", scale.zero))
            )
            return Operand(tensor, scales, scale.block, zeros)
        count = SCALE_BLOCK if k_contiguous else 1
        scales = scale and self._tensor(f"scale_{name}", "e8m0", (row, "k"), tensor.unit, count)
        if scale == "shuffled":
            scales = replace(scales, unit="k", align=16, blocking=SHUFFLED_SCALES)
        return Operand(tensor, scales)

    def _tensor(self, name, dtype, axes, unit, block=1):
        dtype, extent = dtypes.multiplied_type(dtype), -(-self.extents[unit] // block)
        bits = math.gcd(extent * dtype.bits, 8 * self.align)
        align = max(bits // 8, dtype.bits // 8, 1)
        return Tensor(name, dtype, ("b",) * bool(self.batch) + axes, unit, align)


def _shuffled(operand):
    bits = operand.tensor.dtype.bits
    blocking = Blocking.tiles(16, 32 if bits == 6 else 128 // bits)
    return replace(operand, tensor=replace(operand.tensor, blocking=blocking, align=16))


def generate(case, backend=None):
    command = case.command()
    solution = case.solution
    if not isinstance(solution, Solution):
        solution = Solution(**solution)
    return driver.build(command, solution, case.arch, backend=backend, cached=False)


def check(case, kernel=None, seed=0, gpu=None, **options):
    """Runs the case on `gpu`, or else with every sanitizer on. Returns the emulator's report."""
    kernel = kernel or generate(case)
    command, random = kernel.command, np.random.default_rng(seed)
    values, most = {"alpha": 2.0, "beta": case.beta}, 1 if case.accumulator else 3
    for argument in command.arguments:
        if argument.name not in values:
            values[argument.name] = random_elements(argument, command, case.extents, random, most)
    expected = reference(command, values, case.extents)["D"]
    arrays, blocks = dict(values), {}
    for tensor in command.tensors:
        name, fill = tensor.name, GUARD if tensor.name == "D" else case.poison
        arrays[name], blocks[name] = guarded(tensor, values[name], case.pad, fill)
    arrays["D"][...] = np.full(1, GUARD * 0x0101010101010101).view(expected.dtype)[0]
    report = run(kernel, arrays, blocks, case.extents, gpu, **options)
    np.testing.assert_array_equal(arrays["D"].astype(float), expected.astype(float))
    arrays["D"][...] = np.full(1, GUARD * 0x0101010101010101).view(expected.dtype)[0]
    assert (blocks["D"] == GUARD).all(), "bytes around D were written"
    return report


def check_unless_refused(cases, backend=None):
    """Random fields may conflict. Returns how many of the cases ran."""
    ran = 0
    for case in cases:
        try:
            kernel = generate(case, backend)
        except InternalError:
            raise
        except Error:
            continue
        print(case)
        check(case, kernel)
        ran += 1
    return ran


def run(kernel, arrays, blocks, extents, gpu=None, **options):
    """On a GPU, whole blocks go there and back, so that a stray store shows."""
    if not gpu:
        return runtime.bind(kernel, arrays, extents, **options).run()
    copies, views = {name: runtime.upload(gpu, block) for name, block in blocks.items()}, {}
    for name, copy in copies.items():
        view = host_view(arrays[name])
        address = copy.address + view.address - blocks[name].ctypes.data
        views[name] = view._replace(address=address, gpu=gpu, owner=copy.owner)
    runtime.bind(kernel, arrays | views, extents).run()
    for tensor, _ in kernel.command.outputs:
        runtime.download(copies[tensor.name], blocks[tensor.name])
    return None


def guarded(tensor, elements, pad, fill=GUARD):
    """The array that a kernel reads, and the block of guard bytes that it lies in."""
    array = stored(tensor, elements)
    unit = tensor.axes.index(tensor.unit)
    lines = np.moveaxis(array, unit, -1)
    align = max(min(tensor.align, 4), array.itemsize)
    step = math.lcm(align, 3 if tensor.dtype.bits == 6 else 1)
    pitch = lines.shape[-1] * array.itemsize
    if not tensor.blocking:
        pitch = -(-max(pitch, 4) // step) * step + pad * step
    count = math.prod(lines.shape[:-1])
    block = np.full(count * pitch + 512, fill, np.uint8)
    start = -block.ctypes.data % 64 + 64 + pad * align
    strides = [pitch * math.prod(lines.shape[i + 1 : -1]) for i in range(lines.ndim - 1)]
    view = np.ndarray(lines.shape, array.dtype, block, start, (*strides, array.itemsize))
    view[...] = lines
    view.view(np.uint8)[...] |= _padding(tensor, elements) & fill
    return np.moveaxis(view, -1, unit), block


def _padding(tensor, elements):
    """The bits of each stored line that belong to no element."""
    ones = np.full(elements.shape, 2**tensor.dtype.bits - 1, f"u{elements.itemsize}")
    used = stored(tensor, ones.view(elements.dtype))
    return ~np.ascontiguousarray(np.moveaxis(used, tensor.axes.index(tensor.unit), -1)).view(
        np.uint8
    )


def random_elements(argument, command, extents, random, most=3):
    if isinstance(argument, Scalar):
        return 2.0 ** random.integers(-1, 2)
    shape = [
        -(-extents[size] // command.block(argument, axis))
        for axis, size in zip(argument.axes, argument.sizes, strict=True)
    ]
    if argument.name.startswith("scale"):
        return cast(2.0 ** random.integers(-1, 2, shape), argument.dtype)
    least = 0 if argument.dtype.kind == "uint" else -most
    return (
        random.integers(least, least + 2 * most + 1, shape)
        .astype(float)
        .astype(argument.dtype.numpy)
    )
