"""Plain scales that are fetched several K tiles at a time."""

import random

import pytest
from support import gemms
from support.gemms import Gemm

from rocroller import Error, Solution

SCHEDULES = [
    {},
    {"split_k": 3},
    {"stream_k": "Standard", "workgroups": 3},
    {"persistent": True, "overlap_tiles": True, "workgroups": 2},
]
STAGED = {"load_scale_a": "lds", "load_scale_b": "lds", "prefetch": 2}


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 60))]
)
def test_any_count_of_k_tiles_is_right(seed):
    pick = random.Random(seed)
    depth, (edge, waves) = pick.choice([128, 256, 384]), pick.choice([(32, 2), (64, 1), (96, 2)])
    solution = STAGED | SCHEDULES[seed % len(SCHEDULES)]
    solution |= {"tile": (edge, 64, depth), "waves": (waves, 2), "stages": pick.randint(1, 3)}
    solution |= {"scale_tiles": pick.choice([2, 3, 4, 4]), "lds_prefetch": pick.randint(0, 1)}
    solution |= {"interleave": pick.random() < 0.7, "load_a": pick.choice(["lds", "direct"])}
    k = 32 * pick.randint(1, 11 * depth // 32)
    case = Gemm(
        "gfx950",
        (pick.randint(1, 2 * edge), pick.randint(1, 100), k),
        "fp4",
        trans=pick.choice(["TN", "TN", "TT"]),
        scales=("separate", pick.choice(["separate", "separate", "single"])),
        align=pick.choice([16, 4, 1]),
        pad=pick.choice([0, 1]),
        solution=solution,
    )
    gemms.check(case)


def test_the_chooser_uses_it_for_large_plain_products():
    case = Gemm("gfx950", (8192, 8192, 8192), "fp4", d="bf16", scales=("separate", "separate"))
    assert Solution.choose(case.command(), case.arch, case.extents).scale_tiles > 1


def test_it_is_refused_where_it_would_do_nothing():
    with pytest.raises(Error, match="several K tiles of scales"):
        gemms.generate(Gemm("gfx950", (64, 64, 64), solution={"scale_tiles": 2}))
