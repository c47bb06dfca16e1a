"""Seeded Commands that merge unrelated small kernels, and NumPy's answers to them."""

import random

import numpy as np
from numpy.lib.stride_tricks import as_strided

from rocroller import Solution, runtime
from rocroller.command import Command, Tensor, node
from rocroller.command.node import apply, constant, convert, load
from rocroller.driver import backends
from rocroller.dtypes import bf16, f32, i8, i32, i64
from rocroller.kernels import program_for
from rocroller.program.interpret import interpret

SLOTS = 9  # of a cache or a table
WILD = [-(2**31), -1, SLOTS, 2**31 - 1]


class Merged:
    """Each part has sizes of its own. With `rows`, the first one also reduces."""

    def __init__(self, seed, parts=None, rows=False):
        self.pick, self._numbers = random.Random(seed), np.random.default_rng(seed)
        self.arrays, self.sizes, self._outputs, self._expected = {}, {}, [], []
        if rows:
            self._shape, self._suffix = (3, 5, self.pick.choice([96, 2200])), ""
            self._normalised()
        for number, part in enumerate(parts or self.pick.choices(PARTS, k=4), 2):
            width = self.pick.choice([1, 7, 8, 64, 90])
            self._shape = self.pick.randint(1, 3), self.pick.randint(1, 5), width
            self._suffix = str(number)
            part(self)
        for axis in "bmn":
            most = max(size for name, size in self.sizes.items() if name[0] == axis)
            self.sizes.setdefault(axis, most + self.pick.randint(0, 1))
        self.command = Command(tuple(self._outputs))

    def interpret(self):
        interpret(program_for(self.command, (2, 32, 64)), self.arrays, self.sizes)
        self._check()

    def run(self, arch, backend=None):
        solution = Solution.choose(self.command, arch, self.sizes)
        kernel = backends.generate(self.command, solution, arch, backend=backend)
        report = runtime.bind(kernel, self.arrays, self.sizes).run()
        assert not (report and report.findings)
        self._check()

    def cache_update(self):
        """Whole rows go to the slots that a tensor names."""
        dtype, (_, m, _) = self.pick.choice([bf16, f32, i8]), self._shape
        x, slots = self._random(dtype), self._slots(m)
        self._scatter_rows(load(self._tensor(x, dtype)), x, self._positions(slots, "m"), slots)

    def appended(self):
        """Rows of a table go after each sequence's last."""
        b, m, n = self._shape
        table, ids = self._random(bf16, (SLOTS, n)), self._numbers.integers(0, SLOTS, (b, m))
        rows = node.gather(self._tensor(table.T, bf16, "nt"), self._positions(ids, "bm"))
        lengths = self._numbers.integers(-2, SLOTS, b)
        at = apply("add", self._positions(lengths, "b"), convert(node.index("m"), i32))
        self._scatter_rows(rows, table[ids], at, lengths[:, None] + np.arange(m))

    def elements(self):
        """Each goes its own way along the contiguous axis, and its position is overwritten."""
        x, cache = self._random(f32), self._random(f32, (*self._shape, SLOTS))
        slots = self._numbers.integers(-1, SLOTS + 1, self._shape, np.int32)
        at = self._tensor(slots, i32)
        self._store(slots, slots * 0 + 3, constant(3, i32), at)
        wanted = np.where(slots[..., None] == np.arange(SLOTS), x[..., None], cache)
        value = node.scatter(load(self._tensor(x, f32)), load(at))
        self._store(cache, wanted, value, self._tensor(cache, f32, "bmnt"))

    def counter(self):
        """An i64 grows by one in place, as its two words."""
        count = (self._numbers.integers(1, 4, self._shape) << 32) - self._random(i8) % 2
        low, high = node.words(load(self._tensor(count, i64)))
        low = apply("add", low, constant(1, i32))
        high = apply("add", high, convert(apply("eq", low, constant(0, i32)), i32))
        for first, word in enumerate((low, high)):
            own, wanted = (x.view(np.int32)[..., first::2] for x in (count, count + 1))
            self._store(own, wanted, word, self._tensor(own, i32))

    def exchanged(self):
        """Two arrays take each other's elements."""
        x, y = self._random(f32), self._random(f32)
        of_x, of_y = self._tensor(x, f32), self._tensor(y, f32)
        self._store(x, y.copy(), load(of_y), of_x)
        self._store(y, x.copy(), load(of_x), of_y)

    def _normalised(self):
        """A reduction feeds the values of one scatter, and the positions of another."""
        x, slots = self._random(f32), self._slots(self._shape[1])
        value = load(self._tensor(x, f32))
        value = apply("sub", value, node.reduce("maximum", value))
        self._scatter_rows(value, x - x.max(-1, keepdims=True), self._positions(slots, "m"), slots)
        at = node.reduce("maximum", self._positions(np.tile(slots[:, None], x.shape[-1]), "mn"))
        self._scatter_rows(load(self._tensor(x, f32)), x, at, slots)

    def _scatter_rows(self, value, rows, position, slots):
        b, m, n = self._shape
        cache = self._random(value.dtype, (b, SLOTS, n))
        wanted = cache.copy()
        for (i, j), slot in np.ndenumerate(np.broadcast_to(slots, (b, m))):
            if 0 <= slot < SLOTS:
                wanted[i, slot] = rows[i, j]
        batch, row, element = cache.strides
        spread = as_strided(cache, (b, m, n, SLOTS), (batch, 0, element, row))
        out = self._tensor(spread, value.dtype, "bmnt")
        self._store(cache, wanted, node.scatter(value, position), out)

    def _slots(self, count):
        return np.array(self.pick.sample([*range(SLOTS), *WILD], count))

    def _positions(self, values, axes):
        dtype = self.pick.choice([i32, i64])
        return convert(load(self._tensor(values.astype(dtype.numpy), dtype, axes)), i32)

    def _random(self, dtype, shape=None):
        return self._numbers.integers(-99, 99, shape or self._shape).astype(dtype.numpy)

    def _tensor(self, array, dtype, axes="bmn"):
        name, sizes = f"t{len(self.arrays)}", tuple(axis + self._suffix for axis in axes)
        self.arrays[name] = array
        self.sizes |= zip(sizes, array.shape, strict=True)
        steps = dict(zip(axes, array.strides, strict=True))
        unit = next((axis for axis in "ntm" if steps.get(axis) == array.itemsize), None)
        line = array.shape[axes.index(unit)] if unit else 1
        align = int(np.gcd(16, line * array.itemsize))
        return Tensor(name, dtype, tuple(axes), unit, align, sizes=sizes)

    def _store(self, array, wanted, value, tensor):
        self._outputs.append((tensor, value))
        self._expected.append((array, wanted))

    def _check(self):
        for (tensor, _), (array, wanted) in zip(self._outputs, self._expected, strict=True):
            np.testing.assert_array_equal(array.astype(float), wanted.astype(float), tensor.name)


PARTS = [Merged.cache_update, Merged.appended, Merged.elements, Merged.counter, Merged.exchanged]
