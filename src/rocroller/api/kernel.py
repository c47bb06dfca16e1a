"""A compiled kernel: calling it, asking what it accepts, and saving it."""

from __future__ import annotations

import functools
import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from rocroller import files
from rocroller.api import autograd, records, results
from rocroller.api.arguments import Array, parts_of
from rocroller.api.binding import Binding
from rocroller.api.fast_path import FastPath, describe
from rocroller.api.foreign import ForeignKernel
from rocroller.api.scaled import Scaled
from rocroller.api.signature import Signature
from rocroller.api.specs import Spec, is_array, whole_numbers
from rocroller.command import AnyCommand
from rocroller.driver import saved
from rocroller.errors import Error
from rocroller.formats import malformed
from rocroller.runtime import Launch, arrays, device_for
from rocroller.runtime.launch import symbol_values
from rocroller.runtime.launcher import Launcher, RefusedError
from rocroller.solution import Solution

_MAX_FAST_PATHS = 1024
_WAY_OUT = "compile one with these arguments as examples, or with align=1 for any size"
_living: WeakValueDictionary[int, Kernel] = WeakValueDictionary()


class Kernel:
    """One kernel for one target. `rr.compile` and `rr.load` make one.

    Attributes:
        name: Its symbol in the code object.
        arch: Its target.
        command: What it computes.
        solution: How.
        assembly: Its text: AMDGPU assembly, or PTX.
        code_object: What the driver loads.
        mlir: Its MLIR text, from the "rocdl" back end; else None.
        workgroup_size: As given to `rr.compile`, or as chosen.
        predicates: What it needs of its arguments, beyond their types and shapes, in words.
    """

    def __init__(self, launcher: Launcher, signature: Signature) -> None:
        generated, contract = launcher.generated, launcher.contract
        self._launcher, self._signature = launcher, signature
        self._fast_paths: dict[Any, FastPath] = {}
        self.name: str = contract.name
        self.arch: str = generated.arch
        self.command: AnyCommand = generated.command
        self.solution: Solution = generated.solution
        self.assembly: str = generated.assembly
        self.code_object: bytes = generated.code_object
        self.mlir: str | None = generated.mlir
        self.workgroup_size = generated.solution.workgroup_size or _trimmed(contract.block)
        self.predicates = tuple(need for _, need in signature.host.guards)
        self.predicates += tuple(predicate.need for predicate in contract.predicates)
        # Compiled graphs name a kernel by this. PyTorch caches them on disk, so it is no counter.
        self._token = hashlib.sha256(
            self.code_object + str(signature.to_data()).encode()
        ).hexdigest()[:32]
        _living[id(self)] = self

    def __repr__(self) -> str:
        return f"<Kernel {self.name}({', '.join(self._signature.parameters)}) for {self.arch}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_bytes, (self._to_bytes(),)

    def __call__(
        self,
        /,
        *args: Any,
        out: Any = None,
        stream: Any = None,
        workspace: Any = None,
        workgroup_size: Any = None,
        **named: Any,
    ) -> Any:
        """Run the kernel, and return its result or a tuple of them.

        Device arrays are used in place, and the call returns once the launch is queued. Host arrays
        run on a GPU of the kernel's target if there is one, else on the emulator.

        Args:
            out: The array, or tuple of arrays, to write to. It may be one of the inputs.
            stream: A PyTorch or CuPy stream, or a handle. By default, the library's current one.
            workspace: Scratch of `workspace_bytes`, zeroed before its first use. By default each
                stream has its own.
            workgroup_size: If given, it must be the kernel's.
        """
        if named or workgroup_size is not None or len(args) != len(self._signature.parameters):
            args = self._positional(args, named, workgroup_size)
        outs = as_tuple(out)
        if not autograd.is_watched((*args, *outs)):
            autograd.before_launch(args, outs, workspace)
            try:
                return self._run_now(args, outs, stream, workspace)
            except Error as error:
                autograd.blame_autocast(error, args)
                raise
        if stream is not None or workspace is not None:
            return call_with_a_stream_or_workspace(self._run_now, args, outs, stream, workspace)
        outputs = autograd.call_operator(("kernel", self._token), args, outs, detach=True)
        return tuple(outputs) if self._signature.returns_tuple else outputs[0]

    @autograd.unrecorded
    def bind(
        self,
        /,
        *args: Any,
        out: Any = None,
        workspace: Any = None,
        workgroup_size: Any = None,
        **named: Any,
    ) -> Launch:
        """All that other host code needs to launch the kernel on these arguments. Nothing runs."""
        args = self._positional(args, named, workgroup_size)
        binding = self._bind(args, as_tuple(out))
        if binding.pending and out is None:
            raise Error("a piece of the result is copied into place; call the kernel instead")
        if binding.pending:
            raise Error("out overlaps an input or is not laid out as the kernel writes; omit it")

        launch = self._launch(binding, workspace)
        start = launch.run

        @autograd.unrecorded
        @functools.wraps(start)
        def run(stream: int = 0, **emulator_options: Any) -> Any:
            autograd.refuse_recording("Launch.run", args)
            autograd.before_launch(args, binding.outputs, workspace)
            binding.refresh(stream)
            return start(stream, **emulator_options)

        launch.run = run  # type: ignore[method-assign]
        return launch

    def supports(self, /, *args: Any, out: Any = None, **named: Any) -> bool:
        """Whether a call with these arguments, which may be specs, would be accepted."""
        return self.why_not(*args, out=out, **named) is None

    def why_not(self, /, *args: Any, out: Any = None, **named: Any) -> str | None:
        """The reason for which a call with these arguments would be refused, or None."""
        try:
            self._dry_launch(args, out, named)
        except Error as error:
            return str(error)
        return None

    def workspace_bytes(self, /, *args: Any, out: Any = None, **named: Any) -> int:
        """The scratch memory that a call with these arguments needs."""
        return self._dry_launch(args, out, named).workspace_bytes

    def save(self, path: files.StrPath) -> None:
        """Write one file, which `rr.load` reads and which is also a plain code object."""
        files.write(path, self._to_bytes())

    def export_c(self, folder: files.StrPath) -> Path:
        """Write `<name>.co`, and `<name>.h`, which needs only HIP or CUDA. Returns the header."""
        from rocroller.api import exporting

        path = Path(folder, f"{self.name}.h")
        header = exporting.header(self._launcher.generated, self._signature)
        files.make_folder(folder)
        files.write_all({path.with_suffix(".co"): self._to_bytes(), path: header})
        return path

    def report(self, path: files.StrPath, /, *args: Any, **named: Any) -> None:
        """Write one offline HTML page on its resources, its code and its modelled time.

        The time is for the sizes of these arguments, which may be specs; without any, for 4096.
        """
        from rocroller.tools import report

        sizes = None
        if args or named:
            sizes = self._bind(self._positional(args, named), (), dry=True).sizes
        report.of_generated(self._launcher.generated, sizes, path)

    def _to_bytes(self) -> bytes:
        return saved.dumps(self._launcher.generated, {"signature": self._signature.to_data()})

    def _positional(
        self, args: tuple[Any, ...], named: Mapping[str, Any], workgroup_size: Any = None
    ) -> tuple[Any, ...]:
        if workgroup_size is not None:
            given = whole_numbers(workgroup_size, "workgroup_size")
            if given != self.workgroup_size:
                raise Error(f"{self.name} needs workgroups of {self.workgroup_size}, not {given}")
        names = self._signature.parameters
        if len(args) > len(names) or named.keys() != set(names[len(args) :]):
            shown = ", ".join([f"{len(args)} by position", *named])
            raise Error(f"{self.name} takes the arguments ({', '.join(names)}), but got {shown}")
        return (*args, *(named[name] for name in names[len(args) :]))

    def _run_now(
        self,
        args: tuple[Any, ...],
        outs: tuple[Any, ...],
        stream: Any = None,
        workspace: Any = None,
    ) -> Any:
        return self._run(args, outs, stream, workspace, *describe((*args, workspace, *outs)))

    def _run(
        self,
        args: tuple[Any, ...],
        outs: tuple[Any, ...],
        stream: Any,
        workspace: Any,
        key: Any,
        slots: list[Any],
    ) -> Any:
        if stream is not None and (first := on_a_gpu((*args, *outs))):
            # Copies and new arrays must belong to the stream too, which their library sees to.
            library, index = first
            with library.using(arrays.stream_handle(stream), index):
                return self._run(args, outs, None, workspace, key, slots)
        fast_path = self._fast_paths.get(key)
        if fast_path and (result := fast_path.run(slots, outs)) is not None:
            return result
        outputs = self._run_anew(args, outs, stream, workspace, key)
        return tuple(outputs) if self._signature.returns_tuple else outputs[0]

    def _run_anew(
        self, args: tuple[Any, ...], outs: tuple[Any, ...], stream: Any, workspace: Any, key: Any
    ) -> Sequence[Any]:
        binding = self._bind(args, outs)
        launch, library = self._launch(binding, workspace), arrays.library(binding.example)
        assert library
        if gpu := binding.gpu:
            stream = library.stream_finder(gpu.index)()
        launch.run(arrays.stream_handle(0 if stream is None else stream))
        for out, stand_in in binding.pending:
            library.assign(out, stand_in)
        if gpu and not binding.copied:
            if len(self._fast_paths) >= _MAX_FAST_PATHS:
                self._fast_paths.clear()
            call = args, outs, binding, launch._prepared
            self._fast_paths[key] = FastPath(self.command, self._signature, *call)
        return outs or results.grouped(binding.outputs, binding.scaled)

    def _bind(self, args: Sequence[Any], outs: Sequence[Any], dry: bool = False) -> Binding:
        arguments = list(map(parts_of, args, self._signature.parameters))
        written = output_parts(outs)
        given = [*written, *(part for parts in arguments for part in parts.values())]
        if not dry and any(isinstance(p, Array) and isinstance(p.array, Spec) for p in given):
            raise Error("a spec has no data; call the kernel with arrays")
        binding = Binding(self.command, self._signature, arguments, written, dry)
        if outs and results.described(outs) != binding.scaled:
            raise Error(
                "out must have a Scaled of the same type, block and shape just where the function "
                "quantizes; pass an earlier result"
            )
        return binding

    def _dry_launch(self, args: tuple[Any, ...], out: Any, named: Mapping[str, Any]) -> Launch:
        return self._launch(self._bind(self._positional(args, named), as_tuple(out), dry=True))

    def _launch(self, binding: Binding, workspace: Any = None) -> Launch:
        device, views = binding.gpu or device_for(self.arch), binding.views
        values = symbol_values(self.command, binding.sizes, views, binding.scalars)
        values |= self._launcher.launch_parameters(device)
        scratch = None if workspace is None else arrays.view(workspace)
        try:
            outputs = tuple(binding.outputs)
            return Launch(self._launcher, device, views, values, outputs, scratch)
        except RefusedError as error:
            sizes = ", ".join(f"{axis} = {size}" for axis, size in binding.sizes.items())
            way_out = f"; {_WAY_OUT}" if "multiples of" in str(error) else ""
            raise RefusedError(f"{error} (here {sizes}){way_out}") from None


