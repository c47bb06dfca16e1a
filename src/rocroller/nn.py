"""PyTorch layers that run rocroller's kernels. They are for inference."""

from rocroller.torch.layers import Linear, _no_effect
from rocroller.torch.modules import ScaledModule

__all__ = ["Linear", "ScaledModule"]

# Pickled layers name these, so they go by the public module.
Linear.__module__ = ScaledModule.__module__ = _no_effect.__module__ = __name__
