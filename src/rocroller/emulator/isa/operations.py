"""From an instruction's text to its Operation."""

import re
from collections.abc import Callable, Container
from functools import lru_cache
from typing import Any

import numpy as np

from rocroller.emulator.isa import (
    accesses,
    alu,
    lanes,
    matrix,
    registers,
    sparse,
    vector_conversions,
    wave_state,
)
from rocroller.emulator.isa.chips import Chip
from rocroller.emulator.isa.decode import Instruction, Modifiers, Operation, Unit, Unknown, decode
from rocroller.emulator.isa.operands import reader, writer
from rocroller.emulator.isa.registers import ALL_SCALARS, ALL_VECTORS, Array, RegisterFile
from rocroller.emulator.isa.vgpr_banks import in_banks

# What each conditional branch tests, and whether it jumps when that is zero.
BRANCHES = {
    f"s_cbranch_{name}": (first, jumps_on_zero)
    for first, names in (
        (registers.SCC, ("scc1", "scc0")),
        (registers.VCC, ("vccnz", "vccz")),
        (registers.EXEC, ("execnz", "execz")),
    )
    for jumps_on_zero, name in enumerate(names)
}
# Moves that add M0 to a register's number, and the operands whose number it is.
RELATIVE_MOVES = {
    f"{unit}_movrel{letters}_b{bits}": operands
    for unit, bits in (("v", 32), ("s", 32), ("s", 64))
    for letters, operands in (("s", (1,)), ("d", (0,)), ("sd", (0, 1)))
}
# The names that the instructions on a named barrier get here, and their verbs.
NAMED_BARRIER = {
    f"s_named_barrier_{verb}": verb for verb in ("init", "join", "leave", "signal", "wait")
}
# The machine carries these out itself, and they end a straight run of code.
FLOW = {
    *BRANCHES,
    *("s_branch", "s_endpgm", "s_trap", "s_getpc_b64", "s_setpc_b64", "s_swappc_b64"),
    *("s_barrier", "s_barrier_signal", "s_barrier_wait"),
    *("s_barrier_init", "s_barrier_join", "s_barrier_leave", *NAMED_BARRIER),
    *("s_set_gpr_idx_on", "s_set_gpr_idx_off", "s_set_gpr_idx_idx", "s_setvskip"),
    *RELATIVE_MOVES,
}
# Cache maintenance, and the kind of memory operation that each counts as.
CACHE_OPERATIONS = {
    **dict.fromkeys(["buffer_wbl2", "global_wb", "global_wbinv"], "store"),
    **dict.fromkeys(["buffer_inv", "buffer_invl2", "global_inv"], "load"),
    **dict.fromkeys(["buffer_wbinvl1", "buffer_wbinvl1_vol"], "load"),
    **dict.fromkeys(["s_dcache_inv", "s_dcache_inv_vol", "s_dcache_wb"], "scalar"),
    **dict.fromkeys(["buffer_gl0_inv", "buffer_gl1_inv", "s_gl1_inv"], ""),
}
# These change timing, and never a result.
_HINTS = {
    *("s_nop", "v_nop", "s_sleep", "s_wakeup", "s_setprio", "s_clause", "s_delay_alu"),
    *("s_wait_alu", "s_waitcnt_depctr", "s_inst_prefetch", "s_set_inst_prefetch_distance"),
    *("s_icache_inv", "s_ttracedata", "s_prefetch_inst", "s_prefetch_data"),
    *("s_prefetch_inst_pc_rel", "global_prefetch_b8", "flat_prefetch_b8", "s_setprio_inc_wg"),
    *("s_version", "s_set_vgpr_msb"),  # the decoder follows the second
}
_MEMORY = re.compile(
    r"ds_|buffer_|global_|flat_|scratch_|cluster_|tensor_|s_(buffer_)?(load|store|atomic)"
)
_MODE_FIELDS = {"s_round_mode": "MODE,0,4", "s_denorm_mode": "MODE,4,4"}
# Hardware registers under each name that a disassembler gives them.
_HARDWARE_REGISTERS = {
    **dict.fromkeys(["HW_REG_MODE", "HW_REG_WAVE_MODE"], "MODE"),
    **dict.fromkeys(["26", "HW_REG_WAVE_SCHED_MODE"], "SCHED_MODE"),
    **dict.fromkeys(["28", "HW_REG_IB_STS2"], "IB_STS2"),
}
_IN_A_CLUSTER = 1 << 6  # of IB_STS2. A lone workgroup counts as a cluster of one
_VGPR_BANKS = 0xFF << 12  # of gfx1250's MODE
_WORKGROUP_BARRIER, _CLUSTER_BARRIER = 0xFFFF, 0xFFFD


