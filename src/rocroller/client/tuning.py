"""Between the client's tuning options and a Solution."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from rocroller import logs
from rocroller.amd.fit import candidates, fit, matrix_instruction
from rocroller.amd.geometry import geometry
from rocroller.client import scales
from rocroller.client.options import DEFAULTS, OPTIONS, Options, stream_k_mode
from rocroller.command import Command
from rocroller.errors import Error
from rocroller.kernels import program_for
from rocroller.program.dots import dot_loop
from rocroller.runtime import choosing
from rocroller.solution import Solution
from rocroller.target import Target

DEFAULT_XCDS = 8
# The original's instruction for each width of operand, where the chip has it.
_DEFAULT_SHAPES = {"f32": (32, 32, 2), "f16": (32, 32, 8), "bf16": (16, 16, 8)}
_DEFAULT_FP8_SHAPE = (16, 16, 32)
_PATHS = {
    f"load_{field}{x.lower()}": tuple(
        f"{way}LDS{part}_{x}" for way in ("load", "direct2", "tensor2")
    )
    for field, part in (("", ""), ("scale_", "Scale"))
    for x in "AB"
}
_SAME = {  # Solution field -> the option that is just another name for it
    "k_waves": "kWaves",
    "ping_pong": "pingPong",
    "scale_tiles": "scaleTiles",
    "wide_stores": "wideStores",
    "nontemporal_a": "nonTemporalA",
    "nontemporal_b": "nonTemporalB",
    "prefetch_vectors": "prefetchVectors",
    "deferred_stores": "deferredStores",
    "stagger": "stagger",
    "store_lds": "storeLDS_D",
    "scheduler": "scheduler",
    "split_k": "splitK",
    "persistent": "persistent",
    "overlap_tiles": "overlapTiles",
    "cluster": "cluster",
    "split_in_cluster": "splitInCluster",
}
_PREFETCH = ("prefetch", "prefetchInFlight")
_STREAM_K = ("streamK", "streamKTwoTile", "streamKTwoTileDPFirst")
_SOURCES = {  # Solution field -> the options that decide it
    **{field: (option,) for field, option in _SAME.items()},
    **_PATHS,
    "waves": ("workgroup_size_x", "workgroup_size_y"),
    "instruction": ("wave_m", "wave_n", "wave_k"),
    "stages": (*_PREFETCH, "ldsStages"),
    "prefetch": (*_PREFETCH, "registerPrefetch"),
    "lds_prefetch": ("prefetchLDSFactor", "ldsPrefetch"),
    "interleave": ("prefetchMixMemOps",),
    "swizzle": ("ldsBankSwizzle",),
    "group_axis": ("workgroupMappingDim",),
    "group_size": ("workgroupMappingDim", "workgroupMappingValue"),
    "xcds": ("workgroupRemapXCC", "workgroupRemapXCCValue"),
    "stream_k": _STREAM_K,
}


def stated(options: Options, command: Command, target: Target) -> Solution:
    """The Solution that the options spell out, with the original's defaults for the rest."""
    fields = _fields(options, command, target)
    solution = Solution(**{**fields, "lds_prefetch": 0})
    return replace(solution, lds_prefetch=_lds_prefetch(options, command, solution, target))


def chosen(
    options: Options,
    given: Mapping[str, Any],
    command: Command,
    target: Target,
    sizes: Mapping[str, int],
) -> Iterator[Solution]:
    """The chooser's Solution and its fallbacks, which keep what was `given`."""
    said = {name for name, value in given.items() if value != -1}
    # Giving a prefetch depth means prefetch.
    options = options | {"prefetch": given.get("prefetch", True)}
    fields = _fields(options, command, target)
    fixed = {field: fields[field] for field, names in _SOURCES.items() if said.intersection(names)}
    if "instruction" in fixed and fixed["instruction"] is None:
        del fixed["instruction"]
    if said & {"mac_m", "mac_n", "mac_k"}:
        free = Solution.choose(command, target, sizes, **fixed).tile
        fixed["tile"] = tuple(
            given.get(f"mac_{a}", its) for a, its in zip("mnk", free, strict=True)
        )
    for solution in choosing.chosen(command, target, sizes, fixed):
        if "prefetchLDSFactor" in said:
            yield replace(solution, lds_prefetch=_lds_prefetch(options, command, solution, target))
        else:
            yield solution


