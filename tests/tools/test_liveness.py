import http.client
import threading
from pathlib import Path

import pytest
from support.analysis import NASTY, SMALL, damaged, is_clean, watched
from support.client import run

import rocroller as rr
from rocroller import settings, toolchain
from rocroller.client import arguments, kernels
from rocroller.driver.listing import listing, live_file
from rocroller.tools import liveness, serving

LOOP = """.amdgcn_target "amdgcn-amd-amdhsa--gfx942"
.text
.globl k
.p2align 8
k:
  v_mov_b32 v1, 0
  s_mov_b32 s0, 4
again:
  v_add_u32 v1, v1, v0
  v_mov_b32 v2, v1
  s_sub_u32 s0, s0, 1
  s_cbranch_scc0 again
  v_mov_b32 v0, v2
  s_endpgm
.rodata
.p2align 6
.amdhsa_kernel k
  .amdhsa_next_free_vgpr 3
  .amdhsa_next_free_sgpr 1
  .amdhsa_accum_offset 4
.end_amdhsa_kernel
"""
LOOP_LIVE = """VGPR|SGPR|Instruction
:^  |    | 6. v_mov_b32 v1, 0
::  |^   | 7. s_mov_b32 s0, 4
::  |:   | 8. again:
vx  |:   | 9. v_add_u32 v1, v1, v0
:v^ |:   | 10. v_mov_b32 v2, v1
::: |x   | 11. s_sub_u32 s0, s0, 1
::: |:   | 12. s_cbranch_scc0 again
^ v |    | 13. v_mov_b32 v0, v2
    |    | 14. s_endpgm
"""


def test_liveness_follows_the_back_edge():
    assert live_file(listing(toolchain.assemble(LOOP, "gfx942"), "k", LOOP)) == LOOP_LIVE


def test_the_file_has_the_six_symbols_and_the_lines_of_the_assembly():
    watched("--arch=gfx908 --hgemm --wgts=64x64x16")
    lines, text = liveness.read("k.s.live"), Path("k.s").read_text().split("\n")
    assert list(lines[0].registers) == ["ACCVGPR", "VGPR", "SGPR"]
    assert {s for line in lines for row in line.registers.values() for s in row} == set(" _:^vx")
    assert [line.text for line in lines] == [
        row.strip() for row in text[lines[0].number - 1 : lines[-1].number] if row
    ]
    assert lines[-1].text == "s_endpgm"


@pytest.mark.parametrize(
    "flags",
    [SMALL, f"{SMALL} --streamK --prefetch", "--arch=gfx1201 --hgemm --wgts=64x64x32 --wgs=64x2"],
)
def test_the_allocator_holds_every_register_that_the_binary_touches(flags):
    with settings.override(kernel_analysis=1, assembly_file="k.s"):
        kernel = kernels.generate(kernels.recipe(arguments.parse(flags.split()).given))
    held = {
        (at, holding.file, register)
        for holding in kernel.holdings
        for at in range(holding.start, holding.end + 1)
        for register in range(holding.first, holding.first + holding.size)
    }
    touched = {
        (at, title[0].lower(), register)
        for at, line in enumerate(listing(kernel.code_object, None))
        for title, row in line.registers.items()
        for register, symbol in enumerate(row)
        if symbol in "^vx"
    }
    assert len(touched) > 500 and touched <= held


def test_counts():
    Path("k.live").write_bytes(
        b"\xef\xbb\xbfVGPR  |Instruction\r\n\r\n_: x^ | 7. v_add v0, |v1|\r\n"
    )
    (line,) = liveness.read("k.live")
    assert line.text == "v_add v0, |v1|"
    expected = {"highest allocated": [5], "allocated": [4], "live": [3]}
    assert liveness.counts([line]) == {"VGPR": expected}


def test_damaged_files_get_one_line():
    for data in damaged(LOOP_LIVE.encode(), 200):
        Path("k.live").write_bytes(data)
        assert is_clean(run("plot-liveness k.live -o k.html --filter_comments")), data


def test_a_picture():
    pytest.importorskip("matplotlib")
    Path("$x_$.live").write_text(LOOP_LIVE)
    assert run("plot-liveness $x_$.live -o k.PNG").code == 0
    assert Path("k.PNG").read_bytes().startswith(b"\x89PNG")


def test_the_server_answers_only_to_this_machine():
    def get(host):
        connection = http.client.HTTPConnection(*server.server_address)
        connection.request("GET", "/", headers={"Host": host})
        response = connection.getresponse()
        return response.status, response.read()

    with serving.server("page", 0) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        assert server.server_address[0] == "127.0.0.1"
        assert get("localhost:8050") == (200, b"page")
        assert get("other.invalid")[0] == 403
        with pytest.raises(rr.Error, match="another --port"):
            serving.server("page", server.server_port)
        server.shutdown()


@pytest.mark.slow
def test_the_page_shows_the_instruction_that_is_pointed_at(visit):
    Path("k.live").write_text(LOOP_LIVE.replace("s_endpgm", NASTY))
    run("plot-liveness k.live -o k.html")
    page = visit("k.html")
    box = page.locator("canvas").bounding_box()

    def point(share):
        page.mouse.move(box["x"] + 40 + (box["width"] - 40) * share, box["y"] + 80)
        return page.inner_text("#tip")

    assert point(0.99).startswith(f"14. {NASTY}")
    assert point(0.5).startswith("10. v_mov_b32 v2, v1\nVGPR: 3 live, 3 allocated")
    page.mouse.down()
    point(0.99)
    page.mouse.up()
    assert point(0.01).startswith("10. ")
