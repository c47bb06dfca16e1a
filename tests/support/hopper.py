"""The variants of Hopper kernels. CI assembles each, and the `gpu` tests run each."""

import random
from dataclasses import replace
from typing import NamedTuple

import numpy as np

import rocroller as rr
from rocroller.command.reference import cast
from rocroller.errors import InternalError
from support.attention import random_problem
from support.gemms import Blocks
from support.groups import random_grouped


class Variant(NamedTuple):
    fields: dict
    dtype: rr.DType = rr.bf16
    out: rr.DType = rr.bf16
    fused: bool = True
    transposed: str = ""  # which of x, w and y (with r) are column-major
    batch: tuple = ()
    align: int = 16

    def function(self):
        def layer(x, w, bias, r):
            product = x @ w.mT
            return (rr.silu(product + bias) * r if self.fused else product).astype(self.out)

        return layer

    def layouts(self, m, n, k):
        """The shape, type and transposition of x, w, bias, r and y."""
        x, w, y = (name in self.transposed for name in "xwy")
        result = ((*self.batch, m, n), self.out, y)
        operands = ((*self.batch, m, k), self.dtype, x), ((*self.batch, n, k), self.dtype, w)
        return [*operands, ((n,), self.out, False), result, result]

    def compile(self, sizes=(1024, 2048, 512)):
        *inputs, out = (
            rr.spec((*shape[:-2], shape[-1], shape[-2]), dtype).swapaxes(-1, -2)
            if turned
            else rr.spec(shape, dtype)
            for shape, dtype, turned in self.layouts(*sizes)
        )
        options = {"solution": self.fields, "align": self.align, "out": out}
        return rr.compile(self.function(), *inputs, arch="sm_90a", **options)


def tiled(m, n, k, waves, cluster=(1, 1), **fields):
    base = {"split_k": 1, "ping_pong": False, "split_in_cluster": False}
    base |= {"pad_a": False, "pad_b": False}
    return base | {"tile": (m, n, k), "waves": waves, "cluster": cluster, **fields}


