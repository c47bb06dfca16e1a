"""PyTorch's functions and methods on traced values, against PyTorch itself."""

from types import SimpleNamespace

import pytest
from support.on_numpy import evaluate

import rocroller as rr

torch = pytest.importorskip("torch")
F = torch.nn.functional

from rocroller.api.language.methods import OF_TENSORS  # noqa: E402

GENERATOR = torch.Generator().manual_seed(0)
INF, NAN = float("inf"), float("nan")


def normal(*shape):
    return torch.randn(shape, generator=GENERATOR) * 3


X, Y, W = normal(5, 12), normal(5, 12), normal(12)
X[0, :8] = torch.tensor([0, -0.0, INF, -INF, NAN, 2.5, -30, 100])
X[1, 3] = X[1, 7] = X[1].max()
X[2, 5], X[3] = -INF, -INF
WHOLE = torch.arange(-30, 30, dtype=torch.int32).reshape(5, 12)
IDS = torch.tensor([11, 3, 0, -100, 7])


def assert_same(results, expected, **tolerances):
    several = isinstance(expected, tuple | list)
    pairs = zip(results, expected, strict=True) if several else [(results, expected)]
    for result, wanted in pairs:
        wanted = wanted.int() if wanted.dtype == torch.int64 else wanted
        torch.testing.assert_close(torch.as_tensor(result), wanted, equal_nan=True, **tolerances)


def assert_as_torch(function, *args):
    assert_same(evaluate(function, *(x.numpy() for x in args))[0], function(*args))


UNARY = """exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tanh erf sigmoid relu floor ceil
round trunc abs absolute neg negative positive square sign isnan isinf isfinite logical_not clone
detach t""".split()
BINARY = """add sub subtract mul multiply div divide true_divide maximum minimum max min eq ne
not_equal lt less le less_equal gt greater ge greater_equal logical_and logical_or logical_xor
pow""".split()
OF_INTEGERS = """floor_divide remainder bitwise_and bitwise_or bitwise_xor bitwise_left_shift
bitwise_right_shift""".split()
OF_ROWS = "sum mean amax amin max min argmax argmin any all var std logsumexp".split()


@pytest.mark.parametrize("name", [*UNARY, *BINARY, *OF_INTEGERS])
def test_elementwise_as_a_function_and_as_a_method(name):
    assert name in OF_TENSORS
    count, whole = 1 if name in UNARY else 2, (WHOLE, WHOLE.flip(0) % 5 + 1)
    for args in [whole] if name in OF_INTEGERS else [(X, Y), whole]:
        assert_as_torch(lambda *args: getattr(torch, name)(*args), *args[:count])
        assert_as_torch(lambda x, *rest: getattr(x, name)(*rest), *args[:count])


@pytest.mark.parametrize("name", OF_ROWS)
def test_reductions_as_functions_and_as_methods(name):
    for x in (X, Y):
        assert_as_torch(lambda x: getattr(torch, name)(x, -1), x)
        assert_as_torch(lambda x: getattr(x, name)(dim=1, keepdim=True), x)


@pytest.mark.parametrize(
    "name",
    "relu relu6 leaky_relu elu silu softplus mish logsigmoid hardtanh hardsigmoid hardswish "
    "sigmoid tanh glu normalize".split(),
)
def test_functional(name):
    for x in (X, Y):
        assert_as_torch(lambda x: getattr(F, name)(x), x)


