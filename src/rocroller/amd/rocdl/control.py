"""A Wave's loops, branches and index arithmetic, in the llvm dialect."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import cast

from rocroller import expr
from rocroller.amd.rocdl.arithmetic import RocdlAlu
from rocroller.amd.rocdl.function import GLOBAL, Cells, Function, Words
from rocroller.amd.wave import Registers, Value, Wave
from rocroller.contract import Argument
from rocroller.expr import Expr, Int
from rocroller.target import Target


@dataclass
class TripStart:
    """The start of a loop's trip, until it loads to LDS, or reads LDS before any barrier.

    LLVM drops a barrier's waits if nothing is under way on the first trip, though a later trip
    inherits accesses from the one before. So the first barrier here gets waits of its own.
    """

    barrier: int | None = None  # its position in the Function


class RocdlControl(Wave):
    """Its `Registers` are `Words` or `Cells`, but a pointer is the name of an i64."""

    def __init__(self, target: Target, block: tuple[int, int, int]) -> None:
        super().__init__(target, block)
        f = self._f = Function()
        self._arithmetic = RocdlAlu(f, target.traits)
        self._known: ChainMap[Expr, str] = ChainMap()
        self._exits: list[str] = []
        self._tops: list[str] = []
        self._top: TripStart | None = None
        flat = f.constant(0)
        for axis, extent in reversed([*zip("xyz", block, strict=True)]):
            if extent > 1:
                outer = self._arithmetic.integer("mul", False, flat, f.constant(extent))
                own = f.let(f"rocdl.workitem.id.{axis} : i32")
                flat = self._arithmetic.integer("add", False, outer, own)
        wave = self._arithmetic.integer("div", False, flat, f.constant(target.wave_size))
        self._ids = {
            "thread": flat,
            "wave": f.let(f"rocdl.readfirstlane {wave} : i32"),
            "workgroup": f.let("rocdl.workgroup.id.x : i32"),
        }

    def section(self, title: str) -> AbstractContextManager[None]:
        self.note(f"---- {title}")
        return self.scope()

    def scope(self, closed: bool = True) -> AbstractContextManager[None]:
        return self._scope() if closed else nullcontext()

    @contextmanager
    def loop(self, hot: bool = False) -> Iterator[None]:
        top = self._f.label()
        self._tops.append(top)
        self._exits.append(self._f.label())
        self._jump(top, top)
        self._top = TripStart()
        with self._scope():
            yield
        self._top = None
        self._jump(self._tops.pop(), self._exits.pop())

    def repeat_from_here(self) -> None:
        top = self._tops[-1] = self._f.label()
        self._jump(top, top)
        self._top = TripStart()

    def leave_unless(self, test: Int) -> None:
        self._continue_if(test, self._exits[-1])

    @contextmanager
    def when(self, test: Int) -> Iterator[None]:
        end = self._f.label()
        self._continue_if(test, end)
        with self._scope():
            yield
        self._jump(end, end)

    @contextmanager
    def high_priority(self) -> Iterator[None]:
        self._f.do("rocdl.s.setprio 1")
        yield
        self._f.do("rocdl.s.setprio 0")

    def note(self, text: str) -> None:
        self._f.do(f"// {text}")

    def deadline(self, time: float, pace: float = 0) -> None:
        """LLVM has its own scheduler."""

    def variable(self, initial: Int) -> Int:
        variable = expr.symbol(self.registers(1), expr.INDEX_MAX, -expr.INDEX_MAX)
        self.assign(variable, initial)
        return variable

    def assign(self, variable: Int, value: Int) -> None:
        self._f.put(cast(Expr, variable).args[0], self._index(value), "i32")

    def value(self, source: Int | Argument) -> Value:
        if not isinstance(source, Argument):
            return source if isinstance(source, int) else Words((self._index(source),))
        name, type_ = f"%arg_{source.name}", parameter_type(source)
        if source.type == "pointer":
            return self._f.cast("ptrtoint", name, type_, "i64")
        return self._f.split(name, type_, source.size // 4)

    def uniform(self, word: Registers) -> Int:
        first_lane = self._f.let(f"rocdl.readfirstlane {self._f.fetch(word, 'i32')} : i32")
        return self.per_lane(Words((first_lane,)))

    def registers(self, words: int, name: str = "") -> Cells:
        return Cells(self._f.slot(f"!llvm.array<{words} x i32>"), range(words))

    @contextmanager
    def _scope(self) -> Iterator[None]:
        self._known = self._known.new_child()
        yield
        self._known = self._known.parents

    def _jump(self, target: str, following: str) -> None:
        self._f.do(f"llvm.br {target}")
        self._f.begin(following)

    def _continue_if(self, test: Int, otherwise: str) -> None:
        following = self._f.label()
        self._f.do(f"llvm.cond_br {self._holds(test)}, {following}, {otherwise}")
        self._f.begin(following)

    def _holds(self, test: Int) -> str:
        return self._arithmetic.compare("ne", False, self._index(test), self._f.constant(0))

    def _index(self, x: Int) -> str:
        if isinstance(x, int):
            return self._f.constant(x)
        if x in self._known:
            return self._known[x]
        if x.op != "symbol":
            name = self._evaluate(x)
        elif isinstance(source := x.args[0], Cells):
            return self._f.fetch(source, "i32")
        elif isinstance(source, Argument):
            name = f"%arg_{source.name}"
        else:
            name = self._ids.get(source) or source.names[0]
        has_variable = any(isinstance(arg, Expr) and arg not in self._known for arg in x.args)
        if not has_variable:
            self._known[x] = name
        return name

    def _evaluate(self, x: Expr) -> str:
        f, signed = self._f, any(expr.bounds(arg)[0] < 0 for arg in x.args)
        if x.op == "mulhi":
            product = f.let(f"llvm.mul {', '.join(map(self._wide, x.args))} : i64")
            return f.split(product, "i64", 2).names[1]
        if x.op == "select":
            test, choices = self._holds(x.args[0]), ", ".join(map(self._index, x.args[1:]))
            return f.let(f"llvm.select {test}, {choices} : i1, i32")
        if x.op in ("div", "mod") and (signed or isinstance(x.args[1], Expr)):
            return self._index(expr.without_division(x, self.magic))
        a, b = map(self._index, x.args)
        if x.op in ("lt", "eq"):
            return f.cast("zext", self._arithmetic.compare(x.op, signed, a, b), "i1", "i32")
        return self._arithmetic.integer(x.op, signed and x.op != "shr", a, b)

    def _wide(self, x: Int) -> str:
        return self._f.cast("zext", self._index(x), "i32", "i64")


def parameter_type(argument: Argument) -> str:
    return {"pointer": GLOBAL, "u32": "i32"}.get(argument.type, argument.type)
