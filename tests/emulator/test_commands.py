"""`rocroller run` and `rocroller check`."""

from pathlib import Path

import numpy as np
import pytest
from support import assembly

from rocroller import emulator
from rocroller.cli import main

DOUBLE = (
    "global_load_dword v2, v1, s[10:11]; {}; v_add_u32 v2, v2, v2;global_store_dword v1, v2, s[8:9]"
)


@pytest.fixture
def rocroller(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    good = assembly.source(DOUBLE.format("s_waitcnt vmcnt(0)"))
    Path("good.co").write_bytes(emulator.assemble(good, "gfx942"))
    target = '\ufeff.amdgcn_target "amdgcn-amd-amdhsa--gfx942"\n'
    Path("good.s").write_bytes((target + good).replace("\n", "\r\n").encode())
    Path("bad.s").write_text(assembly.source(DOUBLE.format("s_nop 0")))
    Path("cut.co").write_bytes(Path("good.co").read_bytes()[:700])
    Path("junk.npy").write_text("junk")
    np.save("in.npy", np.arange(64, dtype=np.uint32))

    def call(line):
        code = main.exit_code(main.rocroller, line.split(), "rocroller")
        return code, *capsys.readouterr()

    return call


@pytest.mark.parametrize("command", ["run good.co", "run good.s", "check good.s"])
def test_outputs_are_saved(rocroller, command):
    code, out, _ = rocroller(f"{command} --block 64 d.npy=u32:2x32 in.npy")
    assert code == 0 and "Emulated k for gfx942: 1 workgroup" in out
    assert (np.load("d.npy") == 2 * np.arange(64).reshape(2, 32)).all()
    assert not Path("in.out.npy").exists()


def test_an_input_is_never_overwritten(rocroller):
    assert rocroller("run good.co --block=64 in.npy in.npy f32:-1.5 pad:4")[0] == 0
    assert (np.load("in.out.npy") == 2 * np.load("in.npy")).all()


def test_check_quotes_both_source_lines(rocroller):
    code, out, _ = rocroller("check bad.s --arch GFX942 --block 64 d.npy=in.npy in.npy")
    assert code == 1
    assert out.splitlines()[:3] == [
        "bad.s:11: wait: wave 0 of workgroup (0, 0, 0): reads v2 with no wait that covers bad.s:9",
        "       9 | global_load_dword v2, v1, s[10:11]",
        "      11 | v_add_u32 v2, v2, v2",
    ]


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("cut.co --block 64", "truncated or damaged"),
        ("in.npy --block 64", "not a code object"),
        ("none.co --block 64", "cannot read none.co"),
        ("bad.s --block 64", "give --arch"),
        ("good.co --arch gfx950", "is for gfx942"),
        ("good.co", "give --block"),
        ("good.co --block 1,x", "whole numbers"),
        ("good.co --block 64 junk.npy", "cannot read junk.npy"),
        ("good.co --block 64 i8:300", "'i8:300' is no"),
        ("good.co --block 64 --gird", "'--gird' is no"),
        ("good.co --block 64 -5", "gives no size"),
        ("good.co --block 64 d.npy=f32:99999999x99999999", "over the limit"),
    ],
)
def test_bad_input_gives_one_line(rocroller, line, complaint):
    code, _, error = rocroller(f"check {line}")
    assert code != 0 and complaint in error and error.count("\n") == 1
