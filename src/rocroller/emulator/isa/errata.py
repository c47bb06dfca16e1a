"""The hardware bugs that the emulator reports, and the chips that have each.

The names are those of LLVM's subtarget features, against which a test checks the chips. Where LLVM
has a predicate and no feature, the name follows that. docs/emulator.md says what each one is.
"""

_GFX9, _GFX101X, _GFX110X = ("gfx9",), ("gfx101",), ("gfx110",)

ERRATA = {
    "cvt-fp8-vop1-bug": ("gfx942",),
    "mfma-inline-literal-bug": ("gfx908",),
    "no-back-off-barrier": ("gfx908",),
    "shift64-high-reg-bug": ("gfx90a",),
    "negative-scratch-offset-bug": _GFX9,
    "negative-unaligned-scratch-offset-bug": _GFX101X,
    "flat-segment-offset-bug": _GFX101X,
    "inst-fwd-prefetch-bug": _GFX101X,
    "offset-3f-bug": _GFX101X,
    "lds-misaligned-bug": _GFX101X,
    "lds-branch-vmem-war-hazard": _GFX101X,
    "smem-to-vector-write-hazard": _GFX101X,
    "vmem-to-scalar-write-hazard": _GFX101X,
    "vcmpx-exec-war-hazard": _GFX101X,
    "vcmpx-permlane-hazard": (*_GFX101X, "gfx11", "gfx12"),
    "fp-atomic-to-denorm-mode-hazard": ("gfx10",),
    "max-hard-clause-length-63": ("gfx10", "gfx125"),
    "max-hard-clause-length-32": ("gfx11", "gfx120"),
    "user-sgpr-init16-bug": ("gfx1100", "gfx1102"),
    "mad-intra-fwd-bug": _GFX110X,
    "valu-trans-use-hazard": _GFX110X,
    "flat-scratch-svs-swizzle-bug": ("gfx11",),
    "valu-read-sgpr-hazard": ("gfx120",),
    "no-vmem-write-vgpr-in-order": ("gfx12",),
}


def errata_of(chip: str) -> frozenset[str]:
    return frozenset(name for name, prefixes in ERRATA.items() if chip.startswith(prefixes))
