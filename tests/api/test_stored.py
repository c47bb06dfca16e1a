"""What release 2 stored still opens, and still computes the same.

The files in tests/samples/release-2 never change. Running this file writes only missing ones.
"""

import copy
import random
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import yaml
from support import bad_records
from support.bad_calls import outcome
from support.ptx import simulated_hopper

import rocroller as rr
from rocroller.client import documents
from rocroller.errors import InternalError
from rocroller.runtime import Launch, tuning_table
from rocroller.runtime.view import host_view
from rocroller.target import overrides
from rocroller.tools.perf import results, suites

FOLDER = Path(__file__).parents[1] / "samples" / "release-2"


def normal(*shape, dtype=np.float16):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def norm_and_quantize(x, weight):
    return rr.quantize(rr.rms_norm(x, weight), rr.fp8, block=(1, 128))


def rotate(x, table, positions):
    first, second, cos = x[:, :8], x[:, 8:], table[positions]
    return rr.concatenate([first * cos - second, second * cos + first], -1)


def adapted(x, w, t, b):
    return x @ w.T + t @ b.T


def experts(x, ids, w, offsets):
    return rr.grouped_matmul(x[ids], w.mT, offsets)


def decode(q, k, v, table, lengths, sinks):
    def capped(s, b, h, i, j):
        return 5 * rr.tanh(s / 5)

    return rr.paged_attention(q, k, v, table, lengths, window=20, score=capped, sinks=sinks)


def int4_with_zeros():
    numbers = np.random.default_rng(0)
    codes, zeros = numbers.integers(0, 256, (16, 64), np.uint8), np.full((16, 2), 7, np.uint8)
    scales, order = abs(normal(16, 2)) / 64, numbers.permutation(128).astype(np.int32)
    return rr.scaled(codes, scales, rr.u4, block=(1, 64), zeros=zeros, order=order)


def fp8_blocks(rows, height):
    return rr.quantize(normal(rows, 256), rr.fp8, block=(height, 128))


def pages():
    cache = normal(2, 3, 16, 1, 16)
    return normal(1, 2, 16), *cache, np.int32([[2, 0]]), np.int32([27]), np.float32([0.5, -1])


CASES = {  # the function, its arguments and its chip
    "rows": (norm_and_quantize, lambda: (normal(3, 256), normal(256)), "gfx950"),
    "pieces": (rotate, lambda: (normal(3, 16), normal(5, 8), np.int64([4, 0, 2])), "gfx1201"),
    "int4": (lambda x, w: x @ w.T, lambda: (normal(3, 128), int4_with_zeros()), "gfx942"),
    "blocks": (lambda x, w: x @ w.T, lambda: (fp8_blocks(3, 1), fp8_blocks(16, 128)), "gfx1250"),
    "two-depths": (
        adapted,
        lambda: (normal(3, 32), normal(16, 32), normal(3, 16), normal(16, 16)),
        "gfx1100",
    ),
    "groups": (
        experts,
        lambda: (normal(3, 64), np.int32([2, 0, 1, 2]), normal(2, 16, 64), np.int32([1, 4])),
        "sm_90a",
    ),
    "pages": (decode, pages, "sm_90a"),
}


def compiled(name):
    function, arguments, arch = CASES[name]
    return rr.compile(function, *arguments(), arch=arch)


def values(result):
    return (result.dequantize() if isinstance(result, rr.Scaled) else result).astype(np.float64)


@pytest.mark.parametrize("name", CASES)
def test_a_stored_kernel_gives_its_stored_result(name):
    kernel = rr.load(FOLDER / f"{name}.co")
    with simulated_hopper() if kernel.arch == "sm_90a" else nullcontext():
        result = kernel(*CASES[name][1]())
    np.testing.assert_allclose(values(result), np.load(FOLDER / f"{name}.npy"), 2e-3, 2e-3)


@pytest.mark.parametrize("name", CASES)
def test_a_stored_command_is_that_of_its_kernel(name):
    command = rr.Command.from_yaml((FOLDER / f"{name}.yaml").read_text())
    assert command == rr.load(FOLDER / f"{name}.co").command
    assert rr.Command.from_yaml(command.to_yaml()) == command


