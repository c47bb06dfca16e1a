"""Seeded random functions and calls, judged against plain NumPy.

A function is a tree. NumPy evaluates it one operation at a time, and each result carries the doubt
that the documented departures allow: the rounding or wrapping of a narrow intermediate value, which
a kernel leaves out, and the error of an approximation. An element in no doubt must be equal.
Each function is written in one spelling: ours, NumPy's, or PyTorch's functions or methods.
"""

import importlib.util
import itertools
import math
import operator
from collections import Counter
from typing import NamedTuple

import numpy as np

import rocroller as rr

INTEGERS = ["u1", "i1", "u2", "i2", "u4", "i4"]
TYPES = ["?", *INTEGERS, "f2", "f4", "f8"]
WHOLE_EDGES = [0, 1, -1, 2, 7, 8, 31, 32, 33, 127, 128, 255, 256, -128, 32767, 65535]
WHOLE_EDGES += [2**24 + 1, 2**31 - 1, -(2**31), 2**31, 2**32 - 1]
REAL_EDGES = [0.0, -0.0, 0.1, 0.5, -1.5, 2.0, 255.0, 1e-8, 1 - 1e-9, 65520.0, 16777216.5, 1e30]
REAL_EDGES += [1e-50, 1e300, np.inf, -np.inf, np.nan]


class Operation(NamedTuple):
    """`takes` has a letter for each operand: any, whole (or bool), or real."""

    takes: str
    ours: object
    numpy: object = None
    ulps: float = 0
    double_ulps: float = 0  # if it has more in f64


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def real(function):
    """NumPy computes a function of narrow integers in a narrow float; that is wider here too."""
    return lambda x: function(x if np.asarray(x).dtype.kind == "f" else np.float64(x))


def erf(x):
    return np.vectorize(math.erf, otypes=[x.dtype])(x)


def raising(exponent, ulps):
    return Operation("a", lambda x: x**exponent, ulps=ulps, double_ulps=1400)


def casting(code):
    dtype = np.dtype(code)
    return Operation("a", lambda x: x.astype(dtype), lambda x: np.asarray(x).astype(dtype))


ARITHMETIC = {
    **{name: Operation("aa", getattr(operator, name)) for name in ("add", "sub", "mul")},
    "neg": Operation("a", operator.neg),
    "abs": Operation("a", abs),
    "square": Operation("a", lambda x: x**2),
    "maximum": Operation("aa", rr.maximum, np.maximum),
    "minimum": Operation("aa", rr.minimum, np.minimum),
    "relu": Operation("a", rr.relu, lambda x: np.where(x < 0, 0, x)),
    "where": Operation("aaa", rr.where, np.where),
    "clip": Operation("aaa", rr.clip, lambda x, low, high: np.minimum(np.maximum(x, low), high)),
    "floor": Operation("a", rr.floor, lambda x: np.floor(x) if _is_real(x) else x),
    "power 0": Operation("a", lambda x: x**0),
}
WHOLE = {
    **{name: Operation("ww", getattr(operator, name)) for name in ("and_", "or_", "xor")},
    **{name: Operation("ww", getattr(operator, name)) for name in ("lshift", "rshift")},
    **{name: Operation("ww", getattr(operator, name)) for name in ("floordiv", "mod")},
    **{name: Operation("aa", getattr(operator, name)) for name in ("lt", "le", "gt", "eq", "ne")},
    "invert": Operation("w", operator.invert),
    **{f"astype {dtype}": casting(dtype) for dtype in ("?", *INTEGERS)},
}
REAL = {
    "truediv": Operation("aa", operator.truediv, ulps=2),
    "cube": Operation("a", lambda x: x**3.0, ulps=4),
    "sqrt": Operation("a", rr.sqrt, real(np.sqrt), ulps=2),
    "exp": Operation("a", rr.exp, real(np.exp), ulps=8),
    "tanh": Operation("a", rr.tanh, real(np.tanh), ulps=16),
    "sigmoid": Operation("a", rr.sigmoid, real(sigmoid), ulps=128),
    "round": Operation("a", rr.round, np.round),
    "log": Operation("a", rr.log, real(np.log), ulps=8),
    "log2": Operation("a", np.log2, real(np.log2), ulps=8),
    "log1p": Operation("a", np.log1p, real(np.log1p), ulps=8),
    "expm1": Operation("a", np.expm1, real(np.expm1), ulps=10),
    "rsqrt": Operation("a", rr.rsqrt, real(lambda x: 1 / np.sqrt(x)), ulps=4),
    "sin": Operation("a", rr.sin, real(np.sin), ulps=4),
    "cos": Operation("a", rr.cos, real(np.cos), ulps=4),
    "erf": Operation("a", rr.erf, real(erf), ulps=10),
    **{f"power {exponent}": raising(exponent, 10) for exponent in (-3.0, -0.5, 1.5, -6.25)},
    **{
        f"base {base}": Operation("a", lambda x, base=base: base**x, ulps=6, double_ulps=1400)
        for base in (2.0, 0.375)
    },
    **{f"astype {dtype}": casting(dtype) for dtype in ("f2", "f4", "f8")},
}
OPERATIONS = ARITHMETIC | WHOLE | REAL
COMPARISONS = ("lt", "le", "gt", "eq", "ne")
ONLY_IN_F32 = ("sin", "cos", "erf")
WITH_POLES = ("truediv", "log", "log2", "rsqrt", "power -3.0", "power -0.5", "power -6.25")
# Where rounding an operand to f32 can cost the result more than a few ulps.
SENSITIVE = ("sin", "cos", "log", "log2", "log1p", "expm1", "base 2.0", "base 0.375")

