"""The emulator's own record of each family. It shares no table with the generator."""

from dataclasses import dataclass, replace

from rocroller.emulator.isa.errata import errata_of
from rocroller.errors import Error
from rocroller.toolchain import chips as toolchain_chips


@dataclass(frozen=True, slots=True, eq=False)
class Chip:
    name: str
    family: str  # chips of a family share their matrix instructions and hazards
    generation: int
    lanes: int
    counters: dict[str, str]  # the counter of each kind of memory operation
    counter_limits: dict[str, int]
    lds_bytes: int = 65536
    vgpr_block: int = 8  # the unit in which a descriptor counts them
    vgprs: int = 256
    fp8_is_fnuz: bool = False
    packs_workitem_ids: bool = True
    shares_register_file: bool = False  # between VGPRs and accumulation registers
    # What makes an access coherent across the device: any one of these sets of modifiers.
    coherent_load: tuple[set[str], ...] = ({"glc"},)
    coherent_store: tuple[set[str], ...] = (set(),)
    # The instructions, with their modifiers, that together drop stale lines for plain loads.
    invalidate: tuple[set[str], ...] = ({"buffer_wbinvl1"}, {"buffer_wbinvl1_vol"})
    l2_is_shared: bool = True
    write_back: tuple[set[str], ...] = ({"buffer_wbl2", "sc1"},)  # of an L2 that is not shared
    errata: frozenset[str] = frozenset()

    @property
    def is_gfx125x(self) -> bool:
        """It has gfx12's encodings, but its own descriptors, matrix unit and hazards."""
        return self.family == "gfx125x"

    @property
    def is_cdna3_or_later(self) -> bool:
        return self.family in ("cdna3", "cdna4")


_CDNA1 = Chip(
    "gfx908",
    "cdna1",
    generation=9,
    lanes=64,
    counters={"load": "vmcnt", "store": "vmcnt", "lds": "lgkmcnt", "scalar": "lgkmcnt"},
    counter_limits={"vmcnt": 63, "lgkmcnt": 15},
    vgpr_block=4,
    packs_workitem_ids=False,
)
_CDNA2 = replace(
    _CDNA1,
    name="gfx90a",
    family="cdna2",
    vgpr_block=8,
    packs_workitem_ids=True,
    shares_register_file=True,
)
_CDNA3 = replace(
    _CDNA2,
    name="gfx942",
    family="cdna3",
    fp8_is_fnuz=True,
    coherent_load=({"sc1"},),
    coherent_store=({"sc1"},),
    invalidate=({"buffer_inv", "sc1"},),
    l2_is_shared=False,
)
_CDNA4 = replace(_CDNA3, name="gfx950", family="cdna4", fp8_is_fnuz=False, lds_bytes=163840)
_RDNA1 = Chip(
    "gfx1010",
    "rdna1",
    generation=10,
    lanes=32,
    counters={"load": "vmcnt", "store": "vscnt", "lds": "lgkmcnt", "scalar": "lgkmcnt"},
    counter_limits={"vmcnt": 63, "vscnt": 63, "lgkmcnt": 63},
    packs_workitem_ids=False,
    coherent_load=({"glc", "dlc"},),
    invalidate=({"buffer_gl0_inv", "buffer_gl1_inv"},),
)
_RDNA2 = replace(_RDNA1, family="rdna2")
_RDNA3 = replace(
    _RDNA2, family="rdna3", generation=11, packs_workitem_ids=True, coherent_load=({"glc"},)
)
_DEVICE_SCOPES = ({"SCOPE_DEV"}, {"SCOPE_SYS"})
_RDNA4 = replace(
    _RDNA3,
    family="rdna4",
    generation=12,
    counters={"load": "loadcnt", "store": "storecnt", "lds": "dscnt", "scalar": "kmcnt"},
    counter_limits={"loadcnt": 63, "storecnt": 63, "dscnt": 63, "kmcnt": 31},
    coherent_load=_DEVICE_SCOPES,
    coherent_store=_DEVICE_SCOPES,
    invalidate=tuple({"global_inv", *scope} for scope in _DEVICE_SCOPES),
)
_GFX125X = replace(
    _RDNA4,
    family="gfx125x",
    counters=_RDNA4.counters
    | {"async load": "asynccnt", "async store": "asynccnt", "tensor": "tensorcnt"},
    counter_limits=_RDNA4.counter_limits | {"asynccnt": 63, "tensorcnt": 63},
    lds_bytes=327680,
    vgpr_block=16,
    vgprs=1024,
    l2_is_shared=False,
    write_back=tuple({"global_wb", *scope} for scope in _DEVICE_SCOPES),
)

_FAMILIES = {
    chip.family: chip
    for chip in (_CDNA1, _CDNA2, _CDNA3, _CDNA4, _RDNA1, _RDNA2, _RDNA3, _RDNA4, _GFX125X)
}
CHIPS = {
    name: replace(_FAMILIES[chip.family], name=name, errata=errata_of(name))
    for name, chip in toolchain_chips.CHIPS.items()
    if chip.family in _FAMILIES
}


def chip_named(name: str) -> Chip:
    if name not in CHIPS:
        raise Error(f"the emulator does not run {name} code; it runs {', '.join(CHIPS)}")
    return CHIPS[name]
