"""Seeded random grouped products, over every AMD chip, format and field of a Solution."""

import random
from dataclasses import replace

from rocroller.solution import Solution
from support.gemms import Blocks
from support.groups import Grouped, random_ends
from support.random_gemms import AMD_ARCHS, quantised_gemm, random_gemm


def grouped_gemm(seed, archs=AMD_ARCHS):
    """A random dense problem and its Solution, less what groups refuse."""
    pick = random.Random(f"grouped {seed}")
    dense = pick.choice([random_gemm, quantised_gemm])(seed, archs)
    groups = pick.choice([1, 2, 3, 5, 9, 9, 300])
    m, n, k = dense.sizes
    m, n, k = max(m, 1) * pick.choice([1, 2]), max(n, 1), max(k, 1) * (pick.random() < 0.97)
    if groups > 9:
        n, k = min(n, 64), min(k, 256)
    scale_a = "separate" if dense.scales[0] == "shuffled" else dense.scales[0]
    if isinstance(scale_a, Blocks):
        scale_a = scale_a._replace(block=(1, scale_a.block[1]))
    gemm = replace(
        dense,
        sizes=(m, n, k),
        trans="T" + dense.trans[1],
        scales=(scale_a, dense.scales[1]),
        batch=groups,
        accumulator=None,
        d="f32" if dense.d.startswith(("fp8", "bf8")) else dense.d,
        output_unit=pick.choice("mnnn"),
    )
    solution = dense.solution | {"group_axis": "m"}
    if solution.pop("stream_k", "None") != "None":
        solution["persistent"] = True
    solution["prefetch_vectors"] = not solution["store_lds"] and pick.random() < 0.5
    return Grouped(
        gemm,
        tuple(random_ends(pick, m, groups)),
        sources=pick.choice([0, pick.randint(1, 2 * m)]),
        fills=pick.random() < 0.7,
        index_type=pick.choice(["i32", "i64"]),
        solution=Solution(**solution),
        **{name: pick.random() < 0.3 for name in ("gated", "bias", "residual")},
    )
