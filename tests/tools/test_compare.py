import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support.analysis import NASTY, damaged, is_clean
from support.client import run

from rocroller.tools.perf import comparison, results, tables
from rocroller.tools.perf.cases import Case

SAMPLE = Path(__file__).parents[1] / "samples" / "run-1"
NOISE = np.random.default_rng(0).normal(1, 0.02, (2, 10))


def make(name, kernel=(1000,), modelled=True, generation=NOISE[0], calls=1000, label="", **more):
    """A run of one case. Without `calls` it is as the original's rrperf leaves one."""
    Path(name).mkdir()
    stem = Path(name, "gemm-000000")
    result = {"client": "GEMMv00", "M": 64, "kernelExecute": [round(x) for x in kernel]}
    result |= {"kernelGenerate": 5, **more, **({"timing": "modelled"} if modelled else {})}
    stem.with_suffix(".yaml").write_text(json.dumps(result))
    Path(name, "suite.txt").write_text(label)
    if calls:
        samples = [x * 1e7 for x in generation]
        results.record(stem, Case("gemm", {"M": 64}, label), generation=samples, calls=calls)
    return results.read(name)


def verdicts(before, after):
    return [
        change.verdict for change in comparison.changes(make("a", **before), make("b", **after))
    ]


MEASURED = {"kernel": NOISE[0] * 1e6, "modelled": False}


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ({}, {"generation": NOISE[1]}, ["same", "same"]),
        ({}, {"kernel": [1005]}, ["same", "same"]),
        ({}, {"kernel": [1020]}, ["slower", "same"]),
        ({}, {"kernel": [900]}, ["faster", "same"]),
        (MEASURED, MEASURED | {"kernel": NOISE[1] * 1e6}, ["same", "same"]),
        (MEASURED, MEASURED | {"kernel": NOISE[1] * 1.1e6}, ["slower", "same"]),
        (MEASURED, {}, ["not comparable", "same"]),
        ({}, {"generation": NOISE[1] * 1.8}, ["same", "noise"]),  # a busy machine
        ({}, {"generation": NOISE[1] * 1.3, "calls": 1200}, ["same", "slower"]),
        ({}, {"generation": NOISE[1] * 1.02, "calls": 1200}, ["same", "same"]),
        ({}, {"generation": NOISE[1] * 4}, ["same", "slower"]),
        ({}, {"correct": False}, ["wrong"]),
        (
            MEASURED | {"calls": 0},
            MEASURED | {"kernel": NOISE[1] * 5e5},
            ["faster", "not comparable"],
        ),
        ({"calls": 0}, {"calls": 0, "M": 65}, ["not run", "new"]),
    ],
)
def test_verdicts(before, after, expected):
    assert verdicts(before, after) == expected


def test_moods_test_is_scipys():
    stats, random = pytest.importorskip("scipy.stats"), np.random.default_rng(1)
    for _ in range(30):
        a, b = (random.integers(0, 9, random.integers(4, 30)) + shift for shift in (0, 2))
        assert comparison.mood_test(a, b) == pytest.approx(stats.median_test(a, b).pvalue)


@pytest.mark.parametrize("form", ["md", "html", "email_html", "console", "gemmdf"])
def test_formats(form):
    make("a"), make("b", [1250])
    outcome = run("perf compare a b --fail-if-slower --format", form)
    assert outcome.code == 4 and "-25.0" in outcome.out and "modelled" in outcome.out
    assert ("<svg" in outcome.out) == (form == "html")


def test_each_plot_flag_changes_the_page():
    make("a", **MEASURED), make("b", **MEASURED)
    flags = "--normalize --y_zero --plot_median --plot_min --exclude_boxplot --group_results"
    options = ["", *flags.split(), "--x_value=commit"]
    assert len({run("perf compare a b --format html", flag).out for flag in options}) == len(
        options
    )


@pytest.mark.parametrize(("second", "axis"), [("1234567", "commit"), ("abcdef0", "timestamp")])
def test_plots_name_commits_if_they_differ(second, axis):
    for name, commit in (("a", "abcdef0"), ("b", second)):
        make(name)
        Path(name, "git-commit.txt").write_text(commit * 5)
    page = run("perf compare a b --format html").out
    assert f">{axis}<" in page and (f">{second}<" in page) == (axis == "commit")


