"""What the client writes, and reads back."""

import re
from pathlib import Path

import pytest
import yaml
from support.client import gemm, run

SAMPLES = Path(__file__).parents[1] / "samples"
SMALL = "--M=64 --N=64 --K=128"
TUNED = "--arch=gfx90a:xnack+ --hgemm --mac_m=128 --prefetch --workgroupMapping=0,2"


def read(name):
    return yaml.safe_load(Path(name).read_text())


@pytest.mark.parametrize(
    "flags", [TUNED, f"{TUNED} --yamlLayout=nested", "--arch=gfx950 --hgemm --M=16"]
)
def test_a_config_gives_the_kernel_that_its_flags_gave(flags):
    assert gemm("example config.yaml", flags).code == 0
    assert gemm("generate --co direct.co", flags).code == 0
    layout = [flag for flag in flags.split() if flag.startswith(("--yamlLayout", "--M="))]
    assert gemm("generate --config config.yaml --co again.co", *layout).code == 0
    assert read("again.yaml") == read("config.yaml") == read("direct.yaml")
    assert Path("again.co").read_bytes() == Path("direct.co").read_bytes()


def test_a_config_has_the_originals_keys():
    gemm("example config.yaml", TUNED)
    config = read("config.yaml")
    assert config["architecture"] == {"ArchString": "gfx90a", "Xnack": True, "Sramecc": False}
    assert config["workgroupMapping"] == [0, 2] and config["trans_A"] == "N"
    assert {"matchMemoryAccess", "loadScaleLDS_A", "version"} <= config.keys() and len(config) == 46


def test_a_config_as_people_save_it():
    gemm("example config.yaml", TUNED)
    text = (
        Path("config.yaml").read_text().replace("gfx90a", "gfxunknown").replace("mac_m", "\nMAC_M")
    )
    Path("saved.yaml").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    outcome = gemm("generate validate --config saved.yaml --arch=gfx908 --mac_k=32", SMALL)
    assert outcome.correct and "gfx908" in outcome.out and "128x64x32" in outcome.out


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "no keys"),
        ("mac_m: [", "not valid YAML"),
        ("mac_m: big", "mac_m cannot be"),
        ("colour: red", "unknown key"),
        ("co: stolen.co", "unknown key"),
        ("version: rocroller/2", "upgrade"),
        ("a: &a [1, 1]\nb: [*a, *a]", "aliases"),
        ("mac_m: !!python/object/apply:os.getpid []", "not valid YAML"),
    ],
)
def test_a_bad_config_is_explained(text, words):
    Path("bad.yaml").write_text(text)
    outcome = gemm("generate --config bad.yaml")
    assert outcome.code == 1 and words in outcome.err


def test_edited_assembly_is_what_runs():
    assert gemm("generate --asm k.s", TUNED).out.count("Wrote: ") == 3
    assert all(gemm("validate --load", name, SMALL).correct for name in ("k.s", "k.co", "k.yaml"))
    text = Path("k.s").read_text()
    Path("k.s").write_text(re.sub(r"  v_mfma.*\n", "", text, count=1))
    dropped_step = gemm("validate --load k.s", SMALL)
    assert dropped_step.code == 2 and "Result: Incorrect" in dropped_step.out
    Path("k.s").write_text(text.replace("s_barrier", ""))
    race = gemm("validate --load k.s --M=128 --N=64 --K=128")
    assert race.code == 2 and "the emulator found" in race.err
    number = re.search(r"k\.s:(\d+): lds-race", race.err)[1]
    assert f"{number} | {Path('k.s').read_text().splitlines()[int(number) - 1].strip()}" in race.err
    assert "gemm validate --load k.s" in run("check k.s").err


def test_bare_flags_name_files_after_the_kernel():
    gemm("generate --asm --co", TUNED)
    assert sorted(path.suffix for path in Path().glob("GEMM_NN_half_*")) == [".co", ".s", ".yaml"]


def test_info_prints_metadata_then_the_command():
    gemm("generate --co k.co", TUNED)
    metadata, command = gemm("info k.co").out.split("\n...\n")
    assert yaml.safe_load(metadata)["amdhsa.kernels"][0][".name"].startswith("GEMM_NN_half")
    assert "product" in command


def test_results_and_timers():
    assert gemm("--yaml flat.yaml --timers times.csv", TUNED, SMALL).correct
    flat = read("flat.yaml")
    assert (flat["client"], flat["K"], flat["loadLDSScale_A"]) == ("GEMMv00", 128, False)
    assert (
        flat["checked"] and flat["correct"] and flat["kernelGenerate"] > 0 < flat["kernelAssemble"]
    )
    assert flat["timing"] == "modelled" and len(flat["kernelExecute"]) == 1
    assert Path("times.csv").read_text().startswith("timer,nanoseconds\n")
    gemm("--yaml nested.yaml --yamlLayout=nested --noCheck", TUNED, SMALL)
    nested = read("nested.yaml")
    assert nested["solution"]["types"]["type_A"] == "half" and nested["benchmark"]["vgprCount"] > 0
    assert (nested["benchmark"]["checked"], nested["benchmark"]["rnorm"]) == (False, 1e12)


def test_a_problem_file():
    gemm("exampleProblem problem.yaml --M=40 --N=24 --K=8 --initMode_A=NormalFromFloat(1,2)")
    assert "40x24x8" in gemm("generate benchmark --loadRunParams problem.yaml").out
    assert "40x24x8" in gemm("generate validate --loadRunParams", SAMPLES / "problem-1.yaml").out


@pytest.mark.parametrize("name", ["solution-1.yaml", "result-1.yaml"])
def test_stored_files_still_open(name):
    outcome = gemm("generate validate --arch=gfx90a --config", SAMPLES / name, SMALL)
    assert outcome.correct and "128x64x64" in outcome.out


def test_the_originals_later_files():
    Path("later.yaml").write_text(
        "workgroupMappingDim: 1\nload_A: BufferToLDS\nstreamK: TwoTile\n"
        "types: {type_A: half, type_B: half,"
        " scalePreTileA: [], scaleShuffleTileA: [], pretileA: []}"
    )
    assert gemm("generate --config later.yaml --co k.co --yamlLayout=nested").code == 0
    written = read("k.yaml")
    assert (written["load_A"], written["load_B"]) == ("BufferToLDS", "BufferToLDSViaVGPR")
    assert written["streamK"] == "TwoTile" and "loadLDS_A" not in written
    assert gemm("info k.yaml").code == 0
    Path("run.yaml").write_text("initMode_A: DataInitMode(Ones)\nworkgroupMappingValue: 3")
    assert gemm("validate --load k.co --loadRunParams run.yaml --yaml out.yaml", SMALL).correct
    result = read("out.yaml")
    assert (result["initMode_A"], result["workgroupMapping"]) == ("Ones", [1, 3])


@pytest.mark.parametrize(
    ("arch", "type_", "is_calibrated"),
    [("gfx942", "bf16", True), ("gfx942", "float", False), ("gfx90a", "bf16", False)],
)
def test_a_modelled_time_says_whether_the_model_is_calibrated(arch, type_, is_calibrated):
    flags = f"--arch={arch} --type_A={type_} --type_B={type_} --M=32 --N=32 --K=32 --noCheck"
    assert ("uncalibrated" not in gemm("--yaml result.yaml", flags).out) == is_calibrated
    assert read("result.yaml")["calibrated"] is is_calibrated
    assert gemm("example s.yaml --config result.yaml", flags).code == 0
