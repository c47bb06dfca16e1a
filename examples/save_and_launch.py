"""Compile ahead of time with no data, save, and launch from other host code."""

import tempfile
from pathlib import Path

import numpy as np

import rocroller as rr
from rocroller import emulator


def project(x, w):
    return rr.relu(x @ w.T)


kernel = rr.compile(project, rr.spec((64, 256), rr.f16), rr.spec((128, 256), rr.f16), arch="gfx942")
x, w = np.random.default_rng(0).integers(-3, 4, (2, 40, 64)).astype(np.float16)

with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "project.co")
    kernel.save(path)

    # The file is a plain code object, and `bind` gives all else that a launch needs. The emulator
    # stands in here for hipModuleLoad and hipModuleLaunchKernel.
    launch = rr.load(path).bind(x, w)
    emulator.run(path.read_bytes(), launch.grid, launch.block, launch.args, launch.name)

    header = kernel.export_c(folder)  # for C and C++, with no Python at run time
    print(f"{header.name} declares project_supports, project_workspace_bytes and project_launch")

np.testing.assert_array_equal(launch.outputs[0], np.maximum(x @ w.T, 0))
print(f"{launch.name} on {launch.grid} workgroups of {launch.block} matches NumPy")
