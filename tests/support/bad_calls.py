"""Valid calls of the library's functions, and each of them with one thing wrong.

As a script it tries them all, or those of the calls that it is given, and prints each fault:

    ulimit -v 2097152; PYTHONPATH=tests python -m support.bad_calls attention moe
"""

import functools
import itertools
import math
import signal
import sys
import traceback
import warnings

import numpy as np

import rocroller as rr
from rocroller.errors import InternalError

ARCH = "gfx942"
SECONDS = 4  # of CPU time for one call, which may compile a few kernels


def normal(*shape, dtype=np.float16):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def jitted(function):
    return rr.jit(function, arch=ARCH)


def with_options(function, x, arch, solution):
    return rr.jit(function, arch=arch, solution=solution)(x)


def product(**parts):
    w = rr.scaled(**parts)
    return rr.matmul(normal(3, 64), w.T, arch=ARCH), w.dequantize()


def subscripted(index):
    return rr.quantize(normal(3, 4, 64))[index].dequantize()


def calls():
    """Each function with its arguments. Axes that need not agree have different extents."""
    x, row, q, cache = normal(3, 16), normal(16), normal(2, 4, 5, 16), normal(7, 32, 1, 16)
    run = {"out": None, "arch": ARCH, "stream": None}
    attending = {"scale": 0.5, "window": 9, "score": None, "sinks": normal(4), "return_lse": False}
    tables = {"page_table": np.int32([[2, 0, 6], [1, 3, 4]]), "lengths": np.int32([40, 9])}
    layer = jitted(lambda x, w, s: x @ w.T * s)
    codes = {"data": np.full((5, 32), 0x37, np.uint8), "scales": normal(5, 2), "dtype": rr.u4}
    codes |= {"shape": (5, 64), "shuffled": None, "block": (1, 32), "global_scale": 2.0}
    codes |= {"zeros": np.ones((5, 2), np.uint8), "order": np.arange(64, dtype=np.int32)[::-1]}
    return {
        "jit": (with_options, {"function": rr.relu, "x": x, "arch": ARCH, "solution": None}),
        "jitted": (layer, {"x": x, "w": normal(8, 16), "s": 2.0, "out": None, "stream": None}),
        "jitted.kernel": (layer.kernel, {"x": x, "w": normal(8, 16), "s": 2.0, "out": None}),
        "jitted.precompile": (layer.precompile, {"x": x, "w": normal(8, 16), "s": 2.0, "m": [3]}),
        "precompile": (
            rr.precompile,
            {"a": x, "b": normal(16, 8), "c": normal(3, 8), "alpha": 2.0, "beta": 1.0, "m": [3]}
            | {"out_dtype": None, "arch": ARCH},
        ),
        "attention": (
            rr.attention,
            {"q": q, "k": normal(2, 1, 7, 16), "v": -normal(2, 1, 7, 16), "causal": True}
            | {"mask": normal(5, 7) > 0, **attending, **run},
        ),
        "paged_attention": (
            rr.paged_attention,
            {"q": normal(5, 4, 16), "k_pages": cache, "v_pages": -cache, **tables, "mask": None}
            | {"query_starts": np.int32([0, 4, 5]), "k_scale": 2.0, "v_scale": 2.0}
            | {**attending, **run},
        ),
        "grouped_matmul": (
            rr.grouped_matmul,
            {"x": x, "w": normal(2, 16, 8), "offsets": np.int32([1, 3]), "bias": normal(2, 8)}
            | {"out_dtype": None, **run},
        ),
        "moe": (
            rr.moe,
            {"x": x, "w_in": (normal(4, 8, 16),) * 2, "w_out": normal(4, 16, 8)}
            | {"experts": np.int32([[0, 1], [3, 2], [1, -1]]), "weights": normal(3, 2)}
            | {"activation": "silu", "bias_in": None, "bias_out": normal(4, 16), **run},
        ),
        "scaled": (product, codes),
        "Scaled[]": (subscripted, {"index": 1}),
        "quantize": (
            rr.quantize,
            {"array": normal(3, 64), "dtype": rr.u4, "axis": -1, "block": (1, 32), "out": None},
        ),
        "quantize by a kernel": (
            rr.quantize,
            {"array": normal(3, 64), "dtype": rr.i8, "axis": -1, "block": (1, 32), **run},
        ),
        **{
            f"{name}{how}": (wrap(function), arguments)
            for name, (function, arguments) in _of_the_language(x, row).items()
            for how, wrap in ((", traced", jitted), ("", lambda function: function))
            if how or name in dir(rr)
        },
    }


