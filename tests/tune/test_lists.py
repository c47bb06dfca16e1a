"""Shape lists and tuning tables, as people save and edit them."""

from pathlib import Path

import pytest

from rocroller import Error
from rocroller.runtime import tuning_table
from rocroller.tune import shapes

TABLE = (Path(__file__).parents[1] / "samples" / "tuning-1.json").read_text()


@pytest.mark.parametrize(
    "content",
    [
        b'name,M,N,K\n"two\nlines","4,096",16,8\nTotal,4096,16,8\n',
        b'Gr\xf6\xdfen\nM;N;K\n# a "note\n4 096;16,0;8\n',
        b"```\n| M | N | K |\n|---|---|---|\n| 4096 | 16 | 8 |\n```\n",
        b"hipblaslt-bench -m 4096 -n 16 -k 8\n" * 200_000,
    ],
    ids=["spreadsheet", "latin-1", "markdown", "long log"],
)
def test_one_shape(tmp_path, content):
    (path := tmp_path / "shapes.csv").write_bytes(content)
    assert shapes.read(str(path)) == [{"M": 4096, "N": 16, "K": 8}]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("\n]}", ",\n]}", "not valid JSON: .* line "),
        ('"tile": [', '"tile": [0, ', "t.json, entry 1: tile cannot be"),
        ('"chip"', '"ship"', "entry 1: .* lacks 'chip'"),
        ('"gfx942"', '""', "entry 1: '' is not a name"),
    ],
)
def test_a_bad_table_is_explained(tmp_path, old, new, words):
    (path := tmp_path / "t.json").write_text(TABLE.replace(old, new))
    with pytest.raises(Error, match=words):
        tuning_table.read(path)
