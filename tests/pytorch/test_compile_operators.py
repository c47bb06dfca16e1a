"""Each rule of the back end against eager PyTorch, with how many kernels it takes."""

import math

import pytest

torch = pytest.importorskip("torch")
from support.compiled import check  # noqa: E402

F = torch.nn.functional
pytestmark = pytest.mark.slow
BIG = 2**40


def half(*shape):
    return torch.randn(shape).bfloat16()


def ids(high, *shape):
    return torch.randint(high, shape)


def awkward():
    values = [0.0, -0.0, 0.5, -1.5, 2.5, 3.0, -7.25, 1e-3, 30.0, math.inf, -math.inf, math.nan]
    return torch.tensor(values).repeat(3, 1)


def wide_integers():
    values = [0, 1, -1, 2**31 - 1, 2**31, -(2**31) - 1, 2**32 - 1, 2**32, BIG + 5, -BIG, 7, -7]
    return torch.tensor(values)[:, None], torch.tensor(values)[None]


def rotary(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def interleaved(x):
    return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)


def residual_and_norm(x, residual, weight):
    total = x + residual
    wide = total.float()
    return total, weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, True) + 1e-6)).to(x.dtype)


def halves_of_a_product(x, w):
    gate, up = F.linear(x, w).chunk(2, -1)
    return F.silu(gate) * up


