"""Maps of which thread, workgroup and K step read each element of A and B."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import msgpack
import numpy as np

from rocroller import files, settings
from rocroller.amd.access_map import Loaders, loaders
from rocroller.amd.lower import plan_of
from rocroller.errors import Error, UnsupportedError
from rocroller.expr import ceil_div
from rocroller.generated import Generated
from rocroller.kernels import program_for
from rocroller.target import lookup

UNTOUCHED = -10
MAX_CELLS = 2**25


def visualize(kernel: Generated, sizes: Mapping[str, int]) -> Iterator[str]:
    """Writes gemm.vis and eight .dat files to the current folder, and yields what to announce."""
    target, tile = lookup(kernel.arch), kernel.solution.tile
    if not target.is_amd:
        raise UnsupportedError(
            f"--visualize shows threads' loads, and on {target.name} TMA makes them"
        )
    if max(sizes["m"], sizes["n"]) * sizes["k"] > MAX_CELLS:
        raise Error(
            f"--visualize draws matrices of at most {MAX_CELLS:,} elements; use smaller sizes"
        )
    log_name = settings.get("log_file") + "gemm.vis"
    yield f"Visualizing to {log_name}"
    plan = plan_of(program_for(kernel.command, tile), kernel.solution, target)
    assert plan
    lines = [
        f"Workgroups: {ceil_div(sizes['m'], tile[0])}x{ceil_div(sizes['n'], tile[1])}x{sizes['b']}"
    ]
    maps = {}
    for name, axis in (("A", "m"), ("B", "n")):
        buffering = plan.bufferings[name.lower()]
        owners, by_rows = loaders(buffering), buffering.operand.k_in_line
        for stem, cells in _maps(owners, buffering.operand.in_lds, sizes[axis], sizes["k"]).items():
            stored = cells if by_rows and stem != "LDS" else cells.T
            content = {"sizes": stored.shape[::-1], "data": stored.ravel().tolist()}
            maps[f"{stem}_{name}.dat"] = msgpack.packb(content)
        lines += _listing(name, owners, sizes["k" if by_rows else axis], by_rows)
    files.write_all(maps | {log_name: "\n".join(lines) + "\n"})
    yield from (f"Wrote {name}" for name in maps)


def _maps(owners: Loaders, in_lds: bool, rows: int, k: int) -> dict[str, np.ndarray]:
    """Each is indexed [row, k]."""
    height, depth = owners.thread.shape
    items, workgroups = np.full((2, rows, k), UNTOUCHED)
    numbers = owners.thread * (owners.element.max() + 1) + owners.element
    items[:height, :depth] = numbers[:rows, :k]
    workgroups[:, :depth] = np.arange(rows)[:, None] // height
    trips = max(ceil_div(k, depth), 1)
    steps = (np.arange(k) // depth + 1) % trips  # the last K tile is taken first
    return {
        "workitem": items,
        "LDS": owners.thread if in_lds else np.full_like(owners.thread, -1),
        "workgroups": workgroups,
        "loop_idx": np.broadcast_to(steps, (rows, k)),
    }


def _listing(name: str, owners: Loaders, leading: int, by_rows: bool) -> Iterator[str]:
    order = np.lexsort((owners.element.ravel(), owners.thread.ravel()))
    for row, k in zip(*np.unravel_index(order, owners.thread.shape), strict=True):
        fast, slow = (k, row) if by_rows else (row, k)
        yield (
            f"Index of {name} for thread {owners.thread[row, k]} Element {owners.element[row, k]} "
            f"({row}, {k}): {fast + slow * leading} ({fast}, {slow})"
        )
