from pathlib import Path

import pytest

from rocroller import Error
from rocroller.client import documents
from rocroller.command import Command, serialize
from rocroller.driver import saved
from rocroller.emulator import baseline
from rocroller.emulator.timing import measurements
from rocroller.formats import Format
from rocroller.runtime import tuning_file, tuning_table
from rocroller.target import overrides
from rocroller.tools.perf import results, suites

SAMPLES = Path(__file__).parents[1] / "samples"
THIRD = Format((lambda steps: [*steps, "1 to 2"], lambda steps: [*steps, "2 to 3"]))


@pytest.mark.parametrize(
    ("found", "steps"), [(1, ["1 to 2", "2 to 3"]), ("2", ["2 to 3"]), (3, [])]
)
def test_a_file_goes_through_each_later_migration_in_order(found, steps):
    assert THIRD.migrated([], found, "f") == steps


def test_a_newer_file_is_refused():
    with pytest.raises(Error, match="f has format 4, and this rocroller reads up to 3; upgrade"):
        THIRD.migrated([], 4, "f")


@pytest.mark.parametrize("found", [0, -1, 1.5, True, None, "one", [1], "9" * 5000])
def test_what_is_no_version_is_refused(found):
    with pytest.raises(Error, match="which is no version"):
        THIRD.migrated([], found, "f")


def _with(**changes):
    return lambda document: document | changes


def _renamed_output(document):
    (output,) = document["outputs"]
    arguments = [
        each | {"name": "new"} if each["name"] == output["name"] else each
        for each in document["arguments"]
    ]
    return document | {"arguments": arguments, "outputs": [output | {"name": "new"}]}


def _slower(document):
    return document | {"entries": [each | {"microseconds": 7} for each in document["entries"]]}


READERS = {  # the module, a made-up migration, and what shows its effect when the sample is read
    "kernel-1.co": (
        saved,
        _with(extra={"new": 7}),
        lambda path: saved.loads(path.read_bytes())[1] == {"new": 7},
    ),
    "command-1.yaml": (
        serialize,
        _renamed_output,
        lambda path: Command.from_yaml(path.read_text()).outputs[0][0].name == "new",
    ),
    "solution-1.yaml": (documents, _with(mac_m=96), lambda p: documents.read(p)["mac_m"] == 96),
    "problem-1.yaml": (documents, _with(M=7), lambda path: documents.read(path)["M"] == 7),
    "result-1.yaml": (documents, _with(M=7), lambda path: documents.read(path)["M"] == 7),
    "architectures-1.yaml": (
        overrides,
        _with(targets={"gfx942": {"compute_units": 7}}),
        lambda path: overrides.read(str(path))["gfx942"].compute_units == 7,
    ),
    "tuning-1.json": (
        tuning_file,
        _slower,
        lambda path: {entry.microseconds for entry in tuning_table.read(path).values()} == {7},
    ),
    "measurements-1.json": (
        measurements,
        _with(measurements=[]),
        lambda path: not measurements.read(path),
    ),
    "baseline-1.json": (baseline, _with(accepted=[]), lambda path: not baseline.read(path)),
    "suite-1.yaml": (
        suites,
        _with(suites={"new": [{"M": 7}]}),
        lambda path: [case.flags for case in suites.load(str(path))] == [{"M": 7}],
    ),
    "run-1": (
        results,
        _with(message="new"),
        lambda path: results.read(path).results[0].message == "new",
    ),
}


@pytest.mark.parametrize("sample", READERS)
def test_each_released_sample_would_pass_through_a_new_migration(sample, monkeypatch):
    module, migration, shows = READERS[sample]
    suites.names()  # the built-in suites are read once, and must not keep a made-up migration
    assert not shows(SAMPLES / sample)
    monkeypatch.setattr(module, "FORMAT", Format((*module.FORMAT.migrations, migration)))
    assert shows(SAMPLES / sample)


# These need PyTorch, and are tried in its folder of tests.
OF_PYTORCH = {
    "call-1.txt",
    "state-dict-1.safetensors",
    "pretrained-1",
    "module-1.pt",
    "export-1.pt2",
}


def test_every_first_sample_is_tried():
    first = {path.name for path in SAMPLES.iterdir() if path.stem.endswith("-1")}
    assert set(READERS) == first - OF_PYTORCH
