"""`rr.nn.convert` on PyTorch's own layers."""

import copy
import io
import warnings

import pytest

import rocroller as rr

torch = pytest.importorskip("torch")

from support.converted import assert_near, converted, with_twin  # noqa: E402

nn, bf16 = torch.nn, torch.bfloat16
SCHEMES = {"int4": (rr.i4, (1, 128)), "fp8": (rr.fp8, (1, None)), "mxfp4": (rr.fp4, None)}


def mlp(device="cpu", dtype=bf16):
    return nn.Sequential(nn.Linear(160, 64), nn.ReLU(), nn.Linear(64, 32)).to(device, dtype)


def as_bytes(tensor):
    return tensor.cpu().contiguous().view(torch.uint8)


def notice_of(model, *args):
    with pytest.warns(UserWarning) as seen:
        rr.nn.convert(model, *args)
    assert len(seen) == 1 and seen[0].filename == __file__
    return str(seen[0].message)


@pytest.mark.parametrize("weights", SCHEMES)
def test_the_codes_are_those_of_quantize_on_the_host(device, weights, monkeypatch):
    monkeypatch.setattr("rocroller.torch.pieces._ELEMENTS_AT_ONCE", 160 * 24)
    layer = mlp(device)[0].requires_grad_(False)
    layer.weight[1], layer.weight[2, 5], layer.weight[3, 150] = 0, torch.nan, torch.inf
    layer.weight[4, :8] = torch.tensor([7, 0.5, 1.5, 2.5, -0.5, -1.5, -2.5, -7])  # ties
    dtype, block = SCHEMES[weights]
    wanted = rr.quantize(layer.weight.cpu(), dtype, block=block)
    found = rr.nn.convert(
        layer, weights.upper(), arch=None if device == "cuda" else "gfx950"
    ).weight
    assert (found.dtype, found.block, found.device.type) == (dtype, wanted.block, device)
    assert torch.equal(as_bytes(found.data), as_bytes(wanted.data))
    torch.testing.assert_close(found.scales.cpu(), wanted.scales, rtol=0, atol=0, equal_nan=True)
    assert weights == "mxfp4" or found.scales.stride(0) == 1


def test_fp8_takes_the_chips_own_encoding():
    assert rr.nn.convert(mlp(), "fp8", arch="gfx942")[0].weight.dtype is rr.fp8_fnuz


@pytest.mark.parametrize("weights", [None, "int4"])
def test_it_computes_the_same_and_is_saved_loaded_and_moved(device, weights):
    model, twin = with_twin(mlp(device), weights)
    x = torch.randn(3, 160, device=device).to(bf16)
    assert isinstance(model[0], rr.nn.Linear) and "rocroller.Linear" in repr(model)
    assert_near(result := model(x), twin(x.float()), 0.01)

    torch.save(model, stream := io.BytesIO())
    others = [copy.deepcopy(model).cpu().to(device)]
    others.append(torch.load(io.BytesIO(stream.getvalue()), weights_only=False))
    state = {key: tensor.contiguous() for key, tensor in model.state_dict().items()}
    for place, asked in ((device, weights), (device, None), ("meta", weights), ("meta", None)):
        others.append(rr.nn.convert(mlp(place), asked))
        others[-1].load_state_dict(state, assign=place == "meta")
    for other in others:
        assert torch.equal(other(x), result)
        assert weights is None or other[0].weight.scales.stride(0) == 1


def test_hooks_parameters_and_shared_layers_stay():
    shared, seen = nn.Linear(64, 64, dtype=bf16), []
    shared.register_forward_hook(lambda layer, args, result: seen.append(layer))
    model, weight = nn.Sequential(shared, shared), shared.weight
    assert rr.nn.convert(model) is model and model[0].weight is weight
    rr.nn.convert(model, "int4")(torch.randn(3, 64).to(bf16))
    assert seen == [shared, shared] and isinstance(shared.weight, rr.Scaled)


def test_a_second_call_changes_only_what_it_can():
    model = rr.nn.convert(mlp(), "int4", arch="gfx950")
    codes = model[0].weight.data
    with warnings.catch_warnings(action="error"):
        rr.nn.convert(rr.nn.convert(model), "int4")
    assert "0, 2: not quantised, since it is i4 already" in notice_of(model, "fp8")
    assert model[0].weight.data is codes and model[0].arch == "gfx950"


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.ModuleDict({"read": nn.Linear(32, 32), "called": nn.Linear(32, 32)})

    def forward(self, x):
        return self.project(self.inner.called(x))

    def project(self, x):
        return x @ self.inner.read.weight.T


