"""The names that programs and stored graphs rely on, beside those of `tests/api/surface.txt`."""

import inspect
from pathlib import Path

import pytest

import rocroller as rr

torch = pytest.importorskip("torch")

from rocroller.torch import compiler, registering  # noqa: E402

SNAPSHOT = Path(__file__).with_name("surface.txt")
OPERATORS = ("attention", "call", "call_into", "gradients")


def line_of(name, value):
    if not callable(value):
        return name
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(value).parameters.values()]
    return f"{name}{inspect.Signature(bare)}"


def surface():
    lines = [line_of(f"nn.{name}", getattr(rr.nn, name)) for name in rr.nn.__all__]
    for cls in (rr.nn.Linear, rr.nn.ScaledModule):
        ours = [base for base in cls.__mro__ if base.__module__.startswith("rocroller")]
        members = {name for base in ours for name in vars(base) if name[0] != "_"}
        lines += [line_of(f"nn.{cls.__name__}.{name}", getattr(cls, name)) for name in members]
    private = [name for name in vars(rr.nn) if name[0] == "_" and not name.endswith("__")]
    lines += [line_of(f"pickled: nn.{name}", getattr(rr.nn, name)) for name in private]
    lines += [f"operator: {getattr(torch.ops.rocroller, x).default._schema}" for x in OPERATORS]
    lines += [line_of("back end: rocroller", compiler.backend)]
    lines += [f"back end mode: {mode}" for mode in compiler.MODES]
    lines += [f"back end option: {option}" for option in compiler.OPTIONS]
    lines += [f"transformers' attn_implementation and quant_method: {registering.NAME}"]
    return "\n".join(sorted(lines)) + "\n"


def test_the_names_are_those_of_the_snapshot():
    assert surface() == SNAPSHOT.read_text(), f"if that is meant, run `python {__file__}`"
    registered = [x for x in torch._C._dispatch_get_all_op_names() if x.startswith("rocroller::")]
    assert sorted(registered) == [f"rocroller::{name}" for name in OPERATORS]


@pytest.mark.parametrize(
    "given",
    [
        {"mode": ["default"]},
        {"mode": "max-autotune"},
        {"options": "arch"},
        {"options": {1: 2, "tile": 3}},
        {"options": {"arch": 950}},
        {"options": {"mode": None}},
    ],
    ids=str,
)
def test_the_back_end_refuses_what_it_does_not_know(given):
    with pytest.raises(rr.Error):
        compiler.backend(None, [], **given)


if __name__ == "__main__":
    SNAPSHOT.write_text(surface())
