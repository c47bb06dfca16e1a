"""What users depend on: the public names, the saved format, and the examples."""

import inspect
import re
import runpy
import tomllib
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest

import rocroller as rr
from rocroller.cli.main import SUBCOMMANDS, subcommand
from rocroller.client.options import OPTIONS

ROOT = Path(__file__).parents[2]
SNAPSHOT = Path(__file__).with_name("surface.txt")


def public_names():
    for name in (*rr.__all__, "emulator"):
        value = getattr(rr, name)
        yield name, value
        if inspect.ismodule(value):
            yield from ((f"{name}.{each}", getattr(value, each)) for each in value.__all__)
        elif value in (rr.Kernel, rr.ForeignKernel, rr.Launch, rr.Scaled, rr.Value):
            for member, item in vars(value).items():
                if (member == "__call__" or member[0] != "_") and not isinstance(item, bool | None):
                    yield f"{name}.{member}", item


def members():
    """Of the other classes, just those that docs/api.md promises."""
    found = {
        rr.Command: "to_yaml from_yaml",
        rr.Solution: "choose",
        rr.emulator.Report: "check",
        type(rr.jit(abs)): "__call__ precompile kernel",
    }
    for owner, names in found.items():
        yield from ((f"{owner.__name__}.{name}", getattr(owner, name)) for name in names.split())


def fields():
    for name in ("Solution", *(f"emulator.{each}" for each in rr.emulator.__all__)):
        value = attrgetter(name)(rr)
        own = getattr(value, "__dataclass_fields__", None) or getattr(value, "_fields", ())
        yield from (f"{name}[{i}]: {field}" for i, field in enumerate(own) if field[0] != "_")


def flags(command, path):
    for name, inner in getattr(command, "commands", {}).items():
        yield from flags(inner, f"{path} {name}")
    named = (x for each in command.params for x in (*each.opts, *each.secondary_opts))
    yield from (f"{path} {flag}" for flag in named if flag[0] == "-")


def surface():
    lines = [*fields(), *map(rr.settings.variable, rr.settings.SETTINGS)]
    lines += [line for name in SUBCOMMANDS for line in flags(subcommand(name), f"rocroller {name}")]
    lines += [
        f"rocroller gemm --{x}" for each in OPTIONS.values() for x in (each.name, *each.aliases)
    ]
    for name, value in (*public_names(), *members()):
        if inspect.isroutine(value) and callable(value):
            signature = inspect.signature(value)
            bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
            name += str(inspect.Signature(bare))
        lines.append(name)
    return "\n".join(sorted(lines)) + "\n"


def test_the_public_names_are_those_of_the_snapshot():
    assert surface() == SNAPSHOT.read_text(), f"if that is meant, run `python {__file__}`"


def test_all_of_release_1_is_still_there():
    """A function may have gained parameters, but none has moved or gone."""

    def parameters(text):
        by_position, _, by_name = re.sub(r"=[^,]*", "", text.removesuffix(")")).partition("*")
        return re.findall(r"\w+", by_position), {*re.findall(r"\w+", by_name)}

    now = dict(line.partition("(")[::2] for line in surface().splitlines())
    for line in SNAPSHOT.with_name("surface-1.txt").read_text().splitlines():
        name, _, old = line.partition("(")
        (places, names), (new_places, new_names) = parameters(old), parameters(now[name])
        assert new_places[: len(places)] == places and names <= new_names, name


def test_public_names_are_documented():
    page = (ROOT / "docs" / "api.md").read_text()
    scripts = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
    samples = [path.name for path in (ROOT / "tests" / "samples").iterdir()]
    names = [*rr.__all__, *rr.emulator.__all__, *SUBCOMMANDS, *scripts, *samples]
    assert [name for name in names if f"`{name}" not in page] == []
    assert [name for name, value in public_names() if callable(value) and not value.__doc__] == []


def test_the_stored_kernel_still_loads_and_runs():
    kernel = rr.load(ROOT / "tests" / "samples" / "kernel-1.co")
    x = np.arange(24, dtype=np.float32).reshape(3, 8)
    np.testing.assert_array_equal(kernel(2.0, x, x[0]), 2 * x + x[0])


def test_the_stored_kernel_with_formulas_still_computes_and_checks_them():
    kernel, x = rr.load(ROOT / "tests" / "samples" / "kernel-2.co"), np.ones((5, 8), np.float32)
    np.testing.assert_allclose(kernel(x, 4), 0.25 + 8**0.5, rtol=1e-6)
    assert "x.shape[1] to be 8" in kernel.why_not(x[:, :4], 4)


# Triton takes seconds to start, so its example is among the emulator's slow tests.
EXAMPLES = [path for path in sorted(ROOT.glob("examples/*.py")) if "triton" not in path.stem]


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_examples_check_their_own_results(path, capsys):
    if "import torch" in path.read_text():
        pytest.importorskip("torch")
    runpy.run_path(str(path), run_name="__main__")
    assert " matches " in capsys.readouterr().out


if __name__ == "__main__":
    SNAPSHOT.write_text(surface())
