from pathlib import Path

import pytest
from support.analysis import Word, damaged, is_clean
from support.client import run

import rocroller as rr
from rocroller.client import arguments, kernels
from rocroller.tools.perf import cases, suites

SAMPLE = Path(__file__).parents[1] / "samples" / "suite-1.yaml"


def test_the_stored_suite():
    found = suites.load(f"{SAMPLE}:layers")
    assert cases.labels(found) == [
        "up: half TN 16x8192x2048",
        "up: half TN 256x8192x2048",
        "float NN 3072x4096x4096 mac_m=64 mac_k=64",
        "float NN 3072x4096x4096 mac_m=128 mac_k=16",
    ]
    assert [case.kind for case in suites.load(str(SAMPLE))][4:] == ["gemm", "guidepost", "codegen"]


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("f8gemm_16x16x128_f8f6f4_NT", 2),
        ("F16GEMM_32x32x16_fp16_tt", 1),
        ("fp4_target_d2lds_mi16x16x128_pf4x1_both", 2),
        ("fp4_target_d2lds_mi32x32x64_pf2x1_wgm", 1),
        ("fp4_target_sweep_wgms", 98),
        ("hgemm_gfx120X", 84),
    ],
)
def test_the_originals_names(name, count):
    assert len(suites.load(name)) == count


def test_tokens_and_command_lines_say_the_same():
    for case in [*suites.load("all"), *suites.load("fp4_kernels_wgm")]:
        assert cases.from_token(case.token) == case
        if case.kind == "gemm":
            assert arguments.parse(case.words[1:]).given == case.flags


def test_a_token_of_the_original():
    token = "GEMM(mac_m=64, workgroupMapping=(-1, -1), scale_A='None', streamK=False, numWarmUp=1)"
    assert "--streamK=False --num_warmup=1" in run("perf ls --token", Word(token)).out


@pytest.mark.parametrize(
    "token",
    [
        "GEMM(M=open('x','w'))",
        "open('x','w')",
        "GEMM(asm='x')",
        "GEMM(**{})",
        "(" * 9999,
        "GEMM(1)",
    ],
)
def test_a_token_runs_and_writes_nothing(token):
    assert run("perf ls --token", Word(token)).code == 1 and not Path("x").exists()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("suites: {a: [b], b: [a]}", "comes from itself"),
        ("suites: {a: [{M: big}]}", "m cannot be 'big'"),
        ("suites: {a: [{Mm: 1}]}", "has no 'mm'"),
        ("suites: {a: [sgem]}", "did you mean sgemm"),
        ("suites: {a: [tensile_guidepost]}", "name its code object"),
        ("suites: {a: [{kind: attention, guidepost: {}}]}", "only a gemm case"),
        ("format: 2\nsuites: {}", "has format 2"),
        ("suites: {a: &x [*x]}", "aliases"),
        ("suites: {{a: [{{M: {0}, N: {0}, K: {0}}}]}}".format([*range(999)]), "over 10,000 cases"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_suites(text, cause):
    Path("s.yaml").write_text(text)
    with pytest.raises(rr.Error, match=cause):
        suites.load("s.yaml")


def test_damaged_suites_get_one_line():
    for data in damaged(SAMPLE.read_bytes(), 300):
        Path("s.yaml").write_bytes(data)
        assert is_clean(run("perf ls --suite s.yaml")), data


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "all",
        "headline",
        "quantised",
        "unit",
        "fp4_kernels",
        "f16gemm",
        "gemm_f8f6f4_different_macrotiles",
    ],
)
def test_the_suites_generate(name):
    for case in suites.load(name):
        if case.kind == "gemm":
            assert kernels.generate(
                kernels.recipe(arguments.parse(case.words[1:]).given)
            ).code_object
