import pytest

import rocroller as rr


@pytest.fixture(params=["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def arch(request):
    """Tests that take this run on the emulator, and again on the machine's GPU if it has one."""
    if request.param == "emulator":
        with rr.settings.override(emulate=True):
            yield "gfx942"
    elif gpu := rr.runtime.local_gpu():
        yield gpu.arch.partition(":")[0]
    else:
        pytest.skip("needs a GPU")
