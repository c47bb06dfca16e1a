"""docs/architecture.md quotes what the generator prints, and names files that exist."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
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
