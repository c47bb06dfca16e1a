"""Adding to a tuning table: beside other writers, after kills, and without reading it."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from rocroller import Error, Solution, files
from rocroller.runtime import tuning_table
from rocroller.tune.store import TuningStore

SAMPLE = Path(__file__).parents[1] / "samples" / "tuning-1.json"
OLD = tuning_table.read(SAMPLE)
KEY, ENTRY = next(iter(OLD.items()))


@pytest.fixture
def store(tmp_path):
    return TuningStore(Path(shutil.copy(SAMPLE, tmp_path / "table.json")))


def test_a_shape_is_added_without_reading_the_others(store, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(files, "read_bytes", None)
        store.finish(KEY._replace(m=1), ENTRY)
    assert tuning_table.read(store.path) == OLD | {KEY._replace(m=1): ENTRY}
    assert json.loads(store.path.read_text())["format"] == 1


def test_a_look_up_builds_only_the_solution_that_it_wants(store, monkeypatch):
    for m in range(1, 20):
        store.finish(KEY._replace(m=m), ENTRY)
    built, from_dict = [], Solution.from_dict
    monkeypatch.setattr(Solution, "from_dict", lambda data: built.append(data) or from_dict(data))
    assert store.entries()[KEY._replace(m=7)] == ENTRY and len(built) == 1


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: json.dumps(json.loads(text)).encode(),
        lambda text: json.dumps(json.loads(text), indent="\t", sort_keys=True).encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
    ],
)
def test_a_table_that_another_program_saved_is_added_to(store, edit):
    store.path.write_bytes(edit(SAMPLE.read_text()))
    for m in (1, 2):
        store.finish(KEY._replace(m=m), ENTRY)
    assert len(json.loads(store.path.read_text())["entries"]) == len(OLD) + 2


def test_a_kill_at_any_byte_loses_at_most_the_new_row(store):
    before, new, newer = SAMPLE.read_bytes(), KEY._replace(m=1), KEY._replace(m=2)
    store.finish(new, ENTRY)
    after = store.path.read_bytes()
    start = len(before) - len("\n]}\n")
    filled = before + b"\t" * (len(after) - start)
    for cut in range(start, len(after) + 1):
        store.path.write_bytes(after[:cut] + filled[cut:])
        kept = tuning_table.read(store.path)
        assert kept in (OLD, OLD | {new: ENTRY})
        store.finish(newer, ENTRY)
        assert len(json.loads(store.path.read_text())["entries"]) == len(kept) + 1


def test_a_table_that_was_copied_in_part_is_refused(store):
    store.path.write_bytes(SAMPLE.read_bytes()[:-3])
    with pytest.raises(Error, match="not valid JSON"):
        store.finish(KEY, ENTRY)


def test_writers_and_readers_at_once(store):
    def work(m):
        own = TuningStore(store.path)
        own.finish(KEY._replace(m=m), ENTRY)
        return own.entries()[KEY._replace(m=m)]

    with ThreadPoolExecutor(6) as threads:
        assert set(threads.map(work, range(100, 160))) == {ENTRY}
    assert len(store.entries()) == len(OLD) + 60


def test_the_latest_time_counts_unless_it_is_modelled_and_another_measured(store):
    for time, timing in ((1, "modelled"), (2, "measured"), (3, "measured"), (4, "modelled")):
        store.finish(KEY, ENTRY._replace(microseconds=time, timing=timing))
    assert store.entries()[KEY].microseconds == 3
    store.drop_replaced()
    assert [row["microseconds"] for row in json.loads(store.path.read_text())["entries"]] == [3]


def test_a_table_must_be_a_file():
    with open(SAMPLE) as opened, pytest.raises(Error, match="must be a plain file"):
        TuningStore(Path(f"/dev/fd/{opened.fileno()}"))
