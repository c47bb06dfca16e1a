"""PyTorch layers that run rocroller's kernels. They are for inference."""

from rocroller.torch.layers import Linear, _no_effect

__all__ = ["Linear"]

# Pickled layers name these two, so they go by the public module.
Linear.__module__ = _no_effect.__module__ = __name__
