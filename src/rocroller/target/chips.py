"""The chips. A new one of a known family is one more record."""

from dataclasses import replace

from rocroller.dtypes import bf8, bf8_fnuz, fp8, fp8_fnuz
from rocroller.target import matrix
from rocroller.target.record import Target

KIB, MIB = 2**10, 2**20

_GFX908 = Target(
    "gfx908",
    "cdna1",
    wave_size=64,
    lds_bytes=64 * KIB,
    compute_units=120,
    clock_mhz=1500,
    memory_gb_per_s=1230,
    l2_bytes=8 * MIB,
    simd_registers=256,
    accumulators="separate",
    lds_quad_groups=((0, 5), (1, 4), (2, 7), (3, 6)),
    direct_load_bytes=(4,),
    optional_features=("sramecc", "xnack"),
    instructions=matrix.CDNA1,
)
_GFX90A = replace(
    _GFX908,
    name="gfx90a",
    family="cdna2",
    compute_units=110,
    clock_mhz=1700,
    memory_gb_per_s=1600,
    simd_registers=512,
    accumulators="unified",
    traits=frozenset({"packed_f32", "flushes_16_bit_operands"}),
    instructions=matrix.CDNA2,
)
_GFX942 = replace(
    _GFX90A,
    name="gfx942",
    family="cdna3",
    compute_units=304,
    clock_mhz=2100,
    memory_gb_per_s=5300,
    l2_bytes=4 * MIB,
    xcds=8,
    traits=frozenset({"packed_f32"}),
    fp8_types=(fp8_fnuz, bf8_fnuz),
    instructions=matrix.CDNA3,
)
_GFX950 = replace(
    _GFX942,
    name="gfx950",
    family="cdna4",
    lds_bytes=160 * KIB,
    compute_units=256,
    clock_mhz=2400,
    memory_gb_per_s=8000,
    lds_banks=64,
    lds_quad_groups=((0, 3, 5, 6), (1, 2, 4, 7)),
    direct_load_bytes=(16, 4),
    transposing_read_bits=(16, 8, 6, 4),
    fp8_types=(fp8, bf8),
    traits=_GFX942.traits | {"pack_bf16", "pack_f16", "nan_minmax", "scaled_conversions"},
    instructions=matrix.CDNA4,
)
_GFX1012 = Target(
    "gfx1012",
    "rdna1",
    wave_size=32,
    lds_bytes=64 * KIB,
    compute_units=22,
    clock_mhz=1645,
    memory_gb_per_s=224,
    l2_bytes=2 * MIB,
    simds=2,
    simd_registers=1024,
    buffer_flags=0x31016000,
    # Unpublished, so swizzles suit both CDNA's groups and adjacent lanes.
    lds_quad_groups=(*_GFX908.lds_quad_groups, (0, 1), (2, 3), (4, 5), (6, 7)),
    optional_features=("xnack",),
    instructions=matrix.VECTOR,
)
_GFX1030 = replace(
    _GFX1012,
    name="gfx1030",
    family="rdna2",
    compute_units=80,
    clock_mhz=2250,
    memory_gb_per_s=512,
    l2_bytes=4 * MIB,
    optional_features=(),
)
_GFX1100 = replace(
    _GFX1030,
    name="gfx1100",
    family="rdna3",
    compute_units=96,
    clock_mhz=2500,
    memory_gb_per_s=960,
    l2_bytes=6 * MIB,
    simd_registers=1536,
    buffer_flags=0x31004000,
    instructions=matrix.RDNA3,
)
_GFX1201 = replace(
    _GFX1100,
    name="gfx1201",
    family="rdna4",
    compute_units=64,
    clock_mhz=2970,
    memory_gb_per_s=640,
    l2_bytes=8 * MIB,
    fp8_types=(fp8, bf8),
    instructions=matrix.RDNA4,
)
# Its units, clock and memory are the timing model's guesses; none was measured.
_GFX1250 = Target(
    "gfx1250",
    "gfx125x",
    wave_size=32,
    lds_bytes=320 * KIB,
    compute_units=256,
    clock_mhz=2400,
    memory_gb_per_s=19600,
    l2_bytes=24 * MIB,
    xcds=8,
    simd_registers=1024,
    vector_registers=1024,
    buffer_flags=0,
    lds_banks=64,
    transposing_read_bits=(16, 8, 6, 4),
    fp8_types=(fp8, bf8),
    traits=frozenset(
        {"pack_bf16", "pack_f16", "nan_minmax", "paired_transposes", "async_loads", "tensor_loads"}
    ),
    instructions=matrix.GFX125X,
)
_SM_90A = Target(
    "sm_90a",
    "hopper",
    wave_size=32,
    lds_bytes=227 * KIB,
    compute_units=132,
    clock_mhz=1980,
    memory_gb_per_s=3350,
    l2_bytes=50 * MIB,
    largest_cluster=8,
    fp8_types=(fp8, bf8),
)

CHIPS = {
    chip.name: chip
    for chip in (
        _GFX908,
        _GFX90A,
        _GFX942,
        _GFX950,
        _GFX1012,
        _GFX1030,
        _GFX1100,
        replace(
            _GFX1100,
            name="gfx1151",
            compute_units=40,
            clock_mhz=2900,
            memory_gb_per_s=256,
            l2_bytes=2 * MIB,
        ),
        replace(
            _GFX1201,
            name="gfx1200",
            compute_units=32,
            clock_mhz=3130,
            memory_gb_per_s=320,
            l2_bytes=4 * MIB,
        ),
        _GFX1201,
        _GFX1250,
        _SM_90A,
    )
}
