"""Random functions of slices, concatenations, gathers, reductions and products.

All elements are small whole numbers, so a kernel must give just what NumPy gives. Each function is
also called with another number of rows, which it may refuse only if it slices or joins those.
"""

import random
from collections import Counter
from typing import NamedTuple

import numpy as np

import rocroller as rr
from rocroller.api.language.value import Value
from rocroller.runtime.device import FindingsError

ROWS = 7  # no other extent starts out as this, so a second call can change it
EXTENTS = (1, 2, 3, 4, 8, 8, 16, 24, 33, 64, 130)
LARGEST = 2**22  # of any element, so that f32 sums of them are exact in any order
REFUSALS = (
    *(
        "one axis only",
        "another axis",
        "both multiply",
        "along a second axis",
        "gather from a product",
        "with a product",
    ),
    *("products have one", "index cannot come", "too unlike", "so many axes", "pieces"),
    *("operand of @", "SGPRs"),
)


def take(table, ids, axis):
    """`table[..., ids, ...]`, with 0 for an index that is out of range."""
    before = (slice(None),) * axis
    if isinstance(table, Value):
        return table[(*before, ids)]
    count = table.shape[axis]
    padding = [(0, int(each == axis)) for each in range(table.ndim)]
    return np.pad(table, padding)[(*before, np.where((ids >= 0) & (ids < count), ids, count))]


class Argument(NamedTuple):
    shape: tuple
    dtype: str
    low: int
    high: int
    order: tuple  # of its dimensions in memory

    def array(self, rng, rows):
        shape = [rows if extent == ROWS else extent for extent in self.shape]
        stored = rng.integers(self.low, self.high, [shape[dim] for dim in self.order])
        return np.asarray(stored, self.dtype).transpose(np.argsort(self.order).astype(int))


