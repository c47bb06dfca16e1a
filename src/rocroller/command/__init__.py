"""What to compute, apart from how."""

from typing import TypeAlias

from rocroller.command.attention import Attention, Pages
from rocroller.command.command import Command
from rocroller.command.gemm import gemm
from rocroller.command.groups import Groups
from rocroller.command.node import Node
from rocroller.command.product import Operand, Product
from rocroller.command.sorting import Sorting
from rocroller.command.tensor import SCALE_BLOCK, SHUFFLED_SCALES, Blocking, Scalar, Tensor

AnyCommand: TypeAlias = Command | Attention | Sorting

__all__ = [
    "SCALE_BLOCK",
    "SHUFFLED_SCALES",
    "AnyCommand",
    "Attention",
    "Blocking",
    "Command",
    "Groups",
    "Node",
    "Operand",
    "Pages",
    "Product",
    "Scalar",
    "Sorting",
    "Tensor",
    "gemm",
]
