"""The client's command line, as the original's users and scripts type it."""

import json
import random
from pathlib import Path

import msgpack
import pytest
from support import shared, tuned
from support.client import gemm
from support.random_flags import random_flags

from rocroller.client import arguments, kernels

SMALL = "--M=64 --N=64 --K=64"


def solution(flags):
    return kernels.recipe(arguments.parse(f"--arch=gfx950 --hgemm {flags}".split()).given).solution


def test_hopper_without_its_gpu_says_so(monkeypatch):
    monkeypatch.setenv("ROCROLLER_EMULATE", "1")
    outcome = gemm("--arch=sm_90a --hgemm")
    assert outcome.code == 3 and "sm_90a is not emulated, and needs its GPU" in outcome.err


def test_the_originals_example():
    outcome = gemm(
        "--M=512 --N=768 --K=512 --mac_m=128 --mac_n=256 --mac_k=16 --alpha=2.0 --beta=0.5",
        "--workgroup_size_x=256 --workgroup_size_y=1 --type_A=half --type_B=half --type_C=half",
        "--type_D=half --type_acc=float --num_warmup=2 --num_outer=10 --num_inner=1 --trans_A=N",
        "--trans_B=T --loadLDS_A=True --loadLDS_B=True --storeLDS_D=False --scheduler=Priority",
        "--visualize=True --match_memory_access=False",
    )
    assert outcome.correct and "RNorm: " in outcome.out
    assert "gfx942, on the emulator" in outcome.err
    assert "--match_memory_access has no effect" in outcome.err
    assert "GEMM_NT_half_half_half_half_float_MT128x256x16_WG256x1_WGMXCC0_LDS110_" in outcome.out
    assert all("modelled" in line for line in outcome.out.splitlines() if "Average" in line)
    assert Path("gemm.vis").exists() and len(list(Path().glob("*.dat"))) == 8
    items = msgpack.unpackb(Path("workitem_A.dat").read_bytes())
    assert items["sizes"] == [512, 512]
    assert sorted(cell for cell in items["data"] if cell != -10) == list(range(128 * 16))


@pytest.mark.parametrize("name", ["gfx942-bf16", "gfx950-bf16", "gfx950-mxfp4"])
def test_a_saved_tuned_kernel_takes_other_sizes(name):
    assert gemm("generate --co k.co", tuned.FLAGS[name]).code == 0
    depth = 1056 if "fp4" in name else 1096
    assert gemm(f"validate --load k.co --M=312 --N=264 --K={depth}").correct
    refused = gemm("validate --load k.co --M=301 --N=259 --K=133")
    assert refused.code == 1 and "generate it with these sizes" in refused.err


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in tuned.FLAGS if "gfx1250" not in name])
@pytest.mark.parametrize("sizes", ["--M=512 --N=768 --K=512", "--M=301 --N=259 --K=133"])
def test_tuned_kernels(name, sizes):
    assert gemm(tuned.FLAGS[name], sizes).correct


@pytest.mark.slow
def test_gfx1250_takes_tensor_loads_and_e5m3_scales_also_from_a_saved_solution():
    flags = "--arch=gfx1250 --type_A=fp4 --type_B=fp4 --trans_A=T --trans_B=N --mac_k=128"
    flags += " --scaleType_A=E5M3 --scaleType_B=E5M3 --scaleBlockSize=16"
    flags += " --load_A=TDMToLDS --load_B=BufferToLDS"
    assert gemm(flags, "--M=70 --N=50 --K=288").correct
    assert gemm("example k.yaml", flags).code == 0
    assert gemm("generate --config k.yaml --co k.co --asm k.s").code == 0
    assembly = Path("k.s").read_text()
    assert all(x in assembly for x in ("tensor_load_to_lds", "async_to_lds", "SCALE_FMT_E5M3"))
    assert gemm("validate --load k.co --M=72 --N=48 --K=512").correct


@pytest.mark.slow
def test_a_large_problem_is_sampled():
    outcome = gemm()
    assert outcome.correct and "whole tile(s) of D" in outcome.out


@pytest.mark.slow
def test_an_output_over_4_gib():
    types = "--type_A=fp8 --type_B=fp8 --trans_A=T --scale_A=Separate --scale_B=Separate"
    assert gemm(
        f"generate validate --arch=gfx950 {types} --mi=32x32x64x1 --M=32768 --N=32768 --K=128"
    ).correct


