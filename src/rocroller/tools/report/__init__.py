"""One offline page on a kernel: what it is, what it takes, and where its modelled time goes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from rocroller import files, runtime
from rocroller.client import problem
from rocroller.client.options import Options
from rocroller.generated import Generated
from rocroller.tools.report import launches
from rocroller.tools.report.sections import page
from rocroller.tools.report.subject import Subject
from rocroller.verify import Trial

__all__ = ["of_client", "of_foreign", "of_generated"]


def of_generated(kernel: Generated, sizes: Mapping[str, int] | None, path: files.StrPath) -> None:
    """Models a launch on dense tensors of these sizes, or of usual ones."""
    chosen = sizes or kernel.command.usual_sizes
    files.write(path, page(Subject.of(kernel, chosen, lambda: launches.dense(kernel, chosen))))


def of_client(kernel: Generated, options: Options, path: files.StrPath) -> None:
    """Models the launch that the GEMM client makes."""

    def launch() -> runtime.Launch:
        device = runtime.emulator_for(kernel.arch)
        stated = problem.problem(options, problem.launch_parameters(options, kernel))
        return Trial(kernel, stated, device).launch

    files.write(path, page(Subject.of(kernel, problem.sizes(options), launch)))


def of_foreign(
    code_object: bytes,
    name: str,
    launch: tuple[Any, Any, Sequence[Any], int] | None,
    path: files.StrPath,
) -> None:
    """`launch` is the grid, the block, the arguments and the dynamic LDS. Without it, no time."""
    files.write(path, page(Subject.foreign(code_object, name, launch)))
