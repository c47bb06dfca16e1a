"""What users store through PyTorch: a sample of each version, and damaged copies of those."""

import ast
import copy
import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import rocroller as rr
from rocroller.formats import Format

torch = pytest.importorskip("torch")
safetensors = pytest.importorskip("safetensors.torch")

from rocroller.torch import operators, state_dicts  # noqa: E402

SAMPLES = Path(__file__).parents[1] / "samples"
on_the_cpu = pytest.mark.parametrize("device", ["cpu"], indirect=True)
# The samples' weight. int4 and fp8 hold it exactly, and mxfp4 makes 3.5 a 3.
WEIGHT = (torch.arange(16 * 32).view(16, 32) % 7 % 3 - 1) * 3.5
WRONG = [None, True, -1, 0, 2**70, 1.5, "", "(", "tensor", "real", "u4", "jit", [], (), [[]]]


def layers():
    """Those of the state dict: int4, fp8 and mxfp4."""
    return rr.nn.convert(torch.nn.ModuleList(torch.nn.Linear(32, 16, False) for _ in range(3)))


def state_dict():
    return safetensors.load_file(SAMPLES / "state-dict-1.safetensors")


def with_description(state, **changes):
    text = json.dumps(json.loads(bytes(state["0.weight"].tolist())) | changes)
    return state | {"0.weight": torch.tensor(list(text.encode()), dtype=torch.uint8)}


def assert_weights(found, dtypes):
    assert [layer.weight.dtype for layer in found] == dtypes
    for layer in found:
        nearest = WEIGHT * (6 / 7 if layer.weight.dtype is rr.fp4 else 1)
        torch.testing.assert_close(layer.weight.dequantize(), nearest)


def test_the_state_dict_loads_into_floats_and_in_place():
    model = layers()
    for _ in range(2):
        model.load_state_dict(state_dict())
        assert_weights(model, [rr.i4, rr.fp8, rr.fp4])


def test_a_model_in_floats_cannot_pass_over_the_state_dict():
    with pytest.raises(RuntimeError, match=r"size mismatch for 0\.weight"):
        torch.nn.Sequential(torch.nn.Linear(32, 16)).load_state_dict(state_dict(), strict=False)


def test_the_state_dict_would_pass_through_a_new_migration(monkeypatch):
    monkeypatch.setattr(state_dicts, "FORMAT", Format((lambda old: old | {"transposed": True},)))
    assert state_dicts.saved_operand(state_dict(), "0.weight").shape == (32, 16)


def test_a_damaged_state_dict_is_refused_and_changes_no_layer():
    state, model = state_dict(), layers()
    scales = state["0.weight.scales"]
    for wrong, reason in [
        (with_description(state, version=2), "upgrade rocroller"),
        (with_description(state, shape=[16, 2**60]), "must have shape"),
        (with_description(state, block=[0, 128]), "block cannot be"),
        (with_description(state, dtype="f128"), "is damaged"),
        (with_description(state, transposed="no"), "wrong form"),
        (with_description(state, transposed=True), r"\(32, 16\) in the checkpoint"),
        (with_description(state, parts=["data", "gain"]), r"lacks its 0\.weight\.gain"),
        (state | {"0.weight": state["0.weight"][:20]}, "not valid JSON"),
        (state | {"0.weight": state["0.weight"][:1].expand(2**40)}, "not valid JSON"),
        (state | {"0.weight": state["0.weight"].half()}, "leave the types"),
        (state | {"0.weight.data": state["0.weight.data"][:8]}, "must have shape"),
        *((state | {"0.weight.scales": x}, "lacks") for x in (3, scales.to("meta"))),
    ]:
        with pytest.raises(rr.Error, match=reason):
            model.load_state_dict(wrong)
        assert all(type(layer.weight) is torch.nn.Parameter for layer in model)


def test_the_pickled_module_opens():
    model = torch.load(SAMPLES / "module-1.pt", weights_only=False)
    assert_weights(model, [rr.i4, rr.fp8, rr.fp4, rr.i4])
    assert model[3].activation == "relu"


@pytest.mark.slow
@on_the_cpu
def test_the_exported_program_runs(device):
    program = torch.export.load(SAMPLES / "export-1.pt2").module()
    x = torch.arange(64).view(2, 32).remainder(3).half()
    assert torch.equal(program(x), (x.float() @ WEIGHT.T).relu().half() + 1)


