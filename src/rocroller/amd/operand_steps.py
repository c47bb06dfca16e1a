"""Lowers the steps of one operand, from memory to the fragments that a lane multiplies."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any, TypeVar

from rocroller import expr
from rocroller.amd.copies import AsyncLoads, TensorLoads
from rocroller.amd.fragments import Fragment, FragmentRead, every_lane, lane_origin
from rocroller.amd.geometry import ACCESS_BYTES
from rocroller.amd.global_loads import GlobalLoads, TileRequest
from rocroller.amd.operands import OperandTile
from rocroller.amd.plan import Buffering
from rocroller.amd.steps import Action, Step
from rocroller.amd.wave import Field, Registers, Wave, words_for
from rocroller.compute.evaluate import Evaluator
from rocroller.expr import Int
from rocroller.program.work import Item

T = TypeVar("T")
SAMPLE = 64  # accesses of a step, after which the length of the rest is judged
BURST = 4  # accesses that fall due together, where each turn to them switches the VGPRs' banks


def fill_place(buffering: Buffering, thread: Any, piece: int) -> tuple[Any, Any]:
    """The line and byte of the chunk that a thread moves as its `piece`-th.

    Threads write LDS in order, which direct loads must and which has no conflicts. So the swizzle
    is applied here, to what each one loads.
    """
    operand, layout = buffering.operand, buffering.layout
    assert layout
    chunk, per_line = thread + piece * operand.geometry.threads, operand.line_bytes // operand.chunk
    line = chunk // per_line
    return line, operand.from_lds(layout.permute(line, chunk % per_line * operand.pitch))


def paced(wave: Wave, step: Step, things: Sequence[T]) -> Iterator[T]:
    """`things`, each falling due in its turn through the step's time."""
    (start, end), length = step.time or (0, 0), wave.length
    burst = BURST if wave.target.has_vgpr_banks else 1
    for i, thing in enumerate(things):
        if i == SAMPLE:  # halved, as the first ones also make what the others share
            wave.expect((wave.length - length) * (len(things) - i) // (2 * i))
        wave.deadline(start + (end - start) * (i - i % burst) / len(things))
        yield thing


class OperandSteps:
    """In every step, `ragged` says that its K tile is the one that is loaded with masks."""

    def __init__(
        self,
        wave: Wave,
        buffering: Buffering,
        buffers: tuple[int, ...],
        item: Item,
        values: Evaluator,
        skipped: Int,
    ) -> None:
        self._wave, self._buffering, self._buffers = wave, buffering, buffers
        self.operand: OperandTile = buffering.operand
        self._origin = lane_origin(self.operand, wave.index, wave.lane)
        reads = (access for part in buffering.parts for access in part.accesses)
        requests = self._chunks if self.operand.in_lds else [*map(self._request, reads)]
        kind = TensorLoads if self.operand.path == "tensor" else GlobalLoads
        kind = AsyncLoads if self.operand.is_async else kind
        self.loads = kind(wave, self.operand, item, values, requests, skipped)
        words = max(part.words for part in buffering.parts)
        self._ring = [
            wave.registers(words, f"fragments of {self.operand.name}")
            for _ in range(buffering.fragment_sets)
        ]
        self._staging = [
            self._new_staging() for _ in range(buffering.staged_tiles // buffering.batch)
        ]
        self._addresses = self._read_addresses() if self.operand.in_lds else {}

    @property
    def is_read_at_once(self) -> bool:
        """Whether a K tile's fragments all have registers at the same time."""
        return len(self._buffering.parts) == 1

    def keeps_offsets(self, step: Step) -> bool:
        """Whether a step for the ragged tile has the loop's offsets, so that they serve both."""
        return step.action is Action.LDS_READ or self.loads.keeps_offsets

    def region(self, tile: int) -> tuple[str, int]:
        return self.operand.name, tile % len(self._buffers)

    def lower(self, step: Step, tile: int, ragged: bool) -> None:
        methods = {
            Action.GLOBAL_LOAD: self._global_load,
            Action.LDS_WRITE: self._lds_write,
            Action.LOAD_TO_LDS: self._load_to_lds,
            Action.LDS_READ: self._lds_read,
            Action.LOAD_FRAGMENTS: self._load_fragments,
        }
        methods[step.action](step, tile, ragged)

    def pass_tile(self, tile: int, ragged: bool, tiles_left: Int, unroll: int) -> None:
        """Points the loads at what is loaded next. A stagger ends after whole unrolled bodies."""
        batch = self._buffering.batch
        if ragged or self._starts_batch(tile):
            following = 1 if ragged else tile + batch
            more = expr.minimum(tiles_left - (following + 1), batch - 1) if batch > 1 else 0
            step = self.loads.open if ragged else partial(self.loads.advance, batch)
            step(expr.less(following, tiles_left), more)
            if not ragged and (following - 1) % unroll == 0:
                self.loads.return_to_skipped(tiles_left - following)

    def fragment(self, tile: int, phase: int, fragment: Fragment) -> list[Field]:
        """Where the bytes of a fragment are during a phase."""
        parts = self._buffering.parts
        part = phase * len(parts) // len(self.operand.geometry.phases)
        block = self._ring[self._buffering.slot(tile, part)]
        return [Field(block[at // 4], at % 4) for at in parts[part].fragments[fragment]]

    def _global_load(self, step: Step, tile: int, ragged: bool) -> None:
        if self._buffering.batch == 1 or ragged:
            loads = [*zip(self._chunks, self._staged(tile), strict=True)]
        else:
            loads = self._batch() if self._starts_batch(tile) else []
        for request, into in paced(self._wave, step, loads):
            self.loads.load(request, into, ragged)

    def _lds_write(self, step: Step, tile: int, ragged: bool) -> None:
        self.loads.flush()
        for piece, data in paced(self._wave, step, [*enumerate(self._staged(tile))]):
            self._write(data, tile, piece)

    def _load_to_lds(self, step: Step, tile: int, ragged: bool) -> None:
        wave, chunk = self._wave, self.operand.chunk
        if isinstance(self.loads, TensorLoads):
            self.loads.copy(self._buffers[tile % len(self._buffers)], ragged, self.region(tile))
            return
        if ragged and not self.loads.loads_ragged_whole(chunk):
            for piece, request in enumerate(self._chunks):
                data = wave.registers(words_for(chunk))
                self.loads.load(request, data, ragged, partial(self._write, data, tile, piece))
            return
        for piece, request in paced(wave, step, [*enumerate(self._chunks)]):
            if isinstance(self.loads, AsyncLoads):
                address = self._chunk_address(wave.thread, tile, piece)
                self.loads.copy(request, address, self.region(tile))
                continue
            address = self._chunk_address(wave.index * wave.target.wave_size, tile, piece)
            place = self.loads.locate(request, ragged)
            wave.load_to_lds(address, *place, chunk, self.region(tile), self.operand.caching)

    def _lds_read(self, step: Step, tile: int, ragged: bool) -> None:
        bits = self.operand.tensor.dtype.bits if self.operand.is_read_transposed else 0
        start, region = self._buffers[tile % len(self._buffers)], self.region(tile)
        for access, into in paced(self._wave, step, self._destinations(tile, step.part or 0)):
            self._wave.lds_read(into, self._addresses[access] + start, access.width, region, bits)

    def _load_fragments(self, step: Step, tile: int, ragged: bool) -> None:
        by_line = sorted(self._destinations(tile, 0), key=lambda pair: pair[0])
        for access, into in paced(self._wave, step, by_line):
            self.loads.load(self._request(access), into, ragged)

    def _request(self, access: FragmentRead) -> TileRequest:
        line, byte = self._origin
        return TileRequest(line + access.line, byte + access.byte, access.width)

    def _destinations(self, tile: int, part: int) -> list[tuple[FragmentRead, Registers]]:
        block = self._ring[self._buffering.slot(tile, part)]
        accesses = self._buffering.parts[part].accesses
        return [(a, block[a.word : a.word + words_for(a.width)]) for a in accesses]

    def _new_staging(self) -> list[Registers]:
        words = self._buffering.batch * words_for(self.operand.chunk)
        return [
            self._wave.registers(words, f"{self.operand.name} on its way to LDS")
            for _ in range(self.operand.pieces)
        ]

    def _staged(self, tile: int) -> list[Registers]:
        words = words_for(self.operand.chunk)
        start = (tile - 1) % self._buffering.batch * words
        return [block[start : start + words] for block in self._staging[tile % len(self._staging)]]

    def _starts_batch(self, tile: int) -> bool:
        """Tile 0 is the ragged one, which lies apart from the others."""
        return (tile - 1) % self._buffering.batch == 0

    def _batch(self) -> list[tuple[TileRequest, Registers]]:
        """A lane that has a whole line of each tile can load several of them in one access."""
        chunk, line, size = self.operand.chunk, self.operand.line_bytes, self._buffering.batch
        width = math.gcd(size * chunk, ACCESS_BYTES) if chunk == line else chunk
        return [
            (
                request._replace(byte=request.byte + at // chunk * line, width=width),
                block[at // 4 : (at + width) // 4],
            )
            for request, block in zip(self._chunks, self._staging[0], strict=True)
            for at in range(0, size * chunk, width)
        ]

    @cached_property
    def _chunks(self) -> list[TileRequest]:
        operand, thread = self.operand, self._wave.thread
        return [
            TileRequest(
                *fill_place(self._buffering, thread, piece),
                operand.chunk,
                expr.less(thread, operand.chunks - piece * operand.geometry.threads),
            )
            for piece in range(operand.pieces)
        ]

    def _chunk_address(self, thread: Int, tile: int, piece: int) -> Int:
        start = self._buffers[tile % len(self._buffers)]
        return (thread + piece * self.operand.geometry.threads) * self.operand.pitch + start

    def _write(self, data: Registers, tile: int, piece: int) -> None:
        address = self._chunk_address(self._wave.thread, tile, piece)
        self._wave.lds_write(data, address, self.operand.chunk, self.region(tile))

    def _read_addresses(self) -> dict[FragmentRead, Int]:
        """Accesses that are a constant apart in every lane share an address register."""
        operand, layout = self.operand, self._buffering.layout
        assert layout
        origins = every_lane(operand)

        def address(origin: tuple[Any, Any], access: FragmentRead) -> Any:
            return layout.address(origin[0] + access.line, operand.to_lds(origin[1] + access.byte))

        accesses = [access for part in self._buffering.parts for access in part.accesses]
        values = {access: address(origins, access) for access in accesses}
        bases: dict[bytes, tuple[Int, int]] = {}
        found = {}
        for access in sorted(values, key=lambda access: values[access][0]):
            first = int(values[access][0])
            pattern = (values[access] - first).tobytes()
            if pattern not in bases:
                bases[pattern] = address(self._origin, access), first
            found[access] = bases[pattern][0] + (first - bases[pattern][1])
        return found
