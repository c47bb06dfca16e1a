"""Takes instruction facts from AMD's machine-readable ISA specification."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple
from xml.etree import ElementTree

from rocroller import files
from rocroller.errors import Error
from rocroller.target.chips import CHIPS
from rocroller.target.record import Target

_TRAITS = {
    "packed_f32": "v_pk_fma_f32",
    "pack_bf16": "v_cvt_pk_bf16_f32",
    "pack_f16": "v_cvt_pk_f16_f32",
    "nan_minmax": "v_maximum3_f32",
}
# By an element's bits, as CDNA4 and gfx1250 name them.
_TRANSPOSING_READS = {
    16: ("ds_read_b64_tr_b16", "ds_load_tr16_b128"),
    8: ("ds_read_b64_tr_b8", "ds_load_tr8_b64"),
    6: ("ds_read_b96_tr_b6", "ds_load_tr6_b96"),
    4: ("ds_read_b64_tr_b4", "ds_load_tr4_b64"),
}


class Imported(NamedTuple):
    target: Target
    architecture: str  # as the specification names it
    instructions: int
    unused: list[str]  # its dense matrix instructions that the record has no row for


def imported(path: str, base: Target) -> Imported:
    """`base`, with the matrix instructions, conversions and LDS reads that the file has."""
    data = files.read_bytes(path)
    if b"<!ENTITY" in data.replace(b"\0", b""):
        raise Error(f"{path} defines XML entities, which AMD's files do not; use the original")
    try:
        root = ElementTree.fromstring(data)
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise Error(f"{path} is not valid XML: {error}") from None
    spellings = [
        [(name.text or "").strip().lower() for name in instruction.iter("InstructionName")]
        for instruction in root.iterfind("ISA/Instructions/Instruction")
    ]
    names = {name for its in spellings for name in its}
    if not names:
        raise Error(f"{path} lists no instructions; give one of AMD's amdgpu_isa_*.xml files")
    # A row's layout and time are not in the file, so rows come from chips of the same family.
    kin = [chip for chip in (base, *CHIPS.values()) if chip.family == base.family]
    rows = tuple(
        dict.fromkeys(row for chip in kin for row in chip.instructions if row.mnemonic in names)
    )
    target = replace(
        base,
        instructions=rows,
        traits=base.traits - set(_TRAITS) | {t for t, name in _TRAITS.items() if name in names},
        transposing_read_bits=tuple(
            bits for bits, its in _TRANSPOSING_READS.items() if not names.isdisjoint(its)
        ),
    )
    used = {name for row in rows for name in (row.mnemonic, row.scaled)}
    matrix = [its for its in spellings if its and its[0].startswith(("v_mfma", "v_wmma"))]
    title = root.findtext("ISA/Architecture/ArchitectureName", "an unnamed architecture")
    return Imported(
        target, title.strip(), len(spellings), [its[0] for its in matrix if used.isdisjoint(its)]
    )
