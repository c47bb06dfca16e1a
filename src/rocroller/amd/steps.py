"""Tile IR: a short structured program over whole tiles.

| kind             | meaning                                                                 |
|------------------|-------------------------------------------------------------------------|
| `work`           | runs its body for each item of the work schedule                        |
| `product`        | holds all that adds up one item's matrix product                        |
| `start_item`     | its body, if there is an item: overlapped work has one more trip        |
| `end_previous`   | its body, for the item before; then leaves if there is no other         |
| `loop`           | repeats its body until `next` leaves it                                 |
| `next`           | ends a K tile, and leaves the loop after the last                       |
| `fetch`, `stage` | a stream's K tile from memory to registers, and from those to LDS       |
| `copy`           | the same in one step, by loads that write LDS                           |
| `read`, `load`   | a part of a stream's fragments, from LDS or from memory                 |
| `clear`          | zeroes the accumulators                                                 |
| `multiply`       | the matrix instructions of one phase                                    |
| `barrier`        | hands the LDS buffers that it `guards` from one wave to another         |
| `sum_waves`      | adds the sums of waves that shared K; one of them runs the body         |
| `sum_workgroups` | the same for workgroups                                                 |
| `store`          | evaluates and stores the outputs                                        |
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

Buffer = tuple[str, int]  # a stream, and the K tile that is in the buffer
SCRATCH: Buffer = ("scratch", 0)  # LDS as the steps after the product use it


@dataclass(frozen=True)
class Step:
    """One step. `id` stays the same through all passes; copies get a suffix.

    `tile` counts K tiles from the one that the loop's trip multiplies first, or from 0 before the
    loop. `window` is when the step should happen, as fractions of one K tile's time.
    """

    id: str
    kind: str
    stream: str = ""
    part: int | None = None
    tile: int | None = None
    window: tuple[float, float] | None = None
    guards: tuple[Buffer, ...] = ()
    body: tuple[Step, ...] = ()

    def __str__(self) -> str:
        words = [self.kind, self.stream]
        words += [f"tile {self.tile}"] * (self.tile is not None)
        words += [f"part {self.part}"] * (self.part is not None)
        words += [f"{stream}[{tile}]" for stream, tile in self.guards]
        if self.window:
            words.append("at {:.2f}-{:.2f}".format(*self.window))
        return " ".join(filter(None, words))

    def shifted(self, tiles: int, suffix: str) -> Step:
        """This step, for a K tile so many later."""
        guards = tuple((stream, tile + tiles) for stream, tile in self.guards)
        tile = None if self.tile is None else self.tile + tiles
        return replace(self, id=self.id + suffix, tile=tile, guards=guards)


@dataclass(frozen=True)
class Steps:
    """`lds` gives the byte offset of each stream's buffers, once they are placed."""

    ops: tuple[Step, ...]
    lds: dict[str, tuple[int, ...]] = field(default_factory=dict)
    lds_bytes: int = 0

    def __str__(self) -> str:
        places = [f"lds {name} at {', '.join(map(str, at))}" for name, at in self.lds.items()]
        return "\n".join([*places, *("  " * depth + str(op) for depth, op in self.walk())])

    def walk(self) -> Iterator[tuple[int, Step]]:
        """Every step in order, with its depth."""
        stack = [(0, op) for op in reversed(self.ops)]
        while stack:
            depth, op = stack.pop()
            yield depth, op
            stack += [(depth + 1, inner) for inner in reversed(op.body)]

    def rewrite(self, kind: str, rule: Callable[[Step], Iterable[Step]]) -> Steps:
        """The program with each step of one kind replaced by what `rule` gives."""

        def visit(ops: tuple[Step, ...]) -> tuple[Step, ...]:
            inner = (replace(op, body=visit(op.body)) if op.body else op for op in ops)
            return tuple(new for op in inner for new in (rule(op) if op.kind == kind else (op,)))

        return replace(self, ops=visit(self.ops))
