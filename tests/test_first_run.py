"""What a new owner types first, on machines whose GPU is the stand-in HIP."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from support.stand_in_hip import machine_library

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "shown"),
    [
        ("gfx942", ["MT128x256x16", "Setting HIP device", "Result: Correct"]),
        ("gfx1100", ["architecture: gfx1100", "Setting HIP device", "Result: Correct"]),
    ],
)
def test_the_demo_and_the_doctor(arch, shown, tmp_path):
    library = machine_library(tmp_path / "libamdhip64.so", arch)
    environment = os.environ | {"ROCROLLER_HIP_LIBRARY": str(library), "ROCROLLER_EMULATE": "0"}

    def output(*command):
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    # The Makefile runs in a folder of its own, with this Python as its installed .venv.
    (tmp_path / ".venv").symlink_to(sys.prefix)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    printed = output("make", "-f", ROOT / "Makefile", "-o", ".venv/installed", "demo")
    assert [words for words in shown if words not in printed] == []
    printed = output(sys.executable, "-m", "rocroller", "doctor")
    assert len(re.findall(f"correct at .* for {arch} on Stand-in", printed)) == 4


def test_nothing_sends_pip_to_an_index_for_this_project():
    """No index has it, and anyone could register the name."""
    named = re.compile(
        r"rocroller\[[\w,. -]+\]|pip3? install\b[^\n`]*[ '\"]rocroller(?![\w/])", re.I
    )
    paths = [*ROOT.glob("*.md"), ROOT / "Makefile", ROOT / "pyproject.toml", *ROOT.glob(".ci/*")]
    for folder in ("src", "docs", "examples", "benchmarks"):
        paths += [path for path in (ROOT / folder).rglob("*") if path.suffix in (".py", ".md")]
    assert [str(path) for path in paths if named.search(path.read_text())] == []
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert "rocroller" not in str([project["dependencies"], project["optional-dependencies"]])
