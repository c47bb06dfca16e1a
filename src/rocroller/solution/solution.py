"""The choices that turn a Command into one kernel."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import TYPE_CHECKING, Any

from rocroller import settings
from rocroller.errors import Error

if TYPE_CHECKING:
    from rocroller.command import AnyCommand
    from rocroller.target import Target

LOAD_PATHS = ("lds", "direct", "registers", "tensor")
STRAIGHT_TO_LDS = ("direct", "tensor")
SCHEDULERS = ("Priority", "Sequential", "RoundRobin", "Cooperative", "Random")
STREAM_K_MODES = ("None", "Standard", "TwoTile", "TwoTileDPFirst")

_CHOICES = {
    **dict.fromkeys(("load_a", "load_b", "load_scale_a", "load_scale_b"), LOAD_PATHS),
    "scheduler": SCHEDULERS,
    "stream_k": STREAM_K_MODES,
    "group_axis": ("m", "n"),
}
_RANGES = {
    "k_waves": (1, 16),
    "stages": (1, 16),
    "prefetch": (0, 16),
    "lds_prefetch": (0, 1024),
    "scale_tiles": (1, 16),
    "group_size": (0, 2**20),
    "xcds": (0, 64),
    "split_k": (1, 1024),
    "workgroups": (0, 2**20),
    "deferred_stores": (0, 64),
    "stagger": (1, 64),
}
_SHAPES = {  # lengths, and the largest entry
    "tile": ((3,), 2**22),
    "waves": ((2,), 32),
    "instruction": ((3,), 256),
    "cluster": ((2,), 8),
    "workgroup_size": ((1, 2, 3), 1024),
}


@dataclass(frozen=True)
class Solution:
    """How a kernel does its work. Each optimisation is off unless set; `choose` sets them.

    Attributes:
        tile: The block of the output that a workgroup makes, and the depth of one K step.
        waves: Waves along m and n. On Hopper, consumer warpgroups.
        k_waves: Waves that share each K step, and add their sums at the end.
        instruction: The matrix instruction's m, n and k. None takes the best that fits.
        load_a: How A reaches the matrix unit: "lds" through registers and LDS, "direct" by loads
            that write LDS themselves, "tensor" by gfx1250's loads of whole tiles, or "registers"
            with no LDS. Likewise B and the scales.
        stages: LDS buffers for each operand.
        prefetch: K tiles that are on their way from memory to registers during the products.
        lds_prefetch: Reads of the next K tile's LDS buffer that are made during the present one.
            A read feeds as many matrix instructions along k as one access allows.
        scale_tiles: K tiles of plain scales that are fetched at once on their way to LDS. One
            tile has only a few bytes of each row, and each fetch brings a whole cache line.
        interleave: Spread loads and LDS writes between the matrix instructions.
        ping_pong: Have the two waves of each SIMD take turns to load and to multiply.
        swizzle: Permute LDS so that reads have no bank conflicts.
        wide_stores: Order each wave's rows so that a lane holds 16 adjacent bytes of the output.
        store_lds: Regroup results through LDS, so that adjacent lanes store adjacent bytes.
        scheduler: The rule that orders the main loop's instructions.
        group_size: Walk tiles in bands this many wide along `group_axis`, for reuse in L2.
        xcds: Renumber workgroups so that each of this many chiplets gets adjacent tiles.
        split_k: Workgroups that share the K range of each tile, or each row that is reduced.
        stream_k: Deal K steps evenly to `workgroups`: those of all tiles ("Standard"), or of the
            last one to two rounds of tiles, before ("TwoTile") or after the whole ones.
        persistent: Launch only `workgroups`, each looping over tiles.
        overlap_tiles: With either, start a tile's loads before storing the one before it.
        workgroups: How many `stream_k` and `persistent` launch; 0 is one for each compute unit.
        cluster: On Hopper, workgroups along m and n that share their loads.
        split_in_cluster: On Hopper, `split_k` joins the cluster and sums through shared memory.
        launch_next: On Hopper, let the stream's next kernel set itself up while this one runs.
        pad_a: On Hopper, first copy an A that is not aligned to the workspace, where it is.
            Likewise B.
        workgroup_size: The launch's workgroup, in one to three dimensions. It must hold `waves`.
        nontemporal_a: On AMD, tell the caches not to keep A, which suits a large operand that is
            read once. Likewise B.
        prefetch_vectors: On AMD, load a bias, or scales of rows or columns, before the loop.
        deferred_stores: On AMD, with `overlap_tiles`, so many of a lane's stores wait in
            registers, and are made during the next tile's products.
        stagger: On AMD, adjacent tiles start at so many different places along K, which spreads
            their loads over the memory's channels.
        fixed_order: Let no sum's order depend on a tile's rows, on an alignment or on the other
            tensors' types. As a field to keep, it has the chooser pick for batch invariance.
    """

    tile: tuple[int, int, int] = (64, 64, 64)
    waves: tuple[int, int] = (2, 2)
    k_waves: int = 1
    instruction: tuple[int, int, int] | None = None
    load_a: str = "lds"
    load_b: str = "lds"
    load_scale_a: str = "registers"
    load_scale_b: str = "registers"
    stages: int = 1
    prefetch: int = 0
    lds_prefetch: int = 0
    scale_tiles: int = 1
    interleave: bool = False
    ping_pong: bool = False
    swizzle: bool = False
    wide_stores: bool = False
    store_lds: bool = False
    scheduler: str = "Priority"
    group_axis: str = "m"
    group_size: int = 0
    xcds: int = 0
    split_k: int = 1
    stream_k: str = "None"
    persistent: bool = False
    overlap_tiles: bool = False
    workgroups: int = 0
    cluster: tuple[int, int] = (1, 1)
    split_in_cluster: bool = False
    launch_next: bool = False
    workgroup_size: tuple[int, ...] | None = None
    nontemporal_a: bool = False
    nontemporal_b: bool = False
    prefetch_vectors: bool = False
    deferred_stores: int = 0
    stagger: int = 1
    pad_a: bool = False
    pad_b: bool = False
    fixed_order: bool = False

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if value is not field.default:
                object.__setattr__(self, field.name, _checked(field.name, value))
        if self.split_k > 1 and loops_over_tiles(self):
            raise Error("split_k conflicts with stream_k and persistent; keep one of them")

    def __repr__(self) -> str:
        shown = dict.fromkeys(["tile", "waves", *self.changed()])
        return f"Solution({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"

    @staticmethod
    def choose(
        command: AnyCommand, arch: Target | str, sizes: Mapping[str, int], **fixed: Any
    ) -> Solution:
        """The fastest Solution, by rule, for `sizes`. `fixed` fields are kept.

        The sizes are b, m, n and k; for attention b, h, kv, i and j.
        """
        from rocroller.choose.chooser import choose

        if settings.get("batch_invariant"):
            fixed = {"fixed_order": True, **fixed}
        return choose(command, arch, sizes, fixed)

    def changed(self) -> list[str]:
        """The fields that do not have their default."""
        return [field.name for field in fields(self) if getattr(self, field.name) != field.default]

    def to_dict(self) -> dict[str, Any]:
        """The fields as plain data, for JSON or YAML."""
        return {k: list(v) if isinstance(v, tuple) else v for k, v in asdict(self).items()}

    @staticmethod
    def from_dict(data: Mapping[str, Any]) -> Solution:
        """The inverse of `to_dict`. Missing fields take their defaults."""
        if unknown := set(data) - {field.name for field in fields(Solution)}:
            raise Error(f"a Solution has no field {min(map(str, unknown))!r}; check its spelling")
        return Solution(**data)


def loops_over_tiles(solution: Solution) -> bool:
    """Whether a workgroup may have several tiles."""
    return solution.persistent or solution.stream_k != "None"


def shares_tiles(solution: Solution) -> bool:
    """Whether a tile may have several workgroups."""
    return solution.split_k > 1 or solution.stream_k != "None"


def _checked(name: str, value: Any) -> Any:
    """`value` in the field's own form."""
    if name in _CHOICES:
        for choice in _CHOICES[name]:
            if str(value).lower() == choice.lower():
                return choice
        wanted = f"one of {', '.join(_CHOICES[name])}"
    elif name in _RANGES:
        low, high = _RANGES[name]
        if _is_whole(value) and low <= value <= high:
            return int(value)
        wanted = f"a whole number from {low} to {high}"
    elif name in _SHAPES:
        lengths, high = _SHAPES[name]
        entries = tuple(value) if isinstance(value, tuple | list) else (value,)
        if len(entries) in lengths and all(_is_whole(x) and 1 <= x <= high for x in entries):
            return tuple(map(int, entries))
        wanted = f"{' or '.join(map(str, lengths))} whole numbers from 1 to {high}"
    elif _is_single(value) and value in (True, False):
        return bool(value)
    else:
        wanted = "True or False"
    raise Error(f"{name} cannot be {value!r:.60}; give {wanted}")


def _is_whole(value: Any) -> bool:
    return hasattr(value, "__index__") and _is_single(value)


def _is_single(value: Any) -> bool:
    return math.prod(getattr(value, "shape", ())) == 1
