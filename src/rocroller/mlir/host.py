"""Runs a module's `main`, as MLIR's ROCm runner would.

The host code is interpreted, not compiled. So a file cannot run native code here, and each of its
accesses is checked. Memrefs are NumPy arrays, which a launch on a GPU copies there and back.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rocroller import runtime
from rocroller.amd.rocdl import compiler
from rocroller.errors import Error
from rocroller.mlir import arith, gpu_to_rocdl, numpy_types
from rocroller.mlir.module import Module

MAX_STEPS = 20_000_000
MAX_ELEMENTS = 2**32
_ENDS = ("func.return", "scf.yield", "scf.condition")
# Host and device share the arrays, and launches finish at once.
_WITHOUT_EFFECT = (
    "gpu.host_register",
    "gpu.host_unregister",
    "gpu.wait",
    "gpu.dealloc",
    "memref.dealloc",
)
_ALIASES = ("memref.cast", "memref.memory_space_cast")
_TOKEN = "!gpu.async.token"


def run_main(module: Module, say: Callable[[str], None]) -> None:
    with compiler.parsed(module.text, module.path) as parsed, np.errstate(all="ignore"):
        gpu_to_rocdl.outline(parsed, module.path)
        _Host(module, parsed, say).call("main", [])


class _LocatedError(Error):
    """An error that already says where in the file it arose."""


class _Host:
    def __init__(self, module: Module, parsed: Any, say: Callable[[str], None]) -> None:
        self._module, self._say, self._steps = module, say, 0
        named = [op for op in parsed.body.operations if "sym_name" in op.attributes]
        self._symbols = {gpu_to_rocdl.name_of(op): op.operation for op in named}
        self._globals: dict[str, np.ndarray] = {}
        self._frame: dict[Any, Any] = {}

    def call(self, name: str, args: Sequence[Any]) -> list[Any]:
        if self._symbols[name].regions[0].blocks:
            outer, self._frame = self._frame, {}
            results = self._region(self._symbols[name].regions[0], args)
            self._frame = outer
            return results
        if name.startswith("mgpuMemGetDeviceMemRef"):
            return list(args)
        if not re.match("print_?memref", name, re.IGNORECASE):
            raise Error(f"@{name} is not defined, and is none of the runner's functions; define it")
        self._say(_memref_text(args[0]))
        return []

    def _region(self, region: Any, args: Sequence[Any]) -> list[Any]:
        """The operands of its last operation."""
        block = region.blocks[0]
        if len(args) != len(block.arguments):
            raise Error(f"main must take no arguments, and takes {len(block.arguments)}")
        self._frame.update(zip(block.arguments, args, strict=True))
        for view in block.operations:
            op = view.operation
            operands = [
                self._frame[operand] for operand in op.operands if str(operand.type) != _TOKEN
            ]
            self._steps += 1
            if self._steps > MAX_STEPS:
                raise Error(
                    f"the host code took over {MAX_STEPS:,} steps; move the work to a kernel"
                )
            if op.name in _ENDS:
                return operands
            try:
                self._frame.update(zip(op.results, self._results(op, operands), strict=False))
            except _LocatedError:
                raise
            except (Error, RecursionError) as error:
                raise _LocatedError(
                    f"{compiler.place(op.location, self._module.path)}: {error}"
                ) from None
        return []

    def _results(self, op: Any, operands: list[Any]) -> Sequence[Any]:
        dialect, _, name = op.name.partition(".")
        if op.name in _WITHOUT_EFFECT or op.name in _ALIASES:
            return operands
        if dialect == "arith" and name in arith.OPERATIONS:
            return [_typed(op, arith.OPERATIONS[name](*operands))]
        if dialect == "arith" and name in arith.COMPARISONS:
            return [
                _typed(op, arith.COMPARISONS[name][op.attributes["predicate"].value](*operands))
            ]
        handler = getattr(self, f"_{dialect}_{name}", None)
        if handler is None:
            raise Error(f"{op.name} cannot be run in host code; move it to a kernel")
        return handler(op, *operands) or ()

    def _arith_constant(self, op: Any) -> Any:
        return [_constant(op.attributes["value"], op.result.type)]

    def _arith_bitcast(self, op: Any, value: Any) -> Any:
        return [value.view(numpy_types.element_type(op.result.type))]

    def _func_call(self, op: Any, *args: Any) -> Any:
        return self.call(op.attributes["callee"].value, args)

    def _scf_for(self, op: Any, first: Any, end: Any, step: Any, *carried: Any) -> Any:
        if step <= 0:
            raise Error(f"the loop's step is {step}; it must be positive")
        state = list(carried)
        for index in range(first, end, step):
            state = self._region(op.regions[0], [first.dtype.type(index), *state])
        return state

    def _scf_if(self, op: Any, test: Any) -> Any:
        region = op.regions[0 if test else 1]
        return self._region(region, []) if region.blocks else []

    def _scf_while(self, op: Any, *carried: Any) -> Any:
        goes_on, *state = self._region(op.regions[0], carried)
        while goes_on:
            goes_on, *state = self._region(op.regions[0], self._region(op.regions[1], state))
        return state

    def _cf_assert(self, op: Any, test: Any) -> None:
        if not test:
            raise Error(f"assertion failed: {op.attributes['msg'].value}")

    def _memref_alloc(self, op: Any, *sizes: Any) -> Any:
        type_, given = op.results[0].type, iter(sizes)
        shape = [int(next(given)) if size is None else size for size in numpy_types.shape(type_)]
        if min(shape, default=0) < 0 or math.prod(shape) > MAX_ELEMENTS or "strided" in str(type_):
            raise Error(
                f"cannot allocate {type_} as {shape}; use a plain layout, under 2^32 elements"
            )
        return [np.zeros(shape, numpy_types.element_type(type_))]

    _memref_alloca = _gpu_alloc = _memref_alloc

    def _memref_get_global(self, op: Any) -> Any:
        name = op.attributes["name"].value
        if name not in self._globals:
            (self._globals[name],) = self._memref_alloc(op)
            attributes = self._symbols[name].attributes
            if "initial_value" in attributes and str(attributes["initial_value"]) != "unit":
                self._globals[name][...] = _constant(attributes["initial_value"], op.result.type)
        return [self._globals[name]]

    def _memref_dim(self, op: Any, array: np.ndarray, axis: Any) -> Any:
        return [np.int64(array.shape[_inside((array.ndim,), [axis])[0]])]

    def _memref_load(self, op: Any, array: np.ndarray, *indices: Any) -> Any:
        return [array[_inside(array.shape, indices)]]

    def _memref_store(self, op: Any, value: Any, array: np.ndarray, *indices: Any) -> None:
        array[_inside(array.shape, indices)] = value

    def _memref_copy(self, op: Any, source: np.ndarray, target: np.ndarray) -> None:
        self._gpu_memcpy(op, target, source)

    def _gpu_memcpy(self, op: Any, target: np.ndarray, source: np.ndarray) -> None:
        if target.shape != source.shape:
            raise Error(f"cannot copy {source.shape} elements into {target.shape}")
        target[...] = source

    def _gpu_memset(self, op: Any, target: np.ndarray, value: Any) -> None:
        target[...] = value

    def _gpu_launch_func(self, op: Any, *operands: Any) -> None:
        home, name = op.attributes["kernel"].value
        view = op.opview
        given = [self._frame[operand] for operand in view.kernelOperands]
        lds = view.dynamicSharedMemorySize
        kernel = runtime.ForeignLauncher(self._module.binaries[home], name)
        args = self._module.kernel_arguments(name, given, home)
        kernel.launch(
            operands[:3], operands[3:6], args, 0 if lds is None else int(self._frame[lds])
        )

    def _vector_print(self, op: Any, *operands: Any) -> None:
        if not operands:
            self._say(
                op.attributes["stringLiteral"].value.removesuffix("\n")
                if "stringLiteral" in op.attributes
                else ""
            )
        else:
            self._say(_nested(np.asarray(operands[0]), "( ", " )", ", "))


def _typed(op: Any, value: Any) -> Any:
    return np.asarray(value).astype(numpy_types.element_type(op.result.type))[()]


def _constant(attribute: Any, type_: Any) -> Any:
    dtype = numpy_types.element_type(type_)
    if not numpy_types.shape(type_) and hasattr(attribute, "value"):
        return np.array(attribute.value).astype(dtype)[()]
    elements = [attribute[i] for i in range(len(attribute))]
    return (
        np.array(elements).astype(dtype).reshape([size or 0 for size in numpy_types.shape(type_)])
    )


def _inside(shape: Sequence[int], indices: Sequence[Any]) -> tuple[int, ...]:
    place = tuple(map(int, indices))
    if not all(0 <= index < size for index, size in zip(place, shape, strict=True)):
        raise Error(f"the index {list(place)} is outside {list(shape)}")
    return place


def _nested(array: np.ndarray, opening: str, closing: str, between_rows: str) -> str:
    if array.ndim == 0:
        return str(int(array)) if array.dtype.kind in "iub" else f"{float(array):g}"
    parts = [_nested(np.asarray(part), opening, closing, between_rows) for part in array]
    return opening + (between_rows if array.ndim > 1 else ", ").join(parts) + closing


def _memref_text(array: np.ndarray) -> str:
    strides = [stride // array.itemsize for stride in array.strides]
    head = f"Unranked Memref base@ = {array.ctypes.data:#x} rank = {array.ndim} offset = 0"
    data = _nested(np.atleast_1d(array), "[", "]", ", \n ")
    return f"{head} sizes = {list(array.shape)} strides = {strides} data = \n{data}"
