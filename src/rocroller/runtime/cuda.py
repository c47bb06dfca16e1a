"""NVIDIA GPUs. Machines without their driver never import `cuda-bindings`."""

from __future__ import annotations

import ctypes

from rocroller.errors import Error
from rocroller.runtime.device import Gpu


def gpus() -> list[Gpu]:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise Error("libcuda was not found; install NVIDIA's driver") from None
    from rocroller.runtime.cuda_driver import CudaGpu, device_count

    return [CudaGpu(index) for index in range(device_count())]


def current() -> int:
    from rocroller.runtime.cuda_driver import current_device

    return current_device()
