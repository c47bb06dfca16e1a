"""The scales of a block-scaled matrix instruction, as [wave, block, row, group of the depth, 1]."""

from collections.abc import Callable

import ml_dtypes
import numpy as np

from rocroller.emulator.isa.decode import DecodedOperand, Modifiers
from rocroller.emulator.isa.numerics import values_of
from rocroller.emulator.isa.operands import reader
from rocroller.emulator.isa.registers import Array, RegisterFile

ScaleReader = Callable[[RegisterFile], Array]

_CODES = np.arange(255)
E8M0 = np.append(np.ldexp(1.0, _CODES - 127), np.nan)
# It has no sign and a bias of 15. Its last code is NaN.
E5M3 = np.append(np.ldexp(_CODES % 8 / 8 + (_CODES >= 8), np.maximum(_CODES // 8, 1) - 15), np.nan)
_FORMATS = {
    None: E8M0,
    "MATRIX_SCALE_FMT_E5M3": E5M3,
    "MATRIX_SCALE_FMT_E4M3": values_of(ml_dtypes.float8_e4m3fn).astype(np.float64),
}


def of_mfma(operand: DecodedOperand, byte: int, edge: int) -> ScaleReader:
    """Each lane gives one byte, for the elements that it holds."""
    read = reader(operand)
    shift = 23 if isinstance(operand.value, float) else 8 * byte

    def scales(r: RegisterFile) -> Array:
        codes = np.broadcast_to(read(r) >> shift & 255, r.shape)
        return E8M0[codes].reshape(len(codes), 1, -1, edge, 1).swapaxes(2, 3)

    return scales


def of_wmma(operand: DecodedOperand, side: str, blocks: int, modifiers: Modifiers) -> ScaleReader:
    """One lane gives all the scales of a row. Sixteen rows take one half of the wave."""
    values = _FORMATS[modifiers.pop(f"matrix_{side}_scale_fmt", None)]
    first = 16 if modifiers.pop(f"matrix_{side}_scale", None) and blocks == 1 else 0
    rows, lanes = slice(operand.first, operand.first + operand.count), 16 * blocks
    if not operand.file and operand.value == 0:  # this constant turns the scale off
        return lambda r: np.ones((1, 1, 1, 1, 1))
    if operand.file != "v":  # its low byte serves the whole matrix
        read = reader(operand._replace(count=1))
        return lambda r: values[read(r) & 255].reshape(-1, 1, 1, 1, 1)

    def scales(r: RegisterFile) -> Array:
        codes = r.v[rows, :, first : first + lanes].transpose(1, 2, 0).copy().view(np.uint8)
        return values[codes].reshape(len(codes), blocks, 16, -1, 1)

    return scales