def _of_the_language(x, row):
    ids = np.int32([2, 0, 1, 2])
    return {
        "softmax": (rr.softmax, {"x": x}),
        "rms_norm": (rr.rms_norm, {"x": x, "weight": row, "eps": 1e-3}),
        "layer_norm": (rr.layer_norm, {"x": x, "weight": row, "bias": row, "eps": 1e-3}),
        "clip": (rr.clip, {"x": x, "low": 0.0, "high": row}),
        "round": (rr.round, {"x": x}),
        "erf": (rr.erf, {"x": x}),
        "concatenate": (rr.concatenate, {"arrays": (x, normal(3, 8)), "axis": 1}),
        "slice": (_given(x, lambda x, a, b, c: x[:, a:b:c]), {"a": 2, "b": 14, "c": 2}),
        "index": (_given(x, lambda x, at: x[at]), {"at": 1}),
        "look-up": (lambda table, ids: rr.exp(table)[ids], {"table": x, "ids": ids}),
        "max": (lambda x: x.max(-1), {"x": x}),
        "sum": (
            _given(x, lambda x, axis, keep: x.sum(axis, keepdims=keep)),
            {"axis": 1, "keep": 0},
        ),
        "least": (_given(x, lambda x, axis: x.min(axis)), {"axis": -1}),
        "quantized": (
            _given(x, lambda x, dtype, axis, block: rr.quantize(x, dtype, axis, block=block)),
            {"dtype": rr.i8, "axis": -1, "block": (1, None)},
        ),
    }


def _given(x, function):
    """With x as an argument that stays valid."""
    function.valid = {"x": x}
    return function


ANYTHING = {
    "None": lambda: None,
    "text": lambda: "x",
    "no text": lambda: "",
    "bytes": lambda: b"1",
    "True": lambda: True,
    "0": lambda: 0,
    "-1": lambda: -1,
    "2**31": lambda: 2**31,
    "2**62": lambda: 2**62,
    "-10**400": lambda: -(10**400),
    "1.0": lambda: 1.0,
    "1.5": lambda: 1.5,
    "nan": lambda: math.nan,
    "inf": lambda: math.inf,
    "complex": lambda: 1j,
    "list": lambda: [1, 2],
    "lists": lambda: [[1], [2]],
    "()": lambda: (),
    "dict": lambda: {1: 2},
    "object": object,
    "class": lambda: dict,
    "function": lambda: lambda: 0,
    "endless generator": lambda: (each for each in itertools.count()),
    "endless range": lambda: range(2**70),
    "array": lambda: np.int64([1, 2]),
    "array with no axis": lambda: np.array(1),
    "vast array": lambda: np.broadcast_to(np.int8(1), (2**62,)),
    "record": lambda: np.zeros((), "i4,i4")[()],
    "spec": lambda: rr.spec((2**62, 2**62), rr.f16),
    "Scaled": lambda: rr.quantize(normal(3, 32)),
}
_TYPES = (object, complex, "U1", "M8[s]", bool, "u8", "f8", "i1")
_EXTENTS = (0, 1, 2**31, 2**40, 2**62)


