"""The tuner, its table and its lists of shapes."""

import ctypes
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from support.client import gemm, run
from support.stand_in_hip import SOURCES, compile_library

import rocroller as rr
from rocroller.api.dispatch import Dispatcher
from rocroller.errors import Error
from rocroller.runtime import tuning_table
from rocroller.tune import shapes

SAMPLE = Path(__file__).parents[1] / "samples" / "tuning-1.json"
TYPES = "--arch=gfx942 --hgemm --trans_A=T"
CLEAN = "M,N,K,dtype\n16,64,32,bf16\n4096,8,1,half\n"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ROCROLLER_EMULATE", "1")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    yield
    rr.settings.reset()


def read(text):
    Path("shapes.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return shapes.read("shapes.csv", {})


@pytest.mark.parametrize(
    "text",
    [
        b"\xef\xbb\xbf" + CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.encode("utf-16"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t").upper(),
        CLEAN.replace(",", ", "),
        "My shapes, 2026\n\n" + CLEAN.replace("\n", "\n,,,\n"),
        'k,"Layer",m,n,DType\n32,"q, k",16.0,64,BFloat16\n1,out,4096,8,fp16',
    ],
)
def test_a_csv_as_people_save_it(text):
    assert read(text) == read(CLEAN)
    assert str(read(text)[0]) == "16x64x32 NN bf16"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("16,64,32\n", "no header"),
        pytest.param("GemmTunableOp_" * 100_000, "not a CSV file", id="one long word"),
        pytest.param("M,N,K" + "".join(f",c{i}" for i in range(998)), "1,000 columns", id="wide"),
        ("rocblas-bench -f gemm --a_type u8", "sums cannot be uint8"),
        ("M,N,K\n", "0 shapes"),
        ("M,N,K\n1,2\n", "shapes.csv:2: K is missing"),
        ("M,N,K\n4,096,2,3\n", "shapes.csv:2: 4 cells"),
        ("M;N;K\n4.096;2;3\n", "m cannot be '4.096'"),
        ("M,N,K\n#DIV/0!,2,3\n", "m cannot be '#DIV/0!'"),
        ("M,N,K,m\n1,2,3,4\n", "twice"),
        ("M,N,K,Weight DType\n1,2,3,x\n", "weight dtype is 'x', but that column is unknown"),
        ("M,N,K,act\n1,2,3,none\n1,2,3,gelu\n", "shapes.csv:3: act is 'gelu'"),
        ("M,N,K,kind\n1,2,3,bf16\n", "kind is 'bf16', but that column is unknown"),
        ("M,N,K,dtype,arch\n1,2,3,float8_e4m3fn,gfx942\n", "encodes 8-bit floats as"),
    ],
)
def test_a_bad_csv_is_explained(text, words):
    with pytest.raises(Error, match=words):
        read(text)


def test_the_winner_is_stored_and_not_searched_again():
    first = run("tune --shape 24x64x512 --budget 4 -j 1", TYPES)
    assert "(modelled, uncalibrated)" in first.out and "checked, of 4 tried" in first.out, first.err
    (entry,) = tuning_table.in_use().values()
    assert repr(entry.solution) in first.out
    assert "1 shape(s) are in the table already" in run("tune --M 24 --N=64 -K 512 -j 1", TYPES).out
    assert run("tune --shape 24x64x512 --budget 1 -j 1 --again", TYPES).code == 0
    assert len(json.loads(tuning_table.path().read_text())["entries"]) == 1


def test_the_client_and_matmul_use_the_stored_table(monkeypatch):
    monkeypatch.setenv("ROCROLLER_TUNING_TABLE", str(SAMPLE))
    outcome = gemm("--M=24 --N=64 --K=512", TYPES)
    assert outcome.correct and "32x64x128" in outcome.out
    used, kernel_of = [], Dispatcher.kernel_of
    monkeypatch.setattr(Dispatcher, "kernel_of", lambda *a: used.append(kernel_of(*a)) or used[-1])
    x, w = np.ones((24, 512), np.float16), np.ones((64, 512), np.float16)
    assert (rr.matmul(x, w.T, arch="gfx942") == 512).all()
    assert (rr.matmul(w, x.T, arch="gfx942") == 512).all()
    assert [kernel.solution.tile for kernel in used] == [(32, 64, 128), (64, 32, 128)]


