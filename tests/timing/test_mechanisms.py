"""Each mechanism of the timing model, on a kernel small enough to work out by hand."""

import numpy as np
import pytest
from support import assembly

from rocroller import emulator
from rocroller.emulator.timing.hardware import Parameters, calibration, hardware_of
from rocroller.errors import Error

MULTIPLY = "v_mfma_f32_16x16x32_bf16 v[8:11], v[12:15], v[16:19], v[8:11];"
NEXT = "s_add_u32 s10, s10, 0x10000; s_addc_u32 s11, s11, 0;"
OWN_MEMORY = "s_lshl_b32 s3, s2, 23; s_add_u32 s10, s10, s3;"
WIDE = "v_lshlrev_b32 v2, 4, v0;"
LOAD = "global_load_dwordx4 v[4:7], v2, s[10:11];"


def estimate(body, arch="gfx950", grid=1, block=256, cus=None, table=None, **descriptor):
    code = emulator.assemble(assembly.source(body, arch, **descriptor), arch)
    first, second = (np.broadcast_to(np.uint8(0), 1 << 36) for _ in range(2))
    return emulator.estimate(
        code, grid, block, [first if table is None else table, second], cus=cus
    )


def loop(body, trips, counter="s20"):
    """`trips` is a number or a register."""
    label = f"loop_{counter}"
    return (
        f"s_mov_b32 {counter}, 0; {label}:; {body}; s_add_u32 {counter}, {counter}, 1;"
        f"s_cmp_lg_u32 {counter}, {trips}; s_cbranch_scc1 {label};"
    )


def cycles(result, *causes):
    """Of a busy CU."""
    parts = result.breakdown
    running = result.microseconds - parts["launch"]
    time = sum(parts[cause] for cause in causes) * running / (running - parts["idle"])
    return 1000 * result.clock_ghz * (time if causes else running)


@pytest.mark.parametrize("trips", [1, 3, 4, 5, 6, 1000, 2**31 - 1])
def test_skipped_trips_are_counted_exactly(trips):
    assert cycles(estimate(loop(MULTIPLY * 4, trips)), "matrix") == pytest.approx(64 * trips)


def test_nested_loops_multiply():
    nest = loop(loop(MULTIPLY, 700), 90_000, "s21")
    assert cycles(estimate(nest), "matrix") == pytest.approx(16 * 700 * 90_000)


@pytest.mark.parametrize(
    "body",
    [
        f"s_mov_b32 s3, 99999; top:; {MULTIPLY} s_sub_u32 s3, s3, 1; s_cbranch_scc0 top",
        f"v_mov_b32 v2, 0; top:; {MULTIPLY} v_add_u32 v2, 3, v2;"
        "v_cmp_gt_u32 vcc, 300000, v2; s_cbranch_vccnz top",
        "s_mov_b32 s3, 0;"
        + loop(
            f"{MULTIPLY} s_add_u32 s3, s3, 1; s_cmp_eq_u32 s3, 7; s_cselect_b32 s3, 0, s3", 100000
        ),
    ],
    ids=["to a borrow", "in a vector register", "beside a ring"],
)
def test_other_ways_to_count(body):
    assert cycles(estimate(body), "matrix") == pytest.approx(16 * 100_000)


def test_an_endless_loop_is_refused():
    with pytest.raises(Error, match="endless"):
        estimate("top:; s_branch top")


@pytest.mark.parametrize(
    "ending", ["s_cbranch_scc1 top", "s_cbranch_scc0 out; s_branch top; out:"], ids=["back", "out"]
)
def test_a_spin_wait_ends(ending):
    poll = "top:; s_load_dword s3, s[8:9], 0 glc; s_waitcnt lgkmcnt(0); s_cmp_eq_u32 s3, 0;"
    assert 0 < estimate(poll + ending).microseconds - estimate("").microseconds < 3


def test_a_second_wave_fills_the_matrix_pipe():
    body = loop("ds_read_b32 v3, v1; s_waitcnt lgkmcnt(0);" + MULTIPLY * 8, 1000)
    one, two = (estimate(body, block=block, lds=4096) for block in (256, 512))
    assert cycles(one, "matrix") / cycles(one) < 0.7
    assert cycles(two, "matrix") / cycles(two) > 0.95


