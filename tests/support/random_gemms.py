"""Seeded random GEMMs, over every type, chip and field of a Solution."""

import math
import random
from dataclasses import replace

from rocroller import dtypes
from rocroller.amd.fit import candidates, load_paths
from rocroller.command.product import MX_TYPES, SCALE_TYPES, WEIGHT_TYPES, ZERO_TYPES
from rocroller.solution import Solution
from rocroller.solution.solution import SCHEDULERS, STREAM_K_MODES
from rocroller.target import lookup
from support.gemms import Blocks, Gemm

ARCHS = ["gfx908", "gfx90a", "gfx942", "gfx950", "gfx950", "gfx950", "gfx1100", "gfx1201"]
AMD_ARCHS = [*ARCHS, "gfx942", "gfx1151", "gfx1200"]
_HOPPER_OPERANDS = [
    *((name, name) for name in ("f16", "bf16", "bf16", "fp8", "i8", "f32")),
    ("fp8", "bf8"),
]


def random_gemm(seed, archs=ARCHS):
    pick = random.Random(seed)
    target = lookup(pick.choice(archs))
    rows = [i for i in target.instructions if i.a in dtypes.ALL]  # no array is xf32
    kinds = sorted({(i.a.bits, i.b.bits, bool(i.scaled)) for i in rows})
    kind = pick.choice(kinds)
    instruction = pick.choice([i for i in rows if (i.a.bits, i.b.bits, bool(i.scaled)) == kind])
    solution = _solution(pick, target, instruction)
    scales = (None, None)
    if instruction.scaled:
        scales = tuple(pick.choice([None, "separate", "separate", "single"]) for _ in "ab")
        if solution["tile"][2] % 256 == 0 and pick.random() < 0.5:
            scales = ("shuffled", "shuffled")
    unit = pick.choice([1, 1, 2, 8, 32])
    sizes = [
        pick.randint(0 if pick.random() < 0.1 else 1, 2 * t // unit + 1) * unit
        for t in solution["tile"]
    ]
    sizes[2] *= pick.choice([1, 1, 3])
    narrow = instruction.accumulator.bits == 16
    trans = pick.choice(["TN", "TN", "NT", "NN", "TT"])
    return Gemm(
        target.name,
        (sizes[0], sizes[1], min(sizes[2], 200) if narrow else sizes[2]),
        a=instruction.a.name,
        b=instruction.b.name,
        d=pick.choice(["f32", "f16", "bf16", *(t.name for t in target.fp8_types[:1])])
        if instruction.a is not dtypes.f64
        else "f64",
        accumulator=instruction.accumulator.name if narrow else None,
        trans=trans,
        output_unit=pick.choice("mn"),
        scales=scales,
        shuffled_b=trans[1] == "N" and instruction.b.bits != 6 and pick.random() < 0.15,
        batch=pick.choice([0, 0, 0, 2]),
        align=pick.choice([16, 16, 16, 4, 1]),
        pad=pick.choice([0, 0, 1, 3]),
        beta=pick.choice([0.5, 0.0]),
        solution=solution,
    )


def quantised_gemm(seed, archs=ARCHS):
    """With block scales, with weights that are dequantised, or with MX operands on any chip."""
    pick = random.Random(f"quantised {seed}")
    target = lookup(pick.choice(archs))
    case = _quantised_problem(pick, target)
    instruction = pick.choice(candidates(case.command().product.types, target)[:2])
    solution = _solution(pick, target, instruction)
    depth = pick.choice([32, 64, 96, 128, 128, 256]) * solution["k_waves"]
    solution["tile"] = (*solution["tile"][:2], math.lcm(depth, instruction.k * solution["k_waves"]))
    return replace(case, solution=solution)


def quantised_hopper_gemm(seed, chosen=False):
    """Most are aligned, which TMA needs to bring codes as they are stored."""
    pick = random.Random(f"quantised {seed}")
    case = _quantised_problem(pick, lookup("sm_90a"))
    scales = tuple("separate" if each == "shuffled" else each for each in case.scales)
    case = replace(case, shuffled_b=False, scales=scales, pad=0)
    if pick.random() < 0.7:
        m, n, k = case.sizes
        case = replace(case, sizes=(m, n, k + -k % 32), align=16, trans="TN")
    return _with_hopper_solution(pick, case, chosen)


def _quantised_problem(pick, target):
    kind = pick.choice([_block_scaled, _weight_only, _weight_only, _microscaled])
    sides = kind(pick, target)[:: pick.choice([1, 1, -1])]
    (a, scale_a), (b, scale_b) = sides
    is_packed = [dtypes.dtype(name).bits < 8 for name in (a, b)]
    a_along_k, b_along_k = (packed or pick.random() < 0.7 for packed in is_packed)
    unit = pick.choice([1, 2, 8, 32, 32])
    return Gemm(
        target.name,
        tuple(pick.randint(1, most // unit) * unit for most in (100, 300, 900)),
        a,
        b,
        d=pick.choice(["f32", "bf16"]),
        trans="NT"[a_along_k] + "TN"[b_along_k],
        output_unit=pick.choice("mn"),
        scales=(scale_a, scale_b),
        shuffled_b=b_along_k and pick.random() < 0.2,
        batch=pick.choice([0, 0, 0, 2]),
        align=pick.choice([16, 16, 16, 4, 1]),
        pad=pick.choice([0, 0, 1, 3]),
        beta=pick.choice([0.5, 0.0]),
    )


def _blocks(pick, depths, zero=None):
    block = pick.choice([1, 1, 1, 16, 128, 128, 96]), pick.choice(depths)
    return Blocks(block, pick.choice(SCALE_TYPES).name, zero, along_k=pick.random() < 0.5)


def _block_scaled(pick, target):
    types = pick.choice([[dtypes.i8], target.fp8_types or [dtypes.i8]])
    first = _blocks(pick, [32, 64, 96, 128, 128, 512])
    second = pick.choice([None, "single", _blocks(pick, [first.block[1], 128])])
    return [(pick.choice(types).name, scales) for scales in (first, second)]


def _weight_only(pick, target):
    dtype = pick.choice([*WEIGHT_TYPES, dtypes.u4, dtypes.i4, dtypes.fp4])
    zero = pick.choice(ZERO_TYPES).name if dtype.kind != "float" and pick.random() < 0.6 else None
    blocks = _blocks(pick, [16, 32, 32, 64, 96, 128, 128, 1024], zero)
    others = [None, "single", "separate", "shuffled"] if dtype in MX_TYPES else [None]
    scales = blocks if pick.random() < 0.7 else pick.choice(others)
    return [(pick.choice(["f16", "bf16"]), None), (dtype.name, scales)]


def _microscaled(pick, target):
    scales = "separate", pick.choice([None, "single", "separate", "separate"])
    return [(pick.choice(MX_TYPES).name, each) for each in scales]


def _solution(pick, target, instruction):
    waves = pick.choice([(1, 1), (2, 2), (2, 2), (1, 4), (2, 1), (3, 1), (4, 2)])
    k_waves = pick.choice([1, 1, 1, 2])
    repeats = [pick.choice([1, 2, 2, 3, 4] if instruction.size == 16 else [1, 2]) for _ in "mn"]
    steps = pick.choice([1, 2, 2, 3, 4] if instruction.k < 64 else [1, 2])
    paths = load_paths(target)
    schedule = pick.choice(
        [
            {},
            {},
            {"split_k": pick.randint(2, 5)},
            {"persistent": True},
            {"stream_k": pick.choice(STREAM_K_MODES)},
        ]
    )
    loops = schedule.get("persistent") or schedule.get("stream_k", "None") != "None"
    if loops and k_waves == 1 and pick.random() < 0.5:
        schedule |= {"overlap_tiles": True, "store_lds": False}
    if waves[0] * waves[1] * k_waves == 8 and pick.random() < 0.5:
        schedule |= {"ping_pong": True, "stages": pick.choice([2, 3]), "lds_prefetch": 0}
    return {
        "tile": (
            *(w * j * instruction.size for w, j in zip(waves, repeats, strict=True)),
            steps * k_waves * instruction.k,
        ),
        "waves": waves,
        "k_waves": k_waves,
        "instruction": instruction.shape,
        **{f"load_{name}": pick.choice(paths) for name in ("a", "b", "scale_a", "scale_b")},
        "stages": pick.choice([1, 1, 2, 2, 3]),
        "prefetch": pick.choice([0, 1, 1, 2, 3]),
        "lds_prefetch": pick.choice([0, 1, 1, 2, 9]),
        **{flag: pick.random() < 0.6 for flag in ("interleave", "swizzle", "wide_stores")},
        "store_lds": pick.random() < 0.3,
        "scheduler": pick.choice(SCHEDULERS),
        "group_axis": pick.choice("mn"),
        "group_size": pick.choice([0, 1, 2, 5]),
        "xcds": pick.choice([0, 3, 8]),
        "workgroups": pick.choice([1, 3, 4, 7, 40]),
        **schedule,
        **{f"nontemporal_{side}": pick.random() < 0.3 for side in "ab"},
        "stagger": pick.choice([1, 1, 2, 3]),
        "deferred_stores": pick.choice([0, 1, 3, 64]) if "overlap_tiles" in schedule else 0,
    }


def chosen_gemm(seed, archs=AMD_ARCHS, draw=random_gemm):
    """A random problem, with the Solution that the chooser gives a far larger or thinner one."""
    case, pick = draw(seed, archs), random.Random(seed)
    sizes = {axis: round(2 ** pick.uniform(0, 14)) for axis in "mnk"} | {"b": case.batch or 1}
    return replace(case, solution=Solution.choose(case.command(), case.arch, sizes))


def hopper_gemm(seed, chosen=False):
    """A problem that Hopper takes. The chooser completes some random fields, unless `chosen`."""
    pick = random.Random(seed)
    a, b = pick.choice(_HOPPER_OPERANDS)
    unit = pick.choice([1, 16, 16, 16])  # TMA, and with it clusters, needs lines of 16 bytes
    case = Gemm(
        "sm_90a",
        tuple(pick.randint(1, most // unit) * unit for most in (600, 600, 800)),
        a,
        b,
        d=pick.choice(["f32", "f16", "bf16"]),
        trans=pick.choice(["TN", "TN", "NT", "NN", "TT"]),
        output_unit=pick.choice("mn"),
        batch=pick.choice([0, 0, 0, 2]),
        pad=pick.choice([0, 0, 4]),  # dwords
        beta=pick.choice([0.5, 0.0]),
    )
    return _with_hopper_solution(pick, case, chosen)


def _with_hopper_solution(pick, case, chosen):
    few = {"workgroups": pick.choice([4, 8, 40])}
    schedules = [
        {"split_k": pick.randint(2, 5)},
        {"persistent": True, **few},
        {"persistent": True, "ping_pong": True, **few},
        {"stream_k": pick.choice(STREAM_K_MODES[1:]), "ping_pong": False, **few},
    ]
    fixed = {} if chosen else {"group_size": pick.choice([0, 1, 2, 5]), **pick.choice(schedules)}
    sizes = {axis: round(2 ** pick.uniform(3, 13)) for axis in "mnk"} | {"b": case.batch or 1}
    return replace(case, solution=Solution.choose(case.command(), case.arch, sizes, **fixed))