LARGE = tiled(128, 256, 64, (2, 1), (2, 1))
SQUARE = tiled(128, 128, 64, (2, 1))
BYTES = tiled(128, 256, 128, (2, 1), (2, 1))
# Ways to share a tile and its K, for kernels with several products.
SHARED_DESIGNS = [
    tiled(128, 128, 64, (2, 1), (2, 1)),
    tiled(128, 64, 64, (1, 1), ping_pong=True, workgroups=4),
    tiled(64, 64, 128, (1, 1), split_k=3),
    tiled(128, 64, 64, (2, 1), split_k=2, split_in_cluster=True),
    tiled(16, 128, 64, (1, 2)),
]
VARIANTS = {
    "plain": Variant(LARGE, fused=False),
    "fused": Variant(LARGE | {"stages": 4}),
    "inputs_in_buffers": Variant(SQUARE | {"workgroups": 3}),
    "ping_pong_buffers": Variant(tiled(128, 128, 64, (1, 1), (1, 2), ping_pong=True, workgroups=4)),
    "one_tile_each": Variant(SQUARE | {"persistent": False, "store_lds": False, "group_size": 0}),
    "batched_few_workgroups": Variant(LARGE | {"workgroups": 6}, batch=(3,)),
    "all_transposed": Variant(LARGE, transposed="xwy"),
    "half_into_float": Variant(LARGE, rr.f16, rr.f32, transposed="x"),
    "float_output_transposed": Variant(LARGE, out=rr.f32, transposed="wy"),
    "fp8_output": Variant(LARGE, out=rr.fp8),
    "ping_pong": Variant(tiled(128, 192, 64, (1, 1), (2, 1), ping_pong=True, workgroups=4)),
    "three_consumers": Variant(tiled(192, 96, 64, (3, 1)), transposed="w"),
    "swapped": Variant(tiled(208, 128, 64, (1, 2), (1, 2))),
    "swapped_wide": Variant(tiled(256, 128, 64, (1, 2), (1, 2))),
    "defaults": Variant(
        rr.Solution().to_dict() | {"tile": (128, 128, 64), "waves": (2, 2), "cluster": (1, 1)}
    ),
    "odd_width": Variant(tiled(128, 112, 64, (2, 1), workgroups=4), fused=False),
    "odd_width_swapped": Variant(tiled(176, 128, 64, (1, 2), workgroups=4), fused=False),
    "odd_width_fp8_output": Variant(tiled(128, 240, 64, (2, 1)), out=rr.fp8, fused=False),
    "skinny": Variant(tiled(8, 64, 128, (1, 1), store_lds=False)),
    "narrow_swizzle": Variant(tiled(256, 128, 32, (2, 1), (2, 2))),
    "cluster_of_eight": Variant(SQUARE | {"cluster": (4, 2)}, transposed="xw"),
    "split_in_cluster": Variant(tiled(128, 208, 64, (2, 1), split_k=3, split_in_cluster=True)),
    "split_and_multicast": Variant(
        SQUARE | {"cluster": (2, 1), "split_k": 2, "split_in_cluster": True}
    ),
    "split_in_two": Variant(SQUARE | {"cluster": (1, 2), "split_k": 2}),
    "split_in_eleven": Variant(tiled(64, 64, 64, (1, 1), split_k=11), batch=(2,)),
    "stream_k": Variant(LARGE | {"stream_k": "Standard"}, fused=False),
    "stream_k_two_tile": Variant(LARGE | {"stream_k": "TwoTile", "workgroups": 8}),
    "stream_k_whole_first": Variant(SQUARE | {"stream_k": "TwoTileDPFirst", "workgroups": 5}),
    "fp8": Variant(BYTES, rr.fp8),
    "bf8_three_consumers": Variant(tiled(192, 128, 128, (3, 1), (1, 2)), rr.bf8, fused=False),
    "fp8_transposed": Variant(tiled(128, 64, 128, (2, 1)), rr.fp8, transposed="x"),
    "int8": Variant(BYTES, rr.i8, rr.i32, fused=False),
    "int8_split": Variant(
        tiled(64, 64, 128, (1, 1), split_k=8, split_in_cluster=True), rr.i8, rr.i32, False
    ),
    "float": Variant(SQUARE | {"tile": (128, 128, 32)}, rr.f32, rr.f32),
    "float_transposed": Variant(
        tiled(128, 64, 32, (2, 1), split_k=2), rr.f32, rr.f32, transposed="xw"
    ),
    "unaligned": Variant(SQUARE, align=2),
    "unaligned_transposed": Variant(SQUARE, rr.f16, rr.f16, transposed="xwy", align=4),
    "unaligned_bytes": Variant(tiled(64, 48, 256, (1, 1), stages=2), rr.fp8, align=1),
    "unaligned_float": Variant(
        tiled(64, 128, 32, (1, 2), split_k=2), rr.f32, rr.f32, transposed="w", align=4
    ),
    "unaligned_without_room": Variant(
        tiled(128, 128, 64, (2, 1), stages=7, store_lds=False), align=2
    ),
    "padded": Variant(LARGE | {"pad_a": True, "pad_b": True, "workgroups": 4}, align=2),
    "one_padded_split": Variant(SQUARE | {"pad_a": True, "split_k": 3}, align=2, batch=(2,)),
    "padded_transposed": Variant(SQUARE | {"pad_b": True}, rr.f16, transposed="xw", align=4),
    "padded_bytes": Variant(BYTES | {"pad_a": True, "pad_b": True}, rr.fp8, fused=False, align=1),
    "workgroup_in_3d": Variant(SQUARE | {"workgroup_size": (32, 4, 3)}),
}