@pytest.mark.parametrize(
    "text", ["", "[]", '{"format": 2}', '{"format": 1, "entries": [{}]}', "[" * 10**5]
)
def test_a_damaged_table_is_refused_and_kept(text):
    Path("table.json").write_text(text)
    outcome = run("tune --shape 8x8x8 -o table.json", TYPES)
    assert outcome.code == 1 and "table.json" in outcome.err
    assert Path("table.json").read_text() == text


def start(*words):
    command = [
        sys.executable,
        "-m",
        "rocroller",
        "tune",
        *TYPES.split(),
        "-o",
        "table.json",
        *words,
    ]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def journalled(at_least, process):
    while process.poll() is None:
        lines = [
            line for p in Path().glob("*.partial/*") for line in p.read_text().split("\n") if line
        ]
        if len(lines) >= at_least:
            return lines
        time.sleep(0.02)
    pytest.fail("the tuner ended before it could be interrupted")


@pytest.mark.slow
def test_it_goes_on_after_a_kill():
    words = ("--shape=24x64x512", "--budget=24", "--jobs=2")
    with start(*words) as process:
        lines = journalled(3, process)
        process.kill()
    # A time that no candidate has shows that the journal's entry is used, and not timed again.
    (journal,) = Path().glob("*.partial/*")
    solution = next(fields for fields, time_ in map(json.loads, lines) if time_)
    journal.write_text(f'{journal.read_text()}\n{json.dumps([solution, 0.125])}\n[{{"cut')
    with start(*words) as process:
        assert "0.125 us" in process.stdout.read()
    assert not list(Path().glob("*.partial"))


@pytest.mark.slow
def test_a_cluster_that_loses_a_worker():
    distributed = pytest.importorskip("distributed", reason="needs the [cluster] extra")
    settings = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with distributed.LocalCluster(**settings) as cluster, distributed.Client(cluster) as client:
        victim = next(iter(client.run(os.getpid).values()))
        with start(
            "--shape=24x64x512", "--budget=24", "--cluster", cluster.scheduler_address
        ) as process:
            journalled(3, process)
            os.kill(victim, signal.SIGKILL)
            assert "of 24 tried" in process.stdout.read()
    assert process.returncode == 0 and len(tuning_table.read(Path("table.json"))) == 1


@pytest.mark.slow
def test_the_c_header_dispatches_on_shape():
    assert (
        run("tune --shape 16x64x4096 --shape 2048x2048x64 --budget 1 -j 1 --emit out", TYPES).code
        == 0
    )
    Path("out/caller.c").write_text(
        '#include "rocroller_gemm.h"\n'
        "int pick(int m, int n, int k) {\n"
        "    gemm_gfx942_TN_half_half_half_args args = {.m = m, .n = n, .k = k};\n"
        "    return gemm_gfx942_TN_half_half_half_pick(&args);\n}\n"
    )
    flags = (
        "-std=c99",
        "-Wall",
        "-Wextra",
        "-Werror",
        compile_library(SOURCES / "hip.c", Path("hip.so").resolve()),
    )
    pick = ctypes.CDLL(
        str(compile_library("out/caller.c", Path("caller.so").resolve(), *flags))
    ).pick
    assert [pick(8, 64, 8192), pick(4096, 1024, 128), pick(16, 64, 4095)] == [0, 1, 2]
    assert len(list(Path("out").glob("*.co"))) == 3


@pytest.mark.slow
def test_each_line_says_whether_the_model_is_calibrated_for_its_types():
    Path("shapes.csv").write_text("M,N,K,dtype\n32,32,32,bf16\n32,32,32,float")
    first, second, _ = run("tune shapes.csv --arch=gfx942 --budget 1 -j 1").out.splitlines()
    assert "us (modelled)," in first and "us (modelled, uncalibrated)," in second
    assert [entry.is_uncalibrated for entry in tuning_table.in_use().values()] == [False, True]
