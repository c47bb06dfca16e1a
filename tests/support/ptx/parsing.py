"""From a module's text to instructions, each with the function that runs it."""

import re
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

_MEANINGS = []
_OPERAND = re.compile(r"\[[^]]*]|\{[^}]*}|[^,\s][^,]*")
_STATEMENT = re.compile(r"(?:@(!?)(%\w+) )?(\S+) ?(.*)")
_DIRECTIVE = re.compile(
    r"\.version 8\.\d|\.target sm_90a|\.address_size 64|\.visible \.entry \w+\(|\)"
    r"|\.extern \.shared \.align 1024 \.b8 \$shared\[];|\.explicitcluster|\.minnctapersm \d+"
)


class Fault(Exception):
    """The kernel breaks a rule of PTX, or uses a part of it that is not simulated."""


def require(holds, rule):
    if not holds:
        raise Fault(rule)


class Address(NamedTuple):
    base: str | int
    offset: int = 0
    coordinates: tuple = ()


class Instruction(NamedTuple):
    """An operand is a name, an int, an Address, or a tuple of names and ints."""

    text: str
    opcode: str
    run: Callable
    modifiers: tuple
    operands: tuple
    guard: str | None
    is_negated: bool
    registers: frozenset


def instruction(pattern):
    """Registers a function of the warp, the pattern's groups and the operands.

    One that may have to wait is a generator, which yields the condition that it waits for.
    """

    def register(function):
        _MEANINGS.append((re.compile(pattern.replace(".", r"\.")), function))
        return function

    return register


class Kernel:
    def __init__(self, text):
        head, body = re.sub(r"//.*", "", text).split("\n{\n")
        self.parameters = {}  # name -> bytes
        self.block, self.cluster_size = None, 1
        self.register_types, self.labels, self.instructions = {}, {}, []
        for line in filter(None, map(str.strip, head.splitlines())):
            self._directive(line)
        for statement in body.rstrip().removesuffix("}").split(";"):
            self._statement(" ".join(statement.split()))

    def _directive(self, line):
        if found := re.fullmatch(r"\.param \.align 64 \.b8 (\w+)\[128],?", line):
            self.parameters[found[1]] = 128
        elif found := re.fullmatch(r"\.param \.b(32|64) (\w+),?", line):
            self.parameters[found[2]] = int(found[1]) // 8
        elif found := re.fullmatch(r"\.reqntid (\d+), (\d+), (\d+)", line):
            self.block = tuple(map(int, found.groups()))
        elif found := re.fullmatch(r"\.reqnctapercluster ([1-8]), 1, 1", line):
            self.cluster_size = int(found[1])
        else:
            require(_DIRECTIVE.fullmatch(line), f"unknown directive: {line}")

    def _statement(self, text):
        while label := re.match(r"(\w+): ", text):
            self.labels[label[1]], text = len(self.instructions), text[label.end() :]
        if found := re.fullmatch(r"\.reg \.(\w+) (%\w+)<(\d+)>", text):
            self.register_types |= {f"{found[2]}{i}": found[1] for i in range(int(found[3]))}
        elif text and text != '.pragma "nounroll"':
            negation, guard, opcode, rest = _STATEMENT.fullmatch(text).groups()
            operands, named = _operands(rest), frozenset(re.findall(r"%\w+", text))
            self.instructions.append(
                Instruction(text, opcode, *_meaning(opcode), operands, guard, bool(negation), named)
            )


@cache
def _meaning(opcode):
    for pattern, function in _MEANINGS:
        if found := pattern.fullmatch(opcode):
            return function, found.groups()
    raise Fault(f"unknown instruction: {opcode}")


def _operands(text):
    return tuple(_operand(each.strip()) for each in _OPERAND.findall(text))


def _operand(text):
    if text[0] == "{":
        return _operands(text[1:-1])
    if text[0] == "[":
        place, _, coordinates = text[1:-1].partition(",")
        base, _, offset = place.partition("+")
        return Address(_operand(base), int(offset or 0), *_operands(coordinates))
    return int(text, 0) if text[0] in "-0123456789" else text
