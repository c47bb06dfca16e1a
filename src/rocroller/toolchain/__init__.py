"""Assemble, link, read and disassemble AMDGPU code objects, with no ROCm installed."""

from rocroller.toolchain.assembler import assemble, assemble_generated
from rocroller.toolchain.code_object import (
    CodeObject,
    Descriptor,
    KernelSymbol,
    read_code_object,
)
from rocroller.toolchain.disassembler import disassemble
from rocroller.toolchain.line_table import source_lines
from rocroller.toolchain.long_instructions import Disassembled

__all__ = [
    "CodeObject",
    "Descriptor",
    "Disassembled",
    "KernelSymbol",
    "assemble",
    "assemble_generated",
    "disassemble",
    "read_code_object",
    "source_lines",
]
