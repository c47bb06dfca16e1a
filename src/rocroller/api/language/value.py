"""What a traced function computes with: Python's spelling of operations on Terms.

NumPy's and PyTorch's spellings are tables of functions of Values, which load at first need.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

import numpy as np

from rocroller import dtypes
from rocroller.api.language import look_ups, numbers, operations, powers, product, views
from rocroller.api.language.terms import Extent, Term, users_line
from rocroller.api.specs import is_number, swapped
from rocroller.command.expand import round_stochastically
from rocroller.dtypes import DType, e8m0, f32
from rocroller.errors import Error

_Method = Callable[["Value", Any], Any]

# `rocroller.torch`, which stands above this package, fills this in.
call_torch: Any = None
_TORCHS = {"dim", "keepdim", "other"}  # the options of `max` that NumPy does not have


@dataclass
class _Memory:
    """What NumPy would keep a Value in. Its views share it."""

    overwritten_at: str | None = None


def lifted(operation: Callable[..., Term], *operands: Any) -> Value:
    """An operation on Terms and numbers, for Values and numbers."""
    result = operation(*(x._term if isinstance(x, Value) else x for x in operands))
    is_known = numbers.is_size(result) or (result.formula and result.tracer.fixes_numbers)
    return Size(result) if is_known else Value(result)


def _unary(op: str) -> Callable[[Value], Value]:
    return lambda self: lifted(partial(operations.apply, op), self)


def _binary(operation: str | Callable[..., Term]) -> tuple[_Method, _Method, _Method]:
    """An operator's three methods: plain, reflected and in place."""
    function = partial(operations.apply, operation) if isinstance(operation, str) else operation

    def method(self: Value, other: Any, reflected: bool = False) -> Any:
        if isinstance(self, Size) and not (isinstance(other, Value) or is_number(other)):
            return NotImplemented  # as in `[0] * size`
        return lifted(function, other, self) if reflected else lifted(function, self, other)

    def in_place(self: Value, other: Any) -> Any:
        result = method(self, other)
        if self.ndim:
            self._memory.overwritten_at = users_line()
        return result

    return method, lambda self, other: method(self, other, True), in_place


