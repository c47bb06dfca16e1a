"""Attention in the tuner and in rrperf."""

import json
from pathlib import Path

import pytest
from support.attention_calls import operands, paged
from support.client import run

import rocroller as rr
from rocroller.client.attention import AttentionShape
from rocroller.tools.perf import attention, cases, results, suites

SHAPE = "heads=2,kv_heads=1,queries=9,keys=21,head_size=32,dtype=f16,causal"
PAGED = "batch=2,heads=2,kv_heads=1,queries=3,keys=64,head_size=32,dtype=f16,page_size=16"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    rr.settings.reset()


@pytest.mark.slow
def test_the_library_uses_what_the_tuner_stores_for_just_that_problem():
    done = run(
        f"tune --attention {SHAPE} --attention {PAGED} --arch=gfx942 --budget 3 -j 1 -o t.json"
    )
    assert (
        done.code == 0
        and done.out.count("(modelled, uncalibrated)") == done.out.count("checked, of 3") == 2
    )
    table = json.loads(Path("t.json").read_text())
    for entry in table["entries"]:
        entry["solution"]["split_k"] = 7
    Path("t.json").write_text(json.dumps(table))
    rr.settings.set("tuning_table", "t.json")
    dense = rr.jit(lambda q, k, v, causal: rr.attention(q, k, v, causal))
    assert dense.kernel(*operands(), True).solution.split_k == 7
    assert dense.kernel(*operands(), False).solution.split_k != 7
    assert dense.kernel(*operands(heads=4), True).solution.split_k != 7
    pages = rr.jit(lambda *args: rr.paged_attention(*args))
    assert pages.kernel(*paged([1, 5], [40, 9])).solution.split_k == 7


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--attention length=9", "attention has no 'length'; give some of batch"),
        ("--attention keys=0", "keys cannot be"),
        ("--attention heads=3,kv_heads=2", "no multiple"),
        ("--attention head_size=12", "multiples of 8"),
        ("--attention fp8_cache", "give a page_size"),
        ("--attention page_size=16,causal=no", "always causal"),
        ("--attention batch=9999999,keys=9999999", "use smaller sizes"),
        ("--attention page_size=1048576", "page_size cannot be"),
        ("--attention batch=9999999,keys=256,page_size=16", "over 1,048,576 pages"),
        ("--attention keys=9 --hgemm", "is for GEMMs"),
        ("--attention keys=9 --emit out", "writes only GEMMs"),
    ],
)
def test_a_bad_shape_is_refused(words, message):
    done = run(f"tune -o t.json {words}")
    assert done.code and message in done.err


@pytest.mark.parametrize(
    ("heads", "kv_heads", "checked"), [(32, 8, (4, 1, 150)), (2**24, 1, (128, 1, 18))]
)
def test_the_emulator_checks_a_small_shape(heads, kv_heads, checked):
    shape = AttentionShape.of({"heads": heads, "kv_heads": kv_heads}).for_checking(True)
    assert (shape.heads, shape.kv_heads, shape.queries) == checked


def test_the_suite_has_prefill_and_decode():
    found = suites.load("attention")
    assert all(cases.from_token(case.token) == case for case in found)
    assert "attention bf16 1 of 1x32768x128, 32 heads on 8, causal, pages of 16" in cases.labels(
        found
    )


@pytest.mark.slow
def test_rrperf_runs_compares_and_profiles_a_case():
    case = "{kind: attention, heads: 2, keys: 100, head_size: 32, softcap: 2, window: 40}"
    Path("s.yaml").write_text(f"suites:\n  small: [{case}]")
    assert run("perf run --suite s.yaml --arch gfx950").code == 0
    (folder,) = Path("performance").iterdir()
    (result,) = results.read(folder).results
    assert (result.status, result.kernel.how, result.arch) == ("ok", "modelled", "gfx950")
    assert result.generation.median > 0
    for form in ("md", "html", "gemmdf"):
        assert run(f"perf compare {folder} {folder} --fail-if-slower --format {form}").code == 0
    assert "report.html" in run("perf profile --suite s.yaml").out


@pytest.mark.slow
def test_the_check_finds_a_kernel_that_computes_something_else():
    flags = {
        "heads": 2,
        "keys": 40,
        "queries": 3,
        "head_size": 32,
        "page_size": 16,
        "fp8_cache": True,
    }
    kernel = attention.generate(AttentionShape.of(flags))
    assert attention.verdict(AttentionShape.of(flags), kernel).correct
    assert not attention.verdict(AttentionShape.of(flags | {"softcap": 2}), kernel).correct
