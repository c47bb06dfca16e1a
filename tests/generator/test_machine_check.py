"""The checker of machine code, on a sound kernel with one fault put in."""

import numpy as np
import pytest
from support.waves import HandKernel, Tiles, elements

from rocroller import settings
from rocroller.amd.asm import check
from rocroller.amd.asm.allocate import allocate
from rocroller.amd.asm.mir import Inst, Kind, new
from rocroller.dtypes import f16, f32
from rocroller.errors import InternalError
from rocroller.expr import less
from rocroller.target import lookup

TARGET = lookup("gfx942")


@pytest.fixture
def code():
    k = HandKernel("gfx942")
    wave, tiles = k.wave, Tiles(k, f16)
    a, b = (tiles.operand(np.ones((16, 16))) for _ in range(2))
    total, trip = tiles.accumulator(), wave.variable(0)
    wave.set(total, [0] * 4)
    with wave.loop(hot=True):
        dot = tiles.accumulator()
        wave.multiply(tiles.instruction, dot, (a, b), total, None)
        wave.compute("exp2", f32, elements(dot), into=elements(total))
        wave.assign(trip, trip + 1)
        wave.leave_unless(less(trip, 3))
    tiles.result(total)
    found = [*wave.builder.instructions(), Inst(Kind.SALU, "s_endpgm")]
    check.registers(found, TARGET, "selection")
    return found


def place(code, op):
    return next(at for at, inst in enumerate(code) if inst.op.startswith(op))


def replace(code, op, operand, other):
    at = place(code, op)
    code[at] = code[at].renamed({code[at].operands[operand]: other})


def product(code):
    return code[place(code, "v_mfma")].operands


def move(code, op, to):
    code.insert(to, code.pop(place(code, op)))


def forget_reads(code):
    code[place(code, "v_exp")].uses = ()


FAULTS = [
    ("on some path", lambda code: code.pop(place(code, "v_mov"))),
    ("on some path", lambda code: move(code, "v_mfma", place(code, "s_cbranch") - 1)),
    ("no label", lambda code: code.pop(place(code, ".Lk_loop"))),
    ("label twice", lambda code: code.insert(0, code[place(code, ".Lk_loop")])),
    ("ends the kernel", lambda code: code.pop()),
    ("cannot reach", lambda code: product(code)[3].var.move_to("a")),
    ("cannot reach", lambda code: replace(code, "s_cmp", 0, new("v"))),
    ("aligned", lambda code: replace(code, "v_mfma", 1, new("v", 4)[1:3])),
    ("past the end", lambda code: replace(code, "v_mfma", 1, new("v").var.slice(0, 2))),
    ("wrong size", lambda code: replace(code, "v_mfma", 0, new("v", 16))),
    ("overwrites a factor", lambda code: replace(code, "v_mfma", 1, product(code)[0][:2])),
    ("unlike its result", lambda code: replace(code, "v_mfma", 3, new("a", 4))),
    ("does not list", forget_reads),
    ("shared", lambda code: setattr(product(code)[3].var, "shared", True)),
]


@pytest.mark.parametrize(("words", "corrupt"), FAULTS)
def test_a_fault_before_allocation(code, words, corrupt):
    corrupt(code)
    with pytest.raises(InternalError, match=f"after selection.*{words}"):
        check.registers(code, TARGET, "selection")


@pytest.mark.parametrize("fault", [None, "shared place", "dead at the back edge", "odd place"])
def test_a_fault_of_allocation(code, fault):
    allocation = allocate(code)
    _, a, b, _ = product(code)
    counter = code[place(code, "s_cmp")].operands[0]
    if fault == "shared place":
        a.var.place = b.var.place
    elif fault == "dead at the back edge":  # a straight line would have no fault
        late = new("v", fixed=a.var.place)
        code.insert(
            place(code, "s_cmp"), Inst(Kind.VALU, "v_mov_b32", (late, counter), (late,), (counter,))
        )
        allocation.placed.append(late.var)
    elif fault == "odd place":
        a.var.place = 101
    allocation.bind()
    if fault is None:
        return check.registers(code, TARGET, "allocation")
    with pytest.raises(InternalError, match="aligned" if fault == "odd place" else "v_mfma.*path"):
        check.registers(code, TARGET, "allocation")


@pytest.mark.parametrize(
    ("words", "corrupt"),
    [
        ("depends on", lambda code: move(code, "v_exp", place(code, "v_mfma"))),
        ("depends on", lambda code: move(code, "v_exp", place(code, "s_cbranch"))),
        ("lost", lambda code: code.pop(place(code, "v_exp"))),
    ],
)
def test_a_fault_of_scheduling(code, words, corrupt):
    before = list(code)
    check.same_meaning(before, code, "scheduling")
    corrupt(code)
    with pytest.raises(InternalError, match=words):
        check.same_meaning(before, code, "scheduling")


def defined_under_one_test(used_under):
    k = HandKernel("gfx942")
    wave, count, word = k.wave, k.wave.variable(k.number(1)), k.wave.registers(1)
    with wave.when(less(0, count)):
        wave.set(word, [0])
    with wave.when(used_under(wave, count)):
        k.write([word])
    return k.finish()


def another_test(wave, count):
    return less(1, count)


def the_test_of_a_new_value(wave, count):
    wave.assign(count, count + 1)
    return less(0, count)


def test_a_value_may_be_used_under_the_test_that_it_was_defined_under():
    defined_under_one_test(lambda wave, count: less(0, count))


@pytest.mark.parametrize("test", [another_test, the_test_of_a_new_value])
def test_but_under_no_other(test):
    with pytest.raises(InternalError, match=r"buffer_store.*on some path"):
        defined_under_one_test(test)
    with settings.override(enforce_graph_constraints=False):
        defined_under_one_test(test)
