"""Settings: `ROCROLLER_*` environment variables, which code can override.

A setting's name is its variable's, without the prefix and in any letter case. The value is the
first of: what `set` or `override` gave, its variable, its bit of `ROCROLLER_DEBUG`, its default.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from rocroller.errors import Error, when_raised

__all__ = ["get", "override", "reset", "set"]

LOG_LEVELS = ("None", "Critical", "Error", "Warning", "Terse", "Info", "Verbose", "Debug", "Trace")


def _flag(value: Any) -> bool:
    return str(value).lower() not in ("0", "false", "no", "off")


def _count(value: Any) -> int:
    text = str(value).lower()
    with suppress(ValueError):
        if (number := int(text, 16 if text.startswith("0x") else 10)) >= 0:
            return number
    raise ValueError("a whole number that is not negative")


def _one_of(*choices: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        for choice in choices:
            if choice.lower() == str(value).lower():
                return choice
        raise ValueError(f"one of {', '.join(choices)}")

    return parse


class Setting(NamedTuple):
    """`parse` turns a variable's text into the value, or raises ValueError(what it wants)."""

    parse: Callable[[Any], Any]
    default: Any
    meaning: str
    debug_bit: int = 0


_level = _one_of(*LOG_LEVELS)
_scheduler = _one_of("Priority", "Sequential", "RoundRobin", "Cooperative", "Random")

SETTINGS = {
    "debug": Setting(_count, None, "bits: 1 LOG_CONSOLE, 2 SAVE_ASSEMBLY, 4 BREAK_ON_THROW"),
    "log_console": Setting(_flag, True, "log to standard output", debug_bit=1),
    "log_file": Setting(str, "", "log to this file, which is truncated first"),
    "log_level": Setting(_level, "None", "the most detailed level logged; None acts as Info"),
    "log_console_level": Setting(_level, "None", "LOG_LEVEL for standard output alone"),
    "log_file_level": Setting(_level, "None", "LOG_LEVEL for the file alone"),
    "log_graphs": Setting(_flag, True, "at Debug, log the kernel's graph after each pass"),
    "log_graphs_with_mapper": Setting(_flag, False, "in logged graphs, link operations to data"),
    "save_assembly": Setting(_flag, False, "write each generated kernel's assembly", debug_bit=2),
    "assembly_file": Setting(str, "", "where to write it, instead of <kernel>_<arch>.s"),
    "serialize_kernel_graph": Setting(_flag, False, "embed the graph in the metadata, as YAML"),
    "serialize_kernel_graph_dot": Setting(_flag, None, "the same as DOT; follows SAVE_ASSEMBLY"),
    "kernel_analysis": Setting(_flag, False, "write register liveness to <assembly file>.live"),
    "enforce_graph_constraints": Setting(_flag, False, "check each kernel between the passes"),
    "break_on_throw": Setting(_flag, False, "enter the debugger at each error", debug_bit=4),
    "architecture_file": Setting(str, "", "YAML or msgpack that overrides the target records"),
    "scheduler": Setting(_scheduler, None, "the scheduler of Solutions that the library chooses"),
    "random_seed": Setting(_count, None, "the seed of the Random scheduler"),
    "assembler": Setting(
        _one_of("InProcess", "Subprocess"), "InProcess", "the bundled LLVM, or the installed one"
    ),
    "debug_assembler_path": Setting(str, "", "assemble with this clang or llvm-mc"),
    "cache": Setting(_flag, True, "keep compiled kernels on disk"),
    "cache_dir": Setting(str, "", "where, instead of ~/.cache/rocroller"),
    "cache_megabytes": Setting(_count, 1024, "the size past which the least used kernels go"),
    "tuning_table": Setting(str, "", "the table to use, instead of ~/.local/share/rocroller's"),
    "batch_invariant": Setting(_flag, False, "give a row the same bits in any batch"),
    "allow_xf32": Setting(_flag, False, "on gfx942, cut f32 factors to 10 bits of mantissa"),
    "emulate": Setting(_flag, False, "run NumPy arrays on the emulator even if there is a GPU"),
    "hip_library": Setting(str, "", "load this libamdhip64, unless one is in the process"),
    "roctx": Setting(_flag, False, "send ranges to roctx"),
    "nvtx": Setting(_flag, False, "send ranges to NVTX"),
    "trace_file": Setting(str, "", "write ranges to this file, for Perfetto or chrome://tracing"),
}

