"""`rocroller perf attention`, which runs one case of an attention suite."""

from __future__ import annotations

import statistics
from typing import Any

import click
import yaml

from rocroller import files
from rocroller.client.attention import FLAGS, AttentionShape, checked
from rocroller.client.session import WRONG_RESULT
from rocroller.tools.perf import attention as case


def _with_shape_flags(function: Any) -> Any:
    for name in reversed(FLAGS):
        function = click.option(f"--{name}", is_flag=False, flag_value="True")(function)
    return function


@click.command(context_settings={"token_normalize_func": str.lower})
@_with_shape_flags
@click.option("--generate", is_flag=True, help="Only generate the kernel.")
@click.option("--check/--no-check", default=True, help="Compare with float64.")
@click.option("--yaml", "path", help="Write the result here.")
def attention(generate: bool, check: bool, path: str | None, **flags: str | None) -> int:
    """Generate, time and check the kernel of one attention shape."""
    given = checked({name: x for name, x in flags.items() if x is not None}, "the shape")
    shape = AttentionShape.of(given)
    click.echo(f"Generating for architecture: {shape.target.arch}")
    kernel = case.generate(shape)
    click.echo(f"{shape}: {kernel.solution}")
    result: dict[str, Any] = {"problem": given, "solution": kernel.solution.to_dict()}
    if not generate:
        result |= case.timed(shape, kernel)
        microseconds = statistics.median(result["kernelExecute"]) / 1e3
        caveat = "" if result.get("calibrated", True) else ", uncalibrated"
        click.echo(f"{microseconds:,.1f} us ({result.get('timing', 'measured')}{caveat})")
    if check and not generate:
        verdict = case.verdict(shape, kernel)
        result |= {"correct": verdict.correct, "rnorm": verdict.rnorm}
        click.echo("Correct" if verdict.correct else f"Wrong: {verdict.example}")
    if path:
        files.write(path, yaml.safe_dump(result, sort_keys=False, default_flow_style=None))
    return 0 if result.get("correct", True) else WRONG_RESULT
