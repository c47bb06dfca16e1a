"""From a function and its examples to what a kernel must compute."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from rocroller import runtime, trace
from rocroller.api.arguments import Argument, Array, parts_of
from rocroller.api.attention.to_attention import ToAttention
from rocroller.api.binding import Binding
from rocroller.api.commands.to_command import ToCommand
from rocroller.api.kernel import output_parts
from rocroller.api.language import tracing
from rocroller.api.signature import Signature
from rocroller.command import AnyCommand
from rocroller.command.tensor import ALIGNMENTS
from rocroller.errors import Error
from rocroller.expr import INDEX_MAX
from rocroller.kernels.addends import addends


class Problem(NamedTuple):
    """What to compute, and for which sizes and device its examples ask."""

    command: AnyCommand
    signature: Signature
    sizes: Mapping[str, int]
    gpu: runtime.Gpu | None
    views: Mapping[str, runtime.View]


def state(
    function: Callable[..., Any] | AnyCommand,
    examples: Sequence[Any],
    outs: Sequence[Any] = (),
    align: int | None = None,
    names: tuple[str, ...] | None = None,
) -> Problem:
    """Trace `function`, and check that its examples fit what comes of it.

    The examples have the `names`, or else those of the function's parameters.
    """
    written = output_parts(outs)
    if isinstance(function, AnyCommand):
        command, signature = function, Signature.of_command(function)
        if align is not None:
            raise Error("a Command states the alignment of each Tensor; leave align out")
        if not examples and not outs:
            return Problem(command, signature, command.usual_sizes, None, {})
        if len(examples) != len(signature.parameters):
            raise Error(f"give no examples, or one for each of {', '.join(signature.parameters)}")
        arguments = list(map(parts_of, examples, signature.parameters))
    else:
        if align not in (None, *ALIGNMENTS):
            raise Error(f"align cannot be {align!r:.40}; give 1, 2, 4, 8 or 16 bytes")
        with trace.range("trace"):
            names = names or tracing.parameter_names(function, len(examples))
            arguments = list(map(parts_of, examples, names))
            traced = tracing.trace(function, names, arguments)
            views = [part.view for part in written]
            with tracing.refusing_at(function):
                given = names, arguments, views, align or ALIGNMENTS[0]
                if isinstance(traced, tracing.Traced):
                    command, signature = ToCommand(traced, *given).finish()
                    addends(command)  # refuses a second K that no kernel can take
                else:
                    command, signature = ToAttention(traced, *given).finish()
    return problem_of(command, signature, arguments, written)


def problem_of(
    command: AnyCommand,
    signature: Signature,
    arguments: Sequence[Argument],
    written: Sequence[Array] = (),
) -> Problem:
    binding = Binding(command, signature, arguments, written, dry=True)
    for axis, size in binding.sizes.items():
        if size > INDEX_MAX:
            raise Error(f"{axis} is {size:,}, and a kernel's sizes are below 2^31; split the work")
    return Problem(command, signature, binding.sizes, binding.gpu, binding.views)
