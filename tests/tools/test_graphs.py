import re
import shutil
from pathlib import Path

import pytest
import yaml
from support.analysis import NASTY, SMALL, damaged, is_clean, watched
from support.client import gemm, run

import rocroller as rr
from rocroller import toolchain
from rocroller.amd.graph import to_dot
from rocroller.amd.steps import Action, Step, Steps
from rocroller.tools import dot

needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")


def colours(path):
    pairs = re.findall(r'^"([^"]+)" \[style=filled, color=(\w+)', Path(path).read_text(), re.M)
    return {name: colour for name, colour in pairs if not name.startswith("key: ")}


def graph_after(name):
    (path,) = (p for p in Path().glob("g_*.dot") if f'"after {name}"' in p.read_text())
    return path


def test_a_node_is_red_before_it_goes_blue_when_new_and_yellow_if_both():
    graphs = [
        "digraph { a -> b; c }",
        "digraph G {\na -> d:n -> e [label=b] // c\nb}",
        "digraph{a;d}",
    ]
    for number, graph in enumerate(graphs):
        Path(f"{number}.dot").write_text(graph)
    assert run("dot-diff 0.dot 1.dot 2.dot -d -o x").code == 0
    assert [colours(f"x_000{number}.dot") for number in range(3)] == [
        {"c": "red"},
        {"b": "red", "d": "blue", "e": "yellow"},
        {},
    ]
    run("dot-diff x_0000.dot x_0000.dot -d")
    assert colours("dot_output_0000.dot") == {}


def test_steps_keep_their_nodes_through_the_passes():
    watched()
    assert run("kgraph k.log -d -o g").code == 0
    program, *graphs = [dot.nodes(path.read_text(), "") for path in sorted(Path().glob("g_*.dot"))]
    assert any("store D[" in name for name in program)
    assert len(graphs) > 5 and all(graphs[0].keys() <= graph.keys() for graph in graphs)
    peeled = colours(graph_after("peel"))
    assert (peeled["global_load_a_before1"], peeled["lds_read_a_0_before1"]) == ("blue", "yellow")
    assert "digraph" not in Path("g_clean.log").read_text()
    run("kgraph k.log -d -o g --omit_diff")
    assert colours(graph_after("peel")) == {}


def test_the_saved_assembly_has_the_last_graph_and_still_assembles():
    watched(serialize_kernel_graph=1)
    assert run("kgraph k.s -d").code == 0
    for name in ("k.dot", "k_program.dot"):
        assert Path(name).read_text() in Path("k.log").read_text()
    assert yaml.safe_load(Path("k.yaml").read_text())["lds"].keys() == {"a", "b"}
    assert not re.search(";|amdhsa.kernels", Path("k_normalized.s").read_text())
    code = toolchain.assemble(Path("k.s").read_text(), "gfx942")
    metadata = toolchain.read_code_object(code).kernel().metadata
    assert dot.nodes(metadata[".kernel_graph_dot"], "") == dot.nodes(Path("k.dot").read_text(), "")


@pytest.mark.parametrize("arch", ["gfx942", "sm_90a"])
def test_a_kernel_of_any_maker_shows_its_program(arch):
    x = rr.spec((64, 512), rr.f16)
    watching = {"log_level": "Debug", "log_file": "k.log", "log_console": False}
    with rr.settings.override(save_assembly=True, assembly_file="k.s", **watching):
        kernel = rr.compile(rr.softmax, x, arch=arch)
    kernel.report("k.html")
    for name in ("k.log", "k.html"):
        assert "= reduce fmax" in Path(name).read_text()
    assert run("kgraph k.s -d").code == run("kgraph k.log -d -o g").code == 0
    assert Path("k.dot").read_text() == Path("g_0000.dot").read_text()
    assert "store out[m, tail]" in Path("k.dot").read_text()


def test_the_settings_choose_what_is_written():
    watched(log_graphs=0, serialize_kernel_graph_dot=0)
    assert "no graph" in run("kgraph k.log").err and "no graph" in run("kgraph k.s").err
    watched(log_graphs_with_mapper=1)
    assert '"global_load_a" -> "a in registers"' in Path("k.log").read_text()
    gemm("generate --asm plain.s", SMALL)
    assert "kernel_graph" not in Path("plain.s").read_text()


def test_without_graphviz_the_dot_is_still_written(monkeypatch):
    monkeypatch.setenv("PATH", "")
    Path("a.dot").write_text("digraph { a }")
    outcome = run("dot-diff a.dot")
    assert (outcome.code, outcome.out) == (0, "Wrote dot_output_0000.dot\n")
    assert "install graphviz" in outcome.err


@needs_graphviz
def test_a_name_stays_text():
    name = NASTY + '\\"] evil [label="'
    Path("a.dot").write_text(to_dot(Steps((), (Step(name, Action.NEXT),), ()), name))
    Path("b.dot").write_text("digraph {}")
    assert len(dot.nodes(Path("a.dot").read_text(), "")) == 1
    assert run("dot-diff a.dot b.dot -o x").code == 0
    assert Path("x_0000.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize("name", ["k.log", "k.s"])
def test_damaged_files_get_one_line(name):
    watched()
    text = Path(name).read_bytes()
    for data in damaged(text[-6000:], 60):
        Path(name).write_bytes(data)
        assert is_clean(run("kgraph -d", name)), data
