"""PyTorch layers that run rocroller's kernels."""

from rocroller.torch.layers import Linear, _no_effect  # isort: skip (it says if PyTorch is missing)
from rocroller.torch.conversion import convert
from rocroller.torch.conversion.classes import _converted_module
from rocroller.torch.conversion.libraries import _after_loading
from rocroller.torch.modules import ScaledModule

__all__ = ["Linear", "ScaledModule", "convert"]

# Pickled models name these, so they go by the public module.
Linear.__module__ = ScaledModule.__module__ = __name__
_no_effect.__module__ = _converted_module.__module__ = _after_loading.__module__ = __name__
