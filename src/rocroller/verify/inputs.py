"""Input data, and the arrays that hold it."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rocroller.command import Tensor
from rocroller.command.reference import cast
from rocroller.command.storage import stored
from rocroller.dtypes import DType, e8m0
from rocroller.errors import Error

MAX_BYTES = 2**37  # of one array. Only the pages that a sample needs are ever touched.
LEAST_PITCH = 4  # bytes; kernels need lines this far apart


def _signs(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return 1 - 2 * ((rows + columns) % 2)


# Each takes a generator, the block's shape, and its row and column numbers.
_PATTERNS: dict[str, Callable[..., np.ndarray]] = {
    "Bounded": lambda random, shape, *_: random.uniform(-1, 1, shape),
    "BoundedAlternatingSign": lambda random, shape, *at: random.random(shape) * _signs(*at),
    "Unbounded": lambda random, shape, *_: (
        random.uniform(-1, 1, shape) * 2.0 ** random.integers(-4, 5, shape)
    ),
    "Identity": lambda random, shape, *at: np.equal(*at) * 1.0,
    "Ones": lambda random, shape, *_: np.ones(shape),
    "Zeros": lambda random, shape, *_: np.zeros(shape),
    "TrigonometricFromFloat": lambda random, shape, *_: np.cos(random.uniform(0, 2 * np.pi, shape)),
    "NormalFromFloat": lambda random, shape, *_: random.standard_normal(shape),
}
_UNIT_VALUED = ("Identity", "Ones", "Zeros")
# From one code to the next: so few that a code less its zero point is exact in f32.
_ZERO_STEPS = 16


@dataclass(frozen=True)
class Fill:
    """A pattern of values, with a mean and a deviation if it is NormalFromFloat."""

    pattern: str = "Bounded"
    mean: float = 0
    deviation: float = 1

    @staticmethod
    def parse(text: str) -> Fill:
        text = re.sub(r"^DataInitMode\((.*)\)$", r"\1", text)  # as the original's files have it
        match = re.fullmatch(r"\s*(\w+)\s*(?:\(([^,]+),([^,]+)\))?\s*", text)
        name = next((n for n in _PATTERNS if match and n.lower() == match[1].lower()), None)
        if not match or not name or (match[2] and name != "NormalFromFloat"):
            raise ValueError(f"one of {', '.join(_PATTERNS)}(mean, deviation)")
        return Fill(name, *(float(number) for number in match.groups()[1:] if number))

    def __str__(self) -> str:
        normal = self.pattern == "NormalFromFloat"
        return f"{self.pattern}({self.mean}, {self.deviation})" if normal else self.pattern

    def block(self, dtype: DType, rows: range, columns: range, seed: list[int]) -> np.ndarray:
        """For integers, -1 to 1 is stretched over the type's range."""
        random, shape = _generator(seed, rows, columns), (len(rows), len(columns))
        values = _PATTERNS[self.pattern](
            random, shape, np.array(rows, int)[:, None], np.array(columns, int)
        )
        values = values * self.deviation + self.mean
        if dtype.kind != "float" and self.pattern not in _UNIT_VALUED:
            least, most = _limits(dtype)
            values = np.clip(np.rint((values * (most - least) + most + least) / 2), least, most)
        return cast(values, dtype)

    def scales(
        self, dtype: DType, rows: range, columns: range, seed: list[int], codes: DType
    ) -> np.ndarray:
        """From 1/4 to 1. Those of integer codes are smaller, so that a narrow D stays finite."""
        random, shape = _generator(seed, rows, columns), (len(rows), len(columns))
        if self.pattern in _UNIT_VALUED:
            return cast(np.ones(shape), dtype)
        powers = random.integers(-2, 1, shape) if dtype is e8m0 else random.uniform(-2, 0, shape)
        return cast(2.0 ** (powers - (0 if codes.kind == "float" else codes.bits - 1)), dtype)

    def zero_points(
        self, dtype: DType, rows: range, columns: range, seed: list[int], codes: DType
    ) -> np.ndarray:
        """From all over the codes' range."""
        random, shape = _generator(seed, rows, columns), (len(rows), len(columns))
        if self.pattern in _UNIT_VALUED:
            return cast(np.zeros(shape), dtype)
        least, most = _limits(codes)
        if dtype.kind == "float":
            steps = random.integers(least * _ZERO_STEPS, most * _ZERO_STEPS, shape, endpoint=True)
            return cast(steps / _ZERO_STEPS, dtype)
        own_least, own_most = _limits(dtype)
        least, most = max(least, own_least), min(most, own_most)
        return cast(random.integers(least, most, shape, endpoint=True), dtype)