@lru_cache(maxsize=50_000)
def operation(text: str, chip: Chip, banks: int = 0) -> Operation:
    """The Operation for one line of disassembly, with its VGPRs in `banks`. Raises Unknown."""
    if " :: " in text:
        first, second = (in_banks(decode(half), banks) for half in text.split(" :: "))
        return alu.build_dual(first, second, text, chip)
    return build(in_banks(decode(text), banks), chip)


def build(instruction: Instruction, chip: Chip) -> Operation:
    name, modifiers = instruction.name, dict(instruction.modifiers)
    if name in _HINTS or name in CACHE_OPERATIONS or "MSG_DEALLOC_VGPRS" in modifiers.values():
        return Operation(instruction, Unit.VECTOR if name == "v_nop" else Unit.CONTROL)
    if name in FLOW:
        return _flow(instruction, chip)
    if name.startswith("s_wait"):
        return Operation(instruction, Unit.CONTROL, waits=_waits(instruction, chip))
    if state_read := wave_state.build(instruction):
        return state_read
    if name.startswith(("s_setreg", "s_getreg")) or name in _MODE_FIELDS:
        return _mode_access(instruction, chip)
    if name.startswith(("v_mfma", "v_wmma")):
        builder: Callable[[Instruction, Modifiers, Chip], Operation] = matrix.build
    elif name.startswith("v_smfmac"):
        builder = sparse.build
    elif vector_conversions.NAME.fullmatch(name):
        builder = vector_conversions.build
    elif name in lanes.LANE_MOVES:
        builder = lanes.build
    else:
        builder = accesses.build if _MEMORY.match(name) else alu.build
    built = builder(instruction, modifiers, chip)
    if modifiers:
        raise Unknown(f"its modifier {next(iter(modifiers))}")
    return built


