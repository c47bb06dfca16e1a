"""All that imports PyTorch. This file does not: the modules beside it load at first need."""

import sys
from collections.abc import Sequence
from typing import Any

from rocroller.api import autograd
from rocroller.api.language import eager as _eager
from rocroller.api.language import value as _value
from rocroller.torch import registering


def _call_operator(*args: Any, **options: Any) -> Sequence[Any]:
    from rocroller.torch import operators

    return operators.call(*args, **options)


def _outside_graph(*args: Any, **options: Any) -> Any:
    from rocroller.torch import dynamo

    return dynamo.outside_graph(*args, **options)


def _call_jitted(*args: Any) -> Any:
    from rocroller.torch import operators

    return operators.call_jitted(*args)


def _name_of(value: Any) -> str:
    from rocroller.torch import operators

    return operators.name_of(value)


def _refuse_backward(*args: Any) -> Any:
    from rocroller.torch import no_backward

    return no_backward.call(*args)


def _follow_gradients(*args: Any) -> Any:
    from rocroller.torch import gradients

    return gradients.call(*args)


def _call_on_values(*args: Any) -> Any:
    from rocroller.torch import spelling

    return spelling.call(*args)


def _on_tensors() -> Any:
    from rocroller.torch import eager

    return eager


autograd.call_operator, autograd.outside_graph = _call_operator, _outside_graph
autograd.call_jitted, autograd.refuse_backward = _call_jitted, _refuse_backward
autograd.name_of, autograd.follow_gradients = _name_of, _follow_gradients
_value.call_torch, _eager.LIBRARIES["torch"] = _call_on_values, _on_tensors
registering.start()

if "torch" in sys.modules:  # so that an exported program finds its operators
    from rocroller.torch import operators  # noqa: F401
