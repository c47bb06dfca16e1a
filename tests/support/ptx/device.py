"""The simulator as a GPU of the runtime, in the place of the CUDA driver's."""

import ctypes
import math
import random
from contextlib import contextmanager
from unittest import mock

from rocroller import settings
from rocroller.runtime import cuda, devices
from rocroller.runtime.device import Gpu
from support.ptx.copies import TensorMap
from support.ptx.launch import Launch
from support.ptx.memory import GlobalMemory
from support.ptx.parsing import Kernel, require

_MOST_SHARED_BYTES = 227 * 1024


class SimulatedHopper(Gpu):
    """`seed` sets the order in which warps run. `edit` changes a kernel's text at its load."""

    def __init__(self, seed=0, compute_units=132, edit=str):
        super().__init__(0, "simulated H100", "sm_90a", compute_units)
        self._memory, self._random, self._edit = GlobalMemory(), random.Random(seed), edit

    def load(self, code_object, contract):
        kernel = Kernel(self._edit(code_object.decode()))
        sizes = [128] * len(contract.tensor_maps) + [each.size for each in contract.arguments]
        require(sizes == [*kernel.parameters.values()], "the parameters are not the Contract's")
        require(kernel.block == tuple(contract.block), "the block is not the one of .reqntid")
        require(math.prod(kernel.block) <= 1024, "a workgroup has 1024 threads at most")
        require(contract.dynamic_lds <= _MOST_SHARED_BYTES, "too much shared memory")
        return kernel, contract

    def prepare(self, function, grid, arguments, map_fields):
        kernel, contract = function
        require(tuple(grid[1:]) == (1, 1), "only a grid along x is simulated")
        values, end = [], 0
        for each in contract.tensor_maps:
            fields, map_fields = map_fields[: len(each.fields)], map_fields[len(each.fields) :]
            values.append(TensorMap(each.element_bytes, *each.described(fields)))
        for each in contract.arguments:
            end += -end % each.size + each.size
            values.append(arguments[end - each.size : end])
        parameters = dict(zip(kernel.parameters, values, strict=True))

        def start(stream):
            launch = Launch(kernel, parameters, contract.dynamic_lds, self._memory, self._random)
            launch.run(grid[0], self.compute_units)

        return start

    def allocate(self, size):
        return self._memory.allocate(size)

    def free(self, address):
        self._memory.free(address)

    def zero(self, address, size):
        self._memory.span(address, size)[:] = 0

    def upload(self, address, host_address, size, stream):
        ctypes.memmove(self._memory.span(address, size).ctypes.data, host_address, size)

    def download(self, host_address, address, size, stream):
        ctypes.memmove(host_address, self._memory.span(address, size).ctypes.data, size)

    def synchronize(self, stream):
        """A launch has ended when it returns."""

    def time(self, work, stream):
        raise NotImplementedError("the simulator has no clock")


@contextmanager
def simulated_hopper(**options):
    """While this lasts, the machine's one NVIDIA GPU is a SimulatedHopper with these options."""
    gpu = SimulatedHopper(**options)
    with (
        mock.patch.dict(devices._found, hip="hidden by the simulator", cuda=[gpu]),
        mock.patch.object(cuda, "current", lambda: 0),
        settings.override(emulate=False),
    ):
        yield gpu
