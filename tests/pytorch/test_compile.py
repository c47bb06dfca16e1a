"""What the back end does with whole graphs: mutation, dynamic shapes, gradients and its options."""

import subprocess
import sys
from importlib import metadata

import pytest

import rocroller as rr

torch = pytest.importorskip("torch")
from support.compiled import assert_same, check, compiled, copies, planned  # noqa: E402
from support.ptx import simulated_hopper  # noqa: E402

F = torch.nn.functional
slow = pytest.mark.slow


def half(*shape, device="cpu"):
    return torch.randn(shape, device=device).bfloat16()


def block(x, norm, gate, up, down):
    h = F.rms_norm(x, x.shape[-1:], norm)
    return x + F.linear(F.silu(F.linear(h, gate)) * F.linear(h, up), down)


def weights(device="cpu"):
    return [half(*shape, device=device) / 8 for shape in [(64,), (96, 64), (96, 64), (64, 96)]]


def test_a_gated_layer_is_three_kernels_and_the_log_says_so(device, capsys):
    with rr.settings.override(log_level="Verbose"):
        plans = check(lambda *a: block(*a).cumsum(0), half(5, 64), *weights(), device=device)
    assert (len(plans.kernels), plans.left) == (3, ["cumsum"])
    log = capsys.readouterr().out
    assert "fused   1 × mm, silu, mul\n" in log
    assert "left    1 × aten.cumsum.default: it does not add up" in log


@slow
@pytest.mark.parametrize("arch", ["gfx90a", "gfx950", "gfx1100", "gfx1201", "sm_90a"])
def test_other_chips(arch):
    with simulated_hopper():
        plans = check(block, half(2, 5, 64), *weights(), arch=arch)
    assert not plans.left


@slow
def test_pytorch_finds_it_by_its_name_alone():
    if not metadata.entry_points(group="torch_dynamo_backends", name="rocroller"):
        pytest.skip("the package is not installed")
    code = "import torch; f = torch.compile(lambda x: x * 2 + 1, backend='rocroller'); "
    code += "print(f(torch.ones(2)))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout == "tensor([3., 3.])\n"
    assert "on the emulator" in done.stderr


@slow
@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"options": {"max_autotune": True}}, "no option 'max_autotune'"),
        ({"mode": "max-autotune"}, "no mode 'max-autotune'; use default or reduce-overhead"),
        ({"options": {"arch": "gfx9"}}, "gfx9"),
    ],
)
def test_what_it_does_not_know_is_refused(given, message):
    from rocroller.torch.compiler import backend

    torch.compiler.reset()
    with pytest.raises(Exception, match=message):
        torch.compile(lambda x: x + 1, backend=backend, **given)(torch.ones(2))


def update(cache, length, new):
    cache.index_copy_(1, length + torch.arange(new.shape[1], device=new.device), new * 2)
    length.add_(new.shape[1])
    return cache.sum(1)


@slow
def test_a_cache_is_updated_where_it_lies(device):
    plans = check(update, half(2, 40, 16), torch.tensor(7), half(2, 3, 16), device=device)
    (cache,) = [each for each in plans[0].inputs if each.shape == (2, 40, 16)]
    whole = [x for step in plans.kernels for x in step.writes if x.shape == cache.shape]
    assert (whole, plans.left) == ([cache], [])


def swap(a, b):
    kept = a.clone()
    a.copy_(b)
    b.copy_(kept)


def shift(a, b):
    a.copy_(a.roll(1, 0) + b)


def read_before_and_after(a, b):
    before = a * 2
    a[1:3] = b[:2]
    return before, a + 1


def return_the_update(a, b):
    updated = a.index_copy(0, torch.arange(2, device=a.device), b[:2])
    a.copy_(updated)
    return updated


def normalise_in_place(a, b):
    a.div_(a.sum(-1, True))
    b.T.mul_(2)


def through_a_view_of_bits(a, b):
    old = a.view(torch.int32)
    b.copy_(old.float())
    a.add_(1)


def clear_what_is_viewed_as_bits(a, b):
    bits = (a.view(torch.int32).T + 1).contiguous()
    a.zero_()
    return bits


def counters(a, b):
    a[0].add_(1)
    a[:, 2].sub_(b[:, 0])
    b.zero_()


MUTATIONS = [swap, shift, read_before_and_after, return_the_update, normalise_in_place]
MUTATIONS += [through_a_view_of_bits, clear_what_is_viewed_as_bits, counters]


@slow
@pytest.mark.parametrize("function", MUTATIONS)
def test_writes_to_inputs(function, device):
    check(function, torch.rand(72, 72), torch.rand(72, 72), device=device)


@slow
def test_results_share_memory_just_where_pytorchs_do(device):
    def function(x):
        y = x + 1
        return x.clone(), x[1:], y, y.T, y.clone()

    x = torch.randn(4, 8, device=device)
    found, wanted = compiled(function, device)(x), function(x)
    assert_same(found, wanted)
    assert [y.stride() for y in found] == [y.stride() for y in wanted]
    memory = [each.untyped_storage().data_ptr() for each in (x, *found)]
    assert [memory.index(each) for each in memory] == [0, 1, 0, 3, 3, 5]


