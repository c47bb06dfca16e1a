"""The attention Program, as the interpreter runs it."""

import random

import numpy as np
import pytest
from support.attention import Problem, random_problem

from rocroller import expr
from rocroller.kernels import program_for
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
