"""Attention and grouped products as Programs, interpreted, against NumPy.

No back end takes these yet. They hold the IR to more than the kernels that exist.
"""

import numpy as np
import pytest

from rocroller.command import Tensor
from rocroller.command.tensor import size
from rocroller.dtypes import f32, i32
from rocroller.errors import UnsupportedError
from rocroller.expr import minimum
from rocroller.program.build import (
    Builder,
    add,
    apply,
    dot,
    full,
    index,
    iota,
    load,
    reduce,
    where,
    whole,
    window,
)
from rocroller.program.dots import dot_loop
from rocroller.program.interpret import interpret
from rocroller.program.listing import listing

PAGE, DEPTH, LOWEST = 8, 16, -3e38
rng = np.random.default_rng(0)


def normal(*shape):
    return rng.normal(size=shape).astype(np.float32)


def tensor(name, *axes, dtype=f32):
    return Tensor(name, dtype, axes, axes[-1], 4)


def paged_causal_attention():
    q, out = (tensor(name, "b", "h", "i", "d") for name in ("q", "out"))
    k, v = (tensor(name, "page", "slot", "kv", "d") for name in "kv")
    table = tensor("table", "b", "entry", dtype=i32)
    lengths = Tensor("lengths", i32, ("b",), None, 4)

    program = Builder()
    b, h, i = program.items(b=None, h=None, i=4)
    d, e, length = whole("d", DEPTH), whole("e", DEPTH, over="d"), index(window(lengths, b))
    shift, query = length - size("i"), load(window(q, b, h, i, d))

    def step(j, top, total, o):
        place = index(window(table, b, j.start // PAGE)), j.at(j.start % PAGE), h // size("group")
        s = dot(query, load(window(k, *place, d)), d, full(0, f32)) * (DEPTH**-0.5 * np.log2(np.e))
        if j.edge:
            s = where(iota(j) <= iota(i) + shift, s, -np.inf)
        new = apply("fmax", top, reduce("fmax", s, j))
        p, fade = apply("exp2", s - new), apply("exp2", top - new)
        o = dot(p, load(window(v, *place, e)), j, o * fade)
        return new, total * fade + reduce("add", p, j), o

    def merge(x, y):
        new = apply("fmax", x[0], y[0])
        fade_x, fade_y = apply("exp2", x[0] - new), apply("exp2", y[0] - new)
        return new, x[1] * fade_x + y[1] * fade_y, x[2] * fade_x + y[2] * fade_y

    init = full(LOWEST, f32, i), full(0, f32, i), full(0, f32, i, e)
    ends = {"stop": minimum(length, i.stop + shift), "plain_until": i.start + shift + 1}
    _, total, o = program.loop(step, init, "j", 4, merge=merge, **ends)
    program.store(window(out, b, h, i, e), o * where(total > 0, 1 / total, 0))
    return program.finish()


@pytest.mark.parametrize("parts", [1, 3])
def test_paged_causal_attention_with_shared_heads(parts):
    lengths, table = np.array([21, 6, 3], np.int32), rng.permutation(9).reshape(3, 3)
    q, k, v = normal(3, 4, 6, 12), normal(9, PAGE, 2, 12), normal(9, PAGE, 2, 12)
    k[table[1, 0], 6:] = v[table[1, 0], 6:] = np.nan  # slots past a sequence's end
    arrays = {"q": q, "k": k, "v": v, "table": table.astype(np.int32), "lengths": lengths}
    sizes = {"b": 3, "h": 4, "i": 6, "d": 12, "j": 3 * PAGE, "group": 2}
    interpret(paged_causal_attention(), arrays | {"out": (out := q * np.nan)}, sizes, parts)
    for b, h, i in np.ndindex(3, 4, 6):
        seen = max(lengths[b] - 6 + i + 1, 0)
        keys, values = (x[table[b], :, h // 2].reshape(-1, 12)[:seen] for x in (k, v))
        weights = np.exp(keys @ q[b, h, i] * DEPTH**-0.5)
        expected = weights @ values / (weights.sum() or 1)
        np.testing.assert_allclose(out[b, h, i], expected, atol=1e-5)


def grouped_swiglu():
    x, out = tensor("x", "token", "k"), tensor("out", "pair", "n")
    gate_weights, up_weights = (tensor(name, "expert", "n", "k") for name in ("gate", "up"))
    source, target = (tensor(name, "slot", dtype=i32) for name in ("source", "target"))
    experts, used = tensor("experts", "block", dtype=i32), Tensor("used", i32, (), None, 4)

    program = Builder()
    slot, n = program.items({"slot": index(window(used))}, slot=4, n=8)
    expert, rows = index(window(experts, slot.start // 4)), load(window(source, slot))

    def step(k, gate, up):
        a = load(window(x, rows, k))
        weights = (load(window(each, expert, n, k)) for each in (gate_weights, up_weights))
        return [dot(a, w, k, total) for w, total in zip(weights, (gate, up), strict=True)]

    gate, up = program.loop(step, [full(0, f32, slot, n)] * 2, "k", 8, merge=add)
    program.store(window(out, load(window(target, slot)), n), apply("silu", gate) * up)
    return program.finish()


def test_grouped_products_gather_and_scatter_and_trust_no_index():
    x, gate, up, out = (
        normal(5, 20),
        normal(3, 10, 20),
        normal(3, 10, 20),
        np.full((7, 10), 7, "f4"),
    )
    source = np.array([0, 3, 4, -1, 1, 2, 99, 99, 0, 0, 0, 0, 1, 1, 1, 1], np.int32)
    target = np.array([6, 0, 2, -1, 1, 3, 99, 7, 4, -9, 8, 8, 5, 5, 5, 5], np.int32)
    experts = np.array([2, 0, 3, 1], np.int32)
    arrays = {"x": x, "gate": gate, "up": up, "out": out, "source": source, "target": target}
    arrays |= {"experts": experts, "used": np.array(12, np.int32)}
    interpret(grouped_swiglu(), arrays, {"slot": 16, "n": 10, "k": 20}, parts=2)
    for slot in (0, 1, 2, 4, 5):
        g, u = (w[experts[slot // 4]] @ x[source[slot]] for w in (gate, up))
        np.testing.assert_allclose(out[target[slot]], g / (1 + np.exp(-g)) * u, 1e-4, 1e-5)
    assert (out[4] == 0).all()  # its expert does not exist
    assert (out[5] == 7).all()  # its slots are not in use


def test_a_value_is_listed_outside_a_loop_that_it_does_not_depend_on():
    text = listing(grouped_swiglu())
    assert text.index("load source[slot]") < text.index("loop k") < text.index("load x[%")
    assert "k[table[b, (j.start // 8)], j at (j.start % 8)" in listing(paged_causal_attention())


@pytest.mark.parametrize("program", [paged_causal_attention, grouped_swiglu])
def test_a_pipeliner_refuses_what_it_cannot_take(program):
    with pytest.raises(UnsupportedError, match="compiled only if"):
        dot_loop(program())
