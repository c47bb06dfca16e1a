"""Grouped products on gfx950 and gfx942: their loops, modelled times and chosen Solutions.

    python benchmarks/amd_experts.py [loops] [equal] [chooser] [--arch gfx950]

Nothing is run on a GPU. `loops` needs llvm-objdump-22, and `chooser` takes some minutes a chip.
"""

import argparse
import math
import tempfile
from contextlib import suppress
from pathlib import Path
from statistics import geometric_mean

from expert_products import Experts, generate
from loopstats import loop_stats

from rocroller.choose.chooser import shortlist
from rocroller.choose.groups import GroupSizes
from rocroller.emulator.timing.hardware import HARDWARE
from rocroller.errors import Error
from rocroller.target import lookup

CHIPS = ("gfx950", "gfx942")
FIGURES = ("issue_bound", "non_matrix_per_kilocycle", "valu", "vmcnt0", "global_cover", "lds_cover")
# Groups, rows in all, N and K.
EQUAL = [
    (8, 8192, 14336, 4096),
    (128, 32768, 1536, 2048),
    (128, 512, 1536, 2048),
    (32, 4096, 4096, 7168),
    (8, 8192, 4096, 14336),
    (16, 2048, 4096, 4096),
    (32, 512, 2880, 2880),
    (512, 8192, 1024, 2048),
    (128, 8192, 2048, 768),
    (64, 131072, 1024, 512),
    (8, 8, 1536, 2048),
]
# With whether it is a layer's first product, which is gathered and gated.
TYPICAL = [
    ((128, 8, 768, 2048), "bf16", True),
    ((128, 8, 2048, 768), "bf16", False),
    ((128, 512, 768, 2048), "bf16", True),
    ((128, 512, 2048, 768), "bf16", False),
    ((128, 32768, 768, 2048), "bf16", True),
    ((128, 32768, 2048, 768), "bf16", False),
    ((8, 8192, 14336, 4096), "bf16", False),
    ((8, 128, 14336, 4096), "bf16", True),
    ((512, 40960, 512, 2048), "bf16", True),
    ((512, 8, 512, 2048), "bf16", True),
    ((256, 1024, 2048, 7168), "fp8", True),
    ((64, 4096, 7168, 2048), "fp8", False),
    ((32, 8192, 2048, 7168), "fp8", True),
    ((256, 8, 7168, 2048), "fp8", False),
    ((128, 512, 768, 2048), "int4", True),
    ((8, 64, 4096, 14336), "int4", False),
    ((128, 16384, 2048, 768), "int4", False),
    ((128, 256, 2880, 2880), "mxfp4", True),
    ((32, 4, 2880, 2880), "mxfp4", False),
    ((128, 16384, 2880, 2880), "mxfp4", False),
]
WEIGHT_BYTES = {"bf16": 2, "fp8": 1, "int4": 0.5, "mxfp4": 0.5}
SHORTLIST = 20
VARIATIONS = [
    *({"split_k": count} for count in (1, 2, 4)),
    *({"k_waves": count} for count in (1, 2, 4)),
    *({"waves": waves} for waves in ((2, 2), (1, 4), (2, 4))),
    *({"load_b": path} for path in ("lds", "direct", "registers")),
    *({name: on} for name in ("overlap_tiles", "nontemporal_b") for on in (False, True)),
    {"xcds": 0},
]


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_head(*names):
    print_row(*names)
    print("|---" * len(names) + "|")


def print_loops(chips):
    print_head("Chip", "Product", *FIGURES)
    for arch in chips:
        grouped = Experts(arch, *EQUAL[0])
        batched = grouped._replace(batched=True)
        solution = batched.chosen(tile=(256, 256, 64))
        cases = {"batched": batched, "grouped": grouped}
        for name, case in (cases | {"gathered": grouped._replace(gathered=True)}).items():
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "kernel.co")
                path.write_bytes(case.kernel(solution).code_object)
                figures = loop_stats(path)
            print_row(arch, name, *(figures[each] for each in FIGURES))


def print_equal(chips):
    """Times over the batched product's: with its Solution, and with the one chosen for groups."""
    print_head("Chip", "Shape", "Batched, µs", "Same Solution", "Gathered", "Own Solution")
    for arch in chips:
        for shape in EQUAL:
            grouped = Experts(arch, *shape)
            batched = grouped._replace(batched=True)
            solution = batched.chosen()
            time = batched.estimate(solution).microseconds
            estimates = (
                grouped.estimate(solution),
                grouped._replace(gathered=True).estimate(solution),
                grouped.estimate(grouped.chosen()),
            )
            ratios = (f"{each.microseconds / time:.3f}" for each in estimates)
            print_row(arch, ", ".join(map(str, shape)), f"{time:,.1f}", *ratios)


def rivals(case):
    """The chooser's best, the batched product's pick, and the picks with a field fixed."""
    found = shortlist(case.command(), lookup(case.arch), case.sizes, SHORTLIST)
    batched = case._replace(batched=True, gathered=False, groups=min(case.groups, case.rows))
    for fixed in VARIATIONS:
        with suppress(Error):
            found.append(case.chosen(**fixed))
    return [*found, batched.chosen()]


def random_times(case, solutions):
    """Of each kernel that fits. The model samples workgroups, which can flatter one whose groups
    differ, so no time counts as less than that of reading the weights."""
    weights = GroupSizes(case.groups, case.rows).used * case.n * case.k * (1 + case.gated)
    rate = HARDWARE[lookup(case.arch).family].best_terabytes_per_s * 1e6
    least, times = weights * WEIGHT_BYTES[case.weights] / rate, {}
    for solution in solutions:
        with suppress(Error):
            if (key := (case.kernel(solution).code_object, solution.split_k)) not in times:
                times[key] = max(case.estimate(solution, equal=False).microseconds, least)
    generate.cache_clear()
    return list(times.values())


def print_chooser(chips):
    print_head("Chip", "Shape", "Weights", "Pick", "µs", "Rivals", "Regret")
    for arch in chips:
        regrets = []
        for shape, weights, is_first in TYPICAL:
            case = Experts(arch, *shape, weights, gathered=is_first, gated=is_first)
            pick = case.chosen()
            time = min(random_times(case, [pick]), default=math.inf)
            others = random_times(case, rivals(case))
            regrets.append(time / min(time, *others))
            sizes, tile = ", ".join(map(str, shape)), "×".join(map(str, pick.tile))
            kind = weights + ", first" * is_first
            print_row(arch, sizes, kind, tile, f"{time:,.1f}", len(others), f"{regrets[-1]:.3f}")
        print_row(arch, "geometric mean", *[""] * 4, f"{geometric_mean(regrets):.3f}")


def main():
    parts = {"loops": print_loops, "equal": print_equal, "chooser": print_chooser}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="part", help=f"any of {', '.join(parts)}")
    parser.add_argument("--arch", choices=CHIPS)
    options = parser.parse_args()
    if unknown := set(options.parts) - parts.keys():
        parser.error(f"there is no part {min(unknown)}")
    for name in options.parts or parts:
        parts[name]([options.arch] if options.arch else CHIPS)
        print()


if __name__ == "__main__":
    main()
