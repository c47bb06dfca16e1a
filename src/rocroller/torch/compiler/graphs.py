"""One graph of ATen's operators, as the function that `torch.compile` calls."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils import _pytree as pytree

from rocroller import logs, settings
from rocroller.api.defaults import choose_target
from rocroller.errors import Error
from rocroller.runtime.devices import runs
from rocroller.torch.compiler.kernels import KernelSource, gpu_of
from rocroller.torch.compiler.lowering import host_numbers, plan_of
from rocroller.torch.compiler.mutations import is_copy_to_input
from rocroller.torch.compiler.replays import Replays
from rocroller.torch.compiler.running import Runner
from rocroller.torch.compiler.sizes import SYMBOLIC, evaluator
from rocroller.torch.compiler.steps import GraphPlan, KernelStep
from rocroller.torch.compiler.values import LeftToPyTorch, cause_of


class CompiledGraph:
    """It has a plan for each value of `batch_invariant`, which Dynamo knows nothing of."""

    def __init__(self, module: torch.fx.GraphModule, arch: str | None, captures: bool) -> None:
        self._module, self._arch, self._captures = module, arch, captures
        self._plans: dict[bool, tuple[Runner, Callable[..., Any]] | None] = {}
        self._boxed_call = True  # tells PyTorch that it takes one list of inputs, and may empty it
        self._planned()

    def __call__(self, inputs: list[Any]) -> Any:
        if not (planned := self._planned()):
            return self._module(*inputs)
        runner, run = planned
        try:
            ready = runner.ready(inputs)
        except Error as error:
            _give_up(error)
            return self._module(*inputs)
        return run(ready, inputs)

    def _planned(self) -> tuple[Runner, Callable[..., Any]] | None:
        if (setting := settings.get("batch_invariant")) not in self._plans:
            with torch._subclasses.fake_tensor.unset_fake_temporarily():
                self._plans[setting] = self._plan()
        return self._plans[setting]

    def _plan(self) -> tuple[Runner, Callable[..., Any]] | None:
        examples = list(_examples(self._module.graph))
        devices = [x.device for x in examples if isinstance(x, torch.Tensor)]
        device = next((x for x in devices if x.type != "cpu"), torch.device("cpu"))
        gpu = gpu_of(device) if device.type == "cuda" else None
        if gpu and self._arch and not runs(gpu, self._arch):
            raise Error(f"the model is on {gpu}, not on {self._arch}; leave the option arch out")
        try:
            traced = _traced_sizes(self._module.graph, examples, device)
            kernels = KernelSource(device, choose_target((), self._arch, gpu).arch, traced)
            runner = Runner(plan_of(self._module, kernels), kernels)
        except (Error, LeftToPyTorch) as error:
            _give_up(error)
            return None
        if logs.enabled("verbose"):
            logs.write("verbose", "\n".join(summary(runner.plan)))
        can_capture = self._captures and not runner.plan.uses_host
        if self._captures and not can_capture:
            logs.write("verbose", "torch.compile: no graph is captured, since the CPU takes part")
        return runner, Replays(runner) if can_capture else runner


def summary(plan: GraphPlan) -> list[str]:
    """What was fused, and what was left and why. Like layers are counted together."""
    ours = Counter(", ".join(x.operators) for x in plan.steps if isinstance(x, KernelStep))
    left = Counter(f"{x.target}: {x.reason}" for x in plan.steps if not isinstance(x, KernelStep))
    return [
        f"torch.compile: {ours.total()} launch(es) of fused kernels, and {left.total()} left alone",
        *(f"  fused {count:3} × {text}" for text, count in ours.items()),
        *(f"  left  {count:3} × {text}" for text, count in left.items()),
    ]


def _give_up(error: Exception) -> None:
    logs.notice(f"torch.compile leaves a whole graph to PyTorch: {cause_of(error)}")


def _examples(graph: torch.fx.Graph) -> Iterator[Any]:
    return (leaf for node in graph.nodes for leaf in pytree.tree_leaves(node.meta.get("val")))


def _traced_sizes(graph: torch.fx.Graph, examples: list[Any], device: torch.device) -> Any:
    """What evaluates a size as it was while tracing. It raises an Error for a graph of no plan."""
    tensors = [each for each in examples if isinstance(each, torch.Tensor)]
    if device.type not in ("cpu", "cuda") or any(x.layout is not torch.strided for x in tensors):
        raise Error("it has tensors that are sparse, or on neither the CPU nor a GPU")
    for node in graph.nodes:
        schema = getattr(node.target, "_schema", None)
        if schema and schema.is_mutable and not is_copy_to_input(node):
            raise Error(f"its {node.target} changes a tensor")
    given = (node.meta.get("val") for node in graph.find_nodes(op="placeholder"))
    numbers = [each.node for each in given if isinstance(each, SYMBOLIC)]
    known = {x._expr: x.hint for x in numbers if isinstance(x._expr, sympy.Symbol)}
    needed = free_symbols([*tensors, *(x for x in examples if isinstance(x, SYMBOLIC))])
    if None in known.values() or not known.keys() >= set(needed):
        raise Error("it has sizes or numbers that depend on the data")
    known |= dict.fromkeys(host_numbers(graph).values(), 1.0)
    return evaluator(list(known), list(known.values()))
