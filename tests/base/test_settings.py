from pathlib import Path

import pytest

import rocroller as rr
from rocroller import logs, settings


@pytest.fixture(autouse=True)
def clean():
    yield
    settings.reset()


def test_code_beats_the_variable_which_beats_the_debug_bit(monkeypatch):
    assert (settings.get("save_assembly"), settings.get("log_console")) == (False, True)
    monkeypatch.setenv("ROCROLLER_DEBUG", "0x2")
    assert (settings.get("save_assembly"), settings.get("log_console")) == (True, False)
    monkeypatch.setenv("ROCROLLER_SAVE_ASSEMBLY", "False ")
    assert not settings.get("save_assembly")
    settings.set("ROCROLLER_SAVE_ASSEMBLY", True)
    with pytest.raises(KeyError), settings.override(save_assembly=0, log_level="debug"):
        assert (settings.get("save_assembly"), settings.get("log_level")) == (False, "Debug")
        raise KeyError
    assert (settings.get("save_assembly"), settings.get("log_level")) == (True, "None")
    settings.reset("save_assembly")
    assert not settings.get("save_assembly")


@pytest.mark.parametrize("name", ["DEBUG", "LOG_LEVEL", "RANDOM_SEED", "SCHEDULER", "ASSEMBLER"])
def test_a_bad_value_names_its_variable(name, monkeypatch):
    monkeypatch.setenv(f"ROCROLLER_{name}", "loud")
    with pytest.raises(rr.Error, match=f"ROCROLLER_{name} cannot be 'loud'; give "):
        settings.review()


def test_unknown_settings_are_refused_and_retired_ones_noticed(monkeypatch):
    with pytest.raises(rr.Error, match="no setting 'log_lvl'"):
        settings.set("log_lvl", 1)
    monkeypatch.setenv("ROCROLLER_SCHEDULER_WEIGHTS", "weights.yaml")
    assert settings.review() == [
        "ROCROLLER_SCHEDULER_WEIGHTS has no effect: the scheduler has no weights"
    ]


def test_break_on_throw_enters_the_debugger(monkeypatch):
    entered = []
    monkeypatch.setattr("sys.breakpointhook", lambda: entered.append(True))
    monkeypatch.setenv("ROCROLLER_DEBUG", "4")
    with pytest.raises(rr.Error):
        rr.spec(4, "no such type")
    assert entered == [True]


def test_the_scheduler_variable_reaches_the_solution(monkeypatch):
    monkeypatch.setenv("ROCROLLER_SCHEDULER", "roundrobin")
    kernel = rr.compile(lambda x: x @ x.T, rr.spec((32, 32), rr.f16), arch="gfx942")
    assert kernel.solution.scheduler == "RoundRobin"


def test_each_log_sink_has_its_level_and_the_file_starts_empty(tmp_path, capsys):
    (path := tmp_path / "rr.log").write_text("an older run\n")
    with settings.override(log_file=path, log_level="Debug", log_console_level="Info"):
        logs.debug("detail")
        logs.info("news")
        logs.write("trace", "noise")
    assert path.read_text() == "[rr/debug] detail\n[rr/info] news\n"
    assert capsys.readouterr().out == "[rr/info] news\n"


def test_every_variable_is_documented():
    page = (Path(__file__).parents[2] / "docs" / "settings.md").read_text()
    names = [*settings.SETTINGS, *settings.WITHOUT_EFFECT]
    assert [name for name in names if f"`{name.upper()}`" not in page] == []
