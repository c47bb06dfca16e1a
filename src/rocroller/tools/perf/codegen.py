"""The stress test: made-up instructions through the assembly back end's passes."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator

from rocroller.amd.asm import text
from rocroller.amd.asm.allocate import allocate
from rocroller.amd.asm.hazards import insert_wait_states
from rocroller.amd.asm.isa import FAMILIES
from rocroller.amd.asm.mir import Inst, Kind, Tag, new
from rocroller.amd.asm.schedule import schedule
from rocroller.amd.asm.waits import insert_waits
from rocroller.contract import Contract
from rocroller.dtypes import f32
from rocroller.target import lookup

ARCH = "gfx942"
_BLOCK = 256  # instructions that the scheduler sees at once, as in a large main loop
_STREAMS = {"simple_mi": 1, "complex_mi_with_coop": 3}


def nanoseconds_per_instruction(workload: str, count: int) -> int:
    start = time.process_time_ns()
    assembly(workload, count)
    return (time.process_time_ns() - start) // count


def assembly(workload: str, count: int) -> str:
    target = lookup(ARCH)
    code = [*itertools.islice(_instructions(workload), count), Inst(Kind.SALU, "s_endpgm")]
    code.insert(-1, Inst(Kind.LABEL, ".Ldone"))
    code = schedule(code, "Cooperative")
    allocation = allocate(code)
    allocation.bind()
    code = insert_wait_states(insert_waits(code, FAMILIES[target.family]), target)
    contract = Contract("stress", (), (1, 1, 1), (target.wave_size, 1, 1), ())
    return text.assembly(code, allocation, contract, target, 0, workload)


def _instructions(workload: str) -> Iterator[Inst]:
    if workload not in _STREAMS:
        yield from (Inst(Kind.COMMENT, f"comment {number}") for number in itertools.count())
    streams = [_stream(f"stream {number}") for number in range(_STREAMS[workload])]
    for block in itertools.count():
        yield Inst(Kind.LABEL, f".Lblock{block}", detail=len(streams) > 1)
        for stream in streams:
            yield from itertools.islice(stream, _BLOCK // len(streams))


def _stream(name: str) -> Iterator[Inst]:
    """Matrix instructions, each fed by a vector instruction, so that each needs wait states."""
    target = lookup(ARCH)
    row = next(row for row in target.instructions if row.a is f32)
    x, y, mixed = (new("v") for _ in range(3))
    total, tag = new("v", row.size**2 // target.wave_size), Tag(name, 0)
    while True:
        yield Inst(Kind.VALU, "v_or_b32", (mixed, x, y), (mixed,), (x, y), tag=tag)
        uses = (x, mixed, total)
        yield Inst(Kind.MATRIX, row.mnemonic, (total, *uses), (total,), uses, "", row, tag)
