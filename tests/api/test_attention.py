"""`rr.attention` and `rr.paged_attention` on NumPy's arrays, against float64."""

import functools
import math
import random
import types
from pathlib import Path

import numpy as np
import pytest
from support.attention_calls import assert_close, expected, expected_of_pages, operands, paged

import rocroller as rr
from rocroller.driver import backends
from rocroller.runtime.device import FindingsError

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
SAMPLES = Path(__file__).parents[1] / "samples"
NUMBERS = np.random.default_rng(0)
SLOPES = NUMBERS.uniform(0, 0.3, 2).astype(np.float32)
DOCUMENTS = np.sort(NUMBERS.integers(0, 3, (2, 64)))
RELATIVE = NUMBERS.normal(size=(2, 41)).astype(np.float16)
BIAS = NUMBERS.normal(size=(2, 2, 9, 21)).astype(np.float32)
CAP = 3.0


@pytest.fixture
def generated(monkeypatch):
    """The kernels that are generated or fetched from here on."""
    found, build = [], rr.driver.build
    monkeypatch.setattr(rr.driver, "build", lambda *args: found.append(args) or build(*args))
    return found


def check(q, k, v, **options):
    assert_close(rr.attention(q, k, v, **options, return_lse=True), expected(q, k, v, **options))


def check_pages(*args, **options):
    found = rr.paged_attention(*args, **options, return_lse=True)
    assert_close(found, expected_of_pages(*args, **options))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True, "window": 5, "sinks": SLOPES},
        slow({"window": 3}),
        slow({"window": 2**40, "scale": 2}),
        {"scale": -0.3},
        slow({"scale": 0.0, "causal": True}),
        slow({"scale": SLOPES - 0.1}),
        {"mask": BIAS[:, :1] > 0},
        slow({"mask": BIAS[0, 0, 0] > 0}),
        slow({"mask": BIAS[..., :1] > 0}),
        slow({"mask": np.where(BIAS[0] > 0, BIAS[1], -np.inf).astype(float), "causal": True}),
        slow({"mask": BIAS.astype(np.float16), "score": lambda s, b, h, i, j: abs(s)}),
    ],
    ids=" ".join,
)
def test_options(options):
    check(*operands(batch=2), **options)


