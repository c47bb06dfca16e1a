"""All that is settled about a chain before there is any code, and what is refused."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from rocroller.dtypes import DType, bf16, f16
from rocroller.errors import Error, OutOfRegistersError, UnsupportedError
from rocroller.expr import ceil_div
from rocroller.hopper.checks import check_fields
from rocroller.hopper.fragment import wgmma_layout
from rocroller.hopper.mbarriers import STAGE_BARRIER_BYTES
from rocroller.hopper.staging import LINE_BYTES, PIECE, Panels
from rocroller.hopper.tiling import ROWS, WARPGROUP
from rocroller.layout import WAVE, Digit, Layout
from rocroller.program.chains import Chain, Paging
from rocroller.program.values import Span, Window
from rocroller.solution import Solution
from rocroller.target import Target

LINE = "line"  # the axis along a staged tile's lines
DEPTH = 16  # of one wgmma
_MOST_COLUMNS = 256
_REGISTERS = {1: (255, 0), 2: (240, 24), 3: (160, 32)}  # by the consumers
_REGISTERS_BESIDE_COPIES = {1: (255, 0), 2: (224, 56), 3: (152, 56)}
_SPARE_REGISTERS = 32
_FIELDS = {"tile", "waves", "stages", "ping_pong", "interleave", "load_a", "launch_next"}
_FIELDS |= {"group_axis", "group_size", "persistent", "workgroups", "split_k", "fixed_order"}


class Staged(NamedTuple):
    """A window's ring of tiles in shared memory. `lines` run along a tile's, the first fastest."""

    window: Window
    lines: tuple[Span, ...]
    across: Span
    paging: Paging | None
    dtype: DType  # in the stage
    layout: Panels
    stages: int
    start: int

    @property
    def end(self) -> int:
        return self.start + self.stages * self.layout.size

    @property
    def is_aligned(self) -> bool:
        """Whether its lines can be copied 16 bytes at a time, past the registers."""
        return self.window.tensor.align == PIECE and self.window.contiguous == self.across.axis

    @property
    def is_narrow(self) -> bool:
        return self.window.tensor.dtype.bits < 16


@dataclass(frozen=True)
class HopperChainPlan:
    """Each consumer warpgroup has 64 of the tile's rows. All share the keys and the values."""

    chain: Chain
    solution: Solution
    target: Target

    @property
    def consumers(self) -> int:
        return self.solution.waves[0]

    @property
    def threads(self) -> int:
        return (self.consumers + 1) * WARPGROUP

    @property
    def draws_items(self) -> bool:
        """Whether workgroups are persistent. Those of a split are, since many parts are short."""
        return self.solution.persistent or self.solution.split_k > 1

    @cached_property
    def has_plain_loop(self) -> bool:
        """A loop with no branch is a few percent faster, but ptxas then has a second trip to
        compile. So only a trip that does nothing to its scores before their maximum gets one."""
        return self.chain.masked[0] is self.chain.plain.scores

    @property
    def holds_in_registers(self) -> bool:
        return self.solution.load_a == "registers"

    @cached_property
    def keys(self) -> Staged:
        return self._stream(*self.chain.keys, 0)

    @cached_property
    def values(self) -> Staged:
        return self._stream(*self.chain.values, self.keys.end)

    @cached_property
    def held(self) -> Staged:
        """If there is room, the next item's tile comes while this one's is in use."""
        chain, start = self.chain, self.values.end
        layout = _panels(chain.keys.across, self.consumers * ROWS)
        is_roomy = start + 2 * layout.size < self.target.lds_bytes
        stages = 2 if is_roomy and self.draws_items and not self.holds_in_registers else 1
        across = chain.keys.across
        return Staged(chain.held, chain.rows, across, None, chain.dtype, layout, stages, start)

    @property
    def staged(self) -> tuple[Staged, Staged, Staged]:
        return self.held, self.keys, self.values

    @cached_property
    def by_tma(self) -> bool:
        """Otherwise all the producer's threads copy."""
        return all(x.is_aligned and not x.paging and not x.is_narrow for x in self.staged)

    @cached_property
    def pages_by_tma(self) -> bool:
        """A box must start where the swizzle does, so it has a multiple of 8 lines."""
        paging, streams = self.keys.paging, self.staged[1:]
        are_plain = all(x.is_aligned and not x.is_narrow and x.paging for x in streams)
        return are_plain and paging is not None and paging.slots % 8 == 0

    @cached_property
    def widens(self) -> bool:
        """Whether the streams are copied as they are stored, and widened in their stages."""
        are_narrow = all(x.is_aligned and x.is_narrow for x in self.staged[1:])
        return are_narrow and self.solution.stages > 2

    def barriers_start(self, staged: Staged) -> int:
        earlier = sum(each.stages for each in self.staged if each.start < staged.start)
        return self.held.end + earlier * STAGE_BARRIER_BYTES

    @property
    def numbers_start(self) -> int:
        """Where each of the held tiles has the number of its item."""
        return self.barriers_start(self.held) + self.held.stages * STAGE_BARRIER_BYTES

    @property
    def shared_bytes(self) -> int:
        return self.numbers_start + 4 * self.held.stages

    @property
    def registers(self) -> tuple[int, int]:
        """For each thread of a consumer, and of the producer."""
        return (_REGISTERS if self.by_tma else _REGISTERS_BESIDE_COPIES)[self.consumers]

    @cached_property
    def layout(self) -> Layout:
        """Of the scores and of the accumulator, as wgmma gives them."""
        spans = self.chain.loop.span, self.chain.values.across
        digits = {x.axis: wgmma_layout(LINE, x.axis, x.extent).digits[x.axis] for x in spans}
        *in_warp, _ = wgmma_layout(LINE, "", 8).digits[LINE]
        return Layout(digits | self.by_rows((*in_warp, Digit(WAVE, 4 * self.consumers))))

    def by_rows(self, digits: tuple[Digit, ...]) -> dict[str, tuple[Digit, ...]]:
        """The digits of a line's number, dealt to the axes that run along the lines."""
        found = {}
        for span in self.chain.rows:
            found[span.axis], digits = Layout({LINE: digits}).divided(LINE, span.extent)
        return found

    def check(self) -> None:
        chain, solution, name = self.chain, self.solution, self.target.name
        check_fields(solution, _FIELDS, f"for chained products on {name}")
        if chain.dtype not in (f16, bf16):
            raise UnsupportedError(f"{name} chains products of f16 or bf16, not of {chain.dtype}")
        if solution.waves[1] != 1 or self.consumers not in _REGISTERS:
            raise Error(f"waves cannot be {solution.waves} here; use (1, 1), (2, 1) or (3, 1)")
        rows, keys = [span.extent for span in chain.rows], chain.loop.span.extent
        if math.prod(rows) != self.consumers * ROWS or ROWS % math.prod(rows[:-1]):
            raise Error(
                f"tile {solution.tile} does not suit waves={solution.waves}; give each warpgroup "
                f"{ROWS} rows, with a power of two as the tile's last number"
            )
        if keys % DEPTH or keys > _MOST_COLUMNS:
            raise Error(f"a trip cannot take {keys} keys; use a multiple of 16 up to 256")
        if solution.load_a not in ("lds", "registers"):
            path = solution.load_a
            raise Error(f"load_a={path!r} has no meaning on {name}; use 'lds' or 'registers'")
        if solution.workgroups and not self.draws_items:
            raise Error("workgroups needs persistent or split_k; set one, or leave it out")
        if solution.ping_pong and (self.consumers == 1 or not solution.interleave):
            raise Error("ping_pong needs interleave and two or three warpgroups; leave it out")
        if self.holds_in_registers and not solution.interleave:
            # Unless both dots are in flight together, ptxas 13.0 may put the second's operand in
            # the registers that hold the first's, and every later trip is then wrong.
            raise Error("load_a='registers' needs interleave here; set it, or use 'lds'")
        if solution.interleave and solution.stages < 2:
            raise Error("interleave uses two stages at once; set stages to 2 or more")
        self._check_room()

    def _check_room(self) -> None:
        solution, keys = self.solution, self.chain.loop.span.extent
        needed = keys // 2 + self.values.across.extent // 2
        needed += keys // 4 if solution.interleave else 0
        needed += self.held.across.extent // 4 if self.holds_in_registers else 0
        if needed > (free := self.registers[0] - _SPARE_REGISTERS):
            raise OutOfRegistersError(
                f"tile {solution.tile} needs {needed} registers a thread for its scores and sums, "
                f"and {free} are free; take fewer keys in a trip"
            )
        if self.shared_bytes > self.target.lds_bytes:
            raise Error(
                f"{solution.stages} stages of tile {solution.tile} need {self.shared_bytes} bytes "
                f"of shared memory, over {self.target.lds_bytes}; use fewer or a smaller tile"
            )

    def _stream(self, window: Window, across: Span, paging: Paging | None, start: int) -> Staged:
        span, stages = self.chain.loop.span, self.solution.stages
        layout = _panels(across, span.extent)
        return Staged(window, (span,), across, paging, self.chain.dtype, layout, stages, start)


def _panels(across: Span, lines: int) -> Panels:
    return Panels(across.axis, LINE, 2, LINE_BYTES, lines, ceil_div(2 * across.extent, LINE_BYTES))