@slow
def test_inputs_that_are_not_aligned_or_overlap(device):
    def function(x, w, total):
        total.add_(x @ w)
        return total * 2

    run, w = compiled(function, device), half(32, 32, device=device)
    for start in (0, 1, 8, 3):
        x, total = (half(300, device=device)[start : start + 256].view(8, 32) for _ in range(2))
        ours, theirs = copies((x, w, total)), copies((x, w, total))
        assert_same((run(*ours), ours), (function(*theirs), theirs))
    ours, theirs = w.clone(), w.clone()
    assert_same(run(ours[:8], ours, ours[4:12]), function(theirs[:8], theirs, theirs[4:12]))
    assert_same(ours, theirs)


@slow
def test_one_graph_serves_every_size_and_number(device):
    def function(x, past, first, scale, *rest):
        joined = torch.cat([past, block(x, *rest)], 1)
        positions = torch.arange(first, first + joined.shape[1], device=x.device)
        return joined, (joined * scale).softmax(1) + positions[:, None] / 64, joined.shape[1]

    run, rest = compiled(function, device, dynamic=True, fullgraph=True), weights(device)
    with planned() as plans, torch.no_grad():
        for batch, new, old, scale in ((2, 3, 5, 0.5), (3, 17, 2, -1.5), (5, 2, 40, 0.25)):
            args = half(batch, new, 64, device=device), half(batch, old, 64, device=device)
            args += (new + 9, scale, *rest)
            assert_same(run(*args), function(*args), 0.03)
    assert (len(plans), plans.left) == (1, [])


@slow
def test_what_no_plan_can_do_runs_in_pytorch(device, capsys):
    def positions(x, first):
        return torch.arange(first, first + x.shape[0], device=x.device) + x

    run, x = compiled(positions, device, dynamic=True), torch.arange(5, device=device)
    for first in (3, 2**31 - 2, 2**40):
        assert_same(run(x, first), positions(x, first))
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert not check(lambda x: x[x > 0] * 2, torch.randn(9), device=device)
    assert "leaves a whole graph to PyTorch: it has sizes" in capsys.readouterr().err


@slow
def test_gradients_are_pytorchs(device):
    def loss(x, *rest):
        q = block(x, *rest).view(1, -1, 2, 32).transpose(1, 2)
        attended = F.scaled_dot_product_attention(q, q, q, is_causal=True)
        return F.layer_norm(attended, (32,))[..., 0].float().sum()

    given = [
        each.float().requires_grad_() for each in (half(12, 64, device=device), *weights(device))
    ]
    with planned() as plans:
        found = torch.autograd.grad(compiled(loss, device)(*given), given)
    assert_same(found, torch.autograd.grad(loss(*given), given), 1e-3)
    assert len(plans) == 2
    assert "mm" not in plans.left


@slow
def test_with_batch_invariant_each_result_is_rounded_from_the_next_call_on(device):
    def function(x):
        return (x * 3 + 1) * 7 - x

    run, x = compiled(function, device), half(64, device=device)
    assert not torch.equal(run(x), function(x))
    with rr.settings.override(batch_invariant=True):
        assert torch.equal(run(x), function(x))


@slow
def test_it_follows_autocast(device):
    def function(x, *rest):
        with torch.autocast(x.device.type, torch.bfloat16):
            q = block(x, *rest)[None, None]
            return F.scaled_dot_product_attention(q, q, q)

    given = [each.float() for each in (half(12, 64), *weights())]
    assert not check(function, *given, device=device).left


@slow
@pytest.mark.parametrize("form", [None, "int4", "fp8", "mxfp4"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_converted_layers_are_fused_like_any_product(form, dynamic, device):
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.both, self.down = torch.nn.Linear(256, 512), torch.nn.Linear(256, 256, False)

        def forward(self, x):
            gate, up = self.both(x).chunk(2, -1)
            return x + self.down(F.gelu(gate) * up)

    layer = rr.nn.convert(Layer().to(device, torch.bfloat16), form)
    plans = check(layer, half(3, 5, 256), device=device, dynamic=dynamic)
    assert (len(plans.kernels), plans.left) == (2, [])


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("waits", [False, True])
def test_reduce_overhead_replays_graphs_and_keeps_earlier_results(waits, device, monkeypatch):
    @torch.library.custom_op("tests::through_the_host", mutates_args=())
    def through_the_host(x: torch.Tensor) -> torch.Tensor:
        return x.cpu().to(x.device)

    through_the_host.register_fake(torch.empty_like)

    def step(x, cache, length, *rest):
        total = update(cache, length, block(x, *rest))
        return through_the_host(total) if waits else total

    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda x: replays.append(replay(x)))
    run, rest, results = compiled(step, device, mode="reduce-overhead"), weights(device), []
    with torch.no_grad():
        for _ in range(2):
            state = half(2, 16, 64, device=device), torch.tensor(0, device=device)
            twin = copies(state)
            for x in [half(2, 1, 64, device=device) for _ in range(8)]:
                results.append((run(x, *state, *rest), step(x, *twin, *rest), state, twin))
    for found, wanted, state, twin in results:
        assert_same((found, state), (wanted, twin), 0.03)
    assert len(replays) == 0 if waits else len(replays) >= 12