class Function:
    """Each step makes a value from earlier ones. The examples show which steps fit."""

    def __init__(self, seed):
        self._random, self._rng = random.Random(seed), np.random.default_rng(seed)
        self._steps, self._values, self.arguments, self.examples = [], [], [], []
        self.kinds = set()
        self._dtype = self._random.choice(["float32", "float32", "int32"])
        choice = self._random.choice
        latest = self._product() if self._random.random() < 0.15 else self._argument(self._shape())
        results = []
        for _ in range(self._random.randint(1, 6)):
            if self._random.random() < 0.15:
                results.append(latest)
                latest = choice([choice(results), self._argument(self._like(latest))])
            makers = (self._slice, self._slice, self._join, self._gather, self._reduce, self._map)
            maker = choice(makers)
            made = maker(latest) if self._values[latest].ndim else None
            if made is not None and self._is_usable(made):
                latest = made
                self.kinds.add(maker.__name__.strip("_"))
        self._results = [*results, latest]

    def __call__(self, *args):
        values, given = [], iter(args)
        for operation, operands in self._steps:
            values.append(operation(*(values[i] for i in operands)) if operation else next(given))
        return tuple(values[i] for i in self._results)

    def call(self):
        rows = self._random.choice([1, 2, 5, 40])
        return [argument.array(self._rng, rows) for argument in self.arguments]

    def _is_usable(self, index):
        value = self._values[index]
        return value.size <= 40_000 and value.ndim <= 4 and np.abs(value).sum() < LARGEST

    def _step(self, operation, *operands):
        self._values.append(np.asarray(operation(*(self._values[i] for i in operands))))
        self._steps.append((operation, operands))
        return len(self._values) - 1

    def _argument(self, shape, dtype=None, low=-3, high=4):
        order = [*range(len(shape))]
        if self._random.random() < 0.25:
            self._random.shuffle(order)
        self.arguments.append(Argument(tuple(shape), dtype or self._dtype, low, high, (*order,)))
        self.examples.append(self.arguments[-1].array(self._rng, ROWS))
        self._values.append(self.examples[-1])
        self._steps.append((None, ()))
        return len(self._values) - 1

    def _shape(self):
        choice = self._random.choice
        leading = [choice([ROWS, ROWS, 1, 2, 3]) for _ in range(choice([0, 1, 1, 1, 2, 2, 3]))]
        return (*leading, choice(EXTENTS))

    def _like(self, index, axis=None):
        """A value's shape, but for one extent."""
        shape = [*self._values[index].shape] or [1]
        shape[self._axis(index) if axis is None else axis] = self._random.choice(EXTENTS[:8])
        return shape

    def _axis(self, index):
        rank = max(self._values[index].ndim, 1)
        return self._random.choice([rank - 1, self._random.randrange(rank)])

    def _product(self):
        self._dtype, choice = "float32", self._random.choice
        depth, width = choice([8, 24, 64]), choice([2, 16, 48, 66])
        x = self._argument((*[2] * choice([0, 0, 1]), ROWS, 2 * depth), "f2")
        w = self._argument((width, depth), "f2")
        half = choice([slice(depth), slice(depth, None)])
        self.kinds.add("product")
        return self._step(lambda x, w: (x[..., half] @ w.T).astype("float32"), x, w)

    def _slice(self, index):
        choice, axis = self._random.choice, self._axis(index)
        length = self._values[index].shape[axis]

        def end():
            return choice([None, length // 2, self._random.randint(-length - 1, length + 1)])

        items = [slice(end(), end(), choice([None, None, 2, 3, -1, -2])), slice(length // 2)]
        items += [slice(length // 2, None), slice(choice([0, 1]), None, 2), None]
        item = choice([*items, self._random.randrange(-length, length)] if length else items)
        after = (slice(None),) * (self._values[index].ndim - 1 - axis)
        subscript = choice([(*(slice(None),) * axis, item), (..., item, *after)])
        return self._step(lambda x: x[subscript], index)

    def _join(self, index):
        axis, choice = self._axis(index), self._random.choice
        before, half = (slice(None),) * axis, self._values[index].shape[axis] // 2
        if self._random.random() < 0.4:
            first, second = (*before, slice(half)), (*before, slice(half, None))
            return self._step(lambda x: np.concatenate([-x[second], x[first]], axis) + x, index)
        pieces = [index, *(self._argument(self._like(index, axis)) for _ in range(choice([1, 2])))]
        self._random.shuffle(pieces)
        return self._step(lambda *xs: rr.concatenate(xs, axis), *pieces)

    def _gather(self, index):
        choice = self._random.choice
        axis = choice([0, 0, self._axis(index)])
        count, dtype = self._values[index].shape[axis], choice(["i8", "i8", "int32", "i2", "u1"])
        shape = choice([(), (ROWS,), (ROWS,), (2, ROWS), (40,)])
        ids = self._argument(shape, dtype, 0 if dtype == "u1" else -2, count + 2)
        return self._step(lambda table, ids: take(table, ids, axis), index, ids)

    def _reduce(self, index):
        if not self._values[index].shape[-1]:
            return None
        name, use = self._random.choice(["sum", "max", "min"]), self._random.randrange(4)

        def reduced(x):
            total = getattr(x, name)(-1, keepdims=use > 0).astype(self._dtype)
            return x - total if use > 1 else total

        return self._step(reduced, index)

    def _map(self, index):
        choice, shape = self._random.choice, self._values[index].shape
        if len(shape) > 1 and self._random.random() < 0.2:
            return self._step(lambda x: x.swapaxes(0, -1), index)
        own = [choice([extent, extent, 1]) for extent in shape][choice([0, 0, 1]) :]
        operation = choice([lambda a, b: a + b, lambda a, b: a * b, lambda a, b: b - a])
        return self._step(operation, index, self._argument(own))


def check(seed, compile):
    """Counts what became of one function. `compile(function, examples)` gives a callable."""
    function = Function(seed)
    try:
        kernel = compile(function, function.examples)
        _assert_equal(kernel(*function.examples), function(*function.examples), seed)
    except rr.Error as error:
        assert any(reason in str(error) for reason in REFUSALS), f"seed {seed}: {error}"
        return Counter(["refused", *(reason for reason in REFUSALS if reason in str(error))])
    counts, call = Counter(["right", *function.kinds]), function.call()
    try:
        expected = function(*call)
    except (ValueError, IndexError, rr.Error):
        return counts
    try:
        results = kernel(*call)
    except rr.Error as error:
        assert not isinstance(error, FindingsError), f"seed {seed}: {error}"
        return counts
    _assert_equal(results, expected, seed)
    return counts + Counter(["right for other rows"])


def _assert_equal(results, expected, seed):
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result, np.asarray(wanted), f"seed {seed}", strict=True)
