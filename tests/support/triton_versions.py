"""Which Triton a test of its kernels needs."""

import pytest

# Triton 3.8 leaves out waits on gfx1250 that 3.9 has, and the emulator reports them.
OLDEST = {"gfx1250": "3.9"}


def need_triton_for(arch):
    pytest.importorskip("triton", minversion=OLDEST.get(arch))