def test_barriers_that_are_half_a_step_apart_overlap_the_two_halves():
    body = loop("s_nop 15;" * 4 + "s_barrier;" + MULTIPLY * 16 + "s_barrier", 1000)
    late = "v_readfirstlane_b32 s3, v0; s_cmp_lt_u32 s3, 256; s_cbranch_scc1 go; s_barrier; go:;"
    together, in_turns = (cycles(estimate(text, block=512)) for text in (body, late + body))
    assert in_turns < 0.8 * together


def test_bank_conflicts_are_charged_to_their_instruction():
    body = "v_lshlrev_b32 v2, 7, v0;" + loop("ds_read_b32 v3, v2; ds_read_b32 v4, v1", 100)
    result = estimate(body, lds=32768)
    lost = {x.text: x.bank_conflict_cycles for x in result.instructions.values()}
    assert lost.pop("ds_read_b32 v3, v2") == pytest.approx(100 * 2 * 31)
    assert not any(lost.values())
    assert cycles(result, "lds") > 0.8 * cycles(result)


def test_counted_waits_hide_latency():
    drained, deep = (
        estimate(WIDE + loop(f"{LOAD} {NEXT} s_waitcnt vmcnt({n})", 1000)) for n in (0, 3)
    )
    assert cycles(drained) == pytest.approx(4 * cycles(deep), rel=0.02)
    assert "vmcnt(0)" in max(drained.instructions.values(), key=lambda x: x.stall_cycles).text


def test_a_busy_matrix_pipe_is_no_stall():
    result = estimate(loop(MULTIPLY * 8, 1000), block=512)
    assert cycles(result, "matrix") > 0.99 * cycles(result)
    assert not [x.text for x in result.instructions.values() if "mfma" in x.text]


def test_stalls_add_up_to_the_time_spent_waiting():
    body = f"{LOAD} {NEXT} ds_read_b32 v3, v1; s_waitcnt vmcnt(0) lgkmcnt(0); {MULTIPLY} s_barrier"
    result = estimate(WIDE + loop(body, 100), block=512, lds=4096)
    stalls = sum(x.stall_cycles for x in result.instructions.values())
    assert stalls == pytest.approx(cycles(result, "lds", "memory", "barriers"), rel=0.01)


def test_the_wait_at_the_end_belongs_to_the_unfinished_stores():
    seen, *last = (f"global_store_dword v1, v{n}, s[10:11]" for n in (2, 3, 4))
    result = estimate(f"{seen}; {last[0]}; s_waitcnt vmcnt(1); s_nop 15; {NEXT} {last[1]}")
    stalls = {x.text: x.stall_cycles for x in result.instructions.values()}
    assert stalls[last[0]] == stalls[last[1]] > 0
    assert not {seen, "s_endpgm"} & set(stalls)


def test_a_stream_runs_at_memory_speed():
    result = estimate(WIDE + OWN_MEMORY + loop((LOAD + NEXT) * 8, 1000), grid=256)
    size = 256 * 4096 * 8000
    assert result.memory_bytes == pytest.approx(size)
    speed = calibration("gfx950").parameters.memory_efficiency * 8e6
    assert result.microseconds == pytest.approx(size / speed, rel=0.05)


@pytest.mark.parametrize(
    ("arch", "cus", "best"), [("gfx950", 256, 6.95), ("gfx942", 304, 3.6), ("gfx942", 80, 3.53)]
)
def test_a_stream_that_is_not_kept_is_faster_but_beats_no_record(arch, cus, best):
    body = WIDE + OWN_MEMORY + loop((LOAD + NEXT) * 8, 1000)
    plain, streamed = (
        estimate(text, arch, cus, cus=cus) for text in (body, body.replace("11];", "11] nt;"))
    )
    assert streamed.microseconds <= plain.microseconds
    speed = streamed.memory_bytes / streamed.microseconds / 1e6
    assert (0.97 * best if cus > 80 else 0) < speed <= best


def test_waves_that_load_different_arrays_cannot_outrun_memory():
    first_wave_only = "v_cmp_gt_u32 vcc, 64, v0; v_cndmask_b32 v3, 0, v2, vcc;"
    common = "global_load_dwordx4 v[4:7], v3, s[8:9]; s_add_u32 s8, s8, 0x1000;"
    body = WIDE + first_wave_only + OWN_MEMORY + loop(common + (LOAD + NEXT) * 8, 1000)
    result = estimate(body, grid=256)
    speed = calibration("gfx950").parameters.memory_efficiency * 8e6
    assert result.memory_bytes / result.microseconds <= speed


