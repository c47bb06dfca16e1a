"""`rocroller check`, which shares all but its last step with `rocroller run`."""

from rocroller.cli.run import check

__all__ = ["check"]
