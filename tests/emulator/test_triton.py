"""Users' Triton kernels, launched by Triton itself inside `emulator.run_triton`."""

import re
import runpy
from pathlib import Path

import pytest
from support.triton_versions import need_triton_for

from rocroller import Error, emulator
from rocroller.cli import main

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")
tl = triton.language
pytestmark = pytest.mark.slow

CHIPS = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201", "gfx1250")


@pytest.fixture(autouse=True, scope="module")
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        yield


def lines(report):
    return {(finding.kind, finding.line.text) for finding in report.findings}


@triton.jit
def scale(x, n, by, BLOCK: tl.constexpr, IS_WHOLE: tl.constexpr = False):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if IS_WHOLE:
        tl.store(x + i, by * tl.load(x + i))
    else:
        tl.store(x + i, by * tl.load(x + i, i < n), i < n)


def blocks(meta):
    return (triton.cdiv(meta["n"], meta["BLOCK"]),)


def test_the_example_names_the_lines_of_its_planted_faults(capsys):
    path = Path(__file__).parents[2] / "examples" / "check_triton.py"
    runpy.run_path(str(path))
    printed, text = capsys.readouterr().out, path.read_text().split("\n")
    for kind, remark in (("bounds", "# no mask"), ("global-race", "# a race")):
        (number,) = (number for number, line in enumerate(text, 1) if remark in line)
        assert f"check_triton.py:{number}: {kind}: " in printed
    assert "byte 4000 of x, which has 4000" in printed


def test_arguments_are_specialised_as_on_a_gpu():
    x = torch.ones(1025)
    with emulator.run_triton(" GFX950") as report:
        aligned = scale[blocks](x, 1024, 2.0, BLOCK=512, num_warps=2)
        shifted = scale[blocks](x[1:], n=1023, by=1, BLOCK=512, num_warps=2)
        scale[(0,)](x, 1024, 2.0, BLOCK=512, num_warps=2)
    assert ["store_dwordx4" in each.asm["amdgcn"] for each in (aligned, shifted)] == [True, False]
    assert x.tolist() == [2] * 1024 + [1] and report.workgroups == 4 and not report.findings


@triton.jit
def put(y, value: tl.bfloat16):
    tl.store(y, value.to(tl.float32))


def test_a_bf16_scalar_is_cut_short_as_by_tritons_launcher():
    y = torch.zeros(1)
    with emulator.run_triton():
        put[(1,)](y, 1 + 0.75 / 128)
    assert y.item() == 1


def test_launch_hooks_are_called(monkeypatch):
    calls, y = [], torch.zeros(1)
    for hook in ("launch_enter_hook", "launch_exit_hook"):
        monkeypatch.setattr(
            triton.knobs.runtime, hook, lambda its: calls.append((its.get()["name"], y.item()))
        )
    with emulator.run_triton():
        compiled = put[(1,)](y, 2.0)
        with pytest.raises(Error, match="takes 2 arguments"):
            compiled[1, 1, 1](y)
    assert calls == [("put", 0), ("put", 2)]


def test_every_config_is_checked_on_the_same_inputs():
    configs = [triton.Config({"BLOCK": size}, num_warps=1) for size in (64, 128)]
    guess = triton.heuristics({"IS_WHOLE": lambda args: args["n"] % 64 == 0})
    tuned, x = triton.autotune(configs, key=["n"])(guess(scale)), torch.ones(192)
    with emulator.run_triton() as report:
        tuned[blocks](x, 192, 3.0)
    assert (x == 3).all() and not tuned.cache and tuned.best_config is configs[0]
    assert lines(report) == {("bounds", "tl.store(x + i, by * tl.load(x + i))")}


@triton.jit
def attend(q, k, v, out, n, D: tl.constexpr, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK >= 32)
    i, d = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, D)
    queries = tl.load(q + i[:, None] * D + d, i[:, None] < n, 0)
    top, total = tl.full([BLOCK], -1e30, tl.float32), tl.zeros([BLOCK], tl.float32)
    mixed = tl.zeros([BLOCK, D], tl.float32)
    for start in range(0, n, BLOCK):
        j = start + tl.arange(0, BLOCK)
        keys = tl.load(k + j * D + d[:, None], j < n, 0)
        scores = tl.where(j <= i[:, None], tl.dot(queries, keys) * D**-0.5, -1e30)
        new = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new[:, None]), tl.exp(top - new)
        values = tl.load(v + j[:, None] * D + d, j[:, None] < n, 0)
        mixed = mixed * fade[:, None] + tl.dot(weights.to(tl.float16), values)
        top, total = new, total * fade + tl.sum(weights, 1)
    tl.store(out + i[:, None] * D + d, mixed / total[:, None], i[:, None] < n)


