"""The attention Program, as the interpreter runs it."""

import random

import numpy as np
import pytest
from support.attention import Problem, random_problem

from rocroller import expr
from rocroller.command import node
from rocroller.command.attention import SCORE
from rocroller.command.expand import call, expand
from rocroller.command.reference import operate
from rocroller.command.shorthand import mul
from rocroller.dtypes import f32
from rocroller.kernels import program_for
from rocroller.kernels.scores import cheapened
from rocroller.program.chains import chain_of, share_of
from rocroller.program.listing import listing


@pytest.mark.parametrize("seed", range(60))
def test_random_problems_equal_numpy(seed):
    problem, pick = random_problem(seed, longest=40), random.Random(-seed)
    tile = pick.choice([4, 16]), pick.choice([16, 32]), pick.choice([1, 2])
    problem.interpret(tile, parts=pick.randint(1, 3))
    problem.check()
    chain = chain_of(program_for(problem.command, tile))
    assert [span.axis for span in chain.rows] == ["h", "i"]
    assert len(chain.sums) == 1


def test_the_listing_shows_pages_and_the_search_for_a_sequence():
    text = listing(program_for(Problem(queries=(3, 1), keys=(9, 9), slots=16).command, (4, 16, 2)))
    assert "load table[holder(starts" in text
    assert "j % 16" in text


@pytest.mark.parametrize("parts", [1, 2, 7])
@pytest.mark.parametrize("window", [0, 100, 900])
def test_the_shares_of_a_loop_take_each_trip_once_and_edge_trips_first(parts, window):
    problem = Problem(queries=(64,), keys=(1500,), causal=True, window=window, depths=(8, 8))
    (loop,) = program_for(problem.command, (32, 64, 1)).loops

    def bind(x):  # of the first item, which has the last 32 queries
        return expr.substitute(
            x, lambda y: problem.sizes.get(y.args[0], 0) if y.op == "symbol" else None
        )

    shares = [share_of(loop, bind, part, parts) for part in range(parts)]
    taken = {}
    for trips, _ in shares[: shares[0][1]]:
        taken |= {trips.start(turn): turn >= trips.edge for turn in range(trips.count)}
    assert sum(trips.count for trips, _ in shares) == len(taken)
    distance = np.arange(1468, 1500)[:, None] - np.arange(1536)
    seen = ((distance >= 0) & (distance < (window or 2000))).reshape(32, -1, 64)
    assert taken == {64 * n: seen[:, n].all() for n in range(24) if seen[:, n].any()}


def _in_f32(root, scores):
    values = {SCORE: scores}
    with np.errstate(over="ignore"):
        for each in node.in_order(expand([root])):
            if each not in values:
                values[each] = np.float32(operate(each, *(values[arg] for arg in each.args)))
    return values[expand([root])[0]]


@pytest.mark.parametrize(("cap", "gain"), [(128, 1), (-30, 1), (1e6, 1), (1, 1e6)])
def test_a_soft_cap_moves_a_score_by_little_and_is_shortened_only_where_that_holds(cap, gain):
    score = mul(cap, call("tanh", mul(SCORE, 1 / (cap * gain))))
    score = score if gain == 1 else mul(score, gain)
    cheap = cheapened(score, node.constant(0.125, f32))
    assert any(x.op == "tanh" for x in node.in_order([cheap])) == (cap * gain > 128)
    products = np.float32(np.linspace(-900, 900, 10_001))
    exact = cap * gain * np.tanh(products.astype(float) / (8 * cap * gain))
    np.testing.assert_allclose(_in_f32(cheap, products), exact, 0, 2.0**-14)