def load(path: files.StrPath, name: str | None = None) -> Kernel | ForeignKernel:
    """The Kernel that `Kernel.save` wrote. No generator runs.

    Any other AMD code object gives a ForeignKernel; `name` picks one of several in it.
    """
    if not isinstance(path, str | os.PathLike):
        raise Error(f"rr.load takes the path of a file, not a {type(path).__name__}")
    data = files.read_bytes(path)
    if saved.is_saved(data):
        kernel = _from_bytes(data, str(path))
        if name not in (None, kernel.name):
            raise Error(f"{path} holds {kernel.name}, not {name}")
        return kernel
    if saved.is_cut_short(data):
        raise Error(f"{path} is cut short; save or copy it again")
    try:
        return ForeignKernel(data, name)
    except Error as error:
        raise Error(f"cannot load {path}: {error}") from None


@autograd.unrecorded
def call_with_a_stream_or_workspace(
    run: Callable[..., Any], args: Any, outs: Any, stream: Any, workspace: Any = None
) -> Any:
    """No operator can take those, so such a call runs at once."""
    autograd.before_launch(args, outs, workspace)
    return run(args, outs, stream, workspace)


def find(token: str) -> Kernel:
    for reference in _living.valuerefs():
        if (kernel := reference()) and kernel._token == token:
            return kernel
    raise Error("this graph calls a kernel that the process lacks; compile or load that first")


