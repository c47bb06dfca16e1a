"""Loops that mix matrix instructions with vector work, driven by hand: attention, block scales."""

import math

import numpy as np
import pytest
from support.machine_ir import assert_nothing_added, needs_llvm
from support.waves import (
    BACKENDS,
    HandKernel,
    Tiles,
    bits,
    count,
    elements,
    hot_loop,
    idle_states,
    needs_mlir,
)

from rocroller import expr
from rocroller.amd.packing import packed
from rocroller.dtypes import bf16, f16, f32, i8
from rocroller.expr import less

CHIPS = ["gfx90a", "gfx942", "gfx950", "gfx1201"]
SIZE = 16
LOWEST = bits(np.finfo(np.float32).min)


class PagedAttention:
    """One wave. It computes Sᵀ = K·Qᵀ and Oᵀ = Vᵀ·Pᵀ, so a lane owns one query of each tile.

    A trip takes one page. K's pages are [key, d], and V's are [d, key].
    """

    def __init__(self, k, queries=32, head=32, page=32, table=(3, 0, 4, 1)):
        self.dtype = f16 if k.target.name == "gfx908" else bf16  # its bf16 product is too shallow
        self.k, self.wave, self.tiles = k, k.wave, Tiles(k, self.dtype)
        self.head, self.page, self.table = head, page, np.array(table, np.int32)
        rng = np.random.default_rng(0)
        shapes = (queries, head), (5, page, head), (5, head, page)
        self.q, self.keys, self.values = (
            rng.standard_normal(shape).astype(self.dtype.numpy) for shape in shapes
        )
        self.keys[2] = self.values[2] = np.nan  # a page that the table skips
        self.scale = head**-0.5 * math.log2(math.e)
        self.row, self.group = k.wave.lane % SIZE, k.wave.lane // SIZE

    def expected(self):
        keys = self.keys[self.table].reshape(-1, self.head).astype(np.float64)
        values = np.concatenate(self.values[self.table], axis=1).astype(np.float64)
        weights = np.exp(self.q.astype(np.float64) @ keys.T * self.head**-0.5)
        return weights / weights.sum(1, keepdims=True) @ values.T

    def run(self, **options):
        """The output, and the assembly."""
        results = self._emit()
        assembly = self.k.run(**options)
        return np.block([[tile().T for tile in row] for row in results]), assembly

    def _emit(self):
        k, wave, tiles, depth = self.k, self.wave, self.tiles, self.tiles.instruction.k
        with wave.section("prologue"):
            q = [
                [tiles.operand(rows[:, d : d + depth]) for d in range(0, self.head, depth)]
                for rows in self.q.reshape(-1, SIZE, self.head)
            ]
            keys = self._fragments(self.page, self.head)
            values = self._fragments(self.head, self.page)
            outs = [[tiles.accumulator() for _ in values] for _ in q]
            top, total = wave.registers(len(q), "maxima"), wave.registers(len(q), "sums")
            wave.set(top, [LOWEST] * len(q))
            for zeros in (total, *(tile for row in outs for tile in row)):
                wave.set(zeros, [0] * len(zeros))
            table, trips = k.buffer(self.table), k.number(len(self.table))
            key_pool, value_pool = k.pointer(self.keys), k.pointer(self.values)
            page, ahead = wave.variable(wave.load_index(table, 0)), wave.registers(1)
            self._load_keys(keys, self._page(key_pool, page))
            trip = wave.variable(0)
            with wave.loop(hot=True):
                self._step("fetch", 0)
                wave.load(ahead, table, (trip + 1) * 4, 4)
                self._load_values(values, self._page(value_pool, page))
                scores = [self._scores(keys, its) for its in q]
                self._step("next page", 0.3)
                wave.assign(page, wave.uniform(ahead))
                self._load_keys(keys, self._page(key_pool, page))
                self._step("softmax", 0.3)
                weights = self._softmax(scores, elements(top), elements(total), outs)
                self._step("values", 0.6)
                for step in range(self.page // depth):
                    for row, p in zip(outs, weights, strict=True):
                        for out, v in zip(row, values, strict=True):
                            wave.multiply(tiles.instruction, out, (v[step], p[step]), out, None)
                wave.assign(trip, trip + 1)
                wave.leave_unless(less(trip, trips))
        with wave.section("epilogue"):
            inverses = wave.compute("rcp", f32, self._across_groups("add", elements(total)))
            self._rescale(outs, inverses)
            return [[tiles.result(tile) for tile in row] for row in outs]

    def _step(self, name, time):
        self.wave.note(name)
        self.wave.deadline(time)

    def _fragments(self, rows, depth):
        steps, words = depth // self.tiles.instruction.k, self.tiles.depth // 2
        return [[self.wave.registers(words) for _ in range(steps)] for _ in range(rows // SIZE)]

    def _page(self, pool, page):
        size, known = self.page * self.head * 2, expr.minimum(expr.maximum(page, 0), 4)
        start = self.wave.offset(pool, known, size)
        return self.wave.buffer(start, expr.select(expr.equal(known, page), size, 0))

    def _load_keys(self, fragments, buffer):
        tiles = self.tiles
        for tile, steps in enumerate(fragments):
            for step, into in enumerate(steps):
                d = step * tiles.instruction.k + self.group * tiles.depth
                at = (tile * SIZE + self.row) * self.head + d
                self.wave.load(into, buffer, at * 2, tiles.depth * 2)

    def _load_values(self, fragments, buffer):
        """Each lane takes the keys whose scores it will hold, so that P needs no shuffle."""
        tiles, slots = self.tiles, self.tiles.slots
        for tile, steps in enumerate(fragments):
            for step, into in enumerate(steps):
                for part, piece in enumerate(elements(into, slots // 2)):
                    key = step * tiles.instruction.k + part * SIZE + self.group * slots
                    at = (tile * SIZE + self.row) * self.page + key
                    self.wave.load(piece, buffer, at * 2, slots * 2)

    def _scores(self, keys, query):
        self._step("scores", 0)
        scores = [self.tiles.accumulator() for _ in keys]
        for step, q in enumerate(query):
            for s, key in zip(scores, keys, strict=True):
                self.wave.multiply(
                    self.tiles.instruction, s, (key[step], q), s if step else 0, None
                )
        return [element for s in scores for element in elements(s)]

    def _softmax(self, scores, top, total, outs):
        """Updates the running state, and returns P as operands. Vectors run over query tiles."""
        wave, scale = self.wave, [bits(self.scale)] * len(scores)
        columns, new = list(zip(*scores, strict=True)), top
        for pair in zip(columns[::2], columns[1::2], strict=True):
            new = wave.compute("fmax", f32, new, *pair)
        new = self._across_groups("fmax", new)
        shift = wave.compute("mul", f32, new, [bits(-self.scale)] * len(scores))
        fade = wave.compute("exp2", f32, wave.compute("fma", f32, top, scale, shift))
        wave.compute("copy", f32, new, into=top)
        for row, own in zip(scores, shift, strict=True):
            wave.compute("fma", f32, row, scale[:1] * len(row), [own] * len(row), into=row)
            wave.compute("exp2", f32, row, into=row)
        wave.compute("fma", f32, total, fade, columns[0], into=total)
        for column in columns[1:]:
            wave.compute("add", f32, total, column, into=total)
        self._rescale(outs, fade)
        rounded = (wave.narrow(self.dtype, row, may_be_nan=False) for row in scores)
        steps = (elements(row, self.tiles.depth) for row in rounded)
        return [[packed(wave, self.dtype, p) for p in row] for row in steps]

    def _across_groups(self, op, values):
        for distance in (16, 32)[: self.k.lanes // 32]:
            values = self.wave.compute(op, f32, values, self.wave.exchange(values, distance))
        return values

    def _rescale(self, outs, factors):
        for row, factor in zip(outs, factors, strict=True):
            own = [element for tile in row for element in elements(tile)]
            self.wave.compute("mul", f32, own, [factor] * len(own), into=own)


def attend(arch, backend="asm", sizes=(), **options):
    attention = PagedAttention(HandKernel(arch, backend), *sizes)
    out, assembly = attention.run(**options)
    np.testing.assert_allclose(out, attention.expected(), atol=4e-3)  # P is rounded to bf16
    return assembly


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("arch", CHIPS)
def test_attention(arch, backend):
    assembly = attend(arch, backend)
    if backend == "asm":
        loop = hot_loop(assembly)
        assert count(loop, "s_load", "v_accvgpr") == 0
        # Two keep the maxima, and one makes the table's offset. gfx950's swaps work in place.
        assert count(loop, "v_mov") == (7 if arch == "gfx950" else 3)


@needs_mlir
def test_attention_through_mlir_in_short():
    attend("gfx942", "rocdl", sizes=(16, 16, 16))


def test_attention_where_every_product_lands_in_agprs():
    attend("gfx908")


@pytest.mark.slow
@pytest.mark.parametrize("scheduler", ["Sequential", "RoundRobin", "Cooperative", "Random"])
@pytest.mark.parametrize("arch", ["gfx908", *CHIPS])
def test_attention_under_every_scheduler(arch, scheduler):
    attend(arch, scheduler=scheduler)


def test_operands_make_room_in_agprs_for_accumulators_that_cannot():
    assembly = attend("gfx942", sizes=(32, 128, 64))
    assert " 0 AGPRs" not in assembly
    assert count(hot_loop(assembly), "v_accvgpr") == 0


def block_scaled(k, rows=4, columns=4, lag=2, plain_tiles=0):
    """acc += dot * scale for each tile, `lag` tiles after its product. Beside those, so many
    tiles just accumulate."""
    wave, trips, rng = k.wave, 3, np.random.default_rng(0)
    tiles = Tiles(k, k.target.fp8_types[0] if k.target.fp8_types else i8)
    instruction, steps, dtype = tiles.instruction, 128 // tiles.instruction.k, f32
    a, b = (rng.integers(-3, 4, (n, steps, SIZE, instruction.k)) for n in (rows, columns))
    scales = rng.integers(1, 9, (trips, columns, SIZE)).astype(np.float32)
    a_parts, b_parts = ([[tiles.operand(part) for part in tile] for tile in x] for x in (a, b))
    order = [(row, column) for column in range(columns) for row in range(rows)]
    sums, plain = ([tiles.accumulator() for _ in range(n)] for n in (len(order), plain_tiles))
    for zeros in sums + plain:
        wave.set(zeros, [0] * len(zeros))
    source, factors, trip = k.buffer(scales), wave.registers(columns), wave.variable(0)
    with wave.loop(hot=True):
        for column in range(columns):
            at = (trip * columns + column) * SIZE + wave.lane % SIZE
            wave.load(factors[column], source, at * 4, 4)
        wave.note("multiply")
        for tile in plain:
            wave.multiply(instruction, tile, (a_parts[0][0], b_parts[0][0]), tile, None)
        for i, (row, column) in enumerate(order):
            dot = tiles.accumulator()
            wave.note("multiply")
            for step, operands in enumerate(zip(a_parts[row], b_parts[column], strict=True)):
                wave.deadline((i + step / steps) / len(order))
                wave.multiply(instruction, dot, operands, dot if step else 0, None)
            wave.note("scale")
            wave.deadline((i + lag) / len(order))
            terms, own = elements(dot), elements(sums[i])
            if instruction.accumulator is not dtype:
                terms = wave.convert(instruction.accumulator, dtype, terms)
            wave.compute("fma", dtype, terms, [factors[column]] * len(own), own, into=own)
        wave.assign(trip, trip + 1)
        wave.leave_unless(less(trip, trips))
    results = [tiles.result(tile) for tile in sums + plain]
    assembly = k.run()
    for (row, column), result in zip(order, results, strict=False):
        dot = np.einsum("sik,sjk->ij", a[row], b[column])
        np.testing.assert_array_equal(result().view(np.float32), dot * scales[:, column].sum(0))
    for result in results[len(order) :]:
        np.testing.assert_array_equal(result(), trips * a[0, 0] @ b[0, 0].T)
    return assembly


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("arch", CHIPS)
def test_block_scales_need_no_moves(arch, backend):
    assembly = block_scaled(HandKernel(arch, backend), rows=2)
    if backend == "asm":
        assert count(hot_loop(assembly), "v_mov", "v_accvgpr") == 0


def test_scaling_that_is_due_later_hides_the_matrix_latency():
    soon, later = (hot_loop(block_scaled(HandKernel("gfx942"), lag=lag)) for lag in (1, 2))
    assert idle_states(later) <= 8 < idle_states(soon)


def test_a_when_leaves_the_rest_of_a_hot_loop_scheduled():
    k = HandKernel("gfx942")
    wave, x = k.wave, elements(k.read(np.ones((64, 2), np.float32)))
    trip = wave.variable(0)
    with wave.loop(hot=True):
        with wave.when(less(0, trip)):
            wave.compute("neg", f32, x, into=x)
        for op, time, own in (("floor", 0.9, x[:1]), ("exp2", 0.1, x[1:])):
            wave.note(op)
            wave.deadline(time)
            wave.compute(op, f32, own, into=own)
        wave.assign(trip, trip + 1)
        wave.leave_unless(less(trip, 2))
    out = k.write(x)
    order = [line[:5] for line in hot_loop(k.run()) if line.startswith(("v_floor", "v_exp"))]
    assert order == ["v_exp", "v_flo"]
    assert (out == (-1, 0.25)).all()


def test_an_argument_that_a_hot_loop_reads_first_does_not_spoil_its_lds_waits():
    k = HandKernel("gfx942")
    wave, trip = k.wave, k.wave.variable(0)
    words = elements(wave.registers(2))
    wave.set(words[0], [bits(1)])
    wave.lds_write(words[0], wave.lane * 4, 4, "x")
    with wave.loop(hot=True):
        for word in words:
            wave.lds_read(word, wave.lane * 4, 4, "x")
        addend = wave.value(k.number(bits(2)))
        for word in words:
            wave.compute("add", f32, [word], [addend], into=[word])
        wave.assign(trip, trip + 1)
        wave.leave_unless(less(trip, 2))
    out = k.write(words)
    assert "s_waitcnt lgkmcnt(1)" in hot_loop(k.run(lds_bytes=256))
    assert (out == 3).all()


def test_each_accumulator_gets_its_own_file():
    loop = hot_loop(block_scaled(HandKernel("gfx942"), 2, 2, plain_tiles=17))
    results = [line.split()[1][0] for line in loop if line.startswith("v_mfma")]
    assert results == ["a"] * 17 + ["v"] * 16
    assert count(loop, "v_mov", "v_accvgpr") == 0


@pytest.mark.slow
@needs_llvm
@pytest.mark.parametrize("arch", ["gfx908", *CHIPS])
def test_llvm_adds_no_wait_state(arch):
    assert_nothing_added(attend(arch), arch)
    assert_nothing_added(block_scaled(HandKernel(arch), 2, 2, lag=0), arch)
