"""How to compute a Command: tile, waves, pipeline and work schedule."""

from rocroller.solution.solution import Solution

__all__ = ["Solution"]
