"""Seeded random command lines for the GEMM client. Many conflict on purpose."""

import random

from rocroller.solution.solution import SCHEDULERS, STREAM_K_MODES

_NARROW = ["fp8", "bf8", "fp6", "bf6", "fp4"]
_TYPES = {
    "gfx908": ["float", "half", "bf16", "int8"],
    "gfx90a:xnack+": ["float", "half", "bf16", "int8", "double"],
    "gfx942": ["float", "half", "bf16", "fp8", "bf8", "int8", "double"],
    "gfx950": ["float", "half", "bf16", "int8", *_NARROW, *_NARROW],
    "gfx950:sramecc+": _NARROW,
    "gfx1100": ["half", "bf16", "int8"],
    "gfx1151": ["half", "bf16"],
    "gfx1200": ["half", "bf16", "fp8", "bf8", "int8"],
    "gfx1201": ["half", "bf16", "fp8", "float"],
}
_SWITCHES = (
    "loadLDS_A loadLDS_B storeLDS_D direct2LDS_A direct2LDS_B prefetch prefetch prefetchMixMemOps "
    "loadLDSScale_A loadLDSScale_B swizzleScale prefetchScale match_memory_access betaInFma "
    "workgroupRemapXCC wideStores persistent auto pingPong"
).split()
_CHOICES = {
    "mac_m": [32, 64, 96, 128, 256],
    "mac_n": [32, 64, 128, 160],
    "mac_k": [16, 32, 64, 128, 256],
    "wgs": ["64x1", "64x4", "128x2", "256x1", "256x2"],
    "wave_m": [16, 32],
    "prefetchInFlight": [0, 1, 2, 3, 4],
    "prefetchLDSFactor": [0, 1, 2, 4],
    "scheduler": SCHEDULERS,
    "workgroupMapping": ["-1,-1", "0,2", "1,3", "0,50"],
    "streamK": STREAM_K_MODES,
    "splitK": [1, 2, 5],
    "kWaves": [1, 2],
    "batch": [1, 3],
    "alpha": [0, -1.5],
    "beta": [0, 1],
    "ldd": [311],
    "initMode_A": ["Ones", "Identity", "NormalFromFloat(0,1)", "BoundedAlternatingSign"],
    "initMode_B": ["Unbounded", "Zeros", "TrigonometricFromFloat"],
}


def random_quantised_flags(seed):
    """The same, with weight-only types or block scales in place of the types that were drawn."""
    pick = random.Random(-seed)
    weights, activations = pick.sample("AB", 2)
    if pick.random() < 0.3:
        flags = dict.fromkeys(("type_A", "type_B"), pick.choice(["fp8", "int8"]))
        scaled = pick.choice(["AB", "AB", weights])
    else:
        codes = pick.choice(["int4", "uint4", "int8", "uint8"] * 2 + _NARROW)
        flags = {f"type_{weights}": codes, f"type_{activations}": pick.choice(["half", "bf16"])}
        flags[f"trans_{weights}"] = {"A": "T", "B": "N"}[weights]
        if "int" in codes:
            flags[f"zeroType_{weights}"] = pick.choice(["None", "u8", "i8", "f16", "bf16", "f32"])
        scaled = weights
    flags |= {"scale_A": "None", "scale_B": "None", "scaleSkipPermlane": "None"}
    for x in scaled:
        flags |= {
            f"scale_{x}": "Separate",
            f"scaleType_{x}": pick.choice(["E8M0", "E4M3", "f16", "bf16", "f32"]),
            f"scaleBlock_{x}": f"{pick.choice([1, 1, 16, 128])}x{pick.choice([32, 64, 128])}",
            f"transScale_{x}": pick.choice("NT"),
        }
    return [*random_flags(seed), *(f"--{name}={value}" for name, value in flags.items())]


def random_flags(seed):
    pick = random.Random(seed)
    arch = pick.choice(list(_TYPES))
    a = pick.choice(_TYPES[arch])
    b = pick.choice([t for t in _TYPES[arch] if t in _NARROW]) if a in _NARROW else a
    flags = {"arch": arch, "type_A": a, "type_B": b, "numWGs": pick.choice([0, 1, 5])}
    flags |= {f"type_{x}": pick.choice(["float", "half", "bf16"] * 4 + ["fp8"]) for x in "CD"}
    flags |= {f"trans_{x}": pick.choice("NT") for x in "AB"}
    flags |= {axis: pick.choice([pick.randint(0, 150), 64, 128]) for axis in "MNK"}
    if a in _NARROW and "950" in arch:
        flags |= {f"scale_{x}": pick.choice(["None", "Separate", "SingleScale"]) for x in "AB"}
        flags |= {"mac_k": pick.choice([128, 256]), "scaleValue_A": pick.choice([1, 0.25, 3])}
        if pick.random() < 0.1:
            flags |= {"scaleSkipPermlane": "PreSwizzleScaleGFX950", "trans_A": "T", "trans_B": "N"}
    density = pick.choice([0, 0.1, 0.2, 0.3])
    flags |= {name: pick.choice([True, False]) for name in _SWITCHES if pick.random() < density}
    flags |= {name: pick.choice(its) for name, its in _CHOICES.items() if pick.random() < density}
    return [f"--{name}={value}" for name, value in flags.items()]
