"""A fault of ours reaches the user as one line that says where it is."""

import click
import pytest

import rocroller as rr
from rocroller.cli.main import exit_code
from rocroller.driver import backends
from rocroller.errors import InternalError


def broken(*args):
    assert len(args) < 0


def test_a_failed_assertion_in_the_generator_is_an_error_and_no_refusal(monkeypatch):
    calls, x = [], rr.spec((64, 64), rr.f16)
    monkeypatch.setattr(backends, "generate", lambda *args: calls.append(args) or broken())
    where = r"internal check failed at .*test_errors.py:\d+ \(assert len\(args\) < 0\)"
    with rr.settings.override(cache=False), pytest.raises(InternalError, match=where):
        rr.compile(lambda x: x @ x.T, x, arch="gfx942")
    assert len(calls) == 1


def test_a_failed_assertion_in_a_command_is_one_line(capsys):
    assert exit_code(click.command()(broken), [], "tool") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("tool: error: internal check failed at ")
