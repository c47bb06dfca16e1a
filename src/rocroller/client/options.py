"""Every option of the client, in one table that flags, YAML files and the help all read."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from rocroller.client import values as read
from rocroller.client.values import Reader
from rocroller.solution.solution import SCHEDULERS, STREAM_K_MODES
from rocroller.verify import Fill

Options = dict[str, Any]

PROBLEM, TYPES, TUNING, RUN, FILES = "Problem", "Types", "Tuning", "Running", "Files"


@dataclass(frozen=True)
class Option:
    """`name` is the flag. A shorthand `sets` other options and holds no value of its own."""

    name: str
    group: str
    read: Reader
    default: Any
    help: str
    aliases: tuple[str, ...] = ()
    bare: Any = None  # its value when it is given without one
    sets: Callable[[Any], Options] | None = None
    implies: Options = field(default_factory=dict)  # for options that no other flag sets
    no_effect: str = ""  # why a value other than the default changes nothing


def _switch(name: str, group: str, default: Any, help_: str, **more: Any) -> Option:
    return Option(name, group, read.boolean, default, help_, bare=True, **more)


def _shorthand(
    name: str, reader: Reader, help_: str, sets: Callable[[Any], Options], **more: Any
) -> Option:
    return Option(name, more.pop("group", TUNING), reader, None, help_, sets=sets, **more)


def _each(letters: str, make: Callable[[str], Option]) -> Iterator[Option]:
    return map(make, letters)


def _named(*names: str) -> Callable[[Any], Options]:
    return lambda numbers: dict(zip(names, numbers, strict=False))


def _lettered(**names: str) -> Callable[[str], Options]:
    return lambda given: {name: letter in given for letter, name in names.items()}


MAX_SIZE = 2**31 - 2**16 - 1
_SIZE, _SMALL = read.whole(0, MAX_SIZE), read.whole(0, 2**16)
_UNSET_OR_SMALL = read.whole(-1, 2**16)
_INPUTS = ("float", "half", "bf16", "fp8", "bf8", "fp6", "bf6", "fp4", "int8", "double")
_OUTPUTS = ("float", "half", "bf16", "fp8", "bf8", "int8", "int32", "double")
LOAD_PATHS = {  # through LDS, and straight into it
    "BufferToVGPR": (False, False),
    "BufferToLDSViaVGPR": (True, False),
    "BufferToLDS": (True, True),
    "GlobalToVGPR": (False, False),
    "GlobalToLDSViaVGPR": (True, False),
}
_STORE_PATHS = [
    f"VGPRToGlobalMemory{via}With{by}" for via in ("ViaLDS", "") for by in ("Buffer", "Global")
]
_SCALE_ORDERS = ("None", "PreSwizzleScale", "PreSwizzleScaleGFX950")


def _load_path(name: str, through: str, direct: str, what: str) -> Option:
    def sets(path: str) -> Options:
        chosen = dict(zip((through, direct), LOAD_PATHS[path], strict=True))
        return chosen | ({"globalAddressing": True} if path.startswith("Global") else {})

    return _shorthand(name, read.one_of(*LOAD_PATHS), f"the path of {what}", sets)


def stream_k_mode(options: Options) -> str:
    """The inverse of `_stream_k`."""
    modes = [mode for mode in STREAM_K_MODES if options.get(f"streamK{mode}")]
    return modes[-1] if modes else "Standard" if options["streamK"] else "None"


def _stream_k(mode: str) -> Options:
    if mode in ("None", "Standard"):
        return {"streamK": mode == "Standard"}
    return {"streamK": True, f"streamK{mode}": True}


# fmt: off
_TABLE = (
    Option("M", PROBLEM, _SIZE, 3072, "rows of A and D"),
    Option("N", PROBLEM, _SIZE, 4096, "columns of B and D"),
    Option("K", PROBLEM, _SIZE, 4096, "the length of each sum"),
    Option("alpha", PROBLEM, read.number, 2.0, "the factor of A·B"),
    Option("beta", PROBLEM, read.number, 0.5, "the factor of C, which is not read if this is 0"),
    Option("batch", PROBLEM, _SIZE, None, "products in a strided batch", ("batch_count",)),
    *_each("abcd", lambda x: Option(f"ld{x}", PROBLEM, read.whole(1, 2**40), None, f"the leading dimension of {x.upper()}, in elements")),
    *_each("AB", lambda x: Option(f"scaleValue_{x}", PROBLEM, read.number, 1.0, f"the SingleScale of {x}; only its exponent counts")),
    *_each("ABC", lambda x: Option(f"initMode_{x}", PROBLEM, lambda v: Fill.parse(str(v)), Fill(), f"the values of {x}: Bounded, Ones, NormalFromFloat(0,1) and others")),
    Option("numWGs", PROBLEM, read.whole(0, 2**20), 0, "workgroups for stream-K and persistent tiles; 0 is one per CU"),

    Option("arch", TYPES, read.text, None, "the chip; else the local GPU, else an emulated gfx942"),
    *_each("AB", lambda x: Option(f"type_{x}", TYPES, read.element_type(*_INPUTS), "float", " ".join(_INPUTS))),
    *_each("CD", lambda x: Option(f"type_{x}", TYPES, read.element_type(*_OUTPUTS), "float", " ".join(_OUTPUTS))),
    Option("type_acc", TYPES, read.element_type("float", "half", "bf16", "int32", "double"), "float", "the accumulator; int8 and double products take their own"),
    _shorthand("hgemm", read.boolean, "half for A, B, C and D", lambda on: {f"type_{x}": "half" for x in "ABCD" if on}, group=TYPES, bare=True),
    *_each("AB", lambda x: Option(f"trans_{x}", TYPES, read.one_of("N", "T"), "N", f"the storage order of {x}, as in BLAS")),
    *_each("AB", lambda x: Option(f"scale_{x}", TYPES, read.one_of("None", "Separate", "SingleScale"), "None", f"one scale for each 32 elements along K, or one for all of {x}")),
    *_each("AB", lambda x: Option(f"scaleType_{x}", TYPES, read.one_of("None", "E8M0"), "None", "E8M0")),
    Option("scaleBlockSize", TYPES, _UNSET_OR_SMALL, -1, "elements that share a scale; only 32"),
    Option("scaleSkipPermlane", TYPES, read.one_of(*_SCALE_ORDERS, true="PreSwizzleScale", false="None"), "None", "scales are pre-shuffled; PreSwizzleScaleGFX950 is AITER's order", bare="PreSwizzleScale"),
    Option("sts", TYPES, read.numbers("MxK/NxL", 0, 4), (0, 0, 0, 0), "the block of pre-shuffled scales", ("swizzleTileSize",)),
    _switch("pretileScale", TYPES, False, "scales are stored in blocks of --sts"),
    *_each("AB", lambda x: Option(f"pretile{x}", TYPES, read.numbers("RxC", 0, 0, 2), (), f"{x} is stored in blocks of so many of its rows and columns")),

    _switch("auto", RUN, False, "let the chooser set the tuning flags that are not given"),
    *_each("mnk", lambda x: Option(f"mac_{x}", TUNING, read.whole(1, 2**16), 64, f"a workgroup's tile along {x.upper()}")),
    _shorthand("wgts", read.numbers("MxNxK", 1, 3), "the three mac flags", _named("mac_m", "mac_n", "mac_k")),
    *_each("mnk", lambda x: Option(f"wave_{x}", TUNING, _UNSET_OR_SMALL, -1, f"the matrix instruction's {x.upper()}")),
    Option("wave_b", TUNING, _UNSET_OR_SMALL, -1, "the matrix instruction's blocks; only 1"),
    _shorthand("mi", read.numbers("MxNxK or MxNxKxB", 1, 3, 4), "the four wave flags", _named("wave_m", "wave_n", "wave_k", "wave_b")),
    Option("workgroup_size_x", TUNING, read.whole(1, 2**16), 128, "threads along M"),
    Option("workgroup_size_y", TUNING, read.whole(1, 2**16), 2, "waves along N"),
    _shorthand("wgs", read.numbers("XxY", 1, 2), "both workgroup sizes", _named("workgroup_size_x", "workgroup_size_y")),
    Option("kWaves", TUNING, _SMALL, 1, "waves that share each K tile"),
    Option("workgroupMappingDim", TUNING, read.whole(-1, 1), -1, "walk tiles in bands along M (0) or N (1)"),
    Option("workgroupMappingValue", TUNING, read.whole(-1, 2**20), -1, "the width of those bands"),
    _shorthand("workgroupMapping", read.numbers("dimension,size", -1, 2), "both of those", _named("workgroupMappingDim", "workgroupMappingValue")),
    _switch("workgroupRemapXCC", TUNING, False, "give each chiplet adjacent tiles"),
    Option("workgroupRemapXCCValue", TUNING, read.whole(-1, 64), -1, "chiplets; 8 unless given"),
    *_each("AB", lambda x: _switch(f"loadLDS_{x}", TUNING, True, f"{x} passes through LDS")),
    *_each("AB", lambda x: _switch(f"direct2LDS_{x}", TUNING, False, f"loads of {x} write LDS themselves")),
    *_each("AB", lambda x: _switch(f"loadLDSScale_{x}", TUNING, False, f"the scales of {x} pass through LDS", aliases=(f"loadScaleLDS_{x}",))),
    *_each("AB", lambda x: _switch(f"direct2LDSScale_{x}", TUNING, False, "their loads write LDS themselves")),
    _switch("storeLDS_D", TUNING, True, "results are regrouped through LDS"),
    *_each("AB", lambda x: _load_path(f"load_{x}", f"loadLDS_{x}", f"direct2LDS_{x}", x)),
    *_each("AB", lambda x: _load_path(f"loadScale_{x}", f"loadLDSScale_{x}", f"direct2LDSScale_{x}", f"the scales of {x}")),
    _shorthand("store", read.one_of(*_STORE_PATHS), "the path of D", lambda path: {"storeLDS_D": "ViaLDS" in path} | ({"globalAddressing": True} if path.endswith("Global") else {})),
    _shorthand("lds", read.letters("ABD"), "which of ABD pass through LDS", _lettered(A="loadLDS_A", B="loadLDS_B", D="storeLDS_D")),
    _shorthand("d2lds", read.letters("AB"), "which of AB load straight into LDS; the other skips LDS unless --lds names it", _lettered(A="direct2LDS_A", B="direct2LDS_B"), implies={"loadLDS_A": False, "loadLDS_B": False}),
    _shorthand("mxlds", read.letters("AB"), "--lds for scales", _lettered(A="loadLDSScale_A", B="loadLDSScale_B")),
    _shorthand("mxd2lds", read.letters("AB"), "--d2lds for scales", _lettered(A="direct2LDSScale_A", B="direct2LDSScale_B")),
    _switch("prefetch", TUNING, False, "pipeline the K loop"),
    Option("prefetchInFlight", TUNING, read.whole(0, 16), 0, "K tiles of loads under way"),
    Option("prefetchLDSFactor", TUNING, _SMALL, 0, "read 1/this of the next tile from LDS early"),
    _switch("prefetchMixMemOps", TUNING, None, "spread loads between matrix instructions"),
    Option("ldsStages", TUNING, _SMALL, None, "LDS buffers, instead of what the prefetch flags imply"),
    Option("registerPrefetch", TUNING, _SMALL, None, "K tiles in registers, likewise"),
    Option("ldsPrefetch", TUNING, _SMALL, None, "early reads from LDS, likewise"),
    _switch("pingPong", TUNING, False, "two waves of a SIMD take turns to load and to multiply"),
    Option("ldsBankSwizzle", TUNING, read.one_of("None", "Swizzle", true="Swizzle", false="None"), "Swizzle", "permute LDS to avoid bank conflicts"),
    _switch("wideStores", TUNING, True, "give each lane 16 adjacent bytes of D"),
    _switch("betaInFma", TYPES, True, "fuse beta·C into the last addition, not alpha·A·B"),
    Option("scheduler", TUNING, read.one_of(*SCHEDULERS), "Priority", " ".join(SCHEDULERS)),
    Option("streamK", TUNING, read.one_of(*STREAM_K_MODES, true="Standard", false="None"), False, " ".join(STREAM_K_MODES), bare="Standard", sets=_stream_k),
    _switch("streamKTwoTile", TUNING, False, "stream only the last one to two rounds of tiles"),
    _switch("streamKTwoTileDPFirst", TUNING, False, "the same, after the whole tiles"),
    Option("splitK", TUNING, read.whole(1, 1024), 1, "workgroups that share each tile"),
    _switch("persistent", TUNING, False, "each workgroup loops over tiles"),
    _switch("overlapTiles", TUNING, False, "and starts its next tile's loads before it stores"),
    _switch("splitInCluster", TUNING, False, "on Hopper, split-K sums through the cluster's memory"),
    Option("cluster", TUNING, read.numbers("MxN", 1, 2), (1, 1), "on Hopper, workgroups that share loads"),
    *_each("xy", lambda x: Option(f"unroll_{x}", TUNING, _SMALL, 0, "only in the kernel's name", no_effect="the tile and the workgroup size set the unrolling")),
    _switch("match_memory_access", TUNING, True, "always on", no_effect="loads always follow the contiguous dimension"),
    _switch("swizzleScale", TUNING, False, "always on", no_effect="scales always come in the widest loads that their layout allows"),
    _switch("prefetchScale", TUNING, False, "follows --prefetch", no_effect="scales are prefetched whenever the operands are"),
    _switch("tailLoops", TUNING, True, "always on", no_effect="every kernel takes any K"),
    _switch("globalAddressing", TUNING, False, "set by the Global paths", no_effect="buffer accesses reach tensors of any size, and check the edges"),
    *_each("AB", lambda x: Option(f"padLDS_{x}", TUNING, read.numbers("every,pad", -1, 2), (0, 0), "not needed", no_effect="a swizzle avoids bank conflicts without padding")),
    Option("schedulerCost", TUNING, read.text, "LinearWeighted", "not needed", no_effect="the scheduler works by deadlines, not by costs"),

    Option("backend", RUN, read.one_of("asm", "rocdl", "ptx"), None, "asm, or rocdl to compile through MLIR and LLVM"),
    Option("num_warmup", RUN, read.whole(0, 10**6), 3, "untimed launches in each round"),
    Option("num_outer", RUN, read.whole(1, 10**4), 5, "rounds"),
    Option("num_inner", RUN, read.whole(1, 10**4), 2, "timed launches in each round"),
    Option("rotating_buff_size", RUN, read.whole(0, 2**36), 32_000_000, "bytes of input copies that launches take turns on"),
    Option("device", RUN, _SMALL, 0, "the GPU's number"),
    _switch("no-check", RUN, False, "skip the comparison with the reference"),
    _switch("visualize", RUN, False, "write maps of who reads which element of A and B"),

    Option("asm", FILES, str, None, "generate: write X.s, X.co and X.yaml", bare=""),
    Option("co", FILES, str, None, "generate: write X.co and X.yaml", bare=""),
    Option("mlir", FILES, read.text, None, "generate: write the kernel in the ROCDL dialect"),
    Option("config", FILES, read.text, None, "generate: take types and tuning from a solution YAML"),
    Option("load", FILES, read.text, None, "validate, benchmark: run X.co, X.yaml or an edited X.s"),
    Option("loadRunParams", FILES, read.text, None, "take the problem from a YAML that exampleProblem wrote"),
    Option("yaml", FILES, read.text, None, "write the result here"),
    Option("yamlLayout", FILES, read.one_of("flat", "nested"), "flat", "nested is the layout of the original's later versions"),
    Option("report", FILES, read.text, None, "write one HTML page on the kernel and its modelled time"),
    Option("timers", FILES, read.text, None, "write each stage's time here, as CSV"),
)
# fmt: on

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
