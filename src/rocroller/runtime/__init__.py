"""Devices, arrays and launches."""

from rocroller.runtime.device import Device, Emulator, Gpu
from rocroller.runtime.devices import default_arch, device_for, emulator_for, local_gpu, target_for
from rocroller.runtime.foreign import ForeignLauncher
from rocroller.runtime.launch import Launch, bind
from rocroller.runtime.view import View, download, upload

__all__ = [
    "Device",
    "Emulator",
    "ForeignLauncher",
    "Gpu",
    "Launch",
    "View",
    "bind",
    "default_arch",
    "device_for",
    "download",
    "emulator_for",
    "local_gpu",
    "target_for",
    "upload",
]