# The original's variables that mean nothing here, and why.
WITHOUT_EFFECT = {
    "scheduler_cost": "the scheduler works by deadlines, not by costs",
    "scheduler_weights": "the scheduler has no weights",
    "set_f8mode": "each FP8 encoding is its own type, and the chip says which it takes",
    "ignore_out_of_registers": "a kernel that does not fit cannot be assembled",
    "allow_unknown_instructions": "LLVM's assembler judges each instruction",
    "audit_control_tracers": "there are no control tracers; the emulator checks kernels",
    "build_dir": "there is no build; the client is part of the package",
}

_overrides: dict[str, Any] = {}
listeners: list[Callable[[], None]] = []  # called after each change made in code


def variable(name: str) -> str:
    return "ROCROLLER_" + name.upper()


def get(name: str) -> Any:
    """The present value of a setting."""
    name = _known(name)
    setting = SETTINGS[name]
    if name in _overrides:
        return _overrides[name]
    if text := os.environ.get(variable(name), "").strip():
        return _parsed(name, text)
    if setting.debug_bit and (bits := _debug_bits()) is not None:
        return bool(bits & setting.debug_bit)
    return setting.default


def set(name: str, value: Any) -> None:
    """Give a setting a value for the whole process, whatever its variable says."""
    name = _known(name)
    _replace(_overrides | {name: _parsed(name, value)})


def reset(name: str | None = None) -> None:
    """Undo `set`, for one setting or for all."""
    dropped = _known(name) if name else None
    _replace({key: value for key, value in _overrides.items() if dropped not in (key, None)})


@contextmanager
def override(**values: Any) -> Iterator[None]:
    """`set` these for the length of a `with` block."""
    changes = {_known(name): _parsed(_known(name), value) for name, value in values.items()}
    before = {name: _overrides[name] for name in changes if name in _overrides}
    _replace(_overrides | changes)
    try:
        yield
    finally:
        _replace({name: v for name, v in _overrides.items() if name not in changes} | before)


def review() -> list[str]:
    """Refuse any variable with a bad value. Returns a notice for each that has no effect."""
    for name in SETTINGS:
        get(name)
    given = [name for name in WITHOUT_EFFECT if variable(name) in os.environ]
    return [f"{variable(name)} has no effect: {WITHOUT_EFFECT[name]}" for name in given]


def _known(name: str) -> str:
    key = str(name).lower().removeprefix("rocroller_")
    if key in SETTINGS:
        return key
    if key in WITHOUT_EFFECT:
        raise Error(f"the setting {key} has no effect here: {WITHOUT_EFFECT[key]}; leave it out")
    raise Error(f"no setting {name!r}; use one of {', '.join(SETTINGS)}")


def _parsed(name: str, value: Any) -> Any:
    try:
        return SETTINGS[name].default if value is None else SETTINGS[name].parse(value)
    except ValueError as wanted:
        raise Error(f"{variable(name)} cannot be {value!r:.60}; give {wanted}") from None


def _debug_bits() -> int | None:
    # Making an Error reads break_on_throw, so this must not raise one. `review` reports bad bits.
    with suppress(ValueError):
        return _count(_overrides.get("debug", os.environ.get(variable("debug"), "").strip()))
    return None


def _replace(overrides: dict[str, Any]) -> None:
    global _overrides
    _overrides = overrides
    for listener in listeners:
        listener()


def _break_if_asked() -> None:
    if get("break_on_throw"):
        breakpoint()  # one frame up, twice, is the raise


when_raised.append(_break_if_asked)
