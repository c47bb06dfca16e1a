"""A launch as `rocroller run` and `rocroller check` read it from the command line."""

import io
import re
from collections.abc import Callable
from dataclasses import dataclass
from math import isinf, prod
from pathlib import Path
from typing import Any

import click
import numpy as np

from rocroller import emulator, files, toolchain
from rocroller.emulator import arguments
from rocroller.emulator.causes import ASSEMBLY_SUFFIXES, counted
from rocroller.emulator.isa.numerics import TYPES
from rocroller.errors import Error
from rocroller.mlir.host import run_main
from rocroller.mlir.module import Module, has_main

_MOST_BYTES = 1 << 36  # of an array
_FORMS = """\b
ARGS are the kernel's arguments, in order:
  a.npy              an array; if the kernel changes it, the result goes to a.out.npy
  d.npy=f32:64x128   a new array of zeros, saved as d.npy
  d.npy=c.npy        a copy of c.npy, saved as d.npy
  i32:5  f32:0.5     a value: i8 to i64, u8 to u64, f16, bf16, f32 or f64
  5  0.5             a value with the size that the kernel's metadata gives
  null  pad:12       a null pointer; bytes of zeros
  table:a.npy,b.npy  a pointer to a table of these arrays' addresses
"""


@dataclass
class _Array:
    """An array argument. One that is only an input has its `original`, to tell if it changed."""

    values: Any
    destination: Path
    original: Any = None

    @property
    def is_output(self) -> bool:
        return self.original is None or self.original.tobytes() != self.values.tobytes()

    def content(self) -> bytes:
        np.save(file := io.BytesIO(), self.values)
        return file.getvalue()


class KernelFile:
    """A code object, or assembly or MLIR made into one. Only assembly has a `text`."""

    def __init__(self, file: str, arch: str | None, kernel: str | None) -> None:
        self.file, self.text = file, ""
        self.module = Module(file, arch) if _is_mlir(file) else None
        data = self.module.code_object(kernel) if self.module else self._read(arch)
        self.code_object = toolchain.read_code_object(data)
        if arch and arch.lower().partition(":")[0] != self.code_object.arch:
            raise Error(f"{file} is for {self.code_object.arch}, not {arch}; leave --arch out")

    def _read(self, arch: str | None) -> bytes:
        data = files.read_bytes(self.file)
        if data.startswith(b"\x7fELF") or not self.file.lower().endswith(ASSEMBLY_SUFFIXES):
            return data
        self.text = files.read_text(self.file)
        stated = re.search(r'^\s*\.amdgcn_target\s+"[^"]*?(gfx[^"]+)"', self.text, re.MULTILINE)
        if not stated and not arch:
            raise click.UsageError(f"{self.file} has no .amdgcn_target: give --arch.")
        # The assembler would refuse a target line that lists its features in another order.
        text = re.sub(r"(?m)^[ \t]*\.amdgcn_target[ \t].*", "", self.text)
        return toolchain.assemble(text, stated[1] if stated else str(arch), line_info=True)


class LaunchJob(KernelFile):
    """A kernel file with its launch."""

    def __init__(self, file: str, args: tuple[str, ...], arch: str | None, **launch: Any) -> None:
        super().__init__(file, arch, launch["kernel"])
        self.kernel = self.code_object.kernel(launch["kernel"])
        if not args and self.kernel.name.startswith("GEMM_"):
            raise Error(
                f"give the kernel's arguments, or run `rocroller gemm validate --load {file}`"
            )
        self.grid, self.dynamic_lds = launch["grid"], launch["dynamic_lds"]
        self.block: Any = launch["block"] or self.kernel.metadata.get(".reqd_workgroup_size")
        if not self.block:
            raise click.UsageError(f"{self.kernel.name} does not fix its size: give --block.")
        self.arrays: dict[str, _Array] = {}
        values = [self._value(word) for word in args]
        if self.module:
            values = self.module.kernel_arguments(self.kernel.name, values)
        self.args = arguments.typed(self.kernel, values)
        self._report = launch["report"]

    def _value(self, word: str) -> Any:
        if word.lower().startswith("table:"):  # a comma before a digit may be part of a shape
            parts = re.split(r",(?!\d+(?:[x,]|$))", word.partition(":")[2])
            return [self._plain_value(part.strip()) for part in parts]
        return self._plain_value(word)

    def _plain_value(self, word: str) -> Any:
        parsed = self.arrays.get(word) or _argument(word)  # a word given twice is one array
        if not isinstance(parsed, _Array):
            return parsed
        self.arrays[word] = parsed
        return parsed.values

    def summary(self, report: emulator.Report) -> str:
        return (
            f"Emulated {self.kernel.name} for {self.code_object.arch}: "
            f"{counted(report.workgroups, 'workgroup')}, "
            f"{counted(report.instructions, 'instruction')}, "
            f"{report.bytes_loaded:,} bytes loaded and {report.bytes_stored:,} stored"
        )

    def emulate(self) -> emulator.Report:
        data, name = self.code_object.data, self.kernel.name
        return emulator.run(data, self.grid, self.block, self.args, name, self.dynamic_lds)

    def save(self) -> None:
        outputs = {a.destination: a.content() for a in self.arrays.values() if a.is_output}
        files.write_all(outputs)
        for path in outputs:
            click.echo(f"Saved {path}")
        if self._report:
            from rocroller.tools import report

            launch = self.grid, self.block, self.args, self.dynamic_lds
            report.of_foreign(self.code_object.data, self.kernel.name, launch, self._report)
            click.echo(f"Wrote {self._report}")


