"""A stand-in for HIP that hands each launch to the emulator, and a CuPy whose arrays live in it.

As a script it makes the stand-in the GPU of every Python that has the variable which it prints:

    export $(python tests/support/stand_in_hip.py build/gfx1100 gfx1100)
"""

import ctypes
import json
import subprocess
import sys
from contextlib import contextmanager
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np

from rocroller import emulator, settings
from rocroller.runtime import devices, hip
from rocroller.target import lookup
from rocroller.toolchain import llvm, read_code_object

SOURCES = Path(__file__).with_name("stand_in")
_ON_MEMORY = CFUNCTYPE(None, c_void_p, c_size_t)
_ON_LAUNCH = CFUNCTYPE(
    c_int, c_void_p, c_size_t, c_char_p, POINTER(c_uint), c_void_p, c_void_p, c_size_t, c_int
)


def compile_library(source, output, *flags):
    """Build a shared library with the system's C compiler, or else with zig's."""
    compiler = [found] if (found := llvm.find_program("cc")) else [llvm.zig(), "cc"]
    if not compiler[0]:
        import pytest  # late, since the stand-in also loads this file outside the tests

        pytest.skip("needs a C compiler")
    command = [*compiler, "-shared", "-fPIC", f"-I{SOURCES}", source, "-o", output, *flags]
    subprocess.run(command, check=True)
    return output


def machine_library(path, arch, compute_units=None):
    """Builds a HIP that needs no test around it: it sets itself up in any Python that loads it."""
    path = Path(path).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    count = (compute_units or lookup(arch).compute_units) // hip.compute_units(arch, 1)
    module = f"__import__('runpy').run_path({str(Path(__file__).resolve())!r})"
    attach = f"__import__('sys').stand_in_hip = {module}['StandIn'](built={str(path)!r})"
    values = {"ARCH": arch, "COMPUTE_UNITS": count, "ATTACH": attach}
    flags = [f"-D{name}={json.dumps(value)}" for name, value in values.items()]
    return compile_library(SOURCES / "hip.c", path, *flags)


class StandIn:
    def __init__(self, folder=None, built=None):
        self.path = built or compile_library(SOURCES / "hip.c", folder / "libstand_in.so")
        self.library = ctypes.CDLL(str(self.path))
        self.memory, self.launches = {}, []
        self._hooks = {"on_memory": _ON_MEMORY(self._note), "on_launch": _ON_LAUNCH(self._launch)}
        for name, hook in self._hooks.items():
            c_void_p.in_dll(self.library, name).value = ctypes.cast(hook, c_void_p).value

    def variable(self, name):
        return c_int.in_dll(self.library, name)

    def bytes_at(self, address):
        """From `address` to the end of its allocation. Host addresses are refused."""
        (end,) = (at + size for at, size in self.memory.items() if at <= address < at + size)
        return np.frombuffer((ctypes.c_char * (end - address)).from_address(address), np.uint8)

    def _note(self, address, size):
        if size:
            self.memory[address] = size
        else:
            del self.memory[address]

    def _launch(self, image, image_size, name, geometry, stream, block, size, device):
        code, block = ctypes.string_at(image, image_size), ctypes.string_at(block, size)
        grid, args, pointers, done = geometry[:3], [], [], 0
        try:
            for entry in read_code_object(code).kernel(name.decode()).metadata[".args"]:
                at = entry[".offset"]
                address = int.from_bytes(block[at : at + 8], "little")
                if entry[".value_kind"] == "global_buffer" and address:
                    args += [block[done:at], self.bytes_at(address)]
                    pointers.append(address)
                    done = at + 8
            args = [arg for arg in (*args, block[done:]) if len(arg)]
            report = emulator.run(code, grid, geometry[3:6], args, name.decode(), geometry[6])
            assert not report.findings, report.findings
        except Exception as error:
            print("the stand-in's launch failed:", repr(error))
            return 719
        record = {"grid": grid, "stream": stream or 0, "device": device, "pointers": pointers}
        self.launches.append(SimpleNamespace(**record, arguments=block))
        return 0


