"""PTX text: registers, control flow, kernel arguments, and index expressions as instructions.

Symbols named like a register are the device's. Whatever depends on none of them is evaluated by
the host and passed as an argument, so that the kernel never divides by a size.
"""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from rocroller import expr
from rocroller.contract import Argument, Contract, Predicate, TensorMap
from rocroller.expr import INDEX_MAX, Expr, Int

T = TypeVar("T")
Operand = Int | str

_PREFIXES = {"pred": "%p", "b16": "%h", "b32": "%r", "b64": "%d"}
_INSTRUCTIONS = {
    "add": "add.s32",
    "sub": "sub.s32",
    "mul": "mul.lo.s32",
    "xor": "xor.b32",
    "or": "or.b32",
    "shl": "shl.b32",
    "shr": "shr.u32",
    "mulhi": "mul.hi.u32",
    "min": "min.s32",
    "max": "max.s32",
}


def vector(registers: Iterable[str]) -> str:
    return "{" + ", ".join(registers) + "}"


def _magic(divisor: Int) -> tuple[Int, Int]:
    return expr.magic(expr.maximum(divisor, 1))


class Ptx:
    """One kernel, as it is being written."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.directives: list[str] = []
        self.arguments: list[Argument] = []
        self.tensor_maps: list[TensorMap] = []
        self._lines: list[str] = []
        self._counts: Counter[str] = Counter()
        self._depth = 1
        self._known: ChainMap[Hashable, Any] = ChainMap()
        self._names: dict[Int, str] = {}
        self._on_host: dict[Expr, bool] = {}

    @property
    def length(self) -> int:
        return len(self._lines)

    def register(self, kind: str = "b32") -> str:
        self._counts[kind] += 1
        return f"{_PREFIXES[kind]}{self._counts[kind]}"

    def kind_of(self, register: str) -> str:
        return next(kind for kind, prefix in _PREFIXES.items() if register.startswith(prefix))

    def emit(self, instruction: str, *operands: Operand, when: Operand = 1) -> None:
        """One instruction, run only by the threads for which `when` holds."""
        if when != 0:
            guard = "" if when == 1 else f"@{self.predicate(when)} "
            listed = ", ".join(self.operand(operand) for operand in operands)
            self._line(f"{guard}{instruction} {listed}".rstrip() + ";")

    def op(self, instruction: str, *operands: Operand, kind: str = "b32") -> str:
        """An instruction whose result goes to a new register."""
        result = self.register(kind)
        self.emit(instruction, result, *operands)
        return result

    def index(self, instruction: str, *operands: Operand, high: int = INDEX_MAX) -> Int:
        """Like `op`, for a result in 0..high that takes part in index arithmetic."""
        return expr.symbol(self.op(instruction, *operands), high)

    def common(self, x: Operand) -> str:
        """A shuffle tells ptxas that all lanes agree, so it can use its uniform registers."""
        return self.op("shfl.sync.idx.b32", x, 0, 31, -1)

    def comment(self, text: str) -> None:
        self._line(f"// {text}")

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` emitted for `key` earlier on every path to here, else a new result."""
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]

    # Control flow

    def label(self, name: str) -> str:
        self._counts["label"] += 1
        return f"{name}_{self._counts['label']}"

    def place(self, label: str) -> None:
        self._line(f"{label}:")

    @contextmanager
    def when(self, condition: Operand) -> Iterator[None]:
        end = self.label("skip")
        self.emit(f"@!{self.predicate(condition)} bra", end)
        with self._scope():
            yield
        self.place(end)

    def either(
        self, condition: str, then: Callable[[], list[str]], otherwise: Callable[[], list[str]]
    ) -> list[str]:
        """The words that one of two blocks gives. All lanes of a warp take the same."""
        first, end = self.label("then"), self.label("join")
        self.emit("bra.uni", first, when=condition)
        with self._scope():
            results = [self.op("mov.b32", word) for word in otherwise()]
        self.emit("bra.uni", end)
        self.place(first)
        with self._scope():
            for result, word in zip(results, then(), strict=True):
                self.emit("mov.b32", result, word)
        self.place(end)
        return results

    @contextmanager
    def one_lane(self) -> Iterator[None]:
        """A block for one lane of the warp, the same each time."""
        elected = self.register("pred")
        self.emit("elect.sync", f"_|{elected}", -1)
        with self.when(elected):
            yield

    @contextmanager
    def repeat(self, name: str, count: Int) -> Iterator[Int]:
        """A loop of at least one trip, with as many in every lane of a warp."""
        counter, limit, top = self.op("mov.b32", 0), self.operand(count), self.label(name)
        self.place(top)
        with self._scope():
            self.emit('.pragma "nounroll"')
            yield expr.symbol(counter, INDEX_MAX)
            self.emit("add.s32", counter, counter, 1)
            self.emit("bra.uni", top, when=self.op("setp.lt.s32", counter, limit, kind="pred"))

    @contextmanager
    def loop(self, name: str, count: Int) -> Iterator[Int]:
        """Like `repeat`, perhaps with no trip."""
        with self.when(expr.less(0, count)), self.repeat(name, count) as index:
            yield index

    @contextmanager
    def forever(self, name: str) -> Iterator[None]:
        """A loop that ends only when its threads return."""
        self.place(top := self.label(name))
        with self._scope():
            self.emit('.pragma "nounroll"')
            yield
            self.emit("bra.uni", top)

    @contextmanager
    def _scope(self) -> Iterator[None]:
        self._known, self._depth = self._known.new_child(), self._depth + 1
        yield
        self._known, self._depth = self._known.parents, self._depth - 1

    def _line(self, text: str) -> None:
        self._lines.append("  " * self._depth + text)

    # Arguments

    def argument(
        self, value: Int, type_: str, name: str | None = None, points_into: str | None = None
    ) -> str:
        """A register that holds a value from the host."""
        found = next((a for a in self.arguments if (a.value, a.type) == (value, type_)), None)
        if found is None:
            found = Argument(f"{name or 'index'}_{len(self.arguments)}", type_, value, points_into)
            self.arguments.append(found)
        kind, place = f"b{found.size * 8}", f"[p_{found.name}]"
        return self.once(found, lambda: self.op(f"ld.param.{kind}", place, kind=kind))

    def named(self, name: str, value: Int) -> Int:
        """Give a host value the name that its argument will have."""
        self._names.setdefault(value, name)
        return value

    def tensor_map(self, tensor_map: TensorMap) -> str:
        """A register that holds the generic address of a tensor map."""
        if tensor_map not in self.tensor_maps:
            self.tensor_maps.append(tensor_map)
        name = f"map{self.tensor_maps.index(tensor_map)}_{tensor_map.name}"
        return self.once(tensor_map, lambda: self.op("cvta.param.u64", name, kind="b64"))

    # Index expressions

    def operand(self, x: Operand) -> str:
        if not isinstance(x, Expr):
            return str(x)
        return self.once(x, lambda: self._lower(x))

    def at(self, address: Int) -> str:
        """An address in shared memory as an operand."""
        base, offset = expr.split_constant(address)
        return f"[{self.operand(base)}+{offset}]"

    def predicate(self, x: Operand) -> str:
        """A predicate register that says whether `x` is not zero."""
        return x if isinstance(x, str) else self.once(("test", x), lambda: self._test(x))

    def all_of(self, *conditions: Operand) -> Operand:
        result: Operand = 1
        for condition in conditions:
            if result == 1 or condition == 0:
                result = condition
            elif result != 0 and condition != 1:
                result = self._both(self.predicate(result), self.predicate(condition))
        return result

    def _both(self, a: str, b: str) -> str:
        return self.once(("and", a, b), lambda: self.op("and.pred", a, b, kind="pred"))

    def _test(self, x: Int) -> str:
        if isinstance(x, Expr) and x.op in ("lt", "eq") and not self._is_host(x):
            return self.op(f"setp.{x.op}.s32", *x.args, kind="pred")
        return self.op("setp.ne.s32", x, 0, kind="pred")

    def _is_host(self, x: Int) -> bool:
        if isinstance(x, int):
            return True
        if x not in self._on_host:
            leaf = x.op == "symbol"
            self._on_host[x] = x.args[0][0] != "%" if leaf else all(map(self._is_host, x.args))
        return self._on_host[x]

    def _lower(self, x: Expr) -> str:
        if self._is_host(x):
            own_name = x.args[0] if x.op == "symbol" and x.args[0].isidentifier() else None
            return self.argument(x % 2**32, "u32", self._names.get(x, own_name))
        if x.op == "symbol":
            return str(x.args[0])
        if x.op in ("lt", "eq"):
            return self.op("selp.b32", 1, 0, self.predicate(x))
        if x.op == "select":
            return self.op("selp.b32", *x.args[1:], self.predicate(x.args[0]))
        a, b = x.args
        if x.op in ("div", "mod") and isinstance(b, int) and b.bit_count() == 1:
            shift = "shr.s32" if a.low < 0 else "shr.u32"
            by_bits = (shift, a, b.bit_length() - 1) if x.op == "div" else ("and.b32", a, b - 1)
            return self.op(*by_bits)
        if x.op in ("div", "mod"):  # ptxas would divide, even by a constant
            return self.operand(expr.without_division(x, _magic))
        return self.op(_INSTRUCTIONS[x.op], a, b)

    # Results

    def in_clusters_of(self, size: int) -> None:
        self.directives += [".explicitcluster", f".reqnctapercluster {size}, 1, 1"]

    def contract(
        self,
        workgroups: Int,
        block: tuple[int, int, int],
        predicates: Iterable[Predicate],
        **more: Any,
    ) -> Contract:
        """How to launch the finished kernel."""
        self.directives.append(".reqntid {}, {}, {}".format(*block))
        arguments, grid, maps = tuple(self.arguments), (workgroups, 1, 1), tuple(self.tensor_maps)
        return Contract(self.name, arguments, grid, block, (*predicates,), tensor_maps=maps, **more)

    def text(self, heading: str) -> str:
        """The whole module."""
        maps = [f".align 64 .b8 map{i}_{m.name}[128]" for i, m in enumerate(self.tensor_maps)]
        scalars = [f".b{argument.size * 8} p_{argument.name}" for argument in self.arguments]
        lines = [
            f"// {heading}",
            ".version 8.3",
            ".target sm_90a",
            ".address_size 64",
            ".extern .shared .align 1024 .b8 $shared[];",
            f".visible .entry {self.name}(",
            ",\n".join(f"  .param {parameter}" for parameter in maps + scalars),
            ")",
            *self.directives,
            "{",
            *(f"  .reg .{k} {prefix}<{self._counts[k] + 1}>;" for k, prefix in _PREFIXES.items()),
            *self._lines,
            "  ret;",
            "}",
        ]
        return "\n".join(lines) + "\n"