def _generator(seed: list[int], rows: range, columns: range) -> np.random.Generator:
    return np.random.default_rng([*seed, rows.start, columns.start])


def _limits(integer: DType) -> tuple[int, int]:
    least = -(2 ** (integer.bits - 1)) if integer.kind == "int" else 0
    return least, least + 2**integer.bits - 1


class Storage:
    """A tensor as a kernel reads it, in the order of its axes. It starts as zeros.

    A size that is too large is refused at once, and memory is taken only at first use.
    """

    def __init__(
        self,
        tensor: Tensor,
        extents: Mapping[str, int],
        leading: int | None,
        batch_stride: int | None = None,
    ) -> None:
        self._tensor = tensor
        blocking, dtype = tensor.blocking, tensor.dtype
        rows, columns = (extents[axis] for axis in tensor.axes[-2:])
        if blocking:
            rows, columns = rows + -rows % blocking.rows, columns + -columns % blocking.k
        self._by_rows = tensor.unit == tensor.axes[-1]
        lines, length = (rows, columns) if self._by_rows else (columns, rows)
        length += -length % dtype.group
        pitch = line_pitch(tensor, length, leading)
        count = extents["b"] if "b" in tensor.axes else 1
        step = lines * pitch if batch_stride is None else dtype.bytes_for(batch_stride)
        span = max(count - 1, 0) * step + lines * pitch
        if span > MAX_BYTES:
            size = span / 2**30
            raise Error(
                f"{tensor.name} would take {size:,.0f} GiB, over the limit of 128; make it smaller"
            )
        self._element = dtype.numpy if dtype.bits >= 8 else np.dtype(np.uint8)
        self._shape = (count, lines, dtype.bytes_for(length) // self._element.itemsize)
        self._strides, self._span = (step, pitch, self._element.itemsize), span

    @cached_property
    def _batches(self) -> np.ndarray:
        memory = np.zeros(self._span + 16, np.uint8)
        start = -memory.ctypes.data % 16
        array = np.ndarray(self._shape, self._element, memory, start, self._strides)
        return array if self._by_rows else array.swapaxes(1, 2)

    @cached_property
    def array(self) -> np.ndarray:
        return self._batches if "b" in self._tensor.axes else self._batches[0]

    def put(self, batch: int, corner: tuple[int, int], elements: np.ndarray) -> None:
        """`corner` must lie on a whole byte and a whole block."""
        tensor = self._tensor
        block = (
            stored(tensor, elements[None])[0] if "b" in tensor.axes else stored(tensor, elements)
        )
        first = list(corner)
        first[self._by_rows] = tensor.dtype.bytes_for(first[self._by_rows]) // block.itemsize
        self._batches[
            batch, first[0] : first[0] + block.shape[0], first[1] : first[1] + block.shape[1]
        ] = block

    def get(self, batch: int, rows: range, columns: range) -> np.ndarray:
        return self._batches[batch, rows.start : rows.stop, columns.start : columns.stop]


def line_pitch(tensor: Tensor, length: int, leading: int | None) -> int:
    """Bytes between lines of `length` elements, with the leading dimension if one is given."""
    bits = tensor.dtype.bits
    if leading is None:
        whole = tensor.dtype.bytes_for(tensor.dtype.group)
        least = 0 if tensor.blocking else LEAST_PITCH + -LEAST_PITCH % whole
        return max(tensor.dtype.bytes_for(length), least)
    if leading < length or leading * bits % 8 or tensor.blocking:
        raise Error(
            f"the leading dimension of {tensor.name} cannot be {leading}; it must be at least "
            f"{length}, be whole bytes, and belong to a matrix that is not pre-shuffled"
        )
    return leading * bits // 8
