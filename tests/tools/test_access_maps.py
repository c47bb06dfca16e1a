from collections import defaultdict
from pathlib import Path

import msgpack
import numpy as np
import pytest
from support.analysis import damaged
from support.client import gemm, run

import rocroller as rr
from rocroller.emulator.global_unit import GlobalUnit
from rocroller.emulator.launch import Dispatch
from rocroller.tools import matrices

M, N, K, TILE = 128, 192, 192, (64, 64, 64)


@pytest.fixture
def loads(monkeypatch):
    """(workgroup, thread, first byte, bytes) for each load that the emulator serves, by array."""
    seen, launches = defaultdict(list), []
    serve, start = GlobalUnit.serve, Dispatch.start

    def spy(self, request, places):
        launch, shape = launches[-1], places.addresses.shape
        live = np.broadcast_to(True if places.live is None else places.live, shape)
        for wave, lane, piece in np.argwhere(live) if request.access.kind == "load" else ():
            address = int(places.addresses[wave, lane, piece])
            region, (workgroup, number) = (
                launch.memory.near(address),
                launch.wave(request.cohort.waves[wave]),
            )
            thread = number * launch.chip.lanes + lane
            seen[region.name].append((workgroup[0], thread, address - region.start, places.size))
        return serve(self, request, places)

    monkeypatch.setattr(GlobalUnit, "serve", spy)
    monkeypatch.setattr(
        Dispatch, "start", lambda self, w: (launches.append(self), start(self, w))[1]
    )
    return seen


@pytest.mark.parametrize(
    ("flags", "bits"),
    [
        ("--arch=gfx942 --hgemm --trans_A=T --trans_B=N", 16),
        ("--arch=gfx942 --hgemm --trans_A=N --trans_B=T --lds=A", 16),
        ("--arch=gfx950 --type_A=fp4 --type_B=fp4 --mi=32x32x64 --trans_A=T --d2lds=AB", 4),
    ],
)
def test_the_maps_agree_with_the_addresses_that_the_emulator_sees(flags, bits, loads):
    sizes = f"--M={M} --N={N} --K={K} --wgts=64x64x64 --beta=0"
    assert gemm("generate validate --visualize", sizes, flags).correct
    for name, tiles in (("A", M // TILE[0]), ("B", N // TILE[1])):
        items, groups, steps, lds = (
            matrices.read(f"{stem}_{name}.dat")
            for stem in ("workitem", "workgroups", "loop_idx", "LDS")
        )
        (own,) = (found for region, found in loads.items() if f"({name}" in region)
        # For each element: who loads it, and how many elements that thread had loaded before.
        readers, done = defaultdict(list), defaultdict(int)
        for workgroup, thread, byte, size in own:
            for element in range(byte * 8 // bits, (byte + size) * 8 // bits):
                readers[element].append((workgroup, thread, done[workgroup, thread]))
                done[workgroup, thread] += 1
        each = done[0, 0] // (K // TILE[2])
        step = min(readers[0])[2] // each  # the one that the maps of a single step show
        seen_items, seen_steps, seen_groups = np.full((3, items.size), -10)
        for element, its in readers.items():
            workgroup, thread, before = min(its)
            seen_steps[element] = before // each
            if before // each == step:
                seen_groups[element] = workgroup
                seen_items[element] = thread * each + before % each if workgroup == 0 else -10
        np.testing.assert_array_equal(items.ravel("F"), seen_items)
        np.testing.assert_array_equal(steps.ravel("F"), seen_steps)
        pairs = set(zip(groups.ravel("F").tolist(), seen_groups.tolist(), strict=True))
        assert len(pairs) == len(set(seen_groups)) == tiles + 1 and (-10, -10) in pairs
        tile = items[:64, :64] // each
        assert (lds == -1).all() or (lds == (tile.T if np.ptp(steps[:, 0]) else tile)).all()


def write(name, sizes, data):
    Path(name).write_bytes(msgpack.packb({"sizes": sizes, "data": data}))


def test_the_first_size_is_the_fast_one():
    write("x.dat", [2, 3], [0, 1, 2, 3, 4, 5])
    assert matrices.read("x.dat").tolist() == [[0, 2, 4], [1, 3, 5]]


def test_pictures():
    pytest.importorskip("matplotlib")
    write("LDS_A.dat", [2, 2], [-1] * 4)
    write("$x_$.dat", [3, 2], [0, -10, -10, 7, -10, -10])
    assert run("show-matrix LDS_A.dat").out == "Wrote LDS_A.png\n"
    assert "3x2 cells" in run("show-matrix $x_$.dat --output a.png -v").out
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")
    assert run("show-matrix LDS_A.dat --output a.png b.png").code == 109


def test_damaged_files_are_read_or_refused():
    write("x.dat", [2**40, 2**40], [1])
    huge, claims = (
        Path("x.dat").read_bytes(),
        b"\x82\xa5sizes\x92\x01\x01\xa4data\xdd\xff\xff\xff\xff",
    )
    write("x.dat", [4, 3], [300] * 12)
    refused = 0
    for data in [huge, claims, b"\x91" * 10**5, *damaged(Path("x.dat").read_bytes(), 400)]:
        Path("x.dat").write_bytes(data)
        try:
            assert matrices.read("x.dat").size <= len(data)
        except rr.Error:
            refused += 1
    assert refused > 300