@pytest.mark.parametrize(
    "flags",
    [
        "--M=64 --N=128 --K=64 --ldd=16777216",
        "--M=0",
        "--M=16 --N=16 --K=16 --beta=nan",
        "--M=64 --N=64 --K=0 --streamK --prefetch",
        "--M=70 --N=50 --K=90 --batch=3 --splitK=2 --hgemm --lda=71 --ldb=96",
        "--M=70 --N=50 --K=90 --type_A=int8 --type_B=int8 --type_C=half --type_D=int32",
        "--M=70 --N=50 --K=30 --type_A=double --type_B=double --type_C=double --type_D=double",
        "--M=70 --N=50 --K=90 --type_A=fp8 --type_B=bf8 --type_D=fp8",
        "--M=70 --N=50 --K=90 --hgemm --type_acc=half --arch=gfx1201",
        "--M=70 --N=50 --K=300 --type_A=fp4 --type_B=fp6 --scale_B=SingleScale --scaleValue_B=3",
        "--M=70 --N=50 --K=300 --type_A=fp4 --type_B=fp4 --trans_A=T --scale_A=Separate"
        " --scale_B=Separate --scaleSkipPermlane=PreSwizzleScaleGFX950 --sts=32x8/32x8"
        " --pretileScale --pretileB=32x16",
    ],
)
def test_beyond_the_original(flags):
    assert gemm("generate validate", flags).correct


def test_an_exact_zero_is_correct():
    assert "Result: Correct\nRNorm: 0\n" in gemm(SMALL, "--alpha=0 --beta=0").out


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("--wgts=128x64x32", "--MAC_M 128 --mac_K=32"),
        ("--wgs=64X4 --mi=16x16x16", "--workgroup_size_x=64 --workgroup_size_y=4 --mi=16x16x16x1"),
        ("--load_A=BufferToLDS --load_B=BufferToVGPR", "--direct2LDS_A --loadLDS_B=off"),
        ("--lds=B --d2lds=A", "--direct2LDS_A=Y --store=VGPRToGlobalMemoryWithBuffer"),
        ("--d2lds=A", "--load_A=BufferToLDS --load_B=BufferToVGPR"),
        ("--streamK=TwoTile", "--streamk --streamKTwoTile=True"),
        ("--workgroupMapping=1,3", "--workgroupMappingDim=1 --workgroupMappingValue 3"),
        (
            "--mac_k=64",
            "--wave_m=-1 --workgroupMapping=-1,-1 --workgroupRemapXCCValue=-1 --numWGs=0",
        ),
    ],
)
def test_spellings_agree(one, other):
    assert solution(one) == solution(other)


def test_auto_keeps_what_is_given_and_chooses_the_rest():
    chosen = solution("--auto --wgts=128x128x64 --scheduler=Sequential")
    assert (chosen.tile, chosen.scheduler) == ((128, 128, 64), "Sequential")
    assert chosen.lds_prefetch and not solution("--wgts=128x128x64").lds_prefetch


@pytest.mark.parametrize(
    ("flags", "code", "words"),
    [
        ("validate", 1, "no kernel"),
        ("--mac_mm=3", 109, "did you mean --mac_m"),
        ("--prefetch False", 109, "--flag=value"),
        ("--M=-3", 109, "--M cannot be"),
        ("--type_A=int2", 109, "one of float"),
        ("--wgts=64x64x64 --mac_k=32", 109, "conflicts"),
        ("validate --co k.co generate --load k.co", 1, "keep one"),
        ("example", 109, "needs a path"),
        ("--arch=gfx1030 --xf32", 3, "no matrix instruction"),
        ("--arch=gfx1201", 3, "these do"),
        ("--arch=gfx9", 1, "unknown architecture"),
        ("--type_A=half", 1, "one type"),
        ("--wgs=512x4 --wgts=256x256x64 --hgemm", 1, "2048 threads"),
        ("--M=2000000000 --N=2000000000", 1, "limit"),
        ("--wgts=65536x65536x64", 1, "limit"),
        ("validate --load missing.co", 1, "cannot read"),
    ],
)
def test_bad_input_gets_one_line(flags, code, words):
    outcome = gemm(flags)
    assert outcome.code == code and words in outcome.err.splitlines()[-1]
    assert not list(Path().iterdir())


def check_random_flags(seeds):
    correct = 0
    for seed in seeds:
        outcome = gemm("generate validate", *random_flags(seed))
        assert outcome.correct or outcome.is_refusal, (seed, outcome.err)
        correct += outcome.correct
    assert correct >= len(seeds) / 2


def test_random_flags():
    check_random_flags(range(12))


@pytest.mark.slow
@pytest.mark.parametrize("first", [12, 62, 112])
def test_more_random_flags(first):
    check_random_flags(range(first, first + 50))


@pytest.mark.slow
@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("index", range(127))
def test_the_originals_configurations(index, ragged):
    case = json.loads(shared.path("data/cases.json").read_text())[index]
    sizes = [flag.split("=") for flag in case["args"] if flag[:4] in ("--M=", "--N=", "--K=")]
    cuts = random.Random(index).choices(range(1, 38), k=3)
    smaller = [f"{flag}={max(int(n) - cut, 1)}" for (flag, n), cut in zip(sizes, cuts, strict=True)]
    outcome = gemm(f"generate validate --arch={case['arch']}", *case["args"], *smaller * ragged)
    assert outcome.correct, (case["name"], outcome.err)
