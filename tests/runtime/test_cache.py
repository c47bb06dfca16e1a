import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import rocroller as rr
from rocroller.driver import cache, saved

X = np.arange(64, dtype=np.float32)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ROCROLLER_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def generates(factor=2, **options):
    """Whether compiling and running a small kernel ran the generator."""
    with rr.trace.timers() as ranges:
        kernel = rr.compile(lambda x: x * factor, X, **{"arch": "gfx942"} | options)
    np.testing.assert_array_equal(kernel(X), X * factor)
    return "generate" in ranges


def test_the_key_is_the_command_solution_target_and_generator(monkeypatch):
    assert [generates(), generates(), generates(3)] == [True, False, True]
    assert generates(workgroup_size=64) and generates(arch="gfx90a") and generates(name="other")
    monkeypatch.setattr(cache, "_generator_hash", lambda: b"another version")
    assert generates()


def test_a_corrupt_entry_is_rebuilt(folder):
    generates()
    (entry,) = folder.glob("*.kernel")
    data = entry.read_bytes()
    generates(3)
    (other,) = set(folder.glob("*.kernel")) - {entry}
    for damaged in (b"", data[:-40], data[:1500] + b"\x55" + data[1501:], other.read_bytes()):
        entry.write_bytes(damaged)
        assert generates() and not generates()


def test_the_least_recently_used_go_first_and_other_files_stay(folder):
    folder.mkdir()
    old, newer = (folder / f"{digit * 40}.kernel" for digit in "01")
    notes, abandoned = folder / "notes.kernel", folder / ".rocroller-12ab.tmp"
    for age, path in enumerate((notes, abandoned, old, newer)):
        path.write_bytes(bytes(600_000))
        os.utime(path, (age, age))
    with rr.settings.override(cache_megabytes=1):
        assert generates() and not generates()
    assert [path.exists() for path in (notes, abandoned, old, newer)] == [True, False, False, True]


def test_the_limit_holds_and_the_folder_is_rarely_listed(folder, monkeypatch):
    kernel, _ = saved.loads((Path(__file__).parents[1] / "samples" / "kernel-1.co").read_bytes())
    listed, iterdir = [], Path.iterdir
    monkeypatch.setattr(Path, "iterdir", lambda path: listed.append(path) or iterdir(path))
    monkeypatch.setattr(saved, "dumps", lambda *_: bytes(2**20 // 100))
    with rr.settings.override(cache_megabytes=1), ThreadPoolExecutor(4) as threads:
        for first in range(0, 200, 4):
            if first == 60:
                (folder / ".bytes").write_text("damaged")
            keys = [f"{number:040x}" for number in range(first, first + 4)]
            list(threads.map(cache.store, keys, [kernel] * 4))
            assert min(first + 4, 90) <= len(list(folder.glob("*.kernel"))) <= 100
    assert len(listed) < 30


def test_a_cache_that_cannot_be_written_is_a_notice(folder, capsys):
    folder.write_text("a file, not a folder")
    assert generates() and generates()
    assert capsys.readouterr().err.count("set ROCROLLER_CACHE_DIR") == 1


def test_assembly_is_saved_even_for_a_cached_kernel(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    generates(arch="gfx90a:xnack+")
    monkeypatch.setenv("ROCROLLER_SAVE_ASSEMBLY", "1")
    generates(arch="gfx90a:xnack+")
    assert "s_endpgm" in (tmp_path / "kernel_gfx90a-xnack+.s").read_text()


def work(seed):
    rng = np.random.default_rng(seed)
    a, b = (rng.integers(-3, 4, (24, 24 + 8 * (seed % 3))).astype(np.float16) for _ in range(2))
    kernel = rr.compile(lambda a, b: rr.relu(a @ b.T) + seed % 2, a, b, arch="gfx942")
    np.testing.assert_array_equal(kernel(a, b), np.maximum(a @ b.T, 0) + seed % 2)
    np.testing.assert_array_equal(rr.matmul(a, b.T, arch="gfx90a"), a @ b.T)


def test_eight_threads_and_four_processes_at_once():
    processes = [subprocess.Popen([sys.executable, __file__, str(seed)]) for seed in range(4)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(work, range(8)))
    finally:
        sys.setswitchinterval(interval)
        codes = [process.wait() for process in processes]
    assert codes == [0] * 4


if __name__ == "__main__":
    work(int(sys.argv[1]))
