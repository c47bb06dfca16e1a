"""One benchmark: its flags, its printed form, and the command that runs it."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rocroller.client import attention
from rocroller.client import flag_readers as read
from rocroller.client import options as table
from rocroller.client.describe import input_types
from rocroller.client.options import DEFAULTS, FILES, OPTIONS
from rocroller.errors import Error

MAX_TOKEN = 10_000
WORKLOADS = ("comments", "simple_mi", "complex_mi_with_coop")
MAX_STRESS_INSTRUCTIONS = 200_000

# The original's name for each of the stress test's values, its flag, and its reader.
_CODEGEN = {
    "instCount": ("inst_count", read.whole(1, MAX_STRESS_INSTRUCTIONS)),
    "instructions": ("instructions", read.one_of(*WORKLOADS)),
    "numWarmUp": ("num_warmup", read.whole(0, 1000)),
    "numRuns": ("num_runs", read.whole(1, 1000)),
}
_TITLES = {"gemm": "GEMM", "codegen": "CodeGen", "guidepost": "Guidepost", "attention": "Attention"}
_ORDER = {
    name: at for at, name in enumerate(dict.fromkeys([*OPTIONS, *_CODEGEN, *attention.FLAGS]))
}


@dataclass(frozen=True)
class Case:
    """`kind` is gemm, attention, codegen or guidepost. `foreign` says how to launch the last."""

    kind: str
    flags: Mapping[str, Any]
    name: str = ""
    foreign: Mapping[str, Any] = field(default_factory=dict)

    @property
    def token(self) -> str:
        """What the case is known by, from one run to the next."""
        pairs = sorted(self.flags.items(), key=lambda pair: _ORDER[pair[0]])
        if self.kind == "guidepost":
            pairs.append(("name", self.name))
        return f"{_TITLES[self.kind]}({', '.join(f'{key}={value!r}' for key, value in pairs)})"

    @property
    def heading(self) -> str:
        return f"{self.name}: {self.problem}" if self.name else self.problem

    @property
    def words(self) -> list[str]:
        """The arguments of the `rocroller` command that runs it."""
        if self.kind == "codegen":
            return ["perf", "codegen", *(f"--{_CODEGEN[k][0]}={v}" for k, v in self.flags.items())]
        command = ["perf", "attention"] if self.kind == "attention" else ["gemm"]
        return [*command, *(f"--{key}={_spelled(value)}" for key, value in self.flags.items())]

    @property
    def problem(self) -> str:
        if self.kind == "codegen":
            return f"codegen {self.flags.get('instructions', 'simple_mi')}"
        if self.kind == "attention":
            return str(attention.AttentionShape.of(self.flags))
        options = {**DEFAULTS, **self.flags}
        return input_types(options) + " {trans_A}{trans_B} {M}x{N}x{K}".format(**options)


def checked(kind: str, flags: Mapping[Any, Any], origin: str) -> dict[str, Any]:
    """Flags in any spelling that the client takes, as plain values under their own names."""
    if kind == "attention":
        return attention.checked(flags, origin)
    found: dict[str, Any] = {}
    for key, value in flags.items():
        option = table.find(str(key))
        stress = next((name for name in _CODEGEN if name.lower() == str(key).lower()), None)
        try:
            if kind == "codegen" and stress:
                found[stress] = _CODEGEN[stress][1](value)
            elif kind != "codegen" and option and option.group != FILES:
                found |= table.assigned(option, value)
            else:
                raise Error(f"{origin}: a {kind} case has no {key!r:.60}; check its spelling")
        except ValueError as wanted:
            raise Error(f"{origin}: {key} cannot be {value!r:.60}; give {wanted}") from None
    plain = int | float | str | tuple
    return {k: v if isinstance(v, plain) else str(v) for k, v in found.items() if v != ()}


def from_token(token: str, origin: str = "--token") -> Case:
    """The inverse of `Case.token`. Nothing in it is evaluated."""
    kinds = {title.lower(): kind for kind, title in _TITLES.items()}
    try:
        call: Any = ast.parse(token.strip()[:MAX_TOKEN], mode="eval").body
        kind = kinds[call.func.id.lower().removesuffix("run")]
        flags = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
        if call.args:
            raise ValueError
    except (
        SyntaxError,
        ValueError,
        TypeError,
        AttributeError,
        KeyError,
        RecursionError,
        MemoryError,
    ):
        raise Error(f"{origin} needs the form that `rrperf ls` prints: GEMM(M=1024, …)") from None
    name = str(flags.pop("name", ""))
    return Case(kind, checked(kind, flags, origin), name)


def labels(cases: Sequence[Case]) -> list[str]:
    """A short text for each: its name and problem, then what tells it from others with those."""
    heads = [case.heading for case in cases]
    alike = defaultdict(list)
    for head, case in zip(heads, cases, strict=True):
        alike[head].append({**DEFAULTS, **case.flags})
    telling = {
        head: [key for key in _ORDER if len({flags.get(key) for flags in group}) > 1]
        for head, group in alike.items()
    }

    def label(head: str, flags: Mapping[str, Any]) -> str:
        return " ".join([head, *(f"{k}={_spelled(flags[k])}" for k in telling[head] if k in flags)])

    return [label(head, case.flags) for head, case in zip(heads, cases, strict=True)]


def _spelled(value: Any) -> str:
    return "x".join(map(str, value)) if isinstance(value, tuple) else str(value)
