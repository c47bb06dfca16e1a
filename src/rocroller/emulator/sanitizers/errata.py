"""Hardware bugs that one instruction sets off. Those that take two are in `dependencies`."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rocroller.emulator.cohort import Cohort
from rocroller.emulator.findings import Findings
from rocroller.emulator.isa.decode import DecodedOperand, Instruction, Operation
from rocroller.emulator.isa.operands import reader
from rocroller.emulator.isa.registers import Array
from rocroller.emulator.launch import Dispatch
from rocroller.emulator.program import Block

_SCALARS_AT_START = 16


class _Form(NamedTuple):
    """`fails` takes an instruction whose name starts so, and the set of allocated registers."""

    names: tuple[str, ...]
    fails: Callable[[Instruction, int], bool]
    message: str


def _offset(instruction: Instruction) -> int:
    return int(instruction.modifiers.get("offset", 0))


def _scratch_address(instruction: Instruction) -> tuple[DecodedOperand, DecodedOperand]:
    """The vector and the scalar part. Each may be `off`."""
    operands = instruction.operands
    return operands[0 if "store" in instruction.name else 1], operands[-1]


def _shifts_by_last_register(instruction: Instruction, allocated: int) -> bool:
    amount = instruction.operands[1]
    return amount.file == "v" and amount.first % 8 == 7 and not amount.bits << 1 & allocated


def _overwrites_source(instruction: Instruction, allocated: int) -> bool:
    """The addend's upper word is exempt: LLVM overlaps it when only the lower result is used."""
    result, _, *sources = instruction.operands
    return any(source._replace(count=1).bits & result.bits for source in sources)


def _longer_clause(most: int) -> _Form:
    return _Form(
        ("s_clause",),
        lambda i, _: int(i.operands[0].value) % 64 >= most,
        f"a clause of over {most} instructions is unreliable; split it",
    )


_FORMS = {
    "cvt-fp8-vop1-bug": _Form(
        ("v_cvt_f32_fp8", "v_cvt_f32_bf8"),
        lambda i, _: i.encoding == "_e32",
        "its VOP1 form is unreliable; use the SDWA form",
    ),
    "mfma-inline-literal-bug": _Form(
        ("v_mfma",), lambda i, _: not i.operands[3].file, "C cannot be a constant; use registers"
    ),
    "shift64-high-reg-bug": _Form(
        ("v_lshlrev_b64", "v_lshrrev_b64", "v_ashrrev_i64"),
        _shifts_by_last_register,
        "the amount cannot be in the last allocated VGPR; use another",
    ),
    "negative-scratch-offset-bug": _Form(
        ("scratch_",),
        lambda i, _: _offset(i) < 0 and bool(_scratch_address(i)[1].file),
        "a negative offset beside an SGPR faults; add it to the SGPR",
    ),
    "negative-unaligned-scratch-offset-bug": _Form(
        ("scratch_",),
        lambda i, _: _offset(i) < 0 and _offset(i) % 4 > 0 and bool(_scratch_address(i)[0].file),
        "a negative offset beside a VGPR must be a multiple of 4; add it to the VGPR",
    ),
    "flat-segment-offset-bug": _Form(
        ("flat_",),
        lambda i, _: _offset(i) != 0,
        "its offset is ignored in global memory; add it to the address",
    ),
    "inst-fwd-prefetch-bug": _Form(
        ("s_inst_prefetch",), lambda i, _: True, "it can hang the wave; remove it"
    ),
    "offset-3f-bug": _Form(
        ("s_branch", "s_cbranch"),
        lambda i, _: i.operands[0].value == 0x3F,
        "a branch by 0x3f goes astray; put an s_nop after it",
    ),
    "max-hard-clause-length-63": _longer_clause(63),
    "max-hard-clause-length-32": _longer_clause(32),
    "mad-intra-fwd-bug": _Form(
        ("v_mad_u64_u32", "v_mad_i64_i32"),
        _overwrites_source,
        "its result must not overlap a source; use other registers",
    ),
}


class Errata:
    def __init__(self, launch: Dispatch, findings: Findings) -> None:
        self._launch, self._findings, self._present = launch, findings, launch.chip.errata
        self._forms = {name: form for name, form in _FORMS.items() if name in self._present}
        self._checked: set[Block] = set()
        count = launch.scalars_at_start
        if "user-sgpr-init16-bug" in self._present and count < _SCALARS_AT_START:
            message = (
                f"the wave starts with {count} SGPRs set, and needs {_SCALARS_AT_START}; "
                "raise .amdhsa_user_sgpr_count"
            )
            self._add("user-sgpr-init16-bug", launch.entry, 0, message)

    def check_block(self, cohort: Cohort, block: Block) -> None:
        if block in self._checked:
            return
        self._checked.add(block)
        for name, form in self._forms.items():
            for address, operation in block.steps:
                its = operation.instruction
                if its.name.startswith(form.names) and form.fails(its, self._launch.allocated):
                    self._add(name, address, cohort.waves[0], form.message)

    def check_barrier(self, cohort: Cohort, address: int) -> None:
        """A barrier that cannot back off would hang if an unfinished access then faulted."""
        accesses = (pending for pending in cohort.counters if pending.time >= 0)
        if "no-back-off-barrier" in self._present and (pending := next(accesses, None)):
            message = "{other} is still unfinished; wait for all counters first"
            self._add("no-back-off-barrier", address, cohort.waves[0], message, pending.address)

    def check_lds(self, address: int, size: int, offsets: Array, waves: Array) -> None:
        if "lds-misaligned-bug" in self._present and size > 4 and self._launch.spans_two_cus:
            alignment = 1 << (size - 1).bit_length()
            if (marks := offsets % alignment != 0).any():
                message = f"in WGP mode its LDS address must be a multiple of {alignment}"
                self._add("lds-misaligned-bug", address, waves[marks.argmax()], message)

    def check_private(self, cohort: Cohort, address: int, operation: Operation) -> None:
        its, r = operation.instruction, cohort.registers
        if "flat-scratch-svs-swizzle-bug" not in self._present or "scratch" not in its.name:
            return
        vector, scalar = _scratch_address(its)
        if vector.file and scalar.file:
            carries = reader(vector)(r) % 4 + (reader(scalar)(r) % 4 + _offset(its) % 4) % 4 > 3
            if (marks := carries if r.active is None else np.logical_and(carries, r.active)).any():
                message = "the low two bits of its VGPR and SGPR must not carry; add them first"
                self._add(
                    "flat-scratch-svs-swizzle-bug", address, cohort.first_wave(marks), message
                )

    def _add(
        self, name: str, address: int, wave: int, message: str, other: int | None = None
    ) -> None:
        about = f"{message} ({name} of {self._launch.chip.name})"
        self._findings.add("erratum", address, wave, about, other)