def _is_mlir(file: str) -> bool:
    return Path(file).suffix.lower() == ".mlir"


def _argument(word: str) -> Any:
    if found := re.fullmatch(r"(?i)(.+?\.npy)=(.+)", word):
        destination, source = Path(found[1]), found[2]
        if not destination.parent.is_dir():
            raise Error(f"cannot write {destination}: the folder does not exist")
        return _Array(
            _load(source) if source.lower().endswith(".npy") else _zeros(source), destination
        )
    if word.lower().endswith(".npy"):
        values = _load(word)
        return _Array(values, Path(word).with_suffix(".out.npy"), values.copy())
    kind, _, text = word.lower().rpartition(":")
    try:
        if word.lower() == "null":
            return None
        number = (
            int(text, 0) if re.fullmatch(r"[-+]?(0x[0-9a-f]+|0|[1-9]\d*)", text) else float(text)
        )
        if kind == "pad" and isinstance(number, int) and number <= 4096:
            return bytes(number)
        if not kind:
            return number
        with np.errstate(over="ignore"):
            value = TYPES[kind].type(number)
        is_rounded = value.dtype.kind in "iu" and value != number
        if is_rounded or (np.isinf(value) and not isinf(number)):
            raise ValueError
    except (ValueError, OverflowError, KeyError):
        raise click.UsageError(
            f"{word!r:.60} is no option, .npy file or value that fits."
        ) from None
    return value


def _load(path: str) -> Any:
    try:
        return np.asarray(np.lib.format.read_array(io.BytesIO(files.read_bytes(path, _MOST_BYTES))))
    except (ValueError, EOFError, SyntaxError) as error:
        raise Error(f"cannot read {path} as a .npy array: {error}") from None


def _zeros(description: str) -> Any:
    found = re.fullmatch(r"(\w+):(\d{1,30}(?:[x,]\d{1,30}){0,31})", description.lower())
    if not found or found[1] not in TYPES:
        raise click.UsageError(
            f"{description!r:.60} is not a type and a shape, such as f32:64x128."
        )
    shape, dtype = tuple(map(int, re.split("[x,]", found[2]))), TYPES[found[1]]
    if prod(max(1, size) for size in shape) * dtype.itemsize > _MOST_BYTES:
        raise Error(f"{description} is over the limit of {_MOST_BYTES >> 30} GiB for an array")
    return np.zeros(shape, dtype)


def _sizes(context: click.Context, option: click.Parameter, text: str | None) -> list[int] | None:
    if text is not None and not re.fullmatch(r"\s*\d{1,30}\s*([xX,]\s*\d{1,30}\s*){0,2}", text):
        raise click.BadParameter("give one to three whole numbers, such as 8,4.")
    return None if text is None else [int(size) for size in re.split("[xX,]", text)]


def launch_command(function: Callable[..., int]) -> click.Command:
    for decorate in (
        click.option("--report", metavar="X.html", help="Write a page on the kernel and its time."),
        click.option("--arch", help="The chip, for MLIR or assembly with no .amdgcn_target."),
        click.option("--kernel", help="Which kernel, if the file has several."),
        click.option("--dynamic-lds", type=click.IntRange(0), default=0, help="Extra LDS bytes."),
        click.option(
            "--block", callback=_sizes, metavar="X,Y,Z", help="Work-items in a workgroup."
        ),
        click.option("--grid", callback=_sizes, metavar="X,Y,Z", default="1", help="Workgroups."),
        click.argument("args", nargs=-1),
        click.argument("file"),
    ):
        function = decorate(function)
    negative_numbers_are_arguments = {"ignore_unknown_options": True}
    return click.command(epilog=_FORMS, context_settings=negative_numbers_are_arguments)(function)


def runs_main(file: str, args: tuple[str, ...], kernel: str | None, **launch: Any) -> bool:
    return _is_mlir(file) and not args and not kernel and has_main(file)


def launch_main(file: str, arch: str | None, **launch: Any) -> int:
    if launch["block"] or launch["grid"] != [1] or launch["dynamic_lds"] or launch["report"]:
        raise click.UsageError(f"{file} launches its own kernels; give --kernel to launch one.")
    run_main(Module(file, arch), click.echo)
    return 0
