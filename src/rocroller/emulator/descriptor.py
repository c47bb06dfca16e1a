"""The bit fields of a kernel descriptor, as LLVM's AMDGPUUsage lays them out."""

from typing import NamedTuple

from rocroller.emulator.isa.chips import Chip
from rocroller.toolchain import KernelSymbol


class Fields(NamedTuple):
    """What the hardware sets up for a wave. Register counts are in the chip's blocks."""

    vgpr_blocks: int
    sgpr_blocks: int
    float_mode: int
    saturates_narrow: int
    is_wgp_mode: int
    has_private_offset: int
    user_sgprs: int
    workgroup_axes: int  # a bit for each axis whose position arrives in an SGPR
    has_workgroup_info: int
    workitem_axes: int
    first_accumulator: int
    is_wave32: int
    preloaded_words: int
    first_preloaded: int


def fields_of(kernel: KernelSymbol, chip: Chip) -> Fields:
    its = kernel.descriptor
    return Fields(
        vgpr_blocks=_bits(its.rsrc1, 0, 6) + 1,
        sgpr_blocks=_bits(its.rsrc1, 7, 3) + 1,  # in sixteens, as gfx9 hands them out
        float_mode=_bits(its.rsrc1, 12, 8),
        saturates_narrow=_bits(its.rsrc1, 26),
        is_wgp_mode=_bits(its.rsrc1, 29),
        has_private_offset=_bits(its.rsrc2, 0),
        user_sgprs=_bits(its.rsrc2, 1, 6 if chip.is_gfx125x else 5),
        workgroup_axes=_bits(its.rsrc2, 7, 3),
        has_workgroup_info=_bits(its.rsrc2, 10),
        workitem_axes=_bits(its.rsrc2, 11, 2) + 1,
        first_accumulator=4 * (_bits(its.rsrc3, 0, 6) + 1),
        is_wave32=_bits(its.properties, 10),
        preloaded_words=_bits(its.kernarg_preload, 0, 7),
        first_preloaded=_bits(its.kernarg_preload, 7, 9),
    )


def _bits(word: int, first: int, count: int = 1) -> int:
    return (word >> first) % (1 << count)
