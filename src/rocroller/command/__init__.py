"""What to compute, apart from how."""

from typing import TypeAlias

from rocroller.command.attention import Attention
from rocroller.command.command import Command
from rocroller.command.family import Family
from rocroller.command.gemm import gemm
from rocroller.command.groups import Groups
from rocroller.command.node import Node
from rocroller.command.pages import Pages
from rocroller.command.product import Operand, Product
from rocroller.command.tensor import SCALE_BLOCK, SHUFFLED_SCALES, Blocking, Scalar, Tensor

AnyCommand: TypeAlias = Command | Family

__all__ = [
    "SCALE_BLOCK",
    "SHUFFLED_SCALES",
    "AnyCommand",
    "Attention",
    "Blocking",
    "Command",
    "Family",
    "Groups",
    "Node",
    "Operand",
    "Pages",
    "Product",
    "Scalar",
    "Tensor",
    "gemm",
]