def test_each_xcd_fetches_a_streamed_array_from_memory():
    body = WIDE + loop(LOAD + NEXT, 1000)
    code = emulator.assemble(assembly.source(body, "gfx950"), "gfx950")
    hinted = emulator.assemble(assembly.source(body.replace("11];", "11] nt;"), "gfx950"), "gfx950")
    arrays = [None, np.broadcast_to(np.uint8(0), 4096_000)]
    kept, streamed = (emulator.estimate(x, 256, 256, arrays).memory_bytes for x in (code, hinted))
    assert (kept, streamed) == (4096_000, 8 * 4096_000)


def test_a_crowded_cu_finds_the_lines_that_the_others_have_fetched():
    body = WIDE + loop((LOAD + NEXT) * 8, 1000)
    even, ragged, double = (estimate(body, grid=grid).microseconds for grid in (256, 264, 512))
    assert even < ragged < 0.8 * double


@pytest.mark.parametrize("operation", ["buffer_wbl2 sc1", "buffer_inv sc1"])
def test_operations_on_all_of_l2_queue_in_each_xcd(operation):
    few, many = (estimate(operation, grid=grid).microseconds for grid in (8, 256))
    assert many - few == pytest.approx(0.2 * 4 * (32 - 1), rel=0.02)


def test_an_invalidation_of_l1_alone_does_not_queue():
    few, many = (estimate("buffer_inv sc0", grid=grid).microseconds for grid in (8, 256))
    assert many == pytest.approx(few)


def test_a_device_scope_store_is_answered_from_beyond_l2():
    store = "global_store_dword v1, v0, s[10:11] {}; s_waitcnt vmcnt(0)"
    plain, coherent = (cycles(estimate(loop(store.format(x), 1000))) for x in ("", "sc1"))
    latency = 2.4 * calibration("gfx950").parameters.cache_latency_ns
    assert (coherent - plain) / 1000 == pytest.approx(latency - 300, rel=0.02)


@pytest.mark.parametrize(
    ("vector", "trip"),
    [
        ("v_add_f32 v2, v2, v2;" * 2, 16),
        ("v_add_f32 v2, v2, v2;" * 3, 20),
        ("v_exp_f32 v2, v2;" * 2, 24),
        ("v_pk_add_f32 v[2:3], v[2:3], v[2:3];" * 2, 24),
    ],
    ids=["hidden", "one too many", "transcendental", "packed"],
)
def test_what_fits_beside_a_matrix_instruction(vector, trip):
    body = loop((MULTIPLY + vector) * 64, 1000)
    assert cycles(estimate(body)) == pytest.approx(64_000 * trip, rel=0.02)


def test_packed_instructions_take_the_vector_pipe_from_other_waves():
    body = loop("v_pk_add_f32 v[2:3], v[2:3], v[2:3]; v_add_f32 v4, v4, v4;" * 64, 1000)
    assert cycles(estimate(body, block=512)) == pytest.approx(2 * 8 * 64_000, rel=0.02)


def test_workgroups_that_share_a_cu_drift_apart_over_the_rounds():
    body = "s_sleep 100; s_barrier;" + loop(MULTIPLY, 200)
    one, many = (cycles(estimate(body, grid=2 * n, lds=65536, cus=1)) for n in (1, 50))
    assert 2 * 16 * 200 < many / 50 < 0.9 * one


@pytest.mark.parametrize(
    ("arch", "cus", "shape", "operations", "best"),
    [
        ("gfx950", 256, "f32_16x16x32_bf16 v[8:11], v[12:15], v[16:19]", 16384, 1610),
        ("gfx950", 256, "f32_16x16x128_f8f6f4 v[8:11], v[12:19], v[20:27]", 65536, 3378),
        ("gfx942", 304, "f32_16x16x16_bf16 v[8:11], v[12:13], v[16:17]", 8192, 708),
        ("gfx942", 304, "f32_16x16x32_fp8_fp8 v[8:11], v[12:13], v[16:17]", 16384, 1273),
        ("gfx942", 80, "f32_16x16x16_bf16 v[8:11], v[12:13], v[16:17]", 8192, 187),
    ],
)
def test_no_kernel_multiplies_faster_than_the_record(arch, cus, shape, operations, best):
    result = estimate(loop(f"v_mfma_{shape}, v[8:11];" * 8, 100_000), arch, cus, cus=cus)
    teraflops = operations * 800_000 * 4 * cus / result.microseconds / 1e6
    assert 0.85 * best < teraflops <= 1.0001 * best
    assert result.clock_ghz <= hardware_of("cdna3" if arch == "gfx942" else "cdna4", cus).peak_ghz


