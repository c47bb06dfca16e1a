"""Hopper kernels on the card."""

import subprocess
import sys
import threading

import numpy as np
import pytest
from support.hopper import ELEMENTWISE, VARIANTS, samples

import rocroller as rr
from rocroller.command.reference import reference

torch = pytest.importorskip("torch")
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not rr.runtime.local_gpu("sm_90a"), reason="needs an H100 or H200"),
]

GUARD = 7


def random(*shape, dtype=rr.bf16):
    scale = 1 if dtype.kind == "float" else 30
    return (torch.randn(shape, device="cuda") * scale).to(getattr(torch, dtype.numpy_name))


def inside_guards(shape, dtype, turned, margin):
    """A random array in the middle of a larger one, and that one."""
    stored = (*shape[:-2], shape[-1], shape[-2]) if turned else shape
    whole = random(*(extent + 2 * margin for extent in stored), dtype=dtype)
    part = whole[tuple(slice(margin, margin + extent) for extent in stored)]
    return part.mT if turned else part, whole


def check(result, x, w, epilogue=lambda product: product, slope=1.0):
    """Each element is within the rounding of its sum, times `slope`, and of its own type."""
    # The tensor cores keep 14 bits of an fp8 sum, and cut off the 24th of others.
    gain = slope * x.dtype.is_floating_point * (2**-11 if x.element_size() == 1 else 2**-19)
    x, w = x.double(), w.double()
    exact, floating = epilogue(x @ w.mT), result.dtype.is_floating_point
    info = torch.finfo(result.dtype if floating else torch.float64)
    bound = (
        x.abs() @ w.abs().mT * gain + exact.abs() * max(info.eps / 2, 1e-6) + info.tiny * info.eps
    )
    assert result.shape == exact.shape
    assert ((result.double() - exact.clamp(info.min, info.max)).abs() <= bound).all()


