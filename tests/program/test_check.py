"""The checker refuses malformed Programs, and layouts hold each element once."""

import itertools

import numpy as np
import pytest

from rocroller.command import Tensor, node
from rocroller.dtypes import f16, f32
from rocroller.errors import InternalError
from rocroller.hopper.fragment import wgmma_layout
from rocroller.layout import LANE, REGISTER, THREAD, WAVE, Digit, Layout
from rocroller.program.build import Builder, Tile, add, full, load, reduce, whole, window
from rocroller.target import CHIPS

X, Y = (Tensor(name, f32, ("m", "n"), "n") for name in "xy")
ROWS = Tensor("rows", f32, ("m",), "m")


def escaping(program, m):
    kept = []
    program.loop(lambda n: kept.append(n), [], "n", 8)
    program.store(window(ROWS, m), reduce("add", load(window(X, m, kept[0])), kept[0]))


def state_after_its_loop(program, m):
    kept = []
    program.loop(lambda n, total: kept.append(total) or [total], [full(0, f32, m)], "n", 8)
    program.store(window(ROWS, m), kept[0])


def state_that_gains_an_axis(program, m):
    step = lambda n, total: [total + load(window(X, m, n))]  # noqa: E731
    program.store(window(ROWS, m), *program.loop(step, [full(0, f32, m)], "n", 8))


def split_loop_that_stores(program, m):
    def step(n, total):
        program.store(window(Y, m, n), total)
        return [total]

    program.loop(step, [full(0, f32, m)], "n", 8, merge=add)


def untyped(program, m):
    terms = load(window(ROWS, m)).node, node.constant(1, f16)
    program.store(window(ROWS, m), Tile(node.node("add", f32, terms)))


FAULTS = {
    "stores nothing": lambda program, m: None,
    "outside its loop": escaping,
    "does not give it": state_after_its_loop,
    "cannot be <state": state_that_gains_an_axis,
    "may be split": split_loop_that_stores,
    "cannot take": untyped,
    "is not f16": lambda p, m: p.store(window(ROWS, m), full(0, f16)),
    "lacks an axis": lambda p, m: p.store(window(ROWS, m), load(window(X, m, whole("n", 8)))),
    "stored again": lambda p, m: p.store(window(ROWS, 0), full(0, f32)),
    "two extents": lambda p, m: p.store(
        window(Y, m, whole("n", 8)), load(window(X, m, whole("n", 16)))
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_malformed_program_is_refused(fault):
    program = Builder()
    FAULTS[fault](program, *program.items(m=4))
    with pytest.raises(InternalError, match=fault):
        program.finish()


def assert_each_element_once(layout, **counts):
    numbers = dict(zip(counts, np.indices(counts.values()), strict=True))
    positions = {axis: layout.position(axis, **numbers) for axis in layout.digits}
    held = zip(*(position.flat for position in positions.values()), strict=True)
    assert sorted(held) == [*itertools.product(*(range(layout.extent(a)) for a in layout.digits))]
    for owner, number in numbers.items():
        assert (layout.number(owner, **positions) == number).all()


def test_the_results_of_every_matrix_instruction():
    for chip in CHIPS.values():
        for instruction in chip.instructions:
            registers = instruction.size**2 // chip.wave_size
            layout = instruction.result_layout(chip.wave_size)
            assert_each_element_once(layout, lane=chip.wave_size, register=registers)
    assert_each_element_once(wgmma_layout("m", "n", 24), wave=4, lane=32, register=12)


def test_refining_keeps_every_position_or_refuses():
    layout = Layout({"n": (Digit(REGISTER, 3), Digit(THREAD, 16)), "m": (Digit(THREAD, 12, 16),)})
    refined = layout.refined(THREAD, (Digit(LANE, 64), Digit(WAVE, 3)))
    thread = np.arange(192)
    for axis in "mn":
        found = refined.position(axis, lane=thread % 64, wave=thread // 64)
        assert (found == layout.position(axis, thread=thread)).all()
    with pytest.raises(ValueError, match="cannot be spelled"):
        Layout({"n": (Digit(THREAD, 48),)}).refined(THREAD, (Digit(LANE, 64), Digit(WAVE, 3)))
