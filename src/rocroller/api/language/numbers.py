"""Numbers that are given at each call, and sizes. The host computes with these, as Python does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from rocroller.api.language.promotion import number_type, numpy_type
from rocroller.api.language.terms import Extent, Passed, Term, TraceState, tracer_of, users_line
from rocroller.command import Node, node
from rocroller.dtypes import DType, bool_, f32, f64, i32, u32
from rocroller.runtime import formulas
from rocroller.runtime.formulas import Guard, as_python, formula, literal


def parameter(tracer: TraceState, index: int, example: Any) -> Term:
    own_type = numpy_type([example]) if isinstance(example, np.generic) else None
    value = as_python(example)
    leaf = formula("parameter", source=(index, int(isinstance(value, float))))
    return _number(tracer, leaf, value, own_type)


def constant(tracer: TraceState, value: float) -> Term:
    return _number(tracer, literal(value), value, None)


def size(tracer: TraceState, extent: Extent) -> Term:
    return _number(tracer, extent.formula, extent.example, None)


def on_host(operand: Any) -> bool:
    """Whether it is a constant, or has a formula. Refuses what is neither a Term nor a number."""
    if isinstance(operand, Term):
        return operand.formula is not None
    number_type(operand)
    return True


def is_size(term: Term) -> bool:
    """Whether it follows from sizes alone."""
    return bool(term.formula) and all(x.op == "size" for x in formulas.inputs([_formula(term)]))


def compute(op: str, *operands: Any) -> Term:
    """One of the formulas' operations, on operands that are all `on_host`."""
    examples = [x.example if isinstance(x, Term) else as_python(x) for x in operands]
    if op == "not" and isinstance(examples[0], bool):  # as NumPy's bools, not as Python's
        return compute("eq", *operands, 0)
    result = formulas.compute(op, *examples)
    typed = any(isinstance(x, np.generic) or getattr(x, "numpy_type", None) for x in operands)
    own_type = None
    if typed:
        own_type = np.dtype(bool) if isinstance(result, bool) else numpy_type([*operands, result])
        if op in ("add", "mul") and own_type.kind == "b":
            return compute("or" if op == "add" else "and", *operands)
    return _number(tracer_of(operands), formula(op, *map(_formula, operands)), result, own_type)


def passed(number: Term, dtype: DType, *guards: Guard) -> Node:
    """The number as a kernel argument of a wide type. A call is refused if it does not fit."""
    return _leaf(_formula(number), dtype, guards)


def fits(number: Term, dtype: DType, line: str) -> Guard:
    """That a whole number is in the range of an integer type, or of bool."""
    limits = (0, 1) if dtype is bool_ else (np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max)
    holds = formulas.within(_formula(number), *limits)
    return Guard(holds, f"{_described(number)} to fit {dtype}, at {line}")


def fits_f32(number: Term) -> Guard:
    need = f"{_described(number)} within the range of f32, at {users_line()}"
    return Guard(formula("fits_f32", _formula(number)), need)


def fixed(size: Term) -> Any:
    """The examples' value of a size that Python needs now. Calls must then have the same."""
    holds = formula("eq", _formula(size), literal(size.example))
    names, line = _names(size), users_line()
    if isinstance(size.example, bool):
        need = f"the test of {names} at {line} to be {size.example}, as it was for the examples"
    else:
        need = f"{_described(size)} to be {size.example}, as {line} made a Python number of it"
    size.tracer.guards.setdefault(holds, need)
    return size.example


def names_of(roots: Sequence[Node], parameters: Sequence[str]) -> list[str]:
    """What formulas depend on, as the user would write it."""
    return [
        parameters[leaf.source[0]] + (f".shape[{leaf.source[1]}]" if leaf.op == "size" else "")
        for leaf in formulas.inputs(roots)
    ]


def _number(tracer: TraceState, how: Node, example: Any, own_type: np.dtype | None) -> Term:
    dtype = number_type(example)
    if dtype is i32 and (example >= 2**31 or own_type == np.uint32):
        dtype = u32
    double = _leaf(how, f64) if dtype is f32 else None
    dtype = tracer.float_type if dtype is f32 else dtype
    return Term(_leaf(how, dtype), dtype, (), tracer, own_type, double, how, example)


def _leaf(how: Node, dtype: DType, guards: tuple[Guard, ...] = ()) -> Node:
    if dtype is bool_:
        return node.convert(_leaf(formula("ne", how, literal(0)), i32, guards), bool_)
    return node.node("number", dtype, (), Passed(how, guards))


def _formula(operand: Any) -> Node:
    if not isinstance(operand, Term):
        return literal(as_python(operand))
    assert operand.formula
    return operand.formula


def _names(number: Term) -> str:
    return " and ".join(names_of([_formula(number)], number.tracer.names))


def _described(number: Term) -> str:
    return f"what is computed from {_names(number)}" if _formula(number).args else _names(number)
