"""Emits instructions with legal operands, and remembers what has been computed."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from rocroller.amd.asm.isa import FAMILIES
from rocroller.amd.asm.mir import SCC, Inst, Kind, Reg, Tag, new
from rocroller.amd.wave import check_length
from rocroller.target import Target

Operand = Reg | int

_WORD = 2**32
# Constants that need no literal: small integers, and ±0.5, 1, 2 and 4 as f32.
_INLINE = {x % _WORD for x in range(-16, 65)}
_INLINE |= {sign << 31 | exponent << 23 for sign in (0, 1) for exponent in (126, 127, 128, 129)}
# Instructions with a short form, whose first source may be a literal on every chip.
_COMMUTING = {f"v_{op}" for op in ("add_u32", "mul_u32_u24", "and_b32", "or_b32", "xor_b32")}
_COMMUTING |= {f"v_{op}_{t}" for op in ("min", "max") for t in ("u32", "i32", "f32")}
_COMMUTING |= {"v_add_f32", "v_mul_f32"}
_SHORT = _COMMUTING | {"v_mov_b32", "v_sub_u32", "v_sub_f32", "v_lshlrev_b32", "v_lshrrev_b32"}
_KEEP_SCC = {"s_mov_b32", "s_mov_b64", "s_mul_i32", "s_mul_hi_u32", "s_cselect_b32"}
_READ_SCC = {"s_addc_u32", "s_cselect_b32"}


@dataclass
class Scope:
    """`start` takes the loads of a section's arguments; `before`, a hot loop's invariants."""

    known: dict[Hashable, Any] = field(default_factory=dict)
    start: list[Any] | None = None
    before: list[Any] | None = None


class Builder:
    def __init__(self, target: Target) -> None:
        self.target, self.isa = target, FAMILIES[target.family]
        self.tag = Tag("", 0)
        self._code: list[Any] = []  # instructions, and lists that are still being filled
        self._out = self._code
        self._scopes = [Scope()]
        self.length = 0

    def instructions(self) -> list[Inst]:
        return [
            inst for item in self._code for inst in (item if isinstance(item, list) else (item,))
        ]

    def emit(self, inst: Inst) -> None:
        inst.tag = self.tag
        self._out.append(inst)
        self.length += 1
        check_length(self.length)

    def last(self) -> Inst | None:
        return self._out[-1] if isinstance(self._out[-1], Inst) else None

    def placeholder(self) -> list[Any]:
        """A place in the code that can be filled later."""
        self._code.append([])
        return self._code[-1]

    @contextmanager
    def scope(self, scope: Scope) -> Iterator[None]:
        self._scopes.append(scope)
        yield
        self._scopes.pop()

    def recall(self, key: Hashable) -> Any:
        for scope in reversed(self._scopes):
            if key in scope.known:
                return scope.known[key]
        return None

    def once(self, key: Hashable, make: Callable[[], Any], at_section_start: bool = False) -> Any:
        """What `make` emits and returns, which must not change: at most once in a scope, and
        outside any hot loop."""
        found = self.recall(key)
        if found is not None:
            return found
        scopes, out = self._scopes, self._out
        for depth, scope in reversed([*enumerate(scopes)]):
            if at_section_start and scope.start is not None:
                self._scopes, self._out = scopes[: depth + 1], scope.start
                break
            if scope.before is not None and not at_section_start:
                self._scopes, self._out = scopes[:depth], scope.before
                break
        found = self._scopes[-1].known[key] = make()
        self._scopes, self._out = scopes, out
        return found

    def salu(self, op: str, into: Reg | None, *sources: Operand) -> None:
        legal = [x % _WORD if isinstance(x, int) else x for x in sources]
        literals = [i for i, x in enumerate(legal) if isinstance(x, int) and x not in _INLINE]
        for i in literals[1:]:
            legal[i] = self.in_sgpr(legal[i])
        written = (into,) if into else ()
        defs = written if op in _KEEP_SCC else (*written, SCC)
        uses = tuple(x for x in legal if isinstance(x, Reg)) + (SCC,) * (op in _READ_SCC)
        self.emit(Inst(Kind.SALU, op, (*written, *legal), defs, uses))

    def valu(
        self, op: str, into: Reg, *sources: Operand, kind: Kind = Kind.VALU, suffix: str = ""
    ) -> Reg:
        if not all(map(_is_vgpr, sources)):
            sources = self._legal(op, sources)
        uses = tuple(x for x in sources if isinstance(x, Reg))
        self.emit(Inst(kind, self.isa.renamed.get(op, op), (into, *sources), (into,), uses, suffix))
        return into

    def move(self, into: Reg, source: Operand) -> None:
        """Copies any words to any file, except from lanes to a scalar."""
        for i in range(into.count):
            word = source >> 32 * i & _WORD - 1 if isinstance(source, int) else source[i]
            if word is into[i]:
                continue
            if into.file == "s":
                self.salu("s_mov_b32", into[i], word)
            elif into.file == "a":
                word = word if word in _INLINE else self.in_vgpr(word)
                self.valu("v_accvgpr_write_b32", into[i], word, kind=Kind.ACC_WRITE)
            elif isinstance(word, Reg) and word.file == "a":
                operands = (into[i], word)
                self.emit(Inst(Kind.ACC_READ, "v_accvgpr_read_b32", operands, (into[i],), (word,)))
            else:
                self.valu("v_mov_b32", into[i], word)

    def copy(self, file: str, source: Operand, words: int = 1) -> Reg:
        into = new(file, words if isinstance(source, int) else source.count)
        self.move(into, source)
        return into

    def in_vgpr(self, source: Operand, words: int = 1) -> Reg:
        if isinstance(source, Reg):
            if source.file == "v":
                return source
            if source.file == "a" or source.var.mutable:
                return self.copy("v", source)
        return self.once(("v", source, words), lambda: self.copy("v", source, words))

    def in_sgpr(self, source: Operand, words: int = 1) -> Reg:
        if isinstance(source, Reg):
            return source
        return self.once(("s", source, words), lambda: self.copy("s", source, words))

    def _legal(self, op: str, sources: Sequence[Operand]) -> tuple[Operand, ...]:
        """One instruction reads only so many scalars, and few forms have room for a literal."""
        if op in _COMMUTING and _is_vgpr(sources[0]):
            sources = sources[::-1]
        legal = list(sources)
        scalars: list[Operand] = []
        any_literal = self.isa.scalar_operands > 1
        for i in reversed(range(len(legal))):  # a select's mask comes last, and must stay scalar
            source = legal[i]
            if isinstance(source, int):
                source = legal[i] = source % _WORD
                if source in _INLINE:
                    continue
                short = i == 0 and op in _SHORT and all(map(_is_vgpr, legal[1:]))
                fits = short or (any_literal and not any(isinstance(x, int) for x in scalars))
                if not fits and len(scalars) < self.isa.scalar_operands:
                    source = legal[i] = self.in_sgpr(source)
            elif source.file != "s":
                legal[i] = self.in_vgpr(source)
                continue
            if source not in scalars and len(scalars) == self.isa.scalar_operands:
                legal[i] = self.in_vgpr(source)
            elif source not in scalars:
                scalars.append(source)
        return tuple(legal)


def _is_vgpr(source: Operand) -> bool:
    return isinstance(source, Reg) and source.file == "v"
