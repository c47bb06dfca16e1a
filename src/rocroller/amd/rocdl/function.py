"""The text of one `llvm.func`: SSA values, blocks, and words that stand in for registers."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from rocroller.amd.wave import Registers, Value
from rocroller.errors import Error

MAX_LINES = 1_000_000
GLOBAL, LDS, STACK = "!llvm.ptr<1>", "!llvm.ptr<3>", "!llvm.ptr<5>"


@dataclass(frozen=True)
class Words:
    """Values of type i32."""

    names: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, words: int | slice) -> Words:
        return Words((self.names[words],) if isinstance(words, int) else self.names[words])


@dataclass(frozen=True)
class Cells:
    """Words that can be written again: part of a stack slot, which LLVM turns into registers."""

    slot: str
    places: range

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, words: int | slice) -> Cells:
        if isinstance(words, int):
            return Cells(self.slot, range(self.places[words], self.places[words] + 1))
        return Cells(self.slot, self.places[words])


def vector(count: int, element: str = "i32") -> str:
    return element if count == 1 else f"vector<{count}x{element}>"


class Function:
    """Constants and stack slots go in the entry block, where they dominate every use."""

    def __init__(self) -> None:
        self._entry: list[str] = []
        self._body: list[str] = []
        self._numbers = itertools.count()
        self._shared: dict[str, str] = {}

    def text(self) -> list[str]:
        return [*self._entry, *self._body, "  llvm.return"]

    def do(self, operation: str) -> None:
        self._body.append(f"  {operation}")
        if len(self._body) > MAX_LINES:
            raise Error(f"the kernel would be over {MAX_LINES:,} lines of MLIR; use a smaller tile")

    def position(self) -> int:
        """Where the next operation goes, for `insert`."""
        return len(self._body)

    def insert(self, position: int, operation: str) -> None:
        self._body.insert(position, f"  {operation}")

    def let(self, operation: str) -> str:
        name = f"%{next(self._numbers)}"
        self.do(f"{name} = {operation}")
        return name

    def at_entry(self, operation: str, shared: bool = True) -> str:
        if not shared or operation not in self._shared:
            name = self._shared[operation] = f"%{next(self._numbers)}"
            self._entry.append(f"  {name} = {operation}")
        return self._shared[operation]

    def constant(self, value: int, bits: int = 32) -> str:
        signed = (value + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)
        return self.at_entry(f"llvm.mlir.constant({signed} : i{bits}) : i{bits}")

    def label(self) -> str:
        return f"^bb{next(self._numbers)}"

    def begin(self, label: str) -> None:
        self._body.append(f"{label}:")

    def cast(self, how: str, value: str, source: str, result: str) -> str:
        return value if source == result else self.let(f"llvm.{how} {value} : {source} to {result}")

    def intrinsic(self, name: str, result: str, *operands: tuple[str, str]) -> str:
        values, types = (", ".join(part) for part in zip(*operands, strict=True))
        return self.let(f'llvm.call_intrinsic "llvm.{name}"({values}) : ({types}) -> {result}')

    def slot(self, type_: str) -> str:
        one = self.constant(1)
        return self.at_entry(f"llvm.alloca {one} x {type_} : (i32) -> {STACK}", shared=False)

    def fetch(self, source: Value, type_: str, words: int = 1) -> str:
        """Words, Cells or a constant of so many words, as one value of a type of that size."""
        if isinstance(source, int):
            return self.cast("bitcast", self.constant(source, 32 * words), f"i{32 * words}", type_)
        if isinstance(source, Cells):
            return self.let(
                f"llvm.load {self._pointer(source)} {{alignment = 4}} : {STACK} -> {type_}"
            )
        assert isinstance(source, Words)
        whole, joined = vector(len(source)), source.names[0]
        if len(source) > 1:
            joined = self.at_entry(f"llvm.mlir.poison : {whole}")
            for i, word in enumerate(source.names):
                at = self.constant(i)
                joined = self.let(f"llvm.insertelement {word}, {joined}[{at} : i32] : {whole}")
        return self.cast("bitcast", joined, whole, type_)

    def put(self, cells: Registers, value: str, type_: str) -> None:
        assert isinstance(cells, Cells)
        self.do(f"llvm.store {value}, {self._pointer(cells)} {{alignment = 4}} : {type_}, {STACK}")

    def split(self, value: str, type_: str, count: int = 1) -> Words:
        whole = vector(count)
        value = self.cast("bitcast", value, type_, whole)
        if count == 1:
            return Words((value,))
        places = [self.constant(i) for i in range(count)]
        words = (self.let(f"llvm.extractelement {value}[{i} : i32] : {whole}") for i in places)
        return Words(tuple(words))

    def _pointer(self, cells: Cells) -> str:
        types = f"({STACK}) -> {STACK}, i32"
        return self.at_entry(f"llvm.getelementptr {cells.slot}[{cells.places.start}] : {types}")