# An operation's names in NumPy, and in PyTorch.
_ALIKE = "add abs square maximum minimum where clip floor round sqrt exp tanh log log2 log1p expm1"
NAMES = {name: (name, name) for name in f"{_ALIKE} sin cos".split()} | {
    **{name: (None, name) for name in ("relu", "sigmoid", "rsqrt", "erf")},
    **{name: (f"bitwise_{name.strip('_')}",) * 2 for name in ("and_", "or_", "xor")},
    "sub": ("subtract", "sub"),
    "mul": ("multiply", "mul"),
    "neg": ("negative", "neg"),
    "truediv": ("divide", "div"),
    "floordiv": ("floor_divide",) * 2,
    "mod": ("mod", "remainder"),
    "lshift": ("left_shift", "bitwise_left_shift"),
    "rshift": ("right_shift", "bitwise_right_shift"),
    "invert": ("invert", "bitwise_not"),
    "lt": ("less", "lt"),
    "le": ("less_equal", "le"),
    "gt": ("greater", "gt"),
    "eq": ("equal", "eq"),
    "ne": ("not_equal", "ne"),
}
SPELLINGS = ["ours", "numpy", "methods", "torch" if importlib.util.find_spec("torch") else "ours"]


def respelled(name, spelling, operands):
    """The operation in another spelling, if that has it and takes such operands."""
    are_arrays = [isinstance(x, rr.Value) and x.ndim > 0 for x in operands]
    in_numpy, in_torch = NAMES.get(name, (None, None))
    if spelling == "numpy" and in_numpy and any(are_arrays):
        return getattr(np, in_numpy)
    if spelling == "torch" and in_torch and all(are_arrays):
        return getattr(importlib.import_module("torch"), in_torch)
    if spelling == "methods" and in_torch and are_arrays[0] and name != "where":
        return lambda x, *others: getattr(x, in_torch)(*others)
    return None


