"""PyTorch knows of every call and every write: in autograd, and in each tracer and transform."""

import importlib
import io
import subprocess
import sys
from pathlib import Path

import pytest

import rocroller as rr
from rocroller.api import autograd

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*trace.*")


def whole(device, *shape):
    """Small integers, so that every product is exact."""
    return torch.randint(-3, 4, shape, device=device).bfloat16()


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@rr.jit
def scaled_product(x, w, s, n=3):
    return x @ w.T * (1 / s) + n


def calls(device):
    """Each way to call a kernel, and the same in PyTorch alone."""
    w = whole(device, 16, 32)
    kernel = rr.compile(lambda x, w, s, n: x @ w.T * (1 / s) + n, whole(device, 8, 32), w, 1.0, 1)
    layer = rr.nn.Linear(32, 16, False, activation="relu")
    layer.weight = torch.nn.Parameter(w)

    def into(x):
        out = x.new_empty(x.shape[0], 16, dtype=torch.float32)
        rr.matmul(x, w.T, out=out)
        return out + 1

    return {
        "matmul": (lambda x: rr.matmul(x, w.T, alpha=2), lambda x: 2 * x @ w.T),
        "kernel": (lambda x: kernel(x, w, 0.5, 3), lambda x: 2 * x @ w.T + 3),
        "jit": (lambda x: scaled_product(x, w, s=0.5), lambda x: 2 * x @ w.T + 3),
        "layer": (layer, lambda x: torch.relu(x @ w.T)),
        "out": (into, lambda x: (x @ w.T).float() + 1),
    }


def reloaded(save, load, program):
    save(program, file := io.BytesIO())
    file.seek(0)
    return load(file)


def exported(function, x, strict=False):
    rows = {"x": {0: torch.export.Dim("rows")}}
    program = torch.export.export(Module(function), (x,), dynamic_shapes=rows, strict=strict)
    return reloaded(torch.export.save, torch.export.load, program).module()


def with_make_fx(function, x, **options):
    from torch.fx.experimental.proxy_tensor import make_fx

    graph = make_fx(function, **options)(x)
    assert "rocroller.call" in graph.code
    return graph


def with_jit(function, x):
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this PyTorch no longer has torch.jit.trace")
    traced = torch.jit.trace(Module(function), (x,), check_trace=False)
    return reloaded(torch.jit.save, torch.jit.load, traced)