def _flow(instruction: Instruction, chip: Chip) -> Operation:
    name, operands = instruction.name, instruction.operands
    writes = operands[0].bits if name in ("s_getpc_b64", "s_swappc_b64") else 0
    reads = operands[-1].bits if operands and name != "s_getpc_b64" else 0
    if name in BRANCHES:
        first, _ = BRANCHES[name]
        reads = registers.scalars(first, 1 if first == registers.SCC else chip.lanes // 32)
    if name in RELATIVE_MOVES:
        reads = registers.scalars(registers.M0)
    if name == "s_setvskip":
        reads |= operands[0].bits
    if name.startswith("s_barrier_"):
        barrier = None if reads or not operands else int(operands[0].value) & 0xFFFF
        if barrier == _CLUSTER_BARRIER:  # it only keeps workgroups in step, for multicast
            instruction = instruction._replace(name=name.replace("s_", "s_cluster_", 1))
        elif barrier != _WORKGROUP_BARRIER:
            if not chip.is_gfx125x:
                raise Unknown("a named barrier in it")
            instruction = instruction._replace(name=name.replace("s_", "s_named_", 1))
    return Operation(instruction, Unit.CONTROL, reads, writes)


def shifted(
    instruction: Instruction, positions: Container[int], offset: int, chip: Chip
) -> Operation:
    """`instruction` with `offset` added to the numbers of some of its registers."""
    file, operands = instruction.name[0], list(instruction.operands)
    for position, operand in enumerate(operands):
        if position in positions and operand.file == file:
            operands[position] = operand._replace(first=operand.first + offset)
            if operands[position].bits & ~(ALL_VECTORS if file == "v" else ALL_SCALARS):
                raise Unknown("an index past the last register in it")
    name = re.sub("movrel[sd]+", "mov", instruction.name)
    return build(instruction._replace(name=name, operands=tuple(operands)), chip)


def choices(flow: Operation, r: RegisterFile) -> Array:
    """For each wave, the value that decides what a flow instruction does: for a branch, whether."""
    name, operands = flow.instruction.name, flow.instruction.operands
    if name in BRANCHES:
        first, jumps_on_zero = BRANCHES[name]
        return r.s[first : first + flow.reads.bit_count(), :, 0].any(0) != jumps_on_zero
    if name in NAMED_BARRIER:
        value = reader(operands[0])(r)[:, 0] if operands else 0
        return np.broadcast_to(value, r.shape[:1])
    if name in ("s_setpc_b64", "s_swappc_b64", "s_set_gpr_idx_on", "s_set_gpr_idx_idx"):
        value = reader(operands[-1], "u64" if "pc" in name else "u32")(r)
        return np.broadcast_to(value[:, 0], r.shape[:1])
    if name == "s_setvskip":
        bits, position = (reader(operand, "u32")(r)[:, 0] for operand in operands)
        return np.broadcast_to(bits >> (position & 31) & 1, r.shape[:1])
    return r.s[registers.M0, :, 0] if name in RELATIVE_MOVES else np.zeros(1, int)


def _waits(instruction: Instruction, chip: Chip) -> dict[str, int]:
    counters = instruction.name.split("_")[2:]
    counts: dict[str, Any] = instruction.modifiers
    if counters == ["idle"]:
        counts = dict.fromkeys(chip.counter_limits, 0)
    elif counters:
        if any(operand.file for operand in instruction.operands):
            raise Unknown("a count from a register in it")
        count = int(instruction.operands[-1].value)
        fields = (count >> 8 & 63, count & 63) if len(counters) == 2 else (count,)
        counts = dict(zip(counters, fields, strict=True))
    return {name: count for name, count in counts.items() if name in chip.counter_limits}


def hardware_field(instruction: Instruction) -> tuple[str, int, int]:
    """The hardware register that an instruction reads or sets, and the first bit and the bits."""
    field = _MODE_FIELDS.get(instruction.name) or str(instruction.modifiers.get("hwreg"))
    register, *place = field.split(",")
    shift, width = map(int, place or (0, 32))
    return _HARDWARE_REGISTERS.get(register, register), shift, ((1 << width) - 1) << shift


def _mode_access(instruction: Instruction, chip: Chip) -> Operation:
    """Reading and writing MODE, the only hardware register that bears on results."""
    register, shift, bits = hardware_field(instruction)
    (operand,) = instruction.operands
    is_read = "getreg" in instruction.name
    if not is_read and ("FLAT_SCR" in register or (register == "SCHED_MODE" and chip.is_gfx125x)):
        return Operation(instruction, Unit.CONTROL)
    if register != "MODE" and not (register == "IB_STS2" and is_read and chip.is_gfx125x):
        raise Unknown("its hardware register")
    if chip.is_gfx125x and not is_read and bits & _VGPR_BANKS:
        raise Unknown("the choice of VGPR banks by it")
    read, write = reader(operand), writer(operand)

    def get(r: RegisterFile) -> None:
        value = r.mode if register == "MODE" else _IN_A_CLUSTER
        write(r, np.full((1, 1), (value & bits) >> shift), None)

    def put(r: RegisterFile) -> None:
        r.mode = r.mode & ~bits | int(read(r)[0, 0]) << shift & bits
        if r.mode & registers.ROUNDING:
            raise Unknown("the rounding mode set by it")

    if is_read:
        return Operation(instruction, Unit.SCALAR, writes=operand.bits, run=get)
    return Operation(instruction, Unit.SCALAR, reads=operand.bits, run=put)
