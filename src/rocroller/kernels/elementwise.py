"""Each element of the outputs from the same element of the inputs."""

from rocroller.command import Command
from rocroller.kernels.translate import items, store_outputs
from rocroller.program.build import Builder
from rocroller.program.ir import Program


def elementwise(command: Command, tile_m: int, tile_n: int) -> Program:
    """A Command with only one of m and n has the whole tile along it."""
    if not {"m", "n"} <= {*command.axes}:
        tile_m = tile_n = tile_m * tile_n
    program = Builder()
    store_outputs(program, command.outputs, items(program, command, m=tile_m, n=tile_n), {})
    return program.finish()
