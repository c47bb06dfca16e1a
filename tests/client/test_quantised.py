"""Block scales and weight-only types: their flags, their files and their check."""

import re
from pathlib import Path

import numpy as np
import pytest
from support.client import BLOCK_FP8, INT4_B, gemm
from support.random_flags import random_quantised_flags

from rocroller.client import arguments, kernels, problem
from rocroller.runtime import emulator_for
from rocroller.verify import Trial, sampling

SIZES = "--M=70 --N=150 --K=300 --trans_A=T"
INT4 = f"--type_A=bf16 {INT4_B}"


def trial_of(*flags):
    recipe = kernels.recipe(arguments.parse(" ".join(flags).split()).given)
    kernel = recipe.kernel or kernels.generate(recipe)
    inputs = problem.problem(recipe.options, problem.launch_parameters(recipe.options, kernel))
    trial = Trial(kernel, inputs, emulator_for(kernel.arch))
    trial.fill()
    return trial


def stored(trial, name):
    return trial._storage[name].array


def is_correct(trial):
    trial.run()
    return trial.verdict().correct


QUICK = [
    "--type_A=int4 --type_B=half --scaleType_A=f32 --scaleBlockSize=64 --zeroType_A=f32"
    " --transScale_A=N --arch=gfx1100",
    # These weights are denormal as halves, so this chip takes them as zero.
    "--type_A=half --type_B=bf8 --scaleType_B=f32 --initMode_B=NormalFromFloat(0,1e-4)"
    " --arch=gfx90a",
    "--type_A=int8 --type_B=int8 --scaleType_A=f32 --scaleType_B=half --type_D=half --mac_k=128",
    "--type_A=fp8 --type_B=fp4 --scale_A=Separate --scale_B=Separate --arch=gfx942",
]
SLOW = [
    "--type_A=half --type_B=uint8 --trans_B=T --zeroType_B=int8 --batch=2 --arch=gfx1201",
    "--type_A=bf16 --type_B=fp4 --scaleType_B=E4M3 --scaleBlockSize=16",
    "--type_A=bf16 --type_B=fp6 --scale_B=SingleScale --scaleValue_B=4 --arch=gfx908",
    "--type_A=half --type_B=int8",
    "--type_A=fp8 --type_B=bf8 --scale_A=Separate --scale_B=SingleScale --arch=gfx942",
    f"{BLOCK_FP8} --transScale_A=N --pretileB=16x16",
    f"{INT4} --scaleBlock_B=1x65536 --pretileB=32x16",
    f"{INT4} --scaleBlock_B=48x32 --initMode_B=Identity",
    f"{INT4} --K=0",
    f"{BLOCK_FP8} --M=3072 --N=4096 --K=4096",
]


@pytest.mark.parametrize("flags", QUICK + [pytest.param(x, marks=pytest.mark.slow) for x in SLOW])
def test_the_result_is_correct(flags):
    outcome = gemm("generate validate", SIZES, flags)
    assert outcome.correct and "no effect" not in outcome.err


@pytest.mark.parametrize(
    ("flags", "name", "spoil"),
    [
        (INT4, "scale_B", lambda scale: scale * 1.02),
        (INT4, "zero_B", lambda zero: zero ^ 1),
        (BLOCK_FP8, "scale_A", lambda scale: scale * 1.02),
        (BLOCK_FP8, "scale_B", lambda scale: scale * 1.02),
    ],
)
def test_one_wrong_scale_or_zero_point_is_reported(flags, name, spoil):
    trial = trial_of(SIZES, flags, "--M=16 --type_D=bf16")
    assert is_correct(trial)
    array = stored(trial, name)
    array[-1, -1] = spoil(array[-1, -1])
    assert not is_correct(trial)


@pytest.mark.slow
def test_random_flags():
    outcomes = [gemm("generate validate", *random_quantised_flags(seed)) for seed in range(40)]
    assert not [i for i, each in enumerate(outcomes) if not (each.correct or each.is_refusal)]
    assert sum(each.correct for each in outcomes) >= 15


def test_the_inputs_would_show_a_fault():
    trial = trial_of(SIZES, INT4)
    fractions, _ = np.frexp(stored(trial, "scale_B"))
    assert (fractions != 0.5).mean() > 0.9
    assert set(stored(trial, "zero_B").flat) == set(range(16))
    assert len(set(stored(trial, "B").flat)) == 256


def test_sampled_tiles_may_start_inside_a_block(monkeypatch):
    monkeypatch.setattr(sampling, "WHOLE_WORK", 0)
    monkeypatch.setattr(sampling, "SAMPLE_WORK", 3000)
    trial = trial_of(BLOCK_FP8, "--M=64 --N=360 --K=256 --trans_A=T --wgts=64x32x128 --wgs=64x1")
    starts = [32 * n for _, _, n in trial.sample.tiles]
    assert len({start // 128 for start in starts}) < len(starts) < 12
    assert is_correct(trial)


@pytest.mark.parametrize("layout", ["flat", "nested"])
def test_the_files_keep_the_format(layout):
    flags = f"{SIZES} {INT4} --scaleBlock_B=16x64 --transScale_B=T --yamlLayout={layout}"
    first = gemm("generate validate --asm k.s --yaml result.yaml", flags)
    name = re.search(r"Generating: (\w+)", first.out)[1]
    assert first.correct and "_bf16_uint4_sthalf_bs16x64_tsT_ztuint8_" in name
    for path in ("k.yaml", "result.yaml"):
        assert f"Generating: {name}..." in gemm(f"generate --config {path}", SIZES).out
    assert gemm("validate --load k.s --M=10 --N=33 --K=76").correct


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (f"{INT4} --scaleBlockSize=100", "each 1x100 block"),
        (f"{INT4} --scaleBlock_B=128", "ROWSxK"),
        (f"{INT4} --scaleType_B=E5M2", "one of None, E8M0"),
        (f"{INT4} --scaleType_B=E5M3", "suits only blocks of 16 or 32 in fp4"),
        (f"{INT4} --scale_B=SingleScale", "a SingleScale is E8M0"),
        (f"{INT4} --pretileScale", "one E8M0 for 32"),
        (f"{INT4} --trans_B=T", "packed along K"),
        (f"{INT4} --type_B=fp4", "need integer codes"),
        (f"{INT4} --type_A=int4", "for weights alone"),
        ("--hgemm --scaleType_A=float", "takes no scales"),
    ],
)
def test_a_format_that_is_not_there_is_refused(flags, words):
    outcome = gemm("generate", SIZES, flags)
    assert outcome.code in (1, 3, 109) and words in outcome.err.splitlines()[-1]
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    "flag",
    [
        "scaleType_B=E8M0",
        "scaleBlock_B=1x64",
        "transScale_B=N",
        "zeroType_B=u8",
        "scaleBlockSize=64",
    ],
)
def test_no_flag_is_ignored_in_silence(flag):
    outcome = gemm(f"example k.yaml --hgemm --mac_m=64 --scale_B=None --{flag}")
    assert f"--{flag.partition('=')[0]} has no effect" in outcome.err