def test_names_stay_text_in_csv_and_markdown():
    first, _ = make("a", label=NASTY), make("b", label=NASTY)
    _, row = csv.reader(io.StringIO(tables.results_csv(first.results, NASTY)))
    assert row[0] == f"'{NASTY}" and row[1].startswith(f"'{NASTY}: float")
    lines = run("perf compare a b").out.splitlines()
    assert not any("<" in line for line in lines)
    assert {line.count("|") for line in lines} == {0, len(tables.CHANGE_HEAD) + 1}


@pytest.mark.slow
def test_names_stay_text_in_a_browser(visit):
    make("a", label=NASTY), make("b", label=NASTY)
    run("perf compare a b --format html -o c.html --group_results")
    page = visit("c.html")
    assert NASTY in page.inner_text("h2") and NASTY in page.inner_text("table")
    assert page.locator("script, img").count() == 0 < page.locator("svg circle").count()


def test_analyze_puts_the_fastest_mapping_first():
    Path("sweep").mkdir()
    for size, time in ((1, 30), (2, 10), (3, 20)):
        text = f"workgroupMapping: [0, {size}]\nkernelExecute: [{time}]"
        Path(f"sweep/gemm-00000{size}.yaml").write_text(text)
    assert run("perf analyze sweep").out == "0, 2, 10.0\n0, 3, 20.0\n0, 1, 30.0\n"


def test_the_stored_run():
    (result,) = results.read(SAMPLE).results
    assert (result.status, result.case.problem) == ("ok", "half NN 256x256x256")
    assert (result.kernel.how, len(result.generation.samples)) == ("modelled", 5)


@pytest.mark.parametrize("name", ["gemm-000000.json", "gemm-000000.yaml", "timestamp.txt"])
def test_damaged_runs_get_one_line(name):
    shutil.copytree(SAMPLE, "b")
    for data in damaged((SAMPLE / name).read_bytes(), 80):
        Path("b", name).write_bytes(data)
        assert is_clean(run("perf compare --format html", SAMPLE, "b")), data


def run_of(name, statuses, finished=True, kernel="kernelExecute: [1000]\ntiming: modelled"):
    """A run as `rrperf run` leaves one, with a case for each M in `statuses`."""
    Path(name).mkdir()
    Path(name, "machine-specs.txt").write_text("timing model: abc")
    for number, (m, status) in enumerate(statuses.items()):
        stem = Path(name, f"gemm-{number:06}")
        if status == "ok":
            stem.with_suffix(".yaml").write_text(f"M: {m}\n{kernel}")
        results.record(stem, Case("gemm", {"M": m}), status=status)
    if finished:
        Path(name, results.SUMMARY).touch()


THREE = {"statuses": {1: "ok", 2: "ok", 3: "ok"}}
KILLED = {"statuses": {1: "ok"}, "finished": False}


@pytest.mark.parametrize(
    ("before", "after", "reason"),
    [
        (THREE, THREE, ""),
        ({"statuses": {1: "ok", 2: "failed"}}, THREE, ""),
        ({"statuses": {1: "ok", 2: "skipped"}}, {"statuses": {1: "ok", 2: "skipped"}}, ""),
        (THREE, KILLED, "The run b did not finish"),
        (KILLED, KILLED, "The run b did not finish"),
        (KILLED, THREE, "The run a did not finish"),
        (THREE, {"statuses": {1: "ok"}}, "not run"),
        (THREE, {"statuses": {1: "ok", 2: "ok", 3: "skipped"}}, "now skipped"),
        (THREE, {"statuses": {1: "ok", 2: "ok", 3: "wrong"}}, "wrong"),
        (THREE, {"statuses": {1: "ok", 2: "ok", 3: "ok", 4: "failed"}}, "failed"),
        (THREE, THREE | {"kernel": ""}, "not timed"),
        (THREE, THREE | {"kernel": "kernelExecute: [1000]"}, "not comparable"),
        ({"statuses": {1: "skipped"}}, {"statuses": {1: "skipped"}}, "no time that can be"),
        (THREE, {"statuses": {4: "ok"}}, "no time that can be"),
    ],
)
def test_the_gate_passes_only_what_was_compared(before, after, reason):
    run_of("a", **before), run_of("b", **after)
    outcome = run("perf compare a b --fail-if-slower")
    assert outcome.code == (4 if reason else 0) and reason in outcome.err
    assert run("perf compare a b --format html").code == 0
