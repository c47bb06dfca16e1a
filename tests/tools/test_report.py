import html
import re
from pathlib import Path

import numpy as np
import pytest
from support.analysis import NASTY, SMALL
from support.client import BLOCK_FP8, INT4_B, gemm, run

import rocroller as rr
from rocroller import emulator, toolchain
from rocroller.amd.asm.text import WINDOW_LEGEND
from rocroller.tools.report import sections
from rocroller.tools.report.subject import Subject

ALL = ["Time", "Solution", "Program", "Registers and occupancy", "Roofline", "Liveness"]
ALL += ["Access maps", "Assembly"]


def titles(path="k.html"):
    return re.findall("<h2>(.*?)</h2>", Path(path).read_text())


def text(path="k.html"):
    return html.unescape(re.sub("<.*?>", "", Path(path).read_text()))


def number_before(words, path="k.html"):
    return float(re.search(rf"([\d,.]+) {words}", text(path))[1].replace(",", ""))


def product(arch="gfx942", **options):
    x = rr.spec((512, 512), rr.f16)
    return rr.compile(lambda a, b: a @ b.T, x, x, arch=arch, **options)


def test_the_clients_report_has_its_time_and_the_conflicts():
    outcome = gemm("--no-check --report k.html --ldsBankSwizzle=None", SMALL, "--wgts=64x64x64")
    printed = float(re.search(r"runtime \(s\): (\S+)", outcome.out)[1])
    assert titles() == ALL
    assert number_before("µs at") == pytest.approx(printed * 1e6, abs=0.01)
    gemm("generate --report swizzled.html", SMALL, "--wgts=64x64x64")
    assert number_before("cycles\\.") > 0 == number_before("cycles\\.", "swizzled.html")
    assert gemm("example x.yaml --report k.html").code == 109


def test_the_page_opens_with_the_real_cause():
    product(solution=rr.Solution(tile=(64, 64, 64))).report("k.html")
    opening = text().partition("LDS bank conflicts")[0]
    assert re.search(r"largest loss, \d+%, is while waves wait for LDS.*swizzle=False", opening)
    assert re.search(r"busy CU's timeds_read_b128main loop\d+ and \d+ more", opening)
    assert "s_endpgm" not in opening and "v_mfma" not in opening


def test_time_windows_are_explained_where_they_appear():
    kernel = product(solution=rr.Solution(tile=(64, 64, 32), prefetch=1, interleave=True))
    kernel.report("k.html")
    assert WINDOW_LEGEND in text() and WINDOW_LEGEND in kernel.assembly.partition("\n\n")[0]
    plain = rr.compile(lambda x: x + 1, np.zeros(64, np.float32), arch="gfx942")
    assert WINDOW_LEGEND not in plain.assembly


def test_a_kernels_report_takes_its_sizes_from_arguments():
    x, w = rr.spec((300, 1024), rr.f16), np.zeros((256, 1024), np.float16)
    product().report("k.html", x, b=w)
    assert titles() == ALL and "m = 300" in text()
    assert "peak 1,307 at 2.1 GHz" in text()  # AMD's figure for the MI300X


def test_other_kinds_of_kernel():
    x = np.zeros((64, 64), np.float32)
    rr.compile(lambda x, row, s: x * row + s, x, x[0], 2.0, arch="gfx1201").report("k.html")
    assert "No matrix instruction runs" in text() and "Access maps" not in titles()
    product("sm_90a").report("k.html")
    assert titles() == ["Time", "Solution", "Program", "Assembly"] and "wgmma" in text()
    w = rr.quantize(np.ones((64, 256), np.float32), rr.fp6)
    rr.compile(lambda a, b: a @ b.T, w, w, arch="gfx950").report("k.html")
    assert titles() == ALL and Path("k.html").read_text().count('data-widget="accesses"') == 4


@pytest.mark.parametrize(
    ("flags", "input_bytes", "maps"),
    [
        (f"--type_A=bf16 {INT4_B}", 16 * 2048 * 2 + 4096 * 2048 // 2 + 4096 * 64 * (2 + 1), 4),
        (BLOCK_FP8, (16 + 4096) * 2048 + (16 + 32) * 16 * 4, 3),
    ],
)
def test_a_quantised_kernels_traffic(flags, input_bytes, maps):
    problem = "--arch=gfx950 --M=16 --N=4096 --K=2048 --trans_A=T --beta=0 --auto --splitK=1"
    assert gemm("generate --report k.html", problem, flags).code == 0
    assert titles() == ALL and Path("k.html").read_text().count('data-widget="accesses"') == maps
    assert number_before("MB go") == pytest.approx((input_bytes + 16 * 4096 * 4) / 1e6, abs=0.06)


def test_a_foreign_kernel():
    kernel, x = product(), np.zeros((512, 512), np.float16)
    Path("k.co").write_bytes(kernel.code_object)
    foreign, launch = rr.load("k.co"), kernel.bind(x, x)
    foreign.report("k.html")
    assert titles() == ["Time", "Registers and occupancy", "Liveness", "Assembly"]
    foreign.report("k.html", launch.grid, args=launch.args)
    seconds = emulator.estimate(kernel.code_object, launch.grid, launch.block, launch.args)
    counted = number_before("TFLOP/s is")
    assert counted == pytest.approx(2 * 512**3 / seconds.microseconds / 1e6, rel=0.05)


def test_check_writes_one_too():
    kernel = rr.compile(lambda x: x + 1, np.zeros(64, np.float32), arch="gfx942")
    launch = kernel.bind(np.zeros(64, np.float32))
    Path("k.co").write_bytes(kernel.code_object)
    words = ["x.npy=f32:64" if isinstance(a, np.ndarray) else f"u32:{a}" for a in launch.args]
    assert run("check k.co --report k.html", *words).code == 0
    assert "modelled, not measured" in text()


@pytest.mark.slow
def test_the_page_in_a_browser(visit):
    gemm("generate --report k.html", SMALL)
    page = visit("k.html")
    page.locator("[data-widget=accesses] canvas").first.hover(position={"x": 1, "y": 1})
    assert "thread 0 (wave 0, lane 0), its element 0" in page.inner_text("#tip")
    link = page.locator("#time table a").first
    link.click()
    assert page.inner_text("tr:target").startswith(link.inner_text())


@pytest.mark.slow
def test_a_kernels_name_stays_text(visit):
    plain = "n" * len(NASTY)
    code = product(name=plain).code_object.replace(plain.encode(), NASTY.encode())
    assert toolchain.read_code_object(code).kernel().name == NASTY
    Path("k.html").write_text(sections.page(Subject.foreign(code, NASTY, None)))
    page = visit("k.html")
    assert page.title() == page.inner_text("h1") == f"{NASTY} for gfx942"
    assert (page.locator("script").count(), page.locator("img").count()) == (1, 0)