@pytest.mark.parametrize("name", VARIANTS)
def test_variant_on_ragged_shapes_and_strides(name):
    variant = VARIANTS[name]
    kernel, step = variant.compile(), max(variant.align // 2, 1) if variant.align < 16 else 16
    shapes = [
        (512, 768, 512),
        (1040, 1296, 1104),
        (16, 16, 16),
        (48, 32, 0),
        (step * 21, step * 5, step * 67),
    ]
    if not {"x", "y"} & {*variant.transposed}:
        shapes += [(333, 80, 256), (1, 48, 64)]
    for shape in shapes:
        made = [inside_guards(*layout, step) for layout in variant.layouts(*shape)]
        (x, w, bias, r, y), whole = (part for part, _ in made), made[-1][1]
        y.fill_(GUARD)
        before = whole.clone()
        for _ in range(2):  # the second launch finds the workspace as the first left it
            kernel(x, w, bias, r, out=y)
        if variant.fused:

            def epilogue(product, bias=bias, r=r):
                return torch.nn.functional.silu(product + bias.double()) * r.double()

            check(y, x, w, epilogue, 1.1 * r.double().abs())
        else:
            check(y, x, w)
        y.fill_(GUARD)
        assert torch.equal(whole.view(torch.uint8), before.view(torch.uint8))


@pytest.mark.parametrize("name", VARIANTS)
def test_same_bits_on_100_repeats(name):
    variant = VARIANTS[name]
    kernel = variant.compile()
    inputs = [inside_guards(*layout, 0)[0] for layout in variant.layouts(1552, 2064, 2080)[:4]]
    first, *others = (kernel(*inputs).contiguous().view(torch.uint8) for _ in range(100))
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("seed", range(24))
def test_matmul_on_random_shapes(seed):
    rng = np.random.default_rng(seed)
    dtype = (rr.bf16, rr.f16, rr.fp8, rr.bf16, rr.f32, rr.i8)[seed % 6]
    step = 16 if seed % 4 else 1
    m, n, k = (int(2 ** rng.uniform(0, 12) // s * s + s) for s in (1, step, step))
    x, w = (inside_guards((rows, k), dtype, rng.random() < 0.3, step)[0] for rows in (m, n))
    check(rr.matmul(x, w.T), x, w)


@pytest.mark.parametrize(
    "name", ["fused", "ping_pong_buffers", "swapped", "split_in_cluster", "split_in_two", "skinny"]
)
def test_an_epilogue_with_every_kind_of_input_and_three_outputs(name):
    def layer(x, w, scale, rows, columns, mask, first, second):
        y = (x @ w.T * scale * rows + columns) * first + second
        return y, rr.where(mask, y, 0).astype(rr.bf16), (x @ w.T).astype(rr.f16)

    x, w, first = random(2, 328, 520), random(400, 520), random(2, 328, 400)
    scale, rows, columns = (random(*shape, dtype=rr.f32) for shape in [(), (328, 1), (400,)])
    mask, second = random(400) > 0, random(400, 328, dtype=rr.f16).T
    inputs = (x, w, scale, rows, columns, mask, first, second)
    wide, masked, product = rr.compile(layer, *inputs, solution=VARIANTS[name].fields)(*inputs)
    gain = (scale * rows * first).double()
    check(wide, x, w, lambda p: p * gain + columns.double() * first + second, gain.abs() + 0.1)
    check(product, x, w)
    assert torch.equal(masked, torch.where(mask, wide, 0).bfloat16())


def test_broadcast_batches_and_rows():
    x, w = random(3, 200, 64), random(1, 96, 64).expand(3, -1, -1)
    check(rr.matmul(x, w.mT), x, w)
    row = random(1, 64).expand(200, -1)
    check(rr.matmul(row, w[0].T), row, w[0])


def test_c_is_not_read_when_beta_is_zero_and_may_be_the_output():
    x, w, c = random(300, 128), random(264, 128), random(300, 264)
    tensors = [
        rr.command.Tensor(*each)
        for each in (
            ("A", rr.bf16, ("m", "k"), "k"),
            ("B", rr.bf16, ("n", "k"), "k"),
            ("C", rr.bf16, ("m", "n"), "n"),
            ("D", rr.bf16, ("m", "n"), "n"),
        )
    ]
    command = rr.command.gemm(*map(rr.command.Operand, tensors[:2]), *tensors[2:])
    for fields in ({"ping_pong": False}, {"ping_pong": True}):
        kernel = rr.compile(command, arch="sm_90a", solution=fields)
        check(kernel(A=x, B=w, C=c * torch.nan, alpha=1.0, beta=0.0), x, w)
        d = c.clone()
        kernel(A=x, B=w, C=d, alpha=2.0, beta=0.5, out=d)
        check(d, x, w, lambda product: 2 * product + c.double() / 2, 2.0)


def test_tensors_over_4_gib():
    x, w = random(2**20 + 8, 16).repeat(1, 129), random(2064, 2064)
    y = rr.matmul(x, w.T)
    check(y[-300:], x[-300:], w)
    doubled = rr.compile(lambda y: y * 2, y)(y)
    assert torch.equal(doubled[-300:], y[-300:] * 2)


def test_fp8_sums_are_as_accurate_as_scaled_mm():
    x, w, one = (
        random(1024, 8192, dtype=rr.fp8),
        random(1024, 8192, dtype=rr.fp8),
        torch.ones((), device="cuda"),
    )
    ours = rr.matmul(x, w.T, out_dtype=rr.f32)
    theirs = torch._scaled_mm(x, w.T, one, one, out_dtype=torch.float32)
    exact = x.double() @ w.double().T
    assert (ours - exact).norm() <= 1.01 * (theirs - exact).norm()


def test_a_chain_of_kernels_reads_what_the_last_one_wrote():
    """Each starts before the last has ended, and reuses the memory of the one before."""
    x, shift = random(2048, 1024), torch.eye(1024, device="cuda", dtype=torch.bfloat16).roll(1, 1)
    negate, y = rr.compile(lambda y: -y, x), x
    rr.matmul(x, shift)
    torch.cuda._sleep(10**8)  # so that the launches queue up
    for _ in range(100):
        y = negate(rr.matmul(y, shift))
    assert torch.equal(y, x.roll(100, 1))


@pytest.mark.parametrize("layout", ["dense", "odd", "crossed"])
@pytest.mark.parametrize("name", ELEMENTWISE)
def test_elementwise_matches_numpy(name, layout):
    function, dtype = ELEMENTWISE[name]
    shape = (37, 53) if layout == "odd" else (48, 80)
    x, y = samples(dtype, shape, 1), samples(dtype, shape, 2)
    y = np.asfortranarray(y) if layout == "crossed" else y
    kernel = rr.compile(function, x, y, arch="sm_90a")
    flat = len(kernel.command.axes) == 1
    values = {"x": x.ravel() if flat else x, "y": y.ravel() if flat else y}
    sizes = dict(zip(kernel.command.axes, values["x"].shape, strict=True))
    expected = reference(kernel.command, values, sizes).values()
    for result, wanted in zip(kernel(x, y), expected, strict=True):
        result, wanted = (each.astype(np.float64).ravel() for each in (result, wanted))
        slack = 2.0 ** (3 - dtype.mantissa) if name.startswith("functions") else 0
        np.testing.assert_allclose(result, wanted, rtol=slack, atol=slack)


@pytest.mark.parametrize(
    "solution", [rr.Solution(), {"tile": (3, 40, 1)}, {"workgroup_size": (8, 12)}], ids=str
)
def test_elementwise_in_place_with_any_tile(solution):
    x, bias = random(100, 200), random(200)
    wanted = x + bias
    rr.compile(lambda x, bias: x + bias, x, bias, solution=solution)(x, bias, out=x)
    assert torch.equal(x, wanted)


def test_threads_with_their_own_streams():
    kernel, results = VARIANTS["stream_k"].compile(), []
    x, w, r = random(1024, 4096), random(768, 4096), random(1024, 768)
    torch.cuda.synchronize()

    def work():
        stream = torch.cuda.Stream()
        outputs = [kernel(x, w, r[0], r, stream=stream) for _ in range(20)]
        stream.synchronize()
        results.extend(outputs)

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    check(results[0], x, w)
    assert len(results) == 80 and all(torch.equal(results[0], each) for each in results)


def test_ranges_reach_nvtx(capfd):
    x = random(64, 64)
    with rr.settings.override(nvtx=True), rr.trace.range("outer"):
        assert rr.trace._profiler("nvtx")
        check(rr.matmul(x, x.T), x, x)
    assert "NVTX" not in capfd.readouterr().err


@pytest.mark.parametrize("flags", ["", "--type_A=bf16 --type_B=bf16 --trans_A=T --trans_B=N"])
def test_the_client_takes_the_card(flags):
    command = [
        sys.executable,
        "-m",
        "rocroller",
        "gemm",
        "--M=520",
        "--N=776",
        "--K=512",
        *flags.split(),
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "Correct" in done.stdout and "sm_90a" in done.stdout + done.stderr, done.stderr
