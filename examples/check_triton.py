"""Finding a missing mask and a race in a Triton kernel, on a CPU. It needs Triton and PyTorch."""

import torch
import triton
import triton.language as tl

from rocroller import emulator


@triton.jit
def faulty_sum(x, total, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + offsets)  # no mask: the last block reads past the end
    part = tl.sum(tl.where(offsets < n, values, 0))
    tl.store(total, tl.load(total) + part)  # a race: every block updates the same word


@triton.jit
def sound_sum(x, total, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + offsets, mask=offsets < n, other=0)
    tl.atomic_add(total, tl.sum(values))


def emulate(kernel, x):
    total = torch.zeros(1)
    with emulator.run_triton("gfx942") as report:
        kernel[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, total, len(x), BLOCK=256)
    return total, report


x = torch.arange(1000.0)

_, report = emulate(faulty_sum, x)
print(report)
found = {(finding.kind, finding.line.text.partition("# ")[2][:7]) for finding in report.findings}
assert found == {("bounds", "no mask"), ("global-race", "a race:")}

total, report = emulate(sound_sum, x)
report.check()
assert total == x.sum()
print("The sound kernel matches PyTorch, with no finding")
