"""The register interlocks that a gfx1250 kernel can turn off, and must then replace with waits.

In expert scheduling mode, memory instructions and vector instructions do not wait for each other:
`s_wait_alu` does, with `va_vdst` and `vm_vsrc`. In multi-group replay mode, an access that faults
reads its registers again, so they must last until `s_wait_xcnt` says that it cannot. The rules are
those by which LLVM places these waits.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from rocroller.emulator.isa.chips import Chip
from rocroller.emulator.isa.decode import Operation, Steps, Unit
from rocroller.emulator.isa.operations import FLOW, hardware_field
from rocroller.emulator.isa.registers import ALL_VECTORS, name_of
from rocroller.emulator.sanitizers.dependencies import Found, alu_waits
from rocroller.emulator.sanitizers.hazard_rules import is_transcendental
from rocroller.emulator.sanitizers.waits import counted_as

_EXPERT_FIELD, _EXPERT, _MULTI_GROUP = 3, 2, 1 << 25  # in SCHED_MODE, and in MODE
_LARGEST_COUNT = 63
_MOST_RESULTS = 14  # va_vdst counts no further, and a result with so many behind it is there
# Instructions of one pipe finish in order, and a wait counts all its pipes together.
_PIPES = {
    "va_vdst": ("matrix", "transcendental", "double", "vector"),
    "vm_vsrc": ("ds", "global", "buffer"),
}
_MEMORY_PIPES = {"ds": "ds", "buffer": "buffer", "tensor": "buffer"}  # by prefix; else "global"
_ENDS_REPLAY = ("s_setreg", "s_getreg", "s_sendmsg", "s_set_vgpr_msb", "s_cluster", *FLOW)


class _Hold(NamedTuple):
    """An instruction's hold on registers, and its turn in each queue whose wait ends that."""

    address: int
    registers: int
    turns: tuple[tuple[str, int], ...]


class _Holds:
    def __init__(self, earlier: Iterable[_Hold]) -> None:
        self._holds, self._issued = list(earlier), Counter[str]()
        self._registers = -1  # at least those that are held

    def add(self, address: int, registers: int, *queues: str) -> None:
        self._issued.update(queues)
        if registers:
            turns = tuple((queue, self._issued[queue]) for queue in queues)
            self._holds.append(_Hold(address, registers, turns))
            self._registers |= registers

    def wait(self, counts: dict[str, int]) -> list[_Hold]:
        """End the holds that have so many later turns behind them, and give those."""
        last = {queue: self._issued[queue] - count for queue, count in counts.items()}
        ended: list[_Hold] = []
        left: list[_Hold] = []
        for hold in self._holds:
            is_over = any(queue in last and turn <= last[queue] for queue, turn in hold.turns)
            (ended if is_over else left).append(hold)
        self._keep(left)
        return ended

    def catch_up(self, ended: list[_Hold], queue: str) -> None:
        """What came before an ended hold in `queue` has ended too."""
        if turns := [turn for hold in ended for name, turn in hold.turns if name == queue]:
            self.wait({queue: self._issued[queue] - max(turns)})

    def on(self, registers: int) -> list[_Hold]:
        if not registers & self._registers:
            return []
        return [hold for hold in self._holds if hold.registers & registers]

    def release(self, registers: int) -> None:
        self._keep([hold for hold in self._holds if not hold.registers & registers])

    def supersede(self, registers: int) -> None:
        """Take `registers` out of the holds, which keep their others."""
        if registers & self._registers:
            rest = (hold._replace(registers=hold.registers & ~registers) for hold in self._holds)
            self._keep([hold for hold in rest if hold.registers])

    def clear(self) -> None:
        self._keep([])

    def _keep(self, holds: list[_Hold]) -> None:
        self._holds, self._registers = holds, 0
        for hold in holds:
            self._registers |= hold.registers

    def frozen(self) -> tuple[_Hold, ...]:
        """With turns counted back from now, and only each register's last hold, so loops settle."""
        kept, later = [], dict[tuple[str, ...], int]()
        for address, registers, turns in reversed(self._holds):
            queues = tuple(queue for queue, _ in turns)
            if own := registers & ~later.get(queues, 0):
                ages = ((q, max(turn - self._issued[q], -_LARGEST_COUNT)) for q, turn in turns)
                kept.append(_Hold(address, own, tuple(ages)))
                later[queues] = later.get(queues, 0) | own
        return tuple(reversed(kept))


def _vector_pipe(operation: Operation) -> str:
    if operation.matrix and operation.matrix.a != "f32":
        return "matrix"
    if is_transcendental(operation):
        return "transcendental"
    return "double" if "f64" in operation.instruction.name else "vector"