def routed(x, router, w):
    weights, experts = F.linear(x, router).float().softmax(-1).topk(2)
    keys, order = experts.flatten().sort(stable=True)
    ends = torch.histc(keys.float(), 12, 0, 11).cumsum(0, dtype=torch.int32)
    y = torch._grouped_mm(x[order // 2], w.mT, ends)
    y = torch.empty_like(y).index_copy(0, order, y)
    return (y.view(-1, 2, y.shape[-1]) * weights[..., None]).sum(1).to(x.dtype), keys, ends


UNARY = "neg abs exp expm1 log log2 log1p sqrt rsqrt sin cos erf tanh sigmoid relu floor ceil round"
UNARY += " reciprocal isnan isinf logical_not"
# Name -> the function, what makes its arguments, and the most kernels that it may take.
FUSED = {
    "functions": (lambda x: [getattr(x, f)() for f in UNARY.split()], lambda: [awkward()], 2),
    "activations": (
        lambda x: (F.silu(x), F.gelu(x), F.gelu(x, approximate="tanh"), F.softplus(x, 2, 5)),
        lambda: [torch.randn(5, 33) * 4],
        1,
    ),
    "limits": (
        lambda x, y: (x.clamp(-1, 2), x.clamp(max=y), F.hardtanh(x), F.leaky_relu(x, 0.2)),
        lambda: [awkward(), torch.randn(12)],
        1,
    ),
    "powers": (
        lambda x, y: (x**3, x**-0.5, x**1.7, x**y, 2**y, 1 - x, x.addcmul(y, y, value=2)),
        lambda: [torch.rand(4, 9) + 0.1, torch.randn(9)],
        1,
    ),
    "mixed types": (
        lambda x, i, b: (
            x + i,
            i / 4,
            b + b,
            b * x,
            torch.where(b, i, 0.5),
            i > 1.5,
            x.to(i.dtype),
        ),
        lambda: [half(3, 8) * 9, ids(9, 8).int(), ids(2, 3, 1).bool()],
        1,
    ),
    "small integers wrap": (
        lambda a, b: ((a + b) // 2, (a * b).to(torch.int32), ~a, a > 100),
        lambda: [ids(256, 4, 16).byte(), ids(256, 4, 16).byte()],
        1,
    ),
    "64-bit integers": (
        lambda a, b: (a + b, a - b, a < b, a >= b, a == b, a.maximum(b), (a - 1).float(), a.abs()),
        wide_integers,
        2,
    ),
    "64-bit constants": (
        lambda a, b: (a + BIG, (a & b) ^ -BIG, a.int(), a.bool(), torch.where(a < b, a, -BIG)),
        wide_integers,
        2,
    ),
    "positions": (
        lambda x: (
            x + (torch.arange(3, 39, 3, device=x.device) % 5 - 7) // 3,
            x.tril(1),
            x.triu(-1),
        ),
        lambda: [torch.randn(7, 12)],
        None,
    ),
    "a test sees the rounded value": (
        lambda x: (x * 1.001 == x, (x / 3) == (x / 3).amax(-1, True)),
        lambda: [half(6, 40)],
        2,
    ),
    "rotary, with a batch that shares its angles": (
        lambda x, cos, sin: rotary(x.transpose(1, 2), cos, sin),
        lambda: [half(3, 5, 4, 32), half(1, 1, 5, 32), half(1, 1, 5, 32)],
        1,
    ),
    "interleaved pairs": (interleaved, lambda: [half(2, 3, 16)], 1),
    "five axes that do not merge": (
        lambda x, y: x.permute(3, 0, 4, 2, 1).contiguous() + y,
        lambda: [torch.randn(2, 3, 4, 5, 6), torch.randn(5, 1, 6, 1, 3)],
        1,
    ),
    "a reshape of a transpose": (
        lambda x: (x.T * 2).reshape(4, 15) + 1,
        lambda: [torch.randn(6, 10)],
        2,
    ),
    "joins": (
        lambda x, y: (torch.cat([x, y, x], 1)[:, 2:-1] * 2, F.pad(x, (1, 2, 0, 1), value=3)),
        lambda: [torch.randn(4, 5), half(4, 3)],
        2,
    ),
    "repeats": (
        lambda x: (x.roll(2, 1), x.repeat(2, 3), x.repeat_interleave(2, 0), x.unbind(0)[1] + 1),
        lambda: [torch.randn(4, 5)],
        2,
    ),
    "views that only strides describe": (
        lambda x: ((x + 1).unfold(1, 3, 2) * 2, (x * 3).diagonal() + 1),
        lambda: [torch.randn(6, 9)],
        3,
    ),
    "look-ups": (
        lambda x, i, j: (F.embedding(i, x), x[i - 3, j], x[:, j], x.index_select(1, j[0])),
        lambda: [torch.randn(7, 9), ids(7, 2, 5), ids(9, 2, 5)],
        1,
    ),
    "look-ups that are apart": (
        lambda x, i, j: (x[i, :, j], x[:, i, j], x.gather(2, j.expand(4, 3, 5))),
        lambda: [torch.randn(4, 4, 6), ids(4, 3, 1), ids(6, 5)],
        1,
    ),
    "stores at positions": (
        lambda x, i, y: (x.index_copy(1, i, y), x.scatter(1, i.expand(2, 3), 9.0)),
        lambda: [torch.randn(4, 8), torch.tensor([6, 0, 3]), torch.randn(4, 3)],
        4,
    ),
    "residual and norm": (residual_and_norm, lambda: [half(5, 96), half(5, 96), half(96)], 1),
    "norms": (
        lambda x, w: (F.layer_norm(x, (7, 20)), F.layer_norm(x, (20,), w, w), F.rms_norm(x, (20,))),
        lambda: [torch.randn(3, 7, 20), torch.randn(20)],
        3,
    ),
    "a norm of values so small that its default eps counts": (
        lambda x: torch.ops.aten._fused_rms_norm(x, [20], None, None)[0],
        lambda: [half(3, 20) * 1e-3],
        1,
    ),
    "softmax": (
        lambda x: (x.softmax(-1), x.log_softmax(0), x[:, :5].softmax(1), F.normalize(x)),
        lambda: [torch.randn(19, 33)],
        4,
    ),
    "sums": (
        lambda x: (
            x.sum(),
            x.sum(0),
            x.mean((1, 2)),
            x.var(-1),
            torch.var_mean(x, 1, correction=0),
        ),
        lambda: [torch.randn(3, 11, 20)],
        6,
    ),
    "reductions of reductions": (
        lambda x: (x.softmax(-1).sum(0), x - x.mean(), x / x.sum(0) - x.amax(1, True)),
        lambda: [torch.rand(17, 23)],
        6,
    ),
    "extremes": (
        lambda x: (x.amax(1), x[:, :9].min(1), x.argmax(1), x.argmin(), x.T.max(1)),
        lambda: [awkward()],
        6,
    ),
    "truths": (
        lambda b: (b.any(1), b.all(0), b.any(), b.sum(1), b.int().sum()),
        lambda: [torch.rand(13, 21) > 0.9],
        None,
    ),
    "a product with all after it": (
        lambda x, w, b, r: F.gelu(F.linear(x, w, b)) + r,
        lambda: [half(2, 9, 64), half(48, 64), half(48), half(2, 9, 48)],
        1,
    ),
    "swiglu": (
        lambda x, g, u: F.silu(F.linear(x, g)) * F.linear(x, u),
        lambda: [half(9, 64), half(48, 64), half(48, 64)],
        1,
    ),
    "halves of one product": (halves_of_a_product, lambda: [half(9, 64), half(96, 64)], 1),
    "lora": (
        lambda x, w, a, b: F.linear(x, w) + F.linear(F.linear(x, a), b) * 0.5,
        lambda: [half(70, 64), half(48, 64), half(16, 64), half(48, 16)],
        2,
    ),
    "q, k and v of a few rows": (
        lambda x, q, k, v, b: (F.linear(x, q, b), F.linear(x, k), F.linear(x, v)),
        lambda: [half(2, 64), half(128, 64), half(64, 64), half(64, 64), half(128)],
        2,
    ),
    "two products of different depths": (
        lambda x, w, y, v: x @ w * (y @ v),
        lambda: [half(9, 64), half(64, 24), half(9, 320), half(320, 24)],
        2,
    ),
    "a product that is used twice over": (
        lambda x, w: (lambda y: (y + y.T, y[:, 1:] - y[:, :-1]))(x @ w),
        lambda: [half(16, 32), half(32, 16)],
        2,
    ),
    "odd products": (
        lambda x, w, c: (torch.addmm(c, x.T, w, beta=0.5, alpha=2), x[:, :1].T @ w[:, :1]),
        lambda: [torch.randn(37, 5), torch.randn(37, 11), torch.randn(11)],
        4,
    ),
    "a beta of 0 ignores NaN": (
        lambda x, c: torch.addmm(c, x, x, beta=0),
        lambda: [half(16, 16), half(16) * math.nan],
        1,
    ),
    "batched products": (
        lambda q, k, v: (q @ k.mT / 4).softmax(-1) @ v,
        lambda: [half(2, 3, 10, 16), half(2, 3, 24, 16), half(2, 3, 24, 16)],
        3,
    ),
    "a broadcast operand": (
        lambda x, w: x.expand(12, 32) @ w,
        lambda: [half(1, 32), half(32, 16)],
        2,
    ),
    "each token's own matrix": (
        lambda x, w, i: torch.bmm(w[i], x[..., None])[..., 0],
        lambda: [half(4, 64), half(6, 24, 64), ids(6, 4)],
        1,
    ),
    "the largest few": (
        lambda x: (x.topk(3), x.topk(2, largest=False), x[:, :5].topk(5)),
        lambda: [torch.randperm(120).view(4, 30) - 60.0],
        None,
    ),
    "experts": (routed, lambda: [half(9, 64), torch.eye(12, 64).bfloat16(), half(12, 32, 64)], 7),
}


@pytest.mark.parametrize("name", FUSED)
def test_what_is_fused_gives_pytorchs_results(name, device):
    function, make, most = FUSED[name]
    plans = check(function, *make(), device=device)
    assert plans.kernels
    if most:
        assert not plans.left
        assert len(plans.kernels) <= most


LEFT = {
    "pow": (lambda x, n: x * 2**n, lambda: [torch.randn(16), torch.arange(16).int()]),
    "arange": (
        lambda x: x + torch.arange(2**24, 2**24 + 5, 1.0, dtype=x.dtype, device=x.device),
        lambda: [torch.zeros(5).int()],
    ),
    "_to_copy": (
        lambda number, x: x + number.cpu().int(),
        lambda: [torch.tensor(2**24 + 1, dtype=torch.float64), torch.zeros(5).int()],
    ),
    "cumsum": (lambda x: (x * 2).cumsum(1) + 1, lambda: [torch.randn(4, 9)]),
    "convolution": (
        lambda x, w: F.conv1d(x.mT * 2, w).relu(),
        lambda: [torch.randn(2, 9, 3), torch.randn(4, 3, 2)],
    ),
    "mul": (lambda a, b: a * b + 1, lambda: [x % 2**31 for x in wide_integers()]),
    "sum": (lambda a: a.sum(0), lambda: wide_integers()[:1]),
    "sin": (lambda x: x.double().sin().float() + 1, lambda: [torch.randn(8)]),
    "sort": (lambda x: (x * 2).sort()[1] + 1, lambda: [torch.randn(3, 9)]),
    "view_as_complex": (
        lambda x: torch.view_as_real(torch.view_as_complex(x + 1) * 2j) * 3,
        lambda: [torch.randn(5, 2)],
    ),
    "index_put": (
        lambda x, i: x.index_put((i,), x[:3] * 2, accumulate=True),
        lambda: [torch.randn(5, 4), torch.tensor([1, 1, 4])],
    ),
    "view": (lambda x: (x + 1).view(torch.int32) & 255, lambda: [torch.randn(4, 4)]),
}


@pytest.mark.parametrize("name", LEFT)
def test_what_no_kernel_does_is_left_to_pytorch(name, device):
    function, make = LEFT[name]
    assert name in check(function, *make(), device=device).left


def test_empty_tensors_launch_nothing(device):
    def function(x, y, w):
        return x + 1, torch.cat([x, y]) * 2, x @ w, x.sum(0), y[:0].softmax(-1)

    check(function, torch.randn(0, 16), torch.randn(3, 16), torch.randn(16, 4), device=device)