def shallower(solution: Solution, options: Options) -> Iterator[Solution]:
    """Ever less in registers, where the depth was only implied by the original's flags."""
    while solution.prefetch > 1 and options["registerPrefetch"] is None:
        yield (solution := replace(solution, prefetch=solution.prefetch // 2))
    while solution.lds_prefetch and options["ldsPrefetch"] is None:
        yield (solution := replace(solution, lds_prefetch=solution.lds_prefetch // 2))


def as_options(solution: Solution, command: Command, target: Target) -> Options:
    """Tuning options that `stated` turns into `solution`."""
    assert command.product
    shape = solution.instruction or (-1, -1, -1)
    if target.is_amd:
        shape = matrix_instruction(command.product.types, solution, target).shape
    options: Options = {option: getattr(solution, field) for field, option in _SAME.items()}
    for field, (through, direct, tensor) in _PATHS.items():
        path = getattr(solution, field)
        options |= {
            through: path != "registers",
            direct: path == "direct",
            tensor: path == "tensor",
        }
    for axis, extent, size in zip("mnk", solution.tile, shape, strict=True):
        options |= {f"mac_{axis}": extent, f"wave_{axis}": size}
    pipelined = solution.stages > 1 or solution.prefetch > 0
    return options | {
        "wave_b": 1,
        "workgroup_size_x": solution.waves[0] * target.wave_size,
        "workgroup_size_y": solution.waves[1],
        "workgroupMappingDim": "mn".index(solution.group_axis) if solution.group_size else -1,
        "workgroupMappingValue": solution.group_size or -1,
        "workgroupRemapXCC": solution.xcds > 1,
        "workgroupRemapXCCValue": solution.xcds
        if solution.xcds not in (0, 1, DEFAULT_XCDS)
        else -1,
        "prefetch": pipelined,
        "prefetchInFlight": max(solution.prefetch, solution.stages - 1),
        "prefetchLDSFactor": 2 * (solution.lds_prefetch > 0),
        "prefetchMixMemOps": solution.interleave,
        "ldsStages": solution.stages,
        "registerPrefetch": solution.prefetch,
        "ldsPrefetch": solution.lds_prefetch,
        "ldsBankSwizzle": "Swizzle" if solution.swizzle else "None",
        "streamK": solution.stream_k != "None",
        **{name: name == f"streamK{solution.stream_k}" for name in _STREAM_K[1:]},
    }


def notice_unused(given: Mapping[str, Any], options: Options) -> None:
    """Says which of the flags that were given change nothing, and why."""
    loops = any(options[name] for name in (*_STREAM_K, "persistent"))
    blocked = options["scaleSkipPermlane"] != "None" or options["pretileScale"]
    reasons = {name: option.no_effect for name, option in OPTIONS.items()}
    reasons |= dict.fromkeys(
        ("prefetchInFlight", "prefetchLDSFactor"),
        "" if options["prefetch"] else "--prefetch is off",
    )
    reasons["numWGs"] = "" if loops else "it is for --streamK and --persistent"
    reasons["sts"] = "" if blocked else "scales are not pre-shuffled"
    reasons["workgroupRemapXCCValue"] = (
        "" if options["workgroupRemapXCC"] else "--workgroupRemapXCC is off"
    )
    reasons["workgroupMappingValue"] = (
        "" if options["workgroupMappingDim"] >= 0 else "no dimension is given"
    )
    for x in "AB":
        mode = options[f"scale_{x}"]
        for name in _PATHS[f"load_scale_{x.lower()}"]:
            reasons[name] = "" if mode == "Separate" else f"--scale_{x} is {mode}"
    reasons |= scales.unused(options)
    for name, value in given.items():
        if reasons[name] and value != DEFAULTS[name]:
            logs.notice(f"--{name} has no effect: {reasons[name]}")


def _fields(options: Options, command: Command, target: Target) -> dict[str, Any]:
    across, left_over = divmod(options["workgroup_size_x"], target.wave_size)
    if left_over:
        raise Error(f"--workgroup_size_x must be a multiple of the wave size, {target.wave_size}")
    if (threads := options["workgroup_size_x"] * options["workgroup_size_y"]) > 1024:
        raise Error(f"a workgroup of {threads} threads is over the limit of 1024; use fewer waves")
    in_flight = max(options["prefetchInFlight"], 1) * options["prefetch"]
    mixed = options["prefetchMixMemOps"]
    dimension, xcds = options["workgroupMappingDim"], options["workgroupRemapXCCValue"]
    if dimension >= 0 and options["workgroupMappingValue"] < 1:
        raise Error("a workgroup mapping needs a size of 1 or more, as in --workgroupMapping=0,4")
    fields = {field: options[option] for field, option in _SAME.items()} | {
        "tile": tuple(options[f"mac_{axis}"] for axis in "mnk"),
        "waves": (across, options["workgroup_size_y"]),
        "stages": _or(options["ldsStages"], max(in_flight, 2) if in_flight else 1),
        "prefetch": _or(options["registerPrefetch"], in_flight),
        "lds_prefetch": options["ldsPrefetch"] or 0,
        "interleave": _or(mixed, options["prefetchLDSFactor"] != 0),
        "swizzle": options["ldsBankSwizzle"] == "Swizzle",
        "group_axis": "n" if dimension == 1 else "m",
        "group_size": options["workgroupMappingValue"] if dimension >= 0 else 0,
        "xcds": (xcds if xcds > 0 else DEFAULT_XCDS) * options["workgroupRemapXCC"],
        "stream_k": stream_k_mode(options),
    }
    for field, (through, direct, tensor) in _PATHS.items():
        if options[direct] and options[tensor]:
            raise Error(f"--{direct} conflicts with --{tensor}; keep one of them")
        asked = (("tensor", tensor), ("direct", direct), ("lds", through))
        fields[field] = next((path for path, name in asked if options[name]), "registers")
    return fields | {"instruction": _instruction(options, fields, command, target)}


def _or(value: Any, otherwise: Any) -> Any:
    return otherwise if value is None else value


def _instruction(
    options: Options, fields: Mapping[str, Any], command: Command, target: Target
) -> tuple[int, ...] | None:
    """A shape that agrees with the wave flags and fits the tile, the original's if it can."""
    if options["wave_b"] not in (-1, 1):
        raise Error(f"--wave_b cannot be {options['wave_b']}; only one-block instructions are used")
    wanted = [options[f"wave_{axis}"] for axis in "mnk"]
    if not target.is_amd:
        return None if -1 in wanted else tuple(wanted)
    assert command.product
    offered = [instruction.shape for instruction in candidates(command.product.types, target)]
    agreeing = [
        s for s in offered if all(w in (-1, size) for w, size in zip(wanted, s, strict=True))
    ]
    usual = _DEFAULT_SHAPES.get(command.product.types.a.name, _DEFAULT_FP8_SHAPE)
    waves = (*fields["waves"], fields["k_waves"] or 1)

    def merit(shape: tuple[int, ...]) -> tuple[bool, bool]:
        fits = all(t % (w * s) == 0 for t, w, s in zip(fields["tile"], waves, shape, strict=True))
        return fits, shape == usual

    asked = tuple(size if w == -1 else w for w, size in zip(wanted, offered[0], strict=True))
    return max(agreeing, key=merit, default=asked)


def _lds_prefetch(options: Options, command: Command, solution: Solution, target: Target) -> int:
    factor = options["prefetchLDSFactor"] * options["prefetch"]
    if options["ldsPrefetch"] is not None or not factor or not target.is_amd:
        return options["ldsPrefetch"] or 0
    program = program_for(command, solution.tile)
    dots = dot_loop(program)
    assert dots
    shape = geometry(dots, fit(program, dots, solution, target), target)
    return max(len(shape.phases) // factor, 1) if shape.k_steps >= factor else 0
