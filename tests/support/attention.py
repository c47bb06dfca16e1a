"""Seeded attention problems with their float64 answers, as a back end is given them."""

import random
from dataclasses import dataclass, replace

import numpy as np

from rocroller import runtime
from rocroller.command import Attention, Pages, Scalar, Tensor, node
from rocroller.command.attention import SCORE, look_up, position
from rocroller.command.expand import call
from rocroller.driver import backends
from rocroller.dtypes import bf16, bool_, f16, f32, fp8, i32
from rocroller.kernels import program_for
from rocroller.program.interpret import interpret
from rocroller.solution import Solution

CAP = 5.0


@dataclass
class Problem:
    """`queries` and `keys` have a number for each sequence. They differ only with pages."""

    queries: tuple = (40,)
    keys: tuple = (70,)
    heads: int = 2
    kv_heads: int = 1
    depths: tuple = (64, 64)
    dtype: object = bf16
    cache: object = None  # the type of K and V, if it is not that of Q
    causal: bool = False
    window: int = 0
    slots: int = 0
    spare_queries: int = 0  # after the last sequence's
    mask: str = ""  # "array", "documents"
    score: str = ""  # "bias", "cap", "alibi"
    sinks: bool = False
    lse: bool = False
    order: str = "heads"  # "tokens" for [B, S, heads, D] in memory; "odd" for unaligned rows
    shifts: tuple = ()  # for each sequence, the key that its first query is aligned with
    seed: int = 0

    def __post_init__(self):
        self._numbers = np.random.default_rng(self.seed)
        self.arrays = {"scale": np.float32(self.depths[0] ** -0.5)}
        self.command = self._command()

    @property
    def sizes(self):
        found = {}
        for tensor in self.command.tensors:
            for axis, extent in zip(tensor.axes, self.arrays[tensor.name].shape, strict=True):
                found[axis] = extent * self.command.block(tensor, axis)
        return found

    def interpret(self, tile, parts=1):
        interpret(program_for(self.command, tile), self.arrays, self.sizes, parts)

    def launch(self, solution, arch, backend=None):
        kernel = backends.generate(self.command, solution, arch, backend=backend)
        return runtime.bind(kernel, self.arrays, self.sizes)

    def check(self):
        """That the arrays hold the answer, but for the rounding of the weights and the result."""
        out, lse = self.expected()
        step = 2.0 ** -(self.dtype.mantissa + 1)
        np.testing.assert_allclose(self.arrays["out"].astype(float), out, 2 * step, 3 * step)
        if self.lse:
            np.testing.assert_allclose(self.arrays["lse"], lse, 1e-4, 1e-4)

    def expected(self):
        exact = {name: np.asarray(x).astype(float) for name, x in self.arrays.items()}
        out, lse = np.zeros(exact["out"].shape), np.zeros(exact["out"].shape[:-1])
        ends = np.cumsum([0, *self.queries, self.spare_queries])
        for b, count in enumerate((*self.keys, 0) if self.spare_queries else self.keys):
            for h in range(self.heads):
                kv = h // (self.heads // self.kv_heads)
                rows = (slice(ends[b], ends[b + 1]), h) if self.slots else (b, h)
                k, v = (self._sequence(exact[name], b, kv, count) for name in "kv")
                out[rows], lse[rows] = self._head(exact, exact["q"][rows], k, v, b, h, kv)
        return out, lse

    def _sequence(self, array, b, kv, count):
        if not self.slots:
            return array[b, kv]
        j = np.arange(count)
        pages = self.arrays["table"][min(b, len(self.keys) - 1), j // self.slots]
        return array[pages, j % self.slots, kv]

    def _head(self, exact, q, k, v, b, h, kv):
        i, j = np.arange(len(q))[:, None], np.arange(len(k))
        aligned = i + (self.shifts[b] if self.shifts else len(k) - len(q))
        i = aligned if self.slots else i
        if self.cache:
            k, v = k * exact["k_scale"][kv], v * exact["v_scale"]
        s = q @ k.T * exact["scale"]
        if self.score == "bias":
            s = s + exact["bias"][b]
        elif self.score == "cap":
            s = CAP * np.tanh(s / CAP)
        elif self.score == "alibi":
            s = s + exact["slopes"][h] * (j - i)
        seen = (j <= aligned) | (not self.causal)
        seen &= abs(j - aligned) < (self.window or np.inf)
        if self.mask == "array":
            seen &= self.arrays["mask"][h]
        elif self.mask == "documents":
            seen &= np.where(i < 0, 0, exact["documents"][i.clip(0)]) == exact["documents"][j]
        weights = np.where(seen, np.exp(s), 0)
        total = weights.sum(1) + (np.exp(exact["sinks"][h]) if self.sinks else 0)
        with np.errstate(divide="ignore"):
            return weights @ v / np.where(total > 0, total, 1)[:, None], np.log(total)

    def _command(self):
        (d, e), batch, cache = self.depths, len(self.keys), self.cache or self.dtype
        rows = {"b": batch, "h": self.heads, "i": self.queries[0]}
        keys, pages = {"b": batch, "kv": self.kv_heads, "j": self.keys[0]}, None
        if self.slots:
            rows = {"i": sum(self.queries) + self.spare_queries, "h": self.heads}
            pages = self._pages()
            keys = {"page": self.arrays["table"].size, "slot": self.slots, "kv": self.kv_heads}
        q, out = (
            self._tile(x, self.dtype, rows | y) for x, y in (("q", {"d": d}), ("out", {"e": e}))
        )
        k, v = (self._tile(x, cache, keys | y) for x, y in (("k", {"d": d}), ("v", {"e": e})))
        self.arrays["out"][...] = np.nan
        for b, count in enumerate(self.keys if pages else ()):
            j = np.arange(count, self.arrays["table"].shape[1] * self.slots)
            unused = self.arrays["table"][b, j // self.slots], j % self.slots
            self.arrays["k"][unused] = self.arrays["v"][unused] = np.nan
        options = {"causal": self.causal, "window": self.window, "pages": pages}
        if self.shifts:
            options["shift"] = self._small("shift", i32, self.shifts, "b")
        if self.lse:
            options["lse"] = self._small("lse", f32, np.full([*rows.values()], np.nan), *rows)
        return Attention(q, k, v, out, self.depths, **options, **self._functions())

    def _pages(self):
        entries = -(-max(self.keys) // self.slots) + 1
        numbers = self._numbers.permutation(len(self.keys) * entries).reshape(-1, entries)
        is_decode = {*self.queries} == {1} and not self.spare_queries
        return Pages(
            self.slots,
            self._small("table", i32, numbers, "b", "j"),
            self._small("lengths", i32, self.keys, "b"),
            None
            if is_decode
            else self._small("starts", i32, np.cumsum([0, *self.queries]), "start"),
        )

    def _functions(self):
        b, h, kv, i, j = map(position, ("b", "h", "kv", "i", "j"))
        numbers, shape = self._numbers, (self.queries[0], self.keys[0])
        found = {"scale": node.scalar(Scalar("scale", f32))}
        if self.cache:
            scales = self._small("k_scale", f32, numbers.uniform(0.5, 1, self.kv_heads), "kv")
            found["scale"] = call("mul", found["scale"], look_up(scales, kv))
            found |= {"score": SCORE, "out_scale": look_up(self._small("v_scale", f32, 0.75))}
        if self.score == "bias":
            bias = self._small(
                "bias", self.dtype, numbers.normal(size=(len(self.keys), *shape)), *"bij"
            )
            found["score"] = call("add", SCORE, node.convert(look_up(bias, b, i, j), f32))
        elif self.score == "cap":
            inner = call("tanh", call("mul", SCORE, node.constant(1 / CAP, f32)))
            found["score"] = call("mul", inner, node.constant(CAP, f32))
        elif self.score == "alibi":
            slopes = self._small("slopes", f32, numbers.uniform(0, 0.02, self.heads), "slope")
            distance = node.convert(call("sub", j, i), f32)
            found["score"] = call("fma", look_up(slopes, h), distance, SCORE)
        if self.mask == "array":
            mask = self._small("mask", bool_, numbers.random((self.heads, *shape)) < 0.6, *"hij")
            found["mask"] = look_up(mask, h, i, j)
        elif self.mask == "documents":
            owners = np.sort(numbers.integers(0, 3, max(self.queries + self.keys)))
            documents = self._small("documents", i32, owners, "token")
            found["mask"] = call("eq", look_up(documents, i), look_up(documents, j))
        if self.sinks:
            found["sinks"] = look_up(
                self._small("sinks", f32, numbers.normal(size=self.heads), "h"), h
            )
        return found

    def _tile(self, name, dtype, sizes):
        *outer, depth = sizes.values()
        swaps = self.order == "tokens" and not self.slots
        outer = [outer[0], outer[2], outer[1]] if swaps else outer
        padded = self._numbers.normal(size=[*outer, depth + (self.order == "odd")])
        array = padded.astype(dtype.numpy)[..., :depth]
        self.arrays[name] = array.swapaxes(1, 2) if swaps else array
        align = dtype.bits // 8 if self.order == "odd" else np.gcd(16, depth * dtype.bits // 8)
        return Tensor(name, dtype, tuple(sizes), [*sizes][-1], int(align))

    def _small(self, name, dtype, values, *axes):
        self.arrays[name] = np.asarray(values).astype(dtype.numpy)
        unit = axes[-1] if axes and axes[-1] != "b" else None
        return Tensor(name, dtype, axes, unit, max(dtype.bits // 8, 1))


def random_problem(seed, longest=300, fp8_type=fp8):
    pick = random.Random(seed)
    kv_heads, batch = pick.randint(1, 2), pick.randint(1, 2)
    depth = pick.choice([8, 24, 40, 64, 64, 72, 96, 128, 128, 128, 192, 256])
    options = {
        "kv_heads": kv_heads,
        "heads": kv_heads * pick.choice([1, 1, 2, 3, 4]),
        "depths": (depth, pick.choice([depth, depth, depth, 32, 128])),
        "dtype": pick.choice([bf16, f16]),
        "causal": pick.random() < 0.5,
        "window": pick.choice([0, 0, 0, 1, 17, longest // 2]),
        "sinks": pick.random() < 0.25,
        "lse": pick.random() < 0.5,
        "order": pick.choice(["heads", "heads", "tokens", "tokens", "odd"]),
    }
    if pick.random() < 0.6:
        queries, keys = (pick.choice([1, pick.randint(1, longest), longest]) for _ in range(2))
        options |= {"queries": (queries,) * batch, "keys": (keys,) * batch}
        masks, scores = ["array", "documents"], ["bias", "cap", "alibi"]
    else:
        batch, is_decode = pick.randint(1, 4), pick.random() < 0.5
        counts = [1] if is_decode else [0, 1, 1, 3, longest // 2]
        options |= {
            "queries": (1, *(pick.choice(counts) for _ in range(batch - 1))),
            "keys": tuple(
                pick.choice([0, 1, *[pick.randint(1, 3 * longest)] * 4]) for _ in range(batch)
            ),
            "slots": pick.choice([16, 16, 16, 24, 32, 48, 256]),
            "spare_queries": 0 if is_decode else pick.choice([0, 2]),
            "cache": pick.choice([None, None, fp8_type]),
            "causal": True,
        }
        masks, scores = ["documents"], ["cap", "alibi"]
    options |= {
        "mask": pick.choice([*masks, *[""] * 5]),
        "score": pick.choice([*scores, *[""] * 4]),
    }
    return Problem(seed=seed, **options)


def random_shifted(seed, longest=300):
    """Keys in one array, of which each sequence has filled some, or says something wild."""
    pick = random.Random(seed)
    problems = (random_problem(pick.getrandbits(30), longest) for _ in range(99))
    problem = next(each for each in problems if not each.slots)
    queries, keys = pick.choice([1, problem.queries[0]]), pick.choice([1, 3]) * problem.keys[0]
    wild = [-(2**31), 2**31 - 1, -queries, -1, 0, keys, keys + problem.window - 2]
    shifts = [pick.choice([*wild, *[pick.randint(0, keys)] * 9]) for _ in range(3)]
    fields = {"queries": (queries,) * 3, "keys": (keys,) * 3, "shifts": tuple(shifts)}
    return replace(problem, causal=problem.causal or pick.random() < 0.7, **fields)


def random_amd_solution(pick):
    rows, columns = pick.choice([(1, 1), (1, 2), (1, 4), (2, 2), (4, 1), (4, 2), *[(8, 1)] * 4])
    height, heads = rows * pick.choice([16, 16, 32, 32, 48]), pick.choice([1, 2, 4, 16])
    ping_pong = rows * columns == 8 and pick.random() < 0.7
    paths = ["lds", "lds", "direct"] if ping_pong else ["lds"]
    schedules = [{}, {"split_k": pick.randint(2, 11)}, {"persistent": True, "workgroups": 3}]
    return Solution(
        (height // heads, pick.choice([32, 32, 64, 64, 128]), heads),
        (rows, columns),
        load_a=pick.choice(paths),
        load_b=pick.choice(paths),
        stages=2 if ping_pong else pick.randint(1, 2),
        lds_prefetch=pick.randint(0, 5),
        ping_pong=ping_pong,
        store_lds=columns == 1 and pick.random() < 0.4,
        scheduler=pick.choice(["Priority", "Priority", "Random", "Sequential"]),
        group_axis=pick.choice("mn"),
        group_size=pick.choice([0, 1, 3]),
        xcds=pick.choice([0, 3, 8]),
        nontemporal_a=pick.random() < 0.3,
        **pick.choice(schedules),
    )