def replacements(valid):
    """(label, what makes the value) for each wrong value of one argument."""
    yield from ANYTHING.items()
    if isinstance(valid, tuple | list):
        for at, item in enumerate(valid):
            for label, make in replacements(item):
                yield f"{label} at {at}", functools.partial(_with_item, valid, at, make)
    if not isinstance(valid, np.ndarray):
        return
    changes = {f"as {type_}": lambda x, type_=type_: np.zeros(x.shape, type_) for type_ in _TYPES}
    changes |= {
        "big-endian": lambda x: x.astype(x.dtype.newbyteorder()),
        "masked": lambda x: np.ma.array(x, mask=True),
        "as a list": np.ndarray.tolist,
        "as a spec": lambda x: rr.spec(x.shape, x.dtype),
        "transposed": np.transpose,
        "with an axis more": lambda x: x[None],
        "with an axis less": lambda x: x[0],
    }
    for dim, extent in itertools.product(range(valid.ndim), _EXTENTS):
        changes[f"with {extent} along {dim}"] = functools.partial(_resized, to={dim: extent})
    if valid.dtype.kind == "i":
        changes["reversed"] = np.flip
        for entry in (-1, -2, 0, 1000, 2**31 - 1, -(2**31)):
            changes[f"full of {entry}"] = functools.partial(np.full_like, fill_value=entry)
        changes["plus 2**32"] = lambda x: x.astype(np.int64) + 2**32
    yield from ((label, functools.partial(change, valid)) for label, change in changes.items())


def _with_item(items, at, make):
    return (*items[:at], make(), *items[at + 1 :])


def _resized(array, to, as_spec=False):
    """A broadcast, which takes no memory; or a spec, if NumPy cannot count its bytes."""
    shape = tuple(to.get(dim, extent) for dim, extent in enumerate(array.shape))
    if as_spec or math.prod(filter(None, shape)) * array.itemsize >= 2**63:
        return rr.spec(shape, array.dtype)
    return np.broadcast_to(
        array[tuple(slice(1 if n in to else None) for n in range(len(shape)))], shape
    )


def _everywhere(arguments, old, new, as_spec):
    """With one extent changed in every array, so that their shapes still agree."""

    def changed(x):
        if isinstance(x, np.ndarray):
            return _resized(x, {dim: new for dim, n in enumerate(x.shape) if n == old}, as_spec)
        return tuple(map(changed, x)) if isinstance(x, tuple) else x

    return {name: changed(x) for name, x in arguments.items()}


def _with_argument(arguments, name, make):
    return arguments | {name: make()}


def wrong_calls(arguments):
    """(label, what makes the arguments) for each call with one thing wrong."""
    for name, valid in arguments.items():
        for label, make in replacements(valid):
            yield f"{name}: {label}", functools.partial(_with_argument, arguments, name, make)
    items = [x for each in arguments.values() for x in (each if type(each) is tuple else [each])]
    extents = sorted({n for x in items if isinstance(x, np.ndarray) for n in x.shape})
    for old, new, as_spec in itertools.product(extents, _EXTENTS, (False, True)):
        label = f"{new} for {old}" + (" in specs" if as_spec else "")
        yield label, functools.partial(_everywhere, arguments, old, new, as_spec)


class _TooSlow(BaseException):
    pass


def _give_up(*_):
    raise _TooSlow


def outcome(action):
    """Either "accepted" or "refused". Anything else describes a fault."""
    before = signal.signal(signal.SIGPROF, _give_up)
    signal.setitimer(signal.ITIMER_PROF, SECONDS)
    try:
        with warnings.catch_warnings(action="ignore"):
            action()
        return "accepted"
    except (Exception, _TooSlow) as error:
        is_ours = isinstance(error, rr.Error) and not isinstance(error, InternalError)
        if is_ours and "\n" not in str(error) and len(str(error)) < 1000:
            return "refused"
        frames = traceback.extract_tb(error.__traceback__)
        if frames[-1].filename == __file__ and not isinstance(error, _TooSlow):
            return "refused"  # by the caller's own function, as Python would without rocroller
        last = [each for each in frames if "/rocroller/" in each.filename] or frames
        return f"{last[-1].filename.split('/rocroller/')[-1]}:{last[-1].lineno} {error!r:.150}"
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)


def outcome_of_call(function, make):
    valid = getattr(getattr(function, "__wrapped__", function), "valid", {})
    return outcome(functools.partial(function, **valid, **make()))


if __name__ == "__main__":
    for name, (function, arguments) in calls().items():
        if name in sys.argv[1:] or not sys.argv[1:]:
            assert outcome_of_call(function, arguments.copy) == "accepted", name
            for label, make in wrong_calls(arguments):
                if (found := outcome_of_call(function, make)) != "refused":
                    print(f"{name} | {label} | {found}", flush=True)
