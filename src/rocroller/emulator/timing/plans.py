"""A block of code, prepared for tracing and for replay.

The tracer has no array data but tables. A register that depends on any other is marked as *data*,
and whatever reads one is left out. What remains is the arithmetic of addresses and branches.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from functools import lru_cache

import numpy as np

from rocroller.emulator.isa import registers
from rocroller.emulator.isa.accesses import cache_controls
from rocroller.emulator.isa.chips import Chip
from rocroller.emulator.isa.decode import DecodedOperand, Operation, Unit
from rocroller.emulator.isa.operands import reader
from rocroller.emulator.isa.operations import BRANCHES, CACHE_OPERATIONS, RELATIVE_MOVES
from rocroller.emulator.isa.registers import EXEC_BITS, Array, RegisterFile
from rocroller.emulator.program import Block
from rocroller.emulator.sanitizers.waits import counted_as
from rocroller.emulator.timing.hardware import HARDWARE


class Pipe(IntEnum):
    SCALAR = 0
    VECTOR = 1
    MATRIX = 2
    LDS = 3
    LOAD = 4
    STORE = 5
    ATOMIC = 6
    SCALAR_MEMORY = 7
    WHOLE_L2 = 8  # a write-back or an invalidation
    WAIT = 9
    BARRIER = 10
    PACKED = 11  # vector instructions that cannot run beside a matrix instruction


class Policy(IntEnum):
    """How an access to global memory treats the caches."""

    PLAIN = 0
    STREAMING = 1  # its lines are not kept
    COHERENT = 2  # it passes the caches that are not common to the device


# `issue` holds the wave, and includes the scalar instructions that follow. `busy` holds a pipe.
# `count` is how many operations of `counter` may be unfinished for the wave to go on.
EVENT = np.dtype(
    [
        *[(name, np.int64) for name in ("kind", "address", "counter", "count", "policy")],
        *[(name, np.float64) for name in ("issue", "busy")],
    ]
)
NO_COUNTER = -1
_VECTOR_KINDS = (Pipe.VECTOR, Pipe.PACKED)
_LONGEST_VECTOR_RUN = 32  # cycles of vector instructions that make one event
_TRANSCENDENTAL = re.compile(r"v_(exp|log|rcp|rsq|sqrt|sin|cos)")
_QUARTER_RATE = re.compile(r"v_(mul_lo_u32|mul_hi_[ui]32$|mad_[ui]64)")
_PACKED = re.compile(r"v_(pk_\w+_[fb]32$|dot)")  # these are among LLVM's isNeverCoissue
_STREAMING = {"nt", "slc", "TH_LOAD_NT", "TH_STORE_NT"}
_COMPARES = re.compile(r"s_cmpk?_|v_cmpx?_(?!class)|s_m(in|ax)_")
_ACCUMULATORS = registers.vectors(registers.FIRST_ACCUMULATOR, 256)
_SCC = registers.scalars(registers.SCC)


@dataclass(slots=True, eq=False)
class TracedOperation:
    """An operation that the tracer needs. `event` is its row among the block's events."""

    address: int
    operation: Operation
    event: int
    has_address: bool = True  # false if that depends on data
    margin: Callable[[RegisterFile], Array] | None = None  # a comparison's one side less the other
    decides: bool = False  # the block's branch


@dataclass(slots=True, eq=False)
class Plan:
    block: Block
    steps: list[TracedOperation] = field(default_factory=list)
    data: int = 0  # the registers that hold data afterwards
    touches: int = 0
    writes: int = 0
    branches_on_data: bool = False


def is_arrival(operation: Operation) -> bool:
    """A wrapping increment that returns the count: how workgroups find which of them is last."""
    return bool(operation.writes) and "atomic_inc" in operation.instruction.name


@lru_cache(maxsize=4096)
def plan_of(block: Block, data: int, chip: Chip, table_readers: frozenset[int]) -> Plan:
    """What to run of `block` when the registers in `data` hold data."""
    plan, rows = Plan(block), events_of(block, chip)[1]
    unsure = 0  # EXEC, once data would have changed it; it then keeps the lanes that it has
    for (address, operation), row in zip(block.steps, rows, strict=True):
        is_known = not (operation.reads | operation.keeps) & data
        if access := operation.access:
            has_address = not access.address_bits & data
            plan.steps.append(TracedOperation(address, operation, row, has_address))
            plan.touches |= access.address_bits
            is_argument = operation.unit is Unit.SCALAR_MEMORY and not access.is_coherent
            is_known &= is_argument or is_arrival(operation) or address in table_readers
        elif operation.run:
            is_sum = operation.writes & _ACCUMULATORS and not chip.is_gfx125x
            clears_sum = is_sum and not operation.reads & ~EXEC_BITS
            is_known &= operation.unit is not Unit.MATRIX and not clears_sum
            if is_known:
                plan.steps.append(
                    TracedOperation(address, operation, row, margin=_margin(operation))
                )
        if is_known and (operation.writes or operation is block.steps[-1][1]):
            plan.touches |= operation.touches
            plan.writes |= operation.writes
        data = data & ~operation.writes if is_known else data | operation.writes & ~EXEC_BITS
        unsure |= 0 if is_known else operation.writes & EXEC_BITS
        if operation.instruction.name in RELATIVE_MOVES:
            data |= operation.instruction.operands[0].bits
    plan.data, plan.branches_on_data = data, bool(block.steps[-1][1].reads & (data | unsure))
    _mark_decision(plan)
    return plan


