"""Grouped products and layers of experts beside torch._grouped_mm, measured on one H100 or H200.

    python benchmarks/hopper_experts.py [--shape GxMxNxK] [--layer NAME] [--tokens T] [--skew S]
        [--equal] [--columns]

The method is that of hopper.py. Routing is random, and calls take several routings in turn, so that
L2 holds no expert's weights. With a skew S, the i-th expert's share of the rows goes as i^-S.
For products, --equal gives each group as many rows, and --columns makes N the contiguous axis.
"""

import argparse
import math
import statistics
import sys

import torch
from grouped_kinds import LAYERS, STACKS
from hopper import COLD_BYTES, error, normal, race
from hopper_layers import copy_seconds
from quantised_arrays import decoded, grouped_product, random_array
from torch.nn import functional

import rocroller as rr

SHAPES = [
    (8, 8192, 14336, 4096),
    (128, 32768, 1536, 2048),
    (128, 512, 1536, 2048),
    (32, 4096, 4096, 7168),
]
TOKENS = [1, 64, 4096]
LARGEST_ERRORS = {"block_fp8": 0.06}  # of which nearly all comes from quantising the activations
LEAST_BITS = 4


def routing(tokens, choices, experts, skew):
    shares = torch.arange(1, experts + 1, device="cuda") ** -skew
    return torch.multinomial(shares.expand(tokens, experts), choices)


def routings(tokens, choices, experts, skew, expert_bytes):
    count = math.ceil(COLD_BYTES / (min(tokens * choices, experts) * expert_bytes))
    return [routing(tokens, choices, experts, skew) for _ in range(count)]


def ends_of(chosen, experts):
    return (chosen.flatten() <= torch.arange(experts, device="cuda")[:, None]).sum(1).int()


def print_mean(ratios):
    print(f"geometric mean {statistics.geometric_mean(ratios):.3f}, least {min(ratios):.3f}")


def compare_products(shapes, skew, are_equal, by_columns):
    print(f"\n{'grouped':<24}{'rocroller':>10}{'_grouped_mm':>13}   ratio   errors (µs, measured)")
    ratios = []
    for groups, m, n, k in shapes:
        x, w = normal(m, k), normal(groups, k, n).mT if by_columns else normal(groups, n, k)
        dealt = routings(m, 1, groups, skew, w[0].nbytes)
        if are_equal:
            dealt = [torch.arange(m, device="cuda") % groups]
        inputs = [(x, w.mT, ends_of(each, groups)) for each in dealt]
        wanted = grouped_product(x, w, inputs[0][2], torch.float64)
        functions = rr.grouped_matmul, torch._grouped_mm
        errors = [error(function(*inputs[0]), wanted) for function in functions]
        if not errors[0] <= 1.02 * errors[1]:
            sys.exit(f"our error is {errors[0]:.2e}, the peer's {errors[1]:.2e}")
        ours, theirs = (seconds * 1e6 for seconds in race(functions, inputs))
        ratios.append(theirs / ours)
        name, shown = f"{groups}×{m}×{n}×{k}", " ".join(f"{each:.2e}" for each in errors)
        print(f"{name:<24}{ours:10.1f}{theirs:13.1f}{ratios[-1]:8.3f}   {shown}")
    print_mean(ratios)


def torch_layer(x, w_in, w_out, experts, weights):
    """With no atomic and no padding, so that the compiler fuses all around the two products."""
    order, ends = experts.flatten().argsort(stable=True), ends_of(experts, len(w_in))
    gate, up = torch._grouped_mm(x[order // experts.shape[1]], w_in.mT, ends).chunk(2, -1)
    results = torch._grouped_mm(functional.silu(gate) * up, w_out.mT, ends)
    slots = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device="cuda"))
    return (results[slots.view_as(experts)].float() * weights[..., None]).sum(1).to(x.dtype)


