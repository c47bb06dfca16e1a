"""`torch.compile(model, backend="rocroller")`. An entry point tells PyTorch of `backend`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd

from rocroller.errors import Error
from rocroller.target import lookup
from rocroller.torch.compiler.graphs import CompiledGraph
from rocroller.torch.compiler.rules.attention import kept_whole

OPTIONS = ("arch", "mode")
MODES = ("default", "reduce-overhead")


def backend(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    mode: str = "default",
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Compiles one of Dynamo's graphs, and its backward pass if it has one."""
    if not isinstance(options, Mapping | None):
        raise Error(f"the back end's options are a dict, not a {type(options).__name__}")
    options = options or {}
    if unknown := [name for name in options if name not in OPTIONS]:
        raise Error(f"the back end has no option {unknown[0]!r:.40}; give only arch or mode")
    arch, mode = options.get("arch"), options.get("mode", mode)
    if mode not in MODES:
        raise Error(f"the back end has no mode {mode!r:.40}; use {' or '.join(MODES)}")
    target = None if arch is None else lookup(arch).arch
    attention = torch.nn.functional.scaled_dot_product_attention
    for node in module.graph.find_nodes(op="call_function", target=attention):
        node.target = kept_whole
    module.recompile()

    def compiler(captures: bool) -> Callable[..., Any]:
        return lambda graph, _: CompiledGraph(graph, target, captures)

    compile_graph = aot_autograd(
        fw_compiler=compiler(False),
        inference_compiler=compiler(mode == "reduce-overhead"),
        keep_inference_input_mutations=True,
    )
    return compile_graph(module, example_inputs)
