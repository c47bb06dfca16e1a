"""Pickles of release 1 name `Scaled` by this module."""

from rocroller.api.scaled import Scaled

__all__ = ["Scaled"]