_TYPES = (
    rr.f64,
    rr.f32,
    rr.f16,
    rr.bf16,
    rr.fp8,
    rr.bf8,
    rr.i32,
    rr.u32,
    rr.i16,
    rr.i8,
    rr.u8,
    rr.bool_,
)
# Elementwise functions of two arrays, and the arrays' type. Together they use every primitive.
ELEMENTWISE = {
    **{
        f"from_{dtype}": (lambda x, y: tuple(x.astype(other) for other in _TYPES), dtype)
        for dtype in _TYPES
    },
    **{
        f"arithmetic_{dtype}": (
            lambda x, y: (
                x + y,
                x - y,
                x * y,
                -x,
                abs(x),
                rr.maximum(x, y),
                rr.minimum(x, y),
                rr.where((x < y) ^ ~(x <= y) | (x == y) & (x != y), x, y),
            ),
            dtype,
        )
        for dtype in (rr.f64, rr.f32, rr.bf16, rr.i32, rr.u32)
    },
    **{
        f"functions_{dtype}": (
            lambda x, y: (x / y, rr.exp(x), rr.tanh(x), rr.gelu(x, "tanh"), rr.silu(x)),
            dtype,
        )
        for dtype in (rr.f64, rr.f32, rr.f16)
    },
    **{
        f"bits_{dtype}": (
            lambda x, y: (x & y, x | y, x ^ y, ~x, x << y, x >> y, x // y, x % y),
            dtype,
        )
        for dtype in (rr.i32, rr.u32)
    },
    "functions_powers": (lambda x, y: (rr.log(x), rr.rsqrt(x), x**-1.5, 3**x, x**y), rr.f32),
    "functions_of_doubles": (lambda x, y: (rr.log(x), rr.rsqrt(x)), rr.f64),
    **{
        f"rounding_{dtype}": (lambda x, y: (rr.round(x), rr.floor(x), rr.clip(x, y, 2)), dtype)
        for dtype in (rr.f64, rr.f32)
    },
    "functions_only_f32": (lambda x, y: (rr.sqrt(x), rr.gelu(x)), rr.f32),
    "functions_angles": (lambda x, y: (rr.sin(x), rr.cos(x), rr.erf(x)), rr.f32),
    "select_bools": (lambda x, y: (rr.where(x, y, ~y),), rr.bool_),
    "random": (lambda x, y: (rr.random(x, 7) + x * 0,), rr.f32),
}


def samples(dtype, shape, seed):
    """Random values of a type. Floats include the special ones."""
    rng = np.random.default_rng(seed)
    if dtype.kind != "float":
        whole = rng.integers(-(2**31), 2**31, shape) >> rng.integers(0, 32, shape)
        return whole % 2 == 1 if dtype is rr.bool_ else whole.astype(dtype.numpy)
    special = rng.choice([np.nan, np.inf, -np.inf, 0.0, 1e9, -3e9, 500.0], shape)
    return cast(np.where(rng.random(shape) < 0.1, special, rng.normal(0, 3, shape)), dtype)


def random_chain_solution(pick, problem):
    """For an attention Problem. It may ask for more than the chip has."""
    consumers, heads = pick.choice([1, 2, 2, 3]), pick.choice([1, 1, 2, 4])
    keys = pick.choice([16, 48, 64, 128] if max(problem.depths) <= 128 else [16, 32, 64])
    interleave = pick.random() < 0.7
    schedules = [
        {},
        {"split_k": 3, "workgroups": pick.choice([0, 2])},
        {"persistent": True, "workgroups": 2, "group_size": 2},
    ]
    return rr.Solution(
        (64 * consumers // heads, keys, heads),
        (consumers, 1),
        stages=pick.randint(1 + interleave, 4 if keys < 128 else 3),
        interleave=interleave,
        ping_pong=interleave and consumers > 1 and pick.random() < 0.7,
        load_a=pick.choice(["lds", "registers" if interleave else "lds"]),
        **pick.choice(schedules),
    )


def run_random_chain(seed, longest, launches=1, draw=random_problem):
    """Whether it ran, on the card or the simulator. If so, it was right each time."""
    problem, results = draw(seed, longest), set()
    try:
        launch = problem.launch(random_chain_solution(random.Random(seed), problem), "sm_90a")
    except rr.Error as error:
        assert "registers" in str(error) or "shared memory" in str(error)
        return False
    for _ in range(launches):
        problem.arrays["out"][...] = np.nan
        launch.run()
        results.add(problem.arrays["out"].tobytes())
    problem.check()
    assert len(results) == 1
    return True


def check_every_code_of_a_cache(cache, dtype):
    """A query that sees one key gets its value, NaN and infinity too."""
    v = np.tile(np.arange(256, dtype=np.uint8).view(cache.numpy), (1, 16, 1, 1))
    q, tables = np.zeros((1, 1, 16), dtype.numpy), (np.int32([[0]]), np.int32([1]))
    out = rr.paged_attention(q, np.zeros_like(v[..., :16]), v, *tables, arch="sm_90a")
    np.testing.assert_array_equal(out[0, 0].astype(float), v[0, 0, 0].astype(float))


GROUP_TILES = [
    ((8, 128, 128), (1, 2)),
    ((16, 64, 256), (1, 1)),
    ((64, 64, 32), (1, 1)),
    ((128, 64, 64), (2, 1)),
    ((72, 128, 64), (1, 2)),
    ((48, 192, 128), (1, 3)),
]
GROUP_SCHEDULES = [
    {},
    {"persistent": True, "workgroups": 3, "group_size": 2},
    {"persistent": True, "workgroups": 4, "cluster": (2, 1)},
    {"persistent": True, "workgroups": 4, "cluster": (1, 2), "group_axis": "n"},
    {"persistent": True, "workgroups": 2, "ping_pong": True},
    {"split_k": 2},
    {"split_k": 2, "split_in_cluster": True},
]
# Formats whose rows the producer's threads copy in other ways.
RARE_GROUP_FORMATS = [
    {"a": "f32", "b": "f32"},
    {"a": "fp4", "b": "fp4", "scales": ("separate", "separate")},
    {"a": "i8", "b": "i8", "scales": (Blocks((1, 32)), Blocks((1, 32)))},
    {"a": "f16", "b": "fp8", "scales": (None, Blocks((1, 32), "f16"))},
]


def run_random_groups(seed, gpu, most_rows, most_used, launches=1):
    """Whether it ran, on the card or the simulator. If so, it was right."""
    case, pick = random_grouped(seed, "sm_90a", most_rows), random.Random(seed)
    step = most_rows // most_used + 1  # so that only so many groups have rows
    case = replace(case, ends=tuple(min(end + -end % step, case.ends[-1]) for end in case.ends))
    if pick.random() < 0.7:
        fields = {"stages": pick.randint(2, 4), "store_lds": pick.random() < 0.7}
        fields |= pick.choice(GROUP_SCHEDULES)
        case = replace(case, solution=rr.Solution(*pick.choice(GROUP_TILES), **fields))
    if case.gemm.scales != (None, None) and pick.random() < 0.3:
        rare = {"scales": (None, None), **pick.choice(RARE_GROUP_FORMATS)}
        case = replace(case, gemm=replace(case.gemm, **rare))
    if pick.random() < 0.15:
        wild = [-(2**31), -1, 2**31 - 1, case.extents["m"] + 1, 0, 7]
        case = replace(case, ends=tuple(pick.choice([end, end, *wild]) for end in case.ends))
    try:
        kernel = case.generate()
    except rr.Error as error:
        assert not isinstance(error, InternalError) and case.solution
        return False
    for _ in range(launches):  # a second finds a used workspace
        case.check(kernel, seed, gpu)
    return True
