"""Target records, their files, and the `arch` command."""

import gzip
import json
from pathlib import Path

import pytest
import yaml
from support import shared
from support.client import gemm, run

from rocroller import settings
from rocroller.errors import Error
from rocroller.target import CHIPS, chips, isa_xml, lookup, overrides

SAMPLE = Path(__file__).parents[1] / "samples" / "architectures-1.yaml"
XML = """<Spec><ISA><Architecture><ArchitectureName>AMD CDNA 3</ArchitectureName></Architecture>
<Instructions>
<Instruction><InstructionName>V_MFMA_F32_16X16X16_F16</InstructionName></Instruction>
<Instruction><InstructionName>V_MFMA_F32_4X4X1_16B_F32</InstructionName></Instruction>
</Instructions></ISA></Spec>"""


def test_features_come_in_any_order_and_case():
    assert lookup("GFX950:xnack+:sramecc+").arch == "gfx950:sramecc+:xnack+"
    assert lookup("gfx90a:xnack-:new+").arch == "gfx90a"


@pytest.mark.parametrize(
    ("chip", "name"),
    [
        ("gfx908", "cdna1_w64"),
        ("gfx90a", "cdna2_w64"),
        ("gfx942", "cdna3_w64"),
        ("gfx1100", "rdna3_w32"),
        ("gfx1201", "rdna4_w32"),
    ],
)
def test_rows_agree_with_amds_calculator(chip, name):
    known = json.loads(gzip.decompress(shared.path("data/matrix_layouts.json.gz").read_bytes()))
    for row in CHIPS[chip].instructions:
        entry, lanes = known["targets"][name][row.mnemonic], CHIPS[chip].wave_size
        assert (row.shape, row.cycles) == ((entry["m"], entry["n"], entry["k"]), entry["cycles"])
        result, layout = entry["D"], row.result_layout(lanes)
        for at, (lane, word, bit) in enumerate(
            zip(result["lane"], result["reg"], result["bit"], strict=True)
        ):
            slot = (32 * word + bit) // row.accumulator.bits
            place = (layout.position(axis, lane=lane, register=slot) for axis in ("row", "column"))
            assert divmod(at, row.size) == tuple(place)


@pytest.mark.parametrize("suffix", ["yaml", "msgpack"])
def test_an_export_reads_back_whole(tmp_path, suffix):
    assert run("arch export", tmp_path / f"a.{suffix}").code == 0
    with settings.override(architecture_file=str(tmp_path / f"a.{suffix}")):
        assert chips() == CHIPS and chips() is not CHIPS


def test_the_stored_sample_changes_what_fits():
    with settings.override(architecture_file=str(SAMPLE)):
        assert lookup("gfx942").compute_units == 228 and lookup("gfx1101").family == "rdna3"
        assert "gfx942 has 16384" in gemm("generate --arch=gfx942 --mac_k=64").err


def test_the_originals_schema(tmp_path):
    capabilities = {"HasMFMA": 0, "MaxLdsSize": 32768, "DefaultWavefrontSize": 64}
    entries = {
        "gfx90a": {"Capabilities": capabilities, "InstructionInfos": {"v_mfma_f32_32x32x2f32": {}}},
        "gfx908": {"Capabilities": {"DefaultWavefrontSize": 64}},
    }
    (tmp_path / "a.yml").write_text(yaml.safe_dump({"Architectures": entries}))
    with settings.override(architecture_file=str(tmp_path / "a.yml")):
        assert lookup("gfx90a").lds_bytes == 32768
        assert [row.shape for row in lookup("gfx90a").instructions] == [(32, 32, 2)]
        assert not lookup("gfx908").instructions


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, "cannot read"),
        ("[1]", "not an architecture file"),
        ("targets: {gfx942: {lds_bytes: many}}", "not a positive whole number"),
        ("targets: {gfx942: {wave_size: 32}}", "cannot be changed"),
        ("targets: {gfx9999: {}}", "like"),
        ("targets: {gfx942: {buffer_flags: []}}", "32 bits"),
        ("targets: {gfx942: {buffer_flags: 4294967296}}", "32 bits"),
        ("targets: {gfx942: {features: 3}}", "gfx942:xnack"),
        ("format: 2", "upgrade"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, text, words):
    if text:
        (tmp_path / "a.yaml").write_text(text)
    with (
        settings.override(architecture_file=str(tmp_path / "a.yaml")),
        pytest.raises(Error, match=words),
    ):
        lookup("gfx942")


def test_import_keeps_only_the_listed_instructions(tmp_path):
    (tmp_path / "isa.xml").write_text(XML)
    outcome = run("arch import", tmp_path / "isa.xml", "--arch gfx942 -o", tmp_path / "a.yaml")
    assert "AMD CDNA 3" in outcome.out and "v_mfma_f32_4x4x1_16b_f32" in outcome.out
    with settings.override(architecture_file=str(tmp_path / "a.yaml")):
        assert [row.shape for row in lookup("gfx942").instructions] == [(16, 16, 16)]
        assert not lookup("gfx942").traits


def test_import_knows_the_transposing_reads_of_gfx1250(tmp_path):
    (tmp_path / "isa.xml").write_text(XML.replace("V_MFMA_F32_16X16X16_F16", "DS_LOAD_TR16_B128"))
    found = isa_xml.imported(str(tmp_path / "isa.xml"), lookup("gfx1250"))
    assert found.target.transposing_read_bits == (16,)


def test_a_file_cannot_change_how_an_instruction_behaves(tmp_path):
    path = tmp_path / "a.yaml"
    path.write_text("targets: {gfx1250: {traits: []}, gfx950: {traits: [paired_transposes]}}")
    read = overrides.read(str(path))
    assert read["gfx1250"].traits == {"paired_transposes"} and not read["gfx950"].traits


def test_a_new_chip_has_the_maker_of_the_one_it_is_like(tmp_path):
    (tmp_path / "a.yaml").write_text("targets: {mi300a: {like: gfx942}}")
    assert overrides.read(str(tmp_path / "a.yaml"))["mi300a"].maker == "amd"


def test_list_and_show():
    assert all(name in run("arch list").out for name in CHIPS)
    assert yaml.safe_load(run("arch show gfx950").out)["lds_bytes"] == 163840


@pytest.mark.parametrize(
    "change", [{"cycles": 2**31}, {"mnemonic": ""}, {"k_groups": 1e999}, {"k_groups": -1}, {"k": 1}]
)
def test_an_absurd_instruction_is_refused(tmp_path, change):
    row = overrides.to_data(lookup("gfx942"))["instructions"][0] | change
    path = tmp_path / "chips.yaml"
    path.write_text(yaml.safe_dump({"targets": {"gfx942": {"instructions": [row]}}}))
    with pytest.raises(Error, match="not an architecture file"):
        overrides.read(str(path))