class Case:
    """A function of three arrays and two numbers, its examples, and another call.

    Some first multiply x by a permutation, which is exact, and so test a product's epilogue.
    """

    def __init__(self, seed):
        self.rng = rng = np.random.default_rng(seed)
        self.spelling, self.respelled = SPELLINGS[seed % len(SPELLINGS)], 0
        self.types = [np.dtype(t) for t in (rng.choice(TYPES[:7]), *rng.choice(TYPES, 2))]
        self.has_product = rng.random() < 0.15
        if self.has_product:
            self.types[:2] = np.dtype(rng.choice(["i1", "f2"])), np.dtype(rng.choice(INTEGERS))
        self.kinds = [
            rng.choice(["int", "int", "bool"]),
            rng.choice(["float", "float", "f4", "f8"]),
        ]
        self.broadcasts = [None, *rng.choice([None, None, "row", "column", "transposed"], 2)]
        self.examples, self.call = self._arguments(), self._arguments()
        while True:  # until NumPy has a result for the examples
            self.tree = self._tree("a", rng.integers(1, 4), has_array=True)
            if self._plain(self.tree, self.examples) is not None:
                break
        for _ in range(3):  # most calls should have one too
            if self._plain(self.tree, self.call) is None:
                self.call = self._arguments()

    def function(self, x, y, z, n, s, w):
        return self._fold(self.tree, (x, y, z, n, s, w), "ours")

    def _arguments(self):
        rows, columns = self.rng.integers(2, 7), self.rng.integers(2, 20)
        shapes = {"row": (columns,), "column": (rows, 1)}
        arrays = [
            self._array(shapes.get(how, (rows, columns)), dtype)
            for how, dtype in zip(self.broadcasts, self.types, strict=True)
        ]
        arrays = [
            np.asfortranarray(array) if how == "transposed" else array
            for array, how in zip(arrays, self.broadcasts, strict=True)
        ]
        w = None
        if self.has_product:
            arrays[0] = np.nan_to_num(arrays[0])
            w = self.rng.permutation(np.eye(columns, dtype=self.types[0]))
        return [*arrays, *map(self._number, self.kinds), w]

    def _array(self, shape, dtype):
        rng = self.rng
        if dtype.kind == "b":
            return rng.random(shape) < 0.5
        ordinary = rng.normal(size=shape) * 4 if dtype.kind == "f" else rng.integers(-9, 40, shape)
        edges = rng.choice(REAL_EDGES if dtype.kind == "f" else WHOLE_EDGES, shape)
        with np.errstate(over="ignore"):
            return np.where(rng.random(shape) < 0.4, edges, ordinary).astype(dtype)

    def _number(self, kind):
        rng, is_edge = self.rng, self.rng.random() < 0.3
        if kind == "bool":
            return bool(rng.integers(2))
        if kind == "int":
            return int(rng.choice(WHOLE_EDGES) if is_edge else rng.integers(0, 12))
        value = float(rng.choice(REAL_EDGES) if is_edge else rng.normal())
        with np.errstate(over="ignore"):
            return value if kind == "float" else np.dtype(kind).type(value)

    def _tree(self, kind, depth, has_array=False):
        """A leaf is ("argument", index), ("size", index) or ("constant", value)."""
        rng = self.rng
        if not has_array and rng.random() < 0.45:
            return self._scalar_tree(kind, depth)
        if depth == 0:
            fitting = [i for i, dtype in enumerate(self.types) if kind == "a" or dtype.kind != "f"]
            return "argument", int(rng.choice(fitting))
        name = str(rng.choice(list(OPERATIONS if kind == "a" else ARITHMETIC | WHOLE)))
        takes = OPERATIONS[name].takes
        if kind == "w" and name in ARITHMETIC:
            takes = takes.replace("a", "w")
        array_at = rng.integers(len(takes))
        operands = [
            self._tree(each, rng.integers(depth), index == array_at)
            for index, each in enumerate(takes)
        ]
        return name, *operands

    def _scalar_tree(self, kind, depth):
        rng = self.rng
        if depth and rng.random() < 0.7:
            names = ["add", "sub", "mul", "truediv"] if kind == "a" else ["add", "mul", "floordiv"]
            return str(rng.choice(names)), *(self._scalar_tree(kind, depth - 1) for _ in range(2))
        leaves = [("argument", 3), ("size", 0), ("constant", self._number("int"))]
        if kind == "a":
            leaves += [("argument", 4), ("constant", self._number("float"))]
        return leaves[rng.integers(len(leaves))]

    def _fold(self, tree, arguments, side):
        name, *operands = tree
        if name in ("argument", "size", "constant"):
            (index,) = operands
            if name == "size":
                return arguments[index].shape[-1]
            if (name, index) == ("argument", 0) and self.has_product:
                return arguments[0] @ arguments[5].T
            return arguments[index] if name == "argument" else index
        function = getattr(OPERATIONS[name], side) or OPERATIONS[name].ours
        values = [self._fold(each, arguments, side) for each in operands]
        if side == "ours" and (other := respelled(name, self.spelling, values)):
            function, self.respelled = other, 1
        return function(*values)

    def _plain(self, tree, arguments):
        try:
            with np.errstate(all="ignore"):
                return self._fold(tree, arguments, "numpy")
        except (TypeError, OverflowError, ZeroDivisionError):
            return None

    def judged(self, tree, arguments, in_f32):
        """NumPy's result, and how far from it ours may be. `in_f32` allows that for NumPy's f64."""
        name, *subtrees = tree
        value = self._plain(tree, arguments)
        if name not in OPERATIONS:
            return value, 0.0
        if not np.ndim(value):  # numbers alone are computed as Python's, also np.float32's
            pythonic = [x.item() if isinstance(x, np.generic) else x for x in arguments]
            wide = self._plain(tree, pythonic)
            return value, np.inf if wide is None else _distance(value, wide)
        is_real = value.dtype.kind == "f"
        in_f32 = in_f32 or name in ONLY_IN_F32
        below = in_f32 if is_real and name not in ("floor", "round") else False
        if name.startswith("astype") and is_real:
            below = value.dtype != np.float64
        operands, doubts = zip(
            *(
                self.judged(each, arguments, below and (name, index) != ("where", 0))
                for index, each in enumerate(subtrees)
            ),
            strict=True,
        )
        return value, _doubt(name, value, operands, doubts, in_f32)


