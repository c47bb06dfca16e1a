"""What each of ATen's operators computes. One that has no rule here is left to PyTorch."""

from rocroller.torch.compiler.rules import (  # noqa: F401 (each fills in the table)
    attention,
    elementwise,
    lookups,
    matrices,
    reductions,
    routing,
    views,
)
from rocroller.torch.compiler.rules.table import RULES, OperatorCall, OperatorRule

__all__ = ["RULES", "OperatorCall", "OperatorRule"]
