"""The compile driver: it picks the back end, keeps the cache, and writes what is asked for."""

from rocroller.driver.generation import build

__all__ = ["build"]
