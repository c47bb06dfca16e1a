"""Random programs of PyTorch's operators: views, joins, look-ups, products and reductions."""

import math
import random

import torch

F = torch.nn.functional
_MOST_ELEMENTS = 3000


def _view(rng, x):
    dim, other = rng.randrange(x.ndim), rng.randrange(x.ndim)
    size = x.shape[dim]
    start, factor = rng.randrange(size), rng.choice([n for n in (1, 2, 3, 4) if size % n == 0])
    return rng.choice(
        [
            f"x.transpose({dim}, {other})",
            f"x.permute({rng.sample(range(x.ndim), x.ndim)})",
            f"x.narrow({dim}, {start}, {rng.randint(1, size - start)})",
            f"x[..., {rng.randint(-3, 0)}::{rng.randint(1, 2)}]",
            f"x.unflatten({dim}, ({factor}, -1))",
            f"x.flatten({min(dim, other)}, {max(dim, other)})",
            f"x.reshape(-1, {factor})",
            f"x.unsqueeze({dim})",
            f"x.unsqueeze({dim}).expand({[*x.shape[:dim], 2, *x.shape[dim:]]})",
            f"x.chunk({factor}, {dim})[-1]",
            f"x.select({dim}, {start})",
            "x.contiguous()",
        ]
    )


def _moving(rng, x):
    dim = rng.randrange(x.ndim)
    size = x.shape[dim]
    return rng.choice(
        [
            f"torch.cat([x, y], {dim})",
            f"torch.cat([-x.narrow({dim}, {size // 2}, {size - size // 2}), x], {dim})",
            f"torch.stack([x, y], {dim})",
            f"x.roll({rng.randint(-3, 3)}, {dim})",
            f"F.pad(x, ({rng.randint(0, 2)}, {rng.randint(0, 2)}), value=0.5)",
            f"x.index_select({dim}, ids[:{rng.randint(1, 9)}].clamp(max={size - 1}))",
            f"x[{':, ' * dim}ids[:4].clamp(max={size - 1}) - {size}]",
            f"x.index_copy({dim}, ids[:1].clamp(max={size - 1}), x.narrow({dim}, 0, 1) + 1)",
            f"x.slice_scatter(x.narrow({dim}, 0, 1) * 2, {dim}, {size - 1})",
            f"x.cumsum({dim}) / 4",
            f"x.flip({dim})",
        ]
    )


def _arithmetic(rng, x):
    return rng.choice(
        [
            *("x + y", "x * y.tanh()", "x - y / 2", "x.maximum(y)", "F.silu(x) * y.sin()"),
            *("x.tanh()", "x * 0.5 + 1", "F.gelu(x)", "x.clone()", "x.tril()"),
            "x + torch.arange(x.shape[-1], device=x.device) / 8",
        ]
    )


def _reduction(rng, x):
    dim, keeps = rng.randrange(x.ndim), rng.random() < 0.6
    dims = rng.sample(range(x.ndim), rng.randint(1, min(x.ndim, 2)))
    return rng.choice(
        [
            f"x.mean({dims}, {keeps})",
            f"x.amax({dim}, {keeps})",
            f"x - x.mean({dim}, True)",
            f"x.softmax({dim})",
            "x * torch.rsqrt(x.square().mean(-1, True) + 0.5)",
            "F.layer_norm(x, x.shape[-1:], eps=0.5)",
        ]
    )


def _product(rng, x):
    weight = f"w[:{rng.choice([8, 12, 16, x.shape[-1]])}, :{x.shape[-1]}]"
    return rng.choice([f"F.linear(x, {weight})", "x @ y.mT / 8", "x.mT @ y / 8"])


_KINDS = [_view] * 4 + [_arithmetic] * 4 + [_moving, _reduction, _product] * 2


def random_graph(seed, length=12):
    """A function's source, the function and its arguments. It may write to its first."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    shape = [rng.choice([1, 2, 3, 4, 6]) for _ in range(rng.randint(1, 3))]
    shape.append(rng.choice([4, 9, 12, 16, 24]))
    values = {name: torch.randn(shape, generator=generator) for name in "ab"}
    values["c"] = torch.randn(shape[-1], generator=generator)
    others = {"w": torch.randn(64, 64, generator=generator) / 6}
    others["ids"] = torch.randint(12, (9,), generator=generator)
    args, lines = [*values.values(), *others.values()], []
    while len(lines) < length:
        x, y = rng.choice(list(values)[-3:]), rng.choice(list(values))
        text = rng.choice(_KINDS)(rng, values[x])
        try:
            result = eval(text, {"torch": torch, "F": F, "x": values[x], "y": values[y], **others})
        except (RuntimeError, IndexError):  # the shapes do not fit
            continue
        if 0 < result.ndim < 6 and 0 < math.prod(result.shape) <= _MOST_ELEMENTS:
            values[f"v{len(lines)}"] = result
            lines.append(f"x, y = {x}, {y}; v{len(lines)} = {text}")
    names = list(values)[3:]
    if alike := [name for name in names if list(values[name].shape) == shape]:
        lines.append(f"a.copy_({rng.choice(alike)} * 1)")
    lines.append(f"return {names[-1]}, {', '.join(rng.sample(names, 2))}")
    source, scope = "\n    ".join(["def graph(a, b, c, w, ids):", *lines]), {"torch": torch, "F": F}
    exec(source, scope)
    return source, scope["graph"], args
