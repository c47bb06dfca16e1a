"""In 2 GiB and 10 seconds, absurd input is refused and ordinary work is done."""

import os
import resource
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(64))
FILES = {
    "bomb.yaml": BOMB,
    "deep.yaml": "a: " + "[" * 10**6,
    "base60.yaml": "mac_m: 1" + ":1" * 10**6,
    "deep.json": "[" * 10**6,
    "many.csv": "M,N,K\n" + "".join(f"{m},1,1\n" for m in range(1, 10**6)),
}
LIBRARY = """
import sys, rocroller as rr
x = rr.spec((64, 64), rr.f32)
def deep(x):
    for _ in range(10_000):
        x = x * x + x
    return x
def long(x):
    y = x @ x
    for _ in range(400):
        y = 1 / y
    return y
odd_bytes = rr.spec((4096, 4097), rr.i8)
by_the_byte = {"tile": (128, 128, 2048), "waves": (1, 1), "prefetch": 8}
by_the_byte |= {"load_a": "registers", "load_b": "registers"}
steps = "".join(f"- {{op: add, type: f32, of: [{i}, {i}]}}\\n" for i in range(10_000))
deep_yaml = '''format: 1
arguments:
- {name: x, type: f32, axes: n, unit: n, align: 4}
- {name: y, type: f32, axes: n, unit: n, align: 4}
outputs: [{name: y, value: 10000}]
operations:
- {op: load, type: f32, source: x}
''' + steps
try:
    STATEMENT
except rr.Error as error:
    sys.exit(f"error: {error}")
"""


def capped(folder, *words):
    """CPU seconds are what is limited, so that a busy machine does not fail the test."""

    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))
        resource.setrlimit(resource.RLIMIT_CPU, (10, 10))

    for name, text in FILES.items():
        (folder / name).write_text(text)
    return subprocess.run(
        [sys.executable, *words],
        cwd=folder,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "ROCROLLER_EMULATE": "1"},
        preexec_fn=cap,
        capture_output=True,
        text=True,
        timeout=120,
    )


def assert_refused(done, words):
    assert done.returncode in (1, 109) and "Traceback" not in done.stderr, done.stderr
    assert words in done.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("gemm --M=2000000000 --N=2000000000 --K=2000000000", "limit"),
        ("gemm --M=99999999999999999999", "--M cannot be"),
        ("gemm --M=64 --N=64 --K=64 --batch=2000000000", "limit"),
        ("gemm --M=100000 --N=100000 --K=64", "memory"),
        ("gemm --wgts=65536x65536x65536", "limit"),
        ("gemm --wgts=64x64x65536 --lds=D", "limit"),
        ("gemm --auto --wgts=4096x4096x4096", "limit"),
        ("gemm generate --config bomb.yaml", "aliases"),
        ("gemm generate --config deep.yaml", "nesting"),
        ("gemm generate --config base60.yaml", "mac_m cannot be"),
        ("gemm generate --config /dev/zero", "limit"),
        ("tune --shape 2000000000x2000000000x2000000000 -j 1 -o t.json", "limit"),
        ("tune --shape 64x64x64 -o deep.json", "damaged"),
        ("tune many.csv", "over 100,000 shapes"),
    ],
)
def test_a_command_is_refused(tmp_path, line, words):
    assert_refused(capped(tmp_path, "-m", "rocroller", *line.split()), words)


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("rr.compile(deep, x)", "deep"),
        ("rr.Command.from_yaml(deep_yaml)", "deep"),
        ("rr.Command.from_yaml(open('bomb.yaml').read())", "aliases"),
        ("rr.compile(lambda a: a @ a, x, solution={'tile': (8192, 8192, 8192)})", "limit"),
        ("rr.compile(long, x, solution={'tile': (256, 256, 16)})", "200000 instructions"),
        ("rr.compile(long, x, solution={'tile': (256, 256, 16)}, backend='rocdl')", "200000"),
        ("rr.compile(lambda a: a @ a.T, odd_bytes, solution=by_the_byte)", "1024 VGPRs"),
        ("rr.spec((2**70, 2**70), rr.f32)", "cannot be"),
    ],
)
def test_a_call_is_refused(tmp_path, statement, words):
    assert_refused(capped(tmp_path, "-c", LIBRARY.replace("STATEMENT", statement)), words)


def test_the_default_gemm_runs(tmp_path):
    done = capped(tmp_path, "-m", "rocroller", "gemm")
    assert done.returncode == 0 and "Result: Correct" in done.stdout, done.stderr
