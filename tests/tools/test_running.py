import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from support import foreign_aiter
from support.analysis import NASTY
from support.client import run
from support.foreign_clang import compile_c
from support.stand_in_hip import StandIn

import rocroller as rr
from rocroller import toolchain
from rocroller.client import kernels
from rocroller.runtime import devices, hip
from rocroller.tools.perf import codegen, results, suites
from rocroller.tools.perf.foreign_call import ForeignCall
from rocroller.tune import workers
from rocroller.tune.gemm import Gemm

TOKEN = "GEMM(M=256,N=256,K=256,hgemm=True,wgts='64x64x64',trans_A='T',arch='gfx942')"
NAIVE = """
__attribute__((amdgpu_kernel)) void naive(
    GLOBAL float *d, GLOBAL float *a, GLOBAL float *b, GLOBAL float *c,
    int m, int k, float alpha, float beta) {
  int i = __builtin_amdgcn_workgroup_id_x() * 64 + __builtin_amdgcn_workitem_id_x();
  int j = __builtin_amdgcn_workgroup_id_y();
  float sum = 0;
  for (int s = 0; s < k; s++) sum += a[i + s * m] * b[s + j * k];
  d[i + j * m] = alpha * sum + beta * c[i + j * m];
}
""".replace("GLOBAL", "__attribute__((address_space(1)))")
ARGS = ["D", "A", "B", "C", "lda", "K", "f32: alpha", "f32: beta"]


def only_run(folder="performance"):
    (path,) = Path(folder).iterdir()
    return path, results.read(path).results


def guidepost_suite(**changes):
    Path("naive.co").write_bytes(compile_c(NAIVE, "gfx942"))
    guidepost = {"code_object": "naive.co", "grid": ["M / 64", "N"], "block": 64, "args": ARGS}
    case = {"M": 128, "N": 8, "K": 16, "arch": "gfx942", "guidepost": guidepost | changes}
    Path("s.yaml").write_text(yaml.safe_dump({"suites": {"a": [case]}}))


def program(name, body):
    Path(name).write_text(f"#!/bin/sh\n{body}\n")
    Path(name).chmod(0o755)


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    library = StandIn(tmp_path)
    monkeypatch.delenv("ROCROLLER_EMULATE")
    monkeypatch.setattr(devices, "_found", {"cuda": "not looked for"})
    monkeypatch.setattr(hip, "_in_process", list)
    hip.library.cache_clear()
    with rr.settings.override(hip_library=library.path):
        yield library
    hip.library.cache_clear()


def test_a_run_with_a_guidepost():
    guidepost_suite(name=NASTY)
    outcome = run("perf run --suite s.yaml")
    folder, (ours, theirs) = only_run()
    assert outcome.code == 0 and f"the speed of {NASTY} (modelled)" in outcome.out
    assert re.fullmatch(r"\d{4}-\d\d-\d\d-(\w{7}|NO_COMMIT)-000", folder.name)
    assert (ours.kernel.how, ours.generation.how, theirs.kernel.how) == (
        "modelled",
        "measured",
        "modelled",
    )
    log = (folder / "gemm-000000.log").read_text().splitlines()
    assert [line.partition(":")[0] for line in log[:3]] == ["# env", "# command", "# token"]
    assert {"git-commit.txt", "machine-specs.txt", "timestamp.txt", "results.csv"} <= set(
        os.listdir(folder)
    )


@pytest.mark.parametrize(
    ("changes", "status", "cause"),
    [
        ({"args": [*ARGS[:-1], "f32: 0"]}, "wrong", "should be from"),
        ({"grid": [1, "N"]}, "wrong", "is nan"),
        ({"grid": ["M / 48"]}, "failed", "use ceil()"),
        ({"grid": ["open('x', 'w')"]}, "failed", "cannot work out"),
        ({"args": {0: "D", 4: "A"}}, "failed", "overlaps"),
        ({"code_object": "$NOT_SET/x.co"}, "skipped", "set NOT_SET"),
    ],
)
def test_a_guidepost_is_checked(changes, status, cause):
    guidepost_suite(**changes)
    outcome = run("perf run --suite s.yaml --filter guidepost")
    (result,) = only_run()[1]
    assert (result.status, outcome.code) == (
        status,
        status != "skipped",
    ) and cause in result.message


@pytest.mark.parametrize("key", ["code_object", "kernel", "grid", "block", "args", "dynamic_lds"])
def test_odd_recipes_are_refused(key):
    values, tensors = {"M": 64, "N": 1, "K": 1, "lda": 64, "alpha": 1, "beta": 0}, {}
    guidepost_suite()
    recipe = suites.load("s.yaml")[1].foreign
    odd = ["1/0", "9**9**9", "1e999", "-" * 190 + "1x", "a\0", {"a": 1}, ["ceil()"], [[[]]], -1]
    for value in odd:
        with pytest.raises(rr.Error):
            call = ForeignCall({**recipe, "args": [1], key: value})
            call.geometry(values), call.arguments(values, tensors)


