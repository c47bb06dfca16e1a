"""Every option of the client, in one table that flags, YAML files and the help all read."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from rocroller.client import flag_readers as read
from rocroller.client.option import Option, Options, lettered, named, shorthand, switch
from rocroller.solution.solution import SCHEDULERS, STREAM_K_MODES
from rocroller.verify import Fill

PROBLEM, TYPES, TUNING, RUN, FILES = "Problem", "Types", "Tuning", "Running", "Files"

MAX_SIZE = 2**31 - 2**16 - 1
_SIZE, _SMALL = read.whole(0, MAX_SIZE), read.whole(0, 2**16)
_UNSET_OR_SMALL = read.whole(-1, 2**16)
_INPUTS = "float half bf16 fp8 bf8 fp6 bf6 fp4 int8 uint8 int4 uint4 double".split()
_SCALES = ("None", "E8M0", "E4M3", "E5M3", "float", "half", "bf16")
_ZEROS = ("None", "uint8", "int8", "float", "half", "bf16")
_OUTPUTS = ("float", "half", "bf16", "fp8", "bf8", "int8", "int32", "double")
LOAD_PATHS = {  # through LDS, straight into it, and by tensor loads
    "BufferToVGPR": (False, False, False),
    "BufferToLDSViaVGPR": (True, False, False),
    "BufferToLDS": (True, True, False),
    "GlobalToVGPR": (False, False, False),
    "GlobalToLDSViaVGPR": (True, False, False),
    "TDMToLDS": (True, False, True),
}
_STORE_PATHS = [
    f"VGPRToGlobalMemory{via}With{by}" for via in ("ViaLDS", "") for by in ("Buffer", "Global")
]
_SCALE_ORDERS = ("None", "PreSwizzleScale", "PreSwizzleScaleGFX950")


def _fill(value: Any) -> Fill:
    return Fill.parse(str(value))


def _all_half(on: bool) -> Options:
    return {f"type_{x}": "half" for x in "ABCD" if on}


def _store_path(path: str) -> Options:
    addressing = {"globalAddressing": True} if path.endswith("Global") else {}
    return {"storeLDS_D": "ViaLDS" in path} | addressing


def _load_path(part: str, x: str, what: str) -> Option:
    def sets(path: str) -> Options:
        names = (f"{name}{part}_{x}" for name in ("loadLDS", "direct2LDS", "tensor2LDS"))
        addressing = {"globalAddressing": True} if path.startswith("Global") else {}
        return dict(zip(names, LOAD_PATHS[path], strict=True)) | addressing

    return shorthand(f"load{part}_{x}", read.one_of(*LOAD_PATHS), f"the path of {what}", sets)


def stream_k_mode(options: Options) -> str:
    """The inverse of `_stream_k`."""
    modes = [mode for mode in STREAM_K_MODES if options.get(f"streamK{mode}")]
    return modes[-1] if modes else "Standard" if options["streamK"] else "None"


def _stream_k(mode: str) -> Options:
    if mode in ("None", "Standard"):
        return {"streamK": mode == "Standard"}
    return {"streamK": True, f"streamK{mode}": True}


_PROBLEM = (
    Option("M", _SIZE, 3072, "rows of A and D"),
    Option("N", _SIZE, 4096, "columns of B and D"),
    Option("K", _SIZE, 4096, "the length of each sum"),
    Option("alpha", read.number, 2.0, "the factor of A·B"),
    Option("beta", read.number, 0.5, "the factor of C, which is not read if this is 0"),
    Option("batch", _SIZE, None, "products in a strided batch", ("batch_count",)),
    *Option("ld{x}", read.whole(1, 2**40), None, "the leading dimension of {X}, in elements").each(
        "abcd"
    ),
    *Option(
        "scaleValue_{x}", read.number, 1.0, "the SingleScale of {x}; only its exponent counts"
    ).each("AB"),
    *Option(
        "initMode_{x}",
        _fill,
        Fill(),
        "the values of {x}: Bounded, Ones, NormalFromFloat(0,1) and others",
    ).each("ABC"),
    Option(
        "numWGs",
        read.whole(0, 2**20),
        0,
        "workgroups for stream-K and persistent tiles; 0 is one per CU",
    ),
)
_TYPES = (
    Option("arch", read.text, None, "the chip; else the local GPU, else an emulated gfx942"),
    *Option("type_{x}", read.element_type(*_INPUTS), "float", " ".join(_INPUTS)).each("AB"),
    *Option("type_{x}", read.element_type(*_OUTPUTS), "float", " ".join(_OUTPUTS)).each("CD"),
    Option(
        "type_acc",
        read.element_type("float", "half", "bf16", "int32", "double"),
        "float",
        "the accumulator; unscaled int8 and double products take their own",
    ),
    switch("xf32", False, "multiply float A and B as xf32, on gfx942"),
    shorthand("hgemm", read.boolean, "half for A, B, C and D", _all_half, bare=True),
    *Option("trans_{x}", read.one_of("N", "T"), "N", "the storage order of {x}, as in BLAS").each(
        "AB"
    ),
    *Option(
        "scale_{x}",
        read.one_of("None", "Separate", "SingleScale"),
        "None",
        "Separate is a scale for each block of {x}, SingleScale one for all",
    ).each("AB"),
    *Option("scaleType_{x}", read.element_type(*_SCALES), "None", " ".join(_SCALES[1:])).each("AB"),
    Option("scaleBlockSize", _UNSET_OR_SMALL, -1, "elements along K that share a scale; else 32"),
    *Option(
        "scaleBlock_{x}",
        read.numbers("ROWSxK", 1, 0, 2),
        (),
        "ROWSxK: the block of {x} that shares a scale, instead of 1 x --scaleBlockSize",
    ).each("AB"),
    *Option(
        "transScale_{x}",
        read.one_of("N", "T"),
        None,
        "the storage order of the scales and zero points of {x}; else that of {x}",
    ).each("AB"),
    *Option(
        "zeroType_{x}",
        read.element_type(*_ZEROS),
        "None",
        "{x} has a zero point beside each scale: " + " ".join(_ZEROS[1:]),
    ).each("AB"),
    Option(
        "scaleSkipPermlane",
        read.one_of(*_SCALE_ORDERS, true="PreSwizzleScale", false="None"),
        "None",
        "scales are pre-shuffled; PreSwizzleScaleGFX950 is AITER's order",
        bare="PreSwizzleScale",
    ),
    Option(
        "sts",
        read.numbers("MxK/NxL", 0, 4),
        (0, 0, 0, 0),
        "the block of pre-shuffled scales",
        ("swizzleTileSize",),
    ),
    switch("pretileScale", False, "scales are stored in blocks of --sts"),
    *Option(
        "pretile{x}",
        read.numbers("RxC", 0, 0, 2),
        (),
        "{x} is stored in blocks of so many of its rows and columns",
    ).each("AB"),
    switch("betaInFma", True, "fuse beta·C into the last addition, not alpha·A·B"),
)
_TUNING = (
    *Option("mac_{x}", read.whole(1, 2**16), 64, "a workgroup's tile along {X}").each("mnk"),
    shorthand(
        "wgts", read.numbers("MxNxK", 1, 3), "the three mac flags", named("mac_m", "mac_n", "mac_k")
    ),
    *Option("wave_{x}", _UNSET_OR_SMALL, -1, "the matrix instruction's {X}").each("mnk"),
    Option("wave_b", _UNSET_OR_SMALL, -1, "the matrix instruction's blocks; only 1"),
    shorthand(
        "mi",
        read.numbers("MxNxK or MxNxKxB", 1, 3, 4),
        "the four wave flags",
        named("wave_m", "wave_n", "wave_k", "wave_b"),
    ),
    Option("workgroup_size_x", read.whole(1, 2**16), 128, "threads along M"),
    Option("workgroup_size_y", read.whole(1, 2**16), 2, "waves along N"),
    shorthand(
        "wgs",
        read.numbers("XxY", 1, 2),
        "both workgroup sizes",
        named("workgroup_size_x", "workgroup_size_y"),
    ),
    Option("kWaves", _SMALL, 1, "waves that share each K tile"),
    Option("scaleTiles", _SMALL, 1, "K tiles of plain scales that are fetched at once"),
    Option(
        "workgroupMappingDim", read.whole(-1, 1), -1, "walk tiles in bands along M (0) or N (1)"
    ),
    Option("workgroupMappingValue", read.whole(-1, 2**20), -1, "the width of those bands"),
    shorthand(
        "workgroupMapping",
        read.numbers("dimension,size", -1, 2),
        "both of those",
        named("workgroupMappingDim", "workgroupMappingValue"),
    ),
    switch("workgroupRemapXCC", False, "give each chiplet adjacent tiles"),
    Option("workgroupRemapXCCValue", read.whole(-1, 64), -1, "chiplets; 8 unless given"),
    *switch("loadLDS_{x}", True, "{x} passes through LDS").each("AB"),
    *switch("direct2LDS_{x}", False, "loads of {x} write LDS themselves").each("AB"),
    *switch(
        "loadLDSScale_{x}",
        False,
        "the scales of {x} pass through LDS",
        aliases=("loadScaleLDS_{x}",),
    ).each("AB"),
    *switch("direct2LDSScale_{x}", False, "their loads write LDS themselves").each("AB"),
    *switch("tensor2LDS_{x}", False, "tensor loads bring {x} to LDS, on gfx1250").each("AB"),
    *switch("tensor2LDSScale_{x}", False, "and the scales of {x}").each("AB"),
    switch("storeLDS_D", True, "results are regrouped through LDS"),
    *(_load_path("", x, x) for x in "AB"),
    *(_load_path("Scale", x, f"the scales of {x}") for x in "AB"),
    shorthand("store", read.one_of(*_STORE_PATHS), "the path of D", _store_path),
    shorthand(
        "lds",
        read.letters("ABD"),
        "which of ABD pass through LDS",
        lettered(A="loadLDS_A", B="loadLDS_B", D="storeLDS_D"),
    ),
    shorthand(
        "d2lds",
        read.letters("AB"),
        "which of AB load straight into LDS; the other skips LDS unless --lds names it",
        lettered(A="direct2LDS_A", B="direct2LDS_B"),
        implies={"loadLDS_A": False, "loadLDS_B": False},
    ),
    shorthand(
        "mxlds",
        read.letters("AB"),
        "--lds for scales",
        lettered(A="loadLDSScale_A", B="loadLDSScale_B"),
    ),
    shorthand(
        "mxd2lds",
        read.letters("AB"),
        "--d2lds for scales",
        lettered(A="direct2LDSScale_A", B="direct2LDSScale_B"),
    ),
    switch("prefetch", False, "pipeline the K loop"),
    Option("prefetchInFlight", read.whole(0, 16), 0, "K tiles of loads under way"),
    Option("prefetchLDSFactor", _SMALL, 0, "read 1/this of the next tile from LDS early"),
    switch("prefetchMixMemOps", None, "spread loads between matrix instructions"),
    Option("ldsStages", _SMALL, None, "LDS buffers, instead of what the prefetch flags imply"),
    Option("registerPrefetch", _SMALL, None, "K tiles in registers, likewise"),
    Option("ldsPrefetch", _SMALL, None, "early reads from LDS, likewise"),
    switch("pingPong", False, "two waves of a SIMD take turns to load and to multiply"),
    Option(
        "ldsBankSwizzle",
        read.one_of("None", "Swizzle", true="Swizzle", false="None"),
        "Swizzle",
        "permute LDS to avoid bank conflicts",
    ),
    switch("wideStores", True, "give each lane 16 adjacent bytes of D"),
    switch("nonTemporalA", False, "tell the caches not to keep A"),
    switch("nonTemporalB", False, "tell the caches not to keep B"),
    switch("prefetchVectors", False, "load a fused bias or scale vector before the loop"),
    Option("stagger", _SMALL, 1, "places along K at which adjacent tiles start"),
    Option("scheduler", read.one_of(*SCHEDULERS), "Priority", " ".join(SCHEDULERS)),
    Option(
        "streamK",
        read.one_of(*STREAM_K_MODES, true="Standard", false="None"),
        False,
        " ".join(STREAM_K_MODES),
        bare="Standard",
        sets=_stream_k,
    ),
    switch("streamKTwoTile", False, "stream only the last one to two rounds of tiles"),
    switch("streamKTwoTileDPFirst", False, "the same, after the whole tiles"),
    Option("splitK", read.whole(1, 1024), 1, "workgroups that share each tile"),
    switch("persistent", False, "each workgroup loops over tiles"),
    switch("overlapTiles", False, "and starts its next tile's loads before it stores"),
    Option("deferredStores", read.whole(0, 64), 0, "and makes so many stores during the next tile"),
    switch("splitInCluster", False, "on Hopper, split-K sums through the cluster's memory"),
    Option("cluster", read.numbers("MxN", 1, 2), (1, 1), "on Hopper, workgroups that share loads"),
    *Option(
        "unroll_{x}",
        _SMALL,
        0,
        "only in the kernel's name",
        no_effect="the tile and the workgroup size set the unrolling",
    ).each("xy"),
    switch(
        "match_memory_access",
        True,
        "always on",
        no_effect="loads always follow the contiguous dimension",
    ),
    switch(
        "swizzleScale",
        False,
        "always on",
        no_effect="scales always come in the widest loads that their layout allows",
    ),
    switch(
        "prefetchScale",
        False,
        "follows --prefetch",
        no_effect="scales are prefetched whenever the operands are",
    ),
    switch("tailLoops", True, "always on", no_effect="every kernel takes any K"),
    switch(
        "globalAddressing",
        False,
        "set by the Global paths",
        no_effect="buffer accesses reach tensors of any size, and check the edges",
    ),
    *Option(
        "padLDS_{x}",
        read.numbers("every,pad", -1, 2),
        (0, 0),
        "not needed",
        no_effect="a swizzle avoids bank conflicts without padding",
    ).each("AB"),
    Option(
        "schedulerCost",
        read.text,
        "LinearWeighted",
        "not needed",
        no_effect="the scheduler works by deadlines, not by costs",
    ),
)
_RUN = (
    switch("auto", False, "let the chooser set the tuning flags that are not given"),
    Option(
        "backend",
        read.one_of("asm", "rocdl", "ptx"),
        None,
        "asm, or rocdl to compile through MLIR and LLVM",
    ),
    Option("num_warmup", read.whole(0, 10**6), 3, "untimed launches in each round"),
    Option("num_outer", read.whole(1, 10**4), 5, "rounds"),
    Option("num_inner", read.whole(1, 10**4), 2, "timed launches in each round"),
    Option(
        "rotating_buff_size",
        read.whole(0, 2**36),
        32_000_000,
        "bytes of input copies that launches take turns on",
    ),
    Option("device", _SMALL, 0, "the GPU's number"),
    switch("no-check", False, "skip the comparison with the reference"),
    switch("visualize", False, "write maps of who reads which element of A and B"),
)
_FILES = (
    Option("asm", str, None, "generate: write X.s, X.co and X.yaml", bare=""),
    Option("co", str, None, "generate: write X.co and X.yaml", bare=""),
    Option("mlir", read.text, None, "generate: write the kernel in the ROCDL dialect"),
    Option("config", read.text, None, "generate: take types and tuning from a solution YAML"),
    Option("load", read.text, None, "validate, benchmark: run X.co, X.yaml or an edited X.s"),
    Option(
        "loadRunParams", read.text, None, "take the problem from a YAML that exampleProblem wrote"
    ),
    Option("yaml", read.text, None, "write the result here"),
    Option(
        "yamlLayout",
        read.one_of("flat", "nested"),
        "flat",
        "nested is the layout of the original's later versions",
    ),
    Option("report", read.text, None, "write one HTML page on the kernel and its modelled time"),
    Option("timers", read.text, None, "write each stage's time here, as CSV"),
)
_GROUPS = {PROBLEM: _PROBLEM, TYPES: _TYPES, TUNING: _TUNING, RUN: _RUN, FILES: _FILES}
_TABLE = [replace(option, group=group) for group, rows in _GROUPS.items() for option in rows]

OPTIONS = {option.name: option for option in _TABLE}
DEFAULTS = {o.name: o.default for o in _TABLE if o.sets is None or o.default is not None}


def _key(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")


_BY_KEY = {_key(name): option for option in _TABLE for name in (option.name, *option.aliases)}


def find(name: str) -> Option | None:
    """Letter case, `_` and `-` do not matter, which makes the original's later spellings work."""
    return _BY_KEY.get(_key(name))


def assigned(option: Option, value: Any) -> Options:
    """What giving `value` to `option` sets."""
    parsed = option.read(value)
    return option.sets(parsed) if option.sets else {option.name: parsed}


def in_groups(options: Mapping[str, Any], *groups: str) -> Options:
    return {name: value for name, value in options.items() if OPTIONS[name].group in groups}
