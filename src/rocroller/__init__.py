"""A GPU kernel generator: state a computation, get tuned assembly."""

from rocroller.errors import Error
from rocroller.version import __version__

__all__ = ["Error", "__version__"]
