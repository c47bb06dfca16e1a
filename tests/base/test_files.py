"""Outputs are whole or absent, and inputs are read as they were meant."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.client import gemm

from rocroller import Error, files, settings

SET = {"k.s": "new", "k.co": b"new", "k.yaml": "new"}


@pytest.fixture(autouse=True)
def old_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in SET:
        Path(name).write_text("old")


def contents():
    return {path.name: path.read_text() for path in Path().iterdir() if path.is_file()}


def fail_once(monkeypatch, method, call, failure):
    real, calls = getattr(Path, method), iter(range(1, 100))

    def failing(*args):
        result = real(*args)
        if next(calls) == call:
            raise failure
        return result

    monkeypatch.setattr(Path, method, failing)


@pytest.mark.parametrize("call", [1, 3])
@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_set_that_cannot_be_written_leaves_the_old_one(monkeypatch, call, failure):
    fail_once(monkeypatch, "write_bytes", call, failure)
    with pytest.raises((Error, KeyboardInterrupt)):
        files.write_all(SET)
    assert contents() == dict.fromkeys(SET, "old")


def test_a_set_is_finished_once_a_part_is_in_place(monkeypatch):
    fail_once(monkeypatch, "replace", 1, KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        files.write_all(SET)
    assert contents() == dict.fromkeys(SET, "new")


def test_the_client_writes_all_of_a_kernels_files_or_none():
    outcome = gemm("generate --M=16 --N=16 --asm k.s --co missing/k.co")
    assert outcome.code == 1 and "cannot write missing/k.co" in outcome.err
    assert contents() == dict.fromkeys(SET, "old")


def test_links_and_permissions_stay():
    Path("link").symlink_to("k.s")
    Path("k.s").chmod(0o640)
    files.write("link", "new")
    assert Path("link").is_symlink() and Path("k.s").read_text() == "new"
    assert os.stat("k.s").st_mode & 0o777 == 0o640


@pytest.mark.parametrize("mode", ["a", "w"])
@pytest.mark.parametrize("name", ["/dev/fd/{}", "/proc/self/fd/{}", "link"])
def test_a_file_that_the_shell_opened_is_added_to(name, mode):
    with open("k.s", mode, buffering=1) as log:
        Path("link").symlink_to(f"/dev/fd/{log.fileno()}")
        log.write("before\n")
        files.write(name.format(log.fileno()), "ours\n")
        log.write("after\n")
    assert Path("k.s").read_text() == {"a": "old", "w": ""}[mode] + "before\nours\nafter\n"


def test_standard_output_is_added_to_a_log():
    command = [sys.executable, "-m", "rocroller", "gemm", "exampleProblem", "/dev/stdout"]
    with open("k.s", "a") as log:
        subprocess.run(command, stdout=log, check=True)
    text = Path("k.s").read_text()
    assert text.startswith("old---\nM: 3072\n") and text.endswith("\n...\n")


def test_assembly_and_the_log_are_added_to_an_open_file():
    with open("k.s", "a") as opened:
        name = f"/dev/fd/{opened.fileno()}"
        with settings.override(log_file=name):
            assert gemm("generate --M=16 --N=16 --asm", name).code == 0
    text = Path("k.s").read_text()
    assert text.startswith("old[rr/") and "s_endpgm" in text


def test_a_pipe_gets_nothing_of_a_set_that_fails():
    reader, writer = os.pipe()
    with pytest.raises(Error, match="missing"):
        files.write_all({f"/dev/fd/{writer}": "lost", "missing/k.co": "new"})
    files.write(f"/dev/fd/{writer}", "sent")
    os.close(writer)
    with open(reader) as pipe:
        assert pipe.read() == "sent"


@pytest.mark.parametrize("path", ["k.s", "/dev/zero"])
def test_a_file_over_the_limit_is_refused(path):
    assert files.read_bytes("k.s", limit=3) == b"old"
    with pytest.raises(Error, match="over the limit"):
        files.read_bytes(path, limit=2)


def test_yaml_numbers_are_decimal():
    assert files.parse_yaml("[064, 0x40, -64, 1:04]", "it") == [64, 64, -64, "1:04"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a: 1\nb: 2\na: 3", "line 3 repeats the key a"),
        ("a: !!bool x", "does not fit"),
        ("a: !!timestamp x", "does not fit"),
        ("a: !!map 1", "not valid"),
        ("a:\n\tb: 1", "at line 2"),
    ],
)
def test_bad_yaml_is_explained(text, words):
    with pytest.raises(Error, match=words):
        files.parse_yaml(text, "it")