def _doubt(name, value, operands, doubts, in_f32):
    """The spread of the operation over its operands' doubts, and then its own."""
    operation = OPERATIONS[name]
    function, is_cast = operation.numpy or operation.ours, name.startswith("astype")
    is_real = value.dtype.kind == "f"
    wide = [_widened(x) for x in operands]
    unknown = sum(~np.isfinite(doubt) for doubt in doubts) > 0
    if name in COMPARISONS:
        gap = np.abs(np.float64(wide[0]) - np.float64(wide[1]))
        return np.where(unknown | ((sum(doubts) > 0) & ~(gap > sum(doubts))), np.inf, 0)
    if is_cast and value.dtype.kind in "iu" and np.asarray(operands[0]).dtype.kind == "f":
        limits = np.iinfo(value.dtype)  # NumPy leaves the rest undefined
        unknown = unknown | ~((wide[0] > limits.min - 1) & (wide[0] < limits.max + 1))

    if name in SENSITIVE and in_f32:
        doubts = [doubts[0] + _distance(wide[0], np.float32(wide[0]))]
    spread = np.zeros(value.shape)
    if name in ("sin", "cos"):  # they have their extremes between the corners
        spread = spread + doubts[0] + np.where(np.abs(np.float64(wide[0])) < 2**22, 0, 4e-7)
    own = value if is_cast or value.dtype.kind == "b" or name == "invert" else function(*wide)
    corners = [
        [x - d, x + d] if np.any(d) and _is_real(x) else [x]
        for x, d in zip(wide, doubts, strict=True)
    ]
    for corner in itertools.product(*corners):
        if value.dtype.kind != "b" or is_cast:
            spread = np.maximum(spread, _distance(function(*corner), function(*wide)))
    for x, doubt in zip(wide, doubts, strict=True):
        if _is_real(x) and name in (*WITH_POLES, "where", "astype ?"):  # these jump at 0
            unknown = unknown | ((doubt > 0) & (np.abs(x) <= doubt))
    if not is_real:
        wraps = (value != own) | (value.dtype.itemsize == 8) & (value != value.astype("i4"))
        return np.where(unknown | wraps | (spread > 0), np.inf, 0)

    computed_in = np.finfo("f4" if in_f32 or value.dtype.itemsize < 8 else "f8")
    rounds = value.dtype != computed_in.dtype and not is_cast
    doubt = spread + (_distance(value, own) if rounds else 0)
    own_ulps = max(operation.ulps, operation.double_ulps * (computed_in.bits == 64))
    ulps = own_ulps + np.where(rounds | (spread > 0), 2, 0)
    if rounds:  # each operand may be rounded to f32 first
        for x in (x for x in wide if name in ("add", "sub") and np.any(np.isfinite(x))):
            doubt = doubt + np.nan_to_num(np.abs(np.float64(x)), posinf=0) * computed_in.eps
        sizes = [np.abs(np.float64(x)) for x in (*wide, own) if np.ndim(x) or name != "mul"]
        for size in sizes:
            unknown = unknown | (np.isfinite(size) & (size > computed_in.max))
            unknown = unknown | ((size > 0) & (size < computed_in.tiny) & (name in WITH_POLES))
        if name in ("exp", "sigmoid"):
            ulps = ulps + np.nan_to_num(np.abs(np.float64(wide[0])), posinf=0)
    size = np.nan_to_num(np.abs(np.float64(own)), posinf=0)
    doubt = doubt + ulps * size * computed_in.eps + np.where(ulps, computed_in.tiny, 0)
    return np.where(unknown | np.isnan(doubt), np.inf, doubt)


