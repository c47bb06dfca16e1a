"""gfx1250's tensor instructions and scaled WMMAs, which LLVM 22 decodes only in its own spelling.

Assemblers differ in how they fill the fields that these do not use. So LLVM gets no-ops in place
of a tensor instruction and of a WMMA's scale prefix, and their text is put together here.
"""

import struct
from collections.abc import Callable
from typing import NamedTuple


class Disassembled(NamedTuple):
    """One instruction. `text` is empty for a word that is none. Branches count raw dwords."""

    address: int
    size: int
    text: str


_NOP, _NULL = 0xBF800000, 124
# What LLVM 22 puts in the fields of the second word that are not used: null, and v0.
UNUSED_VGPR_OF_TENSOR, UNUSED_SOURCE_OF_PREFIX = _NULL << 24, 256 << 18
_TENSOR_MASK = 0xFF3FC000
_TENSORS = {0xD0310000: "tensor_load_to_lds", 0xD0314000: "tensor_store_from_lds"}
_PREFIXES = {0xCC35: ("scale", 1), 0xCC3A: ("scale16", 2)}  # and the registers of each scale
_F8F6F4, _F4 = 0xCC33, 0xCC88
_UNUSED_OF_F4 = 1 << 14, 3 << 27  # op_sel_hi, in its two words
_SCOPES = ("", "SCOPE_SE", "SCOPE_DEV", "SCOPE_SYS")
_SCALE_FORMATS = ("", "MATRIX_SCALE_FMT_E5M3", "MATRIX_SCALE_FMT_E4M3", "3")
_VCC = {106: "vcc_lo", 107: "vcc_hi"}
_FLOATS = ("0.5", "-0.5", "1.0", "-1.0", "2.0", "-2.0", "4.0", "-4.0")


def decoded(code: bytes, decode: Callable[[bytes], list[Disassembled]]) -> list[Disassembled]:
    """What `decode` makes of `code`, with these instructions in. Addresses count from 0."""
    words = struct.unpack_from(f"<{len(code) // 4}I", code)
    starts = {at for at in range(len(words) - 2) if _length(words[at : at + 4])}
    while True:
        listing = decode(_without(words, starts) + code[4 * len(words) :])
        real = starts & {each.address // 4 for each in listing}
        if real == starts:
            break
        starts.remove(min(starts - real))  # a literal that only looks like one
    texts = {each.address // 4: each.text for each in listing}
    merged, end = [], 0
    for each in listing:
        at = each.address // 4
        if at in starts:
            length = _length(words[at : at + 4])
            end = at + length
            text = _tensor(*words[at:end]) if length == 3 else _scaled(words[at:end], texts[at + 2])
            merged.append(Disassembled(each.address, 4 * length, text))
        elif at >= end:
            merged.append(each)
    return merged


def _length(words: tuple[int, ...]) -> int:
    """In words, or 0 for any other instruction."""
    if words[0] & _TENSOR_MASK in _TENSORS:
        return 3
    is_scaled = words[0] >> 16 in _PREFIXES and words[2] >> 16 in (_F8F6F4, _F4)
    return 4 if is_scaled and len(words) == 4 else 0


def _without(words: tuple[int, ...], starts: set[int]) -> bytes:
    plain = list(words)
    for at in starts:
        hidden = 3 if _length(words[at : at + 4]) == 3 else 2
        plain[at : at + hidden] = [_NOP] * hidden
        if hidden == 2 and words[at + 2] >> 16 == _F4:
            plain[at + 2] |= _UNUSED_OF_F4[0]
            plain[at + 3] |= _UNUSED_OF_F4[1]
    return struct.pack(f"<{len(plain)}I", *plain)


def _registers(file: str, first: int, count: int) -> str:
    return f"{file}{first}" if count == 1 else f"{file}[{first}:{first + count - 1}]"


def _tensor(opcode: int, policy: int, groups: int) -> str:
    operands = [
        "null" if first == _NULL else _registers("s", first, count)
        for first, count in zip(groups.to_bytes(4, "little"), (4, 8, 4, 4), strict=True)
    ]
    if operands[2:] == ["null", "null"]:
        del operands[2:]
    hint, scope = policy >> 20 & 7, _SCOPES[policy >> 18 & 3]
    name = _TENSORS[opcode & _TENSOR_MASK]
    modifiers = {
        f"th:TH_{name.split('_')[1].upper()}_NT" if hint == 1 else f"th:{hint}": hint,
        f"scope:{scope}": scope,
        "nv": opcode >> 7 & 1,
    }
    return " ".join([name, ", ".join(operands), *filter(modifiers.get, modifiers)])


def _source(code: int, count: int) -> str:
    if code >= 256 or code < 106:
        return _registers("v" if code >= 256 else "s", code % 256, count)
    if code in _VCC and count == 1:
        return _VCC[code]
    if 128 <= code <= 208:
        return str(code - 128 if code <= 192 else 192 - code)
    return _FLOATS[code - 240] if 240 <= code < 248 else ""


def _scaled(words: tuple[int, ...], product: str) -> str:
    """`product` is the text of the WMMA that follows the prefix."""
    low, high = words[:2]
    kind, count = _PREFIXES[low >> 16]
    scales = [_source(high >> shift & 511, count) for shift in (0, 9)]
    if not product or not all(scales):
        return ""
    name, *rest = product.split()
    formats = [word for word in rest[4:] if "_fmt:" in word]
    format_a, format_b = _SCALE_FORMATS[high >> 29 & 3], _SCALE_FORMATS[low >> 8 & 3]
    own = {
        "matrix_a_scale:MATRIX_SCALE_ROW1": low >> 11 & 1,
        "matrix_b_scale:MATRIX_SCALE_ROW1": high >> 27 & 1,
        f"matrix_a_scale_fmt:{format_a}": format_a,
        f"matrix_b_scale_fmt:{format_b}": format_b,
        "matrix_a_reuse": low >> 13 & 1,
        "matrix_b_reuse": low >> 14 & 1,
    }
    operands = ", ".join([" ".join(rest[:4]), *scales])
    modifiers = [*formats, *filter(own.get, own), *rest[4 + len(formats) :]]
    return " ".join([name.replace("v_wmma", f"v_wmma_{kind}"), operands, *modifiers])
