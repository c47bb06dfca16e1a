"""Functions such as tanh, written in the primitives that back ends implement."""

from rocroller.command.command import Command


def expand(command: Command) -> Command:
    """The same computation in primitives only."""
    return command