def _is_real(x):
    return np.asarray(x).dtype.kind == "f"


def _widened(x):
    if not isinstance(x, np.ndarray) or x.dtype.kind == "b":
        return x
    if x.dtype.kind == "f":
        return x.astype(np.result_type(x, np.float32))
    return x.astype("i8") if x.dtype.itemsize < 4 else x


def _distance(a, b):
    a, b = np.float64(a), np.float64(b)
    same = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.where(same, 0, np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf))


def check(seed, run):
    """Counts one case's outcome and elements. `run(function, examples, call)` gives our result."""
    case = Case(seed)
    try:
        result = run(case.function, case.examples, case.call)
    except rr.Error as refusal:
        assert "\n" not in str(refusal) and "internal" not in str(refusal), (seed, refusal)
        return Counter(refused=1)
    if case._plain(case.tree, case.call) is None:
        return Counter(numpy_refused=1)
    with np.errstate(all="ignore"):
        expected, doubt = case.judged(case.tree, case.call, result.dtype != np.float64)
    about = f"seed {seed}: {case.tree} of {case.types} and {case.call[3:5]}"
    counts = _compared(result, expected, doubt, about)
    return counts + Counter({f"in {case.spelling}": case.respelled}) + Counter(_names(case.tree))


def check_computed(seed, run):
    """The same for each of rr's functions in a case, which `run(function, operands)` computes."""
    case, counts = Case(seed), Counter()
    for tree in _subtrees(case.tree):
        name, function = tree[0], OPERATIONS[tree[0]].ours
        expected = case._plain(tree, case.call)
        if not np.ndim(expected) or function is not getattr(rr, name, None):
            continue
        operands = [case._plain(each, case.call) for each in tree[1:]]
        try:
            result = run(function, operands)
        except rr.Error:
            counts["refused"] += 1
            continue
        with np.errstate(all="ignore"):
            doubt = _doubt(name, expected, operands, [0] * len(operands), result.dtype != "f8")
        counts += _compared(result, expected, doubt, f"seed {seed}: {tree}") + Counter([name])
    return counts


def _subtrees(tree):
    if tree[0] in OPERATIONS:
        yield tree
        for each in tree[1:]:
            yield from _subtrees(each)


def _names(tree):
    return {each[0] for each in _subtrees(tree)}


def _compared(result, expected, doubt, about):
    with np.errstate(all="ignore"):
        stored = expected.astype(result.dtype)
        if result.dtype.kind == "f":
            ends = [(np.float64(expected) + sign * doubt).astype(result.dtype) for sign in (-1, 1)]
            doubt = np.maximum.reduce(
                [np.broadcast_to(doubt, stored.shape), *(_distance(end, stored) for end in ends)]
            )
        assert result.shape == expected.shape, about
        assert (result.dtype.kind == "f") == (expected.dtype.kind == "f"), about
        assert (result.dtype.kind == "b") == (expected.dtype.kind == "b"), about
        wrong = _distance(result, stored) > doubt
    assert not wrong.any(), f"{about} gives {result[wrong][:4]}, and NumPy {expected[wrong][:4]}"
    in_doubt = np.broadcast_to(np.isinf(doubt), result.shape).sum()
    return Counter(right=1, elements=result.size, unjudged=int(in_doubt))
