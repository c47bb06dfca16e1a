"""One short tile program for each family of kernels: `program` in the module of its name."""

from functools import cache
from importlib import import_module
from types import ModuleType

from rocroller.command import AnyCommand
from rocroller.program.ir import Program

__all__ = ["module_of", "program_for"]


def program_for(command: AnyCommand, tile: tuple[int, int, int]) -> Program:
    """The Program that computes a Command in tiles of a Solution's size."""
    program: Program = module_of(command.kind).program(command, *tile)
    return program


@cache
def module_of(kind: str) -> ModuleType:
    return import_module(f"{__name__}.{kind}")
