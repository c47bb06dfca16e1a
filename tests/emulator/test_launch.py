"""Arguments, arrays of every shape, and bad input."""

import numpy as np
import pytest
from support import assembly
from support.foreign_clang import compile_c

from rocroller import emulator
from rocroller.errors import Error

COPY = "global_load_ubyte v2, v0, s[10:11]; s_waitcnt vmcnt(0); global_store_byte v0, v2, s[8:9]"
SCALE = """
KERNEL scale(GLOBAL f32* out, const GLOBAL f32* in, f32 by, i16 n, i64 start) {
    u32 i = GROUP * __builtin_amdgcn_workgroup_size_x() + ITEM;
    if (i < n) out[start + i] = by * in[i];
}
"""


def scale(args, grid=2, block=32, **options):
    return emulator.run(compile_c(SCALE, "gfx942"), grid, block, args, **options)


def test_python_numbers_take_their_sizes_from_the_metadata():
    out, given = np.zeros(50, "f4"), np.arange(50, dtype="f4")
    assert not scale([out, given, 0.5, 50, 0]).findings
    assert (out == given / 2).all()


def test_sample_runs_only_the_named_workgroups():
    out = np.zeros(64, "f4")
    assert scale([out, np.ones(64, "f4"), 1.0, 64, 0], workgroups=[(1, 0, 0)]).workgroups == 1
    assert (out == np.arange(64) // 32).all()


def test_array_over_4_gib_is_reached_in_place():
    out = np.zeros(5 << 28, "f4")
    assert not scale([out, np.ones(64, "f4"), 3.0, 64, len(out) - 64]).findings
    assert out[-65:].tolist() == [0] + [3] * 64


def test_views_keep_their_alignment_and_overlap():
    whole = np.arange(200, dtype=np.uint8)
    report, _ = assembly.run(COPY, args=[whole[3:67], whole[37:165:2]])
    assert not report.findings and (whole[3:67] == np.arange(37, 101)).all()
    low_bits = "v_mov_b32 v2, s10; global_store_byte v0, v2, s[8:9]"
    _, out = assembly.run(low_bits, args=[np.zeros(64, np.uint8), whole[5:]])
    assert out[0] == whole[5:].ctypes.data % 256


@pytest.mark.parametrize(
    ("target", "complaint"),
    [
        (None, "address 0x0, which is in no array"),
        (np.zeros(0, np.uint8), "byte 0 of argument 0, which has 0"),
        (np.frombuffer(bytes(64), np.uint8), "is read-only"),
    ],
)
def test_store_that_cannot_land(target, complaint):
    report, _ = assembly.run(COPY, args=[target, np.ones(64, np.uint8)])
    assert complaint in str(report.findings[0])
    assert target is None or not target.any()


def test_buffer_range_check_takes_each_dword():
    body = """
        s_mov_b64 s[12:13], s[10:11]; s_mov_b32 s14, 26; s_mov_b32 s15, 0x20000
        v_lshlrev_b32 v1, 4, v0
        buffer_load_dwordx4 v[4:7], v1, s[12:15], 0 offen; s_waitcnt vmcnt(0)
        global_store_dwordx4 v1, v[4:7], s[8:9]
    """
    report, out = assembly.run(
        body, args=[np.ones(256, np.uint32), np.arange(1, 8, dtype=np.uint32)]
    )
    assert not report.findings and out.tolist() == [1, 2, 3, 4, 5, 6] + [0] * 250


ARRAY = np.zeros(64, "f4")
GOOD = [ARRAY, ARRAY, 1.0, 1, 0]


@pytest.mark.parametrize(
    ("args", "options", "complaint"),
    [
        ([ARRAY, ARRAY], {}, "takes 5 arguments in 32 bytes"),
        ([ARRAY, ARRAY, np.float64(1), 1, 0], {}, "has 4 bytes, but float64"),
        ([ARRAY, ARRAY, 1.0, 1 << 20, 0], {}, "cannot hold"),
        ([ARRAY, [1, 2], 1.0, 1, 0], {}, "is a list"),
        (ARRAY, {}, "must be a list"),
        (GOOD, {"block": 2048}, "1 to 1024 work-items"),
        (GOOD, {"grid": (1, -1)}, "the grid must be"),
        (GOOD, {"dynamic_lds": 70000}, "70000 bytes of LDS"),
        (GOOD, {"kernel": "other"}, "name one of scale"),
        (GOOD, {"workgroups": [(2, 0, 0)]}, "outside the grid"),
    ],
)
def test_bad_launch_is_refused(args, options, complaint):
    with pytest.raises(Error, match=complaint):
        scale(args, **options)


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("v_cubeid_f32 v2, v0, v0, v0", "`v_cubeid_f32 .* does not implement it"),
        ("s_setreg_imm32_b32 hwreg(HW_REG_MODE, 0, 2), 3", "rounding mode"),
        ("s_trap 2", "traps"),
        ("s_branch 500", "no gfx942 instruction"),
    ],
)
def test_what_cannot_run_is_an_error(body, complaint):
    with pytest.raises(Error, match=complaint):
        assembly.run(body)


@pytest.mark.parametrize("trials", [150, pytest.param(2000, marks=pytest.mark.slow)])
def test_garbled_file_runs_or_gives_an_error(trials):
    whole, random, refused = compile_c(SCALE, "gfx942"), np.random.default_rng(trials), 0
    code = emulator.program.load(whole).code_object.kernel().code
    for trial in range(trials):
        garbled = np.frombuffer(whole, np.uint8).copy()
        start, size = (whole.index(code), len(code)) if trial % 2 else (0, len(whole))
        garbled[start + random.integers(size, size=4)] = random.integers(256, size=4)
        try:
            emulator.run(garbled.tobytes(), 2, 32, [ARRAY.copy(), *GOOD[1:]], patience=500)
        except Error as error:
            refused += 1
            assert "\n" not in str(error)
    assert trials // 10 < refused < trials
