"""A Wave's loops, branches and index arithmetic, as AMDGPU instructions."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import cast

from rocroller import expr
from rocroller.amd.asm import flow
from rocroller.amd.asm.builder import InstBuilder, Operand, Scope
from rocroller.amd.asm.indices import IndexSelector
from rocroller.amd.asm.mir import SCC, Inst, Kind, Reg, Tag, branch
from rocroller.amd.wave import Registers, Wave
from rocroller.contract import Argument
from rocroller.expr import Expr, Int
from rocroller.target import Target


class AsmControl(Wave):
    """All the `Registers` that it is given are its own, and so each is a `Reg`."""

    def __init__(self, target: Target, block: tuple[int, int, int]) -> None:
        super().__init__(target, block)
        self.builder = InstBuilder(target)
        self.indices = IndexSelector(self.builder, block, self.magic)
        self._isa = self.builder.isa
        self._labels = itertools.count()
        self._exits: list[str] = []
        self._tops: list[str] = []

    @property
    def length(self) -> int:
        return self.builder.length

    def section(self, title: str) -> AbstractContextManager[None]:
        self.note("")
        self.builder.emit(Inst(Kind.COMMENT, title))
        return self.builder.scope(Scope(start=self.builder.placeholder()))

    def scope(self, closed: bool = True) -> AbstractContextManager[None]:
        return self.builder.scope(Scope()) if closed else nullcontext()

    @contextmanager
    def loop(self, hot: bool = False) -> Iterator[None]:
        builder, top = self.builder, f".L{'k_loop' if hot else 'loop'}{next(self._labels)}"
        before = builder.placeholder() if hot else None
        if hot:
            builder.emit(Inst(Kind.COMMENT, "main loop", detail=True))
        self._exits.append(f"{top}_end")
        self._tops.append(top)
        with builder.scope(Scope(before=before)):
            self._label(top)
            yield
        last, top = builder.last(), self._tops.pop()
        if last and last.kind is Kind.BRANCH:
            last.op, last.operands, last.detail = "s_cbranch_scc1", (top,), top
        else:
            builder.emit(branch("s_branch", top))
        self._label(self._exits.pop())

    def repeat_from_here(self) -> None:
        self._tops[-1] += "_again"
        self._label(self._tops[-1])

    def leave_unless(self, test: Int) -> None:
        self._skip_unless(test, self._exits[-1])

    @contextmanager
    def when(self, test: Int) -> Iterator[None]:
        label = f".Lskip{next(self._labels)}"
        self._skip_unless(test, label)
        with self.scope():
            yield
        self._label(label)

    @contextmanager
    def usually(self, test: Int) -> Iterator[None]:
        """A counted wait must suit the path with the fewest accesses. So where loads and stores
        share a counter, the other path makes up the number with stores that are dropped."""
        builder, number = self.builder, next(self._labels)
        otherwise, end = f".Lelse{number}", f".Lskip{number}"
        self._skip_unless(test, otherwise)
        start = builder.length
        with self.scope():
            yield
        counted = self._isa.counters[0].kinds
        accesses = flow.on_every_path(builder.instructions()[start - builder.length :], counted)
        if accesses and Kind.STORE in counted:
            builder.emit(branch("s_branch", end))
            self._label(otherwise)
            nowhere, lanes = self.buffer(builder.copy("s", 0, 2), 0), self.value(self.thread)
            for _ in range(accesses):
                self.store(cast(Reg, lanes), nowhere, self.thread, 1)
            self._label(end)
        else:
            self._label(otherwise)

    @contextmanager
    def high_priority(self) -> Iterator[None]:
        self.builder.emit(Inst(Kind.PRIORITY, "s_setprio", (1,)))
        yield
        self.builder.emit(Inst(Kind.PRIORITY, "s_setprio", (0,)))

    def note(self, text: str) -> None:
        self.builder.tag, self.builder.pace = Tag(text, 0), 0

    def deadline(self, time: float, pace: float = 0) -> None:
        self.builder.tag, self.builder.pace = Tag(self.builder.tag.step, time), pace

    def variable(self, initial: Int) -> Int:
        register = self.builder.copy("s", self.indices.get(initial))
        register.var.mutable = True
        return expr.symbol(register, expr.INDEX_MAX, -expr.INDEX_MAX)

    def assign(self, variable: Int, value: Int) -> None:
        self.indices.into(cast(Expr, variable).args[0], value)

    def value(self, source: Int | Argument) -> Operand:
        if isinstance(source, Argument):
            return self.indices.argument(source)
        found = self.indices.get(source)
        is_variable = isinstance(found, Reg) and found.var.mutable
        return self.builder.copy("s", found) if is_variable else found

    def uniform(self, word: Registers) -> Int:
        scalar = cast(Reg, word)
        if scalar.file != "s":
            scalar = self.indices.first_lane(scalar)
        return self.per_lane(scalar)

    def _label(self, name: str) -> None:
        self.builder.emit(Inst(Kind.LABEL, name, detail=self.builder.in_hot_loop))

    def _skip_unless(self, test: Int, label: str) -> None:
        if test != 1:
            self.indices.test(test)
            self.builder.emit(branch("s_cbranch_scc0", label, uses=(SCC,)))
