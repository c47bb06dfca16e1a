"""`rr.nn.Linear` in place of another layer gives the same function, or says why it cannot."""

import copy
import pickle

import pytest

import rocroller as rr

torch = pytest.importorskip("torch")


class Doubled(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def changed(change):
    layer = torch.nn.Linear(8, 8)
    change(layer)
    return layer


NOT_PLAIN = {
    "no torch.nn.Linear": [lambda: torch.nn.Conv1d(8, 8, 1)],
    "forward of its own": [
        lambda: Doubled(8, 8),
        lambda: changed(lambda layer: setattr(layer, "forward", torch.relu)),
    ],
    "hooks": [
        lambda: changed(lambda layer: layer.register_forward_hook(lambda *_: None)),
        lambda: changed(lambda layer: layer.register_forward_pre_hook(lambda *_: None)),
        lambda: torch.nn.LazyLinear(8),
    ],
    "hooks|computed": [lambda: changed(torch.nn.utils.parametrizations.orthogonal)],
}


@pytest.mark.parametrize("reason", NOT_PLAIN)
def test_a_layer_that_does_more_than_its_product_is_refused(reason):
    for make in NOT_PLAIN[reason]:
        with pytest.raises(rr.Error, match=reason):
            rr.nn.Linear.of(make())


def test_of_keeps_the_activation_the_target_and_the_mode():
    layer = rr.nn.Linear(8, 8, activation="gelu", arch="gfx950").eval()
    for other in (rr.nn.Linear.of(layer), rr.nn.Linear.of(pickle.loads(pickle.dumps(layer)))):
        assert (other.activation, other.arch, other.training) == ("gelu", "gfx950", False)


def test_a_users_function_is_not_taken_for_ours_by_its_name():
    def gelu(x):
        return x

    with pytest.raises(rr.Error, match="only the name"):
        rr.nn.Linear(8, 8, activation=gelu)
    assert rr.nn.Linear(8, 8, activation=torch.nn.functional.gelu).activation == "gelu"


def test_a_transformer_layers_fast_path_does_not_skip_the_activation(device):
    ours = torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True, device=device).eval()
    theirs, x = copy.deepcopy(ours), torch.randn(2, 5, 32, device=device)
    theirs.linear2 = torch.nn.Sequential(theirs.linear2, torch.nn.Tanh())
    ours.linear2 = rr.nn.Linear.of(ours.linear2, activation="tanh")
    with torch.no_grad():
        attended = theirs.norm1(x + theirs.self_attn(x, x, x)[0])
        wanted = theirs.norm2(attended + theirs._ff_block(attended))
        torch.testing.assert_close(copy.deepcopy(ours)(x), wanted, rtol=1e-4, atol=1e-4)


def test_parents_that_would_misplace_the_activation_refuse_the_layer():
    adapter, attention = torch.nn.Module(), torch.nn.MultiheadAttention(8, 2)
    for parent, name in ((adapter, "base_layer"), (attention, "out_proj")):
        setattr(parent, name, rr.nn.Linear(8, 8))
        with pytest.raises(rr.Error, match="with no activation"):
            setattr(parent, name, rr.nn.Linear(8, 8, activation="relu"))


def test_a_mixed_model_runs_under_autocast(device):
    theirs = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Linear(32, 16)).to(device)
    ours = torch.nn.Sequential(theirs[0], rr.nn.Linear.of(theirs[1]))
    x = torch.randn(8, 32, device=device)
    with torch.no_grad(), torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(ours(x), theirs(x), rtol=2**-6, atol=2**-8)
