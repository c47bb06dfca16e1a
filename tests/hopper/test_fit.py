"""The chooser's rates, against the times that `benchmarks/fit_hopper_chooser.py` stored."""

import importlib
from pathlib import Path

import pytest

from rocroller.choose.hopper.rates import FITTED


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("fit_hopper_chooser")


def test_the_stored_times_are_written_as_they_were_read(script, tmp_path):
    copy = tmp_path / "times.csv"
    script.chooser_fit.write_times(copy, script.read_times(script.TIMES), script.COLUMN)
    assert copy.read_text() == script.TIMES.read_text()


@pytest.mark.slow
def test_the_stored_rates_are_the_fit_of_the_stored_times(script):
    """After a change to the cost model, run `benchmarks/fit_hopper_chooser.py fit --write`."""
    pytest.importorskip("scipy")
    rates = script.fitted(script.read_times(script.TIMES))
    assert rates._asdict() == pytest.approx(FITTED._asdict(), rel=0.01)  # the third figure


@pytest.mark.slow
def test_the_rates_for_groups_are_the_fit_of_their_times(script):
    """After a change to the cost model, run the same command with --groups."""
    pytest.importorskip("scipy")
    rates = script.fitted(script.read_times(script.GROUP_TIMES, groups=True))
    assert rates._asdict() == pytest.approx(FITTED._asdict(), rel=0.01)
