"""The grouped products on which the Hopper chooser's rates for groups are fitted."""

import math
import random
from typing import NamedTuple

import grouped_kinds
from quantised_kinds import specs

import rocroller as rr

COUNT = 72
KINDS = ("bf16", "block_fp8", "bf16", "mxfp4", "bf16", "int4")
ROW_BANDS = ((0.05, 1), (1, 12), (12, 64), (64, 200), (200, 600), (600, 3000))  # for each group
MOST_OPERATIONS, MOST_WEIGHTS = 1e12, 2**30
CHOICES = 4  # of each token, in a product that gathers


class GroupedProblem(NamedTuple):
    """One that `is_gated` is a layer's first product, with n columns of gates and n of ups."""

    use: str  # "fit" or "test"
    kind: str
    is_gated: int
    groups: int
    m: int
    n: int
    k: int

    def __str__(self):
        return f"{self.kind}{' gated' * self.is_gated} {self.groups}×{self.m}×{self.n}×{self.k}"

    @property
    def sizes(self):
        return {"b": self.groups, "m": self.m, "n": self.n, "k": self.k}

    @property
    def is_hot(self):
        return self.m > 64 * self.groups

    @property
    def turn_seconds(self):
        return 0.08 if self.is_hot else 0.005

    def operands(self, array):
        """x, and the stacks of weights."""
        rows = math.ceil(self.m / CHOICES) if self.is_gated else self.m
        stack = grouped_kinds.STACKS[self.kind]
        weights = [stack(array, self.groups, self.n, self.k) for _ in range(1 + self.is_gated)]
        return grouped_kinds.activations(array, self.kind, rows, self.k), *weights

    def specs(self):
        tables = [rr.spec(self.groups, rr.i32), rr.spec(self.m, rr.i32)]
        return [*self.operands(specs), *tables[: 1 + self.is_gated]]

    def layer(self, *arrays):
        return (grouped_kinds.gated if self.is_gated else grouped_kinds.plain)(*arrays)


def drawn(index):
    """Every kind comes in every band of rows, plain and gated."""
    rng = random.Random(f"groups {index}")
    rest, kind = divmod(index, len(KINDS))
    is_gated, band = divmod(rest, len(ROW_BANDS))
    while True:
        groups = 2 ** rng.randint(3, 9)
        m = round(groups * 2 ** rng.uniform(*map(math.log2, ROW_BANDS[band])))
        n, k = (128 * round(2 ** rng.uniform(2, 6)) for _ in "nk")
        weights = n * k * (1 + is_gated % 2)
        if m > 1 and 2 * m * weights < MOST_OPERATIONS and 2**27 < groups * weights < MOST_WEIGHTS:
            return GroupedProblem("fit", KINDS[kind], is_gated % 2, groups, m, n, k)


def problems():
    """The benchmark's shapes are the test set."""
    from hopper_experts import SHAPES, TOKENS

    experts, choices, hidden, inner = grouped_kinds.LAYERS["Qwen3-30B"]
    tests = [GroupedProblem("test", "bf16", 0, *shape) for shape in SHAPES]
    tests += [
        GroupedProblem("test", kind, is_gated, experts, tokens * choices, *sizes)
        for kind in ("bf16", "mxfp4")
        for tokens in TOKENS
        for is_gated, sizes in enumerate([(hidden, inner), (inner, hidden)])
    ]
    return [*tests, *map(drawn, range(COUNT))]