def damaged(value, choices):
    if not isinstance(value, list | tuple) or not value or choices.random() < 0.1:
        return choices.choice(WRONG)
    items, at = list(value), choices.randrange(len(value))
    items[at : at + 1] = choices.choice([[], [items[at]] * 2, *[[damaged(items[at], choices)]] * 4])
    return type(value)(items)


@pytest.mark.slow
@on_the_cpu
def test_a_damaged_call_gives_its_result_or_an_error(device):
    text, choices = (SAMPLES / "call-1.txt").read_text(), random.Random(0)
    x = rr.quantize(WEIGHT.repeat(1, 4))
    flat = [x.data, x.scales] * 2, [16, 128] * 2, [2.0]
    assert operators.run(text, "", *flat)[0].any()
    texts = [repr(damaged(ast.literal_eval(text), choices)) for _ in range(500)]
    for each in (*texts, *(text[:length] for length in range(len(text)))):
        try:
            (result,) = operators.run(each, "", *flat)
        except rr.Error:
            continue
        assert result.shape == (16, 16)


@pytest.mark.parametrize(
    ("text", "stored", "reason"),
    [
        ("(" * 10**5, "", "wrong form"),
        (" " * 2**21, "", "characters"),
        ("__import__('os')", "", "wrong form"),
        ("(3, ('linear', None, None), [])", "", "upgrade rocroller"),
        ("(2, ('conv', None), [])", "", "lacks 'conv'"),
        ("(2, ('linear', None, None), [None])", "", "wrong form"),
        ("(2, ('linear', 'exec', None), [None, None, None])", "", "wrong form"),
        ("(2, ('linear', None, None), ['tensor', 'tensor', None])", "", "other arguments"),
        ("(2, ('attention', (False, True, 'all', False), None), [])", "", "wrong form"),
        ("(2, ('jit', 'os:system@0', (), ()), [])", "", "the process lacks"),
        ("(2, ('kernel', 'unknown'), [])", "AAAA", "kernel is damaged"),
    ],
    ids=lambda text: text[:20],
)
def test_a_call_that_we_did_not_write_is_refused(text, stored, reason):
    with pytest.raises(rr.Error, match=reason):
        operators.run(text, stored, [], [], [])


@pytest.fixture
def folder(tmp_path):
    pytest.importorskip("transformers")
    return Path(shutil.copytree(SAMPLES / "pretrained-1", tmp_path / "model"))


def pretrained(folder, kind="AutoModelForCausalLM", **options):
    return getattr(sys.modules["transformers"], kind).from_pretrained(folder, **options)


@pytest.mark.slow
def test_the_pretrained_folder_opens_with_and_without_its_head_and_in_shards(folder):
    pretrained(folder).save_pretrained(folder / "shards", max_shard_size=1000)
    pretrained(folder, "AutoModel").save_pretrained(folder / "base")
    for each in (folder, folder / "shards", folder / "base"):
        model, report = pretrained(each, output_loading_info=True)
        assert not any(report.values()) and not hasattr(model, "hf_quantizer")
        attention = copy.deepcopy(model).model.layers[0].self_attn
        assert_weights([attention.k_proj, attention.v_proj], [rr.i4, rr.i4])


@pytest.mark.slow
def test_a_damaged_or_newer_folder_is_refused(folder):
    path, key = folder / "model.safetensors", "model.layers.0.self_attn.k_proj.weight"
    whole = {name: x.clone() for name, x in safetensors.load_file(path).items()}
    for missing in (key, f"{key}.scales", f"{key}.data"):
        safetensors.save_file({name: x for name, x in whole.items() if name != missing}, path)
        with pytest.raises(rr.Error, match=key):
            pretrained(folder)
    safetensors.save_file(whole | {f"{key}_scale_inv": torch.ones(1)}, path)
    config = json.loads((folder / "config.json").read_text())
    for changes, reason in [({"source": "fp8"}, "maker's format"), ({"version": 2}, "upgrade")]:
        config["quantization_config"] |= changes
        (folder / "config.json").write_text(json.dumps(config))
        with pytest.raises(rr.Error, match=reason):
            pretrained(folder)


@pytest.mark.slow
def test_the_folder_fails_without_rocroller_and_opens_once_that_is_imported(folder):
    program = (
        "import pytest, transformers\n"
        "load = transformers.AutoModelForCausalLM.from_pretrained\n"
        "pytest.raises(RuntimeError, load, '.').match('mismatched_sizes')\n"
        "import rocroller as rr\n"
        "assert load('.').model.layers[0].mlp.up_proj.weight.dtype is rr.i4\n"
    )
    subprocess.run([sys.executable, "-c", program], cwd=folder, check=True)
