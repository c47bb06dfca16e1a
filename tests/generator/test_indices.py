"""Index expressions and the work schedule, against plain Python."""

import operator
import random
from collections import Counter

import pytest

from rocroller import expr
from rocroller.program.work import WorkSchedule
from rocroller.solution import Solution


def test_rewrites_keep_the_value_and_the_bounds():
    pick = random.Random(0)
    for _ in range(1000):
        values = {"x": pick.randrange(256), "y": 4 * pick.randrange(16)}
        pool = [
            (expr.symbol("x", 255), values["x"]),
            (expr.symbol("y", 60, divisor=4), values["y"]),
        ]
        for _ in range(8):
            op = pick.choice(
                [operator.add, operator.mul, operator.floordiv, operator.mod, operator.xor]
            )
            constant = (pick.choice([1, 2, 3, 4, 8, 12, 16, 64]),) * 2
            divides = op in (operator.floordiv, operator.mod)
            left, right = pick.choice(pool), constant if divides else pick.choice([constant, *pool])
            pool.append((op(left[0], right[0]), op(left[1], right[1])))
        found = expr.evaluator(symbolic for symbolic, _ in pool)(values)
        for (symbolic, value), result in zip(pool, found, strict=True):
            low, high = expr.bounds(symbolic)
            assert low <= result == value <= high
            assert value % (expr.divisor(symbolic) or 1) == 0


@pytest.mark.parametrize("divisor", [1, 2, 3, 7, 304, 65537, 2**30 - 1, 2**31 - 1])
def test_magic_division(divisor):
    multiplier, shift = expr.magic(divisor)
    assert multiplier < 2**32
    for x in (0, 1, divisor - 1, divisor, 2**31 - 1, 2**31 - 1 - (2**31 - 1) % divisor):
        assert expr.divide_by_magic(x, multiplier, shift) == x // divisor


def schedule(solution, **values):
    def known(name, value):
        return expr.evaluator([value])(values)[0]

    work = WorkSchedule(solution, {"b": None, "m": 1, "n": 1}, values["k"], 1, known)
    values.update(work.launch_parameters)
    return work, known("grid", work.grid)


@pytest.mark.parametrize("seed", range(60))
def test_every_k_step_is_taken_once(seed):
    pick = random.Random(seed)
    modes = [{"stream_k": mode} for mode in ("None", "Standard", "TwoTile", "TwoTileDPFirst")]
    solution = Solution(
        **pick.choice([*modes, {"split_k": pick.randint(2, 9)}, {"persistent": True}]),
        workgroups=pick.randint(1, 50),
        xcds=pick.choice([0, 3, 8]),
        group_size=pick.randint(0, 9),
        group_axis=pick.choice("mn"),
    )
    sizes = {axis: pick.randint(1, 2 if axis == "b" else 7) for axis in "bmnk"}
    work, grid = schedule(solution, **sizes)
    steps, slots, peers = Counter(), [], {}
    for worker in map(work.worker, range(grid)):
        for item in (work.item(worker, i) for i in range(work.item_count(worker))):
            place = tuple(work.coordinates(item.tile)[axis] for axis in "bmn")
            assert all(at < sizes[axis] for at, axis in zip(place, "bmn", strict=True))
            assert 0 <= item.k_first < item.k_first + item.k_count <= sizes["k"]
            steps.update((place, item.k_first + k) for k in range(item.k_count))
            if work.is_shared(item):
                slots.append(work.slot(worker, item.tile))
                peers.setdefault(item.tile, []).append(worker)
    assert set(steps.values()) == {1}
    assert len(steps) == sizes["b"] * sizes["m"] * sizes["n"] * sizes["k"]
    assert len(set(slots)) == len(slots)
    assert len({work.counter(tile) for tile in peers}) == len(peers)
    for tile, workers in peers.items():
        first, count = work.peers(tile)
        assert sorted(workers) == list(range(first, first + count))


def test_bands_and_chiplets_follow_the_originals_formulas():
    work, grid = schedule(Solution(group_size=2, xcds=4), b=1, m=5, n=2, k=1)
    assert [work.worker(w) for w in range(grid)] == [0, 3, 6, 8, 1, 4, 7, 9, 2, 5]
    order = [tuple(work.coordinates(tile)[axis] for axis in "mn") for tile in range(grid)]
    assert order == [(0, 0), (1, 0), (0, 1), (1, 1), (2, 0), (3, 0), (2, 1), (3, 1), (4, 0), (4, 1)]