def fake_cupy(stand_in):
    """As much of CuPy as rocroller uses."""
    state = SimpleNamespace(device=0, stream=0)

    @contextmanager
    def holding(field, value):
        before = getattr(state, field)
        setattr(state, field, value)
        yield
        setattr(state, field, before)

    class Device:
        def __init__(self, index):
            self.id = index

        def __enter__(self):
            self._before, state.device = state.device, self.id

        def __exit__(self, *error):
            state.device = self._before

    class ndarray:
        def __init__(self, array, device):
            self.array, self.device = array, device
            self.shape, self.strides, self.dtype = array.shape, array.strides, array.dtype
            self.itemsize, self.data = array.itemsize, SimpleNamespace(ptr=array.ctypes.data)

        def __getitem__(self, index):
            return ndarray(self.array[index], self.device)

        def __setitem__(self, index, source):
            self.array[index] = source.array

        def transpose(self, order):
            return ndarray(self.array.transpose(order), self.device)

        def reshape(self, shape):
            result = self.array.reshape(shape)
            is_view = np.shares_memory(result, self.array) or not result.size
            return ndarray(result, self.device) if is_view else asarray(result)

        def swapaxes(self, first, second):
            return ndarray(self.array.swapaxes(first, second), self.device)

        def view(self, dtype):
            return ndarray(self.array.view(dtype), self.device)

        def get(self):
            return self.array.copy()

    def empty(shape, dtype):
        if np.dtype(dtype).name.startswith("float8"):
            raise ValueError(f"Unsupported dtype {dtype}")
        address, size = c_void_p(), int(np.prod(shape)) * np.dtype(dtype).itemsize
        mode = c_int(2)  # as a memory pool does, so that a capture allows it
        stand_in.library.hipThreadExchangeStreamCaptureMode(ctypes.byref(mode))
        stand_in.library.hipMalloc(ctypes.byref(address), c_size_t(max(size, 1)))
        stand_in.library.hipThreadExchangeStreamCaptureMode(ctypes.byref(mode))
        return ndarray(
            np.ndarray(shape, dtype, stand_in.bytes_at(address.value)), Device(state.device)
        )

    def asarray(array):
        result = empty(array.shape, array.dtype)
        result.array[...] = array
        return result

    def take(source, positions, axis, out):
        out.array[...] = source.array.take(positions.array, axis)

    def external_stream(handle, index):
        assert index == state.device, "CuPy enters only a stream of the current device"
        return holding("stream", handle)

    cuda = SimpleNamespace(
        Device=Device,
        runtime=SimpleNamespace(is_hip=True),
        get_current_stream=lambda index: SimpleNamespace(ptr=state.stream),
        ExternalStream=external_stream,
    )
    return SimpleNamespace(ndarray=ndarray, empty=empty, asarray=asarray, take=take, cuda=cuda)


@contextmanager
def as_the_gpu(folder):
    """A StandIn as this process's HIP, with a CuPy on it."""
    library = StandIn(folder)
    with (
        settings.override(hip_library=library.path, emulate=False),
        mock.patch.object(devices, "_found", {"cuda": "not looked for"}),
        mock.patch.object(hip, "_in_process", list),
    ):
        before, sys.modules["cupy"] = sys.modules.get("cupy"), fake_cupy(library)
        hip.library.cache_clear()
        try:
            yield library
        finally:
            del sys.modules["cupy"]
            sys.modules.update({"cupy": before} if before else {})
            hip.library.cache_clear()


if __name__ == "__main__":
    folder, arch, *units = sys.argv[1:]
    built = machine_library(Path(folder, "libamdhip64.so"), arch, *map(int, units))
    print(f"ROCROLLER_HIP_LIBRARY={built}")