def test_one_notice_gives_all_that_is_left_with_the_reasons():
    left = {
        "own": (Doubled(32, 32), "not converted, since its class has a forward of its own"),
        "wrapped": (nn.Linear(32, 32), "not converted, since its forward has been replaced"),
        "normed": (nn.utils.parametrizations.weight_norm(nn.Linear(32, 32)), "weight is computed"),
        "lazy": (nn.LazyLinear(32), "a UninitializedParameter"),
        "wide": (nn.Linear(32, 32).double(), "not converted, since its weight is torch.float64"),
        "attention": (nn.MultiheadAttention(32, 2), "out_proj: not converted"),
        "head": (nn.Linear(32, 32), "not quantised, since its weight is tied"),
        "few": (nn.Linear(32, 2), "not quantised, since it has fewer than 16 outputs"),
        "odd": (nn.Linear(33, 32), "not quantised, since its inputs are no multiple of 32"),
        "reader": (Reader(), "inner.read: not quantised, since a parent reads its weight"),
        "gate": (nn.Linear(32, 16), "not quantised, since it routes tokens"),
    }
    model = nn.ModuleDict({name: layer for name, (layer, _) in left.items()})
    model.embedding, model.wrapped.forward = nn.Embedding(32, 32), torch.relu
    model.experts = nn.ModuleList(nn.Linear(32, 32) for _ in range(16))
    model.head.weight = model.embedding.weight
    lines = notice_of(model, "int4").splitlines()[1:]
    for line, (name, (layer, reason)) in zip(lines, left.items(), strict=True):
        assert line.startswith(f"  {name}") and reason in line
        assert "not quantised" in line or not isinstance(layer, rr.nn.Linear)
    assert isinstance(model.head, rr.nn.Linear) and model.head.weight is model.embedding.weight
    for layer in (model.reader.inner.called, model.experts[3]):
        assert isinstance(layer.weight, rr.Scaled)
    assert "found no linear layer" in notice_of(nn.ReLU())


def test_bad_arguments_are_refused_before_anything_changes():
    model = mlp()
    for args, options, message in (
        ((model, "int3"), {}, "one of 'fp8', 'int4', 'mxfp4'"),
        ((model, rr.i4), {}, "weights cannot be"),
        ((model,), {"arch": "gfx9000"}, "gfx9000"),
        ((model.state_dict(),), {}, "takes a torch.nn.Module"),
    ):
        with pytest.raises(rr.Error, match=message):
            rr.nn.convert(*args, **options)
    assert type(model[0]) is nn.Linear


def test_a_device_that_cannot_quantise_is_found_before_anything_changes(monkeypatch):
    def refuse(*args, **options):
        raise rr.Error("no such kernel")

    monkeypatch.setattr("rocroller.torch.conversion.weights.quantize", refuse)
    with pytest.raises(rr.Error, match="no such kernel"):
        rr.nn.convert(model := mlp(), "fp8")
    assert type(model[0]) is nn.Linear


class Final(nn.Linear):
    def __init_subclass__(cls):
        raise TypeError("it is final")


class Experts(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.gate_up_proj = nn.Parameter(torch.empty(count, 64, 32, device="meta"))
        self.down_proj = nn.Parameter(torch.empty(count, 32, 32, device="meta"))

    def forward(self, x, experts, weights):
        return x


def test_absurd_layers_are_left_with_a_reason():
    flat, absent, empty = (nn.Linear(32, 32) for _ in range(3))
    flat.weight, absent.weight = nn.Parameter(torch.ones(32)), None
    empty.weight = nn.Parameter(torch.ones(32, 0))
    for layer, reason in [
        (flat, "its weight is no matrix"),
        (absent, "its weight is no matrix"),
        (empty, "not quantised, since it has no inputs"),
        (Final(32, 32), "no class can derive"),
        (Experts(0), "it has no experts"),
        (Experts(2**40), "more than 4,096"),
    ]:
        assert reason in notice_of(layer, "int4")
    vast = rr.nn.convert(nn.Linear(2**30, 2**30, device="meta"), "int4")
    assert vast.weight.data.shape == (2**30, 2**29)


@pytest.mark.parametrize("weights", [None, "int4"])
def test_a_model_in_f32_has_pytorchs_types_with_and_without_autocast(device, weights):
    model, twin = with_twin(mlp(device, torch.float32), weights)
    x = torch.randn(3, 160, device=device)
    for is_on in (False, True):
        with torch.autocast(device, bf16, enabled=is_on):
            found, wanted = model(x), twin(x)
        assert found.dtype == wanted.dtype
        assert_near(found, wanted, 0.01 if is_on or weights else 1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("weights", SCHEMES)
def test_quantising_takes_little_more_memory(device, weights):
    layer = nn.Linear(8192, 32768, device=device, dtype=bf16)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    stored = converted(layer, weights).weight.data.nbytes
    assert torch.cuda.max_memory_allocated() - before < 1.1 * stored + 2**29
    assert torch.cuda.memory_allocated() < before
