"""Where a plan's TensorStorages lie, and for how long.

Those that only our kernels see, and whose sizes are fixed, share one block: the *arena*. So a call
asks PyTorch's allocator for little, and its kernels mostly meet the addresses that they met before.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from rocroller.torch.compiler.steps import GraphPlan, TorchStep, views_in
from rocroller.torch.compiler.values import TensorStorage

ARENA, FIRST_INPUT = 0, 1  # slots
_LINE = 256  # bytes


class Residence(NamedTuple):
    """Which of a call's tensors holds a TensorStorage, and at how many bytes from its start."""

    number: int
    offset: int = 0


class MemoryPlan:
    """
    Attributes:
        made: For each step, the TensorStorages that need a new tensor before it.
        dropped: For each step, the slots whose tensors are not needed after it.
    """

    def __init__(self, plan: GraphPlan) -> None:
        given = enumerate(plan.inputs, FIRST_INPUT)
        self.slots = {x: Residence(number) for number, x in given if isinstance(x, TensorStorage)}
        self.count, self.arena_bytes = FIRST_INPUT + len(plan.inputs), 0
        self.made: dict[int, list[TensorStorage]] = defaultdict(list)
        self.dropped: dict[int, list[int]] = defaultdict(list)
        for constant in plan.constants:
            self._add_slot(constant)
        first, last = dict[TensorStorage, int](), dict[TensorStorage, int]()
        seen = {view.storage for view in views_in(plan.outputs)}
        returned, of_pytorch = set(seen), set[TensorStorage | None]()
        for number, step in enumerate(plan.steps):
            for each in step.storages:
                first.setdefault(each, number)
                last[each] = number
            if isinstance(step, TorchStep):
                seen.update(step.storages)
                of_pytorch.update(step.results)
        for view in views_in(plan.outputs):  # one with no elements is in no step
            first.setdefault(view.storage, len(plan.steps))
        living: dict[TensorStorage, range] = {}
        for each, start in first.items():
            if each not in self.slots and each not in seen and isinstance(each.bytes, int):
                living = {other: place for other, place in living.items() if last[other] >= start}
                living[each] = self._place(each, list(living.values()))
                continue
            if each not in self.slots:
                self._add_slot(each)
                if each not in of_pytorch:
                    self.made[start].append(each)
            if each not in returned:
                self.dropped[last[each]].append(self.slots[each].number)

    def _add_slot(self, storage: TensorStorage) -> None:
        self.slots[storage] = Residence(self.count)
        self.count += 1

    def _place(self, storage: TensorStorage, taken: list[range]) -> range:
        """In the arena's first gap that is long enough."""
        start, length = 0, storage.bytes + -storage.bytes % _LINE
        for other in sorted(taken, key=lambda each: each.start):
            if start + length <= other.start:
                break
            start = max(start, other.stop)
        self.slots[storage] = Residence(ARENA, start)
        self.arena_bytes = max(self.arena_bytes, start + length)
        return range(start, start + length)
