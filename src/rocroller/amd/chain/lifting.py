"""Keeps small f16 weights from a matrix instruction that flushes denormal inputs.

Thousands of weights just under the least normal f16 can add up to as much as the largest. So on
such a chip they are lifted by a power of two, and the accumulator is lowered again after the loop.
"""

from __future__ import annotations

from collections.abc import Iterable

from rocroller.amd.chain.geometry import ChainGeometry
from rocroller.amd.packing import unpacked
from rocroller.amd.wave import Registers, Wave
from rocroller.command import node
from rocroller.command.codes import f32_bits
from rocroller.dtypes import f16, f32
from rocroller.program.chains import Link

_LIFT = 2.0**14  # so a weight under 4 stays finite


def lifted(geometry: ChainGeometry, link: Link) -> Link:
    if not _is_lifted(geometry):
        return link
    product = node.node("mul", f32, (link.weights.args[0], node.constant(_LIFT, f32)))
    return link._replace(weights=node.convert(product, f16))


def lower_again(wave: Wave, geometry: ChainGeometry, accumulators: Iterable[Registers]) -> None:
    for registers in accumulators if _is_lifted(geometry) else ():
        sums = unpacked(f32, registers)
        wave.compute("mul", f32, sums, [f32_bits(1 / _LIFT)] * len(sums), into=sums)


def _is_lifted(geometry: ChainGeometry) -> bool:
    return geometry.chain.dtype is f16 and "flushes_16_bit_operands" in geometry.target.traits
