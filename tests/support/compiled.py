"""Running functions under `torch.compile(backend="rocroller")`, beside eager PyTorch."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils import _pytree as pytree

from rocroller.torch.compiler import backend, graphs
from rocroller.torch.compiler.steps import KernelStep

# Of the largest magnitude. Eager PyTorch rounds after each operator, and a fused kernel does not.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


class Plans(list):
    """Those of the graphs that were compiled."""

    @property
    def kernels(self):
        return [step for plan in self for step in plan.steps if isinstance(step, KernelStep)]

    @property
    def left(self):
        """The names of the operators that PyTorch runs."""
        steps = (step for plan in self for step in plan.steps if not isinstance(step, KernelStep))
        return [step.target.__name__.partition(".")[0] for step in steps]


@contextmanager
def planned():
    plans, plan_of = Plans(), graphs.plan_of

    def recorded(*args):
        plans.append(plan_of(*args))
        return plans[-1]

    with mock.patch.object(graphs, "plan_of", recorded):
        yield plans


def compiled(function, device="cpu", arch="gfx942", **options):
    """By the function itself, so that it works where the package is not installed."""
    given = {"arch": arch} if device == "cpu" else {}
    given |= {"mode": options.pop("mode")} if "mode" in options else {}
    return torch.compile(function, backend=backend, options=given, **options)


def copies(args):
    """With the same strides and offsets, for a function that may change them."""

    def copy(x):
        whole = x.detach().as_strided((x.untyped_storage().nbytes() // x.itemsize,), (1,), 0)
        own = whole.clone().as_strided(x.shape, x.stride(), x.storage_offset())
        return own.requires_grad_(x.requires_grad)

    return pytree.tree_map_only(torch.Tensor, copy, args)


def assert_same(found, wanted, tolerance=None):
    (found, form), (wanted, wanted_form) = map(pytree.tree_flatten, (found, wanted))
    assert form == wanted_form
    for ours, theirs in zip(found, wanted, strict=True):
        if not isinstance(theirs, torch.Tensor):
            assert ours == theirs
            continue
        share = TOLERANCES.get(theirs.dtype, 0) if tolerance is None else tolerance
        finite = theirs.detach()[theirs.isfinite()].double() if share else torch.zeros(0)
        bound = share * finite.abs().max().item() if finite.numel() else 0
        torch.testing.assert_close(ours, theirs, rtol=0, atol=bound, equal_nan=True)


def check(function, *args, device="cpu", tolerance=None, **options):
    """Its results, and its arguments afterwards, are eager PyTorch's. Gives the Plans."""
    torch.compiler.reset()
    args = pytree.tree_map_only(torch.Tensor, lambda x: x.to(device), args)
    ours, theirs = copies(args), copies(args)
    with planned() as plans, torch.no_grad():
        found = compiled(function, device, fullgraph=True, **options)(*ours)
        assert_same((found, ours), (function(*theirs), theirs), tolerance)
    return plans
