"""Hands finished assembly to LLVM's late passes, as machine IR.

llvm-mc gives each instruction's opcode and operands, and llc prints the result as assembly again.
So a fault in this translation shows as a difference, just as an inserted instruction does.
"""

import difflib
import itertools
import re
import shutil
import subprocess

import pytest

needs_llvm = pytest.mark.skipif(
    not all(map(shutil.which, ("llc-22", "llvm-mc-22", "opt-22"))), reason="needs LLVM 22's tools"
)

HAZARD_PASSES = ("post-RA-hazard-rec", "amdgpu-wait-sgpr-hazards")

# From the name of an encoding to that of the opcode that LLVM's passes know, in this order.
_RENAMES = (
    (r"_gfx9(0a|40)_vcd$", "_vgprcd_e64"),
    (r"_gfx9(0a|40)_acd$", "_e64"),
    (r"_(vi|gfx(?!1250_\w*e64)\w+)$", ""),
    (r"^V_CVT_\w+(?=V_CVT_)", ""),
    (r"^(V_(?!PK_|WMMA|READFIRST)\w+)(?<!_e32)(?<!_e64)(?<!sdwa)(?<!dpp)$", r"\1_e64"),
    (r"^(V_WMMA_SCALE\w+_w32)$", r"\1_twoaddr"),
    (r"_NC_U32", "_U32"),
    (r"_NUM_F32", "_F32"),
    (r"^S_LOAD_B32", "S_LOAD_DWORD"),
    *((f"^S_LOAD_B{32 * words}", f"S_LOAD_DWORDX{words}") for words in (2, 4, 8, 16)),
    (r"^(DS_(READ|WRITE)_[BU]\d+)$", r"\1_gfx9"),
)
_GFX12_RENAMES = ((r"^(V_(ADD|MUL)_F64)", r"\1_pseudo"), (r"^V_CVT_F32_[BF][FP]8", r"\g<0>_OP_SEL"))
_NO_RESULT = re.compile(
    r"S_(CMP|C?BRANCH|WAIT|NOP|BARRIER|SETPRIO)|\w+_(STORE|WRITE_B\d+_gfx9|LDS|INV|WB)"
)
_IMPLICIT = (
    (r"V_", "implicit $mode, implicit $exec"),
    (r"(BUFFER|GLOBAL|DS)_", "implicit $exec"),
    (r"TENSOR_|S_WAIT_TENSOR", "implicit-def $tensorcnt, implicit $tensorcnt, implicit $exec"),
    (r"\w+_ASYNC", "implicit-def $asynccnt, implicit $asynccnt"),
    (r"BUFFER_\w+_LDS_", "implicit $m0"),
    (r"S_(ADD|SUB|AND|OR|XOR|LSH|ASH|MIN|MAX|CMP)", "implicit-def $scc"),
    (r"S_(ADDC|CSELECT|CBRANCH)", "implicit $scc"),
)
_VGPR = re.compile(r"(?<![\w*])v\[?(\d+)[:\d\]]*(?: /\*v\[?(\d+))?")
_LINE = re.compile(r"^(\.L\w+):|^\t(\w[^;\n]*?) *; <MCInst #\d+ (\w+)(.*(?:\n +;.*)*)", re.M)


def tool(*command, feed):
    done = subprocess.run(command, input=feed, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def before_and_after(assembly, arch, passes):
    """A kernel's instructions, and those that LLVM leaves after running some passes on them."""
    target = (f"-mcpu={arch}", "-mattr=-real-true16")
    code = assembly[re.search(r"^\w+:$", assembly, re.M).end() : assembly.index(".Lend:")]
    listing = tool("llvm-mc-22", "-triple=amdgcn", *target, "-show-inst", feed=code)
    lines = _with_full_numbers(_LINE.findall(listing), code)
    llc = ("llc-22", "-mtriple=amdgcn-amd-amdhsa", *target, "-x=mir", "-o", "-")
    changed = tool(*llc, f"-run-pass={','.join(passes)}", feed=_function(lines, arch))
    printed = tool(*llc, "-start-after=branch-relaxation", feed=changed)
    after = re.findall(r"^\t([a-z][^;\n]*)", printed[: printed.index("s_endpgm") + 8], re.M)
    return _plain(text for _, text, _, _ in lines if text), _plain(after)


def assert_nothing_added(assembly, arch, passes=HAZARD_PASSES):
    before, after = before_and_after(assembly, arch, passes)
    differences = difflib.unified_diff(before, after, n=6, lineterm="")
    assert after == before, "\n".join(differences)


def _plain(instructions):
    texts = (re.sub(r" /\*.*?\*/", "", text.strip()) for text in instructions)
    return [re.sub(r"\.L\w+", "label", text) for text in texts]


def _with_full_numbers(lines, code):
    """LLVM's passes see VGPRs over 255 by their full numbers, which our comments give."""
    if "s_set_vgpr_msb" not in code:
        return lines
    written, found = iter(re.findall(r"^  (\w[^;\n]*)", code, re.M)), []
    for label, text, opcode, operands in lines:
        named = _VGPR.findall(next(written)) if text else []
        moves = [int(full or low) - int(low) for low, full in named]
        pieces = re.split(r"(?<=Reg:)(VGPR\w+)", operands)
        for at, move in zip(range(1, len(pieces), 2), itertools.chain(moves, moves), strict=False):
            numbers = re.findall(r"VGPR(\d+)", pieces[at])
            pieces[at] = "_".join(f"VGPR{int(number) + move}" for number in numbers)
        if not text.startswith("s_set_vgpr_msb"):
            found.append((label, text, opcode, "".join(pieces)))
    return found


def _function(lines, arch):
    blocks, numbers = [[]], {}
    for label, _, opcode, operands in lines:
        if label:
            numbers[label] = len(blocks)
        else:
            blocks[-1].append((opcode, operands))
        if label or "BRANCH" in opcode:
            blocks.append([])
    body = "".join(
        f"  bb.{number}:\n" + "".join(f"    {_inst(*each, numbers, arch)}\n" for each in block)
        for number, block in enumerate(blocks)
    )
    return (
        "--- |\n  define amdgpu_kernel void @k() { ret void }\n...\n---\nname: k\n"
        f"machineFunctionInfo: {{isEntryFunction: true}}\nbody: |\n{body}...\n"
    )


def _inst(opcode, printed, blocks, arch):
    for pattern, replacement in (*_RENAMES, *(_GFX12_RENAMES if "gfx12" in arch else ())):
        opcode = re.sub(pattern, replacement, opcode)
    operands = []
    for kind, value in re.findall(r"<MCOperand (\w+):([^>]+)>", printed):
        if kind == "Reg":
            value = "$" + re.sub(r"_(gfx\w+|vi)", "", value).lower()
        operands.append(f"%bb.{blocks[value]}" if kind == "Expr" else value)
    if opcode.endswith("_dpp") and not arch.startswith("gfx9"):
        operands.pop()  # `fi`, which only the encoding has
    if "WMMA" in opcode and operands[0] not in operands[1:]:
        opcode = opcode.replace("twoaddr", "threeaddr")
    has_result = operands and operands[0].startswith("$") and not _NO_RESULT.match(opcode)
    results = [operands.pop(0) for _ in range(2 if "_SWAP_" in opcode else 1) if has_result]
    result = f"{', '.join(results)} = " if results else ""
    operands += [implicit for pattern, implicit in _IMPLICIT if re.match(pattern, opcode)]
    return f"{result}{opcode} {', '.join(operands)}"