def as_tuple(out: Any) -> tuple[Any, ...]:
    return () if out is None else tuple(out) if isinstance(out, tuple | list) else (out,)


def output_parts(outs: Sequence[Any]) -> list[Array]:
    written = results.flattened(outs)
    if not all(map(is_array, written)):
        raise Error("out must be an array, or a tuple with an array for each result")
    if not all(results.is_as_quantized(out) for out in outs if isinstance(out, Scaled)):
        raise Error("a Scaled for out must be as rr.quantize makes it; pass an earlier result")
    return [parts_of(array, "out")["data"] for array in written]


def _from_bytes(data: bytes, origin: str = "the kernel") -> Kernel:
    generated, extra = saved.loads(data, origin)
    with malformed(origin):
        stored = extra.get("signature")
        signature = (
            Signature.from_data(stored) if stored else Signature.of_command(generated.command)
        )
        records.check(generated.command, generated.contract, signature)
    return Kernel(Launcher(generated), signature)


def on_a_gpu(values: Sequence[Any]) -> tuple[arrays.Library, int] | None:
    """The library and device index of the first array that is on a GPU."""
    for value in values:
        array = value.data if isinstance(value, Scaled) else value
        if (library := arrays.library(array)) and (gpu := library.view(array).gpu):
            return library, gpu.index
    return None


def _trimmed(block: tuple[int, ...]) -> tuple[int, ...]:
    return _trimmed(block[:-1]) if len(block) > 1 and block[-1] == 1 else block
