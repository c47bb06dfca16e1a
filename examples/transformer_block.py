"""A PyTorch transformer block whose linear layers are rocroller's. CPU tensors are emulated."""

import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

import rocroller as rr


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.project = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU())
        self.down = nn.Linear(4 * width, width)

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.project(attended.transpose(1, 2).flatten(2))
        return x + self.down(self.up(self.norm2(x)))


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
block = Block(width=64, heads=4).to(device, torch.bfloat16)
x = torch.randn(2, 12, 64).to(device, torch.bfloat16)

with torch.inference_mode():
    expected = block(x)
    for name in ("qkv", "project", "down"):
        setattr(block, name, rr.nn.Linear.of(getattr(block, name)))
    block.up = rr.nn.Linear.of(block.up[0], activation="gelu")  # one kernel in place of two
    torch.testing.assert_close(block(x), expected, atol=2e-2, rtol=2e-2)
print(f"the block on {device} matches PyTorch")
