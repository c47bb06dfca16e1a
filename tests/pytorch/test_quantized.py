"""`rr.quantize` beside PyTorch's own arithmetic, and under its tracers."""

import pytest

import rocroller as rr

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def compiled(function, device, **options):
    backend = "inductor" if device == "cuda" else "aot_eager"
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def arch_for(device):
    """A tensor on the host needs one, or NumPy does the work."""
    return "gfx950" if device == "cpu" else None


def assert_same(found, expected):
    assert repr(found) == repr(expected)
    assert found.scales.stride() == expected.scales.stride()
    assert torch.equal(found.data.view(torch.uint8), expected.data.view(torch.uint8))
    assert torch.equal(found.scales, expected.scales)


def test_codes_are_pytorchs_quotients(device):
    x = torch.randn(16, 512).bfloat16()
    blocks = x.float().unflatten(-1, (-1, 128))
    scales = blocks.abs().amax(-1) / torch.tensor([448.0])
    codes = (blocks / scales[..., None]).flatten(1).to(torch.float8_e4m3fn)
    q = rr.quantize(x.to(device), rr.fp8, block=(1, 128), arch=arch_for(device))
    assert q.data.device.type == device
    assert torch.equal(q.data.cpu().view(torch.uint8), codes.view(torch.uint8))
    assert torch.equal(q.scales.cpu(), scales)
    assert q.scales.stride() == (1, 16)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "block"), [(rr.i8, (1, 32)), (rr.fp6, None), (rr.i8, (1, None))], ids=str
)
def test_inside_a_whole_graph(device, dtype, block):
    def function(x):
        return rr.quantize(x + 1, dtype, block=block, arch=arch_for(device))

    graph = compiled(function, device, dynamic=True)
    for shape in [(5, 70), (9, 99)]:
        x = torch.randn(shape, device=device)
        assert_same(graph(x), function(x))


@rr.jit
def doubled(x, with_input):
    q = rr.quantize(2 * x, rr.i8, block=(1, 32))
    return (x + 0, q.T, rr.quantize(x)) if with_input else (q,)


def test_a_graph_hands_a_jitted_result_to_a_product(device):
    def function(x, w):
        (q,) = doubled(x, False)
        return rr.matmul(q, w.T, out_dtype=rr.f32), doubled(x, True)

    x = torch.randn(8, 64, device=device)
    w = rr.quantize(torch.randn(16, 64, device=device), rr.i8, block=(1, 32))
    y, (same, transposed, mx) = compiled(function, device)(x, w)
    q = rr.quantize(2 * x, rr.i8, block=(1, 32))
    torch.testing.assert_close(y, q.dequantize() @ w.dequantize().T)
    assert torch.equal(same, x)
    assert_same(transposed, q.T)
    assert_same(mx, rr.quantize(x))


def test_a_kernel_is_exported_and_takes_no_scaled_out_there(device):
    x = torch.randn(8, 64, device=device)
    kernel = rr.compile(lambda x: rr.quantize(x), x)

    class Codes(torch.nn.Module):
        def forward(self, x):
            return kernel(x).data

    out = kernel(x)
    assert torch.equal(torch.export.export(Codes(), (x,)).module()(x), out.data)
    with pytest.raises(Exception, match="no Scaled"):
        compiled(lambda x: kernel(x, out=out), device)(x)
