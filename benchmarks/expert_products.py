"""Grouped products, and the batched ones that they are compared with, for the timing model."""

from functools import cache
from typing import NamedTuple

import numpy as np

from rocroller import emulator, runtime
from rocroller.command import Command, Groups, Operand, Tensor, node
from rocroller.command.expand import call
from rocroller.command.tensor import GATHERED_ROWS
from rocroller.driver import backends
from rocroller.dtypes import bf16, e8m0, f32, fp4, i32, u4, u8
from rocroller.solution import Solution
from rocroller.target import lookup

CHOICES = 8  # experts for each token, if rows are gathered
generate = cache(backends.generate)


class Experts(NamedTuple):
    """`weights` is bf16, fp8, int4 or mxfp4. With `gated`, two products share A."""

    arch: str
    groups: int
    rows: int
    n: int
    k: int
    weights: str = "bf16"
    gathered: bool = False
    gated: bool = False
    batched: bool = False  # in place of grouped: equal groups whose size the host knows

    @property
    def sizes(self):
        m = self.rows // self.groups if self.batched else self.rows
        sources = {GATHERED_ROWS: -(-self.rows // CHOICES)} if self.gathered else {}
        return {"b": self.groups, "m": m, "n": self.n, "k": self.k} | sources

    def command(self):
        batch = ("b",) if self.batched else ()
        a = self._activations((*batch, "m", "k"))
        value = node.product(a, self._weights("w"))
        if self.gated:
            value = node.apply("mul", call("silu", value), node.product(a, self._weights("up")))
        outputs = ((Tensor("out", bf16, (*batch, "m", "n"), "n"), node.convert(value, bf16)),)
        rows = node.load(Tensor("rows", i32, ("m",), "m", 4)) if self.gathered else None
        ends = Tensor("ends", i32, ("b",), None, 4)
        return Command(outputs, None if self.batched else Groups(ends, rows))

    def chosen(self, **fixed):
        return Solution.choose(self.command(), self.arch, self.sizes, **fixed)

    def kernel(self, solution):
        return generate(self.command(), solution, self.arch)

    def estimate(self, solution, equal=True):
        """With equal groups, or with each row in one at random."""
        kernel, sizes, random = self.kernel(solution), self.sizes, np.random.default_rng(0)
        arrays = {x.name: _unread(kernel.command, x, sizes) for x in kernel.command.tensors}
        ends = np.arange(1, self.groups + 1) * self.rows // self.groups
        if not equal:
            ends = random.multinomial(self.rows, [1 / self.groups] * self.groups).cumsum()
        arrays["ends"] = ends.astype(np.int32)
        arrays["rows"] = random.permutation(self.rows).astype(np.int32) // CHOICES
        launch = runtime.bind(kernel, arrays, sizes)
        return emulator.estimate(kernel.code_object, launch.grid, launch.block, launch.args)

    def _activations(self, axes):
        sizes = (GATHERED_ROWS,) if self.gathered else ()
        if self.weights != "fp8":
            return Operand(Tensor("x", bf16, axes, "k", sizes=sizes))
        codes = Tensor("x", lookup(self.arch).fp8_types[0], axes, "k", sizes=sizes)
        return Operand(codes, Tensor("x_scales", f32, axes, "k", 4, sizes=sizes), (1, 128))

    def _weights(self, name):
        def part(role, dtype, align=16):
            return Tensor(name + role, dtype, ("b", "n", "k"), "k", align)

        match self.weights:
            case "fp8":
                codes = part("", lookup(self.arch).fp8_types[0])
                return Operand(codes, part("_scales", f32, 4), (128, 128))
            case "int4":
                return Operand(
                    part("", u4), part("_scales", bf16, 2), (1, 128), part("_zeros", u8, 1)
                )
            case "mxfp4":
                return Operand(part("", fp4), part("_scales", e8m0, 4 if self.k % 128 == 0 else 1))
        return Operand(part("", bf16))


def _unread(command, tensor, sizes):
    """The model reads no such array, so it takes no memory."""
    axes = zip(tensor.axes, tensor.sizes, strict=True)
    shape = [-(-sizes[size] // command.block(tensor, axis)) for axis, size in axes]
    if tensor.dtype.bits < 8:
        return np.empty((*shape[:-1], shape[-1] * tensor.dtype.bits // 8), np.uint8)
    return np.empty(shape, tensor.dtype.numpy)
