import pickle
import random
from pathlib import Path

import pytest

import rocroller as rr

SAMPLE = Path(__file__).parents[1] / "samples" / "command-1.yaml"


def test_the_stored_sample_opens_as_people_save_it():
    text = SAMPLE.read_text()
    command = rr.Command.from_yaml(text)
    assert command.to_yaml() == text and "silu" in str(command)
    assert rr.Command.from_yaml("\ufeff" + text.replace("\n", "\r\n\r\n")) == command


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "damaged"),
        ("format: 2", "format 2"),
        ("a: &a [1, 1]\nb: [*a, *a]", "aliases"),
        ("[" * 10_000, "nesting"),
        ("!!python/object/apply:os.getpid []", "not valid YAML"),
        ("#" * 2**21, "the limit is"),
    ],
    ids=["empty", "newer", "bomb", "deep", "code", "huge"],
)
def test_bad_yaml_is_refused(text, message):
    with pytest.raises(rr.Error, match=message):
        rr.Command.from_yaml(text)


def test_any_edit_gives_a_command_or_an_error():
    rng, words = random.Random(0), SAMPLE.read_text().split(" ")
    refused = 0
    for _ in range(400):
        edited = list(words)
        edited[rng.randrange(len(words))] = rng.choice([*words, "null,", "-1,", "[],", "{},"])
        try:
            assert str(rr.Command.from_yaml(" ".join(edited)))
        except rr.Error:
            refused += 1
    assert refused > 200


def test_a_pickle_whose_tensors_have_no_sizes_opens(monkeypatch):
    """So release 1 wrote them."""
    command = rr.Command.from_yaml(SAMPLE.read_text())
    with monkeypatch.context() as patch:
        for tensor in command.tensors:
            patch.delitem(vars(tensor), "sizes")
        old = pickle.dumps(command)
    assert pickle.loads(old) == command