TRACERS = {
    "make_fx": with_make_fx,
    "pre-dispatch": lambda function, x: with_make_fx(function, x, pre_dispatch=True),
    "export": exported,
    "strict export": lambda function, x: exported(function, x, strict=True),
    "jit": with_jit,
    "vmap": lambda function, x: lambda x: torch.vmap(function)(torch.stack([x * 0, x]))[1],
    "functionalize": lambda function, x: torch.func.functionalize(function),
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_traced_call_computes_on_new_data(device, tracer):
    for name, (ours, theirs) in calls(device).items():
        traced, x = TRACERS[tracer](ours, whole(device, 8, 32)), whole(device, 8, 32)
        assert torch.equal(traced(x), theirs(x)), name


def test_fake_tensors_get_shapes_and_types(device):
    from torch._subclasses.fake_tensor import FakeTensorMode

    x = whole(device, 8, 32)
    for ours, theirs in calls(device).values():
        with FakeTensorMode(allow_non_fake_inputs=True) as mode:
            fake = ours(mode.from_tensor(x))
        assert (fake.shape, fake.dtype) == (theirs(x).shape, theirs(x).dtype)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_an_exported_kernel_runs_in_a_process_that_never_compiled_it(device, tmp_path):
    (ours, theirs), x = calls(device)["kernel"], whole(device, 8, 32)
    torch.export.save(torch.export.export(Module(ours), (x,), strict=True), tmp_path / "m.pt2")
    torch.save((x, theirs(x)), tmp_path / "data.pt")
    program = (
        "import rocroller.nn, torch; x, y = torch.load('data.pt');"
        "assert torch.equal(torch.export.load('m.pt2').module()(x), y)"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_a_call_as_exported_programs_store_it_still_runs(device):
    text = (Path(__file__).parents[1] / "samples" / "call-1.txt").read_text()
    x = rr.quantize(whole(device, 16, 128))
    tensors = [x.data, x.scales] * 2
    importlib.import_module("rocroller.nn")
    (result,) = torch.ops.rocroller.call(text, "", tensors, [16, 128] * 2, [2.0])
    assert torch.equal(result, 2 * x.dequantize() @ x.dequantize().T)


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
@pytest.mark.parametrize("own_types", [False, True])
def test_scaled_inside_a_whole_graph(device, own_types):
    operand = rr.quantize(whole(device, 16, 128))
    data, scales, dtype = operand.data, operand.scales, rr.fp4
    if own_types:
        data, scales = data.view(torch.float4_e2m1fn_x2), scales.view(torch.float8_e8m0fnu)
        dtype = None

    def gram(data, scales):
        x = rr.scaled(data, scales, dtype)
        return rr.matmul(x, x.T, out_dtype=rr.f32)

    fast = torch.compile(gram, backend="aot_eager", fullgraph=True, dynamic=own_types)
    assert torch.equal(fast(data, scales), operand.dequantize() @ operand.dequantize().T)


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_work_that_no_graph_can_hold_breaks_it_or_is_refused(device):
    x, kernel = whole(device, 8, 32), rr.compile(lambda x: x * 2, whole(device, 8, 32))

    def bound(x):
        launch = kernel.bind(x)
        launch.run()
        return launch.outputs[0]

    for function in (
        lambda x: rr.quantize(x * 2).dequantize(),
        lambda x: kernel(x, stream=0),
        bound,
    ):
        with pytest.raises(rr.Error, match="PyTorch cannot trace"):
            with_make_fx(function, x)
        assert torch.equal(torch.compile(function, backend="aot_eager")(x).float(), x.float() * 2)


def test_autograd_sees_a_write_to_a_saved_tensor(device):
    x = whole(device, 32, 32)
    kernel = rr.compile(lambda x: x * 2, x)
    writes = [
        lambda y: rr.matmul(x, x, out=y),
        lambda y: kernel(x, out=y),
        lambda y: kernel(x[:8], out=y[8:16]),
        lambda y: kernel.bind(x, out=y).run(),
    ]
    for write in writes * 2:  # a repeated call takes another path
        h, y = x.clone().requires_grad_(), x.clone()
        loss = (h * y).sum()
        write(y)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_an_out_with_a_history_is_refused(device):
    x = whole(device, 32, 32)
    y = x.clone().requires_grad_() * 2
    with pytest.raises(rr.Error, match="out requires grad"):
        rr.matmul(x, x, out=y)
    with torch.no_grad():
        assert torch.equal(rr.matmul(x, x, out=y), x @ x)


def test_a_cut_gradient_is_warned_of_once(device, monkeypatch, recwarn):
    monkeypatch.setattr(autograd, "_has_warned", False)
    h = whole(device, 32, 32).requires_grad_()
    with torch.no_grad():
        rr.matmul(h, h)
    assert not recwarn
    assert not any(rr.matmul(h, h).requires_grad for _ in range(2))
    assert [(each.filename, "detached" in str(each.message)) for each in recwarn] == [
        (__file__, True)
    ]


def test_no_transform_takes_a_missing_derivative_for_zero(device):
    x = whole(device, 8, 32)
    for ours, _ in calls(device).values():
        with pytest.raises(rr.Error, match="no backward pass"):
            torch.func.grad(lambda x, ours=ours: ours(x).sum())(x)
        with pytest.raises(rr.Error, match="no backward pass"):
            torch.func.jvp(ours, (x,), (x,))


@pytest.mark.filterwarnings("ignore:.*(prototype|Sparse|beta)")
def test_tensors_without_plain_memory_are_refused_by_name(device):
    from torch.testing._internal.two_tensor import TwoTensor

    x = whole(device, 8, 32)
    odd = {
        "TwoTensor": TwoTensor(x, x),
        "sparse": x.to_sparse(),
        "nested": torch.nested.nested_tensor([x, x[:3]]),
    }
    for ours, _ in list(calls(device).values())[:4]:
        for name, tensor in odd.items():
            with pytest.raises(rr.Error, match=name):
                ours(tensor)


def test_a_refusal_that_autocast_caused_says_so(device):
    x = whole(device, 8, 32)
    with torch.autocast(device, torch.bfloat16), pytest.raises(rr.Error, match="autocast is on"):
        rr.matmul(x, x.float().T)
