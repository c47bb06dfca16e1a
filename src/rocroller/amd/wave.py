"""The wave-level operations that a Program lowers to, and that a back end implements.

Integers are index expressions, which the back end evaluates where they are used, once per scope.
Data lives in `Registers`: tuples of 32-bit words, in each lane or common to the wave. Only those
from `registers` may be written; what the other operations return may be shared.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Literal, NamedTuple, Protocol

from rocroller import expr
from rocroller.amd.caching import Caching
from rocroller.contract import WORKSPACE_ADDRESS, Argument
from rocroller.dtypes import DType, f32, u8, u32
from rocroller.errors import Error
from rocroller.expr import Int
from rocroller.target import MatrixInstruction, Target

OUT_OF_RANGE = 2**32 - 2**16  # an offset past every buffer, also after an immediate is added
IMMEDIATE_LIMIT = 4096  # of a buffer access's offset field, on every chip
LDS_OFFSET_LIMIT = 1 << 16  # of an LDS access's offset field
NO_LDS_ADDRESS = 2**31 - 1  # turns a lane of an asynchronous load off
ADDRESS_BITS, TILE_TYPE = 57, 2 << 30  # a tensor load's address, and the mark in its upper word
MAX_INSTRUCTIONS = 200_000


class Registers(Protocol):
    """Adjacent words. Equal slices of one tuple are equal."""

    def __len__(self) -> int: ...
    def __getitem__(self, words: int | slice) -> Registers: ...


class Buffer:
    """A stretch of global memory, in a back end's own form."""


class Field(NamedTuple):
    """A byte of a word: where a narrow element starts."""

    word: Registers
    byte: int


Value = Registers | int  # of a wide type; an int is a constant's bit pattern


