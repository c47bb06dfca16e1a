"""Launching a kernel that came without a Contract."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from rocroller import trace
from rocroller.contract import Contract
from rocroller.errors import Error
from rocroller.runtime import arrays
from rocroller.runtime.device import Dim3, Emulator, Gpu, Start
from rocroller.runtime.devices import device_for
from rocroller.runtime.launch import common_gpu
from rocroller.runtime.view import View, download, upload
from rocroller.target import CHIPS


class ForeignLauncher:
    """Launches a kernel of any AMD code object, with the grid and the arguments of its caller."""

    def __init__(self, code_object: bytes, name: str | None = None) -> None:
        from rocroller.toolchain import read_code_object

        parsed = read_code_object(code_object)
        kernel = parsed.kernel(name)
        self.code_object, self.name, self.arch = parsed.data, kernel.name, parsed.arch
        required = kernel.metadata.get(".reqd_workgroup_size")
        self.workgroup_size = tuple(required) if required else None
        self._functions: dict[tuple[Gpu, Dim3, int], Any] = {}

    def launch(
        self,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        args: Sequence[Any],
        dynamic_lds: int = 0,
        stream: int = 0,
    ) -> Any:
        """Run `grid` workgroups, with `args` as `emulator.run` takes them, or device tensors.

        NumPy arrays are updated in place. Returns the emulator's report, or None on a GPU.
        """
        grid, block = _three(grid, "grid"), _three(block, "block")
        if self.workgroup_size not in (None, block):
            raise Error(f"{self.name} requires workgroups of {self.workgroup_size}, not {block}")
        views = {f"argument {i}": arrays.view(a) for i, a in enumerate(args) if arrays.library(a)}
        known = self.arch in CHIPS
        device = common_gpu(views) or (device_for(self.arch) if known else Emulator(self.arch, 1))
        with trace.range(f"launch {self.name}"):
            if isinstance(device, Emulator):
                return device.run(self.code_object, self.name, grid, block, args, dynamic_lds)
            copies = {key: upload(device, v, stream) for key, v in views.items() if not v.gpu}
            placed = [(views | copies).get(f"argument {i}", arg) for i, arg in enumerate(args)]
            if 0 not in grid:
                self._prepare(device, grid, block, placed, dynamic_lds)(stream)
            for key, copy in copies.items():
                if views[key].owner.flags.writeable:
                    download(copy, views[key].owner, stream)
            return None

    def _prepare(
        self, gpu: Gpu, grid: Dim3, block: Dim3, args: Sequence[Any], dynamic_lds: int
    ) -> Start:
        packed = _pack([np.uint64(arg.address) if isinstance(arg, View) else arg for arg in args])
        key = (gpu, block, dynamic_lds)
        if key not in self._functions:
            contract = Contract(self.name, (), (1, 1, 1), block, (), dynamic_lds=dynamic_lds)
            self._functions[key] = gpu.load(self.code_object, contract)
        return gpu.prepare(self._functions[key], grid, packed, ())


def _three(sizes: int | Sequence[int], what: str) -> Dim3:
    given = np.atleast_1d(sizes)
    if given.ndim > 1 or given.size > 3 or given.dtype.kind not in "iu" or given.min() < 0:
        raise Error(f"{what} cannot be {sizes!r:.60}; give one to three whole numbers")
    x, y, z = [*map(int, given), 1, 1][:3]
    return x, y, z


def _pack(args: Sequence[Any]) -> bytes:
    block = bytearray()
    for arg in args:
        if isinstance(arg, np.generic):
            block += bytes(-len(block) % arg.itemsize) + arg.tobytes()
        elif isinstance(arg, bytes):
            block += arg
        elif isinstance(arg, list | tuple):
            raise Error(
                "only the emulator makes a table of addresses; set ROCROLLER_EMULATE=1, "
                "or pass an array of device addresses"
            )
        else:
            raise Error(f"the size of {arg!r:.40} is unknown; pass a NumPy scalar such as np.int32")
    return bytes(block)