@pytest.mark.parametrize("arch", CHIPS)
def test_attention_passing_over_a_config_that_does_not_compile(arch):
    need_triton_for(arch)
    tuned = triton.autotune([triton.Config({"BLOCK": size}) for size in (16, 32)], ["n"])(attend)
    q, k, v = torch.randn(3, 75, 32, generator=torch.Generator().manual_seed(0)).half()
    out = torch.empty(75, 32)
    with emulator.run_triton(arch) as report:
        tuned[blocks](q, k, v, out, 75, D=32)
    report.check()
    expected = torch.nn.functional.scaled_dot_product_attention(
        q[None].float(), k[None].float(), v[None].float(), is_causal=True
    )
    torch.testing.assert_close(out, expected[0], atol=3e-3, rtol=0)


@triton.jit
def add_atomically(total, x, N: tl.constexpr, STEP: tl.constexpr):
    i = tl.arange(0, N)
    tl.atomic_add(total + i * STEP, tl.load(x + tl.program_id(0) * N + i))


@pytest.mark.parametrize("arch", CHIPS)
@pytest.mark.parametrize("step", [1, 3])
def test_atomic_adds_of_halves_do_not_race(arch, step):
    x, total = torch.arange(5 * 128).remainder(7).half(), torch.zeros(128 * step).half()
    with emulator.run_triton(arch) as report:
        add_atomically[(5,)](total, x, 128, step)
    report.check()
    assert torch.equal(total[::step], x.view(5, 128).sum(0))


@triton.jit
def copy_groups(sources, targets, sizes, BLOCK: tl.constexpr):
    group, i = tl.program_id(0), tl.arange(0, BLOCK)
    source = tl.load(sources + group).to(tl.pointer_type(tl.float32))
    target = tl.load(targets + group).to(tl.pointer_type(tl.float32))
    inside = i < tl.load(sizes + group)
    tl.store(target + i, tl.load(source + i, inside), inside)


def test_tables_of_pointers_reach_their_tensors():
    sources, targets = [torch.rand(40), torch.rand(50)], [torch.zeros(40), torch.zeros(49)]
    tables = [torch.tensor([each.data_ptr() for each in group]) for group in (sources, targets)]
    with emulator.run_triton() as report:
        copy_groups[(2,)](*tables, torch.tensor([40, 50]), 64)
    assert torch.equal(targets[0], sources[0]) and torch.equal(targets[1], sources[1][:49])
    (finding,) = report.findings
    assert "byte 196 of targets[1]" in finding.message


def test_a_number_that_only_looks_like_an_address_is_left_alone():
    other = torch.zeros(4)
    x = torch.full((64,), other.data_ptr())
    with emulator.run_triton() as report:
        scale[(1,)](x, 64, 2, BLOCK=64)
    assert (x == 2 * other.data_ptr()).all() and not report.findings


@triton.jit
def sines(x, N: tl.constexpr):
    tl.store(x + tl.arange(0, N), tl.sin(tl.load(x + tl.arange(0, N))))


def test_huge_angles_are_reduced_by_the_bits_of_two_over_pi():
    angles = torch.logspace(-2, 305, 64, dtype=torch.float64)
    with emulator.run_triton():  # fusion would spoil the library's exact sums
        sines[(1,)](x := angles.clone(), 64, num_warps=1, enable_fp_fusion=False)
    torch.testing.assert_close(x, angles.sin(), rtol=1e-15, atol=0)


@triton.jit(debug=True)
def insist(x):
    tl.device_assert(tl.load(x) > 0)


def test_a_failed_assertion_is_an_error():
    with emulator.run_triton():
        insist[(1,)](torch.ones(1))
        with pytest.raises(Error, match=r"(test_triton.py:\d+|insist): .* a tl.device_assert"):
            insist[(1,)](torch.zeros(1))


