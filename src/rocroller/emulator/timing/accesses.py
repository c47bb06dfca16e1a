"""What accesses to global memory cost, at each stage from L1 to memory."""

import numpy as np

from rocroller.emulator.isa.registers import Array
from rocroller.emulator.timing.hardware import HARDWARE, KIB, LINE_BYTES, Parameters
from rocroller.emulator.timing.plans import Pipe
from rocroller.emulator.timing.workload import Workload

_L1_LATENCY, _LOOKUP_CYCLES = 120, 1  # the latter for each line that an access touches


class Accesses:
    """Each of `events` stands for `per_unit` accesses on its CU, and `per_chip` in all."""

    def __init__(
        self, events: dict[str, Array], work: Workload, per_unit: float, per_chip: float
    ) -> None:
        self._hardware = hardware = HARDWARE[work.family]
        self._is_load, self._is_atomic = (events["kind"] == x for x in (Pipe.LOAD, Pipe.ATOMIC))
        fabric, memory = np.ones((2, len(self._is_load)))
        for (array, writes), reuse in work.reuse.items():
            chosen = (events["array"] == array) & (self._is_load != writes)
            fabric[chosen], memory[chosen] = reuse

        lookups = events["lines"] * _LOOKUP_CYCLES / hardware.cus_per_unit
        self._l1_cycles = np.maximum(events["busy"], lookups) * per_unit
        self._megabytes = work.bytes_moved().memory / 1e6
        self._l2_lines = events["l2_lines"] * per_unit / hardware.cus_per_unit
        new_bytes = events["new_bytes"] * events["crowd"] * per_chip
        self._fabric_bytes, self._memory_bytes = new_bytes * fabric, new_bytes * memory
        self._is_new = self._is_load & (new_bytes > 0)
        # CUs that want a line at the same moment all wait for the one that fetches it.
        self._is_cold = np.minimum(1, hardware.xcds * memory / fabric)

    def costs(self, p: Parameters, ghz: float) -> Array:
        """Rows of cycles: in L1, at its port to L2, in memory, and of latency."""
        in_cache, in_memory = p.cache_latency_ns * ghz, p.memory_latency_ns * ghz
        # A timer that cycles through copies of small arrays still finds them in the last cache.
        is_cached = self._hardware.infinity_cache_bytes and self._megabytes
        cold = 1 / (1 + (p.warm_megabytes / self._megabytes) ** 4) if is_cached else 1
        far = in_cache + (in_memory - in_cache) * cold * self._is_cold
        near = np.where(self._l2_lines > 0, p.l2_latency_cycles, _L1_LATENCY)
        latency = np.where(self._is_atomic, in_cache, np.where(self._is_new, far, near))

        per_byte = np.maximum(1 / p.l2_bytes_per_cycle, latency / (KIB * p.kilobytes_in_flight))
        per_write = np.where(self._is_atomic, p.atomic_line_cycles, p.store_line_cycles)
        port = self._l2_lines * np.where(self._is_load, LINE_BYTES * per_byte, per_write)

        peak = 1000 * self._hardware.peak_terabytes_per_s / ghz  # bytes a cycle
        memory = np.maximum(
            self._fabric_bytes / (peak * p.fabric_bandwidth),
            self._memory_bytes / (peak * p.memory_efficiency),
        )
        return np.array([self._l1_cycles, port, memory, latency])
