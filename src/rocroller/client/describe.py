"""The original's names and listings for a kernel and a problem."""

from __future__ import annotations

from rocroller.client import scales
from rocroller.client.options import Options
from rocroller.version import __version__


def kernel_name(options: Options) -> str:
    def bits(*names: str) -> str:
        return "".join(str(int(options[name])) for name in names)

    def operand(x: str) -> str:
        mode, type_ = options[f"scale_{x}"], options[f"type_{x}"]
        if mode != "Separate":
            return type_ if mode == "None" else f"mx{type_}_stE8M0"
        prefix = "mx" if scales.are_mx(options, x) else ""
        return f"{prefix}{type_}_{scales.label(options, x)}"

    def when(condition: object, text: str) -> str:
        return text.format(**options) if condition else ""

    parts = [
        "GEMM_{trans_A}{trans_B}".format(**options),
        operand("A"),
        operand("B"),
        when(options["xf32"], "XF32"),
        "{type_C}_{type_D}_{type_acc}_MT{mac_m}x{mac_n}x{mac_k}".format(**options),
        "WG{workgroup_size_x}x{workgroup_size_y}".format(**options),
        when(
            options["workgroupMappingDim"] >= 0, "WGM{workgroupMappingDim}{workgroupMappingValue}"
        ),
        f"WGMXCC{bits('workgroupRemapXCC')}"
        + when(options["workgroupRemapXCCValue"] > 0, "{workgroupRemapXCCValue}"),
        f"LDS{bits('loadLDS_A', 'loadLDS_B', 'storeLDS_D')}",
        f"SLDS{bits('loadLDSScale_A', 'loadLDSScale_B')}",
        f"Direct2LDS{bits('direct2LDS_A', 'direct2LDS_B')}",
        when(
            "1" in bits("tensor2LDS_A", "tensor2LDS_B"),
            f"TDM{bits('tensor2LDS_A', 'tensor2LDS_B')}",
        ),
        "UNROLL{unroll_x}x{unroll_y}".format(**options),
        f"SwizzleScale{bits('swizzleScale', 'prefetchScale')}",
        when(options["prefetch"], "PF{prefetchInFlight}x{prefetchLDSFactor}m{prefetchMixMemOps:d}"),
        "MI{wave_m}x{wave_n}x{wave_k}x{wave_b}".format(**options).replace("-1", "0"),
        options["scheduler"],
        when(options["streamK"], "SK")
        + when(options["streamKTwoTile"], "2T")
        + when(options["streamKTwoTileDPFirst"], "2TDPF"),
        when(options["splitK"] > 1, "SplitK{splitK}"),
    ]
    return "_".join(filter(None, parts))


def input_types(options: Options) -> str:
    """The type of A, and that of B if it is another."""
    return "/".join(dict.fromkeys(options[f"type_{x}"] for x in "AB"))


_TYPES = "A:{type_A} B:{type_B} C:{type_C} D:{type_D} ACC:{type_acc}"
_SOLUTION_LINES = {
    "Arch": "{arch}",
    "Algorithm": "{algorithm}",
    "Tiling": "{mac_m}x{mac_n}x{mac_k}",
    "MI": "{wave_m}x{wave_n}x{wave_k}x{wave_b}",
    "Scaling": "A:{scaling_A} B:{scaling_B}",
    "SwizzleScale": "{swizzleScale:d}",
    "LDS": "{loadLDS_A:d}{loadLDS_B:d}{storeLDS_D:d}",
    "Direct2LDS": "{direct2LDS_A:d}{direct2LDS_B:d}",
    "LSDScale": "{loadLDSScale_A:d}{loadLDSScale_B:d}",  # the original's spelling
    "Prefetch": "enabled:{prefetch:d} inflight:{prefetchInFlight} LDS:{prefetchLDSFactor}",
    "Unroll": "X:{unroll_x} Y:{unroll_y}",
    "Scheduler": "{scheduler}",
    "WG size": "{threads}",
    "WG Mapping": "{workgroupMappingDim},{workgroupMappingValue}",
    "WG XCC Remap": "{workgroupRemapXCC:d}",
    "Type": _TYPES,
    "Transpose": "{trans_A}{trans_B}",
    "Version": __version__,
}
_PROBLEM_LINES = {"MxNxK": "{M}x{N}x{K}", "Type": _TYPES, "Transpose": "{trans_A}{trans_B}"}
_ALGORITHMS = {
    "streamKTwoTileDPFirst": "StreamK TwoTileDPFirst",
    "streamKTwoTile": "StreamK TwoTile",
    "streamK": "StreamK",
    "persistent": "Persistent",
}


def solution_listing(options: Options) -> str:
    plain = f"SplitK {options['splitK']}" if options["splitK"] > 1 else "DataParallel"
    algorithm = next((name for flag, name in _ALGORITHMS.items() if options[flag]), plain)
    threads = options["workgroup_size_x"] * options["workgroup_size_y"] * options["kWaves"]
    lines = {
        k: v
        for k, v in _SOLUTION_LINES.items()
        if k != "WG Mapping" or options["workgroupMappingDim"] >= 0
    }
    derived = {"algorithm": algorithm, "threads": threads}
    derived |= {f"scaling_{x}": _scaling(options, x) for x in "AB"}
    return _listing("Solution:", lines, options | derived)


def _scaling(options: Options, x: str) -> str:
    if scales.are_mx(options, x):
        return str(options[f"scale_{x}"])
    return "Separate({}x{})".format(*scales.block(options, x))


def problem_listing(options: Options) -> str:
    batch = {} if options["batch"] is None else {"Batch": "{batch}"}
    return _listing("Problem:", _PROBLEM_LINES | batch, options)


def _listing(title: str, lines: dict[str, str], values: Options) -> str:
    rows = [f"{label + ':':<14} {template.format(**values)}" for label, template in lines.items()]
    return "\n".join([title, *rows])
