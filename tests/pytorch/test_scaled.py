"""Quantised operands of PyTorch's tensors: in its graphs, its files and its modules."""

import copy
import io
import subprocess
import sys
from pathlib import Path

import pytest

import rocroller as rr

torch = pytest.importorskip("torch")
on_the_cpu = pytest.mark.parametrize("device", ["cpu"], indirect=True)
N, K = 32, 128


def parts(device="cpu"):
    return {
        "data": torch.randint(0, 256, (N, K // 2), dtype=torch.uint8, device=device),
        "scales": 2.0 ** torch.randint(-2, 1, (N, 2), device=device).half(),
        "zeros": torch.randint(0, 16, (N, 2), dtype=torch.uint8, device=device),
        "global_scale": 0.5,
        "order": torch.randperm(K, device=device).int(),
    }


def wrapped(parts):
    return rr.scaled(**parts, dtype=rr.u4, block=(1, 64))


def values(parts):
    codes = torch.stack([parts["data"] & 15, parts["data"] >> 4], -1).flatten(1).float()
    zeros, scales = (parts[name].repeat_interleave(64, 1) for name in ("zeros", "scales"))
    stored = (codes - zeros) * scales * parts["global_scale"]
    return torch.empty_like(stored).index_copy(1, parts["order"].long(), stored)


def inputs(rows=3):
    return torch.randint(-2, 3, (rows, K)).bfloat16()


def result(x, parts):
    return (x.float() @ values(parts).T).bfloat16()


def layer_of(parts):
    layer = rr.nn.Linear(K, N, bias=False, device="meta")
    layer.weight = wrapped(parts)
    return layer


def reloaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()))


def test_copies_keep_the_values(device):
    own = parts(device)
    w = wrapped(own)
    for each in (w, copy.deepcopy(w), reloaded(w), w.to(device), reloaded(w.T).T, rr.shuffle(w)):
        assert torch.equal(each.dequantize(), values(own))
    assert copy.deepcopy(w).zeros.data_ptr() != w.zeros.data_ptr()


def test_to_moves_every_tensor_and_converts_none():
    w = wrapped(parts())
    assert all(x.is_meta for x in w.to("meta")._arrays if isinstance(x, torch.Tensor))
    for attempt in (lambda: w.to(torch.half), lambda: w.to("cpu", dtype=torch.half)):
        with pytest.raises(rr.Error, match="keeps its types"):
            attempt()


@pytest.mark.slow
def test_another_process_loads_it(tmp_path):
    torch.save(wrapped(parts()), tmp_path / "w.pt")
    program = "import torch, rocroller; assert torch.load('w.pt').dequantize().shape == (32, 128)"
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


def test_ocp_tensors_convert_exactly(device):
    codes = torch.arange(256, device=device).byte().view(torch.float8_e4m3fn).view(2, 128)
    scales = torch.tensor([0.3, 5.0], device=device)
    w, factor = rr.convert_fp8(rr.scaled(codes, scales), "gfx942")
    assert (w.data.dtype, w.data.device, factor) == (torch.float8_e4m3fnuz, codes.device, 1.0)
    converted, original = w.data.float() * w.scales, codes.float() * scales[:, None]
    torch.testing.assert_close(converted, original, rtol=0, atol=0, equal_nan=True)


@on_the_cpu
@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_whole_graph(device, dynamic):
    own = parts()
    layer, w = layer_of(own), wrapped(own)

    @torch.compile(fullgraph=True, dynamic=dynamic, backend="aot_eager")
    def three_ways(x, own):
        return rr.matmul(x, w.T), rr.matmul(x, wrapped(own).T), layer(x)

    for rows in (3, 5) if dynamic else (3,):
        x = inputs(rows)
        assert all(torch.equal(y, result(x, own)) for y in three_ways(x, own))


