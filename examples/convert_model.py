"""A model with int4 weights, and a gradient through it. CPU tensors are emulated."""

import copy

import torch
from torch import nn

import rocroller as rr

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
original = nn.Sequential(nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 128))
original = original.to(device, torch.bfloat16)

model = rr.nn.convert(copy.deepcopy(original), weights="int4")
print(model)

x = torch.randn(8, 128, device=device, dtype=torch.bfloat16, requires_grad=True)
ours, theirs = (torch.autograd.grad(each(x).sum(), x)[0] for each in (model, original))
error = ((ours - theirs).norm() / theirs.norm()).item()
assert error < 0.25
print(f"the gradient on {device} matches that with bf16 weights, but for {error:.0%} from int4")
