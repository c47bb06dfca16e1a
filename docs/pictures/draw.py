"""Draws the pictures in this folder again. It needs Graphviz, Chromium and the `test` extra."""

import contextlib
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

HERE = Path(__file__).parent.absolute()
COMMANDS = """
problem="--arch=gfx942 --hgemm --trans_A=T --M=4096 --N=4864 --K=4096 --no-check"
rocroller gemm $problem --wgts=128x128x64 --ldsBankSwizzle=None --report slow.html
rocroller gemm $problem --wgts=128x128x64 --report swizzled.html
rocroller gemm $problem --report chosen.html
export ROCROLLER_LOG_CONSOLE=0 ROCROLLER_ASSEMBLY_FILE=k.s
ROCROLLER_KERNEL_ANALYSIS=1 ROCROLLER_LOG_LEVEL=Debug ROCROLLER_LOG_FILE=k.log \\
  rocroller gemm generate --arch=gfx942 --hgemm --wgts=128x256x16 --M=512 --K=512 --visualize
plot_liveness k.s.live -o liveness.png
show_matrix workitem_A.dat --output access-map.png
kgraph k.log -d && dot -Tpng -Gdpi=70 $(grep -l "after peel" k_*.dot) -o graph.png
rrperf profile --suite quick --filter half
"""
SHOTS = {  # a picture, its page, and the part of that page
    "slow-time": ("slow.html", "#time"),
    "slow-assembly": ("slow.html", "#assembly"),
    "swizzled-time": ("swizzled.html", "#time"),
    "chosen-time": ("chosen.html", "#time"),
    "flame-graph": ("profiles/gemm-000000/generation.html", "body > .flame"),
}

with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
    script = f'PATH="{Path(sys.executable).parent}:$PATH"{COMMANDS}'
    subprocess.run(["bash", "-ec", script], check=True)
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1080, "height": 560})
        for name, (path, part) in SHOTS.items():
            page.goto(Path(path).absolute().as_uri())
            page.locator(part).screenshot(path=f"{name}.png")
    for picture in Path().glob("*.png"):
        Image.open(picture).convert("RGB").quantize(256).save(HERE / picture.name, optimize=True)
