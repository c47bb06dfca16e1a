"""One short tile program for each family of kernels."""

from rocroller.command import AnyCommand, Attention, Sorting
from rocroller.kernels.attention import attention
from rocroller.kernels.elementwise import elementwise
from rocroller.kernels.gemm import gemm
from rocroller.kernels.rows import rows
from rocroller.kernels.sorting import sorting
from rocroller.program.ir import Program

__all__ = ["program_for"]


def program_for(command: AnyCommand, tile: tuple[int, int, int]) -> Program:
    """The Program that computes a Command in tiles of a Solution's size."""
    if isinstance(command, Attention):
        return attention(command, *tile)
    if isinstance(command, Sorting):
        return sorting(command, *tile)
    if command.products:
        return gemm(command, *tile)
    if command.reductions:
        return rows(command, *tile)
    return elementwise(command, *tile[:2])