SCALAR_LOOK_UP = "s_lshl_b32 s3, s2, 2; s_load_dword s3, s[8:9], s3; s_waitcnt lgkmcnt(0);"
VECTOR_LOOK_UP = (
    "v_lshlrev_b32 v2, 2, s2; global_load_dword v3, v2, s[8:9]; s_waitcnt vmcnt(0);"
    "v_readfirstlane_b32 s3, v3;"
)


@pytest.mark.parametrize("look_up", [SCALAR_LOOK_UP, VECTOR_LOOK_UP], ids=["scalar", "vector"])
def test_a_table_of_groups_gives_the_trips(look_up):
    rows = np.array([300, 7000, 20], np.int32)
    result = estimate(look_up + loop(MULTIPLY, "s3"), grid=3, table=rows)
    assert cycles(result, "matrix") == pytest.approx(16 * 7000)


def test_a_look_up_past_the_end_of_a_table_gives_zero():
    look_up = (
        "s_mov_b64 s[12:13], s[8:9]; s_mov_b32 s14, 0; s_mov_b32 s15, 0x20000;"
        "buffer_load_dword v3, v1, s[12:15], 0 offen; s_waitcnt vmcnt(0);"
        "v_readfirstlane_b32 s3, v3; s_add_u32 s3, s3, 700;"
    )
    result = estimate(look_up + loop(MULTIPLY, "s3"), table=np.int32([5]))
    assert cycles(result, "matrix") == pytest.approx(16 * 700)


def test_spare_workgroups_take_only_the_time_to_leave():
    body = f"{SCALAR_LOOK_UP} s_cmp_eq_u32 s3, 0; s_cbranch_scc1 done; {loop(MULTIPLY, 's3')}"
    body += "global_store_dword v1, v8, s[10:11]; done:"

    def with_spare(count):
        trips = np.repeat(np.int32([5000, 0]), [512, count])
        return estimate(body, grid=len(trips), table=trips, lds=160 * 1024)  # one for each CU

    none, some, more = map(with_spare, (0, 256, 2560))
    assert cycles(more, "matrix") == pytest.approx(2 * 16 * 5000)
    one_round = some.microseconds - none.microseconds
    assert 0.3 < one_round < 1
    assert more.microseconds - none.microseconds == pytest.approx(10 * one_round)


def test_a_search_of_a_table_is_followed_to_its_end():
    search = (
        "s_mov_b32 s3, 0; next:; s_load_dword s4, s[8:9], s3; s_add_u32 s3, s3, 4;"
        "s_waitcnt lgkmcnt(0); s_cmp_lt_u32 s4, 1000; s_cbranch_scc1 next;"
    )
    ends = np.array([*range(1, 21), 5000], np.int32)  # the first ones seem to count
    result = estimate(search + loop(MULTIPLY, "s3"), table=ends)
    assert cycles(result, "matrix") == pytest.approx(16 * 4 * 21)


def test_a_table_of_pages_gives_the_addresses():
    gather = VECTOR_LOOK_UP + "s_lshl_b32 s3, s3, 12; s_add_u32 s10, s10, s3;" + WIDE + LOAD
    apart, shared = (
        estimate(gather, grid=256, table=pages.astype(np.int32)).fabric_bytes
        for pages in (np.arange(256), np.zeros(256))
    )
    assert apart - shared == pytest.approx((256 - 8) * 4096)


def test_workgroups_of_an_xcd_share_their_misses():
    result = estimate(WIDE + loop(LOAD + NEXT, 1000), grid=256)
    assert (result.l2_bytes, result.fabric_bytes) == (256 * 4096_000, 8 * 4096_000)