@pytest.mark.parametrize(
    "options",
    [
        {"score": lambda s, b, h, i, j: CAP * np.tanh(s / CAP) + SLOPES[h] * (j - i)},
        {"mask": lambda b, h, i, j: DOCUMENTS[b, i] == DOCUMENTS[1][j]},
        slow({"score": lambda s, b, h, i, j: s + RELATIVE[h, i - j] + RELATIVE[-1, 3]}),
        slow({"score": lambda s, b, h, i, j: s + RELATIVE[:, 5:][h, rr.clip(j - i, -4, 4) + 4]}),
        slow(
            {"score": lambda s, b, h, i, j: s * RELATIVE.T[DOCUMENTS[0, j], h] + BIAS[b, h, i, j]}
        ),
        slow({"mask": lambda b, h, i, j: (i // 4 >= j // 4) | (j % 3 == h)}),
        slow({"mask": lambda b, h, i, j: False}),
        slow({"score": lambda s, b, h, i, j: rr.where(i >= j, s + (i - j), -math.inf)}),
    ],
)
def test_functions(options):
    check(*operands(batch=2), **options)


@pytest.mark.parametrize(
    "score",
    [
        lambda s, b, h, i, j: j - i,
        slow(lambda s, b, h, i, j: 0.5),
        slow(lambda s, b, h, i, j: SLOPES[h]),
    ],
)
def test_a_score_function_need_not_read_the_score(score):
    q, k, v = operands()
    found = rr.attention(q, k, v, causal=True, score=score, return_lse=True)
    assert_close(found, expected(q, k, v, causal=True, score=lambda s, *at: 0 * s + score(s, *at)))


def test_a_subscript_cannot_depend_on_the_score():
    with pytest.raises(rr.Error, match="subscript cannot depend on s"):
        rr.attention(*operands(), score=lambda s, b, h, i, j: SLOPES[(s > 0).astype(np.int32)])


def test_an_array_as_the_window_is_refused_in_one_line():
    with pytest.raises(rr.Error, match=r"^window cannot be an array of shape \(2, 2\); .*$"):
        rr.attention(*operands(), window=np.ones((2, 2)))


def test_a_position_outside_a_captured_array_reads_0():
    q, k, v = operands()
    short, padded = BIAS[0, 0, 0, :5], np.pad(BIAS[0, 0, 0, :5], (0, 16))
    found = rr.attention(q, k, v, score=lambda s, b, h, i, j: s + short[j])
    assert_close(found, expected(q, k, v, mask=padded))


class Scorer:
    gain = 1.0

    def __init__(self):
        self.config = types.SimpleNamespace(tables={"slopes": [SLOPES.copy()]})

    def bias(self, h, distance):
        return self.config.tables["slopes"][0][h] * distance

    def __call__(self, s, b, h, i, j):
        return s * self.gain + self.bias(h, j - i)


def test_nothing_that_a_function_reads_goes_stale(generated, monkeypatch):
    q, k, v = operands()
    scorer = Scorer()
    check(q, k, v, score=scorer)
    generated.clear()
    scorer.config.tables["slopes"][0] *= 2
    check(q, k, v, score=scorer)
    scorer.config = types.SimpleNamespace(tables={"slopes": [np.float32([0.5, -0.2, 7])]})
    check(q, k, v, score=scorer)
    monkeypatch.setattr(Scorer, "gain", 0.25)
    check(q, k, v, score=scorer)
    check(q, k, v, score=Scorer())
    assert not generated
    monkeypatch.setattr(Scorer, "bias", lambda self, h, distance: 0)
    check(q, k, v, score=scorer)


def test_numbers_of_closures_globals_and_defaults_need_no_new_kernel(generated, monkeypatch):
    def options(reach, gain, shift):
        def score(s, b, h, i, j, gain=gain, *, shift):
            return CAP * np.tanh(s * gain / CAP) + shift * j

        return {
            "mask": lambda b, h, i, j: j - i < reach,
            "score": functools.partial(score, shift=shift),
        }

    check(*operands(), **options(3, 1.0, 0.1))
    generated.clear()
    check(*operands(), **options(9, 2.0, -0.1))
    monkeypatch.setitem(globals(), "CAP", 0.5)
    check(*operands(), **options(9, 2.0, -0.1))
    assert not generated


def test_a_small_soft_cap_takes_a_shorter_tanh_and_a_large_one_stays_exact():
    def capped(q, k, v, cap):
        return rr.attention(q, k, v, score=lambda s, b, h, i, j: cap * rr.tanh(s / cap))

    small, large = (rr.compile(capped, *operands(), cap) for cap in (50.0, 1e7))
    assert len(small.assembly) < len(large.assembly)
    with pytest.raises(rr.Error, match=r"soft cap .* at most 128"):
        small(*operands(), 1e7)
    for cap in (128.0, 1e7, -3.0):
        check(*operands(), score=lambda s, b, h, i, j, cap=cap: cap * np.tanh(s / cap))


@pytest.mark.slow
def test_python_may_branch_on_what_a_function_reads():
    def scorer(cap, table):
        def score(s, b, h, i, j):
            s = (
                s
                if cap is None or not isinstance(cap, float) or cap <= 0
                else np.tanh(s) * math.sqrt(cap)
            )
            return s + (table[h] * j if len(table) == 2 else table[j])

        return score

    for cap, table in [
        (4.0, SLOPES),
        (9.0, SLOPES),
        (0.0, SLOPES),
        (-1.0, SLOPES),
        (4.0, BIAS[0, 0, 0]),
        (None, BIAS[0, 0, 0]),
        (4, SLOPES),
    ]:
        check(*operands(), score=scorer(cap, table))


def test_one_kernel_serves_other_sizes_and_scales(generated):
    check(*operands(), causal=True)
    generated.clear()
    check(*operands(batch=2, queries=11, keys=30), causal=True, scale=0.4)
    assert not generated


def test_the_result_has_the_order_of_q_and_nothing_is_copied():
    q, k, v = (x.swapaxes(1, 2).copy().swapaxes(1, 2) for x in operands(batch=2, depths=(32, 16)))
    k = np.repeat(k, 2, -1)[..., ::2]
    v = np.pad(v, [(0, 0)] * 3 + [(1, 0)])[..., 1:]
    out = rr.attention(q, k, v)
    assert out.swapaxes(1, 2).flags.c_contiguous
    assert_close(out, expected(q, k, v))
    args = rr.compile(lambda q, k, v: rr.attention(q, k, v), q, k, v).bind(q, k, v).args
    arrays = [x for x in args if isinstance(x, np.ndarray)]
    assert all(any(np.shares_memory(x, each) for each in arrays) for x in (q, k, v))


@pytest.mark.slow
def test_reversed_and_broadcast_operands():
    q, k, v = operands(batch=2)
    check(q[:, :, ::-1], np.broadcast_to(k[:1], k.shape), v[::-1])


def test_out_may_be_given_and_may_be_q():
    q, k, v = operands()
    wanted, pair = expected(q, k, v), (np.empty_like(q), np.empty(q.shape[:3], np.float32))
    found = rr.attention(q, k, v, return_lse=True, out=pair)
    assert found[0] is pair[0] and found[1] is pair[1]
    assert_close(pair, wanted)
    assert_close(rr.attention(q, k, v, return_lse=True, out=(q, pair[1])), wanted)


@pytest.mark.parametrize("size", ["batch", "heads", "queries", "keys"])
def test_empty_sizes(size):
    q, k, v = operands(**{size: 0})
    out, lse = rr.attention(q, k, v, return_lse=True)
    assert (out.shape, lse.shape) == (q.shape, q.shape[:3])
    assert not out.any() and np.isneginf(lse).all()


@pytest.mark.parametrize(
    ("queries", "keys", "wanted"), [(5, 2, [0, 0, 0, 1, 1.5]), (2, 5, [2.5, 3])]
)
def test_causal_aligns_the_last_query_with_the_last_key(queries, keys, wanted):
    q, k, v = operands(queries=queries, keys=keys)
    q[...], v[...] = 0, np.arange(1, keys + 1)[:, None]
    out, _ = rr.attention(q, k, v, causal=True, return_lse=True)
    assert (out == np.float16(wanted)[:, None]).all()


def test_nan_in_unused_slots_of_a_page():
    q, k, v, table, lengths, _ = paged([1], [26])
    j = np.arange(26)
    q[...], v[table[0, j // 16], j % 16] = 0, j[:, None, None]
    assert (rr.paged_attention(q, k, v, table, lengths, return_lse=True)[0] == 12.5).all()


@pytest.mark.parametrize("slots", [16, slow(17)])
def test_nan_in_a_page_that_the_window_has_left(slots):
    q, k, v, table, lengths, _ = paged([1], [slots + 20], slots=slots)
    wanted = expected_of_pages(q, k, v, table, lengths, window=17)
    k[table[0, 0]] = v[table[0, 0]] = np.nan
    assert_close(rr.paged_attention(q, k, v, table, lengths, window=17, return_lse=True), wanted)


@pytest.mark.slow
def test_a_mask_whose_heads_lie_a_gib_apart():
    q, k, v = operands(heads=8, kv_heads=1)
    shape = (*q.shape[:3], k.shape[2])
    far = np.zeros(2**33, np.uint8)  # untouched, so it takes no memory
    mask = np.ndarray(shape, bool, far, 0, (0, 2**30, shape[3], 1))
    mask[...] = NUMBERS.random(shape) < 0.7
    check(q, k, v, mask=mask)


def test_a_page_that_starts_past_4_gib():
    q, k, v, _, lengths, _ = paged([1], [16], seed=1)
    k, v, step = (
        NUMBERS.normal(size=k.shape).astype(k.dtype),
        np.nan_to_num(v, nan=1),
        2**31 + 2**12,
    )
    far = np.zeros(2 * step + 2**12, np.uint8)  # untouched, so it takes no memory
    spread = [
        np.ndarray(x.shape, x.dtype, far, 2048 * n, (step, *x.strides[1:]))
        for n, x in enumerate((k, v))
    ]
    spread[0][...], spread[1][...] = k, v
    check_pages(q, *spread, np.int32([[2]]), lengths)


@pytest.mark.parametrize(
    "options",
    [
        {},
        slow({"window": 20, "sinks": SLOPES, "scale": 0.3}),
        slow({"score": lambda s, b, h, i, j: s + SLOPES[h] * (j - i) * (b + 1)}),
        slow({"mask": lambda b, h, i, j: DOCUMENTS[0, i] == DOCUMENTS[0, j]}),
    ],
    ids=" ".join,
)
def test_decode_and_chunked_prefill_in_one_batch(options):
    check_pages(*paged([1, 0, 7, 1], [40, 5, 33, 1]), **options)


@pytest.mark.parametrize(
    "scales",
    [
        {"k_scale": 0.5, "v_scale": np.float32([2, 0.25])},
        slow({"k_scale": np.float32([0.5, 0.75]), "v_scale": 1.5}),
        slow({"k_scale": np.array(0.5, np.float32), "v_scale": np.float32([0.5])}),
    ],
)
def test_a_cache_in_fp8(scales):
    check_pages(*paged([1, 1], [19, 40], heads=4, kv_heads=2, cache=rr.fp8_fnuz), **scales)


def test_entries_that_no_query_reaches_may_hold_anything():
    args = paged([1, 1], [40, 17])
    wanted = expected_of_pages(*args, window=8)
    args[3][0, :2], args[3][0, 3], args[3][1, 2:] = -1, 2**31 - 1, -(2**31)
    assert_close(rr.paged_attention(*args, window=8), wanted)


@pytest.mark.parametrize("arch", ["gfx942", slow("gfx950"), slow("gfx1201")])
def test_hostile_tables_touch_nothing_outside_the_arrays(arch):
    """A device's tables cannot be checked. Here they change after the host has checked them."""
    args = paged([2, 1, 3], [40, 17, 30])
    launch = rr.compile(lambda *args: rr.paged_attention(*args), *args, arch=arch).bind(*args)
    pick = random.Random(0)
    for _ in range(4):
        for table in args[3:]:
            table.flat = pick.choices([-(2**31), -1, 0, 1, 2, 5, 33, 1000, 2**31 - 1], k=table.size)
        try:
            assert launch.run().workgroups
        except FindingsError as error:  # with starts out of order, two sequences share a query
            assert all(x.kind == "global-race" and "(out)" in x.message for x in error.findings)


def test_a_long_sequence_is_split_and_gives_the_same_bits_twice():
    args = paged([1], [3000])
    kernel = rr.compile(lambda *args: rr.paged_attention(*args), *args)
    first = kernel(*args)
    assert kernel.solution.split_k > 1
    assert_close(first, expected_of_pages(*args))
    assert first.tobytes() == kernel(*args).tobytes()


@pytest.mark.parametrize("arch", ["gfx942", slow("gfx950"), slow("sm_90a")])
def test_memory_beyond_the_result_does_not_grow_with_the_keys(arch):
    attend = rr.jit(lambda q, k, v: rr.attention(q, k, v, causal=True), arch=arch)

    def scratch(queries, keys):
        q, k = rr.spec((1, 8, queries, 64), rr.f16), rr.spec((1, 2, keys, 64), rr.f16)
        return attend.kernel(q, k, k).workspace_bytes(q, k, k)

    assert scratch(1, 2**24) == scratch(1, 2**21) < 2**25
    assert scratch(2**17, 2**17) < 2**20


def changed(args, index, value):
    return [*args[:index], value, *args[index + 1 :]]


Q, K, V = DENSE = operands()
PAGED = paged([2, 1], [40, 17])


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        ([Q[0], K, V], {}, r"q has shape \(2, 9, 32\), and must be \[sequences, heads"),
        ([Q, K[:, :, :5], V], {}, "differ in keys"),
        ([np.tile(Q, (2, 1, 1, 1)), K, V], {}, "differ in sequences"),
        ([Q[..., :16], K, V], {}, "differ in head size"),
        (operands(heads=3, kv_heads=2), {}, "3 heads are no multiple of 2"),
        (operands(depths=(12, 12)), {}, "multiple of 8 up to 256; pad"),
        (operands(depths=(32, 264)), {}, "multiple of 8 up to 256; pad"),
        (operands(dtype=rr.f32), {}, "f16 or bf16; convert"),
        ([Q, K.astype(rr.bf16), V], {}, "give both the type of q"),
        ([None, K, V], {}, "q must be an array"),
        ([Q, 1.0, V], {}, "k must be an array"),
        ([Q, K, V.tolist()], {}, "v is a list"),
        (DENSE, {"window": 0}, "window cannot be 0"),
        (DENSE, {"window": (3, 0)}, "window cannot be"),
        (DENSE, {"causal": BIAS}, "causal must be True or False"),
        (DENSE, {"scale": "1"}, "scale is a str"),
        (DENSE, {"arch": []}, "arch must be a name"),
        (DENSE, {"mask": BIAS}, r"does not broadcast to \(1, 2, 9, 21\)"),
        (DENSE, {"mask": DOCUMENTS[0, :21]}, "mask is i64; give bools"),
        (DENSE, {"sinks": BIAS[0, 0, 0]}, "sinks has shape"),
        (DENSE, {"out": np.empty_like(K)}, "out must have shape"),
        (DENSE, {"out": np.empty_like(Q), "return_lse": True}, "out must be 2 array"),
        (DENSE, {"score": BIAS}, r"score must be a function of \(s, b, h, i, j\)"),
        (DENSE, {"mask": lambda i, j: i > j}, r"a function of \(b, h, i, j\)"),
        (DENSE, {"mask": lambda b, h, i, j: i - j}, "mask must return a bool"),
        (DENSE, {"mask": lambda b, h, i, j: i > j and j > 0}, r"test_attention.py:\d+: .*rr.where"),
        (DENSE, {"score": lambda s, b, h, i, j: None}, "score must return one value"),
        (DENSE, {"score": lambda s, b, h, i, j: s + RELATIVE[h]}, "score must return one value"),
        (DENSE, {"score": lambda s, b, h, i, j: s + SLOPES[s]}, "a position is one integer"),
        (DENSE, {"score": lambda s, b, h, i, j: (2 * SLOPES)[h]}, "subscript first"),
        (DENSE, {"score": lambda s, b, h, i, j: s + SLOPES.sum(-1)}, "single elements"),
        (DENSE, {"score": lambda s, b, h, i, j, x=(1, 2): x[h]}, "x is a tuple"),
        (changed(PAGED, 3, PAGED[3].astype(np.int64)), {}, r"page_table is i64.*\.int\(\)"),
        (changed(PAGED, 3, PAGED[3] + 100), {}, r"page_table\[0, 0\] is 1\d\d.*has 8 pages"),
        (changed(PAGED, 3, -PAGED[3]), {}, r"page_table\[0, \d\] is -"),
        (changed(PAGED, 4, np.int32([40, 65])), {}, r"lengths\[1\] is 65.*0 to 64 keys"),
        (changed(PAGED, 4, np.int32([-1, 4])), {}, r"lengths\[0\] is -1"),
        (changed(PAGED, 4, np.int32([4])), {}, "differ in sequences"),
        (changed(PAGED, 5, np.int32([0, 3, 2])), {}, "never fall"),
        (changed(PAGED, 5, np.int32([1, 2, 3])), {}, "begin at 0"),
        (changed(PAGED, 5, np.int32([0, 2, 4])), {}, "within 3 queries"),
        (changed(PAGED, 5, np.int32([0, 3])), {}, "one entry more than 2 sequences"),
        (changed(PAGED, 5, None), {}, "give query_starts"),
        (paged([1], [9], slots=8), {}, "16 or more slots"),
        (PAGED, {"mask": BIAS > 0}, "mask must be a function"),
        (PAGED, {"k_scale": SLOPES}, "k_scale has shape"),
    ],
)
def test_refusals(args, options, message):
    function = rr.attention if len(args) == 3 else rr.paged_attention
    with pytest.raises(rr.Error, match=message) as refusal:
        function(*args, **options)
    assert "\n" not in str(refusal.value)


def alibi(q, k, v, slopes, scale):
    def score(s, b, h, i, j):
        return s + slopes[h] * (j - i)

    return rr.attention(q, k, v, causal=True, scale=scale, score=score, return_lse=True)


def test_a_compiled_kernel_is_saved_loaded_and_takes_other_sizes(tmp_path):
    kernel = rr.compile(alibi, *operands(), SLOPES, 0.1)
    kernel.save(tmp_path / "alibi.co")
    loaded = rr.load(tmp_path / "alibi.co")
    assert loaded.command == kernel.command == rr.Command.from_yaml(kernel.command.to_yaml())
    assert "gather slopes" in str(kernel.command)
    q, k, v = operands(batch=2, heads=4, kv_heads=2, queries=20, keys=70)
    slopes = np.float32([0.1, 0.2, 0.3, 0.0])
    wanted = expected(q, k, v, True, 0.2, score=lambda s, b, h, i, j: s + slopes[h] * (j - i))
    assert_close(loaded(q, k, v, slopes, 0.2), wanted)
    assert "scale that is between" in loaded.why_not(q, k, v, slopes, -0.2)
    assert "do not fit" in loaded.why_not(q, k[:1], v[:1], slopes, 0.2)
    assert "d = 32" in loaded.why_not(*operands(depths=(64, 32)), slopes, 0.2)
    assert "as many heads" in loaded.why_not(q[:, :3], k, v, slopes, 0.2)
    assert (
        rr.Solution.choose(kernel.command, "gfx942", {"b": 1, "h": 2, "kv": 1, "i": 9, "j": 21})
        == kernel.solution
    )


@pytest.mark.slow
def test_the_command_of_paged_attention_compiles_by_itself():
    args = paged([1, 1], [19, 40])[:5]
    traced = rr.compile(lambda *args: rr.paged_attention(*args), *args)
    kernel = rr.compile(rr.Command.from_yaml(traced.command.to_yaml()))
    assert_close(kernel(*args, 0.25), expected_of_pages(*args, scale=0.25))


def test_a_jitted_function_may_take_views_and_transpose_the_result():
    @rr.jit
    def layer(qkv, window):
        q, k, v = (qkv[:, :, part].swapaxes(1, 2) for part in range(3))
        return rr.attention(q, k, v, window=window).swapaxes(1, 2)

    qkv = NUMBERS.normal(size=(2, 13, 3, 2, 32)).astype(np.float16)
    out = layer(qkv, 4)
    assert out.flags.c_contiguous
    assert_close(out.swapaxes(1, 2), expected(*qkv.transpose(2, 0, 3, 1, 4), window=4))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda q, k, v: rr.attention(q, k, v) * 2, "does nothing else"),
        (lambda q, k, v: rr.attention(q, k, v)[:, ::-1], "does nothing else"),
        (lambda q, k, v: (rr.attention(q, k, v), q), "does nothing else"),
        (lambda q, k, v: rr.attention(q, k, v, return_lse=True)[::-1], "does nothing else"),
        (lambda q, k, v: rr.attention(q * 2, k, v), "takes q as it was given"),
        (lambda q, k, v: [rr.attention(q, k, v) for _ in range(2)], "attends once"),
        (lambda q, k, v: rr.attention(q, K, v), "make it an argument"),
        (lambda q, k, v: rr.attention(Q, k, v), "make it an argument"),
        (lambda q, k, v: rr.attention(q, k, v, score=lambda s, b, h, i, j: SLOPES[h]), "argument"),
        (lambda q, k, v: rr.attention(q, k, v, arch="gfx942"), "belong to a whole kernel"),
    ],
)
def test_refusals_in_a_traced_function(function, message):
    with pytest.raises(rr.Error, match=message):
        rr.compile(function, Q, K, V)


