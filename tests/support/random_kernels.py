"""One random kernel of each family, for any chip. It runs on that chip's GPU if there is one.

Each function takes a seed and a chip, and raises if a result is wrong. It gives False if the
random fields of a Solution conflict, and a chip that lacks a type raises UnsupportedError.
"""

import random
from dataclasses import replace

import numpy as np

import rocroller as rr
from rocroller.errors import InternalError
from rocroller.runtime import choosing
from rocroller.target import lookup
from support import experts, gemms, hopper, layers, random_functions, random_gemms, random_views
from support.amd_groups import grouped_gemm
from support.attention import random_amd_solution, random_problem, random_shifted
from support.groups import check_random_sort
from support.scatters import Merged


def _gpu(arch):
    return rr.runtime.local_gpu(arch)


def _unless_refused(generate):
    try:
        return generate()
    except InternalError:
        raise
    except rr.Error:
        return None


def _product(seed, arch, on_amd, on_hopper):
    """With every other seed the Solution is the chooser's, and so must fit."""
    is_chosen = seed % 2
    if not lookup(arch).is_amd:
        case = _unless_refused(lambda: on_hopper(seed)) if not is_chosen else on_hopper(seed, True)
    else:
        case = random_gemms.chosen_gemm(seed, [arch], on_amd) if is_chosen else on_amd(seed, [arch])
    if case is None:
        return False
    kernel = gemms.generate(case) if is_chosen else _unless_refused(lambda: gemms.generate(case))
    if kernel:
        gemms.check(case, kernel, gpu=_gpu(arch))
    return bool(kernel)


def product(seed, arch):
    return _product(seed, arch, random_gemms.random_gemm, random_gemms.hopper_gemm)


def quantised_product(seed, arch):
    return _product(seed, arch, random_gemms.quantised_gemm, random_gemms.quantised_hopper_gemm)


def several_products(seed, arch):
    pick = random.Random(seed)
    m, n, k, rank = pick.randint(1, 150), 2 * pick.randint(1, 90), pick.randint(17, 200), 16
    k += -k % pick.choice([1, 8, 8])
    if seed % 2:
        function = pick.choice([*layers.LORAS.values()])
        args = [layers.whole_numbers(*shape) for shape in ((m, k), (n, k), (m, rank), (n, rank))]
        found = rr.compile(function, *args, arch=arch)(*args)
        np.testing.assert_array_equal(found, function(*(x.astype(np.float64) for x in args)))
    else:
        function, exact = pick.choice([*layers.PRODUCTS.values()])
        # gfx90a's matrix instructions take f16's denormals for zeros.
        args = [np.where(abs(x) < 2.0**-14, 0, x) for x in layers.weights(m, n, k, rr.f16)]
        layers.assert_close(rr.compile(function, *args, arch=arch)(*args), exact, *args)
    return True


def _compiled_for(arch):
    return lambda function, examples: rr.compile(function, *examples, arch=arch, align=1)


def elementwise(seed, arch):
    def run(function, examples, call):
        return _compiled_for(arch)(function, examples)(*call)

    return bool(random_functions.check(seed, run)["right"])


def views(seed, arch):
    return bool(random_views.check(seed, _compiled_for(arch))["right"])


def scatters(seed, arch):
    Merged(seed, rows=seed % 2).run(arch)
    return True


def rows(seed, arch):
    """The kernel is chosen for one shape, and then meets another."""
    pick = random.Random(seed)
    function, exact = pick.choice([*layers.ROWS.values()])
    dtype, step = pick.choice([rr.f32, rr.f16, rr.bf16]), pick.choice([1, 8, 8])
    height, width, used = (step * round(2 ** pick.uniform(0, most)) for most in (12, 16, 11))
    examples = rr.spec((height, width), dtype), rr.spec((width,), dtype)
    with rr.settings.override(batch_invariant=pick.random() < 0.2):
        kernel = rr.compile(function, *examples, arch=arch, align=1 if step == 1 else None)
    args = layers.normal(pick.randint(1, 9), used, dtype=dtype), layers.normal(used, dtype=dtype)
    layers.assert_close(kernel(*args), exact, *args)
    return True


def quantising(seed, arch):
    """The codes and scales are the host's, bit for bit."""
    pick = random.Random(seed)
    by_block = [(x, (1, pick.choice([16, 32, 128, None]))) for x in (rr.fp8, rr.fp8_fnuz, rr.i8)]
    dtype, block = pick.choice([*by_block, (rr.fp4, None), (rr.fp6, None), (rr.bf8, None)])
    x = layers.normal(pick.randint(1, 40), 32 * pick.randint(1, 30), dtype=rr.bf16)
    found = rr.compile(lambda x: rr.quantize(x, dtype, block=block), x, arch=arch)(x)
    expected = rr.quantize(x, dtype, block=block)
    for ours, theirs in ((found.data, expected.data), (found.scales, expected.scales)):
        assert ours.tobytes() == theirs.tobytes()
    return True


def attention(seed, arch):
    """With the chosen Solution, or a random one."""
    pick, target = random.Random(seed), lookup(arch)
    problem = (random_shifted if seed % 5 == 0 else random_problem)(seed, 200)
    if seed % 2:
        solutions = choosing.chosen(problem.command, target, problem.sizes, {})
    elif target.is_amd:
        solutions = [random_amd_solution(pick) for _ in range(10)]
    else:
        solutions = [hopper.random_chain_solution(pick, problem)]
    for solution in solutions:
        if launch := _unless_refused(lambda: problem.launch(solution, arch)):  # noqa: B023
            launch.run()
            problem.check()
            return True
    assert not seed % 2, "no chosen Solution fits"
    return False


def groups(seed, arch):
    if not lookup(arch).is_amd:
        return hopper.run_random_groups(seed, _gpu(arch), 200, 12)
    case = grouped_gemm(seed, [arch])
    if seed % 2:
        case = replace(case, solution={})
    if kernel := case.generate() if seed % 2 else _unless_refused(case.generate):
        case.check(kernel, seed, _gpu(arch))
    return bool(kernel)


def grouped_calls(seed, arch):
    experts.check_random_product(seed, arch)
    return True


def sorts(seed, arch):
    check_random_sort(seed, arch, gpu=_gpu(arch))
    return True


def layers_of_experts(seed, arch):
    experts.check_random_layer(seed, arch)
    return True


FAMILIES = [
    product,
    quantised_product,
    several_products,
    elementwise,
    views,
    scatters,
    rows,
    quantising,
    attention,
    groups,
    grouped_calls,
    sorts,
    layers_of_experts,
]
