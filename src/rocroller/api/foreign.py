"""A kernel that rocroller did not make."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rocroller import files, runtime
from rocroller.api import autograd


class ForeignKernel(runtime.ForeignLauncher):
    """A kernel of any AMD code object. The caller knows its grid and its arguments.

    Attributes:
        workgroup_size: The size that its metadata requires, or None.
    """

    launch = autograd.unrecorded(runtime.ForeignLauncher.launch)

    def report(
        self,
        path: files.StrPath,
        grid: int | Sequence[int] | None = None,
        block: int | Sequence[int] | None = None,
        args: Sequence[Any] = (),
        dynamic_lds: int = 0,
    ) -> None:
        """Write one offline HTML page on its registers and code.

        With a launch, as `emulator.estimate` takes one, the page has its modelled time too.
        """
        from rocroller.tools import report

        launch = None if grid is None else (grid, block or self.workgroup_size, args, dynamic_lds)
        report.of_foreign(self.code_object, self.name, launch, path)
