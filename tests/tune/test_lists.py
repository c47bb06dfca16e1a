"""Shape lists and tuning tables, as people save and edit them."""

from pathlib import Path

import pytest
from support.client import run

import rocroller as rr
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
    assert [gemm.sizes for gemm in shapes.read(str(path), {})] == [
        {"b": 1, "m": 4096, "n": 16, "k": 8}
    ]


def test_the_library_finds_a_listed_shape(tmp_path):
    (path := tmp_path / "shapes.csv").write_text("M,N,K,dtype,trans_A\n16,32,64,bf16,T")
    assert run("tune --budget 1 -j 1 --arch gfx942 -o", tmp_path / "t.json", path).code == 0
    x, w = rr.spec((32, 64), rr.bf16), rr.spec((16, 64), rr.bf16)
    command = rr.compile(lambda x, w: x @ w.T, x, w, arch="gfx942").command
    with rr.settings.override(tuning_table=str(tmp_path / "t.json")):
        assert tuning_table.tuned(command, "gfx942", {"m": 32, "n": 16, "k": 64})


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