def test_the_disk_cache_serves_a_second_process(monkeypatch):
    first = rr.compile(alibi, *operands(), SLOPES, 0.1)
    monkeypatch.setattr(backends, "generate", None)
    assert rr.compile(alibi, *operands(), SLOPES, 0.1).code_object == first.code_object


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"])
def test_each_chip(arch):
    q, k, v = operands(2, 4, 2, 40, 70, (72, 64), rr.bf16)
    assert_close(rr.attention(q, k, v, True, arch=arch), expected(q, k, v, True))
    args = paged([1, 20], [100, 33], 4, 2, 64)
    assert_close(rr.paged_attention(*args, arch=arch), expected_of_pages(*args))


def test_the_stored_kernel_still_loads_and_runs():
    kernel, (q, k, v) = rr.load(SAMPLES / "kernel-3.co"), operands(queries=12)
    wanted = expected(q, k, v, True, 0.2, score=lambda s, b, h, i, j: s + SLOPES[h] * (j - i))
    assert_close(kernel(q, k, v, SLOPES, 0.2), wanted)


def test_any_edit_of_its_yaml_gives_an_attention_or_an_error():
    text = rr.compile(alibi, *operands(), SLOPES, 0.1).command.to_yaml()
    pick, words, refused = random.Random(0), text.split(" "), 0
    for _ in range(100):
        edited = changed(words, pick.randrange(len(words)), pick.choice([*words, "null,", "[],"]))
        try:
            assert "attention:" in str(rr.Command.from_yaml(" ".join(edited)))
        except rr.Error:
            refused += 1
    assert refused > 50


