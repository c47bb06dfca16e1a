"""A user's MLIR file, compiled for one chip."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rocroller import runtime, toolchain
from rocroller.amd.rocdl import compiler
from rocroller.errors import Error
from rocroller.mlir import gpu_to_rocdl, numpy_types


def has_main(path: str) -> bool:
    with compiler.parsed(gpu_to_rocdl.read(path), path) as module:
        functions = [op for op in module.body.operations if op.operation.name == "func.func"]
        return any(gpu_to_rocdl.name_of(op) == "main" for op in functions)


class Module:
    """Kernels of different gpu.modules may share a name, so they are known as (module, name)."""

    def __init__(self, path: str, arch: str | None) -> None:
        self.path, self.text = path, gpu_to_rocdl.read(path)
        self._parameters: dict[tuple[str, str], tuple[list[str], bool]] = {}
        with compiler.parsed(self.text, path) as module:
            gpu_to_rocdl.outline(module, path)
            for device_module in gpu_to_rocdl.device_modules(module):
                home = gpu_to_rocdl.name_of(device_module)
                bare = gpu_to_rocdl.takes_bare_pointers(device_module)
                for op in gpu_to_rocdl.walk(device_module):
                    if op.name == "gpu.func":
                        types = list(map(str, op.attributes["function_type"].value.inputs))
                        self._parameters[home, gpu_to_rocdl.name_of(op)] = types, bare
        self.binaries: dict[str, Any] = gpu_to_rocdl.lowered(
            self.text, path, arch or runtime.default_arch(), "co"
        )

    def code_object(self, kernel: str | None) -> bytes:
        """The one that holds a kernel, or the only one."""
        return self.binaries[self._home(kernel)]

    def kernel_arguments(
        self, kernel: str, given: Sequence[Any], home: str | None = None
    ) -> list[Any]:
        """Arrays and numbers, checked against a gpu.func's types and laid out as it takes them."""
        key = (home or self._home(kernel), kernel)
        if key not in self._parameters:
            return list(given)
        types, bare = self._parameters[key]
        if len(types) != len(given):
            raise Error(
                f"{kernel} takes {len(types)} arguments ({', '.join(types)}), not {len(given)}"
            )
        return [
            part
            for i, (type_, value) in enumerate(zip(types, given, strict=True))
            for part in numpy_types.kernel_argument(type_, value, bare, f"argument {i} of {kernel}")
        ]

    def _home(self, kernel: str | None) -> str:
        kernels = {
            name: toolchain.read_code_object(code).kernels for name, code in self.binaries.items()
        }
        homes = [name for name, its in kernels.items() if kernel in its or len(kernels) == 1]
        if len(homes) != 1:
            names = ", ".join(name for its in kernels.values() for name in its)
            raise Error(f"{self.path} has the kernels {names}; name a unique one with --kernel")
        return homes[0]