CASES = {
    "gelu": lambda x, y, w: (F.gelu(y), F.gelu(y, approximate="tanh"), torch.nn.GELU()(y)),
    "options": lambda x, y, w: (F.softplus(x, 2, 5), F.leaky_relu(x, 0.2), F.elu(x, alpha=2)),
    "alpha": lambda x, y, w: (torch.add(x, y, alpha=2), x.sub(other=y, alpha=0.5)),
    "numbers first": lambda x, y, w: (torch.pow(2, y), torch.sub(1, x), torch.where(x > 0, 1.0, x)),
    "powers": lambda x, y, w: (x.pow(2), x.pow(-1), torch.pow(x, exponent=3.0), x.reciprocal()),
    "clamp": lambda x, y, w: (
        x.clamp(-1, 1),
        torch.clamp(x, min=y),
        x.clip(max=0),
        x.clamp_min(1),
        x.clamp_max(1),
    ),
    "choices": lambda x, y, w: (
        x.where(y > 0, w),
        x.masked_fill(y > 0, -INF),
        torch.max(x, other=y),
    ),
    "an integer's fill": lambda x, y, w: (
        y.int().masked_fill(y > 0, 2.7).div(2, rounding_mode="floor")
    ),
    "softmax": lambda x, y, w: (F.softmax(x, dim=-1), torch.softmax(x, 1), x.softmax(-1)),
    "log_softmax": lambda x, y, w: (F.log_softmax(x, -1), torch.special.log_softmax(x, -1)),
    "softmax in a type": lambda x, y, w: F.softmax(y.half(), dim=-1, dtype=torch.float32),
    "rms_norm": lambda x, y, w: (F.rms_norm(y, (12,), w, 0.1), F.rms_norm(y * 1e-4, y.shape[-1:])),
    "rms_norm's eps": lambda x, y, w: F.rms_norm((y * 1e-3).half(), [12]),
    "layer_norm": lambda x, y, w: (F.layer_norm(y, (12,), w, w), F.layer_norm(x, [x.size(-1)])),
    "norms": lambda x, y, w: (
        x.norm(dim=-1),
        torch.norm(y, 1, 1),
        torch.linalg.vector_norm(y, INF, -1),
    ),
    "normalize": lambda x, y, w: F.normalize(y * (w > 99), p=1, dim=-1) + F.normalize(y, 3),
    "variance": lambda x, y, w: (
        y.var(-1, unbiased=False),
        y.std(-1, correction=2),
        torch.var(y, 1, False),
    ),
    "sums": lambda x, y, w: (
        y.mean(-1, True),
        y.half().sum([-1], keepdim=True, dtype=torch.float32),
    ),
    "the pair": lambda x, y, w: (x.max(dim=-1)[0], x.min(-1).values, x.max(-1).indices),
    "linear": lambda x, y, w: F.linear(y, y, y.t()[0]) + torch.matmul(y, y.t()) + y.mm(y.T),
    "types": lambda x, y, w: (y.half(), y.double(), y.short(), y.bool(), y.to(torch.int32).float()),
    "another's type": lambda x, y, w: (y.type_as(h := x.half()), y.to(h), y.to(dtype=h.dtype)),
    "asking types": lambda x, y, w: x if torch.float32 == x.dtype != torch.float16 else y,
    "bits": lambda x, y, w: y.view(torch.int32).bitwise_not(),
    "sizes": lambda x, y, w: y * y.size(1) + y.size()[0] + y.dim() + y.numel() / torch.numel(w),
    "axes": lambda x, y, w: (
        y.unsqueeze(1).transpose(0, -1).permute(2, 0, 1).squeeze(-1).contiguous()
    ),
    "transposes": lambda x, y, w: (torch.transpose(y, 0, 1), torch.permute(y, (1, 0)), y.t()),
    "filled": lambda x, y, w: (
        torch.zeros_like(x),
        torch.full_like(x, 3, dtype=torch.int32),
        w.expand_as(x),
    ),
    "dropout": lambda x, y, w: F.dropout(x, 0.1, training=False),
    "chunk": lambda x, y, w: torch.cat(y.chunk(5, dim=-1)[::-1], dim=-1),
    "split": lambda x, y, w: torch.cat([*torch.split(y, 5, 1)[1:], y.split([2, 10], -1)[0]], 1),
    "stack": lambda x, y, w: torch.stack([-y[:, 1::2], y[:, ::2]], -1),
    "unbind": lambda x, y, w: torch.stack(y[:, :3].unbind(-1)[::-1], dim=0),
    "flip": lambda x, y, w: (y.flip(-1), torch.flip(y, dims=[0]), w.flip([0])),
    "roll": lambda x, y, w: (y.roll(-14, -1), torch.roll(y, (1, 0), dims=(0, 1))),
    "optimizers": lambda x, y, w: (x.addcmul(y, w, value=0.5), torch.addcdiv(x, y, w, value=-2)),
    "lerp": lambda x, y, w: (y.lerp(w, 0.25), torch.lerp(y, w, w), torch.lerp(y * 1e30, w, 1.0)),
    "nan_to_num": lambda x, y, w: (x.nan_to_num(1, 2), torch.nan_to_num(x.half() * 1000)),
    "cosine": lambda x, y, w: (F.cosine_similarity(x, y), F.cosine_similarity(y * 0, w[None], -1)),
    "losses": lambda x, y, w: [loss(x, y, reduction="none") for loss in (F.mse_loss, F.l1_loss)],
    "select": lambda x, y, w: y.select(1, 3) * y[:, 4:5].squeeze(),
}


@pytest.mark.parametrize("case", CASES)
def test_as_torch(case):
    assert_as_torch(CASES[case], X, Y, W)


WITH_INDICES = {
    "embedding": lambda x, ids: (
        F.embedding(ids if ids.dtype == torch.int32 else ids.long(), x.T, padding_idx=0) * 2
    ),
    "index_select": lambda x, ids: x.index_select(1, ids),
    "take_along_dim": lambda x, ids: x.take_along_dim(ids[None], dim=1),
    "gather": lambda x, ids: x.log_softmax(-1).gather(-1, ids.unsqueeze(-1)),
    "cross_entropy": lambda x, ids: F.cross_entropy(x, ids, reduction="none", ignore_index=3),
    "smoothed": lambda x, ids: F.cross_entropy(x, ids, reduction="none", label_smoothing=0.1),
    "soft targets": lambda x, ids: F.cross_entropy(
        x, x.abs(), reduction="none", label_smoothing=0.1
    ),
}


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("case", WITH_INDICES)
def test_with_indices(case, dtype):
    function, ids = WITH_INDICES[case], IDS.clamp(min=0)
    assert_same(evaluate(function, Y.numpy(), ids.to(dtype).numpy())[0], function(Y, ids))