@on_the_cpu
@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_int8_rows_and_an_expert_in_a_graph(device, dynamic):
    codes, scales = torch.randint(-9, 9, (2, N, K), dtype=torch.int8), torch.rand(2, N)
    stack = rr.scaled(codes, scales)

    @torch.compile(fullgraph=True, dynamic=dynamic, backend="aot_eager")
    def product(x, scale):
        return rr.matmul(rr.scaled(x, scale), stack[1].T) + 1

    wanted = 0.3 * codes[0].float() @ (codes[1] * scales[1, :, None]).T
    for scale in (0.3, torch.tensor(0.3)):
        torch.testing.assert_close(product(codes[0], scale), wanted.bfloat16() + 1)


@on_the_cpu
@pytest.mark.parametrize("strict", [False, True])
def test_export(device, strict):
    own, x, file = parts(), inputs(), io.BytesIO()
    torch.export.save(torch.export.export(layer_of(own), (x,), strict=strict), file)
    assert torch.equal(torch.export.load(io.BytesIO(file.getvalue())).module()(x), result(x, own))


@on_the_cpu
def test_a_call_as_exported_programs_store_it(device):
    text, own, x = (
        (Path(__file__).parents[1] / "samples" / "call-2.txt").read_text(),
        parts(),
        inputs(),
    )
    tensors = [x, *(own[name] for name in ("data", "scales", "zeros", "order"))]
    (y,) = torch.ops.rocroller.call(text, "", tensors, [1, 64, N, K], [0.5])
    assert torch.equal(y, result(x, own))


@on_the_cpu
def test_a_layer_with_a_scaled_weight(device):
    own, x = parts(), inputs()
    model = torch.nn.Sequential(layer_of(own)).to(torch.float16).bfloat16().type(torch.float32)
    assert (model[0].weight.scales.dtype, list(model.parameters())) == (torch.float16, [])
    for each in (model, copy.deepcopy(model), rr.jit(model), rr.nn.Linear.of(model[0])):
        assert torch.equal(each(x), result(x, own))
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(model(x.float()), result(x, own))
    model.append(torch.nn.LayerNorm(N, dtype=torch.bfloat16))
    (kernel,) = rr.precompile(model, m=3)
    assert kernel.supports(x, model[0].weight, None)


class Experts(rr.nn.ScaledModule):
    def __init__(self, parts):
        super().__init__()
        self.gain, self.w = torch.nn.Parameter(torch.rand(N)), wrapped(parts)


def test_a_state_dict():
    own = parts() | {"global_scale": 0.3}
    saved = torch.nn.Sequential(Experts(own))
    state = reloaded(saved.state_dict())
    assert all(type(tensor) is torch.Tensor for tensor in state.values())
    in_place, assigned, emptied = (torch.nn.Sequential(Experts(parts())) for _ in range(3))
    address = in_place[0].w.data.data_ptr()
    in_place.load_state_dict(state)
    emptied.to("meta").to_empty(device="cpu").load_state_dict(state)
    assert assigned.to("meta")[0].w.zeros.is_meta
    assigned.load_state_dict(state, assign=True)
    for model in (in_place, assigned, emptied):
        assert torch.equal(model[0].w.dequantize(), values(own))
        assert torch.equal(model[0].gain, saved[0].gain)
    assert in_place[0].w.data.data_ptr() == address


def test_a_state_dict_of_another_format_is_refused():
    own, model = parts(), Experts(parts())
    state, signed = Experts(own).state_dict(), Experts(own)
    signed.w = rr.scaled(**own, dtype=rr.i4, block=(1, 64))  # the same tensors
    for wrong, reason in [
        (signed.state_dict(), "the checkpoint has the dtype 'i4'"),
        (state | {"w.scales": own["scales"].bfloat16()}, "scales must be torch.float16"),
        ({key: x for key, x in state.items() if key != "w.zeros"}, "lacks its w.zeros"),
        (state | {"w": torch.zeros(N, K)}, "load weights in floats before"),
    ]:
        with pytest.raises(RuntimeError, match=reason):
            model.load_state_dict(wrong, strict=False)
    with pytest.raises(RuntimeError, match=r"Missing key.*w\.data"):
        model.load_state_dict({"gain": state["gain"]})
    with pytest.raises(rr.Error, match="only PyTorch's tensors"):
        model.w = rr.scaled(own["data"].numpy(), None, rr.u4)