class _Interlocks:
    def __init__(self, chip: Chip, state: Any) -> None:
        self._chip = chip
        is_expert, replays_groups, *holds = state or (False, False, (), (), ())
        self._is_expert: bool = is_expert
        self._replays_groups: bool = replays_groups
        self._results, self._sources, self._replayed = map(_Holds, holds)

    def frozen(self) -> Any:
        holds = (each.frozen() for each in (self._results, self._sources, self._replayed))
        return self._is_expert, self._replays_groups, *holds

    def step(self, address: int, operation: Operation) -> Iterator[tuple[int, int, str]]:
        self._wait(operation)
        for holds, registers, verb, counter in self._uses(operation):
            for hold in holds.on(registers)[-1:]:
                register = name_of(hold.registers & registers, self._chip.vgprs)
                message = f"{verb} {register} after {{other}} with no wait for {counter}"
                yield address, hold.address, message
                holds.release(registers)  # so that one missing wait is one finding
        if self._is_expert:
            self._hold_for_expert(address, operation)
        if self._replays_groups:
            self._hold_for_replay(address, operation)
        if operation.instruction.name == "s_setreg_imm32_b32":
            self._set_mode(operation)

    def _wait(self, operation: Operation) -> None:
        name, operands = operation.instruction.name, operation.instruction.operands
        if operation.waits:
            self._sources.wait(operation.waits)
            in_order = {c: n for c, n in operation.waits.items() if c != "kmcnt" or not n}
            self._replayed.catch_up(self._replayed.wait(in_order), "xcnt")
        if name == "s_wait_xcnt":
            count = int(operands[0].value)
            self._replayed.wait({"xcnt": count} if count else {"xcnt": 0, "kmcnt": 0})
        elif name.startswith(_ENDS_REPLAY):
            self._replayed.clear()
        counts = dict.fromkeys(_PIPES, 0) if name == "s_wait_idle" else alu_waits(operation)
        for counter, holds in (("va_vdst", self._results), ("vm_vsrc", self._sources)):
            if counter in counts:
                holds.wait(dict.fromkeys(_PIPES[counter], counts[counter]))

    def _uses(self, operation: Operation) -> Iterator[tuple[_Holds, int, str, str]]:
        unit = operation.unit
        if unit in (Unit.VECTOR_MEMORY, Unit.LDS):
            yield self._results, operation.touches, "uses", "va_vdst"
        yield self._sources, operation.writes, "overwrites", "vm_vsrc"
        # The hardware translates vector accesses in order, and waits between the two kinds.
        if unit is Unit.VECTOR_MEMORY and operation.access and operation.access.queue != "tensor":
            self._replayed.wait({"kmcnt": 0})
            self._replayed.catch_up(self._replayed.on(operation.writes), "xcnt")
        elif unit is Unit.SCALAR_MEMORY:
            self._replayed.wait({"xcnt": 0})
        yield self._replayed, operation.writes, "overwrites", "xcnt"

    def _counters(self, operation: Operation) -> list[str]:
        return [self._chip.counters[kind] for kind in counted_as(operation)]

    def _hold_for_expert(self, address: int, operation: Operation) -> None:
        if operation.unit in (Unit.VECTOR, Unit.MATRIX):
            pipe, results = _vector_pipe(operation), operation.writes & ALL_VECTORS
            if operation.instruction.name.startswith("v_wmma_scale"):  # its prefix counts too
                self._results.add(address, 0, pipe, "any")
            if pipe == "matrix" and results.bit_count() >= 8:  # it finishes after all before it
                self._results.add(address, 0, *(each for each in _PIPES["va_vdst"] if each != pipe))
            # Vector instructions write a register in order, whatever their pipes.
            self._results.supersede(results & ~operation.keeps)
            self._results.add(address, results, pipe, "any")
            self._results.wait({"any": _MOST_RESULTS})
        elif operation.unit in (Unit.VECTOR_MEMORY, Unit.LDS):
            pipe = _MEMORY_PIPES.get(operation.instruction.name.partition("_")[0], "global")
            self._sources.add(
                address, operation.reads & ALL_VECTORS, pipe, *self._counters(operation)
            )

    def _hold_for_replay(self, address: int, operation: Operation) -> None:
        """Tensor instructions and loads to LDS hold nothing: Triton reuses their registers."""
        if operation.unit is Unit.SCALAR_MEMORY:
            self._replayed.add(address, operation.reads, "kmcnt")
        elif operation.unit is Unit.VECTOR_MEMORY and "tensor" not in counted_as(operation):
            held = 0 if "async load" in counted_as(operation) else operation.reads
            self._replayed.add(address, held, "xcnt", *self._counters(operation))

    def _set_mode(self, operation: Operation) -> None:
        register, shift, bits = hardware_field(operation.instruction)
        value = int(operation.instruction.operands[0].value) << shift
        if register == "SCHED_MODE" and bits & _EXPERT_FIELD:
            self._is_expert = value & _EXPERT_FIELD == _EXPERT
            if not self._is_expert:
                self._results.clear()
                self._sources.clear()
        elif register == "MODE" and bits & _MULTI_GROUP:
            self._replays_groups = bool(value & _MULTI_GROUP)


def find(steps: Steps, chip: Chip, state: Any) -> tuple[Found, Any]:
    if not chip.is_gfx125x:
        return [], None
    interlocks = _Interlocks(chip, state)
    found = [each for address, operation in steps for each in interlocks.step(address, operation)]
    return found, interlocks.frozen()