def test_half_used_lines_cost_whole_ones():
    apart = "v_lshlrev_b32 v2, 5, v0;"
    dense, sparse = (estimate(start + loop(LOAD + NEXT, 1000)) for start in (WIDE, apart))
    assert sparse.l2_bytes == 2 * dense.l2_bytes
    assert sparse.microseconds > 1.5 * dense.microseconds


@pytest.mark.parametrize(("records", "fetched"), [(0, 0), (1024, 1024), (1 << 20, 4096)])
def test_lanes_out_of_range_fetch_nothing(records, fetched):
    descriptor = f"s_mov_b32 s10, {records}; s_mov_b32 s11, 0x20000;"
    load = "buffer_load_dwordx4 v[4:7], v2, s[8:11], 0 offen"
    assert estimate(WIDE + descriptor + load).memory_bytes == fetched


def test_a_ragged_last_round_leaves_cus_idle():
    body = loop(MULTIPLY, 100_000)
    full, ragged = (estimate(body, grid=grid, lds=100_000, cus=8) for grid in (8, 9))
    assert (full.workgroups_per_cu, full.breakdown["idle"]) == (1, 0)
    assert cycles(ragged) == pytest.approx(2 * cycles(full), rel=1e-4)
    assert ragged.breakdown["idle"] == pytest.approx(ragged.microseconds * 7 / 16, rel=0.01)


def test_the_longest_workgroup_sets_the_time():
    body = "s_add_u32 s3, s2, 1; s_mul_i32 s3, s3, 1000;" + loop(MULTIPLY, "s3")
    assert cycles(estimate(body, grid=10), "matrix") == pytest.approx(16 * 10_000)


def test_the_last_arriver_is_on_the_critical_path():
    arrive = (
        "v_mov_b32 v2, 7; global_atomic_inc v3, v1, v2, s[8:9] sc0; s_waitcnt vmcnt(0);"
        "v_readfirstlane_b32 s3, v3; s_cmp_eq_u32 s3, 7; s_cbranch_scc0 out;"
    )
    result = estimate(arrive + loop(MULTIPLY, 500) + "out:", grid=8)
    assert cycles(result, "matrix") == pytest.approx(16 * 500)


def test_the_clock_falls_under_matrix_load():
    one, everyone = (estimate(loop(MULTIPLY * 8, 10_000), grid=grid) for grid in (1, 256))
    assert one.clock_ghz == pytest.approx(2.4, rel=0.01)
    assert 1.3 < everyone.clock_ghz < 2


def test_registers_and_lds_limit_occupancy():
    assert estimate("", vgprs=128).workgroups_per_cu == 4
    assert estimate("", lds=65536).workgroups_per_cu == 2


@pytest.mark.parametrize("arch", ["gfx908", "gfx90a", "gfx1012", "gfx1030", "gfx1100", "gfx1201"])
def test_chips_without_measurements_are_marked(arch):
    result = estimate(loop("v_mul_f32 v2, v2, v2", 1000), arch, grid=10_000)
    assert not result.calibrated and "uncalibrated" in str(result)
    assert result.microseconds == pytest.approx(sum(result.breakdown.values()))
    assert result.breakdown["issue"] > 10


def test_only_measured_types_are_calibrated():
    assert estimate(MULTIPLY).calibrated
    assert not estimate("v_mfma_f32_16x16x4_f32 v[8:11], v12, v13, v[8:11]").calibrated
    on_gfx942 = "v_mfma_f32_16x16x16_f16 v[8:11], v[12:13], v[16:17], v[8:11]"
    assert not estimate(on_gfx942, "gfx942").calibrated


def test_there_are_at_most_fifteen_parameters():
    assert len(Parameters._fields) <= 15


def test_arrays_are_left_alone():
    code = emulator.assemble(assembly.source("global_store_dword v1, v0, s[8:9]"), "gfx942")
    array = np.zeros(64, np.uint32)
    assert emulator.estimate(code, 1, 64, [array, None]).memory_bytes == 256
    assert not array.any()


def test_an_empty_grid_takes_no_time():
    assert estimate("", grid=0).microseconds == 0


@pytest.mark.parametrize("cus", [0, -1, 1.5, "8", 10**9])
def test_a_bad_cu_count_is_refused(cus):
    with pytest.raises(Error, match="cus must be"):
        estimate("", cus=cus)
