"""Finds what an experts module computes, by running its own code on a few small weights."""

from __future__ import annotations

import copy
import inspect
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from rocroller.api.experts.gating import Gating
from rocroller.api.linear import ACTIVATIONS
from rocroller.errors import Error
from rocroller.torch.conversion.classes import BIASES, STACKS

_HIDDEN, _INNER = 16, 12  # which leave no matrix square
_CHOICES, _LEAST_TOKENS = 2, 32
_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))
_TOLERANCE = 1e-5  # of a row's largest result. The two kinds of gelu are further apart.


class Behaviour(NamedTuple):
    gating: Gating
    is_interleaved: bool
    is_transposed: bool


class _Sample(NamedTuple):
    """With matrices of [experts, out, in]."""

    inputs: tuple[torch.Tensor, ...]
    matrices: tuple[torch.Tensor, ...]
    biases: tuple[torch.Tensor | None, ...]


class ExpertsProbe:
    """Tries one of each kind of module, since a layer of many experts may take a second."""

    def __init__(self) -> None:
        self._found: dict[Any, Behaviour | str] = {}

    def behaviour_of(self, module: torch.nn.Module, count: int) -> Behaviour:
        kind = count, *map(_settings, module.modules())
        if kind not in self._found:
            self._found[kind] = _behaviour_or_reason(module, count)
        if isinstance(found := self._found[kind], str):
            raise Error(found)
        return found


def _settings(module: torch.nn.Module) -> tuple[Any, ...]:
    """All that its `forward` may depend on, but for the values of its parameters."""
    own = {k: v for k, v in vars(module).items() if k not in _OF_EVERY_MODULE}
    values = [(k, v if isinstance(v, int | float | str) else id(v)) for k, v in own.items()]
    return type(module), *values, *dict(module.named_parameters(recurse=False))


def _behaviour_or_reason(module: torch.nn.Module, count: int) -> Behaviour | str:
    with torch.no_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            sample = _sample(module, count)
            results = {each: _theirs(module, sample, each) for each in (False, True)}
            if any(_has_further_experts(module, sample, each) for each in (False, True)):
                return "it has experts with no weights"
        for is_interleaved, gating in itertools.product((False, True), _gatings(module)):
            ours = _ours(sample, gating, is_interleaved)
            for is_transposed, theirs in results.items():
                if _is_near(theirs, ours):
                    return Behaviour(gating, is_interleaved, is_transposed)
    if all(each is None for each in results.values()):
        return "its forward could not be tried on small weights"
    return "it computes something other than rr.moe"


def _sample(module: torch.nn.Module, count: int) -> _Sample:
    """Every expert is chosen. The tokens range from small to large, to show any limit.

    The first product's terms have so few bits that its sums are exact, in any order.
    """
    tokens = max(count, _LEAST_TOKENS)
    x = _coarse(tokens, _HIDDEN) * 2.0 ** (torch.arange(tokens)[:, None] % 14 - 2).float()
    experts = (torch.arange(tokens)[:, None] + torch.arange(min(_CHOICES, count))) % count
    shapes = (count, 2 * _INNER, _HIDDEN), (count, _HIDDEN, _INNER)
    biases = [
        None if getattr(module, name, None) is None else _coarse(*shape[:2])
        for name, shape in zip(BIASES, shapes, strict=True)
    ]
    matrices = tuple(_coarse(*shape) for shape in shapes)
    return _Sample((x, experts, _coarse(*experts.shape) / 4 + 0.5), matrices, tuple(biases))


def _coarse(*shape: int) -> torch.Tensor:
    return torch.randint(-8, 9, shape, dtype=torch.float32) / 8


def _theirs(module: torch.nn.Module, sample: _Sample, is_transposed: bool) -> Any:
    """In training mode, which shows any dropout. None if it cannot run."""
    stand_in: Any = copy.copy(module)
    matrices = [each.mT.contiguous() if is_transposed else each for each in sample.matrices]
    small = dict(zip((*STACKS, *BIASES), (*matrices, *sample.biases), strict=True))
    stand_in._parameters = module._parameters | small
    stand_in._modules = copy.deepcopy(module._modules)
    # Hugging Face wraps it in a choice among implementations, of which some need a GPU.
    forward = inspect.unwrap(type(module).forward)
    try:
        return forward(stand_in.train(), *(each.clone() for each in sample.inputs))
    except Exception:  # it is anyone's code, on sizes that it may not expect
        return None


def _has_further_experts(module: torch.nn.Module, sample: _Sample, is_transposed: bool) -> bool:
    """Some pass a token through for a choice beyond the stacks, where we would add nothing."""
    x, experts, weights = sample.inputs
    beyond = torch.full_like(experts, len(sample.matrices[0]))
    result = _theirs(module, sample._replace(inputs=(x, beyond, weights)), is_transposed)
    return isinstance(result, torch.Tensor) and bool(result.any())


def _ours(sample: _Sample, gating: Gating, is_interleaved: bool) -> torch.Tensor:
    x, experts, weights = sample.inputs

    def product(rows: torch.Tensor, which: int) -> torch.Tensor:
        sums = (sample.matrices[which][experts] @ rows[..., None])[..., 0]
        bias = sample.biases[which]
        return sums if bias is None else sums + bias[experts]

    both = product(x[:, None], 0)
    halves = (both[..., 0::2], both[..., 1::2]) if is_interleaved else both.chunk(2, -1)
    return (product(gating(*halves), 1) * weights[..., None]).sum(1)


def _is_near(theirs: Any, ours: torch.Tensor) -> bool:
    if not isinstance(theirs, torch.Tensor) or theirs.shape != ours.shape:
        return False
    return bool(((theirs - ours).abs().amax(-1) <= _TOLERANCE * ours.abs().amax(-1)).all())


def _gatings(module: torch.nn.Module) -> Iterator[Gating]:
    """The plain ones, and those with any limit and factor among the module's numbers."""
    yield from map(Gating, ACTIVATIONS)
    for limit in _numbers(module, "limit"):
        for name, limits_result in itertools.product(ACTIVATIONS, (False, True)):
            yield Gating(name, limit, limits_result)
        for alpha in _numbers(module, "alpha"):
            yield Gating("silu", limit, alpha=alpha, offset=1.0)


def _numbers(module: torch.nn.Module, word: str) -> list[float]:
    values = [v for each in module.modules() for k, v in vars(each).items() if word in k]
    return [float(x) for x in values if type(x) in (int, float) and 0 < x < float("inf")]