class Wave(ABC):
    """One kernel under construction. Accesses that fall outside a buffer read 0 or do nothing."""

    def __init__(self, target: Target, block: tuple[int, int, int]) -> None:
        self.target, self.block = target, block
        self.arguments: dict[str, Argument] = {}
        threads = block[0] * block[1] * block[2]
        self.thread = expr.symbol("thread", threads - 1)
        self.lane = self.thread % target.wave_size
        self.index = expr.symbol("wave", (threads - 1) // target.wave_size)
        self.converts_scaled_pairs = False  # whether one instruction makes two such values
        self.workgroup = expr.symbol("workgroup", expr.INDEX_MAX)

    def declare(self, argument: Argument) -> Argument:
        """The argument as the kernel has it: renamed, if a user's name is one of ours."""
        known = self.arguments.setdefault(argument.name, argument)
        if known == argument:
            return known
        return self.declare(replace(argument, name=f"{known.name}_"))

    def host(self, name: str, value: Int, high: int = expr.INDEX_MAX) -> Int:
        """A number that the host computes, as a kernel argument unless it is constant."""
        if isinstance(value, int):
            return value
        return expr.symbol(self.declare(Argument(name, "u32", value)), high)

    def workspace(self) -> Value:
        """The address of the launch's scratch memory."""
        return self.value(
            self.declare(Argument("workspace", "pointer", WORKSPACE_ADDRESS, "workspace"))
        )

    def magic(self, divisor: Int) -> tuple[Int, Int]:
        """The multiplier and the shift that divide by a constant, or by a number from `host`."""
        if isinstance(divisor, int):
            return expr.magic(divisor)
        argument = divisor.args[0]
        multiplier, shift = expr.magic(expr.maximum(argument.value, 1))
        name = argument.name
        return self.host(f"{name}_magic", multiplier), self.host(f"{name}_shift", shift)

    @property
    @abstractmethod
    def length(self) -> int:
        """The kernel has at least so many instructions by now."""

    def expect(self, more: int) -> None:
        """Refuses a kernel that is going to be too long, before the time is spent on it."""
        check_length(self.length + more)

    # Structure

    @abstractmethod
    def section(self, title: str) -> AbstractContextManager[None]:
        """A titled scope. The arguments that it uses are loaded at its start."""

    @abstractmethod
    def scope(self, closed: bool = True) -> AbstractContextManager[None]:
        """If `closed`, what is evaluated inside is not kept for use after it."""

    @abstractmethod
    def loop(self, hot: bool = False) -> AbstractContextManager[None]:
        """Repeats until `leave_unless`. A hot one is scheduled, and its invariants move out."""

    @abstractmethod
    def repeat_from_here(self) -> None:
        """What the loop has so far runs only once."""

    @abstractmethod
    def leave_unless(self, test: Int) -> None: ...

    @abstractmethod
    def when(self, test: Int) -> AbstractContextManager[None]:
        """Runs only if `test`, which is common to the wave."""

    def usually(self, test: Int) -> AbstractContextManager[None]:
        """A `when` whose accesses should hold up no later wait for an earlier load."""
        return self.when(test)

    @abstractmethod
    def high_priority(self) -> AbstractContextManager[None]:
        """What is inside stays together, and issues ahead of the SIMD's other waves."""

    @abstractmethod
    def note(self, text: str) -> None:
        """Names the loop's step that the next operations belong to."""

    @abstractmethod
    def deadline(self, time: float, pace: float = 0) -> None:
        """When, in a K tile's time, the next instructions should issue, `pace` apart."""

    @abstractmethod
    def barrier(self, regions: Sequence[Hashable]) -> None:
        """Waits until every wave's accesses to these regions of LDS are done."""

    def order_lanes(self) -> None:  # noqa: B027 (hardware keeps a wave's LDS accesses in order)
        """Keeps LDS accesses before this ahead of those after it, for all lanes of the wave."""

    # Integers and addresses

    def materialize(self, value: Int) -> Int:
        """`value` as it is now, kept for as long as it is used. It is taken not to be negative."""
        if isinstance(value, int):
            return value
        # Whatever is held is an index or a count, however loose its computed bounds are.
        return expr.symbol(self.value(value), min(value.high, expr.INDEX_MAX), max(value.low, 0))

    @abstractmethod
    def variable(self, initial: Int) -> Int:
        """A signed number common to the wave. Expressions over it are evaluated at each use."""

    @abstractmethod
    def assign(self, variable: Int, value: Int) -> None: ...

    @abstractmethod
    def value(self, source: Int | Argument) -> Value:
        """An index expression as a u32, or the bits of an argument."""

    @abstractmethod
    def uniform(self, word: Registers) -> Int:
        """The signed number that all lanes of `word` hold now."""

    def per_lane(self, word: Registers) -> Int:
        """The signed number that each lane of `word` holds. Nothing may write it later."""
        return expr.symbol(word, expr.INDEX_MAX, -expr.INDEX_MAX)

    def load_index(self, buffer: Buffer, offset: Int) -> Int:
        """A signed number from memory, at an offset that is common to the wave. This waits for it:
        to fetch one ahead, `load` it, and take its `uniform` later.

        It is no scalar load, as those finish in any order and so spoil the counting of LDS reads.
        """
        word = self.registers(1)
        self.load(word, buffer, offset, 4)
        return self.uniform(word)

    @abstractmethod
    def offset(self, pointer: Value, index: Int, stride: Int, stride_high: Int = 0) -> Value:
        """`pointer + index * stride` in 64 bits, unsigned. `stride_high` is the stride's upper
        word."""

    @abstractmethod
    def buffer(self, pointer: Value, size: Int) -> Buffer:
        """`size` bytes of global memory."""

    @abstractmethod
    def advance(self, buffer: Buffer, step: Int, size: Int) -> None:
        """Slides a buffer `step` bytes on, and resizes it."""

    @abstractmethod
    def return_to(self, buffer: Buffer, home: Buffer, test: Int) -> None:
        """Slides a buffer to where another starts if `test`, with no branch."""

    # Memory. `width` is in bytes; under 4, it is the low end of a word.

    @abstractmethod
    def registers(self, words: int, name: str = "") -> Registers: ...

    def carry(self, registers: Registers) -> None:  # noqa: B027 (LLVM finds this out itself)
        """Lets a loop's trip read what only the trip before it has written."""

    @abstractmethod
    def load(
        self, into: Registers, buffer: Buffer, offset: Int, width: int, caching: Caching = "plain"
    ) -> None:
        """A "coherent" load sees other workgroups' coherent stores, once they have arrived."""

    @abstractmethod
    def store(
        self, data: Registers, buffer: Buffer, offset: Int, width: int, coherent: bool = False
    ) -> None: ...

    @abstractmethod
    def deferred_store(
        self, data: Registers, buffer: Buffer, offset: Int, width: int
    ) -> Callable[[], None]:
        """Prepares a store of `data` as it is now. The result issues it, even outside the present
        `when`, provided that has run."""

    @abstractmethod
    def load_to_lds(
        self,
        address: Int,
        buffer: Buffer,
        offset: Int,
        width: int,
        region: Hashable,
        caching: Caching = "plain",
    ) -> None:
        """Lane i's bytes go to `address + i * width`."""

    # Only for a target with the trait "async_loads" or "tensor_loads". Such a source slides as a
    # buffer does, and its size is just whether there is anything to load.

    @abstractmethod
    def async_source(self, pointer: Value, exists: Int) -> Buffer: ...

    @abstractmethod
    def async_load(
        self,
        address: Int,
        source: Buffer,
        offset: Int,
        width: int,
        region: Hashable,
        caching: Caching,
    ) -> None:
        """Each lane's bytes go to its own `address`. No range is checked."""

    @abstractmethod
    def tile_source(self, pointer: Value, exists: Int) -> Buffer: ...

    @abstractmethod
    def tile_shape(self, words: Sequence[Int]) -> Registers:
        """The second group of a tensor load's descriptor."""

    @abstractmethod
    def tensor_load(
        self, address: Int, source: Buffer, shape: Registers, region: Hashable, caching: Caching
    ) -> None: ...

    @abstractmethod
    def lds_read(
        self, into: Registers, address: Int, width: int, region: Hashable, transpose_bits: int = 0
    ) -> None: ...

    @abstractmethod
    def lds_write(self, data: Registers, address: Int, width: int, region: Hashable) -> None: ...

    @abstractmethod
    def arrive(self, counter: Value, count: Int) -> Int:
        """Waits for the wave's stores, and returns how many of `count` waves came before it.
        The last one sets the counter back to 0."""

    @abstractmethod
    def arrivals(self, counter: Value) -> Int:
        """What a counter holds now, past every cache."""

    # Data

    @abstractmethod
    def set(self, into: Registers, words: Sequence[Value]) -> None: ...

    @abstractmethod
    def gather(self, bytes_: Sequence[Field], into: Registers | None = None) -> Registers:
        """These bytes, adjacent. Without `into`, they are not moved if they already are."""

    @abstractmethod
    def multiply(
        self,
        instruction: MatrixInstruction,
        into: Registers,
        operands: tuple[Registers, Registers],
        addend: Registers | Literal[0],
        scales: tuple[Field, Field] | None,
    ) -> None:
        """`into` = a · b + `addend`, which may be `into` itself."""

    def word(self, values: Sequence[Registers], number: int) -> list[Value]:
        """The low (0) or the high (1) half of 64 bits."""
        return [value[number] for value in values]

    @abstractmethod
    def exchange(self, values: Sequence[Value], distance: int) -> list[Value]:
        """Lane i gets the values of lane i ^ `distance`, a power of two. They have one type."""

    @abstractmethod
    def compute(
        self,
        op: str,
        dtype: DType,
        *operands: Sequence[Value],
        into: Sequence[Registers] | None = None,
    ) -> list[Value]:
        """A primitive with a numeric result, on each element of the operands; or "copy"; or "fmax"
        or "fmin" of two or three floats, which ignore a quiet NaN.

        `into` has a destination for each element. The operands count as read before any is written.
        """

    @abstractmethod
    def choose(
        self, test: str, dtype: DType, *operands: Sequence[Value], result: DType
    ) -> list[Value]:
        """For operands a, b, x, y: x where a compares to b as `test` says, else y."""

    @abstractmethod
    def convert(self, source: DType, dtype: DType, values: Sequence[Value]) -> list[Value]:
        """From one wide numeric type to another."""

    @abstractmethod
    def widen(self, dtype: DType, fields: Sequence[Field]) -> list[Value]: ...

    def bytes_as_floats(self, bytes_: Sequence[Field]) -> list[Value]:
        """Unsigned bytes as f32."""
        return self.convert(u32, f32, self.widen(u8, bytes_))

    @abstractmethod
    def look_up(self, table: Registers, picks: Value) -> Registers:
        """For each byte of `picks`, that one of the table's eight bytes."""

    def scaled_pairs(
        self, source: DType, dtype: DType, bytes_: Sequence[Field], power: Value
    ) -> Registers:
        """FP4 or FP8 times a power of two, as `dtype`. It needs `converts_scaled_pairs`."""
        raise NotImplementedError

    @abstractmethod
    def narrow(self, dtype: DType, values: Sequence[Value], may_be_nan: bool = True) -> list[Field]:
        """Floats round to nearest even. Without `may_be_nan` that is cheaper, and a NaN gives any
        result."""


def check_length(instructions: int) -> None:
    if instructions > MAX_INSTRUCTIONS:
        raise Error(
            f"the kernel would have over {MAX_INSTRUCTIONS} instructions; use a smaller tile, "
            "less prefetch or a shorter expression"
        )


def masked(offset: Int, *tests: Int) -> Int:
    """`offset` where all `tests` hold; elsewhere, one outside every buffer."""
    variable, constant = expr.split_constant(offset)
    immediate = constant % IMMEDIATE_LIMIT
    variable = variable + (constant - immediate)
    for test in tests:
        variable = expr.maximum(variable, expr.select(test, 0, OUT_OF_RANGE))
    return variable + immediate


def bytes_of(registers: Registers, first: int = 0, count: int | None = None) -> list[Field]:
    last = 4 * len(registers) if count is None else first + count
    return [Field(registers[byte // 4], byte % 4) for byte in range(first, last)]


def words_for(width: int) -> int:
    return expr.ceil_div(width, 4)
