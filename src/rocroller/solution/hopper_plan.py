"""What a Solution means on Hopper: who holds which sums, and what lies where in shared memory.

`wgmma` multiplies 64 rows by 8 to 256 columns. Its rows run along m or along n, whichever fits the
tile, so a product with 16 rows of output wastes nothing.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, NamedTuple

from rocroller.command import Command, Node, Tensor
from rocroller.dtypes import FP8_TYPES, DType, bf8, bf16, e8m0, f16, f32, fp8, i8, i32, u8
from rocroller.errors import Error, UnsupportedError
from rocroller.solution.solution import Solution
from rocroller.target import Target

WARPGROUP = 128  # threads
ROWS = 64  # of one wgmma
DEPTH_BYTES = 32  # of one wgmma
MAX_CLUSTER = 8
BARRIER_BYTES = 512

# Types that can meet in a product, and its accumulator.
_FAMILIES = (({f16}, f32), ({bf16}, f32), ({fp8, bf8}, f32), ({i8, u8}, i32), ({f32}, f32))
# Consumer warpgroups -> registers for each of their threads, and for the producer's.
_REGISTERS = {1: (255, 0), 2: (232, 40), 3: (160, 32), 4: (112, 32)}
_MAX_EARLY_REGISTERS = 16
_SPARE_REGISTERS = 24  # for all but the sums
_PRODUCT_FIELDS = {"tile", "waves", "instruction", "stages", "ping_pong", "store_lds", "cluster"}
_SCHEDULE_FIELDS = {
    "launch_next",
    "split_in_cluster",
    "group_axis",
    "group_size",
    "split_k",
    "stream_k",
    "persistent",
    "workgroups",
}


class Panels(NamedTuple):
    """A tile in shared memory, as TMA and wgmma want it.

    Its contiguous axis is cut in panels `span` bytes wide, each of `lines` lines. The 16-byte
    pieces of a line are permuted by bits 7 and up of their address, against bank conflicts.
    """

    inner: str
    outer: str
    element_bytes: int
    span: int
    lines: int
    panels: int

    @property
    def size(self) -> int:
        return self.panels * self.lines * self.span

    @property
    def width(self) -> int:
        """Elements in one line."""
        return self.span // self.element_bytes

    def offset(self, place: Any, swizzle: Any = 0) -> Any:
        """An element's byte, before the permutation."""
        panel, within = place[self.inner] // self.width, place[self.inner] % self.width
        line = panel * self.lines + place[self.outer]
        return line * self.span + (within * self.element_bytes ^ swizzle)

    def swizzled(self, place: Any) -> Any:
        return self.offset(place, place[self.outer] % 8 * self.span // 128 * 16)


class Side(NamedTuple):
    """An operand's part of each stage."""

    tensor: Tensor
    axis: str
    layout: Panels
    start: int
    sharers: int  # workgroups of the cluster that need the same tile, and load a part each
    by_tma: bool

    @property
    def across(self) -> str:
        """The axis along which its sharers lie."""
        return _other(self.axis)


def check_types(command: Command, target: Target) -> None:
    """Refuse what the chip has no instructions for."""
    for argument in (*command.arguments, *command.nodes):
        dtype = argument.dtype
        if dtype.bits < 8 or dtype is e8m0:
            raise UnsupportedError(f"{target.name} has no {dtype}; use fp8, or arch='gfx950'")
        if dtype in FP8_TYPES and dtype not in target.fp8_types:
            raise UnsupportedError(f"{target.name} has OCP fp8 and bf8, not {dtype}; convert it")
    if product := command.product:
        a, b = product.a.tensor, product.b.tensor
        if a.blocking or b.blocking:
            raise UnsupportedError(f"{target.name} takes no pre-shuffled operand; pass a plain one")
        if not any(
            {a.dtype, b.dtype} <= types and product.dtype is wide for types, wide in _FAMILIES
        ):
            raise UnsupportedError(
                f"{target.name} cannot multiply {a.dtype} × {b.dtype} summed in "
                f"{product.dtype}; use one of f16, bf16, f32, fp8 with bf8, or int8"
            )


def check_fields(solution: Solution, used: Iterable[str], where: str) -> None:
    """Refuse a Solution that sets any field but those `used`."""
    for field in fields(solution):
        value = getattr(solution, field.name)
        if field.name not in (*used, "workgroup_size") and value != field.default:
            raise Error(f"{field.name}={value!r} has no meaning {where}; leave it out")


def block_of(solution: Solution, threads: int) -> tuple[int, int, int]:
    """The launch's workgroup in three dimensions."""
    given = solution.workgroup_size or (threads,)
    x, y, z = (*given, 1, 1)[:3]
    if x * y * z != threads or z > 64:
        raise Error(
            f"workgroup_size {given} does not fit waves={solution.waves}; give {threads} threads, "
            "at most 64 of them along z"
        )
    return x, y, z


def vector_of(command: Command) -> tuple[str, int]:
    """The axis along which an elementwise kernel's threads lie, and the elements in one access."""
    along = command.outputs[0][0].unit or ("m" if command.axes[-1:] == ("m",) else "n")
    widths = [t.align * 8 // t.dtype.bits for t in command.tensors if t.unit == along]
    widest = max(t.dtype.bits for t in command.tensors)
    return along, min(max(widths, default=1), 128 // widest)


@dataclass(frozen=True)
class Plan:
    """The layout of a kernel with a product. `check` says whether it can be built."""

    command: Command
    solution: Solution
    target: Target

    @cached_property
    def operands(self) -> dict[str, Tensor]:
        product = self.command.product
        assert product is not None
        return {"m": product.a.tensor, "n": product.b.tensor}

    @property
    def dtype(self) -> DType:
        return self.operands["m"].dtype

    @cached_property
    def tile(self) -> dict[str, int]:
        return dict(zip("mnk", self.solution.tile, strict=True))

    @cached_property
    def waves(self) -> dict[str, int]:
        return dict(zip("mn", self.solution.waves, strict=True))

    @cached_property
    def cluster(self) -> dict[str, int]:
        splits = self.solution.split_k if self.solution.split_in_cluster else 1
        return dict(zip("mnk", (*self.solution.cluster, splits), strict=True))

    @property
    def cluster_size(self) -> int:
        return math.prod(self.cluster.values())

    @cached_property
    def share(self) -> dict[str, int]:
        """One warpgroup's part of the tile."""
        return {axis: self.tile[axis] // self.waves[axis] for axis in "mn"}

    @property
    def team(self) -> int:
        """Warpgroups that work on one tile."""
        return math.prod(self.solution.waves)

    @property
    def consumers(self) -> int:
        return self.team * (2 if self.solution.ping_pong else 1)

    @property
    def threads(self) -> int:
        return (self.consumers + 1) * WARPGROUP

    @property
    def promotes(self) -> bool:
        """Whether sums move to f32 registers as they go: wgmma keeps 14 bits of an fp8 sum."""
        return self.dtype in FP8_TYPES

    @cached_property
    def row_axis(self) -> str:
        """The axis that has the fewer rows, since wide instructions read the least."""
        if given := self.solution.instruction:
            return "m" if given[0] == ROWS else "n"
        return min("mn", key=lambda axis: (self.share[axis] % ROWS != 0, self.share[axis]))

    @property
    def column_axis(self) -> str:
        return _other(self.row_axis)

    @property
    def depth(self) -> int:
        """The k of one wgmma."""
        return DEPTH_BYTES * 8 // self.dtype.bits

    @cached_property
    def columns(self) -> int:
        """The columns of one wgmma."""
        if given := self.solution.instruction:
            return given["mn".index(self.column_axis)]
        whole = self.share[self.column_axis]
        widths = [n for n in range(256, 0, -8) if whole % n == 0 and self._is_width(n)]
        roomy = [n for n in widths if self.promotes and self.sums + n // 2 <= self.sum_registers]
        return (roomy or widths or [whole])[0]

    def _is_width(self, columns: int) -> bool:
        transposed = self._inner(self.column_axis) != "k"
        step = 16 if transposed or (self.dtype.kind != "float" and columns > 32) else 8
        # ptxas wants one wgmma to fit the registers that a thread starts with.
        widest = min(2 * (2**16 // self.threads // 8 * 8 - _SPARE_REGISTERS - 8), 256)
        return columns <= widest and columns % step == 0

    def _inner(self, axis: str) -> str:
        """wgmma cannot transpose 8-bit operands, so threads turn those as they copy them."""
        return axis if self.operands[axis].unit == axis and self.dtype.bits > 8 else "k"

    def _by_tma(self, axis: str) -> bool:
        return self.operands[axis].align == 16 and self.operands[axis].unit == self._inner(axis)

    @cached_property
    def sides(self) -> dict[str, Side]:
        sides, start, element = {}, 0, self.dtype.bits // 8
        for axis, tensor in self.operands.items():
            inner = self._inner(axis)
            outer = axis if inner == "k" else "k"
            whole = {"k": self.tile["k"], self.row_axis: ROWS, self.column_axis: self.columns}
            span = math.gcd(whole[inner] * element, 128)
            panels = self.tile[inner] * element // span
            layout = Panels(inner, outer, element, span, self.tile[outer], panels)
            sides[axis] = Side(
                tensor, axis, layout, start, self.cluster[_other(axis)], self._by_tma(axis)
            )
            start += _aligned(layout.size)
        return sides

    @cached_property
    def copies(self) -> bool:
        """Whether the producer's threads must move an operand, because TMA cannot."""
        return not all(map(self._by_tma, "mn"))

    @property
    def sums(self) -> int:
        """Accumulators in each consumer thread."""
        return math.prod(self.share.values()) // WARPGROUP

    @property
    def registers(self) -> tuple[int, int]:
        """For each consumer thread and each producer thread; 0 for an even share."""
        even = min(2**16 // self.threads // 8 * 8, 255)
        if self.copies:
            return even, 0
        return (240, 24) if self.consumers == 2 and self.sums > 160 else _REGISTERS[self.consumers]

    @property
    def loop_registers(self) -> int:
        """The sums, and fp8's partial sums or f32's operands."""
        operands = self.share[self.column_axis] if self.dtype is f32 else 0
        return self.sums + self.promotes * self.columns // 2 + operands

    @property
    def sum_registers(self) -> int:
        return self.registers[0] - _SPARE_REGISTERS

    @cached_property
    def stage_bytes(self) -> int:
        return sum(_aligned(side.layout.size) for side in self.sides.values())

    # The epilogue works through a warpgroup's sums in chunks of 64 rows.

    @cached_property
    def _matrices(self) -> list[Tensor]:
        return [tensor for tensor in self.command.elementwise if {"m", "n"} <= {*tensor.axes}]

    @cached_property
    def chunk_columns(self) -> int:
        """Fewer where registers are short, and where a split of K must share chunks out evenly."""
        bits = [max(t.dtype.bits, 32 * (t.align < 16)) for t in self._matrices]
        roomy = max(bits) <= 16 and sum(bits) <= 32 and self.sums + 64 < self.sum_registers
        most = 64 if roomy else 32 if sum(bits) <= (32 if self.copies else 64) else 16
        columns, splits = math.gcd(self.share[self.column_axis], most), self.cluster["k"]
        while columns > 16 and self.team * self.sums * 2 // columns % splits:
            columns //= 2
        return columns

    @cached_property
    def chunk_bytes(self) -> int:
        """Shared memory for a chunk of any one tensor."""
        staged = filter(self._can_stage, self._matrices)
        return _aligned(max((self.chunk_layout(tensor).size for tensor in staged), default=1))

    @property
    def chunks(self) -> int:
        return self.sums * 2 // self.chunk_columns

    def chunk_corner(self, chunk: Any) -> dict[str, Any]:
        """Chunks go down the rows first, so that what a column needs is not held for long."""
        blocks = self.share[self.row_axis] // ROWS
        row, column = chunk % blocks * ROWS, chunk // blocks * self.chunk_columns
        return {self.row_axis: row, self.column_axis: column}

    def chunk_layout(self, tensor: Tensor) -> Panels:
        extents = {self.row_axis: ROWS, self.column_axis: self.chunk_columns}
        inner, element = str(tensor.unit), tensor.dtype.bits // 8
        span = min(extents[inner] * element, 128)
        panels = extents[inner] * element // span
        return Panels(inner, _other(inner), element, span, extents[_other(inner)], panels)

    def _can_stage(self, tensor: Tensor) -> bool:
        fits = tensor in self._matrices and tensor.unit and tensor.dtype.bits <= 32
        return bool(fits) and tensor.align == 16 and self.chunk_layout(tensor).span >= 16

    @cached_property
    def staged_outputs(self) -> list[Tensor]:
        outputs = [tensor for tensor, _ in self.command.outputs]
        return list(filter(self._can_stage, outputs)) if self.solution.store_lds else []

    # Each of the epilogue's inputs takes the first of these four ways that is open to it.

    @cached_property
    def _loads(self) -> list[Node]:
        return [node for node in self.command.nodes if node.op == "load"]

    @cached_property
    def _tma_loads(self) -> list[Node]:
        return [load for load in self._loads if self._can_stage(load.source)]

    @cached_property
    def early_loads(self) -> list[Node]:
        """Vectors and scalars that wait in registers during the main loop."""
        found, room = [], min(self.sum_registers - self.loop_registers + 2, _MAX_EARLY_REGISTERS)
        for load in self._loads:
            tensor, columns = load.source, self.share[self.column_axis]
            count = 2 * self.share[self.row_axis] // ROWS if self.row_axis in tensor.axes else 1
            if self.column_axis in tensor.axes:
                if tensor in self._matrices or self.cluster["k"] > 1 or tensor.dtype.bits > 32:
                    continue
                count = -(-columns // 64) * (
                    1 if tensor.align == 16 and tensor.dtype.bits < 32 else 2
                )
            if count <= room:
                found.append(load)
                room -= count
        return found

    @property
    def buffers_per_chunk(self) -> int:
        return max(len(self._tma_loads), len(self.staged_outputs))

    @property
    def whole_tile_bytes(self) -> int:
        """Of the buffers that let matrices wait in shared memory; 0 if none could."""
        possible = self._tma_loads and self.staged_outputs and self.cluster["k"] == 1
        return (
            self.consumers
            * self.chunks
            * self.buffers_per_chunk
            * self.chunk_bytes
            * bool(possible)
        )

    @cached_property
    def buffered_loads(self) -> list[Node]:
        """Matrices that wait in the buffers for stores during the main loop."""
        return self._tma_loads if 0 < self.whole_tile_bytes <= self._room else []

    @cached_property
    def prefetched_loads(self) -> list[Node]:
        """Matrices that TMA brings as far as L2."""
        return [] if self.copies or self.buffered_loads else self._tma_loads

    @cached_property
    def staged_loads(self) -> list[Node]:
        """Matrices that follow a tile's last K step through the ring."""
        solution = self.solution
        if solution.ping_pong or solution.split_k > 1 or solution.stream_k != "None":
            return []
        return self.prefetched_loads[: self.stage_bytes // (self.team * self.chunk_bytes)]

    @cached_property
    def direct_loads(self) -> list[Node]:
        """The rest, which threads read when they need them."""
        others = {*self.early_loads, *self.buffered_loads, *self.staged_loads}
        return [load for load in self._loads if load not in others]

    @cached_property
    def chunks_per_stage(self) -> int:
        return self.stage_bytes // (self.team * self.chunk_bytes * len(self.staged_loads))

    def staged_offset(self, load: Node, chunk: int, member: Any) -> Any:
        """Where in its stage a consumer finds a chunk of an input."""
        box = chunk % self.chunks_per_stage * len(self.staged_loads) + self.staged_loads.index(load)
        return (box * self.team + member) * self.chunk_bytes

    # Shared memory holds the ring, then each consumer's buffers for stores, then the barriers.

    @property
    def ring_bytes(self) -> int:
        """Partial sums of split-K take the ring's place when the last step is done."""
        splits = self.cluster["k"]
        parts = -(-self.team * self.chunks // splits) * splits if splits > 1 else 0
        return max(self.solution.stages * self.stage_bytes, parts * ROWS * self.chunk_columns * 4)

    @property
    def _room(self) -> int:
        return self.target.lds_bytes - self.ring_bytes - BARRIER_BYTES

    @cached_property
    def store_buffers(self) -> int:
        """For each consumer: as many as fit, up to a whole tile's."""
        if self.buffered_loads:
            return self.chunks * self.buffers_per_chunk
        fitting = max(self._room // (self.consumers * self.chunk_bytes), 1)
        return min(fitting, self.chunks * len(self.staged_outputs))

    @property
    def barriers_start(self) -> int:
        return self.ring_bytes + self.consumers * self.store_buffers * self.chunk_bytes

    @property
    def shared_bytes(self) -> int:
        return self.barriers_start + BARRIER_BYTES

    def check(self) -> None:
        check_fields(self.solution, _PRODUCT_FIELDS | _SCHEDULE_FIELDS, f"on {self.target.name}")
        self.check_shape()
        self._check_schedule()
        solution = self.solution
        if solution.store_lds and not self.staged_outputs:
            raise Error(
                "store_lds needs an output of at most 32 bits, aligned to 16 bytes; leave it out"
            )
        if (needed := self.loop_registers) > self.sum_registers:
            raise Error(
                f"tile {solution.tile} needs {needed} registers a thread for its sums, and "
                f"{self.sum_registers} are free; use a smaller tile, such as 128×128"
            )
        if self.shared_bytes > self.target.lds_bytes:
            raise Error(
                f"{solution.stages} stages of tile {solution.tile} need {self.shared_bytes} bytes "
                f"of shared memory, over {self.target.lds_bytes}; use fewer or a smaller tile"
            )

    def check_shape(self) -> None:
        tile, waves, given = self.solution.tile, self.solution.waves, self.solution.instruction
        if self.consumers not in _REGISTERS:
            raise Error(f"waves={waves} makes {self.consumers} consumer warpgroups; use 1 to 4")
        shape = {self.row_axis: ROWS, self.column_axis: self.columns, "k": self.depth}
        if given and (
            given != tuple(shape[axis] for axis in "mnk") or not self._is_width(self.columns)
        ):
            raise Error(
                f"no wgmma of shape {given} takes these operands; use 64×N×{self.depth} or "
                f"N×64×{self.depth}, with N a multiple of 16 up to 256"
            )
        uneven = any(self.tile[axis] % (self.waves.get(axis, 1) * shape[axis]) for axis in "mnk")
        if uneven or not self._is_width(self.columns):
            raise Error(
                f"tile {tile} over waves={waves} is not made of whole wgmma instructions; give "
                f"each warpgroup a multiple of 64×16×{self.depth} or 16×64×{self.depth}"
            )

    def _check_schedule(self) -> None:
        solution = self.solution
        if self.cluster_size > MAX_CLUSTER:
            raise Error(
                f"a cluster of {self.cluster_size} workgroups is too large; use {MAX_CLUSTER} at most"
            )
        if solution.split_in_cluster and solution.split_k == 1:
            raise Error("split_in_cluster needs a split; set split_k too")
        if solution.stages < 2:
            raise Error("loads and products overlap on Hopper, which takes stages=2 or more")
        if solution.ping_pong and not solution.persistent:
            raise Error("ping_pong alternates between a workgroup's tiles; set persistent too")
        for side in self.sides.values():
            if side.sharers > 1 and (self.copies or side.layout.lines % (8 * side.sharers)):
                raise Error(
                    f"cluster={solution.cluster} cannot share {side.tensor.name}; that needs "
                    "operands that TMA can load, in parts of 8 lines, so use cluster=(1, 1)"
                )


def _other(axis: str) -> str:
    return "n" if axis == "m" else "m"


def _aligned(size: int) -> int:
    """The swizzle repeats every 1024 bytes, so each tile starts on such a boundary."""
    return -(-size // 1024) * 1024
