"""What an author's CI needs: causes, source lines, baselines, and a list of what cannot run."""

import json
from pathlib import Path

import numpy as np
import pytest
from support import assembly
from support.foreign_clang import compile_c

from rocroller import Error, emulator
from rocroller.cli import main

SAMPLE = Path(__file__).parents[1] / "samples" / "baseline-1.json"
UNWAITED = "global_load_dword v{0}, v1, s[10:11]; v_add_u32 v9, v{0}, v0; v_xor_b32 v9, v{0}, v0;"
STRAY = "global_store_dword v1, v0, s[8:9] offset:4000;"
LAUNCH = "--block 64 d.npy=u32:1024 e.npy=u32:1024"


@pytest.fixture
def rocroller(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def call(line):
        code = main.exit_code(main.rocroller, line.split(), "rocroller")
        return code, *capsys.readouterr()

    return call


def write(path, body):
    Path(path).write_bytes(emulator.assemble(assembly.source(body), "gfx942"))


def test_findings_are_listed_by_cause():
    report, _ = assembly.run(UNWAITED.format(2) + UNWAITED.format(3) + STRAY)
    heads = [line for line in str(report).splitlines() if not line.startswith(" ")]
    assert [head.split(": ")[1] for head in heads[:-1]] == ["wait", "bounds"]
    assert heads[-1] == "5 findings with 2 causes" and str(report).count("also at") == 1


def test_ignored_kinds_do_not_count():
    report, _ = assembly.run(UNWAITED.format(2) + STRAY)
    report.check(ignore=["wait", "Bounds"])
    with pytest.raises(Error, match=r"(?s)bounds.*\n1 finding$"):
        report.check(ignore="wait")
    with pytest.raises(Error, match="'race' is no kind of finding"):
        report.check(ignore="race")


def test_a_baseline_survives_moved_code_but_not_a_new_fault(rocroller):
    write("k.co", UNWAITED.format(2))
    assert rocroller(f"check k.co {LAUNCH} --baseline b.json --update-baseline")[0] == 0
    assert json.loads(Path("b.json").read_text()) == json.loads(SAMPLE.read_text())
    Path("b.json").write_text("\ufeff" + SAMPLE.read_text(), newline="\r\n")

    write("k.co", "s_nop 0; s_nop 0;" + UNWAITED.format(5))
    code, out, _ = rocroller(f"check k.co {LAUNCH} --baseline b.json")
    assert code == 0 and out.endswith("No findings (2 accepted)\n")
    write("k.co", UNWAITED.format(2) + UNWAITED.format(3))
    assert rocroller(f"check k.co {LAUNCH} --baseline b.json")[0] == 1
    write("k.co", UNWAITED.format(2) + STRAY)
    code, out, _ = rocroller(f"check k.co {LAUNCH} --baseline b.json")
    assert code == 1 and ": bounds: " in out and ": wait: " not in out
    assert rocroller(f"check k.co {LAUNCH} --baseline b.json --ignore BOUNDS,hazard")[0] == 0


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--baseline none.json", "make it with --update-baseline"),
        ("--update-baseline", "name its file"),
        ("--baseline other.json --update-baseline", "not a baseline"),
        ("--baseline cut.json", "not valid JSON"),
        ("--baseline newer.json", "upgrade rocroller"),
        ("--ignore races", "the kinds are wait"),
        ("--instructions", "--block does not go with --instructions"),
    ],
)
def test_bad_options_give_one_line_and_write_nothing(rocroller, flags, complaint):
    texts = {"other": "{}", "cut": SAMPLE.read_text()[:50], "newer": '{"rocroller_baseline": 2}'}
    for name, text in texts.items():
        Path(f"{name}.json").write_text(text)
    code, _, error = rocroller(f"check k.co {LAUNCH} {flags}")
    assert code != 0 and complaint in error and error.count("\n") == 1
    assert {path.stem: path.read_text() for path in Path().iterdir()} == texts


def test_unknown_instructions_of_a_folder(rocroller):
    Path("all/deep").mkdir(parents=True)
    write("all/good.co", "s_nop 0")
    write("all/deep/cube.HSACO", "s_endpgm; v_cubeid_f32 v2, v0, v0, v0; v_cubeid_f32 v3, 0, 0, 0")
    Path("all/cut.co").write_bytes(Path("all/good.co").read_bytes()[:700])
    code, out, _ = rocroller("check --instructions all")
    damaged, unknown, total = out.splitlines()
    assert code == 1 and "cut.co: the code object is truncated" in damaged
    assert unknown.endswith("unknown: v_cubeid_f32 v2, v0, v0, v0 (and 1 more)")
    assert total.endswith("every instruction of 1 of 3 files")
    assert rocroller("check all/good.co --instructions")[0] == 0


@pytest.mark.parametrize("dwarf", [4, 5])
def test_a_binary_names_its_source_lines(rocroller, dwarf):
    library = '#line 1 "/usr/include/put.h"\nstatic void put(GLOBAL u32* p) { *p = 1; }\n'
    kernel = "KERNEL k(GLOBAL u32* out) {\n  put(out + ITEM);\n  put(out + ITEM + 999);\n}\n"
    Path("k.c").write_text(kernel)
    source = f'{library}#line 1 "{Path("k.c").resolve()}"\n{kernel}'
    Path("k.co").write_bytes(compile_c(source, "gfx942", "-O2", f"-gdwarf-{dwarf}"))
    head, quoted = rocroller("check k.co --block 64 d.npy=u32:64")[1].splitlines()[:2]
    assert "/k.c:3: bounds: " in head and quoted == "       3 | put(out + ITEM + 999);"