def test_the_stored_tuning_table_serves_attention():
    q = rr.spec((1, 2, 64, 32), rr.bf16)
    entries = tuning_table.read(FOLDER / "tuning.json").values()
    assert [entry.solution.tile for entry in entries] == [(64, 64, 1), (16, 16, 256)]
    command = rr.compile(lambda q: rr.attention(q, q, q, True, window=16), q, arch="gfx942").command
    with rr.settings.override(tuning_table=FOLDER / "tuning.json"):
        sizes = {"b": 1, "h": 2, "kv": 2, "i": 64, "j": 64}
        assert tuning_table.tuned(command, "gfx942", sizes).nontemporal_a


def test_the_other_stored_files_open():
    solution = documents.read(FOLDER / "solution.yaml")
    assert solution["tensor2LDS_B"] and solution["zeroType_A"] == "uint8"
    chip = overrides.read(str(FOLDER / "architectures.yaml"))["gfx1030"]
    assert chip.multiplies(rr.f16) and not chip.has_matrix_unit
    attention, weights = suites.load(str(FOLDER / "suite.yaml"))
    assert attention.flags["page_size"] == 16 and weights.flags["type_B"] == "uint4"
    (result,) = results.read(FOLDER / "run").results
    assert result.status == "ok" and result.case.flags["softcap"] == 30


def edited(data, pick):
    """With one part dropped, or replaced by another of its type or by something absurd."""
    places, pending = [], [data]
    for parent in pending:
        for key in parent if isinstance(parent, dict) else range(len(parent)):
            places.append((parent, key))
            pending += [parent[key]] if isinstance(parent[key], dict | list) else []
    parent, key = pick.choice(places)
    alike = [its[at] for its, at in places if type(its[at]) is type(parent[key])]
    absurd = [None, -1, 0, 1, 3, 2**31, 2**70, "", "x", [], {}, 1.5, True, "f64", "u4", "i64"]
    if pick.random() < 0.1:
        del parent[key]
    else:
        parent[key] = copy.deepcopy(pick.choice(alike if pick.random() < 0.6 else absurd))
    return data


def outcome_of_an_edit(name, seed):
    pick = random.Random(seed)
    text = yaml.safe_dump(edited(yaml.safe_load((FOLDER / f"{name}.yaml").read_text()), pick))
    try:
        rr.compile(rr.Command.from_yaml(text), arch=pick.choice([CASES[name][2], "gfx950"]))
    except InternalError:
        raise
    except rr.Error:
        return "refused"
    return "compiled"


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_any_edit_of_a_command_compiles_or_is_refused(name):
    assert {outcome_of_an_edit(name, seed) for seed in range(25)} == {"refused", "compiled"}


def stays_inside_the_arrays(launch, *_):
    """In place of the launch, which would read a GPU's copy of each array by these views."""
    for view in launch._views.values():
        whole = host_view(view.owner)
        assert 0 <= view.address - whole.address <= whole.span - view.span or not view.span
    assert len(launch.args) == len(launch._launcher.contract.arguments)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_any_edit_of_a_saved_record_keeps_the_host_safe(name, tmp_path, monkeypatch):
    monkeypatch.setattr(Launch, "_emulate", stays_inside_the_arrays)
    data, args, pick = (FOLDER / f"{name}.co").read_bytes(), CASES[name][1](), random.Random(name)
    record, found = bad_records.record_of(data) | {"assembly": ""}, set()
    for part in ("extra", "extra", "contract") * 40:
        path = (part, *pick.choice(list(bad_records.paths(record[part]))))
        value = pick.choice((*bad_records.ABSURD, bad_records.DROPPED))
        edited = bad_records.with_record(data, bad_records.with_value(record, path, value))
        (tmp_path / "edited.co").write_bytes(edited)
        found.add(outcome(lambda: rr.load(tmp_path / "edited.co")(*args)))
        assert found <= {"accepted", "refused"}, (path, value)
    assert len(found) == 2


def write_sample(name):
    kernel = compiled(name)
    kernel.save(FOLDER / f"{name}.co")
    (FOLDER / f"{name}.yaml").write_text(kernel.command.to_yaml())
    with simulated_hopper() if kernel.arch == "sm_90a" else nullcontext():
        np.save(FOLDER / f"{name}.npy", values(kernel(*CASES[name][1]())))


if __name__ == "__main__":
    for each in CASES:
        if not (FOLDER / f"{each}.co").exists():
            write_sample(each)