def test_cross_entropy_of_ignored_masked_and_missing_classes(device):
    def loss(x, target):
        return F.cross_entropy(x, target, reduction="none")

    x, ids = X.to(device), IDS.to(device)
    kernel = rr.compile(loss, x, ids)
    assert_same(kernel(x, ids), loss(x, ids))
    assert kernel(Y.to(device), torch.tensor([12, -1, 2**32, 99, -99], device=device)).isnan().all()


def llama_norm(self, hidden):
    given = hidden.dtype
    wide = hidden.to(torch.float32)
    scale = torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.variance_epsilon)
    return self.weight * (wide * scale).to(given)


def llama_rotary(q, k, cos, sin):
    def turned(x):
        middle = x.shape[-1] // 2
        swapped = torch.cat((-x[..., middle:], x[..., :middle]), dim=-1)
        return x * cos.unsqueeze(1) + swapped * sin.unsqueeze(1)

    return turned(q), turned(k)


@pytest.mark.parametrize(
    "source", ["restated", pytest.param("transformers", marks=pytest.mark.slow)]
)
def test_llamas_norm_and_rotary_embedding(device, source):
    norm, rotary = llama_norm, llama_rotary
    if source == "transformers":
        llama = pytest.importorskip("transformers.models.llama.modeling_llama")
        norm, rotary = llama.LlamaRMSNorm.forward, llama.apply_rotary_pos_emb

    def normed(x, weight):
        return norm(SimpleNamespace(weight=weight, variance_epsilon=1e-6), x)

    args = [x.bfloat16().to(device) for x in (normal(2, 3, 64), normal(64))]
    assert_same(rr.compile(normed, *args)(*args), normed(*args))
    angles = normal(2, 5, 32).to(device)
    args = [*normal(2, 2, 5, 3, 32).to(device).transpose(2, 3), angles.cos(), angles.sin()]
    assert_same(rr.compile(lambda *args: rotary(*args), *args)(*args), rotary(*args))


def changed_in_place(x):
    y = x.float()
    y += 1
    return x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: torch.cumsum(x, -1), "no torch.cumsum; split the function at this line"),
        (lambda x: F.pad(x, (1, 1)), "no torch.nn.functional.pad"),
        (lambda x: x.reshape(-1), "no .reshape; split the function"),
        (lambda x: x.add_(1), "no .add_"),
        (lambda x: F.relu(x, inplace=True), "no option inplace"),
        (lambda x: torch.exp(x, out=x), "no option out"),
        (lambda x: torch.round(x, decimals=1), "no option decimals"),
        (lambda x: x.contiguous(memory_format=torch.channels_last), "no option memory_format"),
        (lambda x: x.div(2, rounding_mode="trunc"), "no rounding_mode 'trunc'"),
        (lambda x: x.long(), "use .int"),
        (lambda x: x.to("cuda"), "cannot move"),
        (lambda x: x.to(device="cpu"), "no option device"),
        (lambda x: F.softmax(x, dim=0), "last axis only"),
        (lambda x: F.softmax(x[None]), "give dim=-1"),
        (lambda x: F.normalize(x[None]), "last axis only"),
        (lambda x: torch.var(x, True), "by name"),
        (lambda x: F.layer_norm(x, x.shape), "last axis only"),
        (lambda x: F.dropout(x), "training=True"),
        (lambda x: F.mse_loss(x, x), "give reduction='none'"),
        (lambda x: x.roll(1), "missing a required argument: 'dims'"),
        (lambda x: (x @ x.T).split([3, 2], -1), "have one shape"),
        (lambda x: (x @ x.T) * (x[:, :4] @ x[:, :4].T), "have one K"),
        (lambda x: F.cross_entropy(x, x), "give reduction='none'"),
        (lambda x: F.cross_entropy(x, x, x[0], reduction="none"), "no option weight"),
        (lambda x: F.embedding(x.int(), x, max_norm=1.0), "no option max_norm"),
        (lambda x: x.split([5, 5], -1), "do not sum to 12"),
        (lambda x: W * x, "Tensor from outside its function; make it an argument"),
        (lambda x: F.linear(x, Y), "make it an argument"),
        (lambda x: x * torch.arange(x.shape[-1]), "make it an argument"),
        (lambda x: x.clamp(min=torch.finfo(x.dtype).min), "no torch.dtype; name the type itself"),
        (lambda x: torch.sum(x, -1, dtype=x.dtype), "no torch.dtype; name the type itself"),
        (lambda x: F.linear(F.silu(x), x), "operand of @"),
    ],
)
def test_refusals_name_the_cause_and_the_users_line(function, message):
    with pytest.raises(rr.Error, match=message) as caught:
        evaluate(function, Y.numpy())
    assert str(caught.value).startswith(f"test_spelling.py:{function.__code__.co_firstlineno}: ")


def test_a_conversion_to_the_same_type_is_the_same_tensor():
    with pytest.raises(rr.Error, match="in place"):
        evaluate(changed_in_place, Y.numpy())
