"""The registers, LDS and accesses that designs take, estimated from above with no code made."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from rocroller.amd.fit import KEPT_OFFSETS
from rocroller.command import Command, Tensor
from rocroller.target import MatrixInstruction, Target

SPARE_REGISTERS = 14
VGPRS = 256
SMALL_TILE = 2**14  # results
_NARROW_LOADS = 36
_LDS_OFFSET_REACH = 2**16

Table = dict[str, np.ndarray]  # a design to a row


class OperandPath(NamedTuple):
    """An operand or its scales."""

    field: str  # of a Solution
    tensor: Tensor
    axis: str
    bits: float  # for each element along k
    path: str  # if it passes through LDS

    @property
    def is_scale(self) -> bool:
        return self.bits < 1

    @property
    def across(self) -> bool:
        """Whether it is stored across k, so that reading it must transpose it."""
        return self.tensor.unit != "k"


class Resources:
    """Adds columns to a table of designs.

    They are `waves`, `results` (a lane's accumulators), `registers`, `lds`, `resident` (workgroups
    on a CU), `can_overlap`, `scale_tiles`, each stream's field (true if it passes through LDS) and
    its `_batch`, and for one K tile: `in_flight`, `lds_traffic` in bytes and a wave's `accesses`.
    """

    def __init__(
        self,
        t: Table,
        command: Command,
        target: Target,
        instruction: MatrixInstruction,
        given: Mapping[str, Any],
    ) -> None:
        self._t, self._command, self._target = t, command, target
        self._instruction, self._given = instruction, given
        lanes = target.wave_size
        t["waves"] = t["waves_m"] * t["waves_n"] * t["k_waves"]
        self._threads = t["waves"] * lanes
        self._k_steps = t["k"] / (t["k_waves"] * instruction.k)
        copies = self._copies = lanes // instruction.size if instruction.k_groups else 1
        self._lane_k = instruction.k * instruction.size * copies / lanes
        reads = np.maximum(self._k_steps * min(self._lane_k * instruction.a.bits / 128, 1), 1)
        ring = np.where((reads % 2 == 0) | (t["stages"] % 2 == 0), 2, np.maximum(reads, 2))
        self._reads, self._ring = reads, np.maximum(ring, 2 * np.minimum(t["lds_prefetch"], reads))
        zeros = np.zeros(len(reads))
        # Registers: those that live through the loop, hold fragments, and take narrow loads.
        self._carried = self._fragments = self._narrow = zeros
        t["lds"] = t["lds_traffic"] = t["accesses"] = zeros
        t["in_flight"], t["scale_tiles"] = zeros + 16, zeros + 1

    def add(self, stream: OperandPath) -> None:
        t, across = self._t, stream.across
        repeats = t[stream.axis] / (t[f"waves_{stream.axis}"] * self._instruction.size)
        words, batch = self._words(stream, repeats), self._batch(stream)
        in_lds = t[stream.field] = self._in_lds(stream, batch)
        batch = t[f"{stream.field}_batch"] = np.where(in_lds, batch, 1)
        t["scale_tiles"] = np.maximum(t["scale_tiles"], batch)

        size = t[stream.axis] * t["k"] * (stream.bits / 8)
        chunks, buffer = self._filling(stream, size)
        staged = (stream.path == "lds") * np.maximum(t["prefetch"], batch)
        loaded = np.maximum(t["prefetch"], 2 * (t["prefetch"] > 0)).clip(1)
        offsets = np.where(in_lds, chunks, self._k_steps * 2 if across else repeats)
        data = np.where(in_lds, staged * buffer / (4 * self._threads), loaded * words)
        self._carried = self._carried + np.minimum(offsets, KEPT_OFFSETS) + 2 + data
        self._fragments = self._fragments + in_lds * self._reading(stream, repeats, words)
        if across and not stream.is_scale:
            unpacking = words / self._k_steps + 4
            # Wide elements are swapped a pair of words at a time.
            swapping = np.minimum(unpacking, 12 * self._copies)
            self._fragments += swapping if stream.bits >= 16 else unpacking
        if stream.tensor.align < 4 and not stream.tensor.blocking:
            self._narrow = self._narrow + np.minimum(_NARROW_LOADS, 4 * words)

        t["lds"] = t["lds"] + in_lds * t["stages"] * np.ceil(buffer / 256) * 256
        t["lds_traffic"] = t["lds_traffic"] + in_lds * (size + words * 4 * self._threads)
        pieces = words if across or stream.is_scale else words / 4
        t["accesses"] = t["accesses"] + pieces + in_lds * 2 * chunks + 4 + across * words
        ahead = t["stages"] - 1 if stream.path == "direct" else t["prefetch"]
        t["in_flight"] = np.minimum(t["in_flight"], np.where(in_lds, ahead, loaded - 1).clip(0.5))

    def table(self) -> Table:
        t, target, nodes = self._t, self._target, self._command.nodes
        result_bytes = t["m"] * t["n"] * (self._instruction.accumulator.bits / 8)
        results = t["results"] = result_bytes * t["k_waves"] / (4 * self._threads)
        t["lds"] = np.maximum(t["lds"], result_bytes * (t["k_waves"] - 1))

        budget = target.simd_registers // np.ceil(t["waves"] / 4) // 8 * 8
        loads = min(sum(node.op == "load" for node in nodes), 2)
        epilogue = np.minimum(budget // 6, 64) * loads + min(8 * len(nodes), 72) + 16
        epilogue = np.minimum(epilogue, 8 * results + 32)
        working = np.maximum(self._carried + np.maximum(self._fragments, self._narrow), epilogue)
        separate = target.accumulators == "separate"
        results_apart = separate | ((target.accumulators == "unified") & (budget > VGPRS))
        room = np.minimum(VGPRS, budget) - np.where(results_apart, 0, results) - SPARE_REGISTERS
        t["registers"] = (np.maximum if separate else np.add)(SPARE_REGISTERS + working, results)
        t["can_overlap"] = (self._carried + self._narrow + epilogue <= room) & (t["k_waves"] == 1)
        by_lds = target.lds_bytes // np.maximum(t["lds"], 1)
        t["resident"] = (working <= room) * np.minimum(budget // t["registers"], by_lds)
        return t

    def _words(self, stream: OperandPath, repeats: np.ndarray) -> np.ndarray:
        """Registers of a lane that one K tile takes."""
        steps = self._k_steps
        if stream.is_scale and stream.tensor.blocking:
            return np.ceil(repeats / 2) * np.ceil(steps / 2) * (1 + repeats % 2)
        if stream.is_scale:
            return repeats * (steps if stream.across else np.ceil(steps / 4))
        words = repeats * steps * (self._lane_k * stream.bits / 32)
        if stream.across and stream.bits in (8, 16):  # an odd repeats is read an element to a word
            return np.where(repeats % 4 > 0, words * (32 / stream.bits), words)
        return words

    def _batch(self, stream: OperandPath) -> Any:
        """K tiles to fetch at once: a count that needs little more unrolling."""
        t, given = self._t, self._given
        plain = stream.is_scale and not stream.across and not stream.tensor.blocking
        if not plain or stream.path != "lds" or given.get("ping_pong"):
            return 1
        wanted = given.get("scale_tiles", np.where(t["k"] <= 256, 4 - (t["stages"] == 3), 1))
        return np.where((t["k"] % 128 == 0) & (t["prefetch"] > 0), wanted, 1)

    def _in_lds(self, stream: OperandPath, batch: Any) -> np.ndarray:
        t = self._t
        shared = t["waves_n" if stream.axis == "m" else "waves_m"] > 1
        if stream.field in self._given:
            return np.full_like(shared, stream.path != "registers")
        if not stream.is_scale:
            return shared | stream.across
        if self._given.get("scale_tiles", 1) > 1:
            return np.full_like(shared, True) & (batch > 1)
        # Few scales are not worth a buffer and its waits.
        many = (t["m"] * t["n"] > SMALL_TILE) & ((t["stages"] <= 2) | (batch > 1))
        return shared & many & (not stream.tensor.blocking)

    def _filling(self, stream: OperandPath, size: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A lane's accesses that fill one LDS buffer, and the buffer's bytes."""
        chunk: Any
        if stream.across and stream.bits == 6:
            chunk, pitch = 12, 16
        elif stream.path == "direct" and 16 not in self._target.direct_load_bytes:
            chunk = pitch = 4
        else:
            chunk = pitch = 2 ** np.floor(np.log2(np.clip(size / self._threads, 4, 16)))
        chunks = np.ceil(size / (chunk * self._threads))
        return chunks, chunks * self._threads * pitch

    def _reading(self, stream: OperandPath, repeats: np.ndarray, words: np.ndarray) -> np.ndarray:
        """Registers for what is read from LDS, and for its addresses."""
        halved = (self._reads == 1) & (repeats % 2 == 0) & (stream.axis != self._command.fast_axis)
        held = words * (2 if stream.is_scale else self._ring / self._reads / (1 + halved))
        if stream.bits == 6:  # one access brings parts of two instructions' operands
            held = held * np.minimum(self._k_steps, 2)
        transposes = stream.across and stream.bits in self._target.transposing_read_bits
        addresses = repeats + 4 if transposes else self._reads
        return held + addresses * (1 + (self._target.lds_bytes > _LDS_OFFSET_REACH))
