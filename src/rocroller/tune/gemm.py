"""One GEMM to tune: the client's options, and what a list can say beyond them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from rocroller import command as commands
from rocroller import runtime
from rocroller.client import describe, problem
from rocroller.client.options import DEFAULTS, Options
from rocroller.command import Command, Tensor
from rocroller.generated import Generated
from rocroller.target import Target
from rocroller.tune.epilogue import Fusion
from rocroller.verify import Trial, TrialInputs

_NO_LEADING = dict.fromkeys(("lda", "ldb", "ldc", "ldd"))


@dataclass(frozen=True)
class Gemm:
    """`options` are complete. C and D are column-major, as the client's are, unless `row_major`.

    `batch_strides` has, by a matrix's name, those of matrices that do not follow each other.
    `origin` is the file and line, if it came from one.
    """

    options: Options
    epilogue: Fusion = field(default_factory=Fusion)
    row_major: bool = False
    batch_strides: Mapping[str, int] = field(default_factory=dict)
    origin: str = field(default="", compare=False)

    def __str__(self) -> str:
        count = self.sizes["b"]
        batch = "" if count == 1 else f"{count} of "
        shape = "{M}x{N}x{K} {trans_A}{trans_B}".format(**self.options)
        return f"{batch}{shape} {describe.input_types(self.options)}"

    @property
    def target(self) -> Target:
        return runtime.target_for(self.options["arch"])

    @property
    def sizes(self) -> dict[str, int]:
        return problem.sizes(self.options)

    def inputs(self, launch_parameters: dict[str, int]) -> TrialInputs:
        stated = problem.problem(self.options, launch_parameters)
        return replace(stated, batch_strides=self.batch_strides)

    @property
    def rotating_bytes(self) -> int:
        return self.options["rotating_buff_size"]

    def check_sizes(self) -> None:
        self.inputs({}).storage(self.plain_command())

    def trial(self, kernel: Generated, device: runtime.Device) -> Trial:
        return Trial(kernel, self.inputs(problem.launch_parameters(self.options, kernel)), device)

    def for_checking(self, is_emulated: bool) -> Gemm:
        """With matrices that do not overlap, and factors that cannot hide a wrong product.

        It keeps its sizes either way, since an emulated Trial takes a sample.
        """
        beta = DEFAULTS["beta"] if self.options["beta"] else 0.0
        options = self.options | {"alpha": DEFAULTS["alpha"], "beta": beta}
        return replace(self, options=options, batch_strides={})

    def resized(self, size: int) -> Gemm:
        """With dense matrices, and `size` for each of M, N and K."""
        options = self.options | dict.fromkeys("MNK", size) | _NO_LEADING
        return replace(self, options=options, batch_strides={})

    def plain_command(self) -> Command:
        """alpha·A·B + beta·C, with each matrix as aligned as these sizes and strides make it."""
        options, target = self.options, self.target
        command = problem.command(options, target, {})
        assert command.product
        product, (c, d) = command.product, command.elementwise
        if self.row_major:
            turned = problem.command(options | {"M": options["N"]}, target, {})
            c, d = (replace(tensor, unit="n") for tensor in turned.elementwise)
        a, b = (replace(x, tensor=self._strided(x.tensor)) for x in (product.a, product.b))
        c, d = self._strided(c), self._strided(d)
        return commands.gemm(a, b, c, d, product.dtype, options["betaInFma"], product.in_xf32)

    def command(self) -> Command:
        return self.epilogue.applied(self.plain_command())

    def _strided(self, tensor: Tensor) -> Tensor:
        stride_bytes = self.batch_strides.get(tensor.name, 0) * tensor.dtype.bits // 8
        return replace(tensor, align=math.gcd(tensor.align, stride_bytes))