def _margin(operation: Operation) -> Callable[[RegisterFile], Array] | None:
    if not _COMPARES.match(operation.instruction.name):
        return None
    left, right = (_low_word(each) for each in operation.instruction.operands[-2:])
    return lambda r: left(r) - right(r)


def _low_word(operand: DecodedOperand) -> Callable[[RegisterFile], Array]:
    return reader(DecodedOperand(operand.file, operand.first, value=operand.value))


def _mark_decision(plan: Plan) -> None:
    branch = plan.block.steps[-1][1]
    if branch.instruction.name not in BRANCHES:
        return
    tested = branch.reads
    for step in reversed(plan.steps):
        operation = step.operation
        if not operation.writes & tested or operation.access:
            continue
        if tested == _SCC and operation.instruction.name.startswith(("s_add", "s_sub")):
            step.margin = _low_word(operation.instruction.operands[0])  # it counts down to a carry
        if step.margin:
            step.decides = True
            return
        tested = operation.reads


@lru_cache(maxsize=4096)
def events_of(block: Block, chip: Chip) -> tuple[Array, list[int]]:
    """The block's events, and the row of each instruction's."""
    hardware, counters = HARDWARE[chip.family], list(chip.counter_limits)
    events: list[list[float]] = []
    rows = []
    for address, operation in block.steps:
        kind, busy = _kind_and_cycles(operation, chip)
        issue = max(hardware.issue_cycles, busy if kind in _VECTOR_KINDS else 0)
        name, operands = operation.instruction.name, operation.instruction.operands
        if name in ("s_nop", "s_sleep"):
            issue = (int(operands[0].value) + 1) * (64 if name == "s_sleep" else issue)
        elif name in ("s_delay_alu", "s_clause", "s_set_vgpr_msb"):
            issue = 0
        waits = dict.fromkeys(counters, 0) if name == "s_endpgm" else operation.waits
        last = events[-1] if events else None
        extends_run = last and last[0] == kind in _VECTOR_KINDS and last[-1] < _LONGEST_VECTOR_RUN
        if waits:
            events += [
                [Pipe.WAIT, address, counters.index(c), n, 0, 0, 0] for c, n in waits.items()
            ]
            events[-1][-2] = issue
        elif last and (kind is Pipe.SCALAR or extends_run):
            last[-2:] = last[-2] + issue, last[-1] + busy
        elif counter := chip.counters.get(_counted_as(operation)):
            room, policy = chip.counter_limits[counter] - 1, _policy(operation, chip)
            events.append([kind, address, counters.index(counter), room, policy, issue, busy])
        else:
            events.append([kind, address, NO_COUNTER, 0, 0, issue, busy])
        rows.append(len(events) - 1)
    return np.array(list(map(tuple, events)), EVENT), rows


def _counted_as(operation: Operation) -> str:
    if operation.access or operation.unit is Unit.LDS:
        return counted_as(operation)[0]
    return CACHE_OPERATIONS.get(operation.instruction.name, "")


def _controls(operation: Operation) -> set[str]:
    return cache_controls(dict(operation.instruction.modifiers))


def _policy(operation: Operation, chip: Chip) -> Policy:
    if _controls(operation) & _STREAMING:
        return Policy.STREAMING
    is_coherent = operation.access and operation.access.is_coherent
    return Policy.COHERENT if is_coherent and not chip.l2_is_shared else Policy.PLAIN


def _kind_and_cycles(operation: Operation, chip: Chip) -> tuple[Pipe, float]:
    name, unit, hardware = operation.instruction.name, operation.unit, HARDWARE[chip.family]
    if operation.matrix:
        return Pipe.MATRIX, operation.matrix.cycles
    if unit is Unit.VECTOR:
        is_double = "f64" in name and chip.family not in ("cdna2", "cdna3", "cdna4")
        slowness = (2 if chip.generation == 9 else 16) if is_double else 1
        if _TRANSCENDENTAL.match(name):
            return Pipe.VECTOR, hardware.transcendental_cycles
        kind = Pipe.PACKED if _PACKED.match(name) else Pipe.VECTOR
        return kind, hardware.vector_cycles * (4 if _QUARTER_RATE.match(name) else slowness)
    if unit is Unit.LDS:
        return Pipe.LDS, chip.lanes // 32  # an access gets its own cycles from its addresses
    if unit is Unit.SCALAR_MEMORY:
        return Pipe.SCALAR_MEMORY, 0
    if access := operation.access:
        width = hardware.l1_bytes_per_cycle * hardware.cus_per_unit
        return Pipe[access.kind.upper()], chip.lanes * max(access.size, 4) / width
    if name in ("s_barrier", "s_barrier_wait"):
        return Pipe.BARRIER, 0
    reaches_l2 = name in ("buffer_wbl2", "buffer_invl2") or "sc1" in _controls(operation)
    return Pipe.WHOLE_L2 if reaches_l2 else Pipe.SCALAR, 0