GATHER = """
KERNEL gather(GLOBAL u32* GLOBAL* table, GLOBAL u32* out) {
    if (table[GROUP]) out[GROUP * 64 + ITEM] = table[GROUP][ITEM]++;
}
"""


def test_a_list_of_arrays_is_a_table_of_their_addresses():
    first, short, out = np.arange(64, dtype="u4"), np.full(63, 7, "u4"), np.zeros((3, 64), "u4")
    report = emulator.run(compile_c(GATHER, "gfx942"), 3, 64, [[first, None, short], out])
    assert (out[:, 62] == (62, 0, 7)).all() and first[0] == 1
    assert "byte 252 of argument 0[2], which has 252" in report.findings[0].message


def test_a_table_on_the_command_line(rocroller):
    Path("k.co").write_bytes(compile_c(GATHER, "gfx942"))
    np.save("1.npy", np.full(64, 5, "u4"))
    table = "table:a.npy=u32:2,32,null,1.npy"
    assert rocroller(f"check k.co --grid 3 --block 64 {table} d.npy=u32:3x64")[0] == 0
    assert (np.load("d.npy").T == (0, 0, 5)).all() and (np.load("a.npy") == 1).all()


def test_a_report_counts_dynamic_lds(rocroller):
    write("k.co", "s_nop 0")
    assert rocroller(f"check k.co {LAUNCH} --dynamic-lds 12288 --report k.html")[0] == 0
    assert "12,288" in Path("k.html").read_text()


def test_a_longer_argument_block_runs_and_too_few_arguments_are_counted():
    code = compile_c("KERNEL k(GLOBAL u32* out, u32 a, u32 b) { *out = a + b; }", "gfx942")
    out = np.zeros(1, "u4")
    emulator.run(code, 1, 1, [out, np.uint32(2), np.uint32(3), bytes(144)])
    assert out[0] == 5
    with pytest.raises(Error, match="k takes 3 arguments, but 2 were given"):
        emulator.run(code, 1, 1, [out, 2])


def test_an_update_keeps_a_reviewers_notes_and_the_larger_of_two_entries(tmp_path):
    document, path = json.loads(SAMPLE.read_text()), tmp_path / "b.json"
    (entry,) = document["accepted"]
    noted = entry | {"places": 2, "why": "v2 is not used"}
    path.write_text(json.dumps(document | {"accepted": [noted, entry]}))
    for count in (1, 3):
        report, _ = assembly.run("".join(UNWAITED.format(2 + n) for n in range(count)))
        report.check(baseline=path, update_baseline=True)
        assert json.loads(path.read_text())["accepted"] == [noted | {"places": max(2, count)}]


@pytest.mark.parametrize(
    "word",
    ["f16:70000", "bf16:1e99", "b8:1.5", "table:table:null", "a.npy=f32:1" + "x1" * 70],
    ids=lambda word: word[:16],
)
def test_an_argument_that_does_not_fit_is_refused(rocroller, word):
    write("k.co", "s_nop 0")
    code, _, error = rocroller(f"check k.co --block 64 {word} null")
    assert code == 109 and error.count("\n") == 1


@pytest.mark.parametrize(
    ("launch", "complaint"),
    [
        ({"grid": [2**32 - 1] * 3}, "over 2.48 workgroups"),
        ({"workgroups": 5}, "must list the"),
        ({"dynamic_lds": [1, 2]}, "whole number of bytes"),
        ({"args": [[None, [None]], None]}, "is a table of addresses"),
    ],
)
def test_an_absurd_launch_is_refused(launch, complaint):
    code = emulator.assemble(assembly.source("s_nop 0"), "gfx942")
    with pytest.raises(Error, match=complaint):
        emulator.run(code, **{"grid": 1, "block": 64, "args": [None, None]} | launch)


@pytest.mark.parametrize(
    "field",
    [
        {"kernel": 1},
        {"kind": None},
        {"kind": "waits"},
        {"code": [1]},
        {"code": "ab"},
        {"places": 2.7},
    ],
)
def test_a_baseline_entry_of_the_wrong_type_is_an_error(field, tmp_path):
    document = json.loads(SAMPLE.read_text())
    document["accepted"][0] |= field
    (tmp_path / "b.json").write_text(json.dumps(document))
    with pytest.raises(Error, match="a field has the wrong form"):
        emulator.Report().check(baseline=tmp_path / "b.json", update_baseline=True)


@pytest.mark.parametrize("value", [None, 1.5, b"wait", [["wait"]], np.array("wait")])
def test_ignore_must_list_kinds(value):
    with pytest.raises(Error, match="ignore must list kinds"):
        emulator.Report().check(ignore=value)


def test_a_baseline_must_be_a_path():
    with pytest.raises(Error, match="baseline must be the path"):
        emulator.Report().check(baseline=["b.json"])


@pytest.mark.parametrize("patience", ["x", None, 0])
def test_patience_must_be_a_positive_number(patience):
    with pytest.raises(Error, match="patience must be"):
        emulator.run(b"", 1, 64, [], patience=patience)
    with pytest.raises(Error, match="patience must be"), emulator.run_triton(patience=patience):
        pass
