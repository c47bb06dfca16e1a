"""The PyTorch layer: on CPU tensors through the emulator, and again on the machine's GPU."""

import copy

import pytest

import rocroller as rr

torch = pytest.importorskip("torch")
functional = torch.nn.functional
on_gpu = pytest.mark.parametrize(
    "device", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


def random(device, *shape):
    return torch.randn(shape, device=device).bfloat16()


def compiled(function, device, **options):
    """Inductor needs a C++ compiler for CPU tensors."""
    backend = "inductor" if device == "cuda" else "aot_eager"
    return torch.compile(function, backend=backend, **{"fullgraph": True, **options})


def assert_close(result, exact):
    torch.testing.assert_close(result.double(), exact.double(), rtol=2**-7, atol=2**-9)


def ranges_of(work):
    with rr.trace.timers() as seen:
        work()
    return {name for name in seen if not name.startswith("launch")}


@pytest.mark.parametrize("activation", [None, rr.silu, "GELU"])
@pytest.mark.parametrize("bias", [True, False])
def test_linear_loads_the_same_state_dict(device, activation, bias):
    theirs = torch.nn.Linear(64, 48, bias, device, torch.bfloat16)
    ours = rr.nn.Linear(64, 48, bias, device, torch.bfloat16, activation=activation)
    ours.load_state_dict(theirs.state_dict())
    after = {None: lambda y: y, rr.silu: functional.silu, "GELU": functional.gelu}[activation]
    for shape in [(2, 5, 64), (64,), (0, 64)]:
        x = random(device, *shape)
        with torch.inference_mode():
            result = copy.deepcopy(ours)(x)
        assert result.dtype == x.dtype
        assert_close(result, after(copy.deepcopy(theirs).double()(x.double())))


def test_an_unknown_activation_is_refused():
    with pytest.raises(rr.Error, match="use one of relu"):
        rr.nn.Linear(8, 8, activation="swish")


def test_kernels_stay_in_one_graph_with_dynamic_rows(device):
    w, bias = random(device, 48, 64), random(device, 48)

    def pair(x, w, bias, scale):
        y = (x @ w.T + bias) * scale
        return rr.silu(y), y.astype(rr.f32)

    kernel = rr.compile(pair, random(device, 16, 64), w, bias, 1.0)
    layer = rr.nn.Linear(48, 64, device=device, dtype=torch.bfloat16, activation="relu")

    def model(x):
        gated, wide = kernel(x * 2, w, bias, 0.5)
        return rr.matmul(layer(gated), w.T, wide, alpha=2.0, beta=-1.0, out_dtype=torch.float32) + 1

    fast = compiled(model, device, dynamic=True)
    with torch.no_grad():
        for rows, stance in [(24, "default"), (40, "fail_on_recompile")]:
            x = random(device, rows, 64)
            with torch.compiler.set_stance(stance):
                assert torch.equal(fast(x), model(x))


def test_outputs_given_and_column_major_under_compile(device):
    x = random(device, 32, 48).T
    double, triple = rr.compile(lambda x: x * 2, x), rr.compile(lambda x: x * 3, x)

    def model(kernel, x, out):
        rr.matmul(kernel(x), x.T, out=out)
        return kernel(x) + 1

    fast = compiled(model, device)
    for kernel in (double, triple):
        out, wanted = random(device, 48, 48), random(device, 48, 48)
        assert torch.equal(fast(kernel, x, out), model(kernel, x, wanted))
        assert torch.equal(out, wanted)


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_scaled_operands_under_compile(device):
    x, w = (rr.quantize(torch.randn(rows, 128), rr.fp4) for rows in (16, 32))
    assert torch.equal(compiled(lambda x, w: rr.matmul(x, w.T), device)(x, w), rr.matmul(x, w.T))


def test_precompile_covers_a_range_of_rows(device):
    most = 300 if device == "cuda" else 40
    w, model = random(device, 80, 96), rr.nn.Linear(96, 80, device=device, dtype=torch.bfloat16)
    kernels = rr.precompile(random(device, 8, 96), w.T, m=range(1, most))
    assert 1 <= len(kernels) <= 20
    rr.precompile(torch.nn.Sequential(model), m=range(1, most))
    for rows in range(1, most, 19):
        x = random(device, rows, 96)
        seen = ranges_of(lambda x=x: (rr.matmul(x, w.T), model(x), model(x[None])))
        assert not seen & {"generate", "cache", "load"}


@on_gpu
def test_side_streams(device):
    x, w, side = random(device, 512, 512), random(device, 256, 512), torch.cuda.Stream()
    wanted = rr.matmul(x * 2, w.T)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**8)
        late = x * 2
        current = rr.matmul(late, w.T)
    named = rr.matmul(late, w.T, stream=side)
    side.synchronize()
    assert torch.equal(current, wanted) and torch.equal(named, wanted)


@on_gpu
def test_graph_capture_with_no_call_before(device):
    x, w = random(device, 200, 4096), random(device, 136, 4096)
    split = rr.compile(lambda x, w: x @ w.T, x, w, solution={"stream_k": "Standard"})
    rr.precompile(x, w.T, m=range(190, 210))
    graph, results = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        seen = ranges_of(lambda: results.extend([rr.matmul(x, w.T), split(x, w)]))
    assert not seen & {"generate", "cache", "load"}
    for _ in range(3):
        x.copy_(random(device, 200, 4096))
        graph.replay()
        for result in results:
            assert_close(result, x.double() @ w.double().T)


@on_gpu
def test_compile_with_graphs(device):
    layer = rr.nn.Linear(256, 256, device=device, dtype=torch.bfloat16, activation="silu")
    fast = compiled(lambda x: layer(layer(x) * 2), device, mode="reduce-overhead")
    with torch.no_grad():
        for _ in range(4):
            x = random(device, 64, 256)
            assert torch.equal(fast(x), layer(layer(x) * 2))
