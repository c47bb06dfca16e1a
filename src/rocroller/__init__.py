"""A GPU kernel generator: state a computation, get tuned assembly.

    kernel = rr.compile(lambda x, w, bias: rr.silu(x @ w.T + bias), x, w, bias)
    y = kernel(x, w, bias)

`compile` makes a `Kernel` from a function, and `matmul` does so by itself for a product. `scaled`
and `quantize` make block-scaled operands, and a `Solution` says how a kernel works. With no GPU,
kernels run on `rocroller.emulator`. Whatever a caller can get wrong raises an `Error`.
"""

from rocroller import settings, trace
from rocroller import torch as _torch  # noqa: F401 (it registers itself)
from rocroller.api.attention.calls import attention, paged_attention
from rocroller.api.checkpoints import from_checkpoint
from rocroller.api.compiling import compile
from rocroller.api.experts.grouped import grouped_matmul
from rocroller.api.experts.layer import moe
from rocroller.api.foreign import ForeignKernel
from rocroller.api.gemm import matmul
from rocroller.api.jit import jit
from rocroller.api.kernel import Kernel, load
from rocroller.api.language.functions import (
    clip,
    concatenate,
    cos,
    erf,
    exp,
    floor,
    gelu,
    layer_norm,
    leaky_relu,
    log,
    maximum,
    minimum,
    random,
    random_bits,
    relu,
    rms_norm,
    round,
    rsqrt,
    sigmoid,
    silu,
    sin,
    softmax,
    sqrt,
    tanh,
    where,
)
from rocroller.api.language.value import Value
from rocroller.api.precompiling import precompile
from rocroller.api.quantize import quantize
from rocroller.api.quantizing.repacking import convert_fp8, shuffle
from rocroller.api.quantizing.wrapping import scaled
from rocroller.api.scaled import Scaled
from rocroller.api.specs import spec
from rocroller.command import Command
from rocroller.dtypes import (
    DType,
    bf6,
    bf8,
    bf8_fnuz,
    bf16,
    bool_,
    e8m0,
    f16,
    f32,
    f64,
    fp4,
    fp6,
    fp8,
    fp8_fnuz,
    i4,
    i8,
    i16,
    i32,
    i64,
    u4,
    u8,
    u16,
    u32,
)
from rocroller.errors import Error, NotOfferedError, UnsupportedError
from rocroller.runtime import Launch
from rocroller.solution import Solution
from rocroller.version import __version__

__all__ = [
    "Command",
    "DType",
    "Error",
    "ForeignKernel",
    "Kernel",
    "Launch",
    "Scaled",
    "Solution",
    "UnsupportedError",
    "Value",
    "__version__",
    "attention",
    "bf6",
    "bf8",
    "bf8_fnuz",
    "bf16",
    "bool_",
    "clip",
    "compile",
    "concatenate",
    "convert_fp8",
    "cos",
    "e8m0",
    "erf",
    "exp",
    "f16",
    "f32",
    "f64",
    "floor",
    "fp4",
    "fp6",
    "fp8",
    "fp8_fnuz",
    "from_checkpoint",
    "gelu",
    "grouped_matmul",
    "i4",
    "i8",
    "i16",
    "i32",
    "i64",
    "jit",
    "layer_norm",
    "leaky_relu",
    "load",
    "log",
    "matmul",
    "maximum",
    "minimum",
    "moe",
    "paged_attention",
    "precompile",
    "quantize",
    "random",
    "random_bits",
    "relu",
    "rms_norm",
    "round",
    "rsqrt",
    "scaled",
    "settings",
    "shuffle",
    "sigmoid",
    "silu",
    "sin",
    "softmax",
    "spec",
    "sqrt",
    "tanh",
    "trace",
    "u4",
    "u8",
    "u16",
    "u32",
    "where",
]


def __getattr__(name: str) -> object:
    if name in ("emulator", "nn"):  # they take long to import
        return getattr(__import__(f"rocroller.{name}"), name)
    raise NotOfferedError(f"rocroller has no {name}; docs/api.md lists its names")