def test_the_tuner_times_queued_launches_together(stand_in, monkeypatch):
    options = kernels.recipe({"arch": "gfx942", "M": 16, "N": 16, "K": 16}).options
    job = workers.Job(Gemm(options), rr.Solution(tile=(16, 16, 16), waves=(1, 1)))
    gpu, timed = devices.gpu("hip", 0), []
    time = gpu.time
    monkeypatch.setattr(gpu, "time", lambda *args: timed.append(time(*args)) or timed[-1])
    microseconds = workers.measured(job, workers.attempt(job, modelled=False), gpu)
    assert microseconds == pytest.approx(1000)  # the stand-in takes 1 ms a launch
    assert timed == pytest.approx([workers.BATCH / 1000] * workers.ROUNDS)


def test_a_guidepost_is_measured_on_a_gpu(stand_in):
    guidepost_suite()
    Path("s.yaml").write_text(
        Path("s.yaml").read_text() + "    rotating_buff_size: 0\n    num_outer: 1\n"
    )
    assert run("perf run --suite s.yaml --filter guidepost").code == 0
    (result,) = only_run()[1]
    assert (result.kernel.how, len(result.kernel.samples), len(stand_in.launches)) == (
        "measured",
        2,
        5,
    )


@pytest.mark.slow
@pytest.mark.skipif(not foreign_aiter.code_objects(), reason="needs ROCROLLER_AITER_DIR")
def test_aiters_guidepost():
    assert "the speed of AITER" in run("perf run --suite aiter_guidepost").out


@pytest.mark.slow
def test_failures_and_skips():
    cases = "[{wgts: 4096x4096x64}, {arch: gfx1201}, {kind: codegen, instCount: 500}]"
    Path("s.yaml").write_text(f"suites: {{a: {cases}}}")
    assert run("perf generate --suite s.yaml").code == 1
    assert [r.status for r in only_run()[1]] == ["ok", "failed", "skipped"]


def test_clocks_are_reset():
    guidepost_suite(code_object="missing.co")
    program("smi", 'echo "$@" >> calls')
    run("perf run --suite s.yaml --filter guidepost --pin_clocks --rocm_smi ./smi")
    assert re.findall(r"--\w+", Path("calls").read_text()) == [
        *("--setfan", "--setsclk", "--resetclocks", "--resetfans")
    ]


@pytest.mark.parametrize("workload", ["comments", "simple_mi", "complex_mi_with_coop"])
def test_the_stress_test_makes_real_code(workload):
    code = toolchain.assemble(codegen.assembly(workload, 600), codegen.ARCH)
    matrix = sum(each.text.startswith("v_mfma") for each in toolchain.disassemble(code))
    assert matrix == pytest.approx(0 if workload == "comments" else 300, abs=5)
    run("perf codegen --INST_COUNT=300 --num_runs=3 --yaml=codegen-0.yaml --instructions", workload)
    assert len(results.read(".").results[0].generation.samples) == 3


def test_profile_without_a_gpu():
    outcome = run("perf profile --token", TOKEN)
    assert "Emulated 16 of 16 workgroups" in outcome.out
    loaded = int(re.search(r"([\d,]+) bytes loaded", outcome.out)[1].replace(",", ""))
    assert loaded >= 2 * (2 * 64 * 256 + 64 * 64)
    assert (
        "rocroller.amd.asm.allocate.allocate"
        in Path("profiles/gemm-000000/generation.html").read_text()
    )


def test_profile_under_rocms_profiler(stand_in, monkeypatch, tmp_path):
    program("rocprof-compute", 'echo "$@"')
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "Measured with rocprof-compute" in run("perf profile --token", TOKEN).out
    assert re.match(
        r"profile -n \w+ -- .* gemm --M=256", Path("profiles/gemm-000000/profiler.log").read_text()
    )


@pytest.mark.slow
def test_autoperf_flags_only_planted_slowdowns(tmp_path):
    def git(*words):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        return subprocess.run(["git", *identity, *words], check=True, capture_output=True).stdout

    def plant(name, old, new):
        path = Path("src/rocroller", name)
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new, 1))

    def slower(*words):
        outcome = run("perf autoperf --fail-if-slower --clonedir ../out --token", TOKEN, *words)
        # Not "faster": a plant that leaves work out of the generator may well shorten it.
        found = re.findall(r"^slower .* (kernel|generation) ", outcome.out, re.M)
        assert outcome.code == 4 * bool(found), outcome
        last = r"the working tree" if "--current" in words else r"[0-9a-f]{7} \([\w ]+\)"
        assert re.search(rf"^{last} against [0-9a-f]{{7}} \([\w ]+\)$", outcome.out, re.M)
        return found

    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(rr.__file__).parent, "repository/src/rocroller", ignore=ignored)
    os.chdir("repository")
    git("init"), git("add", "."), git("commit", "-m", "First")
    git("commit", "--allow-empty", "-m", "The same")
    assert slower("HEAD~", "HEAD") == []

    plant("amd/operands.py", "solution.swizzle", "False")
    git("commit", "-am", "Bank conflicts")
    assert slower("HEAD~", "HEAD") == ["kernel"]

    # Many times a generation's own work, so that a busy machine cannot hide it.
    plant(
        "driver/backends.py",
        "    target = lookup",
        "    sum(len(str(i)) for i in range(5_000_000))\n    target = lookup",
    )
    before = git("status", "--porcelain", "--ignored"), git("diff")
    assert slower("--current") == ["generation"]
    assert (git("status", "--porcelain", "--ignored"), git("diff")) == before
    assert {path.name[:4] for path in (tmp_path / "out").iterdir()} == {"doc_"}
