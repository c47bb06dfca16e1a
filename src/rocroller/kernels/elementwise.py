"""Each element of the outputs from the same element of the inputs."""

from rocroller.command import Command
from rocroller.kernels.translate import items, store_outputs
from rocroller.program.build import Builder
from rocroller.program.ir import Program


def program(command: Command, tile_m: int, tile_n: int, _tile_k: int) -> Program:
    """A Command with only one of m and n has the whole tile along it."""
    if not {"m", "n"} <= {*command.axes}:
        tile_m = tile_n = tile_m * tile_n
    builder = Builder()
    store_outputs(builder, command.outputs, items(builder, command, m=tile_m, n=tile_n), {})
    return builder.finish()
