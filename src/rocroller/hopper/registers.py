"""How a workgroup's registers are shared out between its consumers and its producer."""

from __future__ import annotations

# Consumer warpgroups -> registers for each of their threads, and for the producer's.
REGISTERS = {1: (255, 0), 2: (232, 40), 3: (160, 32), 4: (112, 32)}
_REGISTERS_BESIDE_COPIES = REGISTERS | {3: (152, 56), 4: (104, 64)}  # that are asynchronous
SPARE_REGISTERS = 24  # for all but the sums


def even_registers(threads: int) -> int:
    """What each thread of a workgroup starts with."""
    return min(2**16 // threads // 8 * 8, 255)


def shared_out_registers(
    consumers: int, accumulators: float, beside_copies: bool
) -> tuple[int, int]:
    """For each thread of a consumer, and of a producer through whose registers no operand goes."""
    if beside_copies:
        return _REGISTERS_BESIDE_COPIES[consumers]
    return (240, 24) if consumers == 2 and accumulators > 160 else REGISTERS[consumers]


def room_for_sums(consumers: int, accumulators: float, beside_copies: bool) -> int:
    own, _ = shared_out_registers(min(consumers, max(REGISTERS)), accumulators, beside_copies)
    return own - SPARE_REGISTERS