def exact_layer(x, w_in, w_out, experts, weights):
    total = torch.zeros_like(x, dtype=torch.float64)
    for expert in experts.unique().tolist():
        tokens, choices = (experts == expert).nonzero(as_tuple=True)
        first, second = (decoded(w[expert]).double() for w in (w_in, w_out))
        gate, up = (x[tokens].double() @ first.T).chunk(2, -1)
        total[tokens] += (functional.silu(gate) * up) @ second.T * weights[tokens, choices, None]
    return total


def compare_layers(name, token_counts, kinds, skew):
    experts, choices, hidden, inner = LAYERS[name]
    shapes = (2 * inner, hidden), (hidden, inner)
    stacks = {kind: [STACKS[kind](random_array, experts, *x) for x in shapes] for kind in kinds}
    expert_bytes = 2 * 3 * hidden * inner
    copied = normal(2**28)
    bandwidth = 2 * copied.nbytes / copy_seconds([(copied,)])
    print(f"\n{name}, in µs, measured. A device copy moves {bandwidth / 1e9:.0f} GB/s.")
    names = "".join(f"{kind:>11}" for kind in kinds)
    print(f"{'tokens':<8}{'torch.compile':>14}{names}   ratio  of a copy")
    ratios = []
    for tokens in token_counts:
        x, weights = (
            normal(tokens, hidden) / math.sqrt(hidden),
            torch.rand(tokens, choices, device="cuda"),
        )
        inputs = [
            (each,)
            for each in routings(tokens, choices, experts, skew, expert_bytes * LEAST_BITS / 16)
        ]

        def of_routing(layer, kind, x=x, weights=weights):
            return lambda chosen: layer(x, *stacks[kind], chosen, weights)

        peer = of_routing(torch.compile(torch_layer, dynamic=False), "bf16")
        ours = [of_routing(rr.moe, kind) for kind in kinds]
        allowed = 1.02 * error(peer(*inputs[0]), of_routing(exact_layer, "bf16")(*inputs[0]))
        for kind, function in zip(kinds, ours, strict=True):
            found = error(function(*inputs[0]), of_routing(exact_layer, kind)(*inputs[0]))
            if not found <= LARGEST_ERRORS.get(kind, allowed):
                sys.exit(
                    f"with {kind} our error is {found:.2e}, and the peer's {allowed / 1.02:.2e}"
                )
        theirs, *seconds = race([peer, *ours], inputs)
        needed = statistics.mean(len(each.unique()) for (each,) in inputs) * expert_bytes
        ratios.append(theirs / seconds[0])
        cells = "".join(f"{each * 1e6:11.1f}" for each in seconds)
        share = needed / seconds[0] / bandwidth
        print(f"{tokens:<8}{theirs * 1e6:14.1f}{cells}{ratios[-1]:8.3f}{share:11.3f}")
    print_mean(ratios)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "--shape", action="append", type=lambda text: tuple(map(int, text.lower().split("x")))
    )
    parser.add_argument("--layer", action="append", choices=LAYERS)
    parser.add_argument("--tokens", action="append", type=int)
    parser.add_argument(
        "--weights", action="append", choices=STACKS, help="beside bf16; all by default"
    )
    parser.add_argument("--skew", type=float, default=0.0)
    parser.add_argument("--equal", action="store_true")
    parser.add_argument("--columns", action="store_true")
    options = parser.parse_args()
    if not rr.runtime.local_gpu("sm_90a"):
        sys.exit("this benchmark needs an H100 or H200")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    torch.manual_seed(0)
    if options.shape or not options.layer:
        compare_products(options.shape or SHAPES, options.skew, options.equal, options.columns)
    kinds = list(dict.fromkeys(["bf16", *(options.weights or STACKS)]))
    for name in options.layer or ([] if options.shape else [*LAYERS][:1]):
        compare_layers(name, options.tokens or TOKENS, kinds, options.skew)


if __name__ == "__main__":
    main()
