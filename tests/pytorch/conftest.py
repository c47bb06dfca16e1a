import pytest

import rocroller as rr
from rocroller.toolchain import llvm


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch = pytest.importorskip("torch")
    if request.param == "cuda" and not (torch.cuda.is_available() and rr.runtime.local_gpu()):
        pytest.skip("needs a GPU")
    if request.param == "cpu" and not (llvm.library() or llvm.zig()):
        pytest.skip("needs an assembler")
    torch.manual_seed(0)
    torch.compiler.reset()
    with rr.settings.override(emulate=request.param == "cpu"):
        yield request.param