class Value:
    """An array or a scalar inside a function that `rr.compile` traces."""

    def __init__(self, term: Term, memory: _Memory | None = None) -> None:
        self._held, self._memory = term, memory or _Memory()

    __add__, __radd__, __iadd__ = _binary("add")
    __sub__, __rsub__, __isub__ = _binary("sub")
    __mul__, __rmul__, __imul__ = _binary("mul")
    __truediv__, __rtruediv__, __itruediv__ = _binary(operations.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _binary("floor_divide")
    __mod__, __rmod__, __imod__ = _binary("remainder")
    __pow__, __rpow__, __ipow__ = _binary(powers.power)
    __matmul__, __rmatmul__, __imatmul__ = _binary(product.matmul)
    __and__, __rand__, __iand__ = _binary("and")
    __or__, __ror__, __ior__ = _binary("or")
    __xor__, __rxor__, __ixor__ = _binary("xor")
    __lshift__, __rlshift__, __ilshift__ = _binary("shl")
    __rshift__, __rrshift__, __irshift__ = _binary("shr")
    __lt__, __gt__ = _binary("lt")[:2]
    __le__, __ge__ = _binary("le")[:2]
    __eq__, __ne__ = _binary("eq")[0], _binary("ne")[0]  # type: ignore[assignment]
    __neg__, __abs__, __invert__ = _unary("neg"), _unary("abs"), _unary("not")

    def __repr__(self) -> str:
        return f"Value({self._held.shape}, {self.dtype})"

    def __pos__(self) -> Value:
        return lifted(lambda term: term, self)

    def __divmod__(self, other: Any) -> tuple[Value, Value]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Value, Value]:
        return other // self, other % self

    def __getitem__(self, index: Any) -> Value:
        """Slices, new axes, or the rows that an array of integers names."""
        items = index if isinstance(index, tuple) else (index,)
        if self._held.tracer.for_scores:
            positions = [item._term if isinstance(item, Value) else item for item in items]
            return Value(look_ups.indexed(self._term, positions))
        arrays = [isinstance(item, Value) and not item._held.formula for item in items]
        terms = [x._term if is_array else x for x, is_array in zip(items, arrays, strict=True)]
        return Value(views.indexed(self._term, tuple(terms)), None if any(arrays) else self._memory)

    def __len__(self) -> int:
        """Python needs a real number here, so the kernel then takes no other first extent."""
        if not self.ndim:
            raise TypeError("a Value with no axes has no len()")
        return int(self.shape[0])

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise Error("a kernel cannot assign to elements; use rr.where, and return the result")

    def __bool__(self) -> bool:
        raise Error("a Value is not known while tracing; use rr.where, &, | and ~, not if or and")

    def _unknown(self, *args: Any, **options: Any) -> Any:
        way = "use rr's functions, not math's"
        if self._held.tracer.for_scores:
            way += ", and subscript only arrays that are arguments"
        raise Error(f"a Value is not known while tracing; {way}")

    __float__ = __int__ = __index__ = __iter__ = __array__ = _unknown

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        return self.__array_function__(function, (), inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        from rocroller.api.language import numpy_spelling

        return numpy_spelling.call(function, args, options)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return call_torch(function, args, kwargs or {})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name == "device" and self._held.tracer.for_scores:
            return None  # which FlexAttention's functions only pass on, as in `new_ones`
        return self._method(name)

    @property
    def dtype(self) -> DType:
        """The type that it is stored as, if returned. Until then it stays wider."""
        return self._held.dtype

    @property
    def shape(self) -> tuple[Any, ...]:
        """Its sizes. Arithmetic on them is done anew for each call."""
        tracer, extents = self._held.tracer, self._held.extents
        return tuple(Size(numbers.size(tracer, x)) if x.origins else x.example for x in extents)

    @property
    def ndim(self) -> int:
        return len(self._held.extents)

    @property
    def size(self) -> Any:
        """The number of elements, as in NumPy. Call it for `shape` or an item, as in PyTorch."""
        one = Size(numbers.size(self._held.tracer, Extent(1)))
        return _Count(math.prod(self.shape, start=one)._held, self.shape)

    @property
    def T(self) -> Value:
        """With its axes reversed."""
        return self._view(range(self.ndim)[::-1])

    @property
    def mT(self) -> Value:
        """With its last two axes swapped."""
        return self.swapaxes(-1, -2)

    def swapaxes(self, first: int, second: int) -> Value:
        """With two axes swapped."""
        if not all(axis in range(-self.ndim, self.ndim) for axis in (first, second)):
            raise Error(f"the shape {self._held.shape} has no axes {first} and {second} to swap")
        return self._view(swapped(range(self.ndim), first, second))

    def sum(self, axis: Any = None, *more: Any, keepdims: bool = False, **options: Any) -> Value:
        """The sum along the last axis, in any order. Integers and bools give i32."""
        return self._reduction("sum", axis, more, keepdims, options)

    def mean(self, axis: Any = None, *more: Any, keepdims: bool = False, **options: Any) -> Value:
        """The mean along the last axis."""
        return self._reduction("mean", axis, more, keepdims, options)

    def max(self, axis: Any = None, *more: Any, keepdims: bool = False, **options: Any) -> Any:
        """The largest along the last axis, or NaN if any is. With `dim=`, PyTorch's pair."""
        return self._extreme("max", axis, more, keepdims, options)

    def min(self, axis: Any = None, *more: Any, keepdims: bool = False, **options: Any) -> Any:
        """The smallest along the last axis, or NaN if any is. With `dim=`, PyTorch's pair."""
        return self._extreme("min", axis, more, keepdims, options)

    def astype(self, dtype: Any, rounding: str | None = None, seed: Any = None) -> Value:
        """As another type. Floats round to nearest even, and saturate to FP8.

        A float becomes an integer by truncation, or with `rounding="nearest"` by rounding to the
        nearest, and in a tie to the even one. With `rounding="stochastic"` and an integer `seed`,
        a float becomes either neighbour in a narrow float type, with no bias.
        """
        dtype, rounding = dtypes.dtype(dtype), rounding and str(rounding).strip().lower()
        if dtype.bits < 8 or dtype is e8m0:
            raise Error(f"a kernel cannot store {dtype}; use rr.quantize on its result")
        if rounding not in (None, "nearest", "stochastic"):
            raise Error(f"rounding cannot be {rounding!r:.40}; give 'nearest' or 'stochastic'")
        if (rounding == "stochastic") == (seed is None):
            raise Error("give rounding='stochastic' together with a seed, or neither")
        result = operations.cast(self._term, dtype, to_nearest=rounding == "nearest")
        if seed is None:
            return Value(result)
        noise = lifted(operations.random_bits, self, seed)._term
        rounded = round_stochastically(operations.as_node(self._term, f32), dtype, noise.node)
        return Value(replace(result, node=rounded, extents=noise.extents))

    def view(self, dtype: Any, *more: Any) -> Value:
        """The same 32 bits as f32, i32 or u32."""
        if more or isinstance(dtype, int | Size | tuple | list):
            raise Error("a kernel cannot reshape; add axes with None, or reshape before the call")
        return Value(operations.bitcast(self._term, dtypes.dtype(dtype)), self._memory)

    @property
    def _term(self) -> Term:
        if line := self._memory.overwritten_at:
            raise Error(
                f"NumPy would have changed this value in place at {line}, and a kernel cannot; "
                "write x = x + y there, not x += y"
            )
        return self._held

    def _view(self, sources: Sequence[int | None]) -> Value:
        return Value(self._term.rearranged(sources), self._memory)

    def _method(self, name: str) -> Callable[..., Any]:
        from rocroller.api.language import methods

        return methods.bound(self, name)

    def _reduction(self, name: str, axis: Any, more: Any, keepdims: bool, options: Any) -> Any:
        axes = () if axis is None and not more else (axis,)
        if keepdims is not False:
            options = options | {"keepdims": keepdims}
        return self._method(name)(*axes, *more, **options)

    def _extreme(self, name: str, axis: Any, more: Any, keepdims: bool, options: Any) -> Any:
        is_pair_of_arrays = isinstance(axis, Value) and not axis._held.formula
        if is_pair_of_arrays or any(isinstance(x, bool) for x in more) or _TORCHS & set(options):
            return self._reduction(name, axis, more, keepdims, options)
        values = self._reduction(f"a{name}", axis, more, keepdims, options)
        return _Extreme(values._held, lambda: self._method(f"arg{name}")(axis, keepdims))


class _Extreme(Value):
    """NumPy's `x.max(-1)`, which PyTorch's users take for a pair of values and indices."""

    def __init__(self, term: Term, indices: Callable[[], Value]) -> None:
        super().__init__(term)
        self._indices = indices

    def __getattr__(self, name: str) -> Any:
        if name == "indices":
            return self._indices()
        return self if name == "values" else super().__getattr__(name)

    def __getitem__(self, index: Any) -> Value:
        return self._no_pair() if isinstance(index, int) else super().__getitem__(index)

    def _no_pair(self) -> NoReturn:
        raise Error(
            "this gives values in NumPy, and values and indices in PyTorch; write dim= for the "
            "pair, or .amax and .amin for the values"
        )

    __iter__ = _no_pair


def _fixing(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args, **options: function(numbers.fixed(self._held), *args, **options)


class Size(Value):
    """An item of `Value.shape`, or a number computed from those.

    Where Python needs the number itself, it gets the examples', and calls must then agree with it.
    That is why this is no subclass of int: built-in functions would read one without asking.
    """

    __bool__, __int__, __float__ = _fixing(bool), _fixing(int), _fixing(float)
    __index__, __round__ = _fixing(operator.index), _fixing(round)
    __hash__, __array__ = _fixing(hash), _fixing(np.array)

    def __repr__(self) -> str:
        return repr(self._held.example)

    def __format__(self, format_spec: str) -> str:
        return format(self._held.example, format_spec)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self._held.example, name):
            return super().__getattr__(name)
        return getattr(numbers.fixed(self._held), name)


class _Count(Size):
    """`Value.size`."""

    def __init__(self, term: Term, shape: tuple[Any, ...]) -> None:
        super().__init__(term)
        self._sizes = shape

    def __call__(self, dim: int | None = None) -> Any:
        if dim is not None and dim not in range(-len(self._sizes), len(self._sizes)):
            raise Error(f"the shape {self._sizes} has no axis {dim}; give -1 for the last")
        return self._sizes if dim is None else self._sizes[dim]