@pytest.mark.slow
def test_the_report_and_the_estimate_follow_the_lengths(tmp_path):
    args = paged([1] * 8, [500] * 8)
    kernel = rr.compile(lambda *args: rr.paged_attention(*args), *args, solution={"split_k": 1})

    def modelled():
        launch = kernel.bind(*args)
        geometry = launch.grid, launch.block, launch.args
        return rr.emulator.estimate(kernel.code_object, *geometry).microseconds

    long = modelled()
    args[4][...] = 20
    assert modelled() < long
    for name, given in (("usual.html", ()), ("given.html", args)):
        kernel.report(tmp_path / name, *given)
        page = (tmp_path / name).read_text()
        assert "TFLOP/s" in page and "lengths[b]" in page and "cannot be modelled" not in page


@pytest.mark.parametrize("arch", ["gfx942", "sm_90a"])
def test_a_split_that_is_asked_for_takes_the_place_of_persistent_workgroups(arch):
    q = rr.spec((4, 32, 4096, 64), rr.bf16)
    options = {"arch": arch, "solution": {"split_k": 2}}
    kernel = rr.compile(lambda q: rr.attention(q, q, q, causal=True), q, **options)
    assert (kernel.solution.split_k, kernel.solution.persistent) == (2, False)


@pytest.mark.slow
def test_the_report_says_that_a_mask_skips_no_work(tmp_path):
    q = rr.spec((1, 8, 512, 64), rr.f16)
    kernel = rr.compile(lambda q: rr.attention(q, q, q, mask=lambda b, h, i, j: j <= i), q)
    kernel.report(tmp_path / "k.html", q)
    assert "A mask skips no work" in (tmp_path / "k.html").read_text()
