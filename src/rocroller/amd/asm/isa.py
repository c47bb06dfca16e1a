"""How each chip family spells what all of them can do.

Memory instructions have one spelling here: the assembler takes GCN's names on RDNA too.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from rocroller.amd.asm.mir import Kind


class Counter(NamedTuple):
    """Counts the unfinished instructions of some kinds."""

    kinds: frozenset[Kind]
    most: int
    wait: str  # the instruction, with {} for the count; those of s_waitcnt join into one
    writes_in_order: bool = True  # so a load may target registers that an earlier one will fill


@dataclass(frozen=True)
class Isa:
    counters: tuple[Counter, ...]
    returning: str = "glc"
    barrier: tuple[str, ...] = ("s_barrier",)
    barrier_backs_off: bool = True  # if not, no access may be unfinished at it
    constant_addend: bool = True  # as a matrix instruction's C
    branch_needs_vscnt: bool = False  # between accesses to LDS and to memory
    selects_fp8_byte: bool = False  # in the SDWA form of a conversion to f32
    no_offset: str = "0"
    scalar_operands: int = 1  # scalar registers and literals that one VALU instruction can read
    packed_thread_ids: bool = True
    user_sgprs: int = 2  # the arguments' address and any padding; the workgroup's number follows
    workgroup_id: str = ""  # where it arrives, if not in an SGPR
    renamed: Mapping[str, str] = field(default_factory=dict)
    end_padding: tuple[str, ...] = ()
    least_shadow: int = 1  # instructions that may always stay together between two matrix ones
    wide_descriptors: bool = False  # whether a buffer's address has 57 bits
    transposing_read: str = "ds_read_b{width}_tr_b{element}"  # each in bits
    aligns_tuples: bool = False  # of VGPRs, to even registers
    counts_vector_states: bool = False  # if so, no other instruction fills a hazard's gap

    def wait_for_all(self, kind: Kind) -> str:
        """The instruction that waits until none of a kind is unfinished."""
        return next(each.wait for each in self.counters if kind in each.kinds).format(0)


_LOADS = frozenset({Kind.LOAD, Kind.LOAD_TO_LDS, Kind.ATOMIC})
_STORES = frozenset({Kind.STORE})
_LDS_AND_SCALAR = frozenset({Kind.LDS, Kind.SMEM})

_CDNA1 = Isa(
    counters=(
        Counter(_LOADS | _STORES, 63, "s_waitcnt vmcnt({})"),
        Counter(_LDS_AND_SCALAR, 15, "s_waitcnt lgkmcnt({})"),
    ),
    barrier_backs_off=False,
    constant_addend=False,  # LLVM's mfma-inline-literal-bug
    packed_thread_ids=False,
)
# Instructions are prefetched past the end, so something harmless must lie there.
_CDNA2 = replace(
    _CDNA1,
    barrier_backs_off=True,
    constant_addend=True,
    packed_thread_ids=True,
    aligns_tuples=True,
    end_padding=(".p2alignl 6, 0xbf800000", ".fill 256, 4, 0xbf800000"),
)
_CDNA3 = replace(
    _CDNA2,
    returning="sc0",
    selects_fp8_byte=True,  # gfx942 must, as its plain form is unreliable: LLVM's cvt-fp8-vop1-bug
)
_RDNA1 = Isa(
    counters=(
        Counter(_LOADS, 63, "s_waitcnt vmcnt({})"),
        Counter(_STORES, 63, "s_waitcnt_vscnt null, {}"),
        Counter(_LDS_AND_SCALAR, 63, "s_waitcnt lgkmcnt({})"),
    ),
    branch_needs_vscnt=True,  # LLVM's lds-branch-vmem-war-hazard
    scalar_operands=2,
    packed_thread_ids=False,
    renamed={"v_add_u32": "v_add_nc_u32", "v_sub_u32": "v_sub_nc_u32"},
    end_padding=(".p2alignl 7, 0xbf9f0000", ".fill 96, 4, 0xbf9f0000"),
)
_RDNA2 = replace(_RDNA1, branch_needs_vscnt=False)
# gfx1100 starts waves wrongly unless 16 SGPRs are preloaded: LLVM's user-sgpr-init16-bug.
_RDNA3 = replace(_RDNA2, packed_thread_ids=True, user_sgprs=15)
_RDNA4 = replace(
    _RDNA3,
    counters=(
        Counter(_LOADS, 63, "s_wait_loadcnt {}", writes_in_order=False),
        Counter(_STORES, 63, "s_wait_storecnt {}"),
        Counter(frozenset({Kind.LDS}), 63, "s_wait_dscnt {}"),
        Counter(frozenset({Kind.SMEM}), 31, "s_wait_kmcnt {}"),
    ),
    returning="th:TH_ATOMIC_RETURN scope:SCOPE_DEV",
    barrier=("s_barrier_signal -1", "s_barrier_wait -1"),
    no_offset="null",
    user_sgprs=2,
    workgroup_id="ttmp9",
)
_GFX125X = replace(
    _RDNA4,
    counters=(
        *_RDNA4.counters,
        Counter(frozenset({Kind.ASYNC_LOAD}), 63, "s_wait_asynccnt {}"),
        Counter(frozenset({Kind.TENSOR_LOAD}), 63, "s_wait_tensorcnt {}"),
    ),
    least_shadow=4,  # each turn from one kind to the other may take a switch of banks
    wide_descriptors=True,
    transposing_read="ds_load_tr{element}_b{width}",
    aligns_tuples=True,
    counts_vector_states=True,
)

FAMILIES = {
    "cdna1": _CDNA1,
    "cdna2": _CDNA2,
    "cdna3": _CDNA3,
    "cdna4": _CDNA3,
    "rdna1": _RDNA1,
    "rdna2": _RDNA2,
    "rdna3": _RDNA3,
    "rdna4": _RDNA4,
    "gfx125x": _GFX125X,
}

_WORDS = {4: "dword", 8: "dwordx2", 12: "dwordx3", 16: "dwordx4"}
BUFFER_LOADS = {
    w: f"buffer_load_{name}" for w, name in ({1: "ubyte", 2: "ushort"} | _WORDS).items()
}
BUFFER_STORES = {
    w: f"buffer_store_{name}" for w, name in ({1: "byte", 2: "short"} | _WORDS).items()
}
LDS_READS = {w: f"ds_read_{'u' if w < 4 else 'b'}{8 * w}" for w in BUFFER_LOADS}
LDS_WRITES = {w: f"ds_write_b{8 * w}" for w in BUFFER_LOADS}
FILE_REGISTERS = 256
SET_LANES = {32: ("s_mov_b32", "exec_lo"), 64: ("s_mov_b64", "exec")}  # by wave size