@triton.jit
def mixed_bag(tiles, pair, nothing, flag, big, out):
    values = tiles.load([8, 0]) + tl.load(pair[0]) * pair[1] + tl.where(flag, big >> 32, 0)
    tl.store(out + tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16), values)


def test_descriptors_tuples_and_every_kind_of_scalar():
    from triton.tools.tensor_descriptor import TensorDescriptor

    x, out = torch.arange(320.0).view(20, 16), torch.empty(16, 16)
    three = triton.reinterpret(torch.tensor([3.0]).view(torch.int32), tl.float32)
    with emulator.run_triton() as report:
        tiles = TensorDescriptor.from_tensor(x, [16, 16])
        mixed_bag[(1,)](tiles, (three, 0.5), None, True, 7 << 32, out)
    assert not report.findings
    assert torch.equal(out, torch.cat([x[8:], torch.zeros(4, 16)]) + 8.5)


@triton.jit
def sort_rows(x, out, N: tl.constexpr):
    i = tl.arange(0, N)
    values = tl.load(x + i)
    tl.store(out + i, tl.cumsum(tl.sort(values), 0))
    tl.store(out + N, tl.max(tl.load(out + N - 1 - i)))


def test_a_race_between_the_waves_of_one_program():
    x, out = torch.randperm(256, dtype=torch.int32), torch.zeros(257, dtype=torch.int32)
    with emulator.run_triton() as report:
        sort_rows[(1,)](x, out, 256)
    assert torch.equal(out[:256], torch.arange(256).cumsum(0).int())
    (finding,) = report.findings
    assert "with no barrier" in finding.message
    assert finding.line.number == finding.other_line.number + 1


FAULTY = """import triton, triton.language as tl
{}
@triton.jit
def fill(x, N: tl.constexpr):
    tl.store(x + tl.arange(0, N), 1.0)
"""


def test_a_baseline_survives_an_edit_and_another_chip(tmp_path):
    def check(arch, size, text, **options):
        (tmp_path / "fill.py").write_text(text)
        with emulator.run_triton(arch) as report:
            runpy.run_path(str(tmp_path / "fill.py"))["fill"][(1,)](torch.zeros(99), size)
        report.check(baseline=tmp_path / "known.json", **options)

    check("gfx942", 128, FAULTY.format(""), update_baseline=True)
    check("gfx1100", 2048, FAULTY.format("\n\n"))
    with pytest.raises(Error, match=r"fill.py:6: bounds"):
        check("gfx942", 128, FAULTY.format("") + "    tl.store(x - 1, 2.0)\n")


def test_tritons_own_assembly_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with emulator.run_triton():
        text = scale[blocks](torch.ones(256), 256, 2.0, BLOCK=256, IS_WHOLE=True).asm["amdgcn"]
    assert not emulator.unknown_instructions(emulator.assemble(text, "gfx942"))
    Path("k.s").write_text(text)
    scratch = ["null"] * (text.count("global_buffer") - 1)
    words = ["check", "k.s", "--block", "256", "x.npy=f32:255", "256", "2.0", *scratch]
    assert main.exit_code(main.rocroller, words, "rocroller") == 1
    assert re.match(r"k.s:\d+: bounds: .*\n.* \| \w+_load", capsys.readouterr().out)


def test_mistakes_are_named_and_the_driver_is_put_back(monkeypatch):
    run = triton.runtime.Autotuner.run
    with pytest.raises(Error, match="no Triton kernel was launched"), emulator.run_triton():
        pass
    with pytest.raises(Error, match="x is on meta"), emulator.run_triton():
        scale[(1,)](torch.ones(256, device="meta"), 256, 2.0, BLOCK=256, IS_WHOLE=True)
    with pytest.raises(Error, match="does not run sm_90"), emulator.run_triton("sm_90"):
        pass
    assert triton.runtime.Autotuner.run is run
    if not torch.cuda.is_available():
        with pytest.raises(RuntimeError, match="0 active drivers"):
            scale[(1,)](torch.ones(256), 256, 2.0, BLOCK=256)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(Error, match="unset TRITON_INTERPRET"), emulator.run_triton():
        pass
