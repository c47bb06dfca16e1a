"""docs/architecture.md quotes what the generator prints, and the source keeps its rules."""

import ast
import graphlib
import re
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src" / "rocroller"
PAGE = (ROOT / "docs" / "architecture.md").read_text()


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)


def unaligned(text):
    return re.sub(r" +;", " ;", text)


def test_the_listings_are_real(capsys):
    (example,) = blocks("python")
    exec(example, {})
    printed = unaligned(capsys.readouterr().out)
    assert len(blocks("text")) == 5
    for listing in blocks("text"):
        for stretch in re.split(r" *\.\.\.\n", listing):
            assert unaligned(stretch) in printed


def test_the_files_exist():
    for path in re.findall(r"`([\w/]+\.py)`", PAGE):
        assert (ROOT / path).exists() or any((ROOT / "src").rglob(path)), path


def sources(*folders):
    return {path: path.read_text() for name in folders for path in (SOURCE / name).rglob("*.py")}


def naming(words, texts):
    return [path.name for path, text in texts.items() if re.search(rf"(?i)\b({words})", text)]


def test_programs_name_no_chip_and_back_ends_no_family():
    assert naming("gfx|sm_9|amd|nvidia|hopper|cuda", sources("kernels", "program", "compute")) == []
    families = "gemm|softmax|swiglu|rms|elementwise"
    assert naming(families, sources("amd", "hopper", "compute")) == []
    assert max(text.count("\n") for text in sources("kernels").values()) < 200


def test_a_class_name_has_one_meaning():
    found = (re.findall(r"(?m)^class ([A-Z]\w*)", text) for text in sources(".").values())
    counts = Counter(name for names in found for name in names)
    assert [name for name, count in counts.items() if count > 1] == []


def test_modules_import_no_circle():
    def module_of(path):
        return ".".join(path.relative_to(SOURCE.parent).parts).removesuffix(".py")

    texts = {module_of(path).removesuffix(".__init__"): text for path, text in sources(".").items()}
    imports = {name: set() for name in texts}
    for name, text in texts.items():
        for line in ast.parse(text).body:
            if isinstance(line, ast.ImportFrom):
                members = (f"{line.module}.{member.name}" for member in line.names)
                imports[name] |= {each if each in texts else line.module for each in members}
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("rocroller.program.ir") < order.index("rocroller.kernels.gemm")
