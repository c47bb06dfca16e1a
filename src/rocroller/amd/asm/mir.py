"""Machine IR: instructions on virtual registers."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple

from rocroller.target.record import BANK_REGISTERS

# Physical registers of all files are numbered in one row, so that passes can key on ints. A chip
# with over 512 VGPRs has no AGPRs.
FILE_BASE = {"v": 0, "a": 512, "s": 1024}
_VAR_BITS = 10  # virtual ids lie above those, in a block of 2^10 for each Var
_ids = itertools.count(4 << _VAR_BITS, 1 << _VAR_BITS)


def moment() -> int:
    """A number above the `born` of every Var so far, and below those of all to come."""
    return next(_ids)


class Var:
    """A tuple of registers in one file: "v", "a" or "s".

    The file "" stands for other state that orders instructions, such as SCC or a buffer in LDS.
    `born` is the `moment` from which its value exists, unless it is `mutable`. A `shared` one is
    remembered by the builder, and so must be written only once. A `carried` one holds its
    registers from the kernel's start, since it is read where not every path has written it.
    """

    __slots__ = (
        "born",
        "carried",
        "file",
        "first_id",
        "fixed",
        "is_lds",
        "mutable",
        "name",
        "place",
        "shared",
        "size",
        "slices",
    )

    def __init__(self, file: str, size: int, name: str = "", fixed: int | None = None) -> None:
        self.file, self.size, self.name, self.fixed = file, size, name, fixed
        self.place = fixed
        self.mutable = self.shared = self.is_lds = False
        self.carried = fixed is not None
        self.first_id = self.born = next(_ids)
        self.slices: dict[tuple[int, int], Reg] = {}

    def slice(self, start: int, count: int) -> Reg:
        found = self.slices.get((start, count))
        if found is None:
            found = self.slices[start, count] = Reg(self, start, count)
        return found

    def move_to(self, file: str) -> None:
        self.file = file
        for register in self.slices.values():
            register.file = file


class Reg:
    """Adjacent registers of one Var. `ids` names them: virtually, then physically once bound."""

    __slots__ = ("count", "file", "ids", "start", "text", "var")

    def __init__(self, var: Var, start: int, count: int) -> None:
        self.var, self.start, self.count, self.file = var, start, count, var.file
        first = var.first_id + start
        self.ids = range(first, first + count)
        self.text = "" if var.file else var.name

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, words: int | slice) -> Reg:
        if isinstance(words, int):
            if words >= self.count:
                raise IndexError(words)
            return self if self.count == 1 else self.var.slice(self.start + words, 1)
        first, last, _ = words.indices(self.count)
        return self.var.slice(self.start + first, last - first)

    def __str__(self) -> str:
        if self.text:
            return self.text
        return f"%{self.file}{self.var.first_id >> _VAR_BITS}[{self.start}+{self.count}]"

    def overlaps(self, other: Reg) -> bool:
        return self.ids.start < other.ids.stop and other.ids.start < self.ids.stop

    def bind(self, place: int) -> None:
        self.ids, self.text = _physical(self.file, place + self.start, self.count)


@cache
def _physical(file: str, first: int, count: int) -> tuple[range, str]:
    text = _named(file, first % BANK_REGISTERS, count)
    if first >= BANK_REGISTERS:
        text += f" /*{_named(file, first, count)}*/"
    return range(FILE_BASE[file] + first, FILE_BASE[file] + first + count), text


def _named(file: str, first: int, count: int) -> str:
    return f"{file}{first}" if count == 1 else f"{file}[{first}:{first + count - 1}]"


def new(file: str, size: int = 1, name: str = "", fixed: int | None = None) -> Reg:
    return Var(file, size, name, fixed).slice(0, size)


SCC, M0, EXEC, BARRIER_ORDER = (new("", name=name) for name in ("scc", "m0", "exec", "barrier"))


class Kind(Enum):
    SALU = auto()
    SMEM = auto()
    VALU = auto()
    TRANSCENDENTAL = auto()
    PACKED = auto()
    READ_LANE = auto()
    DPP = auto()
    PERMLANE = auto()
    ACC_READ = auto()
    ACC_WRITE = auto()
    MATRIX = auto()
    LOAD = auto()
    LOAD_TO_LDS = auto()
    ASYNC_LOAD = auto()
    TENSOR_LOAD = auto()
    STORE = auto()
    ATOMIC = auto()
    LDS = auto()
    BARRIER = auto()
    WAIT = auto()
    PRIORITY = auto()
    BRANCH = auto()
    LABEL = auto()
    COMMENT = auto()

    __hash__ = object.__hash__  # Enum's own is a Python call, and kinds are hashed in every pass


# Naming an Enum's member is slow, so a pass first asks whether an instruction is one of these.
FLOW = frozenset({Kind.LABEL, Kind.BRANCH})
NOT_ISSUED = frozenset({Kind.LABEL, Kind.COMMENT})
FROM_MEMORY = frozenset({Kind.LOAD, Kind.LOAD_TO_LDS, Kind.ASYNC_LOAD, Kind.TENSOR_LOAD})
VECTOR_ALU = frozenset(
    {Kind.VALU, Kind.TRANSCENDENTAL, Kind.PACKED, Kind.READ_LANE, Kind.DPP, Kind.PERMLANE}
    | {Kind.ACC_READ, Kind.ACC_WRITE}
)


class Tag(NamedTuple):
    """What the scheduler is told: the step that an instruction belongs to, and when it is due."""

    step: str
    deadline: float


class Inst:
    """`operands` are printed, then `suffix`. `defs` and `uses` list all that is written and read.

    `detail` is a matrix instruction's table row, a memory access's data, or a branch's label. For a
    label it says whether what follows is in a hot loop, and for a comment whether one follows.
    """

    __slots__ = ("defs", "detail", "kind", "op", "operands", "suffix", "tag", "uses")

    def __init__(
        self,
        kind: Kind,
        op: str,
        operands: tuple[Any, ...] = (),
        defs: tuple[Reg, ...] = (),
        uses: tuple[Reg, ...] = (),
        suffix: str = "",
        detail: Any = None,
        tag: Tag | None = None,
    ) -> None:
        self.kind, self.op, self.operands, self.defs, self.uses = kind, op, operands, defs, uses
        self.suffix, self.detail, self.tag = suffix, detail, tag

    def renamed(self, others: Mapping[Reg, Reg]) -> Inst:
        """The same instruction, with other registers in the place of some."""
        operands, defs, uses = (
            tuple(map(others.get, its, its)) for its in (self.operands, self.defs, self.uses)
        )
        detail = others.get(self.detail, self.detail)
        return Inst(self.kind, self.op, operands, defs, uses, self.suffix, detail, self.tag)

    def __str__(self) -> str:
        operands = []
        for x in self.operands:
            if x.__class__ is Reg and x.text:
                operands.append(x.text)
            else:
                operands.append(hex(x) if x.__class__ is int and x > 64 else str(x))
        return f"{self.op} {', '.join(operands)} {self.suffix}".rstrip()

    __repr__ = __str__


def branch(op: str, label: str, uses: tuple[Reg, ...] = ()) -> Inst:
    return Inst(Kind.BRANCH, op, (label,), uses=uses, detail=label)
